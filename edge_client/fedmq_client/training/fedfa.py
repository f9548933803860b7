"""FedFA's statistics: what a client tracks, uploads and adopts, and the noise that it draws."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from fedmq_shared.fedfa import BINS, EPSILON, HISTOGRAM_FLOOR
from fedmq_shared.protocol.messages import Augment
from fedmq_shared.tensors.packing import Array, Tensors

NO_STAGES = "FedFA is off: it follows convolutions, and this model has none."
PROBABILITY = 0.5  # that a stage is augmented in a step
MOMENTS_DECAY = 0.99
MIN_DEGREES_OF_FREEDOM = 4  # with fewer, a batch's variance is itself noise
HISTOGRAM_DECAY = 0.9


@cache
def log_no_stages() -> None:
    logging.getLogger("fedmq.client").info(NO_STAGES)


class Pooling(NamedTuple):
    """How the variance over a batch is taken: Σ (value − its group's mean)² / divisor."""

    means: Array | None  # B×B, giving each example its class's mean; None for the batch's mean
    divisor: int


def pooling_of(count: int, classes: Array | None, *, within_classes: bool) -> Pooling | None:
    """The pooling for a batch of `count` examples, or None if it is too small to augment."""
    if not within_classes:
        return Pooling(None, count)
    if classes is None:
        return Pooling(None, count) if count - 1 >= MIN_DEGREES_OF_FREEDOM else None
    degrees = count - len(np.unique(classes))
    if degrees < MIN_DEGREES_OF_FREEDOM:
        return None
    same = classes.reshape(-1, 1) == classes.reshape(1, -1)
    return Pooling((same / same.sum(1, keepdims=True)).astype(np.float32), degrees)


def channel_weights(variances: Array) -> Array:
    """k = C·t / Σt with t = S / (1 + S), along the last axis, from the variances across clients."""
    squashed = variances / (1 + variances)
    total = squashed.sum(axis=-1, keepdims=True)
    return np.where(total > 0, squashed.shape[-1] * squashed / np.maximum(total, 1e-30), 1.0)


class FeatureStatistics:
    """A client's statistics for one form of FedFA. A stage's moments are 2×C: means, and stds."""

    def __init__(self, channels: Sequence[int], parts: Augment, state: Tensors) -> None:
        """All that lasts is kept in `state`, which may be empty or come from an earlier round."""
        self.aligns = parts in ("fedfa+", "align")
        self._parts = parts
        ends = np.cumsum(channels)
        self._spans = [slice(end - width, end) for end, width in zip(ends, channels, strict=True)]
        self._state = state
        self._weights = state.setdefault("weights", np.ones((2, ends[-1]), np.float32))
        self._running = state.setdefault("running", np.zeros((2, ends[-1]), np.float32))
        self._mass = state.setdefault("mass", np.zeros(len(channels)))
        uniform = np.full((channels[-1], BINS), 1 / BINS, np.float32)
        self._histogram = state.setdefault("histogram", uniform)

    @property
    def target(self) -> Array | None:
        """The federation's histogram of the last stage, once it is known."""
        return self._state.get("target")

    def draw_noise(self, stage: int, count: int, rng: np.random.Generator) -> Array | None:
        """B×2×C noise in units of the batch's deviation, or None if it is not the stage's turn."""
        if self._parts == "align" or rng.random() >= PROBABILITY:
            return None
        weights = self._weights[:, self._spans[stage]]
        noise: Array = rng.standard_normal((count, *weights.shape), np.float32)
        noise *= np.sqrt(1 + weights)
        return noise

    def track_moments(self, stage: int, batch_mean: Array) -> None:
        running = self._running[:, self._spans[stage]]
        running += (1 - MOMENTS_DECAY) * (batch_mean - running)
        self._mass[stage] += (1 - MOMENTS_DECAY) * (1 - self._mass[stage])

    def track_histogram(self, histogram: Array) -> None:
        self._histogram += (1 - HISTOGRAM_DECAY) * (histogram - self._histogram)

    def to_upload(self) -> Tensors:
        """The moving averages, corrected for start-up, in half precision, which is ample."""
        shared = {}
        if self._parts in ("fedfa", "fedfa+"):
            stages = zip(self._spans, self._mass.tolist(), strict=True)
            moments = [self._running[:, span] / max(mass, EPSILON) for span, mass in stages]
            shared["moments"] = np.concatenate(moments, axis=1).clip(-6e4, 6e4)
        if self.aligns:
            shared["histogram"] = self._histogram
        return {name: values.astype(np.float16) for name, values in shared.items()}

    def adopt(self, merged: Tensors) -> None:
        """Take in the federation's statistics, where they fit this model."""
        across, histogram = merged.get("moments"), merged.get("histogram")
        if across is not None and across.shape == self._weights.shape:
            variances = across.astype(np.float32) ** 2
            for span in self._spans:
                self._weights[:, span] = channel_weights(variances[:, span])
        if self.aligns and histogram is not None and histogram.shape == self._histogram.shape:
            floored = histogram.astype(np.float32).clip(HISTOGRAM_FLOOR / 2, 1)
            self._state["target"] = floored / floored.sum(axis=1, keepdims=True)
