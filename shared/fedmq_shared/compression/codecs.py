"""The codecs, which decide what is sent of an update or of a global step.

To add one, write a `Codec` here, and give it a name in `CODECS` and in `CodecName`.
"""

from dataclasses import replace
from typing import Protocol

from fedmq_shared.compression.entropy import pack_patch
from fedmq_shared.compression.low_rank import factorise
from fedmq_shared.compression.patch import EMPTY, Patch, eight_bit, top_k
from fedmq_shared.protocol.messages import CodecName
from fedmq_shared.tensors.layout import Layout
from fedmq_shared.tensors.packing import Array

BYTES_PER_ENTRY = 1.1  # of top-k, with its index
FACTOR_SHARE = 0.95  # of the bytes, at most


class Codec(Protocol):
    """Turns a vector into a smaller patch. Error feedback carries the rest into the next one."""

    lossless: bool

    def compress(self, vector: Array, layout: Layout, density: float) -> Patch | None:
        """The patch to send, or None if the vector is to be sent whole."""

    def estimated_size(self, layout: Layout, density: float) -> int:
        """About how many bytes an update takes, for use until a real one has been seen."""


class TopK:
    """Sends the largest entries, coarsely quantised."""

    lossless = False

    def compress(self, vector: Array, layout: Layout, density: float) -> Patch:
        return top_k(vector, density)

    def estimated_size(self, layout: Layout, density: float) -> int:
        return round(layout.size * min(1.0, 1.3 * density))


class LowRank(TopK):
    """Sends low-rank factors of each matrix, and top-k of the rest, in the bytes of top-k alone.

    Where top-k alone loses less, as for an embedding's few rows, it sends that.
    """

    def compress(self, vector: Array, layout: Layout, density: float) -> Patch:
        sparse, budget = top_k(vector, density), BYTES_PER_ENTRY * density * layout.size
        factors = factorise(vector, layout, FACTOR_SHARE * budget) if density < 1 else ()
        if not factors:
            return sparse
        low_rank, rest = replace(EMPTY, factors=factors), vector.copy()
        low_rank.add_to(rest, -1)
        unspent = max(1 - len(pack_patch(low_rank)) / budget, 1 - FACTOR_SHARE)
        remainder = top_k(rest, unspent * density)
        is_better = _squared_error(rest, remainder) < _squared_error(vector, sparse)
        return replace(remainder, factors=factors) if is_better else sparse


def _squared_error(vector: Array, sparse: Patch) -> float:
    values = sparse.values
    return float(vector @ vector - values @ (2 * vector[sparse.indices] - values))


class EightBit:
    """Sends every entry, quantised to 8 bits."""

    lossless = False

    def compress(self, vector: Array, layout: Layout, density: float) -> Patch:
        return eight_bit(vector)

    def estimated_size(self, layout: Layout, density: float) -> int:
        return layout.size


class Dense:
    """Sends every entry as it is."""

    lossless = True

    def compress(self, vector: Array, layout: Layout, density: float) -> None:
        return None

    def estimated_size(self, layout: Layout, density: float) -> int:
        return layout.dense_bytes - layout.frozen_bytes


CODECS: dict[CodecName, Codec] = {"auto": TopK(), "int8": EightBit(), "dense": Dense()}


def codec_for(name: CodecName, *, low_rank: bool) -> Codec:
    """The codec of this name. `auto` is top-k alone for a reader that knows no factors."""
    return LowRank() if name == "auto" and low_rank else CODECS[name]
