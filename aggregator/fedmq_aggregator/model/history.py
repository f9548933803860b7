"""The model's recent versions, against which screening measures an update."""

import numpy as np

from fedmq_shared.tensors.layout import Weights
from fedmq_shared.tensors.packing import Array, Tensors

STEPS_KEPT = 8
_TREND_DECAYS = (0.8, 0.93, 0.98)


class History:
    """The public weights before and after each of the last steps, and the trends of all steps.

    A checkpoint holds only the trends. The versions come back as stored steps are replayed.
    With `entries`, only those of each vector are kept.
    """

    def __init__(self, size: int, entries: Array | None = None) -> None:
        self._entries = slice(None) if entries is None else entries
        size = size if entries is None else len(entries)
        self.trends = np.zeros((len(_TREND_DECAYS), size), np.float32)
        """Sums of all past steps, each row forgetting at its own rate."""
        self._vectors = np.zeros((STEPS_KEPT + 1, size), np.float32)  # a ring, by version
        self._buffers: dict[int, Tensors] = {}
        self._frozen: Tensors = {}

    @property
    def versions(self) -> list[int]:
        """The versions whose weights are on offer, oldest first."""
        return list(self._buffers)[-STEPS_KEPT:]

    def weights(self, version: int) -> Weights:
        return Weights(
            self._vectors[version % len(self._vectors)], self._buffers[version], self._frozen
        )

    def directions(self, entries: Array | slice) -> Array:
        """These entries of the current weights, of each trend and of each recent step, as rows."""
        slots = np.array(list(self._buffers)) % len(self._vectors)
        recent = self._vectors[:, entries][slots]
        return np.vstack([recent[-1], self.trends[:, entries], np.diff(recent, axis=0)])

    def add(self, version: int, weights: Weights) -> None:
        """Record the version that follows the last one."""
        step = weights.vector[self._entries] - self.weights(version - 1).vector
        for trend, decay in zip(self.trends, _TREND_DECAYS, strict=True):
            trend *= np.float32(decay)
            trend += step
        self._buffers.pop(version - len(self._vectors), None)
        self._keep(version, weights)

    def restart(self, version: int, weights: Weights) -> None:
        """Forget every version but this one."""
        self._buffers.clear()
        self._frozen = weights.frozen
        self._keep(version, weights)

    def _keep(self, version: int, weights: Weights) -> None:
        self._vectors[version % len(self._vectors)] = weights.vector[self._entries]
        self._buffers[version] = dict(weights.buffers)
