import numpy as np
import pytest
import torch

from fedmq_client.device import DailyBytes, DeviceStatus, OwnerLimits, Sensors
from fedmq_client.policy.controller import ParticipationController
from fedmq_client.policy.costs import Workload
from fedmq_client.policy.dqn import DQN, QNetwork
from fedmq_client.policy.interfaces import Outcome
from fedmq_client.policy.learned import DQNPolicy
from fedmq_client.state_store import StateStore
from fedmq_shared.protocol.messages import Announcement, Join, RewardTerms, Skip, Telemetry

USUAL = Workload(transfer_seconds=1.0, train_seconds=1.0)


def announcement(beta=0.3):
    terms = RewardTerms(0.5, beta, 0.2, 0.0, 0.5)
    return Announcement(b"", 1, "open", 1, 0, b"", 60.0, 0.8, terms, 0.03, 0.02)


def controller(spec="dqn", folder=None, status=None, **limits):
    return ParticipationController(
        "pi",
        np.array([50, 50]),
        spec,
        OwnerLimits(**limits),
        lambda: status or DeviceStatus(),
        StateStore(folder),
        np.random.default_rng(0),
    )


def join_rate(controller, rounds, gain, beta=0.3):
    joins = 0
    for _ in range(rounds):
        if isinstance(controller.choose(announcement(beta), None, 0, USUAL), Join):
            controller.learn(Outcome(1, True, gain, 1.0, 1.0, gain / 2, gain / 2 - beta - 0.2), 1.0)
            joins += 1
    return joins / rounds


def test_the_backward_pass_agrees_with_autograd():
    rng = np.random.default_rng(0)
    network = QNetwork(5, 3)
    network.weights[:] = rng.normal(size=network.weights.shape)
    states, actions, targets = rng.normal(size=(7, 5)), rng.integers(3, size=7), rng.normal(size=7)
    parts = network.into, network.out_of, network.bypass
    into, out_of, bypass = leaves = [torch.tensor(p).requires_grad_() for p in parts]
    x = torch.tensor(states)
    values = ((x @ into).relu() @ out_of + x @ bypass).cumsum(1)[range(7), actions]
    torch.nn.functional.huber_loss(values, torch.tensor(targets), reduction="sum").backward()
    expected = np.concatenate([leaf.grad.numpy() for leaf in leaves], axis=None)
    np.testing.assert_allclose(network.gradient(states, actions, targets), expected, atol=1e-12)


def test_the_dqn_learns_that_waiting_pays(monkeypatch):
    monkeypatch.setattr("fedmq_client.policy.dqn.WEIGHT_DECAY", 0)
    tired, rested = np.eye(2)
    states, actions = np.array([tired, tired, rested, rested]), np.array([0, 1, 0, 1])
    dqn, next_states = DQN(np.zeros((2, 2))), np.array([rested, tired, rested, tired])
    for _ in range(4000):
        dqn.learn(states, actions, np.array([0, 0.5, 0, 3]), next_states)
    # A tired join pays 0.5, but taking turns is worth 3 / (1 − 0.5²) = 4 when rested.
    assert dqn.online(np.eye(2)) == pytest.approx(np.array([[2, 1.5], [2, 4]]), abs=0.1)


@pytest.mark.parametrize("spec", ["dqn", "threshold"])
@pytest.mark.parametrize(("gain", "low", "high"), [(2.0, 0.85, 1), (0.0, 0, 0.2)])
def test_it_joins_when_that_pays(spec, gain, low, high):
    client = controller(spec)
    join_rate(client, 20, gain)
    assert low <= join_rate(client, 60, gain) <= high


def test_it_follows_a_price_that_it_has_never_seen():
    client = controller()
    join_rate(client, 30, 2.0)
    assert join_rate(client, 10, 2.0, beta=4.0) <= 0.2  # a rest raises the offer up to 2.5
    assert join_rate(client, 10, 2.0) >= 0.8


def priced(**terms):
    return announcement()._replace(terms=announcement().terms._replace(**terms))


@pytest.mark.parametrize(
    ("terms", "grown"), [({}, 1.54), ({"round_seconds": None}, 1), ({"byte_price": 1e-4}, 1)]
)
def test_a_rest_raises_the_expected_gain_except_under_a_charge_or_in_the_papers_units(terms, grown):
    client, news = controller("random:0"), priced(**terms)
    for _ in range(3):
        client.choose(news, None, 0, USUAL)
    assert client.observe(news, USUAL).expected_gain == pytest.approx(grown)


REPORT = Telemetry(900, 400, 1.0, 8.0, 1.0, 0, None, None)


def test_the_expected_charge_follows_the_bytes_that_the_last_join_moved():
    client = controller()
    client.costs.observe(REPORT, Workload(size=1000))
    seen = client.observe(priced(byte_price=0.001), USUAL._replace(size=2000))
    assert seen.cost == pytest.approx(0.3 + 0.2 + 2.6)


def test_the_dqn_does_not_learn_to_ignore_a_charge_that_it_could_not_pay():
    client, news, large = controller(), priced(byte_price=0.01), USUAL._replace(size=1000)
    joins = 0
    for _ in range(400):
        if isinstance(client.choose(news, None, 0, large), Join):
            client.learn(Outcome(1, True, 1.0, 1.0, 1.0, 0.0, -0.5), 1.0)
            joins += 1
    skipping, training, _ = client.policy.values(client.observe(news, large))
    assert joins > 5 and training - skipping == pytest.approx((0.5 - 10.5) / 11, abs=0.05)


