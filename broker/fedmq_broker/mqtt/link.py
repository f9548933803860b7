"""A connection to the broker that reconnects whenever it is lost.

The broker is trusted with nothing: sessions are clean and traffic is at QoS 0, since a PUBACK is
not delivery anyway. Whatever a break loses, the two ends recover between themselves.
"""

import logging
import math
import random
import select
import socket
import ssl
import threading
import time
from collections import deque
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

from fedmq_broker.mqtt.connector import (
    FIRST_DELAY,
    MAX_DELAY,
    Connector,
    LoginError,
    certificate_error,
    client_ids,
)
from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.mqtt.incumbent import LISTEN_SECONDS, IncumbentCheck
from fedmq_broker.mqtt.session import TAKEN_OVER, BrokerLimits, Session
from fedmq_broker.transport.node import Packet
from fedmq_shared.errors import FedmqError, InputError
from fedmq_shared.protocol.events import Disconnected, Event
from fedmq_shared.protocol.topics import AGGREGATOR, Address

log = logging.getLogger("fedmq")

NO_RETAIN = (
    "The broker keeps no retained messages, so a device that is away when its run ends will "
    "wait for the next run. Set retain_available true in the broker's config."
)
_FLAPS, _FLAP_SECONDS = 4, 15.0
_PROBE_SECONDS = 1.0  # at most, until a busy aggregator's link answers a probe
_READ_AHEAD_PACKETS, _READ_AHEAD_BYTES = 1000, 32 * 2**20
_FLUSH_SECONDS = 5.0


@dataclass(frozen=True)
class Subscribed:
    """The link is up, on a broker with these limits."""

    limits: BrokerLimits


InboxItem = Packet | Subscribed | FedmqError | Event


