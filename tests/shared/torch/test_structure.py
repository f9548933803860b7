"""Which optimizer a run takes, by its model and by its settings."""

import pytest
import torch
from support import LINEAR, blobs, tiny
from torch import nn

from fedmq import Task
from fedmq.models.built_in import BUILT_IN
from fedmq_shared.config import stored
from fedmq_shared.config.loading import resolve
from fedmq_shared.config.presets import PRESETS
from fedmq_shared.config.roles import SIMULATION
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.structure import optimizer_for


def beside(*layers):
    return nn.ModuleList(layers)


def frozen(layer):
    return layer.requires_grad_(False)


def perceptron(depth, after):
    hidden = (layer for _ in range(depth) for layer in (nn.Linear(32, 32), after()))
    return nn.Sequential(*hidden, nn.Linear(32, 3))


def normed():
    return nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 3))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda: beside(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(8, 2)), "sgd"),
        (lambda: beside(frozen(nn.Linear(8, 8)), nn.Linear(8, 2)), "sgd"),
        (lambda: beside(nn.Linear(9, 8), nn.Linear(9, 2), nn.Linear(2, 8)), "sgd"),
        (lambda: beside(frozen(nn.Linear(9, 8)), nn.Linear(9, 2), nn.Linear(2, 8)), "muon"),
        (
            lambda: beside(frozen(nn.Conv1d(4, 8, 3)), nn.Conv1d(4, 2, 3), nn.Conv1d(2, 8, 1)),
            "muon",
        ),
        (lambda: perceptron(2, nn.ReLU), "sgd"),
        (lambda: perceptron(3, nn.ReLU), "muon"),
        (lambda: perceptron(2, nn.Sigmoid), "muon"),
        (lambda: perceptron(6, lambda: nn.BatchNorm1d(32)), "sgd"),
        (lambda: nn.GRU(3, 4), "muon"),
        (lambda: nn.LSTMCell(3, 4), "muon"),
        (lambda: nn.MultiheadAttention(4, 2), "muon"),
    ],
)
def test_auto_goes_by_the_layers_and_their_shapes(model, expected):
    assert optimizer_for(TorchModel(Task(model), 0, "cpu", None), None) == expected
    with_its_own = Task(model, optimizer=torch.optim.Adam)
    assert optimizer_for(TorchModel(with_its_own, 0, "cpu", None), None) == "sgd"


class Unrolled(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.cell, self.head, self.steps = nn.Linear(6, 6), nn.Linear(6, 3), steps

    def forward(self, state):
        for _ in range(self.steps):
            state = self.cell(state).tanh()
        return self.head(state)


@pytest.mark.parametrize(("steps", "expected"), [(1, "sgd"), (8, "muon")])
def test_a_recurrence_that_is_written_by_hand_shows_on_a_sample(steps, expected):
    network = TorchModel(Task(lambda: Unrolled(steps)), 0, "cpu", None)
    assert optimizer_for(network, blobs(8)) == expected


@pytest.mark.parametrize("shape", [(3,), (4, 16), (1, 28, 28), (3, 64, 64)], ids=str)
@pytest.mark.parametrize("name", ["mlp", "cnn", "autoencoder"])
def test_the_built_in_models_keep_their_signal(name, shape):
    network = TorchModel(Task(lambda: BUILT_IN[name](shape, 3)), 0, "cpu", None)
    assert optimizer_for(network, None) == "sgd"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("auto", 0.03, 0.9)),
        ({"horizon": 1, "window": 2}, ("auto", 0.01, 0.9)),
        ({"learning_rate": 0.1}, ("sgd", 0.1, 0.9)),
        ({"momentum": 0}, ("sgd", 0.03, 0)),
        ({"epsilon": 3}, ("sgd", 1, 0)),
        ({"optimizer": "adam"}, ("adam", 0.003, 0.9)),
        ({"optimizer": "adam", "epsilon": 3}, ("adam", 0.003, 0.9)),
        ({"optimizer": "muon", "epsilon": 3}, ("muon", 0.03, 0.9)),
        ({"optimizer": "muon", "learning_rate": 0.1}, ("muon", 0.1, 0.9)),
    ],
    ids=str,
)
def test_what_follows_from_the_settings(given, expected):
    settings = resolve(given)
    assert (settings.optimizer, settings.learning_rate, settings.momentum) == expected


def test_the_presets_keep_sgd():
    assert {resolve({"preset": name}).optimizer for name in PRESETS} == {"sgd"}


@pytest.mark.parametrize(
    ("task", "chosen", "other"), [(LINEAR, "sgd", "muon"), (Task(normed), "muon", "sgd")]
)
def test_clients_train_with_what_auto_chose(task, chosen, other):
    results = [
        tiny(2, task, rounds=2, policy="always", optimizer=name, local_epochs=1).simulate()
        for name in ("auto", chosen, other)
    ]
    assert [each.summary["optimizer"] for each in results] == [chosen, chosen, other]
    auto, same, different = (
        nn.utils.parameters_to_vector(each.model.parameters()) for each in results
    )
    assert auto.equal(same) and not auto.equal(different)


@pytest.mark.parametrize(("is_older", "expected"), [(False, "auto"), (True, "sgd")])
def test_a_stored_run_keeps_its_optimizer(is_older, expected, tmp_path):
    stored.save_settings(tmp_path, resolve({}), names_data=True)
    file = tmp_path / stored.FILE
    (tmp_path / "run.sqlite").touch()
    if is_older:
        file.write_text(file.read_text().replace('optimizer = "auto"\n', ""))
    for more in {}, {"learning_rate": 0.01}:
        assert resolve({"out": tmp_path} | more, role=SIMULATION).optimizer == expected
