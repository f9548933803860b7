"""Each update's weight in FedAvg's mean, from its examples, work, staleness and norm."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any

from fedmq_aggregator.aggregation.buffers import clip_drift, drift
from fedmq_aggregator.updates import ClientUpdate
from fedmq_shared.averages import ema
from fedmq_shared.tensors.layout import Weights
from fedmq_shared.tensors.packing import Tensors

DEFAULT_COUNT_CAP = 4.0
CLIP_RATIO = 4.0  # a longer update is scaled down to this many usual ones
USUAL_DECAY = 0.9
FIRST_NORM = 0.1  # of the weights' own: the most that a lone first update can make usual


class Weighting:
    """Weighs updates. With `clip`, it also scales down those far longer than usual."""

    def __init__(self, count_cap: float | None, *, clip: bool) -> None:
        self._count_cap = count_cap
        self._clip = clip
        self._usual_norm = 0.0
        self._usual_drift = 0.0
        self._borne_out: dict[str, float] = {}  # the most examples that a client's norm has shown

    def observe(self, updates: Sequence[ClientUpdate], model: Weights) -> None:
        """Learn the usual size of an update from a round's updates to this model."""
        norms = [_full_norm(update) for update in updates if update.norm]
        if len(norms) == 1 and not self._usual_norm:
            norms = [min(norms[0], FIRST_NORM * max(1.0, math.sqrt(model.vector @ model.vector)))]
        drifts = list(filter(None, (drift(update.buffers, model.buffers) for update in updates)))
        self._usual_norm = _next_usual(self._usual_norm, norms)
        self._usual_drift = _next_usual(self._usual_drift, drifts)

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
        cap = self._count_cap or DEFAULT_COUNT_CAP
        claims = [(u.examples, median, _full_norm(u) / usual, cap) for u in updates]
        capped = list(starmap(believed_examples, claims))
        plausible = [
            max(plausible_examples(*claim), min(u.examples, self._borne_out.get(u.client, 0.0)))
            for u, claim in zip(updates, claims, strict=True)
        ]
        if self._count_cap:
            plausible = capped
        examples = plausible if trusting else capped
        total = sum(examples)
        weighed = []
        for update, count, most in zip(updates, examples, plausible, strict=True):
            # Its share of the examples, scaled up for short work, and down by √(1 + staleness).
            claimed = count / total / math.sqrt(update.work)
            weight, near = claimed / math.sqrt(1 + update.staleness), update.buffers
            if self._clip:
                # A client far larger than the rest takes more steps, so its update is longer.
                ratio = CLIP_RATIO * max(1.0, count / max(1, median) - cap)
                weight /= max(1.0, _full_norm(update) / (ratio * usual))
                near = clip_drift(near, buffers, ratio * self._usual_drift)
            weighed.append(
                replace(
                    update,
                    weight=weight,
                    buffers=near,
                    claimed_weight=claimed,
                    believed_examples=count,
                    plausible_examples=most,
                )
            )
        return weighed

    def remember(self, accepted: Sequence[ClientUpdate]) -> None:
        """A count stays plausible, though updates shorten as the model learns their data."""
        self._borne_out |= {update.client: update.plausible_examples for update in accepted}

    def state_dict(self) -> dict[str, Any]:
        return {"norm": self._usual_norm, "drift": self._usual_drift, "counts": self._borne_out}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._usual_norm, self._usual_drift = float(state["norm"]), float(state["drift"])
        self._borne_out = dict(state.get("counts", {}))  # formats 1 and 2 have none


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


def _next_usual(usual: float, sizes: Sequence[float]) -> float:
    """A moving average of each round's median, which rises at once unless one client sets it."""
    if not sizes:
        return usual
    median = statistics.median_low(sizes)
    if not usual or (median > usual and len(sizes) > 1):
        return median
    return ema(usual, min(median, CLIP_RATIO * usual), USUAL_DECAY)


def _full_norm(update: ClientUpdate) -> float:
    """An update's norm grows with about the root of its steps, so a short one is scaled by that."""
    return update.norm / math.sqrt(update.work)
