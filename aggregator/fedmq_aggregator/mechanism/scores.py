"""Scores an update by its direction alone.

It is measured at the version that the update was trained from, so lateness does not count
against it. Nor do its norm and its claimed examples.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from fedmq_aggregator.interfaces import ModelEvaluator
from fedmq_aggregator.model.history import History
from fedmq_aggregator.updates import ClientUpdate, CompressedVector
from fedmq_shared.tensors.packing import Array

NOISE_SIGMAS = 2.5
_REPLAY_SAMPLE = 4096
_RIDGE = 1e-10  # early in a run, the trends are sums of the recent steps


class UpdateScores(NamedTuple):
    """What screening measures of one update."""

    descent: float | None
    """The cosine with the negative gradient of the loss; None if its version is no longer kept."""
    margin: float
    """The cosine with the gradient of the margin: the true class's logit over the mean logit."""
    replay: float
    """The share of the update that recent global steps explain, which anyone could have copied."""
    signal: float | None = None
    """The length of its cosines with known directions, near 0 for noise; None if that is moot."""


class Scorer(Protocol):
    """Scores a round's updates, none of which is empty."""

    @property
    def size(self) -> int:
        """How many entries a cosine is taken over."""

    def scores(self, updates: Sequence[ClientUpdate]) -> list[UpdateScores]: ...


class ValidationScorer:
    """Compares updates with validation gradients, and with the model's recent history."""

    def __init__(self, evaluator: ModelEvaluator, history: History) -> None:
        self._evaluator = evaluator
        self._history = history
        self._gradients: dict[int, Array] = {}  # a cache, by version

    @property
    def size(self) -> int:
        return int(self._history.trends.shape[1])

    def scores(self, updates: Sequence[ClientUpdate]) -> list[UpdateScores]:
        return [self._score(update) for update in updates]

    def _score(self, update: ClientUpdate) -> UpdateScores:
        kept = self._history.versions
        trained_from = kept[-1] - update.staleness
        gradients = self._unit_gradients(trained_from if trained_from in kept else kept[0])
        descent, margin = [*(update.compressed.dot(gradients) / update.norm).tolist(), 0.0][:2]
        replay = self._replay(update.compressed)
        if trained_from not in kept:
            return UpdateScores(None, margin, replay)
        return UpdateScores(descent, margin, replay, math.hypot(descent, margin))

    def _unit_gradients(self, version: int) -> Array:
        if version not in self._gradients:
            kept = self._history.versions
            self._gradients = {v: rows for v, rows in self._gradients.items() if v in kept}
            rows = self._gradients[version] = self._evaluator.reference_gradients(
                self._history.weights(version)
            )
            rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30
        return self._gradients[version]

    def _replay(self, sent: CompressedVector) -> float:
        values, indices = sent.entries()
        sample = np.arange(0, len(values), 1 + len(values) // _REPLAY_SAMPLE)
        entries = sample if indices is None else indices[sample]
        return _explained(values[sample], self._history.directions(entries))


class PeerScorer:
    """For a run with no validation data: compares updates with each other and with the history.

    It works on a sample of the entries, which is all that `history` keeps. An update that opposes
    the rest is not faulted, since a device with classes of its own does so.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self.size = int(history.trends.shape[1])

    def scores(self, updates: Sequence[ClientUpdate]) -> list[UpdateScores]:
        known = self._history.directions(slice(None))
        samples = _unit(np.array([update.compressed.sample for update in updates], np.float32))
        with_peers = (samples * _unit(samples.sum(0) - samples)).sum(1)
        with_history = samples @ _unit(known[:2]).T  # the weights, and their latest trend
        signals = np.sqrt((with_peers**2 + (with_history**2).sum(1)) / 1.5).tolist()
        is_telling = statistics.median(signals) > NOISE_SIGMAS / math.sqrt(self.size)
        scores = []
        for sample, signal in zip(samples, signals, strict=True):
            (sent,) = (sample != 0).nonzero()
            replay = _explained(sample[sent], known.take(sent, axis=1))
            scores.append(UpdateScores(None, 0.0, replay, signal if is_telling else None))
        return scores


def _unit(rows: Array) -> Array:
    unit: Array = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30)
    return unit


def _explained(values: Array, directions: Array) -> float:
    """R² of a regression on the entries that were sent, so that sparsifying hides nothing."""
    values, directions = values.astype(float), directions.astype(float)
    along, gram = directions @ values, directions @ directions.T
    gram.flat[:: len(gram) + 1] += _RIDGE * gram.diagonal() + 1e-300
    explained = along @ np.linalg.solve(gram, along)
    return float(explained / (values @ values + 1e-300))
