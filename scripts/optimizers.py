"""Compares the defaults with SGD and with central training, on three models that get Muon.

    python scripts/optimizers.py [lstm] [transformer] [lora] [--seeds 0 1 2]

The data is made up: six classes of noisy waves, dealt unevenly to six clients. Central training is
30 epochs of Adam on all of it, at the one of its rates that does best on the validation data.
"""

import argparse
import copy
import logging
import statistics
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

import fedmq

Examples = tuple[Tensor, Tensor]
CLASSES, CLIENTS, STEPS, WIDTH = 6, 6, 24, 32


def waves(count: int, seed: int, frequencies: tuple[float, ...] = (0.35, 0.6, 1.0)) -> Examples:
    """A class is one of the frequencies, and whether the second channel leads or lags."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=(count, 1))
    frequency = np.take(frequencies, labels // 2) * rng.uniform(0.9, 1.1, (count, 1))
    angles = frequency * np.arange(STEPS) + rng.uniform(0, 2 * np.pi, (count, 1))
    lead = np.where(labels % 2, 1, -1) * rng.uniform(0.5, 1.5, (count, 1))
    signals = np.sin(np.stack([angles, angles + lead], axis=-1))
    return torch.tensor(rng.normal(signals, 0.6)).float(), torch.tensor(labels[:, 0])


class Recurrent(nn.Module):
    """An LSTM that classifies by its last state."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(2, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(x)[0][:, -1])
        return logits


class Transformer(nn.Module):
    """One encoder layer, over tokens of three time steps each."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(6, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(STEPS // 3, WIDTH))
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0, batch_first=True)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.embed(x.reshape(len(x), -1, 6)) + self.positions
        logits: Tensor = self.head(self.encoder(tokens).mean(1))
        return logits


class LowRank(nn.Module):
    """Adds a trained product of rank 4 to a weight."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(4, columns) / columns**0.5)
        self.up = nn.Parameter(torch.zeros(rows, 4))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


@cache
def pretrained() -> Transformer:
    """Trained on waves of other frequencies."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Transformer()
        train(model, waves(1200, 0, (0.15, 1.4, 2.2)), 0.003, epochs=5)
    return model


def lora() -> nn.Module:
    model = copy.deepcopy(pretrained()).requires_grad_(False)
    encoder = model.encoder
    weights = [(encoder.self_attn, "in_proj_weight"), (encoder.linear1, "weight")]
    for layer, name in weights:
        adapter = LowRank(*getattr(layer, name).shape)
        nn.utils.parametrize.register_parametrization(layer, name, adapter)
    model.head = nn.Linear(WIDTH, CLASSES)
    return model


MODELS: dict[str, Callable[[], nn.Module]] = {
    "lstm": Recurrent,
    "transformer": Transformer,
    "lora": lora,
}


def train(model: nn.Module, data: Examples, rate: float, epochs: int) -> None:
    inputs, labels = data
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).split(32):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs[rows]), labels[rows])
            torch.autograd.backward(loss)
            optimizer.step()


@torch.no_grad()
def accuracy(model: nn.Module, data: Examples) -> float:
    return float((model.eval()(data[0]).argmax(1) == data[1]).float().mean())


def dealt(data: Examples, seed: int) -> list[Examples]:
    """Each class is shared out by a Dirichlet distribution of 0.5."""
    rng, (inputs, labels) = np.random.default_rng(seed), data
    shares = rng.dirichlet([0.5] * CLIENTS, CLASSES)
    owners = torch.tensor([rng.choice(CLIENTS, p=shares[label]) for label in labels.tolist()])
    return [(inputs[owners == client], labels[owners == client]) for client in range(CLIENTS)]


def scores(make: Callable[[], nn.Module], seed: int, rates: list[float]) -> dict[str, float]:
    """The test accuracy of each way of training."""
    training, validation, test = (waves(1200, 3 * seed + part) for part in (1, 2, 3))
    central = []
    for rate in rates:
        torch.manual_seed(seed)
        central.append(make())
        train(central[-1], training, rate, epochs=30)
    found = {"central": accuracy(max(central, key=lambda m: accuracy(m, validation)), test)}
    for optimizer in "sgd", "auto":
        result = fedmq.simulate(
            fedmq.Task(make),
            clients=dealt(training, seed),
            validation=(validation[0][:300], validation[1][:300]),
            optimizer=optimizer,
            seed=seed,
        )
        found[optimizer] = accuracy(result.model, test)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rates", nargs="+", type=float, default=[0.001, 0.003, 0.01])
    options = parser.parse_args()
    logging.getLogger("fedmq").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    for name in options.models:
        runs = [scores(MODELS[name], seed, options.rates) for seed in options.seeds]
        for way in runs[0]:
            found = [100 * run[way] for run in runs]
            spread = f"{min(found):.1f} to {max(found):.1f}"
            print(f"{name}, {way}: {statistics.mean(found):.1f} ({spread})", flush=True)


if __name__ == "__main__":
    main()
