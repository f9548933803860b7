"""The payoff of joining a round. The aggregator pays by it, and a client's DQN learns from it."""

import numpy as np

from fedmq_shared.averages import Number, ema
from fedmq_shared.protocol.messages import RewardTerms

FIRST_JOIN_RATE = 0.5
_JOIN_RATE_DECAY = 0.8


def next_join_rate(rate: Number, joined: bool) -> Number:
    """The moving average of how often a client joins, after one more choice."""
    return ema(rate, joined, _JOIN_RATE_DECAY)


def bonus(terms: RewardTerms, join_rate: Number) -> Number:
    """What an accepted update earns on top of α·ΔQ. A client that seldom joins gets more."""
    shortfall: Number = np.maximum(0.0, terms.seldom_rate - join_rate)
    return terms.base_bonus + terms.seldom_bonus * shortfall


def pay(alpha: float, gain: Number, bonus: Number) -> Number:
    """The standard reward: α·ΔQ + bonus."""
    return alpha * gain + bonus


def cost(beta: float, gamma: float, communication: Number, compute: Number) -> Number:
    """What joining costs a client: β·C + γ·L. Its payoff is its pay less this."""
    return beta * communication + gamma * compute
