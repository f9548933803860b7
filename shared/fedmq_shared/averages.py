"""Running averages."""

import statistics
from collections.abc import Sequence
from typing import TypeVar

from fedmq_shared.tensors.packing import Array

Number = TypeVar("Number", float, Array)

MEDIAN_DECAY = 0.9


def ema(average: Number, value: Number | float, decay: float) -> Number:
    """One step of an exponential moving average, which keeps `decay` of its old value."""
    return decay * average + (1 - decay) * value


def running_median(average: float, values: Sequence[float], max_ratio: float) -> float:
    """One step of a moving average of each round's median. It starts at the first median.

    A value that is alone in its round is its own median, so the median counts for at most
    `max_ratio` times the average.
    """
    if not values:
        return average
    median = statistics.median_low(values)
    return ema(average, min(median, max_ratio * average), MEDIAN_DECAY) if average else median
