"""Patches to bytes and back.

The gaps between indices are cut into planes of 8 bits, and the levels into planes of 4, two to a
byte, since most levels carry under two bits. Zstandard's Huffman stage codes each plane close to
its entropy. Planes that would hold only zeros are left out.
"""

import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import msgpack
import msgspec
import numpy as np
import zstandard
from msgspec import Meta

from fedmq_shared.compression.patch import (
    MAX_EXPONENT,
    MAX_LEVEL,
    MAX_RANK,
    MAX_SCALE,
    MIN_EXPONENT,
    Factors,
    Patch,
)
from fedmq_shared.errors import PeerError
from fedmq_shared.protocol.binary import Buffer, split_header
from fedmq_shared.tensors.packing import Array

MAX_CATCH_UP = 256

_MAX_HEADER = 2**19
# Matches in noise cost more than they save, so only long ones are looked for.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=10)


_Count = Annotated[int, Meta(ge=0)]
_Side = Annotated[int, Meta(ge=1)]
_Exponent = Annotated[int, Meta(ge=MIN_EXPONENT, le=MAX_EXPONENT)]
_Scale = Annotated[int, Meta(ge=1, le=MAX_SCALE)]


class _Matrix(NamedTuple):
    """What a patch's header says of one matrix that has factors."""

    start: _Count
    rows: _Side
    columns: _Side
    exponent: _Exponent
    scales: Annotated[list[_Scale], Meta(min_length=1, max_length=MAX_RANK)]


class _Header(NamedTuple):
    """A patch's header. Each list of planes holds their lengths in bytes."""

    entries: _Count
    exponent: _Exponent
    gap_planes: Sequence[int]
    level_planes: Sequence[int]
    factor_planes: Sequence[int] = ()
    matrices: Sequence[_Matrix] = ()


