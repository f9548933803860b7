"""Keeps a second aggregator off a federation: each one listens before it announces anything.

The retained announcement shows that there has been another aggregator, but not that it lives. So
the newcomer probes it, and watches for a later announcement. Where a broker allows one connection
for each login, the two evict each other instead, and the incumbent announces as it reconnects.
"""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise

from fedmq_broker.mqtt.connector import portable_id
from fedmq_broker.mqtt.session import TAKEN_OVER, Session
from fedmq_broker.transport.node import Packet
from fedmq_shared.errors import InputError, PeerError
from fedmq_shared.protocol import wire
from fedmq_shared.protocol.messages import Announcement, Chunk, Nack, Signed
from fedmq_shared.protocol.topics import Topics

LISTEN_SECONDS = 3.0
MAX_EVICTIONS = 5  # in a row, on a broker that does not say why it hangs up
_PROBER, _PROBE_ID = "aggregator-check", b"alive?"


class IncumbentCheck:
    """One aggregator's part in the check, as the newcomer and later as the incumbent."""

    def __init__(self, topics: Topics) -> None:
        self.passed_once = False
        self.client_id = portable_id(secrets.token_hex())
        """For the first check. The aggregator's own id would evict the incumbent."""
        # An ordinary exchange of frames, which any node answers.
        self.probe = Packet(topics.up(_PROBER), wire.encode(Chunk(_PROBE_ID, 1, 0, 1, b"")))
        self.answer = Packet(topics.down(_PROBER), wire.encode(Nack(_PROBE_ID, 1, [])))
        self._topics = topics
        self._own: Packet | None = None
        self._suspect: Announcement | None = None
        self._dead: Announcement | None = None
        self._evictions = 0

    def note_published(self, packets: Iterable[Packet]) -> None:
        """Remember our latest announcement, so as never to take it for another's."""
        for packet in packets:
            if packet.topic == self._topics.round:
                self._own = packet

    def withdrawal(self) -> list[Packet]:
        """The packets to leave with. They clear our announcement if it is of no run.

        Such a one only calls for schemas, and would make the run that follows wait and listen.
        """
        own = self._own and self._own.retain and _announcement(self._own)
        return [Packet(self._topics.round, b"", retain=True)] if own and not own.run else []

    def run(self, session: Session, timeout: float) -> bool:
        """Check on a new session. False if it ends first; raises InputError if another lives."""
        heard: list[Packet] = []
        session.on_packet = heard.append
        topics = [self._topics.round, self.answer.topic]
        session.subscribe(topics[:1], timeout)
        session.unsubscribe(topics[1:], timeout)  # by its answer, what is retained has come
        retained = _announcement(heard[0]) if heard else None
        in_doubt = self._is_foreign(retained) if retained else self._is_blind(session)
        if in_doubt:
            if not self._evictions:  # some brokers hang up on a topic that their ACL forbids
                session.subscribe(topics[1:], timeout)
                session.publish(self.probe)
            earlier, self._suspect = self._suspect, retained
            if session.wait_until(lambda: self._shows_life(heard, earlier), LISTEN_SECONDS):
                raise self._refusal()
        if session.unsubscribe(topics, timeout):
            self.passed_once, self._dead, self._evictions = True, retained, 0
            return True
        if in_doubt:
            self._evictions += 1
            if session.reason == TAKEN_OVER or self._evictions >= MAX_EVICTIONS:
                raise self._refusal()
        return False

    def _is_foreign(self, retained: Announcement) -> bool:
        """Whether it is of another aggregator's run, which may still be going on."""
        own = self._own and _announcement(self._own)
        if own and own.run == retained.run:
            return False
        return retained.phase != "finished" and retained != self._dead

    def _is_blind(self, session: Session) -> bool:
        """Whether the lack of a retained announcement proves nothing, to a newcomer."""
        return not self.passed_once and (session.ended.is_set() or not session.limits.retains)

    def _shows_life(self, heard: list[Packet], earlier: Announcement | None) -> bool:
        if any(packet.topic == self.answer.topic for packet in heard):
            return True
        seen = [each for each in (earlier, *map(_announcement, heard)) if each]
        return any(
            later.run == first.run and (later.epoch, later.round) > (first.epoch, first.round)
            for first, later in pairwise(seen)
        )

    def _refusal(self) -> InputError:
        return InputError(
            f"Another aggregator is already running the federation {self._topics.federation!r} "
            "on this broker. Stop it first, or give this one and its clients another --federation."
        )


def _announcement(packet: Packet) -> Announcement | None:
    with suppress(PeerError):
        signed = wire.decode(packet.payload)
        if isinstance(signed, Signed) and isinstance(
            message := wire.decode(signed.content), Announcement
        ):
            return message
    return None
