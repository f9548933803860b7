"""Reads the IDX files of MNIST and Fashion-MNIST, plain or gzipped."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from fedmq_shared.errors import InputError
from fedmq_shared.tensors.packing import Array

MAX_BYTES = 2**30
_UNSIGNED_BYTES = b"\0\0\x08"
_BLOCK = 2**20


def read_idx(path: Path) -> Array:
    try:
        with path.open("rb") as raw:
            # Detect gzip by content, since a browser may unpack a file and keep its name.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != _UNSIGNED_BYTES:
                raise ValueError("it is not an IDX file of bytes")
            shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
            if math.prod(shape) > MAX_BYTES:
                raise ValueError("it claims to be over 1 GiB")
            values = np.empty(math.prod(shape), np.uint8)
            for start in range(0, len(values), _BLOCK):  # in blocks, to spare a second copy
                block = values[start : start + _BLOCK]
                if file.readinto(block.data) < len(block):
                    raise ValueError("it is cut short")
            file.read(1)  # gzip checks its sum only at the end
            return values.reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Fetch the file again.") from None
