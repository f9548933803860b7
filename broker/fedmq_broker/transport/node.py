"""Translates between MQTT packets and a state machine's events and actions.

The live driver and the simulator both drive a `Node`, so they carry the same bytes.
"""

import logging
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from fedmq_broker.transport.peers import PeerTable
from fedmq_broker.transport.rate_limit import RateLimiter
from fedmq_broker.transport.receiver import Receiver
from fedmq_broker.transport.sender import HashedPayload, Sender
from fedmq_shared.errors import PeerError
from fedmq_shared.protocol import wire
from fedmq_shared.protocol.events import (
    Abandon,
    Announce,
    Connected,
    Event,
    Malformed,
    Received,
    Send,
    StateMachine,
    Tick,
    Work,
)
from fedmq_shared.protocol.messages import (
    Ack,
    Announcement,
    Chunk,
    Hello,
    Join,
    LargeMessage,
    Message,
    Model,
    Nack,
    RollCall,
    Skip,
    Status,
    Welcome,
)
from fedmq_shared.protocol.signatures import Signer, Verifier
from fedmq_shared.protocol.topics import AGGREGATOR, Address

log = logging.getLogger("fedmq")


class Packet(NamedTuple):
    """One MQTT message."""

    topic: str
    payload: bytes
    retain: bool = False


Output = Packet | Work


