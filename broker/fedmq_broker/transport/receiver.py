"""The receiving end of a chunked transfer, which bounds the memory that partial messages take."""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fedmq_broker.transport import ranges
from fedmq_broker.transport.peers import PeerTable
from fedmq_broker.transport.ranges import Ranges
from fedmq_broker.transport.transfer import (
    FRAME_OVERHEAD,
    MAX_BURST,
    MAX_RANGES,
    MAX_TIMEOUT,
    Emit,
    affordable,
)
from fedmq_shared.errors import PeerError
from fedmq_shared.protocol.binary import digest_of
from fedmq_shared.protocol.events import Meter
from fedmq_shared.protocol.messages import Ack, Chunk, Nack

MAX_GAPS = 4096
MEMBER_BYTES, STRANGER_BYTES = 256 * 2**20, 16 * 2**20
MIN_CHARGE = 2**18  # of a buffer to its pool, since its list of gaps takes memory too
# A transfer expires after this long a silence. A sender that is told to hold still probes every
# MAX_TIMEOUT. A member gets time to reconnect, unless others are queueing for its buffer.
SHORT_EXPIRY, LONG_EXPIRY = MAX_TIMEOUT + 15, 600.0


@dataclass
class _Pool:
    """A limit on the total size of some peers' buffers."""

    capacity: int
    charges: dict[str, int] = field(default_factory=dict)  # oldest first
    used: int = 0

    def has_room(self, size: int) -> bool:
        return self.used + max(size, MIN_CHARGE) <= self.capacity

    def charge(self, peer: str, size: int) -> None:
        self.charges[peer] = max(size, MIN_CHARGE)
        self.used += self.charges[peer]

    def release(self, peer: str) -> None:
        self.used -= self.charges.pop(peer, 0)


class _Queued(NamedTuple):
    """A transfer that waits for a buffer."""

    transfer_id: bytes
    size: int
    burst: int
    heard_at: float


@dataclass
class _Incoming:
    """A message that has partly arrived."""

    transfer_id: bytes
    buffer: memoryview
    missing: Ranges
    heard_at: float
    burst: int = 0
    promised: int = 0
    promise_ends: float = math.inf


