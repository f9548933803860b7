"""What a device expects to gain by joining, from its receipts."""

import math
from typing import Any

from fedmq_client.policy.interfaces import Outcome
from fedmq_shared import payoff
from fedmq_shared.averages import ema
from fedmq_shared.protocol.messages import RewardTerms

GAIN_DECAY = 0.85  # one gain says little of the next
GROWTH, MAX_GROWTH = 0.18, 1.5  # with each skip, since the model forgets a resting device's data
DOUBT = 0.1  # n rejections leave this of the hope, to the power n·(n − 1)
FORGIVING = 0.98  # what each round leaves of n


class Worth:
    """A device's record in one run: its gains, its rejections and how often it joins."""

    def __init__(self) -> None:
        self.join_rate = payoff.FIRST_JOIN_RATE
        self._gain = 1.0  # for full work, with whose root it is taken to grow
        self._growth = 0.0  # since its last join
        self._rejections = 0.0  # lately; a gain that goes unpaid counts as one
        self._is_owed_pay = True  # for any gain, by the terms of its latest choice

    def expected_gain(self, work: float) -> float:
        gain = min(self._gain * (1 + self._growth) * math.sqrt(work), payoff.MAX_GAIN)
        return float(gain * DOUBT ** (self._rejections * max(0.0, self._rejections - 1)))

    def add_choice(self, terms: RewardTerms, *, joined: bool) -> None:
        self._is_owed_pay = terms.alpha > 0 and not terms.byte_price
        self.join_rate = payoff.next_join_rate(self.join_rate, joined)
        self._rejections *= FORGIVING
        # The paper has no such rule. While a budget binds all rest, so none gains on the others.
        grows = not joined and terms.round_seconds is not None and not terms.byte_price
        self._growth = min(self._growth + GROWTH, MAX_GROWTH) if grows else 0.0

    def add_outcome(self, outcome: Outcome, work: float) -> None:
        is_unpaid = outcome.gain > 0 >= outcome.pay and self._is_owed_pay
        if is_unpaid or not outcome.accepted:
            self._rejections += 1
        elif outcome.pay:
            self._rejections = max(0.0, self._rejections - 1)
        self._gain = ema(self._gain, outcome.gain / math.sqrt(work), GAIN_DECAY)

    def state_dict(self) -> dict[str, Any]:
        return {
            "join_rate": self.join_rate,
            "gain": self._gain,
            "growth": self._growth,
            "rejections": self._rejections,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.join_rate, self._gain = state["join_rate"], state["gain"]
        self._growth, self._rejections = state["growth"], state["rejections"]
