"""The optimizer's arithmetic, on one NumPy array."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from fedmq_shared.tensors.layout import Layout
from fedmq_shared.tensors.packing import Array, blocks


class FlatVector:
    """All trained weights in one array. It is worked on in blocks, so that no copy is made."""

    def __init__(self, values: Array, layout: Layout) -> None:
        self.values = values
        self._layout = layout
        self._blocks = [values[at] for at in blocks(len(values))]

    def zeros(self) -> "FlatVector":
        return FlatVector(np.zeros_like(self.values), self._layout)

    def norm(self) -> float:
        # Unlike a dot product, einsum wakes no BLAS threads to compete with onnxruntime's.
        return math.sqrt(sum(np.einsum("i,i", block, block) for block in self._blocks))

    def add(self, other: "FlatVector", factor: float, *, keep: float = 1) -> None:
        for ours, theirs in zip(self._blocks, other._blocks, strict=True):
            if keep != 1:
                ours *= keep
            ours += theirs if factor == 1 else factor * theirs

    def parts(self) -> Iterator[Array]:
        return iter(self._layout.split(self.values).values())

    def add_parts(self, parts: Iterable[Array], factor: float) -> None:
        for ours, theirs in zip(self.parts(), parts, strict=True):
            ours += factor * theirs
