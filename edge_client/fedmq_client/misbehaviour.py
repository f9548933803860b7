"""Clients that cheat or are broken, for testing the mechanism. The aggregator is never told."""

from dataclasses import replace

import numpy as np

from fedmq_client.learner import Learned, Learner, Lesson
from fedmq_shared.tensors import Array

INFLATED_COUNT = 10**12


def corrupted_labels(kind: str, labels: Array, classes: int, rng: np.random.Generator) -> Array:
    if kind == "shifted-labels":
        return np.asarray((labels + 1) % classes)
    if kind == "random-labels":
        return rng.integers(classes, size=labels.shape).astype(labels.dtype)
    return labels


class Misbehaving:
    """Trains as usual, so that its costs and sizes look right, and then alters the result."""

    def __init__(self, learner: Learner, kind: str) -> None:
        self.kind = kind
        self.layout = learner.layout
        self.class_counts = learner.class_counts
        self.examples = INFLATED_COUNT if kind == "inflated-count" else learner.examples
        self.initial_weights = learner.initial_weights
        self._learner = learner
        self._last_seen: Array | None = None

    def train(self, lesson: Lesson) -> Learned:
        learned = self._learner.train(lesson)
        return replace(learned, delta=self._altered(learned.delta, lesson))

    def _altered(self, delta: Array, lesson: Lesson) -> Array:
        match self.kind:
            case "zero":
                return np.zeros_like(delta)
            case "sign-flip":
                return -delta
            case "noise":
                return lesson.rng.standard_normal(len(delta), np.float32) * float(delta.std())
            case "echo":
                seen = lesson.weights.vector.copy()
                before, self._last_seen = self._last_seen, seen
                return np.zeros_like(delta) if before is None else seen - before
        return delta
