"""The DQN's actions, and how it follows the device's condition."""

from dataclasses import replace

import numpy as np
import pytest
from support import digits, entries

from fedmq_aggregator.records import Entry
from fedmq_aggregator.tuning.fedfa import FedFAEvidence
from fedmq_client.policy.baselines import ThresholdPolicy
from fedmq_client.policy.interfaces import Bid, Observation, Outcome
from fedmq_client.policy.learned import DQNPolicy, name_of
from fedmq_shared.payoff import next_join_rate
from fedmq_shared.protocol.messages import RewardTerms

TERMS = RewardTerms(0.5, 0.3, 0.2, 0.0, 0.5)


def late_actions(pay=lambda action, away: 1.0, *, offer=1.0, cost=0.7, short_cost=0, **condition):
    """A device's last 30 choices of 80. `pay` is told how many rounds it has been away."""
    rng = np.random.default_rng(0)
    policy, actions, rate, away = DQNPolicy(np.array([50, 50]), rng), [], 0.5, 0
    for round_ in range(1, 81):
        seen = {"battery": None, "offer": offer, "cost": cost, "join_rate": rate} | condition
        now = Observation("a", round_, 0.5, TERMS, 100, 1, temperature=None, rng=rng, **seen)
        actions.append(action := policy.choose(now))
        if action != "skip":
            paid, spent = pay(action, away), short_cost if action == "train-short" else cost
            policy.learn(Outcome(round_, True, paid, 1.0, 1.0, paid, paid - spent))
        rate, away = next_join_rate(rate, action != "skip"), away + 1 if action == "skip" else 0
    return actions[-30:]


@pytest.mark.parametrize(
    ("condition", "action"),
    [
        ({}, "train-plain"),
        ({"fedfa_advantage": 0.4}, "train-fedfa"),
        ({"fedfa_advantage": -0.4}, "train-plain"),
        ({"cost": 2.0}, "skip"),
        ({"short": Bid(0.4, 0.3)}, "train-plain"),
        ({"battery": 0.0, "cost": 0.9}, "skip"),
        ({"battery": 0.0, "plugged_in": True}, "train-plain"),
    ],
)
def test_the_dqn_takes_the_action_that_pays(condition, action):
    assert late_actions(**condition).count(action) >= 25


def test_a_dear_device_joins_for_a_short_round():
    actions = late_actions(cost=1.2, short=Bid(1.0, 0.3), short_cost=0.3)
    assert actions.count("train-short") >= 25


def test_a_few_poor_receipts_do_not_hold_a_well_paid_device_to_short_joins():
    gains = iter([0, 0, 0, *[1.5] * 80])
    actions = late_actions(lambda *_: next(gains), cost=0.1, short=Bid(0.63, 0.04), short_cost=0.04)
    assert set(actions) == {"train-plain"}


def test_it_waits_out_a_slowdown_that_a_myopic_rule_would_not():
    rng = np.random.default_rng(0)
    usual = Observation("a", 1, 0.5, TERMS, 100, 1, None, None, rng, offer=1.0, cost=0.8)
    policy, slowed = DQNPolicy(np.array([50, 50]), rng), replace(usual, slowdown=8.0)
    assert [name_of(np.argmax(policy.values(seen)), seen) for seen in (usual, slowed)] == [
        "train-plain",
        "skip",
    ]
    assert ThresholdPolicy().choose(slowed) == "train"


def test_receipts_outweigh_an_offer_that_is_not_met():
    assert late_actions(lambda *_: 0.0).count("skip") >= 20


def test_receipts_outweigh_the_federations_evidence_on_fedfa():
    actions = late_actions(lambda action, _: float(action == "train-plain"), fedfa_advantage=0.1)
    assert actions.count("train-fedfa") <= 5


def test_only_the_ratio_of_offer_and_cost_matters():
    small = late_actions(lambda *_: 0.6 / 512, offer=1 / 512, cost=0.7 / 512)
    assert small == late_actions(lambda *_: 0.6)


def test_the_dqn_rations_a_privacy_budget():
    assert 5 <= late_actions(privacy_left=0.3).count("train-plain") <= 16


def test_the_pooled_evidence_can_outweigh_the_prior():
    evidence, rng = FedFAEvidence(), np.random.default_rng(0)
    assert evidence.advantage(overfits=False) < 0 < evidence.advantage(overfits=True)
    for round_ in range(30):
        uses = (rng.random(10) < 0.3).tolist()
        rows = [
            Entry(round_, f"c{n}", round_, "accepted", gain=n + use, augmented=use)
            for n, use in enumerate(uses)
        ]
        evidence.observe(rows)
    assert evidence.advantage(overfits=False) == pytest.approx(1 - 0.4, abs=0.25)


def test_short_joins_do_not_count_against_the_side_that_they_take():
    evidence = FedFAEvidence()
    for round_ in range(30):
        works = [0.25 if (n + round_) % 2 else 1.0 for n in range(6)]
        evidence.observe(
            [
                Entry(round_, f"c{n}", round_, "accepted", gain=w**0.5, augmented=w < 1, work=w)
                for n, w in enumerate(works)
            ]
        )
    assert evidence.advantage(overfits=True) == pytest.approx(0.4)


def test_the_action_reaches_the_summary_and_the_ledger(tmp_path):
    def alternate(seen):
        return "train-fedfa" if seen.client == "client-1" and seen.round > 1 else "train"

    federation = digits(
        model="cnn", clients=2, rounds=3, samples=200, policy="python:it", out=tmp_path
    )
    federation = replace(
        federation, bare_spec=replace(federation.bare_spec, objects={"python:it": alternate})
    )
    rounds = federation.simulate().summary["rounds"]
    assert [row["augmented"] for row in rounds] == [[], ["client-1"], ["client-1"]]
    assert [entry.augmented for entry in entries(tmp_path)] == [
        False,
        False,
        False,
        True,
        False,
        True,
    ]
