"""What a past round's outcome would pay a device now: the reward that its DQN replays."""

import numpy as np

from fedmq_client.policy.interfaces import Observation, Outcome
from fedmq_shared import payoff
from fedmq_shared.averages import Number
from fedmq_shared.protocol.messages import RewardTerms
from fedmq_shared.tensors.packing import Array

GAIN, ACCEPTED, COMMUNICATION, COMPUTE = range(4)
"""The columns of an outcome, as it would have been without FedFA on an idle device."""

USUAL_COST = 1.0  # the C, and the L, of the federation's median device
FEDFA_SLOWDOWN = 1.2
PRIVACY_PRICE = 8.0  # for each unit by which the join rate passes what the budget pays for
_MAX_LOG_COST = 30.0


class Prices:
    """One round's terms, and the device's condition in it.

    `last_link` is the C of the last join, and `link_belief` the chance that it still holds.
    `usual_load` is the load that the device has had for so long that waiting will not end it.
    """

    def __init__(
        self,
        observation: Observation,
        last_link: float,
        link_belief: float,
        usual_load: float,
        own_reward: bool,
    ) -> None:
        self.observation = observation
        terms = observation.terms
        # Only the ratios of the terms matter, and a site's are all small.
        self.unit = unit = min(1.0, sum(terms[:3])) or 1.0
        self.terms = RewardTerms._make([*(term / unit for term in terms[:-1]), terms.seldom_rate])
        if own_reward:  # a user's rule cannot be applied afresh, so its pay is replayed as it was
            self.terms = self.terms._replace(alpha=1.0, base_bonus=0.0, seldom_bonus=0.0)
        self.slowdown = max(1.0, observation.load)
        self._passing_load = max(0.0, self.slowdown - usual_load)
        self._last_link, self._link_belief = last_link, link_belief
        is_draining = observation.battery is not None and not observation.plugged_in
        self._scarcity = 2 - (observation.battery or 0) / 100 if is_draining else 1.0

    def payoff(self, outcomes: Array, join_rates: Array, *, fedfa: bool) -> Array:
        accepted, seen = outcomes[:, ACCEPTED], self.observation
        gain = outcomes[:, GAIN] + fedfa * accepted * (seen.fedfa_advantage or 0.0)
        earned = payoff.pay(self.terms.alpha, gain, accepted * payoff.bonus(self.terms, join_rates))
        overspent = np.maximum(0, join_rates - seen.privacy_left)
        net: Array = earned - self._cost(outcomes, fedfa) - PRIVACY_PRICE * overspent
        return net

    def is_busy(self, outcome: Array) -> bool:
        """Whether the load alone adds more than a usual device's L to this outcome's cost."""
        return bool(self._contention(slowed(outcome[COMPUTE], self.slowdown)) > USUAL_COST)

    def _cost(self, outcomes: Array, fedfa: bool) -> Array:
        past = outcomes[:, COMMUNICATION]
        link = past + self._link_belief * (self._last_link - past)
        compute = slowed(outcomes[:, COMPUTE], self.slowdown * FEDFA_SLOWDOWN**fedfa)
        compute = compute + self._contention(compute)
        return self._scarcity * payoff.cost(self.terms.beta, self.terms.gamma, link, compute)

    def _contention(self, compute: Number) -> Number:
        """Each process that shares the core also waits, so L counts again for each of them.

        Only a passing load counts, and only on the part over the usual L. Otherwise clients that
        share a machine would quit, those with most data first.
        """
        extra: Number = self._passing_load * np.maximum(0, compute - USUAL_COST)
        return extra


def plain_outcome(outcome: Outcome, prices: Prices | None) -> Array:
    """A round's outcome, with what FedFA and the device's load did to it taken out."""
    advantage = (prices and prices.observation.fedfa_advantage) or 0.0
    slowdown = (prices.slowdown if prices else 1.0) * FEDFA_SLOWDOWN**outcome.augmented
    gain = outcome.gain if outcome.standard_reward else outcome.pay / (prices.unit if prices else 1)
    gain -= advantage * (outcome.augmented and outcome.accepted)
    granted = outcome.accepted * outcome.credibility
    return np.array([gain, granted, outcome.communication, slowed(outcome.compute, 1 / slowdown)])


def slowed(cost: Number, factor: float) -> Number:
    """A cost of log₂(1 + relative seconds), for `factor` times the seconds."""
    bounded = np.minimum(cost, _MAX_LOG_COST)
    result: Number = cost - bounded + np.log2(1 + factor * (2**bounded - 1))
    return result
