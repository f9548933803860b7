"""Each update's weight in FedAvg's mean, from its examples, its staleness and its norm."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fedmq_aggregator.aggregation.buffers import clip_drift, drift
from fedmq_aggregator.updates import ClientUpdate
from fedmq_shared.averages import running_median
from fedmq_shared.tensors.packing import Tensors

DEFAULT_COUNT_CAP = 4.0
CLIP_RATIO = 4.0  # a longer update is scaled down to this many usual ones


class Weighting:
    """Weighs updates. With `clip`, it also scales down those far longer than usual."""

    def __init__(self, count_cap: float | None, *, clip: bool) -> None:
        self._count_cap = count_cap
        self._clip = clip
        self._usual_norm = 0.0
        self._usual_drift = 0.0

    def observe(self, updates: Sequence[ClientUpdate], buffers: Tensors) -> None:
        """Learn the usual size of an update, from a round's updates and the model's buffers."""
        norms = [update.norm for update in updates if update.norm]
        drifts = list(filter(None, (drift(update.buffers, buffers) for update in updates)))
        self._usual_norm = running_median(self._usual_norm, norms, CLIP_RATIO)
        self._usual_drift = running_median(self._usual_drift, drifts, CLIP_RATIO)

    def weigh(
        self,
        updates: Sequence[ClientUpdate],
        counts: Sequence[int],
        buffers: Tensors,
        *,
        trusting: bool = False,
    ) -> list[ClientUpdate]:
        """The updates with their weights set. `counts` has the examples of every known client.

        If `trusting`, and no cap was set, a count past the usual cap holds as far as the update's
        norm bears it out.
        """
        median, usual = statistics.median_low(counts or [1]), self._usual_norm or 1.0
        trusting = trusting and self._count_cap is None
        believed, cap = (
            (plausible_examples if trusting else believed_examples),
            self._count_cap or DEFAULT_COUNT_CAP,
        )
        examples = [believed(u.examples, median, u.norm / usual, cap) for u in updates]
        weights = fedavg_weights(examples, [update.staleness for update in updates])
        weighed = [
            replace(update, weight=weight, believed_examples=count)
            for update, weight, count in zip(updates, weights, examples, strict=True)
        ]
        if not self._clip:
            return weighed
        # A client that is far larger than the rest takes more steps, so its update is longer.
        slack = (max(1.0, count / max(1, median) - cap) for count in examples)
        return [
            self._clipped(u, buffers, CLIP_RATIO * s) for u, s in zip(weighed, slack, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"norm": self._usual_norm, "drift": self._usual_drift}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._usual_norm, self._usual_drift = float(state["norm"]), float(state["drift"])

    def _clipped(self, update: ClientUpdate, buffers: Tensors, ratio: float) -> ClientUpdate:
        excess = max(1.0, update.norm / (ratio * (self._usual_norm or 1.0)))
        near = clip_drift(update.buffers, buffers, ratio * self._usual_drift)
        return replace(update, weight=update.weight / excess, buffers=near)


def believed_examples(claimed: int, median: int, relative_norm: float, cap: float) -> float:
    """A client's count of examples, unless it claims more than `cap` medians.

    Cutting such a claim down to the cap would reward every lie with the cap. It gets the count
    that its update's norm suggests instead.
    """
    median = max(1, median)
    return max(1.0, claimed if claimed <= cap * median else median * min(relative_norm, cap))


def plausible_examples(claimed: int, median: int, relative_norm: float, cap: float) -> float:
    """A client's count of examples, up to a limit that grows with the square of its update's norm.

    Past the limit the count falls again, smoothly, so that a larger lie earns less.
    """
    limit = cap * max(1, median) * max(1.0, relative_norm) ** 2
    past_limit = max(
        limit**2 / max(claimed, 1), believed_examples(claimed, median, relative_norm, cap)
    )
    return max(1.0, min(claimed, past_limit))


def fedavg_weights(examples: Sequence[float], staleness: Sequence[int]) -> list[float]:
    """Each update's share of the examples, divided by √(1 + staleness).

    The weights sum to 1 only if every update is fresh, so a round of stale ones takes a short step.
    """
    total = sum(examples)
    return [n / total / math.sqrt(1 + age) for n, age in zip(examples, staleness, strict=True)]
