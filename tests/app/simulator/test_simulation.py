import json

import numpy as np
import pytest
import torch
from support import LINEAR, V1, blobs, digits, entries, same_weights, tiny
from torch import nn
from torch.utils.data import TensorDataset

import fedmq
from fedmq.experiments.compare import Comparison, run_comparison, total_bytes
from fedmq.experiments.study import run_study
from fedmq.runtime.server_spec import ServerSpec
from fedmq_shared.config.loading import resolve
from fedmq_shared.torch.datasets import read_batch


def dataset(count, seed=0, shape=(6,)):
    return TensorDataset(*read_batch(blobs(count, seed, shape), np.arange(count)))


def simulate(model, shape=(6,), **settings):
    clients = [dataset(65, seed, shape) for seed in range(3)]
    settings = {"rounds": 12, "policy": "always", "validation": dataset(90, 9, shape)} | settings
    return fedmq.simulate(fedmq.Task(model), clients=clients, **settings)


def test_the_summary_keeps_its_contract():
    summary = tiny(bad=["zero:1"], policy="dqn").simulate().summary
    released = json.loads((V1 / "finished/summary.json").read_text())
    assert summary.keys() >= released.keys()
    assert all(summary[key][0].keys() >= released[key][0].keys() for key in ("rounds", "clients"))
    assert summary["format"] == 1 and summary["model_bytes"] == 84
    assert summary["test_accuracy"] > 0.8 and summary["seconds"] == summary["rounds"][-1]["seconds"]
    assert summary["rounds"][0].items() >= {"round": 1, "alpha": 0.5, "skipped": []}.items()
    assert [(c["name"], c["kind"], c["examples"]) for c in summary["clients"]][1:] == [
        ("client-1", "honest", 60),
        ("client-2", "zero", 60),
    ]


def test_the_bytes_in_the_summary_are_those_that_moved():
    with tiny(mode="sync", policy="random:0.6").simulation() as simulation:
        moved, closes = [], []
        simulation.network.fault_model = lambda packet: moved.append(len(packet.payload)) or [0.0]
        simulation.server.run.on_commit.append(lambda _: closes.append(sum(moved)))
        summary = simulation.run().summary
    in_rounds = total_bytes(summary) - summary["bytes_outside_rounds"]
    assert in_rounds == pytest.approx(closes[-1], rel=0.01)
    assert total_bytes(summary) == pytest.approx(sum(moved), rel=0.01)


def with_dropout():
    return nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.3), nn.Linear(16, 3))


@pytest.mark.parametrize("model", [LINEAR.model, with_dropout])
def test_a_seed_gives_one_result_on_any_number_of_threads(model):
    state = torch.get_rng_state()
    one, many, other = (
        simulate(model, policy="dqn", seed=seed, threads=threads)
        for seed, threads in ((1, 1), (1, 4), (2, 1))
    )
    assert one.summary == many.summary != other.summary and same_weights(one.model, many.model)
    assert torch.equal(state, torch.get_rng_state())


def test_the_fedavg_preset_is_fedavg():
    """One full-batch step a round is then gradient descent on the pooled data."""
    clients = [dataset(count, count) for count in (10, 100, 10_000)]
    settings = {"batch_size": 10_000, "momentum": 0, "learning_rate": 0.1, "final_rate": 1}
    start, end = (
        fedmq.simulate(LINEAR, clients=clients, preset="fedavg", rounds=rounds, **settings).model
        for rounds in (1, 4)
    )
    inputs, labels = (torch.cat([client.tensors[n] for client in clients]) for n in (0, 1))
    optimiser = torch.optim.SGD(start.parameters(), 0.1)
    for _ in range(3):
        optimiser.zero_grad()
        nn.functional.cross_entropy(start(inputs), labels).backward()
        optimiser.step()
    torch.testing.assert_close(start.weight, end.weight)


def test_async_does_not_wait_for_slow_clients_yet_pays_them(tmp_path):
    sync, rapid = (
        tiny(5, slow="1:25", mode=mode, rounds=30, out=tmp_path / mode).simulate().summary
        for mode in ("sync", "async")
    )
    assert rapid["seconds"] < sync["seconds"] / 4
    assert sum("client-0" in row["uploads"] for row in rapid["rounds"]) >= 3
    slow = [entry for entry in entries(tmp_path / "async") if entry.client == "client-0"]
    assert any(entry.staleness > 3 and entry.pay > 0 for entry in slow)


