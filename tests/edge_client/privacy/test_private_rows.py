"""What ε protects is one row of the user's data, so DP-SGD trains on no row twice."""

import numpy as np
import pytest
import torch
from live import aggregator, url
from support import LINEAR, blobs
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

import fedmq
from fedmq.local.federation import Federation
from fedmq_client.own_model.learner import Learner
from fedmq_client.torch.trainer import TorchTrainer
from fedmq_shared.config.loading import resolve
from fedmq_shared.data import growing

PRIVATE = {"epsilon": 3, "rounds": 1, "threads": 1, "policy": "always"}
X, Y = torch.randn(40, 6), torch.arange(40) % 3
ROWS = TensorDataset(X, Y)


@pytest.fixture
def trained_on(monkeypatch):
    """The data of each round of training."""
    seen, train = [], TorchTrainer.train

    def noted(trainer, request):
        seen.append(trainer._data)
        return train(trainer, request)

    monkeypatch.setattr(TorchTrainer, "train", noted)
    return seen


def log(file, rows, *, gaps=False):
    """Both readings of a row are its number, and so is the label of a forecast."""
    rng, lines = np.random.default_rng(0), ["a,b,label"]
    for row in rows:
        is_read, is_labelled = (rng.random(2) > (0.3 if gaps else -1)).tolist()
        lines.append(f"{row}.5,{f'{row}.5' * is_read},{str(row // 7 % 2) * is_labelled}")
    file.write_text("\n".join(lines) + "\n")
    return str(file)


def most_uses_of_a_row(sets, horizon=0):
    """An empty cell holds the mean of the public rows, whose numbers begin at 5000."""
    windows = [np.unique(example[example < 5000]) for data in sets for example in data.values]
    rows = np.concatenate([np.union1d(own, [own[-1] + horizon]) for own in windows])
    return np.unique(rows, return_counts=True)[1].max(), len(windows)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize(
    "reading",
    [
        {"window": 8},
        {"window": 8, "stride": 8},
        {"window": 8, "task": "anomaly", "model": "autoencoder"},
        {"window": 6, "horizon": 2, "label": "a"},
        {"horizon": 1, "label": "a"},
    ],
)
def test_no_row_is_in_two_windows_of_any_clients(reading, gaps, tmp_path, trained_on):
    files = {"dataset": log(tmp_path / "a.csv", range(1200), gaps=gaps), "features": "a,b"}
    files["validation"] = log(tmp_path / "b.csv", range(5000, 5100))
    settings = resolve(PRIVATE | files | reading | {"clients": 2, "partition": "iid"})
    Federation.named(settings).simulate()
    most, windows = most_uses_of_a_row(trained_on, reading.get("horizon", 0))
    assert most == 1 and windows > 40


def test_no_row_is_in_two_windows_as_a_log_grows_and_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "PAUSE_FACTOR", 0)
    file = tmp_path / "a.csv"
    reading = {"window": 4, "horizon": 3, "label": "a", "features": "a,b"}
    settings = resolve({"dataset": log(file, range(100))} | reading)
    source = growing.GrowingData(file, settings)
    records = source.read()
    schema = records.described()
    task = fedmq.Task(lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(1)))
    trainer = TorchTrainer(task, records.examples(schema), "cpu")
    learner = Learner(trainer, records.examples(schema), grown=lambda: source.refreshed(schema))
    learner.avoid_repeats()
    for rows in (range(200), range(53, 300)):
        log(file, rows)
        learner.refresh()
        assert most_uses_of_a_row([trainer._data], 3) == (1, len(rows) // 7)


@pytest.mark.parametrize(
    "data",
    [
        DataLoader(ROWS, sampler=WeightedRandomSampler([20] + [1] * 39, 2000)),
        Subset(ROWS, [*range(40), 0, 0, -1]),
        ROWS + Subset(ROWS, range(9)),
        TensorDataset(X[:30], Y[:30]) + TensorDataset(X[20:], Y[20:]),
        [(X[row % 40], Y[row % 40]) for row in range(99)],
        [(row.tolist(), 1) for row in X] * 2,
    ],
)
def test_a_row_that_python_data_repeats_is_one_example_under_a_budget(data, trained_on):
    for epsilon in (3, None):
        fedmq.simulate(
            LINEAR, clients=[data], validation=blobs(9), **PRIVATE | {"epsilon": epsilon}
        )
    private, clear = trained_on
    assert len(private) == len(private.batch(np.arange(40))[0].unique(dim=0)) == 40 < len(clear)


def test_a_device_under_a_runs_budget_or_its_own_trains_on_each_row_once(broker, drivers):
    for number, (run, own) in enumerate([({"epsilon": 3}, {}), ({}, {"epsilon": 3})]):
        server = aggregator(broker, rounds=1, **run)
        own |= {"name": f"pi-{number}", "policy": "always", "broker": url(broker)}
        fedmq.run_client(LINEAR, data=ROWS + ROWS, **own)
        assert server.result(60).summary["clients"][0]["examples"] == 40


def test_a_row_is_left_to_one_client_and_a_public_row_to_none(trained_on):
    clients = [Subset(ROWS, range(20)), Subset(ROWS, range(10, 40))]
    fedmq.simulate(LINEAR, clients=clients, validation=(X[35:], Y[35:]), **PRIVATE)
    assert sorted(map(len, trained_on)) == [15, 20]
    with pytest.raises(fedmq.InputError, match=r"Every row of clients\[1\]"):
        fedmq.simulate(LINEAR, clients=[ROWS, ROWS], **PRIVATE)
