"""What a device measures, and how much it then does."""

from dataclasses import replace

import numpy as np
import pytest
from support import LINEAR, blobs, digits, entries

import fedmq
from fedmq.local.federation import Federation
from fedmq_client.policy.controller import ParticipationController
from fedmq_client.policy.costs import CostMeter, Workload
from fedmq_shared.protocol.messages import Skip, Telemetry


def meter(steps=100):
    """So many steps take 8 s on the idle device, and 1,000 bytes take 1 s."""
    costs, expected = CostMeter(), Workload(load=2.0, full_steps=steps)
    costs.observe(Telemetry(500, 500, 1.0, 8.0, 1.0, 0, None, None, work=0.5), expected)
    return costs


def test_a_first_join_is_a_trial_unless_work_is_to_be_full():
    works = [CostMeter().workload(0, 0, limit, 0.01, 40).work for limit in (600, None)]
    assert works == [0.1, 1]


def test_costs_follow_the_load_and_the_round_trip_without_a_join():
    costs = meter()
    assert costs.workload(2000, 1.0, None, 0.01, 40).slowdown == 1
    costs.round_trip = 0.08
    workload = costs.workload(2000, 3.0, None, 0.01, 40)
    assert (workload.transfer_seconds, workload.train_seconds) == pytest.approx((16, 24))
    assert workload.slowdown == pytest.approx(40 / (2 * 1.21 + 8 * 1.06))


def test_the_expected_time_follows_the_announced_epochs_without_a_join(monkeypatch):
    expected, choose = [], ParticipationController.choose

    def first_client_joins_once(controller, news, have, bytes_so_far, workload, privacy_left):
        if controller.name.endswith("0") and news.round > 1:
            expected.append(workload.train_seconds)
            return Skip(news.round, "policy")
        return choose(controller, news, have, bytes_so_far, workload, privacy_left)

    monkeypatch.setattr(ParticipationController, "choose", first_client_joins_once)
    unscored = {"validation": None, "holdout": 0}  # so the epochs fall from 3 by a tenth a round
    fedmq.simulate(LINEAR, clients=[blobs(64)] * 2, rounds=13, policy="always", **unscored)
    epochs = [seconds / expected[-1] for seconds in expected]
    assert epochs == pytest.approx([max(1, 3 * 0.9**past) for past in range(1, 13)], rel=0.01)


def test_a_stored_meter_with_no_time_for_a_step_measures_it_anew():
    costs = CostMeter()
    stored = {"round_trip": 0.02, "size_factor": 1, "seconds_per_byte": 0.001, "usual": [1, 1]}
    costs.load_state_dict(stored | {"train_seconds": 8.0})
    assert (costs.link_speed, costs.workload(0, 0, 600, 0.01, 40).work) == (1000, 0.1)


def test_a_slowdown_that_lasts_becomes_usual():
    costs = meter()
    slowdowns = [costs.workload(0, load, None, 0.01, 40).slowdown for load in [1] + [8] * 100]
    assert slowdowns[1] > 6 and slowdowns[-1] < 1.05


def test_a_short_join_keeps_its_bytes_and_at_least_one_step():
    full = meter(4).workload(1000, 0, None, 0.25, 40)
    assert full.shortened(0.5)[:5] == (0.5, 1, 1000, 1, 4)
    assert full.shortened(0.1).work == 0.25


@pytest.mark.parametrize(
    ("size", "limit", "shares"),
    [(1000, 9, (1, 1)), (1000, 5, (0.5, 1)), (8000, 8, (0.5, 0.5)), (1000, 0.01, (0.1, 0.25))],
)
def test_steps_and_bytes_are_fitted_to_the_limit(size, limit, shares):
    assert meter(10).workload(size, 0, limit, 0.1, 40)[:2] == pytest.approx(shares)


@pytest.mark.parametrize(("mode", "is_short"), [("async", True), ("sync", False)])
def test_a_slow_device_does_less_and_is_on_time(tmp_path, mode, is_short):
    settings = {"clients": 4, "partition": "iid", "slow": "1:8", "policy": "always", "rounds": 8}
    digits(**settings, mode=mode, out=tmp_path).simulate()
    slow, fast = entries(tmp_path)[-4:-2]
    assert (slow.staleness, fast.work, slow.work < 0.2) == (0, 1, is_short)
    assert slow.share == pytest.approx(fast.share / slow.work**0.5, rel=0.02)


def test_dear_devices_join_less_and_their_time_is_still_counted():
    fleet = digits(
        clients=8, partition="iid", slow="4:8", participation=0.4, rounds=20, mode="sync"
    )
    rounds = fleet.simulate().summary["rounds"][5:]
    joins = [int(name[-1]) for row in rounds for name in row["joined"]]
    assert sum(client < 4 for client in joins) < 0.4 * len(joins)
    assert all(row["device_seconds"] > row["cpu_seconds"] for row in rounds)


@pytest.mark.parametrize("settings", [{}, {"participation": 0.5}, {"mode": "sync"}])
def test_short_joins_are_bought_only_by_the_defaults(tmp_path, settings):
    digits(clients=6, partition="iid", rounds=12, out=tmp_path, **settings).simulate()
    works = [entry.work for entry in entries(tmp_path) if entry.round > 2]
    assert (min(works) < 0.5) == (not settings) and max(works) == 1


@pytest.mark.parametrize(("slow", "validated"), [("1:20", 10), (None, 9)])
def test_the_sole_owner_of_a_class_is_bought(slow, validated):
    whole = digits(clients=6, partition="iid", slow=slow)
    owner, *rest = whole.shards
    shards = [owner, *(share.subset(np.flatnonzero(share.labels < 9)) for share in rest)]
    spec = whole.bare_spec
    validation = spec.validation.subset(np.flatnonzero(spec.validation.labels < validated))
    nines = spec.test.subset(np.flatnonzero(spec.test.labels == 9))
    spec = replace(spec, validation=validation, test=nines)
    assert Federation.of(spec, shards, whole.settings).simulate().summary["test_accuracy"] > 0.4
