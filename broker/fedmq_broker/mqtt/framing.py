"""Frames messages of QoS 0 for paho, which handles the connection and every other packet.

paho takes four system calls to read a message, and builds tables of MQTT 5's properties and a
lock for each. That was a fifth of a small model's round. It has no public way to spare this, so
the project pins the release whose private methods are used here.
"""

import logging
import time
from collections.abc import Callable, Iterable

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion

from fedmq_broker.transport.node import Packet

log = logging.getLogger("fedmq")

_PUBLISH, _RETAIN = 0x30, 0x01  # in a packet's first byte; QoS 0 sets no other bit
_BLOCK = 2**16  # what one system call should move


class FramingClient(mqtt.Client):
    """A paho client that reads and writes many messages in one system call."""

    def __init__(
        self, client_id: str, on_packet: Callable[[Packet], None], *, mqtt5: bool, websocket: bool
    ) -> None:
        super().__init__(
            CallbackAPIVersion.VERSION2,
            client_id,
            protocol=MQTTProtocolVersion.MQTTv5 if mqtt5 else MQTTProtocolVersion.MQTTv311,
            transport="websockets" if websocket else "tcp",
            reconnect_on_failure=False,
        )
        self.has_unread = False
        """Whether `loop_read` may have more to do, though the socket has nothing."""
        self.on_message = lambda _, __, got: on_packet(
            Packet(got.topic, bytes(got.payload), got.retain)
        )
        self._on_packet = on_packet
        self._no_properties = b"\0" if mqtt5 else b""
        self._received = bytearray()

    def publish_all(self, packets: Iterable[Packet]) -> None:
        block = bytearray()
        for topic, payload, retain in packets:
            name = topic.encode()
            head = len(name).to_bytes(2) + name + self._no_properties
            block.append(_PUBLISH | retain)
            self._pack_remaining_length(block, len(head) + len(payload))
            block += head
            block += payload
            if len(block) >= _BLOCK:  # paho copies a block's remainder after each partial write
                self._packet_queue(0, block, 0, 0)
                block = bytearray()
        if block:
            self._packet_queue(0, block, 0, 0)

    def _packet_read(self) -> MQTTErrorCode:
        """Take the messages that have come, up to and including any other packet."""
        received = self._received
        if not self.has_unread:
            try:
                more = super()._sock_recv(max(_BLOCK, _bounds(received)[1] - len(received)))
            except BlockingIOError:
                return MQTTErrorCode.MQTT_ERR_AGAIN
            except OSError as error:
                self._easy_log(mqtt.MQTT_LOG_ERR, "failed to receive on socket: %s", error)
                return MQTTErrorCode.MQTT_ERR_CONN_LOST
            if not more:
                return MQTTErrorCode.MQTT_ERR_CONN_LOST
            received += more
            self._last_bytes_received = time.monotonic()
        self.has_unread = False
        while received:
            start, stop = _bounds(received)
            if stop > len(received):
                break
            if not self._take_message(start, stop):
                self.has_unread = stop < len(received)
                return super()._packet_read()
        return MQTTErrorCode.MQTT_ERR_SUCCESS

    def _take_message(self, start: int, stop: int) -> bool:
        """Deliver the first packet if it is a sound message of QoS 0, with no properties."""
        received = self._received
        topic_end = start + 2 + int.from_bytes(received[start : start + 2])
        body = topic_end + len(self._no_properties)
        is_message = received[0] & ~_RETAIN == _PUBLISH and start and body <= stop
        if not is_message or received[topic_end:body] != self._no_properties:
            return False
        topic = received[start + 2 : topic_end].decode(errors="replace")
        packet = Packet(topic, bytes(memoryview(received)[body:stop]), received[0] != _PUBLISH)
        del received[:stop]
        try:
            self._on_packet(packet)
        except Exception:  # as in paho, it must not end the connection
            log.debug("A message on %s was not handled.", topic, exc_info=True)
        return True

    def _sock_recv(self, bufsize: int) -> bytes:
        """Give paho the packet that `_packet_read` has left to it."""
        taken = bytes(self._received[:bufsize])
        del self._received[:bufsize]
        return taken


def _bounds(received: bytearray) -> tuple[int, int]:
    """Where the first packet's content starts and stops. Both are 0 if its length is invalid."""
    length = 0
    for at, byte in enumerate(received[1:5]):
        length |= (byte & 0x7F) << 7 * at
        if byte < 0x80:
            return at + 2, at + 2 + length
    return (0, 0) if len(received) >= 5 else (0, 5)
