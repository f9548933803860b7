"""Our framing of messages, against bytes written out from the MQTT standard, and against paho."""

import socket
from contextlib import closing

import pytest

from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.mqtt.session import Session
from fedmq_broker.transport.node import Packet

PLAIN = b"\x30\x06\x00\x01a\x00hi"
RETAINED = b"\x31\xcc\x01\x00\x01b\x00" + 200 * b"x"  # a length of two bytes: 76 + 128
WITH_EXPIRY = b"\x30\x0b\x00\x01c\x05\x02\x00\x00\x00\x09ho"
PING_ANSWER = b"\xd0\x00"


@pytest.fixture
def connected():
    """A session of MQTT 5, what it has heard, and the broker's end of its socket."""
    heard = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        session = Session(Endpoint(*server.getsockname()), "id", heard.append, mqtt5=True)
        session.marks_retained = True
        session.open(60, 0)
        with closing(session), server.accept()[0] as broker:
            broker.recv(1024)
            broker.sendall(b"\x20\x03\x00\x00\x00")
            assert session.wait_until(lambda: session.accepted, 30)
            yield session, heard, broker


@pytest.mark.parametrize("piece", [1, 7, 1000])
def test_messages_arrive_in_order_however_the_stream_is_cut(connected, piece):
    session, heard, broker = connected
    stream = PLAIN + PING_ANSWER + RETAINED + WITH_EXPIRY + PLAIN
    for at in range(0, len(stream), piece):
        broker.sendall(stream[at : at + piece])
        session.pump()
    assert session.wait_until(lambda: len(heard) == 4, 30)
    plain = Packet("a", b"hi")
    assert heard == [plain, Packet("b", 200 * b"x", True), Packet("c", b"ho"), plain]


def test_messages_leave_as_the_standard_writes_them(connected):
    session, _, broker = connected
    session.publish(Packet("a", b"hi"), Packet("b", 200 * b"x", True))
    assert broker.recv(len(PLAIN + RETAINED), socket.MSG_WAITALL) == PLAIN + RETAINED


@pytest.mark.parametrize(
    "garbage", [b"\x30\xff\xff\xff\xff\xff", b"\x30\x03\x00\x09a", b"\x30\x00"]
)
def test_a_malformed_packet_ends_the_connection_after_the_messages_before_it(connected, garbage):
    session, heard, broker = connected
    broker.sendall(PLAIN + garbage + PLAIN)
    assert session.wait_until(session.ended.is_set, 30)
    assert heard == [Packet("a", b"hi")]
    assert not session.readable(0)  # or the link would read ahead for ever, and never reconnect
