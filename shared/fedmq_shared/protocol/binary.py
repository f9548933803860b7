"""What messages, tensor tables and stored files share: a msgpack header, and a short hash."""

from typing import Any

import msgpack
import xxhash

from fedmq_shared.errors import PeerError

Buffer = bytes | memoryview


def split_header(payload: Buffer, limit: int) -> tuple[list[Any], memoryview]:
    """The msgpack array at the start of `payload`, at most `limit` bytes, and what follows it."""
    view = memoryview(payload)
    head = view[:limit]
    length = len(head)
    try:
        header = msgpack.unpackb(head, max_map_len=0, max_ext_len=0)
    except msgpack.ExtraData as found:
        header, length = found.unpacked, length - len(found.extra)
    except (ValueError, msgpack.UnpackException):
        header = None
    if not isinstance(header, list):
        raise PeerError(f"the header is not a msgpack array of at most {limit} bytes")
    return header, view[length:]


def digest_of(*parts: Any) -> bytes:
    """An 8-byte hash that catches accidents. It does not guard against tampering."""
    hasher = xxhash.xxh3_64()
    for part in parts:
        hasher.update(part)
    return hasher.digest()