class Node:
    """Gives a role its transport: encoding, signatures, chunked transfer and rate limits.

    An aggregator's `keys` sign all that its role sends, and a client's check all that it gets.
    A client answers a roll call with `status(call)`, whatever its role is doing.
    """

    def __init__(
        self,
        role: StateMachine,
        address: Address,
        keys: Signer | Verifier,
        *,
        chunk_size: int,
        max_message_size: int,
        status: Callable[[int], Status] | None = None,
    ) -> None:
        self.role = role
        self.address = address
        self._keys = keys
        self._status = status
        self.broker_retains = True
        """If false, a client that says Hello is sent the latest announcement directly."""
        # Peers that the role has welcomed. Strangers get little memory, and not for long.
        self._members: PeerTable[None] = PeerTable({AGGREGATOR: None})
        self._outdated: PeerTable[None] = PeerTable()
        meter, members = role.meter, self._members
        self._sender = Sender(self._publish, meter, chunk_size, members)
        self._receiver = Receiver(self._publish, meter, chunk_size, max_message_size, members)
        self._limiter = RateLimiter() if address.name == AGGREGATOR else None
        self._events: deque[Event] = deque()
        self._outputs: list[Output] = []
        self._announcement: Message | None = None
        self._unverified: tuple[Message, int] | None = None
        self._last_encoded: tuple[LargeMessage, HashedPayload] | None = None

    @property
    def wake_at(self) -> float:
        """When a `Tick` is next due."""
        return min(self.role.wake_at, self._sender.wake_at, self._receiver.wake_at)

    def limit_chunks(self, size: int) -> None:
        self._sender.chunk_size = min(self._sender.chunk_size, size)

    def handle(self, stimulus: Packet | Event, now: float) -> list[Output]:
        """Take one packet or event. Returns the packets to publish and the work to start."""
        if isinstance(stimulus, Packet):
            self._read(stimulus, now)
        else:
            self._events.append(stimulus)
        if isinstance(stimulus, Connected):
            self._sender.on_reconnect()
        self._sender.tick(now)
        self._receiver.tick(now)
        if not self._events and (self.role.wake_at <= now or self.role.meter.is_exhausted):
            self._events.append(Tick())
        self._resume_transfers(now)
        while self._events:
            self._act(self._events.popleft(), now)
            self._resume_transfers(now)
        outputs, self._outputs = self._outputs, []
        return outputs

    def _read(self, packet: Packet, now: float) -> None:
        peer = self.address.sender_of(packet.topic)
        if peer is None or not packet.payload:  # an empty payload only clears a retained message
            return
        if self._limiter and not self._limiter.admit(peer, len(packet.payload), now):
            return
        try:
            self._unwrap(peer, packet.payload, now)
        except wire.OtherProtocol as error:
            if peer not in self._outdated:
                self._outdated.store(peer, None)
                log.warning("Cannot work with %s: %s.", peer.replace("@", "the "), error)
        except PeerError as error:
            if self._limiter:
                self._limiter.penalise(peer)
            self._events.append(Malformed(peer, str(error)))

    def _unwrap(self, peer: str, payload: bytes, now: float) -> None:
        message = wire.decode(payload)
        self.role.meter.received += len(payload)  # garbage must not use up the others' budget
        match message:
            case Chunk():
                if (whole := self._receiver.receive(peer, message, now)) is not None:
                    self._verify(peer, wire.decode(whole), len(whole), now)
            case Ack(b"") if isinstance(self._keys, Verifier):
                self._events.append(Received(peer, message, len(payload)))
            case Join() | Skip() if isinstance(self._keys, Signer):
                self._publish(peer, Ack(b""))  # at once, however busy the role is
                self._deliver(peer, message, len(payload), now)
            case Nack() | Ack():
                if delivered := self._sender.receive(peer, message, now):
                    self._events.append(delivered)
            case RollCall(call):  # anyone may ask who is there
                if self._status:
                    self._publish(peer, self._status(call))
            case _:
                self._verify(peer, message, len(payload), now)

    def _verify(self, peer: str, message: Message, size: int, now: float) -> None:
        if isinstance(self._keys, Signer):
            self._deliver(peer, message, size, now)
            return
        content = self._keys.open(message)
        if self._unverified and self._keys.key:
            earlier, self._unverified = self._unverified, None
            self._verify(peer, *earlier, now)
        if content is not None:
            self._deliver(peer, content, size, now)
        elif self._keys.key is None:
            # An announcement waits for the key, and the role asks again for an answer that has it.
            self._unverified = message, size
            self._events.append(Connected())

    def _deliver(self, peer: str, message: Message, size: int, now: float) -> None:
        if isinstance(message, Hello | Welcome):
            self._receiver.expect_repeat(peer)
            self._sender.retry_now(peer, now)
            if self._announcement and not self.broker_retains:
                self._publish(peer, self._announcement)
        self._events.append(Received(peer, message, size))

    def _act(self, event: Event, now: float) -> None:
        for action in self.role.handle(event, now):
            if isinstance(action, Send) and isinstance(action.message, Welcome | Model):
                self._members.store(action.peer, None)
            match action:
                case Send(peer, message, wait) if isinstance(message, LargeMessage):
                    self._sender.send(peer, self._encode(message), now, wait_to_be_asked=wait)
                case Send(peer, message):
                    self._publish(peer, self._signed(message))
                case Announce(message, audience):
                    self._announce(message, audience)
                case Abandon(peer):
                    self._sender.abandon(peer)
                case Work():
                    self._outputs.append(action)

    def _announce(self, announcement: Announcement, audience: int) -> None:
        self._announcement = self._signed(announcement)
        payload = wire.encode(self._announcement)
        self.role.meter.sent += len(payload) * audience
        self._outputs.append(Packet(self.address.topics.round, payload, self.broker_retains))

    def _encode(self, message: LargeMessage) -> HashedPayload:
        """Encode a large message. Peers that are sent the same one in a row share one copy."""
        if self._last_encoded is None or self._last_encoded[0] is not message:
            encoded = HashedPayload(wire.encode(self._signed(message)))
            if self._last_encoded and self._last_encoded[1].digest == encoded.digest:
                encoded = self._last_encoded[1]
            self._last_encoded = message, encoded
        return self._last_encoded[1]

    def _signed(self, message: Message) -> Message:
        return self._keys.sign(message) if isinstance(self._keys, Signer) else message

    def _resume_transfers(self, now: float) -> None:
        """Let paused transfers go on, incoming ones first, and tell the role which cannot."""
        if not self._events and not self.role.done:
            self._receiver.resume(now)
            self._sender.resume(now)
        meter = self.role.meter
        stalled = frozenset(() if meter.promised else self._sender.stalled | self._receiver.stalled)
        if not self._events and stalled != meter.stalled:
            meter.stalled = stalled
            self._events.append(Tick())

    def _publish(self, peer: str, message: Message) -> None:
        payload = wire.encode(message)
        self.role.meter.sent += len(payload)
        self._outputs.append(Packet(self.address.topic_to(peer), payload))
