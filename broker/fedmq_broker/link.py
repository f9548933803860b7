"""A connection to the broker that keeps coming back.

The broker is trusted with nothing: sessions are clean and traffic is at QoS 0, since a PUBACK is
not delivery anyway. Whatever a break loses, the two ends recover between themselves.
"""

import logging
import random
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from fedmq_broker.endpoint import Endpoint
from fedmq_broker.node import Packet
from fedmq_shared.errors import FedmqError, InputError
from fedmq_shared.topics import AGGREGATOR, Address

log = logging.getLogger("fedmq")

FIRST_DELAY, MOST_DELAY = 0.25, 8.0
_FLAPS, _FLAP_SECONDS = 4, 15.0
_LOGIN_REFUSALS = ("Not authorized", "Bad user name or password", "Banned")


@dataclass(frozen=True)
class Subscribed:
    packet_limit: int | None


Arrival = Packet | Subscribed | FedmqError


class Link:
    """Calls `post` from its own threads, with each arrival. `post` must only enqueue."""

    def __init__(
        self,
        endpoint: Endpoint,
        address: Address,
        post: Callable[[Arrival], None],
        *,
        keepalive: float,
        will: Packet | None = None,
    ) -> None:
        self._endpoint = endpoint
        self._address = address
        self._post = post
        self._keepalive = round(keepalive)
        self._will = will
        self._protocol = MQTTProtocolVersion.MQTTv5
        self._session: _Session | None = None
        self._last_retained: mqtt.MQTTMessageInfo | None = None
        self._ever_connected = False
        self._drops: deque[float] = deque(maxlen=_FLAPS)
        self._last_complaint = ""
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_connected, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._will:  # a clean disconnect does not fire the will
            self.publish(self._will)
        if self._last_retained:
            with suppress(RuntimeError, ValueError):
                self._last_retained.wait_for_publish(timeout=5)
        self._closing.set()
        if self._session:
            self._session.client.disconnect()
        self._thread.join(timeout=2)

    def publish(self, packet: Packet) -> None:
        """Send now if connected; otherwise drop it."""
        if (session := self._session) and session.accepted:
            qos = int(packet.retain)
            sent = session.client.publish(packet.topic, packet.payload, qos, packet.retain)
            if packet.retain:
                self._last_retained = sent

    def _keep_connected(self) -> None:
        delay = FIRST_DELAY
        while not self._closing.is_set():
            try:
                if self._connect_once():
                    delay = FIRST_DELAY
            except ssl.SSLCertVerificationError as error:
                return self._post(
                    InputError(
                        f"The certificate of {self._endpoint} does not verify: "
                        f"{error.verify_message}. Check the host's name, the CA and the clock."
                    )
                )
            except OSError as error:
                self._complain(f"Waiting for the broker at {self._endpoint}: {error}.")
            except FedmqError as error:
                return self._post(error)
            # Jitter keeps a whole testbed from knocking at once.
            self._closing.wait(delay * random.SystemRandom().uniform(0.5, 1))
            delay = min(1.5 * delay, MOST_DELAY)
        return None

    def _connect_once(self) -> bool:
        """Hold one connection until it ends; True if the broker accepted it."""
        session = _Session(self._new_client(), self._address.subscriptions, self._post)
        session.client.connect(self._endpoint.host, self._endpoint.port, self._keepalive)
        self._session = session
        session.client.loop_start()
        if self._closing.is_set():
            session.client.disconnect()
        session.ended.wait()
        self._session = None
        session.client.loop_stop()
        if not self._closing.is_set():
            self._explain_end(session)
        return session.accepted

    def _explain_end(self, session: "_Session") -> None:
        if session.accepted:
            self._ever_connected = True
            self._drops.append(time.monotonic())
            if len(self._drops) == _FLAPS and self._drops[-1] - self._drops[0] < _FLAP_SECONDS:
                self._complain(
                    f"The broker keeps dropping {self._address.name!r}. Most likely two devices "
                    "share that name, as cloned SD cards do: give each its own --name. "
                    "Otherwise the broker's packet limit is too low: lower --chunk-size."
                )
            else:
                self._complain(f"Lost the broker at {self._endpoint}; reconnecting.")
        elif session.refusal in _LOGIN_REFUSALS:
            message = (
                f"The broker at {self._endpoint} refused the login ({session.refusal}). "
                "Give valid credentials, or set allow_anonymous true in its config."
            )
            if not self._ever_connected:
                raise InputError(message)
            self._complain(message)
        elif not self._ever_connected:
            # A broker without MQTT 5 refuses it or just hangs up, so the two take turns.
            versions = {MQTTProtocolVersion.MQTTv5, MQTTProtocolVersion.MQTTv311}
            (self._protocol,) = versions - {self._protocol}
            if self._protocol is MQTTProtocolVersion.MQTTv5:
                self._complain(
                    f"{self._endpoint} hangs up on both MQTT 5 and 3.1.1. "
                    "Check the port, and whether it wants mqtts://."
                )

    def _new_client(self) -> mqtt.Client:
        name = "aggregator" if self._address.name == AGGREGATOR else f"client/{self._address.name}"
        client = mqtt.Client(
            CallbackAPIVersion.VERSION2,
            f"fedmq/{self._address.topics.federation}/{name}".replace("/", ":"),
            protocol=self._protocol,
            reconnect_on_failure=False,
        )
        if self._endpoint.username:
            client.username_pw_set(self._endpoint.username, self._endpoint.password)
        if self._endpoint.tls:
            client.tls_set_context(ssl.create_default_context())
        if self._will:
            client.will_set(self._will.topic, self._will.payload)
        return client

    def _complain(self, message: str) -> None:
        if message != self._last_complaint:
            log.warning("%s", message)
        self._last_complaint = message


class _Session:
    """One connection's callbacks. They run on paho's thread, and only record or enqueue."""

    def __init__(
        self, client: mqtt.Client, subscriptions: list[str], post: Callable[[Arrival], None]
    ) -> None:
        self.client = client
        self.accepted = False
        self.refusal = ""
        self.ended = threading.Event()
        self._subscriptions = subscriptions
        self._post = post
        self._packet_limit: int | None = None
        client.suppress_exceptions = True  # one that escaped would kill paho's thread unseen
        client.on_socket_open = self._on_socket_open
        client.on_socket_close = lambda *_: self.ended.set()
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_message = lambda _, __, message: post(
            Packet(message.topic, bytes(message.payload))
        )

    @staticmethod
    def _on_socket_open(_: object, __: object, sock: Any) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle costs 40 ms a reply

    def _on_connect(
        self, _: object, __: object, ___: object, code: ReasonCode, limits: Any
    ) -> None:
        if code.is_failure:
            self.refusal = str(code)
            return
        self.accepted = True
        self._packet_limit = getattr(limits, "MaximumPacketSize", None)
        self.client.subscribe([(topic, 0) for topic in self._subscriptions])

    def _on_subscribe(
        self, _: object, __: object, ___: object, codes: list[ReasonCode], ____: object
    ) -> None:
        for topic, code in zip(self._subscriptions, codes, strict=False):
            if code.is_failure:
                self._post(InputError(f"The broker forbids reading {topic}. Allow it in its ACL."))
        self._post(Subscribed(self._packet_limit))
