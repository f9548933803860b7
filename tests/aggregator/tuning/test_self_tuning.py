import math

import numpy as np
import pytest
from support import LINEAR, blobs, entries, tiny
from torch import nn

import fedmq
from fedmq_aggregator.evaluation.central import Score
from fedmq_aggregator.model.global_model import GlobalModel
from fedmq_aggregator.model.momentum import MomentumSearch
from fedmq_aggregator.tuning.density import DensityController
from fedmq_aggregator.tuning.progress import Progress
from fedmq_client.torch.trainer import TorchTrainer
from fedmq_shared.compression.codecs import CODECS
from fedmq_shared.config.loading import resolve
from fedmq_shared.config.roles import SIMULATION
from fedmq_shared.dataset import ArrayDataset
from fedmq_shared.protocol.messages import Telemetry
from fedmq_shared.tensors.layout import Layout, Slot, Weights


class Bowl:
    """The loss is the squared distance from 1."""

    def score(self, weights):
        return Score(0.0, -float((weights.vector[0] - 1) ** 2), None)


@pytest.mark.parametrize(("share", "momentum"), [(0.002, 0.9), (1.0, 0.0)])
def test_momentum_rises_for_short_steps_and_stays_off_for_full_ones(share, momentum):
    layout = Layout([Slot("w", "float32", (1,), "trained")])
    model = GlobalModel(layout, Weights(np.zeros(1, "f4"), {}), CODECS["dense"])
    search = MomentumSearch(model, Bowl())
    for _ in range(6 if momentum else 1):
        update = np.float32(share) * (1 - model.master.vector)
        model.optimizer.momentum = search.choose(update, {})
        model.advance(update, {}, 1)
    resumed = MomentumSearch(model, Bowl())
    resumed.load_state_dict(search.state_dict())
    assert resumed.state_dict()["momentum"] == model.optimizer.momentum == momentum


def progress_after(losses):
    progress = Progress()
    for loss in losses:
        progress.observe(Score(0.5, -loss, None))
    return progress


def test_late_participation_falls_once_learning_stalls_and_returns_with_it():
    stalled = [2, 1, *[0.999] * 10]
    targets = [
        progress_after(each).work_needed(20, is_late=True)
        for each in (stalled[:-1], stalled, [*stalled, 0.9])
    ]
    assert targets == [0.9, 0.5, 0.9]


def test_a_sample_of_the_fleet_does_after_a_stall_unless_much_loss_is_left():
    histories = [4, 1], [4, 1, 1], [4, 1, 1, 0.5], [4, 2, 2], [4, *[2] * 11]
    needed = [progress_after(each).work_needed(20, is_late=False) for each in histories]
    assert needed == [0.9, 0.5, 0.5, 0.9, 0.5]
    for losses in ([4, 1, 1], [1] * 12):
        progress = progress_after(losses)
        assert [progress.work_needed(n, is_late=False) for n in (1, 2, 4)] == [1, 1, 0.5]


def test_the_pace_fades_with_each_stall_and_survives_a_restart():
    resumed = Progress()
    resumed.load_state_dict(progress_after([2, 1, 1, 0.5, 0.499]).state_dict())
    assert (resumed.pace, resumed.loss_left) == pytest.approx((0.81, 0.25))


def test_overfitting_takes_a_lasting_rise_and_is_remembered():
    assert not progress_after([1, 2, 2, 1, 2, 2]).has_overfitted
    assert progress_after([1, 2, 2, 2, 0.5]).has_overfitted


def density_after(*shares, pace=1, loss_left=0.1, headroom=math.inf):
    controller, progress = DensityController(), progress_after([1, loss_left])
    progress.pace = pace
    reports = [Telemetry(0, 0, 0, 0, 0, 0, None, None, share) for share in shares]
    for _ in range(20):
        controller.observe(progress, reports, headroom)
    return controller.density


def test_density_follows_the_median_report_within_bounds():
    densities = density_after(0.1, 0.1, 1), density_after(0, 0.9, 0.9), density_after(None)
    assert densities == (0.12, 0.015, 0.02)


def test_a_slowing_run_is_sent_more_of_each_update_as_far_as_there_is_headroom():
    assert density_after(0.55) == 0.015
    # At a lead of 0.075 the aim is 0.5, so 20 rounds miss 0.4 of energy in all.
    for pace, left in (0.175, 0.1), (0.675, 0.6):
        density = density_after(0.48, pace=pace, loss_left=left)
        assert density == pytest.approx(0.02 * math.exp(2 * 0.4))
    assert density_after(0.55, pace=0) == 0.12
    assert density_after(0.55, pace=0, headroom=0) == 0.015
    assert density_after(0.55, pace=0, headroom=1.01) == pytest.approx(0.02 * 1.01**20)


