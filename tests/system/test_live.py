"""Both roles on a real broker, each in a thread of this process."""

import logging
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from live import aggregator, client, gated, padded, uploads
from support import LINEAR, entries, eventually, in_background
from torch import nn

import fedmq
from fedmq_broker.local.broker import TUNING, LocalBroker
from fedmq_broker.local.proxy import LinkProxy
from fedmq_broker.mqtt.session import Session
from fedmq_broker.transport.node import Packet
from fedmq_shared.protocol import wire
from fedmq_shared.protocol.messages import Hello

pytestmark = pytest.mark.usefixtures("drivers")


def test_clients_wait_for_the_broker_and_the_aggregator_and_say_so(broker, caplog, monkeypatch):
    monkeypatch.setattr("fedmq_client.session.contact.FIRST_TIMEOUT", 0.5)
    broker.child.stop()
    clients = [client(broker, name) for name in "ab"]
    eventually(lambda: "Waiting for the broker" in caplog.text)
    broker.start()
    eventually(lambda: "Waiting for the aggregator" in caplog.text)
    assert uploads(aggregator(broker, clients=2, mode="sync")) == [["a", "b"]] * 3
    assert [each.result(30) for each in clients] == [None, None]


def test_amqtt_stands_in_and_speaks_mqtt_311(monkeypatch, caplog):
    monkeypatch.setenv("FEDMQ_MOSQUITTO", "")
    with LocalBroker() as broker:
        task = padded(100_000)
        device = client(broker, task=task)
        assert uploads(aggregator(broker, task, codec="dense")) == [["pi"]] * 3
        device.result(30)
    assert "amqtt stands in" in caplog.text


def test_telemetry_is_measured(broker, tmp_path):
    client(broker)
    aggregator(broker, out=tmp_path, codec="dense").result(60)
    entry = entries(tmp_path)[-1]
    assert min(entry.bytes_up, entry.bytes_down) > 21 * 4 and entry.memory_mib > 50
    assert min(entry.transfer_seconds, entry.train_seconds, entry.cpu_share) > 0


@pytest.mark.parametrize(
    ("config", "chunk_size"),
    [("max_packet_size 100000", "256kB"), ("max_queued_messages 5", "60kB")],
)
def test_3_mb_pass_a_strict_broker(needs_mosquitto, config, chunk_size):
    task = padded(750_000)
    with LocalBroker([*TUNING[:2], config]) as broker:
        client(broker, task=task, chunk_size=chunk_size)
        server = aggregator(broker, task, codec="dense", rounds=1, chunk_size=chunk_size)
        assert uploads(server) == [["pi"]]


def test_a_slow_link_causes_no_reconnect(broker):
    task = padded(60_000)  # five keepalives each way
    with LinkProxy(broker.endpoint.port, rate=50_000) as link:
        client(link, task=task, keepalive=2)
        assert uploads(aggregator(broker, task, codec="dense", rounds=1)) == [["pi"]]
        assert link.connections == 1


def test_training_longer_than_the_keepalive_keeps_the_connection(broker):
    gate, entered = threading.Event(), threading.Event()
    with LinkProxy(broker.endpoint.port) as link:
        client(link, task=gated(gate, entered), keepalive=1)
        server = aggregator(broker, rounds=1)
        entered.wait(60)
        time.sleep(4)
        gate.set()
        assert (uploads(server), link.connections) == ([["pi"]], 1)


def test_an_upload_that_is_cut_resumes_and_is_paid_once(broker, tmp_path):
    task, size = padded(250_000), 1_000_000
    with LinkProxy(broker.endpoint.port, rate=500_000) as link:
        client(link, task=task)
        server = aggregator(broker, task, codec="dense", rounds=1, out=tmp_path, deadline=100)
        eventually(lambda: link.bytes_moved > 1.6 * size)
        link.cut()
        assert uploads(server) == [["pi"]]
        assert link.connections == 2 and link.bytes_moved < 2.55 * size
    assert len(entries(tmp_path)) == 1