class _Coders(threading.local):
    """Zstandard's coders are not thread-safe, so each thread has its own."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_coders = _Coders()


def pack_patch(patch: Patch) -> bytes:
    gaps = _planes(_gaps(patch.indices), 8)
    levels = _planes(_zigzag(patch.levels), 4)
    header: list[object] = [len(patch.indices), patch.exponent, _lengths(gaps), _lengths(levels)]
    numbers = []
    if patch.factors:
        sides = [side for each in patch.factors for side in (each.left, each.right)]
        numbers = _planes(_zigzag(np.concatenate(sides, axis=None)), 4)
        header += [_lengths(numbers), list(map(_description, patch.factors))]
    return b"".join([msgpack.packb(header), *gaps, *levels, *numbers])


def unpack_patch(payload: Buffer, size: int) -> Patch:
    return unpack_patches(payload, [size])[0]


def unpack_patches(payload: Buffer, sizes: Sequence[int]) -> list[Patch]:
    """Decode patches that follow one another, for vectors of these sizes."""
    patches, rest = [], memoryview(payload)
    for size in sizes:
        patch, rest = _next_patch(rest, size)
        patches.append(patch)
    if rest:
        raise PeerError("bytes follow the patch")
    return patches


def unpack_catch_up(payload: Buffer, size: int) -> Iterator[Patch]:
    """Decode the patches of several steps, which follow one another, for one vector."""
    rest = memoryview(payload)
    for _ in range(MAX_CATCH_UP):
        patch, rest = _next_patch(rest, size)
        yield patch
        if not rest:
            return
    raise PeerError(f"it has over {MAX_CATCH_UP} patches")


def _next_patch(payload: memoryview, size: int) -> tuple[Patch, memoryview]:
    fields, rest = split_header(payload, _MAX_HEADER)
    try:
        header = msgspec.convert(fields, _Header)
    except msgspec.ValidationError:
        raise PeerError("the patch's header is malformed") from None
    if header.entries > size:
        raise PeerError("the patch's header does not fit the model")
    gaps, rest = _from_planes(rest, header.gap_planes, header.entries, 8)
    levels, rest = _from_planes(rest, header.level_planes, header.entries, 4)
    indices = gaps.astype(np.int64)
    indices[1:] += 1
    indices.cumsum(out=indices)
    if header.entries and indices[-1] >= size:
        raise PeerError("the patch reaches past the end of the model")
    factors, rest = _factors_from(rest, header, size)
    return Patch(indices, _unzigzag(levels), header.exponent, factors), rest


def _factors_from(
    data: memoryview, header: _Header, size: int
) -> tuple[tuple[Factors, ...], memoryview]:
    if not (header.matrices or header.factor_planes):
        return (), data
    end = count = 0
    for start, rows, columns, _, scales in header.matrices:
        if start < end or start + rows * columns > size or len(scales) > min(rows, columns):
            raise PeerError("the patch's matrices do not fit the model")
        end, count = start + rows * columns, count + len(scales) * (rows + columns)
    words, data = _from_planes(data, header.factor_planes, count, 4)
    if words.max(initial=0) > 2 * MAX_LEVEL:
        raise PeerError("a factor of the patch is too large")
    numbers, factors = _unzigzag(words), []
    for start, rows, columns, exponent, scales in header.matrices:
        left, right, numbers = np.split(numbers, len(scales) * np.array([rows, rows + columns]))
        sides = left.reshape(-1, rows), right.reshape(-1, columns)
        factors.append(Factors(start, sides[0], np.array(scales, np.int32), sides[1], exponent))
    return tuple(factors), data


def _description(factors: Factors) -> _Matrix:
    shape = factors.left.shape[1], factors.right.shape[1]
    return _Matrix(factors.start, *shape, factors.exponent, factors.scales.tolist())


def _gaps(indices: Array) -> Array:
    """How many entries are passed over before each of these."""
    gaps = indices.astype(np.uint32)
    gaps[1:] -= gaps[:-1] + 1
    return gaps


def _lengths(planes: Sequence[bytes]) -> list[int]:
    return [len(plane) for plane in planes]


def _zigzag(levels: Array) -> Array:
    """Numbers that are small on both sides of zero become small and positive."""
    return (levels << 1) ^ (levels >> 31)


def _unzigzag(words: Array) -> Array:
    return (words >> 1).view(np.int32) ^ -(words & 1).view(np.int32)


def _planes(numbers: Array, bits: int) -> list[bytes]:
    words, planes = numbers.astype(np.uint32, copy=False), []
    for shift in range(0, int(words.max(initial=0)).bit_length(), bits):
        plane: Array = (words >> shift).astype(np.uint8)
        if bits == 4:
            high, plane = plane[1::2] << 4, plane[::2] & 15
            plane[: len(high)] |= high
        planes.append(_coders.compressor.compress(plane.data))
    return planes


def _from_planes(
    data: memoryview, lengths: Sequence[int], count: int, bits: int
) -> tuple[Array, memoryview]:
    words = np.zeros(count, np.uint32)
    for shift, length in zip(itertools.count(0, bits), lengths):
        if shift >= 32 or not 0 < length <= len(data):
            raise PeerError("the patch is cut short")
        plane, data = _expanded(data[:length], (count * bits + 7) // 8), data[length:]
        if bits == 4:
            pairs = plane.astype("<u2")  # each half of a byte moves into a byte of its own
            plane = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)[:count]
        words |= plane.astype(np.uint32) << shift if shift else plane
    return words, data


def _expanded(frame: memoryview, size: int) -> Array:
    try:
        # Checked first, so that a small frame cannot claim a large allocation.
        if not 0 < zstandard.frame_content_size(frame) == size:
            raise PeerError("a plane of the patch has the wrong length")
        return np.frombuffer(_coders.decompressor.decompress(frame), np.uint8)
    except zstandard.ZstdError:
        raise PeerError("a plane of the patch is damaged") from None
