import json

import pytest
import torch
from support import LINEAR, blobs, tiny

import fedmq
from fedmq.runtime.server_app import open_aggregator
from fedmq_aggregator.state import ClientRecord
from fedmq_aggregator.tuning.epochs import local_work
from fedmq_client.torch.trainer import TorchTrainer
from fedmq_shared.config.loading import resolve
from fedmq_shared.protocol.messages import Finding


@pytest.mark.parametrize(
    ("steps", "pace", "epochs", "rate_factor"),
    [
        (5, 1, 3, 1),
        (20, 1, 3, 0.5**0.5),  # 60 steps, which is twice the usual 30
        (50, 1, 2, 0.5**0.5),
        (50, 0.6, 1.2, 1.2**-0.5),
        (50, 0.4, 1, 1),
        (200, 1, 1, 1),
    ],
)
def test_few_steps_take_more_epochs_while_the_pace_lasts(steps, pace, epochs, rate_factor):
    clients = [ClientRecord(examples=count) for count in (1, 32 * steps, 10**9)]
    assert local_work(resolve({}), clients, pace) == pytest.approx((epochs, rate_factor))


@pytest.mark.parametrize(("steps", "epochs"), [(2, 5), (10, 3), (40, 1)])
def test_muon_takes_30_steps_at_any_pace_also_behind_a_site(steps, epochs):
    site = ClientRecord(examples=8 * 32 * steps, devices=8)
    assert local_work(resolve({"optimizer": "muon"}), [site], 0) == (epochs, 1)


@pytest.mark.parametrize(("given", "epochs"), [({"local_epochs": 1}, 1), ({"epsilon": 3}, 0.5)])
def test_muon_keeps_epochs_that_are_set(given, epochs):
    settings = resolve({"optimizer": "muon"} | given)
    assert local_work(settings, [ClientRecord(examples=10)], 1) == (epochs, 1)


@pytest.fixture
def trained_epochs(monkeypatch):
    asked, train = [], TorchTrainer.train

    def noted(trainer, request):
        asked.append(request.config.epochs)
        return train(trainer, request)

    def run(task=LINEAR, **settings):
        asked.clear()
        fedmq.simulate(task, clients=[blobs(64)], **{"validation": blobs(90)} | settings)
        return list(asked)

    monkeypatch.setattr(TorchTrainer, "train", noted)
    return run


def test_a_device_trains_for_the_announced_epochs_which_fade_with_no_gain(trained_epochs):
    epochs = trained_epochs(validation=None, holdout=0, rounds=13, policy="always")
    assert epochs == pytest.approx([max(1, 3 * 0.9**stalls) for stalls in range(13)])


@pytest.mark.parametrize(
    "tuned",
    [
        {"local_epochs": 1},
        {"local_steps": 50},
        {"learning_rate": 0.03},
        {"momentum": 0.5},
        {"optimizer": "sgd"},
        {"preset": "fedavg"},
        {"compute_budget": 100},
        {"task": fedmq.Task(LINEAR.model, optimizer=torch.optim.SGD)},
    ],
    ids=lambda tuned: next(iter(tuned)),
)
def test_a_user_who_tunes_the_training_gets_one_epoch(trained_epochs, tuned):
    assert set(trained_epochs(rounds=2, **tuned)) == {1}


def test_a_resumed_run_goes_on_at_its_pace(trained_epochs, tmp_path):
    settings = {"validation": None, "holdout": 0, "policy": "always", "out": tmp_path}
    trained_epochs(rounds=2, **settings)
    assert trained_epochs(rounds=3, **settings) == pytest.approx([3 * 0.9**2])
    rounds = json.loads((tmp_path / "summary.json").read_bytes())["rounds"]
    assert [row["epochs"] for row in rounds] == pytest.approx([3, 2.7, 2.43])


def test_a_drift_restores_the_pace_though_the_aggregator_restarts(tmp_path):
    federation = tiny(1, rounds="none", out=tmp_path)
    with open_aggregator(federation.spec, federation.settings, b"run1") as app:
        app.run.tuner.rules()["progress"].slow_down()
        app.run.amend()
        app.run.add_finding("a", Finding(app.run.id, "lasted", 500, 32))
    with open_aggregator(federation.spec, federation.settings, b"run2") as app:
        assert app.run.tuner.rules()["progress"].pace == 1
