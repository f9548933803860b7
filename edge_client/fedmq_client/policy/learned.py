"""The default policy: a DQN learns from receipts whether to train, and whether with FedFA.

It starts out by taking whatever its offers say pays best. Its rewards then show what those are
really worth, and the states that follow each choice show what waiting is worth.
"""

import math
from typing import NamedTuple

import numpy as np

from fedmq_client.policy.baselines import RETRY_CHANCE
from fedmq_client.policy.dqn import DQN
from fedmq_client.policy.interfaces import Action, Bid, Observation, Outcome
from fedmq_shared.tensors.packing import Array, Tensors

SKIP, TRAIN, FEDFA = range(3)
TEMPERATURE = 0.1  # without it, devices that are alike all join at the same price
REPLAY_SIZE, REPLAY_STEPS = 32, 8


class State(NamedTuple):
    """What the network is shown. Money is in units of the round's offer and cost together."""

    offer: float = 0.0  # of a short join or a full one, whichever pays better
    cost: float = 0.0
    fedfa_offer: float = 0.0  # what a full join with FedFA should add to that payoff
    deferrable: float = 0.0  # the part of the offer that a passing slowdown would eat
    join_rate: float = 0.0
    accuracy: float = 0.0
    data_size: float = 0.0
    evenness: float = 0.0  # of its classes


_PRIOR = np.array(  # what each action adds to the one before
    [
        State(),
        State(offer=1, cost=-1, deferrable=-0.5),
        State(fedfa_offer=1),
    ]
).T
_SIZE = len(State._fields)
_TRANSITION = np.dtype(
    [("state", float, _SIZE), ("action", int), ("reward", float), ("next", float, _SIZE)]
)


class DQNPolicy:
    """Takes the action that the DQN values most, with ε-greedy exploration."""

    def __init__(self, class_counts: Array, rng: np.random.Generator) -> None:
        self.q_values: list[float] = []
        """At the last choice: of skipping, of training, and of FedFA if that was open."""
        self._data_features = _data_features(class_counts)
        self._rng = rng
        self._dqn = DQN(_PRIOR)
        self._replay = np.zeros(0, _TRANSITION)
        self._last: tuple[Observation, int] | None = None
        self._last_payoff: float | None = None  # None until a join's receipt comes

    def choose(self, observation: Observation) -> Action:
        self._remember(observation)
        for _ in range(REPLAY_STEPS if len(self._replay) else 0):
            self._dqn.learn(*(self._replay[part] for part in ("state", "action", "reward", "next")))
        values = self.values(observation)
        self.q_values = [value for value in values if value > -math.inf]
        action = self._explored(observation, values)
        self._last, self._last_payoff = (observation, action), 0.0 if action == SKIP else None
        return name_of(action, observation)

    def values(self, observation: Observation) -> list[float]:
        """The Q-value of each action; −∞ if it is not open."""
        values: list[float] = self._dqn.online(self._state(observation)).tolist()
        if observation.fedfa_advantage is None:
            values[FEDFA] = -math.inf
        return values

    def learn(self, outcome: Outcome) -> None:
        if self._last:
            seen, _ = self._last
            pay, cost, terms = outcome.pay, outcome.pay - outcome.payoff, seen.terms
            if terms.byte_price and not pay:  # count the whole charge, or it learns to ignore it
                pay = min(0.0, terms.alpha * outcome.gain - terms.byte_price * seen.expected_bytes)
            self._last_payoff = pay - _scarcity(seen) * cost

    def state_dict(self) -> Tensors:
        return {"q_online": self._dqn.online.weights, "q_target": self._dqn.target.weights}

    def load_state_dict(self, state: Tensors) -> None:
        """A stored DQN of another shape had other inputs, so it is passed over."""
        for name, weights in self.state_dict().items():
            if name in state and state[name].shape == weights.shape:
                weights[:] = state[name]

    def _remember(self, observation: Observation) -> None:
        """Add the last choice to the replay, unless its cost or its pay was unknown."""
        if self._last and self._last[0].cost and self._last_payoff is not None:
            seen, action = self._last
            reward = self._last_payoff / _unit(seen)
            transition = self._state(seen), action, reward, self._state(observation)
            self._replay = np.append(self._replay, np.array([transition], _TRANSITION))
            self._replay = self._replay[-REPLAY_SIZE:]

    def _explored(self, seen: Observation, values: list[float]) -> int:
        """Exploring means joining, since a skip's payoff is known."""
        if seen.join_rate > seen.privacy_left:
            return SKIP  # so that its privacy budget lasts to the end
        if self._rng.random() < RETRY_CHANCE / seen.slowdown:
            return int(self._rng.choice(np.flatnonzero(np.isfinite(values))[TRAIN:]))
        skipping = values[SKIP] + self._rng.logistic(0, TEMPERATURE)
        if not seen.cost:  # only a join can show what joining costs
            skipping = -math.inf
        return int(np.argmax([skipping, *values[TRAIN:]]))

    def _state(self, seen: Observation) -> Array:
        unit, bid = _unit(seen), _better_bid(seen)
        with_fedfa = Bid(seen.offer * (1 + (seen.fedfa_advantage or 0.0)), seen.cost)
        state = State(
            bid.offer / unit,
            _scarcity(seen) * bid.cost / unit,
            (_payoff(seen, with_fedfa) - _payoff(seen, bid)) / unit,
            seen.offer * (1 - 1 / seen.slowdown) / unit,
            seen.join_rate,
            min(max(seen.accuracy, 0.0), 1.0),
            *self._data_features,
        )
        return np.array(state)


def name_of(action: int, seen: Observation) -> Action:
    """What the device does, if the network takes this action."""
    if action == TRAIN:
        return "train-short" if _better_bid(seen) is seen.short else "train-plain"
    return "skip" if action == SKIP else "train-fedfa"


def _better_bid(seen: Observation) -> Bid:
    """A short join or a full one. Receipts are too noisy to teach the network the difference."""
    full = Bid(seen.offer, seen.cost)
    return max(full, seen.short or full, key=lambda bid: _payoff(seen, bid))


def _payoff(seen: Observation, bid: Bid) -> float:
    return bid.offer - _scarcity(seen) * bid.cost


def _unit(seen: Observation) -> float:
    """Always positive, though the paper's fines can make an offer negative."""
    return abs(seen.offer) + _scarcity(seen) * seen.cost + 1e-12


def _scarcity(seen: Observation) -> float:
    """Costs count up to double on a draining battery."""
    if seen.battery is None or seen.plugged_in:
        return 1.0
    return 2 - seen.battery / 100


def _data_features(class_counts: Array) -> tuple[float, float]:
    """How much data there is, and how evenly it covers its classes; both near [0, 1]."""
    shares = class_counts[class_counts > 0] / class_counts.sum()
    entropy = float(-(shares * np.log(shares)).sum())
    return math.log10(class_counts.sum()) / 5, entropy / math.log(max(2, len(class_counts)))
