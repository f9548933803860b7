"""DP-SGD and its account, against a second accountant and against planted examples."""

import random
import shutil
import threading

import dp_accounting
import numpy as np
import pytest
import torch
from support import LINEAR, ROOT, blobs, entries, tiny
from torch import nn

from fedmq import InputError, Task
from fedmq_client.interfaces import PrivateSteps, TrainRequest
from fedmq_client.runtime.own_data import OwnData
from fedmq_client.state_store import StateStore
from fedmq_client.torch.trainer import TorchTrainer
from fedmq_shared.config.loading import resolve
from fedmq_shared.config.roles import CLIENT
from fedmq_shared.dataset import ArrayDataset
from fedmq_shared.protocol import messages, wire
from fedmq_shared.schema import Schema
from fedmq_shared.torch.datasets import as_dataset

PRIVATE = {"epsilon": 3, "batch_size": 20, "learning_rate": 0.5, "seed": 0}


def second_opinion(history, delta=1e-5):
    accountant = dp_accounting.rdp.RdpAccountant()
    for noise, rate, steps in history:
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
        accountant.compose(event, int(steps))
    return accountant.get_epsilon(delta)


def delta_of(trainer, plan, seed=0, **more):
    config = resolve({"momentum": 0}).config
    weights, rng = trainer.initial_weights(0), np.random.default_rng(seed)
    request = TrainRequest(weights, config, 1.0, {}, rng, threading.Event(), private=plan, **more)
    return trainer.train(request).delta


def test_each_example_is_clipped_and_the_sum_divided_by_the_expected_batch():
    data = ArrayDataset(np.float32([[30, 40], [0.3, 0]]), np.ones(2))
    task = Task(lambda: nn.Linear(2, 1, bias=False), lambda outputs, _: outputs.mean())
    delta = delta_of(TorchTrainer(task, data, "cpu"), PrivateSteps(0.0, 1.0, 1))
    np.testing.assert_allclose(delta, [-(0.6 + 0.3) / 2, -0.8 / 2], rtol=1e-5)


def test_the_noise_has_its_stated_size_and_examples_are_drawn_by_poisson_sampling():
    task = Task(lambda: nn.Linear(1000, 1, bias=False), lambda outputs, _: outputs.mean())
    silent = TorchTrainer(task, ArrayDataset(np.zeros((400, 1000), "f4"), np.ones(400)), "cpu")
    noise = delta_of(silent, PrivateSteps(2.0, 0.25, 4), seeds_noise=True)
    assert noise.std() == pytest.approx(2.0 * 4**0.5 / 100, rel=0.07)
    marked = TorchTrainer(task, ArrayDataset(np.eye(1000, dtype="f4"), np.ones(1000)), "cpu")
    drawn = [
        np.count_nonzero(delta_of(marked, PrivateSteps(0.0, 0.1, 1), seed, seeds_noise=True))
        for seed in range(20)
    ]
    assert np.mean(drawn) == pytest.approx(100, abs=8) and 5 < np.std(drawn) < 15


def test_only_a_simulation_seeds_the_noise():
    trainer, plan = TorchTrainer(LINEAR, blobs(60), "cpu"), PrivateSteps(1.0, 0.3, 2)
    assert not np.array_equal(delta_of(trainer, plan), delta_of(trainer, plan))
    seeded = [delta_of(trainer, plan, seeds_noise=True) for _ in range(2)]
    np.testing.assert_array_equal(*seeded)


def test_the_reported_epsilon_is_that_of_the_steps_taken_after_twenty_kills(monkeypatch, tmp_path):
    rng, taken, train = random.Random(0), {}, TorchTrainer.train

    def counted(trainer, request):
        taken.setdefault(trainer, []).append(request.private)
        return train(trainer, request)

    monkeypatch.setattr(TorchTrainer, "train", counted)
    with tiny(2, rounds=30, threads=1, out=tmp_path, **PRIVATE).simulation() as simulation:

        def kill(device):
            device.host.crash()
            device.boot()

        for _ in range(20):
            device = rng.choice(simulation.devices)
            simulation.clock.at(rng.uniform(0.1, 4), lambda device=device: kill(device))
        clients = simulation.run().summary["clients"]
    for client, device in zip(clients, simulation.devices, strict=True):
        history = taken[device.trainer]
        assert len(history) > sum(entry.client == client["name"] for entry in entries(tmp_path))
        assert client["epsilon"] == pytest.approx(second_opinion(history), rel=0.01)
        assert 2.5 < client["epsilon"] <= 3


def test_a_spent_budget_outlasts_the_run_and_the_device_says_why_it_skips(tmp_path):
    first = tiny(2, out=tmp_path, **PRIVATE).simulate()
    assert first.accuracy > 0.8 and {entry.verdict for entry in entries(tmp_path)} == {"accepted"}
    second = tiny(2, out=tmp_path, rounds=9, **PRIVATE).simulate().summary
    assert [row["uploads"] for row in second["rounds"][6:]] == [[]] * 3
    history = StateStore(tmp_path / "clients/client-0").load("privacy")["history"]
    assert 2.9 < second_opinion(history) <= 3
    (tmp_path / "clients/client-0/privacy.safetensors").write_bytes(b"torn")
    with pytest.raises(InputError, match="must not start afresh"):
        tiny(2, out=tmp_path, rounds=12, **PRIVATE).simulate()


