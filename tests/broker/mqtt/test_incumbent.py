"""One aggregator to a federation, on an open broker."""

import threading

import pytest
from live import aggregator, client, gated, uploads
from support import eventually

import fedmq
from fedmq_aggregator.server.schema import SchemaCollector
from fedmq_broker.local.broker import TUNING, LocalBroker
from fedmq_broker.local.proxy import LinkProxy
from fedmq_broker.mqtt import incumbent
from fedmq_broker.mqtt.link import Link, Subscribed
from fedmq_broker.transport.node import Node, Packet
from fedmq_shared.protocol import wire
from fedmq_shared.protocol.messages import Announcement, RewardTerms
from fedmq_shared.protocol.signatures import Signer
from fedmq_shared.protocol.topics import AGGREGATOR, Address, Topics

pytestmark = pytest.mark.usefixtures("drivers", "needs_mosquitto")

SIGNER = Signer(bytes(32), "default")
ADDRESS = Address(Topics("default"), AGGREGATOR)
REFUSAL = "Another aggregator is already running the federation 'default'"


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr(incumbent, "LISTEN_SECONDS", 0.5)
    monkeypatch.setattr(incumbent, "MAX_EVICTIONS", 2)
    monkeypatch.setattr("fedmq_broker.mqtt.link._FLUSH_SECONDS", 0.1)


def announce(link, run):
    assert isinstance(link.receive(60), Subscribed)
    news = Announcement(run, 1, "open", 1, 0, b"", 0.0, 0.0, RewardTerms(*[0.0] * 6), 0.0, 1.0)
    link.publish(Packet(ADDRESS.topics.round, wire.encode(SIGNER.sign(news)), retain=True))


@pytest.mark.parametrize("config", [[], ["retain_available false"]])
def test_the_second_is_refused_and_the_first_never_notices(config):
    gate, entered = threading.Event(), threading.Event()
    with LocalBroker([*TUNING, *config]) as broker, LinkProxy(broker.endpoint.port) as link:
        client(broker, task=gated(gate, entered))
        first = aggregator(link)
        entered.wait(60)
        connections = link.connections
        with pytest.raises(fedmq.InputError, match=REFUSAL):
            aggregator(broker).result(60)
        gate.set()
        assert uploads(first) == [["pi"]] * 3 and link.connections == connections


def test_a_first_that_is_too_busy_to_read_still_counts(broker):
    with Link(broker.endpoint, ADDRESS, keepalive=60) as first:
        announce(first, b"one")
        with pytest.raises(fedmq.InputError, match=REFUSAL):
            aggregator(broker).result(60)


def test_the_probe_is_one_that_any_receiver_of_chunks_answers():
    check = incumbent.IncumbentCheck(ADDRESS.topics)
    node = Node(
        SchemaCollector(None, 1, 1.0), ADDRESS, SIGNER, chunk_size=1024, max_message_size=1024
    )
    assert [packet.topic for packet in node.handle(check.probe, 0.0)] == [check.answer.topic]


def test_a_call_for_schemas_does_not_hold_up_the_run_that_follows_it(broker, monkeypatch):
    monkeypatch.setattr(incumbent, "LISTEN_SECONDS", 3600)
    with Link(broker.endpoint, ADDRESS, keepalive=60) as collector:
        announce(collector, b"")
    with Link(broker.endpoint, ADDRESS, keepalive=60) as run:
        assert isinstance(run.receive(30), Subscribed)


@pytest.mark.usefixtures("short_waits")
def test_one_that_lost_power_is_no_obstacle_to_its_restart(broker, tmp_path, drivers):
    gate, entered = threading.Event(), threading.Event()
    with LinkProxy(broker.endpoint.port) as link:
        first = aggregator(link, out=tmp_path, keepalive=600)
        (power,) = eventually(lambda: drivers[:])
        client(broker, task=gated(gate, entered))
        entered.wait(60)
        link.silent = True  # the broker goes on believing that it is connected
        power.fail(fedmq.FedmqError("no power"))
        assert first.exception(60)
        gate.set()
        assert uploads(aggregator(broker, out=tmp_path)) == [["pi"]] * 3


@pytest.mark.usefixtures("short_waits")
def test_one_that_was_replaced_while_cut_off_stops_when_it_returns(broker, monkeypatch):
    with LinkProxy(broker.endpoint.port) as line:
        old = aggregator(line)
        eventually(lambda: line.connections == 2)
        line.down = True
        line.cut()
        with Link(broker.endpoint, ADDRESS, keepalive=60) as new:
            announce(new, b"new")
            monkeypatch.setattr(incumbent, "LISTEN_SECONDS", 60)
            line.down = False
            with pytest.raises(fedmq.InputError, match=REFUSAL):
                old.result(60)
