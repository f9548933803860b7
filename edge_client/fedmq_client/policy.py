"""Whether to join a round."""

from typing import NamedTuple, Protocol

import numpy as np

from fedmq_shared import payoff
from fedmq_shared.messages import Announcement, Receipt, Terms
from fedmq_shared.tensors import Tensors


class Choice(NamedTuple):
    join: bool
    values: tuple[float, float] | None = None  # of skipping and of joining


class Policy(Protocol):
    def choose(self, announcement: Announcement) -> Choice: ...

    def learn(self, receipt: Receipt) -> None:
        """The outcome of the last choice to join, however many rounds later it comes."""

    def arrays(self) -> Tensors:
        """The live arrays that make up its state."""


class AtRandom:
    def __init__(self, chance: float, rng: np.random.Generator) -> None:
        self._chance = chance
        self._rng = rng

    def choose(self, announcement: Announcement) -> Choice:
        return Choice(self._rng.random() < self._chance)

    def learn(self, receipt: Receipt) -> None:
        pass

    def arrays(self) -> Tensors:
        return {}


class Threshold:
    """Joins when its recent payoff was positive, and now and then to see if that has changed."""

    MEMORY = 0.7
    RETRY_CHANCE = 0.1

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._recent_payoff = np.zeros(1)
        self._terms: Terms | None = None

    def choose(self, announcement: Announcement) -> Choice:
        self._terms = announcement.terms
        return Choice(bool(self._recent_payoff[0] >= 0) or self._rng.random() < self.RETRY_CHANCE)

    def learn(self, receipt: Receipt) -> None:
        if terms := self._terms:
            earned = payoff.pay(terms, receipt.gain, receipt.bonus)
            earned -= payoff.cost(terms, receipt.communication, receipt.compute)
            self._recent_payoff += (1 - self.MEMORY) * (earned - self._recent_payoff)

    def arrays(self) -> Tensors:
        return {"recent_payoff": self._recent_payoff}
