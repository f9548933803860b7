"""The optimizer's arithmetic, on one NumPy array."""

import math

import numpy as np

from fedmq_shared.tensors.packing import Array, blocks


class FlatVector:
    """All trained weights in one array. It is worked on in blocks, so that no copy is made."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self._blocks = [values[at] for at in blocks(len(values))]

    def zeros(self) -> "FlatVector":
        return FlatVector(np.zeros_like(self.values))

    def norm(self) -> float:
        # Unlike a dot product, einsum wakes no BLAS threads to compete with onnxruntime's.
        return math.sqrt(sum(np.einsum("i,i", block, block) for block in self._blocks))

    def add(self, other: "FlatVector", factor: float, *, keep: float = 1) -> None:
        for ours, theirs in zip(self._blocks, other._blocks, strict=True):
            if keep != 1:
                ours *= keep
            ours += theirs if factor == 1 else factor * theirs