def test_the_dqn_avoids_a_fine_that_is_larger_than_its_cost():
    client, cheap = controller(), Workload(train_seconds=0.01)
    for _ in range(40):
        client.learn(Outcome(1, True, -0.1, 0.0, 0.01, -0.05, -0.052), 1.0)
    seen = client.observe(priced(round_seconds=None), cheap)
    skipping, training, _ = client.policy.values(seen)
    assert seen.offer < -seen.cost and training < skipping


def test_work_at_a_price_of_nothing_is_not_taken_for_a_rejection():
    client = controller("always")
    for _ in range(5):
        client.choose(priced(alpha=0.0), None, 0, USUAL)
        client.learn(Outcome(1, True, 1.0, 1.0, 1.0, 0.0, -0.5), 1.0)
    assert client.observe(priced(alpha=2.0), USUAL).offer == pytest.approx(2.0)


def q_values(client):
    return client.policy.values(client.observe(announcement(), USUAL))


def test_the_dqn_survives_a_restart(tmp_path):
    before = controller(folder=tmp_path)
    join_rate(before, 20, 2.0)
    before.choose(announcement(), None, 0, USUAL)
    after = q_values(controller(folder=tmp_path))
    assert after == q_values(before) != q_values(controller())


@pytest.mark.parametrize("spec", ["dqn", "threshold"])
def test_costs_and_gains_survive_a_restart_but_not_a_new_run(tmp_path, spec):
    def known(client):
        workload = client.costs.workload(1000, 3.0, 5.0, 0.1, 40)
        seen = client.observe(priced(byte_price=0.001), workload)
        return workload, seen.offer, seen.cost, seen.join_rate

    before = controller(spec, tmp_path)
    before.enter_run(b"first")
    before.costs.observe(REPORT, before.costs.workload(1000, 1.0, None, 0.1, 40))
    before.costs.round_trip = 0.08
    before.costs.workload(1000, 1.0, None, 0.1, 40)
    join_rate(before, 5, 2.0)
    for _ in range(2):
        before.learn(Outcome(1, False, 0.0, 1.0, 1.0, 0.0, -0.5), 1.0)
    before.choose(announcement(beta=50), None, 0, USUAL)
    controller(spec, tmp_path).save()  # a start that finds no aggregator
    after = controller(spec, tmp_path)
    after.enter_run(b"first")
    assert known(after) == known(before) != known(controller(spec))
    after.enter_run(b"second")
    assert known(after) == known(controller(spec))


def test_a_damaged_state_file_is_set_aside(tmp_path, caplog):
    (tmp_path / "policy.safetensors").write_bytes(b"garbage")
    assert isinstance(controller(folder=tmp_path).choose(announcement(), None, 0, USUAL), Join)
    assert (tmp_path / "policy.damaged").read_bytes() == b"garbage"
    assert "damaged" in caplog.text


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"min_battery": 30}, "battery"),
        ({"max_temperature": 70}, "temperature"),
        ({"daily_bytes": 1000}, "bytes"),
    ],
)
def test_an_owners_limit_outranks_the_policy(limits, reason):
    client = controller("always", status=DeviceStatus(battery=20, temperature=80), **limits)
    assert client.choose(announcement(), None, 600, Workload(size=500)) == Skip(1, reason)


def test_a_limit_on_a_sensor_that_is_missing_does_not_bind():
    client = controller("always", min_battery=30, max_temperature=70)
    assert isinstance(client.choose(announcement(), None, 0, USUAL), Join)
    assert Sensors()().memory_mib > 10


def test_daily_bytes_survive_a_restart_and_expire_after_a_day(tmp_path):
    controller("always", tmp_path, daily_bytes=1000).choose(announcement(), None, 900, USUAL)
    restarted = controller("always", tmp_path, daily_bytes=1000)
    assert isinstance(restarted.choose(announcement(), None, 0, Workload(size=200)), Skip)
    daily = DailyBytes()
    daily.add(100, 900)
    assert [daily.total(hour) for hour in (0, 124, 125)] == [900, 900, 0]


def test_a_stored_dqn_of_another_shape_is_passed_over(tmp_path):
    StateStore(tmp_path).save("policy", {"online": np.ones(799), "q_online": np.ones(5)})
    assert q_values(controller(folder=tmp_path)) == q_values(controller())


def test_a_device_whose_updates_are_rejected_soon_stays_away():
    client, joins = controller("threshold"), 0
    for _ in range(60):
        if isinstance(client.choose(announcement(0.0), None, 0, USUAL), Join):
            client.learn(Outcome(1, False, 0.0, 1.0, 1.0, 0.0, -0.2), 1.0)
            joins += 1
    assert joins <= 8


def test_a_client_follows_the_runs_policy_only_if_its_owner_named_none():
    follower, owned = controller(None, min_battery=30), controller("always")
    for client in (follower, owned):
        client.follow("random:0.001")
    assert (join_rate(follower, 20, 2.0), join_rate(owned, 20, 2.0)) == (0, 1)


@pytest.mark.parametrize("spec", ["os:system", "rule.py:Rule", "a policy of a later release"])
def test_a_policy_from_the_broker_is_never_imported(spec, caplog):
    client = controller(None)
    client.follow(spec)
    assert isinstance(client.policy, DQNPolicy) and "unknown here" in caplog.text


def test_a_run_under_another_policy_leaves_the_dqn_as_it_was(tmp_path):
    client = controller(None, tmp_path)
    join_rate(client, 10, 2.0)
    client.enter_run(b"second")
    learned = q_values(client)
    client.follow("threshold")
    join_rate(client, 5, 0.0)
    restarted = controller(None, tmp_path)
    restarted.enter_run(b"third")
    assert q_values(restarted) == learned
