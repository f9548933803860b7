"""One MQTT connection. It has no thread: whoever holds it moves its bytes, by calling `pump`.

That spares two thread switches a message, which cost more than a small message itself.
"""

import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.transport.node import Packet

TAKEN_OVER = "Session taken over"  # the reason given when another connection uses our client id
HEADROOM = 512  # for the topic and the headers, within a broker's packet limit
_MAX_PACKET = 2**28  # MQTT's own limit


class BrokerLimits(NamedTuple):
    """What an MQTT 5 broker says of itself in its CONNACK. Under 3.1.1 it says nothing."""

    packet_size: int | None = None
    retains: bool = True
    max_qos: int = 2

    @property
    def chunk_size(self) -> int:
        """The largest chunk that fits in a packet."""
        return max((self.packet_size or _MAX_PACKET) - HEADROOM, HEADROOM)


class Session:
    """A paho client for a single connection. Received messages go to `on_packet`."""

    def __init__(
        self,
        endpoint: Endpoint,
        client_id: str,
        on_packet: Callable[[Packet], None],
        *,
        mqtt5: bool,
    ) -> None:
        self.on_packet = on_packet
        self.marks_retained = False
        """Whether a received packet's `retain` tells that the broker had kept it from before."""
        self.mqtt5 = mqtt5
        self.accepted = False
        self.reason = ""
        """Why the broker, or TLS, refused or ended the connection, if it said."""
        self.limits = BrokerLimits()
        self.permitted: bool | None = None
        """The answer to the last `ask_permission`, once it has come."""
        self.ended = threading.Event()
        self._endpoint = endpoint
        self._tcp: socket.socket | None = None
        self._answer: list[ReasonCode] | None = None  # to the last SUBSCRIBE or UNSUBSCRIBE
        self._client = client = mqtt.Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            protocol=MQTTProtocolVersion.MQTTv5 if mqtt5 else MQTTProtocolVersion.MQTTv311,
            transport="websockets" if endpoint.websocket_path else "tcp",
            reconnect_on_failure=False,
        )
        client.suppress_exceptions = True
        client.on_socket_open = self._on_socket_open
        client.on_socket_close = lambda *_: self.ended.set()
        client.on_connect = self._on_connect
        client.on_disconnect = self._on_disconnect
        client.on_subscribe = client.on_unsubscribe = self._on_answer
        client.on_message = self._on_message

    @property
    def reports_denials(self) -> bool:
        """Whether the broker can say that a publish is forbidden, which takes MQTT 5 and QoS 1."""
        return self.mqtt5 and self.limits.max_qos > 0

    @property
    def has_unsent(self) -> bool:
        return self._client.want_write()

    def open(self, keepalive: float, timeout: float, will: Packet | None = None) -> None:
        """Connect. Raises OSError if nothing is reached; otherwise see `accepted` and `reason`."""
        client, endpoint = self._client, self._endpoint
        if endpoint.username:
            client.username_pw_set(endpoint.username, endpoint.password)
        if endpoint.tls:
            client.tls_set_context(endpoint.tls_context())
        if endpoint.websocket_path:
            client.ws_set_options(endpoint.websocket_path)
        if will:
            client.will_set(will.topic, will.payload)
        client.on_log = self._on_log  # paho reports a TLS alert nowhere else
        client.connect(endpoint.host, endpoint.port, round(keepalive))
        self.wait_until(lambda: self.accepted, timeout)
        client.on_log = None

    def subscribe(self, topics: Sequence[str], timeout: float) -> list[str] | None:
        """Subscribe at QoS 0. Returns the topics that were refused, or None with no answer."""
        self._answer = None
        self._client.subscribe([(topic, 0) for topic in topics])
        if not self.wait_until(lambda: self._answer is not None, timeout):
            return None
        codes: list[ReasonCode] = self._answer or []
        return [topic for topic, code in zip(topics, codes, strict=False) if code.is_failure]

    def unsubscribe(self, topics: Sequence[str], timeout: float) -> bool:
        """Unsubscribe. An answer also shows that the broker has read all that went before."""
        self._answer = None
        self._client.unsubscribe(list(topics))
        return self.wait_until(lambda: self._answer is not None, timeout)

    def publish(self, *packets: Packet) -> None:
        """Publish at QoS 0. Several packets leave as one TCP segment where they fit."""
        if several := len(packets) > 1:
            self._cork(True)
        for packet in packets:
            self._client.publish(packet.topic, packet.payload, retain=packet.retain)
        if several:
            self._cork(False)

    def deliver(self, packets: Sequence[Packet], timeout: float) -> bool | None:
        """Publish at QoS 1. Returns whether all were allowed, or None if some had no answer."""
        answers: list[ReasonCode] = []
        self._client.on_publish = lambda _, __, ___, code, ____: answers.append(code)
        for packet in packets:
            self._client.publish(packet.topic, packet.payload, min(1, self.limits.max_qos))
        if not self.wait_until(lambda: len(answers) >= len(packets), timeout):
            return None
        return not any(code.is_failure for code in answers)

    def ask_permission(self, topic: str) -> None:
        """Publish an empty message, which every role ignores, at QoS 1. See `permitted`."""

        def on_publish(_: object, __: object, answered: int, code: ReasonCode, ___: object) -> None:
            if answered == asked:
                self.permitted, self._client.on_publish = not code.is_failure, None

        self.permitted, asked = None, self._client.publish(topic, b"", qos=1).mid
        self._client.on_publish = on_publish

    def check_permission(self, topic: str, timeout: float) -> bool:
        """Ask for permission to publish on `topic`, and wait for the answer."""
        self.ask_permission(topic)
        self.wait_until(lambda: self.permitted is not None, timeout)
        return bool(self.permitted)

    def flush(self, topic: str, timeout: float) -> None:
        """Wait until the broker has taken all that was published. `topic` is one of ours."""
        if self.limits.max_qos:
            self.check_permission(topic, timeout)
        else:
            self.unsubscribe([topic], timeout)

    def readable(self, seconds: float, wake_up: socket.socket | None = None) -> list[Any]:
        """Wait until there is something to pump, or `wake_up` has data. Returns which have data."""
        sock: Any = self._client.socket()
        with suppress(OSError, ValueError, TypeError):  # another thread has closed it
            if isinstance(self._tcp, ssl.SSLSocket) and self._tcp.pending():
                return [sock]
            writers = [sock] if self._client.want_write() else []
            return select.select([sock, wake_up] if wake_up else [sock], writers, [], seconds)[0]
        return []

    def pump(self) -> None:
        """Read up to one packet, and write what fits. It never blocks."""
        self._client.loop_read()
        if self._client.want_write():
            self._client.loop_write()

    def keep_alive(self) -> None:
        """Ping if it is time to, and end a connection whose last ping went unanswered."""
        self._client.loop_misc()

    def wait_until(self, done: Callable[[], bool], timeout: float) -> bool:
        """Pump until `done()`, the timeout or the end of the connection. Returns `done()`."""
        give_up_at = time.monotonic() + timeout
        while not (done() or self.ended.is_set()) and (left := give_up_at - time.monotonic()) > 0:
            self.readable(min(left, 1.0))
            self.pump()
            self.keep_alive()
        return done()

    def close(self) -> None:
        self._client.disconnect()
        if sock := self._client.socket():  # the DISCONNECT is stuck behind other bytes
            sock.close()
        self.ended.set()

    def _cork(self, corked: bool) -> None:
        if self._tcp and hasattr(socket, "TCP_CORK"):
            with suppress(OSError):
                self._tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, corked)

    def _on_socket_open(self, _: object, __: object, sock: Any) -> None:
        if self._endpoint.websocket_path:
            _retry_partial_frames(sock)
            sock = sock._socket
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle costs 40 ms a reply
        self._tcp = sock

    def _on_message(self, _: object, __: object, got: mqtt.MQTTMessage) -> None:
        self.on_packet(Packet(got.topic, bytes(got.payload), self.marks_retained and got.retain))

    def _on_log(self, _: object, __: object, ___: int, text: str) -> None:
        if "alert" in text:
            self.reason = "TLS alert" + text.partition("alert")[2].partition(" (")[0]

    def _on_connect(
        self, _: object, __: object, ___: object, code: ReasonCode, stated: Any
    ) -> None:
        self.accepted = not code.is_failure
        self.reason = str(code) if code.is_failure else ""
        self.limits = BrokerLimits(
            getattr(stated, "MaximumPacketSize", None),
            bool(getattr(stated, "RetainAvailable", True)),
            getattr(stated, "MaximumQoS", 2),
        )

    def _on_disconnect(
        self, _: object, __: object, flags: mqtt.DisconnectFlags, code: ReasonCode, ___: object
    ) -> None:
        if flags.is_disconnect_packet_from_server and code.is_failure:
            self.reason = str(code)

    def _on_answer(
        self, _: object, __: object, ___: object, codes: list[ReasonCode], ____: object
    ) -> None:
        self._answer = codes


def matches(topic_filter: str, topic: str) -> bool:
    return mqtt.topic_matches_sub(topic_filter, topic)


def _retry_partial_frames(websocket: Any) -> None:
    """Stop paho from dropping a packet whose WebSocket frame is only partly written.

    Its wrapper then reports 0 bytes, and paho queues a packet again only on `BlockingIOError`.
    """
    send = websocket.send

    def send_or_block(data: bytes) -> int:
        if sent := send(data):
            return int(sent)
        raise BlockingIOError

    websocket.send = send_or_block
