"""The DQN's third action, and how it follows the device's condition."""

from dataclasses import replace

import numpy as np
import pytest
from support import digits, entries

from fedmq_aggregator.records import Entry
from fedmq_aggregator.tuning.fedfa import FedFAEvidence
from fedmq_client.policy.interfaces import Observation, Outcome
from fedmq_client.policy.learned import DQNPolicy
from fedmq_shared.protocol.messages import RewardTerms

TERMS = RewardTerms(0.5, 0.3, 0.2, 0.6, 0.0, 0.5)


def late_actions(terms=TERMS, *, shared_load=0.0, size=1, rounds=slice(30, None), **condition):
    """What a device does once it has learned, over 20 usual rounds, that a round gains 0.3."""
    rng = np.random.default_rng(0)
    policy, actions = DQNPolicy(np.array([50, 50]), rng), []
    for round_ in range(1, 61):
        seen = {"battery": None, "load": min(round_ / 4, shared_load)}
        seen |= condition if round_ > 20 else {}
        seen |= {"fedfa_advantage": condition.get("fedfa_advantage")}
        now = Observation("a", round_, 0.5, terms, 100, 1, temperature=None, rng=rng, **seen)
        actions.append(action := policy.choose(now))
        if action != "skip":
            fedfa = action == "train-fedfa"
            compute = np.log2(1 + (size if shared_load else max(1, now.load)))
            gain = 0.3 + fedfa * (now.fedfa_advantage or 0)
            policy.learn(Outcome(round_, True, gain, 1.0, compute, 0, 0, augmented=fedfa))
    return actions[rounds]


@pytest.mark.parametrize(
    ("condition", "action"),
    [
        ({}, "train-plain"),
        ({"fedfa_advantage": 0.4}, "train-fedfa"),
        ({"fedfa_advantage": -0.4}, "train-plain"),
        ({"load": 16.0}, "skip"),
        ({"battery": 10.0}, "skip"),
        ({"battery": 10.0, "plugged_in": True}, "train-plain"),
    ],
)
def test_the_dqn_takes_the_action_that_pays(condition, action):
    assert late_actions(**condition).count(action) >= 25


def test_a_busy_device_waits_even_for_a_bonus_that_covers_its_own_cost_but_not_for_ever():
    generous = TERMS._replace(base_bonus=1.5)  # at a load of 8, β·C + γ·L is 0.3 + 0.2·log₂9 = 0.93
    actions = late_actions(generous, load=8.0, rounds=slice(20, None))
    assert actions[:8].count("skip") >= 7 and actions[-10:].count("skip") <= 1


@pytest.mark.parametrize("size", [1, 6])
def test_clients_that_load_one_machine_together_go_on_training(size):
    terms = TERMS._replace(base_bonus=1.0, seldom_bonus=3.0)  # as a run starts
    assert late_actions(terms, shared_load=5.0, size=size).count("train-plain") >= 25


def test_only_the_ratios_of_the_terms_matter():
    small = RewardTerms(*(term / 500 for term in TERMS[:-1]), TERMS.seldom_rate)
    assert late_actions(small, load=4.0) == late_actions(TERMS, load=4.0)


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
