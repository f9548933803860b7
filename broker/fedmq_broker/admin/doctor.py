"""Checks, step by step, that a broker will carry a federation, and says how to fix each fault."""

import secrets
import socket
import ssl
import time
from collections.abc import Generator, Iterator
from typing import Literal, NamedTuple

from fedmq_broker.mqtt.connector import (
    Connector,
    HandshakeError,
    LoginError,
    certificate_error,
    portable_id,
)
from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.mqtt.link import NO_RETAIN
from fedmq_broker.mqtt.session import Session
from fedmq_broker.transport.node import Packet
from fedmq_shared.config.units import format_size
from fedmq_shared.protocol.topics import AGGREGATOR, Address

TIMEOUT = 5.0
SLOW = 10_000  # bytes a second
_FIRST_PROBE = 4096


class Finding(NamedTuple):
    """The outcome of one check."""

    verdict: Literal["pass", "warn", "FAIL"]
    check: str
    text: str


class Doctor:
    """Tries a broker as the participant at `address` would use it."""

    def __init__(self, endpoint: Endpoint, address: Address, chunk_size: int) -> None:
        self._endpoint = endpoint
        self._address = address
        self._chunk_size = chunk_size
        self._heard: list[Packet] = []

    def findings(self) -> Iterator[Finding]:
        """Run the checks, up to any failure that leaves nothing further to check."""
        session = yield from self._connect()
        if session:
            try:
                yield from self._check_acl(session)
                yield from self._check_announcement(session)
                yield from self._check_packets(session)
                yield from self._check_retain(session)
            finally:
                session.close()

    def _connect(self) -> Generator[Finding, None, Session | None]:
        where = self._endpoint
        try:
            socket.create_connection((where.host, where.port), TIMEOUT).close()
        except OSError as error:
            fix = "Check the name and the port, that the broker runs, and firewalls"
            yield Finding("FAIL", "reach", f"{where.explain(error)} {fix}.")
            return None
        yield Finding("pass", "reach", f"{where} takes connections.")
        try:
            session = Connector(where, 60).connect([portable_id(secrets.token_hex())])
        except ssl.SSLCertVerificationError as error:
            yield Finding("FAIL", "TLS", str(certificate_error(where, error)))
        except (LoginError, HandshakeError) as error:
            yield self._encryption()
            text = str(error) if isinstance(error, LoginError) else f"{where}: {error}."
            yield Finding("FAIL", "login", text)
        except OSError as error:
            fix = "Check that the URL's scheme, and a WebSocket's path, are right for this port"
            yield Finding("FAIL", "TLS" if where.tls else "login", f"{error}. {fix}.")
        else:
            yield self._encryption()
            yield Finding("pass", "login", f"Accepted, in MQTT {5 if session.mqtt5 else '3.1.1'}.")
            session.on_packet = self._heard.append
            return session
        return None

    def _encryption(self) -> Finding:
        if self._endpoint.tls:
            return Finding("pass", "TLS", "The broker's certificate verifies.")
        return Finding("warn", "TLS", "Traffic is not encrypted. `fedmq provision` sets up TLS.")

    def _check_acl(self, session: Session) -> Iterator[Finding]:
        address, topics = self._address, self._address.topics
        own = [address.own_topic, address.topic_to("doctor")]
        forbidden = session.subscribe(address.subscriptions, TIMEOUT) or []
        if session.reports_denials:
            forbidden += [topic for topic in own if not session.check_permission(topic, TIMEOUT)]
        others = [topics.up("someone-else"), *([topics.round] * (address.name != AGGREGATOR))]
        if forbidden:
            text = f"The broker forbids {forbidden[0]}. Check --name and --federation, or its ACL."
            yield Finding("FAIL", "ACL", text)
        elif not session.reports_denials:
            yield Finding("warn", "ACL", "It cannot be checked without MQTT 5 and QoS 1.")
        elif allowed := [topic for topic in others if session.check_permission(topic, TIMEOUT)]:
            text = f"This login may also publish on {allowed[-1]}. `fedmq provision` writes an ACL."
            yield Finding("warn", "ACL", text)
        else:
            yield Finding("pass", "ACL", "It may publish as itself, and as nobody else.")

    def _check_announcement(self, session: Session) -> Iterator[Finding]:
        topics = self._address.topics
        if self._address.name == AGGREGATOR:
            return
        if session.wait_until(lambda: any(p.topic == topics.round for p in self._heard), 1.0):
            yield Finding("pass", "rounds", "An announcement can be read.")
        else:
            text = f"Nothing on {topics.round}. Start the aggregator; if it runs, check the ACL."
            yield Finding("warn", "rounds", text)

    def _check_packets(self, session: Session) -> Iterator[Finding]:
        topic = self._address.topics.probe(self._address.name)
        session.subscribe([topic], TIMEOUT)
        if self._echo(session, topic, 16, TIMEOUT) is None:
            text = f"Nothing comes back on {topic}. Allow it in the ACL, to check size and speed."
            yield Finding("warn", "packets", text)
            return
        largest = min(self._chunk_size, session.limits.chunk_size)
        size, passed, rate = min(_FIRST_PROBE, largest), 0, float(SLOW)
        while passed < largest:  # by steps, so that a slow link is told from a limit
            seconds = self._echo(session, topic, size, TIMEOUT + 8 * size / rate)
            if seconds is None:
                yield Finding(
                    "FAIL",
                    "packets",
                    f"A message of {format_size(size)} is lost. Give every side --chunk-size "
                    f"{max(passed, 1024)}, or raise the broker's size limit.",
                )
                return
            size, passed, rate = min(4 * size, largest), size, 2 * size / seconds
        stated = session.limits.packet_size
        limit = f"; its limit is {format_size(stated)}" if stated else ""
        yield Finding("pass", "packets", f"Chunks of {format_size(passed)} pass{limit}.")
        text = f"About {format_size(rate)}/s each way."
        if rate < SLOW:
            yield Finding("warn", "speed", f"{text} Use a small model, and raise --deadline.")
        else:
            yield Finding("pass", "speed", text)

    def _check_retain(self, session: Session) -> Iterator[Finding]:
        if not session.limits.retains:
            yield Finding("warn", "retain", NO_RETAIN)
        elif not session.mqtt5 and not session.ended.is_set():
            # Under 3.1.1 the only sign is that it hangs up. An empty message leaves nothing behind.
            topic = self._address.topics.probe(self._address.name)
            session.publish(Packet(topic, b"", retain=True))
            if not session.unsubscribe([topic], TIMEOUT):
                text = "The broker hangs up on a retained message. Allow them in its config."
                yield Finding("FAIL", "retain", text)

    def _echo(self, session: Session, topic: str, size: int, timeout: float) -> float | None:
        """The round trip of a message of this size in seconds, or None if it is lost."""
        packet, started = Packet(topic, secrets.token_bytes(size)), time.monotonic()
        session.publish(packet)
        arrived = session.wait_until(lambda: packet in self._heard, timeout)
        return max(time.monotonic() - started, 1e-6) if arrived else None
