"""Named tensors as raw little-endian bytes, after a msgpack table of names, types and shapes."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from fedmq_shared.errors import PeerError
from fedmq_shared.protocol.binary import Buffer, split_header

Array = NDArray[Any]
Tensors = dict[str, Array]

MAX_TABLE = 2**19
MAX_DIMENSIONS = 16
_NUMBERS = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16"
_DTYPES = {np.dtype(code).name: np.dtype(f"<{code}") for code in _NUMBERS.split()}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_BLOCK = 2**16


def blocks(size: int) -> Iterator[slice]:
    """Pieces of a vector that fit the cache, so that several passes cost about as much as one."""
    return (slice(start, start + _BLOCK) for start in range(0, size, _BLOCK))


def pack_tensors(tensors: Mapping[str, Array]) -> bytes:
    if not tensors:
        return b""
    table = [(name, _NAMES[tensor.dtype], tensor.shape) for name, tensor in tensors.items()]
    return b"".join([msgpack.packb(table), *map(raw_bytes, tensors.values())])


def raw_bytes(tensor: Array) -> memoryview:
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data


def unpack_tensors(payload: Buffer) -> Tensors:
    """Views into `payload`, which may be read-only and unaligned."""
    if not payload:
        return {}
    table, data = split_header(payload, MAX_TABLE)
    tensors: Tensors = {}
    for row in table:
        name, dtype, shape = _checked(row)
        length = math.prod(shape) * dtype.itemsize
        if name in tensors or length > len(data):
            raise PeerError(f"tensor {name!r} is repeated or cut short")
        try:
            tensors[name] = np.frombuffer(data[:length], dtype).reshape(shape)
        except ValueError:
            raise PeerError(f"tensor {name!r} has an impossible shape") from None
        data = data[length:]
    if data:
        raise PeerError("bytes follow the last tensor")
    return tensors


def _checked(row: object) -> tuple[str, np.dtype[Any], list[int]]:
    match row:
        case [str(name), str(dtype), list(shape)] if (
            dtype in _DTYPES
            and len(shape) <= MAX_DIMENSIONS
            and all(type(side) is int and side >= 0 for side in shape)
        ):
            return name, _DTYPES[dtype], shape
    raise PeerError("a row of the tensor table is not [name, type, shape]")
