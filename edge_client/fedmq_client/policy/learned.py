"""The default policy: a DQN learns whether to skip, to train, or to train with FedFA.

A client gets one sample a round, too few to learn how prices matter. But the payoff is a known
function of the terms, so replay keeps each join's outcome (gain, acceptance, costs) and prices it
afresh: under today's terms, for the device as it is now, and with and without FedFA. A skip is
known to pay nothing, so each sample teaches all three actions.
"""

import math

import numpy as np

from fedmq_client.policy.dqn import DQN, copy_overlap
from fedmq_client.policy.interfaces import Action, Observation, Outcome
from fedmq_client.policy.pricing import ACCEPTED, COMMUNICATION, GAIN, Prices, plain_outcome
from fedmq_shared import payoff
from fedmq_shared.averages import ema
from fedmq_shared.tensors.packing import Array, Tensors

ACTIONS: tuple[Action, ...] = ("skip", "train-plain", "train-fedfa")
SKIP, PLAIN, FEDFA = range(3)
FORCED_JOINS, FORCED_JOINS_IF_BUSY = 2, 1
FIRST_EPSILON, LAST_EPSILON, EPSILON_DECAY = 0.25, 0.025, 0.85
TEMPERATURE = 0.1  # in payoff; without it, devices that are alike all join at the same price
REPLAY_SIZE, REPLAY_STEPS, BATCH = 64, 16, 32
GAIN_DECAY = 0.93  # with each skip
RECENCY = 0.85  # a sample is drawn this much less often than the one after it
LINK_PERSISTENCE = 0.85  # the chance that a link is as it was a round ago
LOAD_DECAY = 0.9  # a load that lasts some ten rounds starts to count as usual

_OUTCOME_DECAY = 0.7
_STATE_SIZE = 19


