"""The ε that a history of DP-SGD steps has spent, by their Rényi divergences."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from fedmq_client.interfaces import PrivateSteps
from fedmq_shared.tensors.packing import Array

_FRACTIONAL_ORDERS = (1.25, 1.5, 1.75, 2.25, 2.5, 2.75, 3.5, 4.5, 5.5)
ORDERS = np.array([*_FRACTIONAL_ORDERS, *range(2, 65), 80, 96, 128, 192, 256, 512])
_SPACING = 0.2  # of the integral's points, in deviations of the noise; its error is under rounding
_TAIL = 12.0


def epsilon_of(history: Sequence[PrivateSteps], delta: float) -> float:
    """The least ε over all orders, by Theorem 21 of Balle et al. (2020)."""
    if not history:
        return 0.0
    total = sum(steps * _divergences(noise, rate) for noise, rate, steps in history)
    bounds = total + np.log1p(-1 / ORDERS) - np.log(delta * ORDERS) / (ORDERS - 1)
    return max(0.0, float(bounds.min()))


@lru_cache(maxsize=4096)
def _divergences(noise_multiplier: float, sample_rate: float) -> Array:
    """Of one step of the sampled Gaussian mechanism, at each order (Mironov et al., 2019)."""
    if sample_rate == 1:
        return np.asarray(ORDERS / (2 * noise_multiplier**2))
    moments = np.array([_log_moment(order, noise_multiplier, sample_rate) for order in ORDERS])
    divergences: Array = moments.clip(min=0) / (ORDERS - 1)
    return divergences


def _log_moment(order: float, noise_multiplier: float, sample_rate: float) -> float:
    """log E[ratio^order], where the ratio is of an output's density with an example and without."""
    shift = 1 / noise_multiplier  # by which one example can move the output
    outputs = _SPACING * np.arange(-_TAIL // _SPACING, (order * shift + _TAIL) // _SPACING)
    if_drawn = math.log(sample_rate) + shift * outputs - shift**2 / 2
    log_ratios = np.logaddexp(math.log1p(-sample_rate), if_drawn)
    terms = order * log_ratios - outputs**2 / 2
    largest = float(terms.max())
    return largest + math.log(np.exp(terms - largest).sum() * _SPACING / math.sqrt(2 * math.pi))
