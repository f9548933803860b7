"""The built-in valuations, which find ΔQ: what each update added to the model's quality."""

import math
from collections.abc import Sequence

import numpy as np

from fedmq_aggregator.interfaces import StepEvaluator, Valuation
from fedmq_aggregator.updates import ClientUpdate

MAX_SHAPLEY_UPDATES = 10


class GradientValuation:
    """The Aumann-Shapley value by the midpoint rule: one backward pass, however many joined.

    With no validation data, the round's own step stands in for the gradient.
    """

    def value(
        self, updates: Sequence[ClientUpdate], evaluator: StepEvaluator | None
    ) -> list[float]:
        if evaluator is None:
            parts = np.array([update.weight * update.compressed.sample for update in updates])
            step = parts.sum(0)
            return list(map(float, parts @ step / (np.linalg.norm(step) or 1)))
        return [-slope for slope in evaluator.slopes([0.5] * len(updates))]


class AccuracyValuation:
    """The paper's leave-one-out: accuracy with the update, less that of the others' mean."""

    def value(
        self, updates: Sequence[ClientUpdate], evaluator: StepEvaluator | None
    ) -> list[float]:
        if evaluator is None:
            return [0.0] * len(updates)
        total = sum(update.weight for update in updates)
        together = evaluator.accuracy([1] * len(updates))
        gains = []
        for absent, update in enumerate(updates):
            factors = [total / max(total - update.weight, 1e-12)] * len(updates)
            factors[absent] = 0
            gains.append(together - evaluator.accuracy(factors))
        return gains


class ShapleyValuation:
    """The exact Shapley value, at 2ⁿ passes. A larger round is valued by the gradient."""

    def value(
        self, updates: Sequence[ClientUpdate], evaluator: StepEvaluator | None
    ) -> list[float]:
        count = len(updates)
        if evaluator is None or count > MAX_SHAPLEY_UPDATES:
            return GradientValuation().value(updates, evaluator)
        coalitions = ([members >> i & 1 for i in range(count)] for members in range(2**count))
        return shapley_values([-evaluator.loss(factors) for factors in coalitions])


class NoValuation:
    """Values every update at 0, so that clients are paid the bonus alone."""

    def value(
        self, updates: Sequence[ClientUpdate], evaluator: StepEvaluator | None
    ) -> list[float]:
        return [0.0] * len(updates)


def shapley_values(worth: Sequence[float]) -> list[float]:
    """Each player's Shapley value. `worth` is indexed by coalition, with a bit for each player."""
    count = len(worth).bit_length() - 1
    return [
        sum(
            (worth[others | 1 << player] - worth[others])
            / (count * math.comb(count - 1, others.bit_count()))
            for others in range(len(worth))
            if not others >> player & 1
        )
        for player in range(count)
    ]


VALUATIONS: dict[str, Valuation] = {
    "gradient": GradientValuation(),
    "accuracy": AccuracyValuation(),
    "shapley": ShapleyValuation(),
    "off": NoValuation(),
}