def test_the_run_outlives_a_broker_that_forgets_everything(broker):
    gate, entered = threading.Event(), threading.Event()
    client(broker, task=gated(gate, entered))
    server = aggregator(broker)
    entered.wait(60)
    broker.child.stop()
    gate.set()
    broker.start()
    assert uploads(server) == [["pi"]] * 3


def test_a_client_that_was_away_at_the_end_learns_so_and_exits(broker):
    gate, entered = threading.Event(), threading.Event()
    with LinkProxy(broker.endpoint.port) as link:
        away = client(link, "away", gated(gate, entered))
        client(broker, "here")
        server = aggregator(broker, clients=2, mode="sync")
        entered.wait(60)
        link.down = True
        link.cut()
        assert uploads(server) == [["here"]] * 3
        gate.set()
        link.down = False
        assert away.result(60) is None


def test_an_old_runs_notice_does_not_end_a_new_client(broker):
    first = client(broker)
    uploads(aggregator(broker))
    first.result(30)
    client(broker)
    time.sleep(0.5)
    assert uploads(aggregator(broker)) == [["pi"]] * 3


def test_two_devices_with_one_name_are_told_so(broker, caplog):
    client(broker), client(broker)
    eventually(lambda: "two devices share that name" in caplog.text)


def test_a_refused_login_names_the_cause_and_the_fix(needs_mosquitto):
    with LocalBroker([]) as broker, pytest.raises(fedmq.InputError, match="allow_anonymous"):
        client(broker).result(60)


def test_an_acl_that_hides_a_topic_is_named(needs_mosquitto, caplog, monkeypatch):
    monkeypatch.setattr("fedmq_client.session.contact.FIRST_TIMEOUT", 0.5)
    with ExitStack() as stack:
        acl = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        acl.write("topic readwrite fedmq/default/up/#\n")
        acl.flush()
        Path(acl.name).chmod(0o644)
        broker = stack.enter_context(LocalBroker([*TUNING, f"acl_file {acl.name}"]))
        aggregator(broker), client(broker)
        eventually(lambda: "the broker's ACL" in caplog.text)


def test_a_client_with_another_model_is_told_which_tensor_differs(broker):
    aggregator(broker)
    with pytest.raises(fedmq.InputError, match=r"'bias' is .*\(4,\) here, but .*\(3,\) at the agg"):
        client(broker, task=fedmq.Task(lambda: nn.Linear(6, 4))).result(60)


@pytest.mark.parametrize("error", [-time.time(), -3600, 1], ids=["1970", "behind", "ahead"])
def test_the_wall_clock_has_no_effect(broker, monkeypatch, error, caplog):
    caplog.set_level(logging.WARNING)
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + error)
    client(broker)
    assert uploads(aggregator(broker)) == [["pi"]] * 3


def test_a_deadline_closes_a_round_that_a_client_never_reports_on(broker):
    gate = threading.Event()
    client(broker, "stuck", gated(gate, threading.Event())), client(broker, "quick")
    try:
        server = aggregator(broker, clients=2, mode="sync", rounds=1, deadline=3)
        assert uploads(server) == [["quick"]]
    finally:
        gate.set()


def test_a_federation_spans_two_bridged_brokers_and_outlives_the_bridge(broker):
    gate, entered = threading.Event(), threading.Event()
    with LinkProxy(broker.endpoint.port) as line:
        bridge = ["connection lab", f"address 127.0.0.1:{line.port}", "topic fedmq/# both 0"]
        with LocalBroker([*TUNING, *bridge, "restart_timeout 1"]) as far:
            client(broker, "near")
            away = client(far, "far", gated(gate, entered))
            server = aggregator(broker, clients=2, mode="sync")
            entered.wait(60)
            line.cut()
            gate.set()
            assert uploads(server) == [["far", "near"]] * 3
            assert away.result(60) is None and line.connections == 2