def test_a_private_device_sends_nothing_else_of_its_data():
    sent = []
    with tiny(2, holdout=0.3, **PRIVATE).simulation() as simulation:
        simulation.network.fault_model = lambda p: sent.append(wire.decode(p.payload)) or [0.0]
        simulation.run()
    scores = {message for message in sent if isinstance(message, messages.EvalResult)}
    assert scores == {messages.EvalResult(None, 0)}


class Centred(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs - inputs.mean(0))


class Pooling(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))

    def forward(self, inputs):
        return super().forward(inputs).mean(1)


@pytest.mark.parametrize("labels_each_step", [False, True])
def test_one_longer_example_moves_the_sum_by_no_more_than_the_clipping_norm(labels_each_step):
    torch.manual_seed(0)
    task = Task((lambda: nn.Linear(3, 2)) if labels_each_step else Pooling)

    def example(length, label):
        return torch.rand(length, 3), torch.full([length] * labels_each_step, label)

    usual, sums = [example(5, 1) for _ in range(100)], []
    for items in (usual, [*usual, example(200, 0)]):
        trainer = TorchTrainer(task, as_dataset(items, "the data", task), "cpu")
        trainer.check_private()
        sums.append(len(items) * delta_of(trainer, PrivateSteps(0.0, 1.0, 1)))
    assert 0.01 < np.linalg.norm(sums[0] - sums[1]) <= 1.001


def test_an_embedding_that_changes_itself_is_refused():
    task = Task(lambda: nn.Sequential(nn.Embedding(4, 2, max_norm=1.0), nn.Flatten()))
    data = as_dataset((torch.ones(4, 1, dtype=int), torch.arange(4) % 2), "the data", task)
    with pytest.raises(InputError, match="max_norm"):
        TorchTrainer(task, data, "cpu").check_private()


def test_a_run_cannot_choose_what_a_device_with_its_own_budget_sends_as_classes(tmp_path):
    rows = "".join(f"{n % 7}.5,{50_000 + n * n},{n % 2}\n" for n in range(40))
    (tmp_path / "log.csv").write_text(f"x,salary,label\n{rows}")
    data = OwnData(resolve({"dataset": str(tmp_path / "log.csv"), "epsilon": 1}, role=CLIENT))
    assert data.describe({}).classes == ("0", "1")
    with pytest.raises(InputError, match="label = 'salary'"):
        data.describe({"label": "salary", "label_kind": "class"})


def test_a_later_run_in_the_clear_reports_no_epsilon(tmp_path, caplog):
    tiny(2, out=tmp_path / "private", **PRIVATE).simulate()
    shutil.copytree(tmp_path / "private/clients", tmp_path / "clear/clients")
    clients = tiny(2, out=tmp_path / "clear", seed=1).simulate().summary["clients"]
    assert [client["epsilon"] for client in clients] == [None] * 2 and "not private" in caplog.text


@pytest.mark.parametrize(
    ("task", "settings", "cause"),
    [
        (Task(lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3))), {}, "'0', a BatchNorm1d"),
        (Task(lambda: Centred(6, 3)), {}, "depends on the others in its batch"),
        (Task(LINEAR.model, step=print), {}, "Task's step"),
        (LINEAR, {"augment": "fedfa"}, "FedFA and the logit offset"),
    ],
)
def test_what_mixes_examples_is_refused_by_name(task, settings, cause):
    with pytest.raises(InputError, match=cause):
        tiny(2, task, **PRIVATE, **settings).simulate()


def test_a_users_loss_sees_one_example_at_a_time():
    sizes = set()

    def loss(outputs, labels):
        sizes.update([len(outputs)] * torch.is_grad_enabled())
        return nn.functional.cross_entropy(outputs, labels)

    delta_of(TorchTrainer(Task(LINEAR.model, loss), blobs(60), "cpu"), PrivateSteps(1.0, 0.5, 2))
    assert sizes == {1}


def test_every_field_that_leaves_a_device_has_a_ruling():
    page = (ROOT / "docs/privacy.md").read_text("utf-8")
    rows = [
        line.removesuffix(" |").split(" | ") for line in page.splitlines() if line.startswith("| `")
    ]
    ruled = {
        f"{row[0].strip('|` ')}.{name.strip('`')}" for row in rows for name in row[1].split(", ")
    }
    kinds = [kind for code, kind in messages.KINDS.items() if code >= 20] + [messages.Telemetry]
    fields = {f"{kind.__name__}.{name}" for kind in kinds for name in kind._fields}
    assert ruled == fields | {f"Schema.{name}" for name in Schema.model_fields}
