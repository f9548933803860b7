"""Quantised changes to a vector: sparse, and for its matrices also of low rank.

A patch holds whole multiples of a power of two. Adding such numbers is exact in float32, so
every device reaches the same bits, and many patches merge into one without loss.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedmq_shared.tensors.packing import Array, blocks

MIN_EXPONENT = -100
MAX_EXPONENT = 60
# Within these bounds a product of factors stays under 2^53, so float64 gets it exactly.
MAX_RANK, MAX_LEVEL, MAX_SCALE = 64, 2**12, 2**20
SCALE_BITS = 12

_SAMPLE = 2**15  # entries that estimate the threshold of a large vector
_EXACT_BITS = 20  # float32 has 24; the rest is room to grow


@dataclass(frozen=True)
class Factors:
    """The matrix at `start` gains `round(leftᵀ · diag(scales) · right / 2^12) × 2^exponent`."""

    start: int
    left: Array  # int32, with a row for each component, as are the next two
    scales: Array
    right: Array
    exponent: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.left.shape[1] * self.right.shape[1])

    @property
    def values(self) -> Array:
        product = self.left.T * (self.scales * 2.0**-SCALE_BITS) @ self.right.astype(np.float64)
        values: Array = np.rint(product, out=product).astype(np.float32).ravel()
        values *= np.float32(2.0**self.exponent)
        return values

    def values_at(self, entries: Array) -> Array:
        """Nearly `values`, at a few entries of the whole vector."""
        rows, columns = np.divmod(entries - self.start, self.right.shape[1])
        scales = self.scales * 2.0 ** (self.exponent - SCALE_BITS)
        values: Array = scales @ (self.left[:, rows] * self.right[:, columns])
        return values


@dataclass(frozen=True)
class Patch:
    """Entry `indices[i]` of a vector gains `levels[i] × 2^exponent`, after any `factors`."""

    indices: Array  # ascending
    levels: Array  # int32
    exponent: int
    factors: tuple[Factors, ...] = ()

    @property
    def values(self) -> Array:
        return self.levels.astype(np.float32) * np.float32(2.0**self.exponent)

    @property
    def can_merge(self) -> bool:
        """Factors would grow dense. A grid finer than the weights' is rounded as it is added."""
        return not self.factors and self.exponent >= -_EXACT_BITS

    def add_to(self, vector: Array, factor: float = 1.0) -> None:
        for matrix in self.factors:
            vector[matrix.span] += matrix.values * np.float32(factor)
        np.add.at(vector, self.indices, self.values * np.float32(factor))


EMPTY = Patch(np.empty(0, np.intp), np.empty(0, np.int32), 0)


def top_k(vector: Array, density: float) -> Patch:
    """About the largest `density` of the entries, on a grid as coarse as the least of them."""
    # A prime stride keeps the sample from falling on the same column of every row.
    stride = max(1, len(vector) // _SAMPLE)
    while any(stride % factor == 0 for factor in range(2, stride)):
        stride += 1
    sample = np.abs(vector[::stride])
    rank = min(int(len(sample) * (1 - density)), len(sample) - 1)
    sample.partition(rank)
    threshold = max(sample[rank], np.finfo(np.float32).tiny)
    indices, values = _at_least(vector, threshold)
    if not len(indices):
        return EMPTY
    magnitudes = np.abs(values)
    # The middle term binds when nearly all is kept, and the least entry says nothing of the rest.
    least, usual, most = map(float, (magnitudes.min(), magnitudes.mean(), magnitudes.max()))
    step = max(0.8 * least, usual / 4, most / 2**_EXACT_BITS)
    return _quantised(indices, values, step)


def _at_least(vector: Array, threshold: np.floating) -> tuple[Array, Array]:
    """The indices and the values of the entries whose magnitude reaches `threshold`."""
    indices, values = [], []
    for block in blocks(len(vector)):
        (found,) = (np.abs(vector[block]) >= threshold).nonzero()
        indices.append(found + block.start)
        values.append(vector[block][found])
    return np.concatenate(indices), np.concatenate(values)


def eight_bit(vector: Array) -> Patch:
    """Every entry, rounded to one of at most 255 levels."""
    peak = float(np.abs(vector).max(initial=0))
    return _quantised(np.arange(len(vector)), vector, peak / 127) if peak else EMPTY


def _quantised(indices: Array, values: Array, least_step: float) -> Patch:
    exponent = min(max(math.ceil(math.log2(least_step)), MIN_EXPONENT), MAX_EXPONENT)
    levels = np.rint(values * np.float32(2.0**-exponent)).clip(-(2**30), 2**30).astype(np.int32)
    kept = levels != 0
    if not kept.all():
        indices, levels = indices[kept], levels[kept]
    return Patch(indices, levels, exponent)


def exact_patch(vector: Array) -> Patch | None:
    """The patch that turns zeros into `vector`, if its entries share a grid that fits."""
    indices = np.flatnonzero(vector)
    if not len(indices):
        return EMPTY
    values = vector[indices].astype(np.float64)
    exponent = math.frexp(np.abs(values).max())[1] - 30
    scaled = np.ldexp(values, -exponent)
    levels = scaled.astype(np.int32)
    common_bits = int(np.bitwise_or.reduce(levels))
    shift = (common_bits & -common_bits).bit_length() - 1
    if (levels != scaled).any() or not MIN_EXPONENT <= exponent + shift <= MAX_EXPONENT:
        return None
    return Patch(indices, levels >> shift, exponent + shift)


def merged(patches: Sequence[Patch], size: int) -> Patch | None:
    """One sparse patch with the effect of all. Entries that repeat are paid for once."""
    if len(patches) == 1 and not patches[0].factors:
        return patches[0]
    total = np.zeros(size, np.float32)
    for patch in patches:
        patch.add_to(total)
    return exact_patch(total)