@pytest.mark.parametrize(
    ("weights", "clients", "densities"),
    [
        (10**6, 4, (0.02, 0.02)),
        (10**6, 8, (0.0125, 0.02)),
        (10**6, 100, (0.01, 0.02)),
        (16_000, 100, (0.05, 0.1)),
        (500, 100, (1, 1)),
    ],
)
def test_a_large_fleet_uploads_less_than_it_downloads(weights, clients, densities):
    layout = Layout([Slot("w", "float32", (weights,), "trained")])
    chosen = DensityController().choose(resolve({}), layout, 0, clients, takes_mean=True)
    assert chosen == pytest.approx(densities)


def test_late_density_yields_to_a_tight_budget_and_to_a_stall_but_not_to_a_generous_budget(
    monkeypatch,
):
    monkeypatch.setattr(Progress, "loss_left", 0.2)
    monkeypatch.setattr(
        "fedmq_aggregator.tuning.density.LAST_AIM", 0.9
    )  # its updates compress well
    monkeypatch.setattr("fedmq_aggregator.tuning.progress.PACE_DECAY", 0.5)
    monkeypatch.setattr(
        "fedmq_aggregator.tuning.progress.MIN_LOSS_GAIN", 1e9
    )  # so all rounds stall
    wide = fedmq.Task(lambda: nn.Sequential(nn.Linear(400, 300), nn.ReLU(), nn.Linear(300, 3)))

    def loads(**values):
        result = tiny(task=wide, shape=(400,), rounds=12, learning_rate=1e-3, **values).simulate()
        return [row["bytes"] for row in result.summary["rounds"]]

    free = loads()
    assert min(free[-4:]) > 1.5 * free[3]
    assert loads(budget=10**9) == free
    assert max(loads(budget=round(1.5 * free[3]))[4:]) < 1.5 * free[3]
    monkeypatch.setattr("fedmq_aggregator.tuning.progress.PATIENCE", 0)
    assert max(loads()[4:]) < 1.5 * free[3]


@pytest.mark.parametrize(("convolution", "shape"), [(nn.Conv2d, (1, 4, 4)), (nn.Conv1d, (1, 6))])
def test_fedfa_starts_once_a_model_of_images_overfits(convolution, shape, monkeypatch):
    asked, train = [], TorchTrainer.train

    def noted(trainer, request):
        asked.append(request.config.augment)
        return train(trainer, request)

    def noise(seed):
        rng = np.random.default_rng(seed)
        return ArrayDataset(rng.standard_normal((30, *shape), np.float32), np.arange(30) % 3)

    monkeypatch.setattr(TorchTrainer, "train", noted)
    task = fedmq.Task(lambda: nn.Sequential(convolution(1, 8, 3), nn.Flatten(), nn.Linear(32, 3)))
    fedmq.simulate(task, clients=[noise(0)], validation=noise(1), local_epochs=9, rounds=12)
    assert (asked[0], asked[-1]) == ("none", "fedfa" if len(shape) == 3 else "none")


def test_an_honest_large_client_is_waited_for_and_gets_its_weight(tmp_path):
    clients = [blobs(count, count) for count in (3000, 30, 31, 32)]
    settings = {"rounds": 3, "learning_rate": 0.002, "out": tmp_path}
    fedmq.simulate(LINEAR, clients=clients, validation=blobs(90), **settings)
    first = entries(tmp_path)[0]
    assert (first.client, first.round) == ("client-0", 1)
    assert first.share == pytest.approx(3000 / 3093)


def test_a_client_too_slow_for_one_step_is_late_and_still_counts(tmp_path):
    rows = tiny(4, slow="1:100", rounds=60, out=tmp_path).simulate().summary["rounds"]
    lengths = np.diff([0, *(row["seconds"] for row in rows)])
    assert lengths[1:-1].max() < 3 * np.median(lengths)
    assert any(entry.staleness > 5 and entry.share for entry in entries(tmp_path))


def test_a_resumed_run_keeps_the_rules_that_it_began_with(tmp_path):
    tiny(out=tmp_path, preset="frugal", rounds=2).simulate()
    settings = resolve({"out": tmp_path, "quorum": 0.5}, role=SIMULATION)
    assert (settings.quorum, settings.participation, settings.low_rank) == (0.5, 0.42, False)


@pytest.mark.parametrize(("size", "density"), [(10**6, 0.05), (10_000, 0.4), (2000, 1.0)])
def test_muon_gets_two_and_a_half_times_the_density(size, density):
    layout = Layout([Slot("w", "float32", (size,), "trained")])
    settings = resolve({"optimizer": "muon"})
    chosen = DensityController().choose(settings, layout, 0, 5, takes_mean=True)
    assert chosen == pytest.approx((density, density))