class Receiver:
    """Receives at most one large message from each peer at a time, across reconnects.

    `members` share one pool of memory, and queue when it is full. Strangers share a small one,
    in which the newest transfer evicts the oldest, so they can never hold a member up.
    """

    def __init__(
        self, emit: Emit, meter: Meter, chunk_size: int, size_limit: int, members: Container[str]
    ) -> None:
        self.wake_at = math.inf
        self.stalled: dict[str, None] = {}  # waiting for the meter, oldest first
        self._emit = emit
        self._meter = meter
        self._chunk_size = chunk_size
        self._size_limit = size_limit
        self._members = members
        self._member_pool = _Pool(max(MEMBER_BYTES, 2 * size_limit))
        self._stranger_pool = _Pool(STRANGER_BYTES)
        self._incoming: dict[str, _Incoming] = {}
        self._queue: dict[str, _Queued] = {}  # oldest first
        self._completed: PeerTable[bytes] = PeerTable()

    def receive(self, peer: str, chunk: Chunk, now: float) -> memoryview | None:
        """Take a chunk. Returns the whole message if this completes it."""
        self._meter.payload_bytes += len(chunk.data)
        stop = chunk.offset + len(chunk.data)
        if not 0 < chunk.size <= self._size_limit or stop > chunk.size:
            raise PeerError(f"a message of {chunk.size} bytes is past the limit, or overflows")
        if len(chunk.data) == chunk.size:
            return self._complete(peer, chunk.transfer_id, memoryview(chunk.data))
        if self._completed.get(peer) == chunk.transfer_id:  # our Ack was lost, or crossed a probe
            if chunk.burst:
                self._emit(peer, Ack(chunk.transfer_id))
            return None
        part = self._incoming.get(peer)
        if part is None or part.transfer_id != chunk.transfer_id or len(part.buffer) != chunk.size:
            part = self._start(peer, chunk, now)
        if part is None:
            return None
        part.buffer[chunk.offset : stop] = chunk.data
        part.missing, part.heard_at = ranges.without(part.missing, chunk.offset, stop), now
        self._promise(part, max(0, part.promised - len(chunk.data)), now)
        if len(part.missing) > MAX_GAPS:
            self._discard(peer)
            raise PeerError("the message comes in too many scattered pieces")
        if not part.missing:
            return self._complete(peer, part.transfer_id, part.buffer)
        if chunk.burst:
            part.burst = chunk.burst
            if not self._ask(peer, now):
                self._emit(peer, Nack(part.transfer_id, part.burst, []))
        return None

    def expect_repeat(self, peer: str) -> None:
        """Stop taking a repeat of this peer's last message for a duplicate: it has reconnected."""
        self._completed.pop(peer, None)

    def tick(self, now: float) -> None:
        """Expire silent peers' transfers, and the room on the meter that they were promised."""
        if now < self.wake_at:
            return
        self._queue = {p: q for p, q in self._queue.items() if now < q.heard_at + SHORT_EXPIRY}
        self.wake_at = math.inf
        for peer, part in list(self._incoming.items()):
            expiry = LONG_EXPIRY if peer in self._members and not self._queue else SHORT_EXPIRY
            if now >= part.heard_at + expiry:
                self._discard(peer)
                continue
            if now >= part.promise_ends:
                self._promise(part, 0, now)
            self.wake_at = min(self.wake_at, part.promise_ends, part.heard_at + expiry)

    def resume(self, now: float) -> None:
        """Go on with queued and stalled transfers, as far as memory and the meter allow."""
        while self._queue:
            peer, first = next(iter(self._queue.items()))
            if not self._member_pool.has_room(first.size):
                break
            del self._queue[peer]
            part = self._allocate(peer, first.transfer_id, first.size, self._member_pool, now)
            part.burst = first.burst
            self._ask(peer, now)
        while self.stalled and self._ask(next(iter(self.stalled)), now):
            pass

    def _start(self, peer: str, chunk: Chunk, now: float) -> _Incoming | None:
        """Find a buffer for a new transfer. None if it must wait, or will never get one."""
        self._discard(peer)
        if peer not in self._members:
            pool = self._stranger_pool
            if chunk.size > pool.capacity:
                return None
            while not pool.has_room(chunk.size):
                self._discard(next(iter(pool.charges)))
        else:
            pool = self._member_pool
            if self._queue or not pool.has_room(chunk.size):
                self._enqueue(peer, chunk, now)
                return None
        return self._allocate(peer, chunk.transfer_id, chunk.size, pool, now)

    def _enqueue(self, peer: str, chunk: Chunk, now: float) -> None:
        if chunk.burst:
            self._queue[peer] = _Queued(chunk.transfer_id, chunk.size, chunk.burst, now)
            self._emit(peer, Nack(chunk.transfer_id, chunk.burst, []))
            self.wake_at = min(self.wake_at, now + 1)  # a queue shortens the others' expiry

    def _allocate(
        self, peer: str, transfer_id: bytes, size: int, pool: _Pool, now: float
    ) -> _Incoming:
        pool.charge(peer, size)
        buffer = np.empty(size, np.uint8).data  # takes memory only as it is filled
        part = self._incoming[peer] = _Incoming(transfer_id, buffer, [(0, size)], now)
        self.wake_at = min(self.wake_at, now + SHORT_EXPIRY)
        return part

    def _ask(self, peer: str, now: float) -> bool:
        """Ask for the next burst. False if the meter has no room for it."""
        part = self._incoming[peer]
        self._promise(part, 0, now)
        wanted = part.missing[:MAX_RANGES]
        size = affordable(self._meter, min(ranges.length(wanted), MAX_BURST), self._chunk_size)
        if not size:
            self.stalled[peer] = None
            return False
        self.stalled.pop(peer, None)
        if self._meter.ceiling < math.inf:
            self._promise(part, size + FRAME_OVERHEAD // 2 * (1 + size // self._chunk_size), now)
        self._emit(peer, Nack(part.transfer_id, part.burst, ranges.first(wanted, size)))
        return True

    def _promise(self, part: _Incoming, size: int, now: float) -> None:
        """Reserve room on the meter for bytes that were asked for."""
        self._meter.promised += size - part.promised
        part.promised = size
        part.promise_ends = now + MAX_TIMEOUT if size else math.inf
        self.wake_at = min(self.wake_at, part.promise_ends)

    def _complete(self, peer: str, transfer_id: bytes, payload: memoryview) -> memoryview:
        self._discard(peer)
        self._queue.pop(peer, None)
        if digest_of(payload) != transfer_id:
            raise PeerError("the message does not match its hash")
        self._completed.store(peer, transfer_id)
        self._emit(peer, Ack(transfer_id))
        return payload

    def _discard(self, peer: str) -> None:
        if part := self._incoming.pop(peer, None):
            self._meter.promised -= part.promised
        self._member_pool.release(peer)
        self._stranger_pool.release(peer)
        self.stalled.pop(peer, None)
