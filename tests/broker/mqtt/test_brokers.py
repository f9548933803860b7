"""Brokers with other limits and listeners. A gateway adds those that Mosquitto cannot have."""

import getpass
import re
import socket
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
from live import aggregator, client, padded, uploads
from support import eventually, in_background

from fedmq_broker.admin.provision import home_of, provision
from fedmq_broker.local.broker import TUNING, LocalBroker, free_port
from fedmq_broker.mqtt import connector
from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.mqtt.link import Link, Subscribed
from fedmq_broker.mqtt.session import Session
from fedmq_broker.transport.node import Packet
from fedmq_shared.protocol.topics import AGGREGATOR, Address, Topics

pytestmark = pytest.mark.usefixtures("drivers", "needs_mosquitto")

PUBLISH = 3
PI = Address(Topics("f" * 64), "pi" * 32)


def packets(sock):
    """The type and the bytes of each MQTT packet."""
    stream = sock.makefile("rb")
    while head := stream.read(2):
        while head[-1] & 0x80:
            head += stream.read(1)
        size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[1:]))
        yield head[0] >> 4, head + stream.read(size)


@contextmanager
def gateway(broker, inspect):
    """Forwards to the broker, but where `inspect` returns bytes it answers those and hangs up."""

    def upstream(near, far):
        with near, far, suppress(OSError):
            for kind, packet in packets(near):
                if (answer := inspect(kind, packet)) is not None:
                    near.sendall(answer)
                    break
                far.sendall(packet)
            near.shutdown(socket.SHUT_RDWR), far.shutdown(socket.SHUT_RDWR)

    def downstream(near, far):
        while data := far.recv(2**16):
            near.sendall(data)
        near.shutdown(socket.SHUT_RDWR)

    def accept():
        while near := server.accept()[0]:
            far = socket.create_connection(("127.0.0.1", broker.endpoint.port))
            in_background(upstream, near, far), in_background(downstream, near, far)

    with socket.create_server(("127.0.0.1", 0)) as server:
        in_background(accept)
        port = server.getsockname()[1]
        yield SimpleNamespace(port=port, endpoint=Endpoint("127.0.0.1", port))
        server.shutdown(socket.SHUT_RDWR)


def limits_on_connecting(link):
    while not isinstance(item := link.receive(60), Subscribed):
        assert item and not isinstance(item, Exception)
    return item.limits


def test_a_broker_that_hangs_up_below_its_stated_limit(caplog):
    hang_ups, task = [], padded(250_000)

    def aws_iot(kind, packet):
        if kind == PUBLISH and len(packet) > 131_072:
            hang_ups.append(packet)
            return b""
        return None

    with (
        LocalBroker([*TUNING, "max_packet_size 149504"]) as broker,
        gateway(broker, aws_iot) as cloud,
    ):
        client(cloud, task=task)
        assert uploads(aggregator(cloud, task, codec="dense", rounds=2)) == [["pi"]] * 2
    assert 0 < len(hang_ups) <= 6 and "they shrink to" in caplog.text


def test_one_slow_connack_does_not_rule_mqtt_5_out(monkeypatch):
    monkeypatch.setattr(connector, "FIRST_TIMEOUT", 0.5)
    delays = [1.0]

    def slow_once(kind, packet):
        time.sleep(delays.pop() if delays else 0)
        return b"" if kind == PUBLISH and len(packet) > 5000 else None

    with (
        LocalBroker([*TUNING, "max_packet_size 5000"]) as broker,
        gateway(broker, slow_once) as slow,
        Link(slow.endpoint, PI, keepalive=30) as link,
    ):
        limits_on_connecting(link)
        link.publish(Packet(PI.own_topic, bytes(6000)))
        assert limits_on_connecting(link).packet_size == 5000


def test_client_ids_are_of_the_form_that_every_broker_must_take(broker):
    with Link(broker.endpoint, PI, keepalive=30) as link:
        limits_on_connecting(link)
    with Link(broker.endpoint, Address(PI.topics, AGGREGATOR), keepalive=30) as link:
        limits_on_connecting(link)
    ids = re.findall(r" as (\S+) \(p5", broker.child.output())
    assert len(set(ids)) == 3 and all(re.fullmatch("[a-z0-9]{1,23}", each) for each in ids)


def test_a_broker_that_insists_on_the_readable_ids_gets_them():
    with LocalBroker([*TUNING, "clientid_prefixes fedmq:default:"]) as broker:
        client(broker)
        assert uploads(aggregator(broker)) == [["pi"]] * 3


@pytest.mark.parametrize("config", ["retain_available false", "max_qos 0"])
def test_a_run_obeys_what_the_broker_says_it_lacks(config, caplog, monkeypatch):
    monkeypatch.setattr("fedmq_broker.mqtt.incumbent.LISTEN_SECONDS", 0.1)
    with LocalBroker([*TUNING, config]) as broker:
        server = aggregator(broker, decision_window=3600)
        eventually(lambda: broker.child.output().count("New client") == 2)
        device = client(broker)
        assert uploads(server) == [["pi"]] * 3 and device.result(30) is None
        assert not re.search("QoS|etain", broker.child.output())
    assert ("no retained messages" in caplog.text) == ("retain" in config)
    assert "reconnecting" not in caplog.text


def test_the_brokers_reason_for_hanging_up_is_passed_on(broker, caplog):
    def over_quota(kind, _):
        return bytes.fromhex("e0029700") if kind == PUBLISH else None

    with gateway(broker, over_quota) as cloud:
        client(cloud)
        eventually(lambda: caplog.text.count("hung up (Quota exceeded)"))
        eventually(lambda: broker.child.output().count("New client") > 5)
    assert "share that name" not in caplog.text


def websockets(port, *more):
    return [
        *TUNING,
        f"listener {port} 127.0.0.1",
        "protocol websockets",
        "socket_domain ipv4",
        *more,
    ]


@pytest.mark.parametrize("scheme", ["ws", "wss"])
def test_a_run_over_websockets(scheme, tmp_path):
    port, task, tls, trust = free_port(), padded(3000), [], {}
    if scheme == "wss":
        provision(tmp_path / "lab", {"host": ["127.0.0.1"], "login": "password"}, ["pi"])
        files = tmp_path / "lab/broker"
        tls = [f"certfile {files}/broker.crt", f"keyfile {files}/broker.key"]
        tls += [f"cafile {files}/ca.crt", f"user {getpass.getuser()}"]
        trust = {"credentials": home_of(tmp_path / "lab", "pi")}
        (trust["credentials"] / "aggregator.pub").unlink()  # this aggregator has no credentials
    with LocalBroker(websockets(port, *tls)) as broker:
        device = client(f"{scheme}://127.0.0.1:{port}", task=task, **trust)
        assert uploads(aggregator(broker, task, codec="dense", rounds=2)) == [["pi"]] * 2
        assert device.result(30) is None and broker.child.output().count("New client") == 3


def test_websocket_frames_that_fill_the_socket_are_not_lost():
    port, heard = free_port(), []
    with LocalBroker(websockets(port)) as broker:
        session = Session(Endpoint.parse(f"ws://127.0.0.1:{port}"), "ws", print, mqtt5=True)
        reader = Session(broker.endpoint, "tcp", heard.append, mqtt5=True)
        session.open(60, 10), reader.open(60, 10)
        session._tcp.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        reader.subscribe(["echo"], 10)
        sent = [Packet("echo", bytes([number]) * 200_000) for number in range(3)]
        session.publish(*sent)
        session.flush("last", 30)
        assert reader.wait_until(lambda: heard == sent, 30)
