"""Simple policies, which the DQN is measured against."""

import numpy as np

from fedmq_client.policy.interfaces import Action, Observation, Outcome
from fedmq_shared.averages import ema
from fedmq_shared.tensors.packing import Tensors

PAYOFF_DECAY = 0.7
RETRY_CHANCE = 0.1


class RandomPolicy:
    """Trains with a fixed chance."""

    def __init__(self, chance: float) -> None:
        self._chance = chance

    def choose(self, observation: Observation) -> Action:
        return "train" if observation.rng.random() < self._chance else "skip"


class ThresholdPolicy:
    """Trains when its recent payoff was positive, and now and then to see if that has changed."""

    def __init__(self) -> None:
        self._recent_payoff = 0.0

    def choose(self, observation: Observation) -> Action:
        trains = self._recent_payoff >= 0 or observation.rng.random() < RETRY_CHANCE
        return "train" if trains else "skip"

    def learn(self, outcome: Outcome) -> None:
        self._recent_payoff = ema(self._recent_payoff, outcome.payoff, PAYOFF_DECAY)

    def state_dict(self) -> Tensors:
        return {"recent_payoff": np.array([self._recent_payoff])}

    def load_state_dict(self, state: Tensors) -> None:
        if "recent_payoff" in state:
            self._recent_payoff = float(state["recent_payoff"][0])
