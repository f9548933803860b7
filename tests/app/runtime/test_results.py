"""Federated evaluation, personal models, the best model, early stopping and curves."""

import csv
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import LINEAR, blobs, same_weights, tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import fedmq
from fedmq.reporting.report import write_report
from fedmq_aggregator.evaluation.federated import pooled
from fedmq_client.own_model.learner import hold_out
from fedmq_shared.protocol.messages import EvalResult
from fedmq_shared.storage.tensor_files import read_tensors
from fedmq_shared.torch.datasets import read_batch


def accuracy_on(model, data):
    inputs, labels = read_batch(data, np.arange(len(data)))
    return float((model(inputs).argmax(1) == labels).float().mean())


def test_r_squared_is_pooled_from_sums_and_not_averaged():
    rng = np.random.default_rng(0)
    labels = [rng.normal(0, 1, 30), rng.normal(5, 2, 70)]
    errors = [rng.normal(0, 0.5, 30), rng.normal(0, 1, 70)]
    results = {
        name: EvalResult(1 - (e**2).mean() / y.var(), len(y), 1, 0.0, (y.mean(), y.var()))
        for name, y, e in zip("ab", labels, errors, strict=True)
    }
    expected = 1 - (np.concatenate(errors) ** 2).mean() / np.concatenate(labels).var()
    assert pooled(results).accuracy == pytest.approx(expected)


def test_with_no_validation_data_the_devices_give_the_accuracy_and_name_the_worst():
    shards = [blobs(100, seed) for seed in range(3)]
    shards[1] = shards[1].with_labels(np.where(np.arange(100) % 2, shards[1].labels, 0))
    result = fedmq.simulate(LINEAR, clients=shards, rounds=6, learning_rate=0.1)
    scores = [accuracy_on(result.model, hold_out(shard, 0.15)[1]) for shard in shards]
    assert result.accuracy == pytest.approx(np.mean(scores))
    assert result.summary["worst_device"] == "client-1"
    assert result.summary["rounds"][-1]["accuracy"] > result.summary["rounds"][0]["accuracy"]


def test_a_device_that_always_skips_still_scores_the_model():
    def policy(seen):
        return "skip" if seen.client == "client-1" else "train"

    shards = [blobs(60), blobs(60, 1).with_labels((np.arange(60) + 1) % 3)]
    rounds = fedmq.simulate(
        LINEAR, clients=shards, rounds=6, policy=policy, learning_rate=0.3
    ).summary["rounds"]
    assert [row["worst_device"] for row in rounds] == ["client-0"] * 4 + ["client-1"] * 2


@pytest.mark.parametrize("personal", [{"local_layers": "2"}, {"fine_tune": 10}])
def test_personal_models_fit_devices_that_disagree(personal):
    task = fedmq.Task(lambda: nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3)))
    shards = [blobs(120, n).with_labels((np.arange(120) + n) % 3) for n in range(3)]
    settings = {"rounds": 8, "policy": "always", "learning_rate": 0.1, "screening": False}
    clients = fedmq.simulate(task, clients=shards, **settings, **personal).summary["clients"]
    assert np.mean([client["local_accuracy"] for client in clients]) < 0.6
    assert min(client["personal_accuracy"] for client in clients) > 0.85
    assert min(client["alone_accuracy"] for client in clients) > 0.85


def test_a_local_layer_that_the_model_lacks_is_refused():
    with pytest.raises(fedmq.InputError, match="no layer 'batchnorm' for --local-layers"):
        tiny(local_layers="batchnorm").simulate()


class Spoiler:
    """Averages for four rounds, and then wrecks the model."""

    def __init__(self):
        self.rounds = 0

    def aggregate(self, updates):
        self.rounds += 1
        noise = np.random.default_rng(0).normal(0, 30, len(updates[0].delta))
        return updates[0].delta if self.rounds <= 4 else noise


def spoiled(**settings):
    federation = tiny(aggregate="python:it", server_momentum=0, **settings)
    spec = replace(federation.bare_spec, objects={"python:it": Spoiler})
    return replace(federation, bare_spec=spec).simulate()


def test_a_run_that_falls_ends_with_its_best_model_and_keeps_the_last(tmp_path):
    result = spoiled(out=tmp_path)
    summary = result.summary
    assert summary["rounds"][-1]["accuracy"] < 0.7 < 0.9 < result.accuracy
    assert result.test_accuracy > 0.85  # on these test data, 30 sound rounds reach only 0.91
    assert summary["model_round"] == summary["best_round"] <= 4
    assert result.accuracy == summary["best_accuracy"]
    assert same_weights(fedmq.load(tmp_path, LINEAR).model, result.model)
    last = spoiled(keep_best=False).model
    assert torch.equal(
        torch.from_numpy(read_tensors(tmp_path / "last.safetensors")["weight"]), last.weight
    )
    assert same_weights(spoiled(out=tmp_path).model, result.model)  # a resume finds it again


def test_the_report_scores_the_model_that_was_kept(tmp_path):
    result = spoiled(out=tmp_path)
    with (write_report([tmp_path])[1] / "results.csv").open(encoding="utf-8") as table:
        (row,) = csv.DictReader(table)
    assert float(row["validation_accuracy"]) == result.summary["best_accuracy"]


def test_simulating_a_finished_run_again_warns_of_nothing(tmp_path, caplog):
    first, second = (tiny(out=tmp_path).simulate() for _ in range(2))
    assert same_weights(first.model, second.model) and "Waiting" not in caplog.text


def test_a_run_stops_when_its_patience_is_spent():
    accuracy = [row["accuracy"] for row in tiny(rounds=50, patience=3).simulate().summary["rounds"]]
    assert len(accuracy) == np.argmax(accuracy) + 1 + 3 < 50


def test_tensorboard_reads_the_curves(tmp_path):
    rounds = tiny(out=tmp_path, tensorboard=True).simulate().summary["rounds"]
    points = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("accuracy")
    assert [point.value for point in points] == pytest.approx([row["accuracy"] for row in rounds])


def test_tensorboard_names_a_score_by_its_metric(tmp_path):
    task = fedmq.Task(model=lambda: nn.Linear(2, 1), loss=nn.MSELoss())
    data = [(torch.tensor([n, 1.0]), torch.tensor([n / 2])) for n in range(8)]
    fedmq.simulate(task, clients=[data], validation=data, rounds=1, out=tmp_path, tensorboard=True)
    names = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()["scalars"]
    assert set(names) == {"R²", "bytes", "joined", "pay"}


def test_the_progress_bar_shows_in_a_notebook_and_not_in_a_pipe(monkeypatch, capsys):
    fedmq.simulate(LINEAR, clients=[blobs(30)], validation=blobs(30), rounds=2)
    assert "2/2" not in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    fedmq.simulate(LINEAR, clients=[blobs(30)], validation=blobs(30), rounds=2)
    assert "2/2" in capsys.readouterr().err