def test_auto_sends_a_fraction_of_dense():
    auto, dense = (
        digits(model="cnn", clients=4, rounds=8, codec=c).simulate() for c in ("auto", "dense")
    )
    assert total_bytes(auto.summary) < total_bytes(dense.summary) / 15
    assert auto.accuracy > dense.accuracy - 0.1


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(5, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.cell(x)[0].mean(1))


def tied():
    layers = [nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.LazyLinear(3)]
    layers[2].weight = layers[0].weight
    return nn.Sequential(*layers)


def normed():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (Recurrent, (2, 5)),
        (tied, (6,)),
        (normed, (1, 4, 4)),
        (lambda: nn.Linear(6, 3).bfloat16(), (6,)),
        (lambda: nn.Linear(6, 3).half(), (6,)),
        (lambda: nn.Linear(6, 3).double(), (6,)),
    ],
)
def test_any_module_trains_unedited(model, shape):
    assert simulate(model, shape, rounds=15, learning_rate=0.1).accuracy > 0.85


def test_frozen_layers_stay_exact_and_never_travel():
    def model():
        base = nn.Linear(6, 3000).requires_grad_(False)
        return nn.Sequential(base, nn.AvgPool1d(100), nn.Linear(30, 3))

    result = simulate(model)
    torch.manual_seed(0)
    assert torch.equal(result.model[0].weight, model()[0].weight)
    assert total_bytes(result.summary) < result.summary["model_bytes"] / 2


def test_a_client_that_cannot_rebuild_the_start_gets_a_snapshot():
    def unseeded():
        model = nn.Linear(6, 3)
        model.bias.data += np.random.default_rng().normal()
        return model

    assert simulate(unseeded).accuracy > 0.9


def test_regression_is_learned_and_paid(tmp_path):
    def line(seed):
        x = torch.randn(80, 3, generator=torch.Generator().manual_seed(seed))
        return TensorDataset(x, x @ torch.tensor([1.0, -2.0, 0.5]))

    task = fedmq.Task(lambda: nn.Linear(3, 1))
    result = fedmq.simulate(task, clients=[line(0), line(1)], validation=line(2), out=tmp_path)
    assert result.accuracy > 0.95 and entries(tmp_path)[0].gain > 0


def test_without_validation_data_it_says_what_is_lost(caplog):
    assert simulate(LINEAR.model, validation=None, test=dataset(900, 9)).test_accuracy > 0.9
    assert "cannot find wrong labels" in caplog.text


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        (nn.Linear(6, 3), {}, "takes a factory"),
        (lambda: nn.Linear(5, 3), {}, r"does not fit clients\[0\] \(inputs of shape \(6,\)"),
        (lambda: nn.Linear(6, 2), {}, "labels from 0 to 2"),
        (LINEAR.model, {"validation": [1, 2]}, "does not fit validation .* no labels"),
        (LINEAR.model, {"device": "cuda:63"}, "no cuda:63 device"),
        (LINEAR.model, {"slow": "9:2"}, "9 clients of only 3"),
    ],
)
def test_bad_input_is_named(model, settings, cause):
    with pytest.raises(fedmq.InputError, match=cause):
        simulate(model, **settings)


def test_a_run_in_which_nobody_can_train_stops_with_the_cause():
    with pytest.raises(fedmq.FedmqError, match="No client can train"):
        diverging = fedmq.Task(LINEAR.model, lambda outputs, _: outputs.sum() * torch.nan)
        fedmq.simulate(diverging, clients=[[(torch.ones(6), 0)] * 4])


def test_a_comparison_is_not_run_twice(tmp_path):
    variants = [{"name": "a"}, {"name": "b", "settings": {"preset": "paper"}}]
    settings = {"model": "mlp", "clients": 2, "rounds": 3}
    comparison = Comparison(seeds=[0, 1], settings=settings, variants=variants)
    results = run_comparison(comparison, tmp_path)
    (tmp_path / "a/seed-0/run.sqlite").unlink()
    assert run_comparison(comparison, tmp_path) == results
    assert not (tmp_path / "a/seed-0/run.sqlite").exists()
    table = run_study(comparison, tmp_path)
    assert table.splitlines()[3].startswith("| b | ") and "±" in table
    assert (tmp_path / "accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_a_task_with_its_own_optimizer_keeps_the_schedule_of_a_tuned_rate():
    task = fedmq.Task(model=lambda: nn.Linear(2, 2), optimizer=torch.optim.Adam)
    settings = ServerSpec(task, None, None).suited(resolve({"rounds": 100}))
    assert settings.learning_rate_in(100) == 0.03 * 0.3