class DQNPolicy:
    """Takes the action that the DQN values most, with ε-greedy exploration."""

    def __init__(self, class_counts: Array, rng: np.random.Generator) -> None:
        self.q_values: list[float] = []
        """Of each action that was open, at the last choice."""
        self._data_features = _data_features(class_counts)
        self._rng = rng
        self._dqn = DQN(_STATE_SIZE, len(ACTIONS), rng)
        self._recent = np.zeros(4)  # the running mean of outcomes
        self._replay = np.zeros((REPLAY_SIZE, 2, 4))  # newest first: `_recent` then, the outcome
        self._join_rate = np.array([payoff.FIRST_JOIN_RATE])
        self._choices = np.zeros(1, np.int64)
        self._outcomes = np.zeros(1, np.int64)
        self._own_reward = np.zeros(1, np.int64)  # whether a user's rule set the last pay
        self._usual_load = np.ones(1)
        self._link_belief = 0.0  # that the last join's link still holds
        self._last_prices: Prices | None = None

    def choose(self, observation: Observation) -> Action:
        self._last_prices = prices = self._prices(observation)
        if self._outcomes[0]:
            self._replay_under(prices)
        self.q_values = self.values(observation)
        action = self._explored(self.q_values, prices)
        self._link_belief *= LINK_PERSISTENCE
        self._usual_load[0] = min(
            prices.slowdown, ema(self._usual_load[0], prices.slowdown, LOAD_DECAY)
        )
        self._choices += 1
        if action == SKIP:
            self._forget()
        self._join_rate[0] = payoff.next_join_rate(self._join_rate[0], action != SKIP)
        return ACTIONS[action]

    def values(self, observation: Observation) -> list[float]:
        """The Q-value of each action that is open."""
        state = self._states(self._prices(observation), self._recent[None], self._join_rate)
        return list(self._dqn.online(state)[0].tolist()[: _open_actions(observation)])

    def learn(self, outcome: Outcome) -> None:
        self._own_reward[0] = not outcome.standard_reward
        sample = plain_outcome(outcome, self._last_prices)
        if not self._outcomes[0]:
            self._recent[COMMUNICATION:] = sample[COMMUNICATION:]
            self._recent[ACCEPTED] = 1
        self._replay[1:] = self._replay[:-1].copy()
        self._replay[0] = self._recent, sample
        self._recent[:] = ema(self._recent, sample, _OUTCOME_DECAY)
        self._outcomes += 1
        self._link_belief = LINK_PERSISTENCE

    def state_dict(self) -> Tensors:
        return self._dqn.state_dict() | self._arrays()

    def load_state_dict(self, state: Tensors) -> None:
        if "online" in state:
            self._dqn.load_state_dict(state)
            for name, array in self._arrays().items():
                copy_overlap(state.get(name, array), array)

    def _arrays(self) -> Tensors:
        return {
            "recent": self._recent,
            "replay": self._replay,
            "join_rate": self._join_rate,
            "choices": self._choices,
            "outcomes": self._outcomes,
            "own_reward": self._own_reward,
            "usual_load": self._usual_load,
        }

    def _forget(self) -> None:
        """A device that skips learns nothing, so one loss or one weak link must not last."""
        least_link = self._replay[: self._outcomes[0], 1, COMMUNICATION].min()
        for outcomes in (self._recent, self._replay):
            outcomes[..., GAIN] *= GAIN_DECAY
            links = outcomes[..., COMMUNICATION]
            links[...] = ema(links, least_link, LINK_PERSISTENCE)

    def _explored(self, values: list[float], prices: Prices) -> int:
        """Exploring means joining, since a skip's payoff is known, and either way by a coin."""
        epsilon = max(LAST_EPSILON, FIRST_EPSILON * EPSILON_DECAY ** self._choices[0])
        forced = FORCED_JOINS_IF_BUSY if prices.is_busy(self._recent) else FORCED_JOINS
        if self._outcomes[0] < forced:
            return FEDFA if (prices.observation.fedfa_advantage or 0) > 0 else PLAIN
        if self._rng.random() < epsilon / prices.slowdown:
            return int(self._rng.integers(PLAIN, len(values)))
        skipping = values[SKIP] + self._rng.logistic(0, TEMPERATURE)
        return int(np.argmax([skipping, *values[PLAIN:]]))

    def _prices(self, observation: Observation) -> Prices:
        last_link = float(self._replay[0, 1, COMMUNICATION])
        usual_load, own_reward = float(self._usual_load[0]), bool(self._own_reward[0])
        return Prices(observation, last_link, self._link_belief, usual_load, own_reward)

    def _replay_under(self, prices: Prices) -> None:
        count = REPLAY_STEPS * BATCH
        ages = (self._rng.geometric(1 - RECENCY, count) - 1) % min(self._outcomes[0], REPLAY_SIZE)
        recent, outcomes = self._replay[ages].swapaxes(0, 1)
        rates = (self._join_rate + self._rng.normal(0, 0.15, count)).clip(0, 1)
        states = self._states(prices, recent, rates)
        paid = [prices.payoff(outcomes, rates, fedfa=fedfa) for fedfa in (False, True)]
        rewards = np.stack([np.zeros(count), *paid], axis=1)
        after_skip = self._states(prices, recent, payoff.next_join_rate(rates, False))
        updated = ema(recent, outcomes, _OUTCOME_DECAY)
        after_join = self._states(prices, updated, payoff.next_join_rate(rates, True))
        next_states = np.stack([after_skip, after_join, after_join], axis=1)
        for batch in np.split(np.arange(count), REPLAY_STEPS):
            self._dqn.learn(states[batch], rewards[batch], next_states[batch])

    def _states(self, prices: Prices, recent: Array, join_rates: Array) -> Array:
        seen, terms = prices.observation, prices.terms
        states = np.empty((len(recent), _STATE_SIZE))
        states[:, :6] = (*self._data_features, seen.accuracy, *terms[:3])
        states[:, 6:10] = recent
        states[:, 10] = join_rates
        states[:, 11] = payoff.bonus(terms, join_rates)
        states[:, 12] = prices.payoff(recent, join_rates, fedfa=False)
        states[:, 13:] = (
            seen.fedfa_advantage or 0.0,
            1 - (100 if seen.battery is None else seen.battery) / 100,
            seen.plugged_in,
            math.log10((seen.link_speed or 1e6) / 1e6) / 3,
            math.log10(max(1.0, seen.load)),
            1 - seen.privacy_left,
        )
        return states.clip(-10, 10)


def _open_actions(observation: Observation) -> int:
    return len(ACTIONS) - (observation.fedfa_advantage is None)


def _data_features(class_counts: Array) -> tuple[float, float]:
    """How much data there is, and how evenly it covers its classes; both near [0, 1]."""
    shares = class_counts[class_counts > 0] / class_counts.sum()
    entropy = float(-(shares * np.log(shares)).sum())
    return math.log10(class_counts.sum()) / 5, entropy / math.log(max(2, len(class_counts)))