def test_a_flood_of_garbage_stalls_nobody_and_fills_no_log(broker, caplog):
    noisy, over = Session(broker.endpoint, "noisy", print, mqtt5=True), threading.Event()
    noisy.open(60, 10)

    def flood():
        while not over.wait(0.02):  # 1,000 a second, which even a busy machine can read
            noisy.publish(*[Packet("fedmq/default/up/noisy", b"\xc1" * 99)] * 20)

    in_background(flood)
    client(broker)
    try:
        summary = aggregator(broker, rounds=20, budget=3000, hard_budget=True).result(120).summary
    finally:
        over.set()
    assert sum(len(row["uploads"]) for row in summary["rounds"]) == 20
    assert "noisy sends too much" in caplog.text and len(caplog.records) < 100


def test_a_model_that_calls_exit_ends_its_client(broker):
    def loss(outputs, labels):
        if threading.current_thread().name.startswith("fedmq-work"):
            sys.exit("no licence")
        return nn.functional.cross_entropy(outputs, labels)

    aggregator(broker)
    with pytest.raises(fedmq.FedmqError, match="no licence"):
        client(broker, task=fedmq.Task(LINEAR.model, loss)).result(30)


def test_500_names_that_are_turned_away_fill_no_log(broker, caplog):
    caplog.set_level(logging.INFO)
    server, device = aggregator(broker, clients=2, rounds=1), client(broker)
    noisy = Session(broker.endpoint, "noisy", print, mqtt5=True)
    noisy.open(60, 10)
    eventually(lambda: "Joined" in caplog.text)
    stranger = wire.encode(Hello(1, b"other", 1, b"", 0))
    noisy.publish(*(Packet(f"fedmq/default/up/n{number}", stranger) for number in range(500)))
    noisy.flush("fedmq/default/up/noisy", 10)
    client(broker, "second")
    server.result(60), device.result(60)
    assert 20 <= caplog.text.count("Turned n") < 30 and "left out" in caplog.text


def test_a_device_that_loses_power_holds_nobody_up_and_comes_back(
    broker, tmp_path, drivers, monkeypatch
):
    monkeypatch.setattr("fedmq_broker.mqtt.link._FLUSH_SECONDS", 0.1)
    gate, entered = threading.Event(), threading.Event()
    with LinkProxy(broker.endpoint.port) as link:
        dying = client(link, "pi", gated(gate, entered), keepalive=1, out=tmp_path / "pi")
        (power,) = eventually(lambda: drivers[:])
        client(broker, "other")
        settings = {"mode": "sync", "deadline": 3600, "decision_window": 0.5, "rounds": 10**6}
        aggregator(broker, clients=2, out=tmp_path / "run", **settings)
        entered.wait(60)
        link.silent = True
        power.fail(fedmq.FedmqError("no power"))
        gate.set()
        assert dying.exception(60)
        assert {entry.client for entry in eventually(lambda: entries(tmp_path / "run"))} == {
            "other"
        }
        assert "exceeded timeout" in broker.child.output()
        client(broker, "pi", out=tmp_path / "pi")
        eventually(lambda: "pi" in {entry.client for entry in entries(tmp_path / "run")})


def test_an_upload_goes_on_while_a_round_is_settled(broker, drivers):
    settling, release, train = threading.Event(), threading.Event(), threading.Event()

    def slow_callback(_report):
        settling.set()
        assert release.wait(60)

    server = aggregator(broker, clients=2, quorum=0.5, rounds=2, callback=slow_callback)
    eventually(lambda: drivers)
    client(broker, "quick")
    client(broker, "late", gated(train, entered := threading.Event()))
    assert settling.wait(60) and entered.wait(60)
    meter = drivers[0]._node.role.meter
    before = meter.payload_bytes
    train.set()
    eventually(lambda: meter.payload_bytes > before, 30)
    release.set()
    assert "late" in uploads(server)[1]