class Link:
    """Keeps one participant connected and subscribed.

    The owner's thread moves the bytes, in `receive` and `publish`. The link's own thread
    connects, and keeps the connection alive while the owner is busy.
    """

    def __init__(
        self, endpoint: Endpoint, address: Address, *, keepalive: float, will: Packet | None = None
    ) -> None:
        self._endpoint = endpoint
        self._address = address
        self._keepalive = keepalive
        self._will = will
        self._connector = Connector(endpoint, keepalive, will)
        self._check = IncumbentCheck(address.topics) if address.name == AGGREGATOR else None
        # An idle client wakes seldom. A larger fleet has longer rounds, so in each round the
        # wake-ups of all grow with the square of their number.
        self._service_seconds = min(keepalive / 8, _PROBE_SECONDS if self._check else math.inf)
        self._inbox: deque[InboxItem] = deque()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._session: Session | None = None
        self._lock = threading.Lock()  # held while using `_session`
        self._ever_connected = False
        self._refused_since = math.inf
        self._heard_at = -math.inf
        self._received_bytes = 0
        self._drops: deque[float] = deque(maxlen=_FLAPS)
        self._last_warning = ""
        self._closing = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_connected, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._will:  # a clean disconnect does not fire the will
            self.publish(self._will)
        if self._check:
            self.publish(*self._check.withdrawal())
        with self._lock:
            self._closing.set()
            if self._session:
                self._session.flush(self._address.own_topic, _FLUSH_SECONDS)
                self._session.close()
        self._wake_reader.close()
        self._wake_writer.close()

    def post(self, item: InboxItem) -> None:
        """Make `receive` return this. Any thread may call it."""
        self._inbox.append(item)
        self._wake_owner()

    def receive(self, seconds: float) -> InboxItem | None:
        """The next item, or None if there is none within `seconds`."""
        give_up_at = time.monotonic() + seconds
        while not self._inbox:
            session = self._session
            if session and not session.ended.is_set():
                ready = session.readable(seconds, self._wake_reader)
                with self._lock:
                    session.pump()
            else:
                ready = select.select([self._wake_reader], [], [], seconds)[0]
            if self._wake_reader in ready:
                self._wake_reader.recv(4096)
            if (seconds := give_up_at - time.monotonic()) <= 0:
                break
        return self._inbox.popleft() if self._inbox else None

    def publish(self, *packets: Packet) -> None:
        """Send the packets now if connected, and otherwise drop them."""
        with self._lock:
            if self._session and packets:
                self._session.publish(*packets)
                if self._check:
                    self._check.note_published(packets)

    def _wake_owner(self) -> None:
        with suppress(OSError):  # a wake-up is pending already, or the link is closed
            self._wake_writer.send(b"!")

    def _deliver(self, session: Session, packet: Packet) -> None:
        self._heard_at = time.monotonic()
        self._received_bytes += len(packet.payload)
        if self._check and packet == self._check.probe:  # the owner may be too busy to answer
            session.publish(self._check.answer)
        else:
            self._inbox.append(packet)

    # The link's own thread.

    def _keep_connected(self) -> None:
        delay = FIRST_DELAY
        while not self._closing.is_set():
            try:
                delay = self._connect_once()
            except ssl.SSLCertVerificationError as error:
                if not self._ever_connected:
                    return self.post(certificate_error(self._endpoint, error))
                self._warn(str(certificate_error(self._endpoint, error)))
            except OSError as error:
                self._warn(f"Waiting for the broker at {self._endpoint.explain(error)}")
            except LoginError as error:
                self._refused_since = min(self._refused_since, time.monotonic())
                if self._is_shut_out(error):
                    return self.post(error)
                self._warn(str(error))
            except FedmqError as error:
                return self.post(error)
            # Jitter keeps a whole testbed from reconnecting at once.
            self._closing.wait(delay * random.SystemRandom().uniform(0.5, 1))
            delay = min(1.5 * delay, MAX_DELAY)
        return None

    def _is_shut_out(self, error: LoginError) -> bool:
        """Whether to give up. A broker that accepted us before may soon do so again."""
        if error.revoked or not self._ever_connected:
            return True
        overdue = time.monotonic() >= self._refused_since + self._keepalive
        return overdue and self._address.name != AGGREGATOR

    def _connect_once(self) -> float:
        """Hold one connection until it ends. Returns how long to wait before the next."""
        ids, check, timeout = client_ids(self._address), self._check, self._connector.max_timeout
        if check and not check.passed_once:
            with closing(self._connector.connect([check.client_id, *ids])) as session:
                if not check.run(session, timeout):
                    return LISTEN_SECONDS  # time for an evicted incumbent to announce itself
            if not session.limits.retains:
                log.warning(NO_RETAIN)
        session = self._connector.connect(ids)
        self._ever_connected, self._refused_since = True, math.inf
        try:
            if not check or check.run(session, timeout):
                self._serve(session)
        finally:
            with self._lock:
                self._session = None
                session.close()
            self.post(Disconnected())
        if not self._closing.is_set():
            self._warn(self._explain_end(session))
        return FIRST_DELAY

    def _serve(self, session: Session) -> None:
        """Subscribe, hand the session to the owner, and keep it alive until it ends."""
        session.on_packet = partial(self._deliver, session)
        refused = session.subscribe(self._address.subscriptions, self._connector.max_timeout)
        if refused:
            raise InputError(f"The broker forbids reading {refused[0]}. Allow it in its ACL.")
        with self._lock:
            if refused is None or self._closing.is_set():
                return
            self._session, self._heard_at = session, time.monotonic()
        self.post(Subscribed(session.limits))
        while not session.ended.wait(self._service_seconds):
            with self._lock:
                self._read_ahead(session)
                self._ask_if_revoked(session)
                session.keep_alive()
            if self._inbox or session.has_unsent:
                self._wake_owner()
            if session.permitted is False:  # the next login shows whether it is for good
                return

    def _read_ahead(self, session: Session) -> None:
        """Read for a busy owner, so that the broker's answer to a ping is not left waiting."""
        session.pump()
        waiting = sum(len(item.payload) for item in list(self._inbox) if isinstance(item, Packet))
        limit = self._received_bytes + _READ_AHEAD_BYTES - waiting
        while (
            len(self._inbox) < _READ_AHEAD_PACKETS
            and self._received_bytes < limit
            and session.readable(0)
        ):
            session.pump()

    def _ask_if_revoked(self, session: Session) -> None:
        """A device that an ACL has cut off stays connected, and notices only the silence."""
        silent = time.monotonic() >= self._heard_at + self._keepalive
        if silent and session.reports_denials and self._address.name != AGGREGATOR:
            self._heard_at = time.monotonic()
            session.ask_permission(self._address.own_topic)

    def _explain_end(self, session: Session) -> str:
        name, now = self._address.name, time.monotonic()
        self._drops.append(now)
        flapping = len(self._drops) == _FLAPS and now - self._drops[0] < _FLAP_SECONDS
        if session.permitted is False:
            return (
                f"The broker forbids publishing on {self._address.own_topic}. Either {name!r} is "
                "revoked, or the broker has not reloaded its ACL since it was added."
            )
        if session.reason and session.reason != TAKEN_OVER:
            return f"The broker at {self._endpoint} hung up ({session.reason}); reconnecting."
        if not flapping:
            return f"Lost the broker at {self._endpoint}; reconnecting."
        if name == AGGREGATOR:
            cause = "another aggregator runs this federation: stop one"
        else:
            cause = "two devices share that name, as cloned SD cards do: give each its own --name"
        return (
            f"The broker keeps dropping {name!r}. Most likely {cause}. "
            "Otherwise the broker refuses something that is sent: `fedmq doctor` finds what."
        )

    def _warn(self, message: str) -> None:
        if message != self._last_warning:
            log.warning("%s", message)
        self._last_warning = message
