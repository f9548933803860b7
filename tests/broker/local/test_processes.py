"""The private broker and its fellow child processes."""

import json
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from support import command, entries, eventually, started

from fedmq_broker.local.broker import LocalBroker, PrivateBroker
from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.mqtt.session import Session
from fedmq_broker.transport.node import Packet
from fedmq_shared.errors import FedmqError


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def connect(endpoint, on_packet=print):
    session = Session(endpoint, "pi", on_packet, mqtt5=False)
    session.open(60, 30)
    return session


@pytest.mark.parametrize("program", ["mosquitto", ""])
def test_a_stranger_neither_enters_a_private_broker_nor_evicts_anyone(
    needs_mosquitto, monkeypatch, program, caplog
):
    monkeypatch.setenv("FEDMQ_MOSQUITTO", program)
    with PrivateBroker() as broker:
        assert ("amqtt stands in" in caplog.text) == (not program)
        assert broker.credentials.stat().st_mode & 0o077 == 0
        heard = []
        own = connect(broker.endpoint, heard.append)
        own.subscribe(["a"], 30)
        assert not connect(Endpoint.parse(str(broker.endpoint))).accepted
        assert not connect(replace(broker.endpoint, password="guess")).accepted
        own.publish(Packet("a", b"still here"))
        assert own.wait_until(lambda: heard, 30)
        assert broker.endpoint.password not in broker.child.output()


def test_amqtt_stands_in_for_a_mosquitto_that_apparmor_confines(tmp_path, monkeypatch, caplog):
    confined = tmp_path / "mosquitto"
    confined.write_text('#!/bin/sh\necho "Error: Unable to open config file $2."\nexit 3\n')
    confined.chmod(0o755)
    monkeypatch.setenv("FEDMQ_MOSQUITTO", str(confined))
    with LocalBroker() as broker:
        assert connect(broker.endpoint).accepted
    assert "AppArmor" in caplog.text and "amqtt stands in" in caplog.text
    with pytest.raises(FedmqError, match="AppArmor"):
        LocalBroker(["max_qos 0"]).start()


def test_a_run_outlives_its_killed_watchdogs_and_stops_cleanly_on_sigterm(tmp_path):
    run = command("run", "--clients=1", "--model=mlp", "--rounds=100000", "--out", tmp_path)
    with started(run, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        eventually(lambda: (tmp_path / "summary.json").exists() and entries(tmp_path))
        family = psutil.Process(process.pid).children(recursive=True)
        for watchdog in psutil.Process(process.pid).children():
            watchdog.kill()
        eventually(lambda: all(map(is_gone, family)))
        paid = len(entries(tmp_path))
        eventually(lambda: len(entries(tmp_path)) > paid + 1)
        family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        said = process.communicate(timeout=60)[1]
    assert "Traceback" not in said and "Aborted" not in said
    assert process.returncode == -signal.SIGTERM  # which systemd counts as success
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["rounds"][-1]["round"] >= entries(tmp_path)[-1].round  # nothing is left out
    assert len(family) == 4 and all(map(is_gone, family))


def test_a_run_keeps_strangers_out_and_shows_its_password_nowhere(tmp_path):
    run = command("run", "--clients=1", "--model=mlp", "--rounds=100000", "--out", tmp_path)
    with started(run, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        eventually(lambda: (tmp_path / "summary.json").exists() and entries(tmp_path))
        family = psutil.Process(process.pid).children(recursive=True)
        (address,) = {c.laddr for p in family for c in p.net_connections() if c.status == "LISTEN"}
        assert not connect(Endpoint(*address)).accepted
        words = [word for member in family for word in member.cmdline()]
        (folder,) = {word.partition("=")[2] for word in words if word.startswith("--credentials")}
        password = Endpoint.parse("mqtt://localhost", Path(folder)).password
        process.terminate()
        output = process.communicate(timeout=60)[0]
    assert password not in " ".join([output, *words]) and not Path(folder).exists()
    files = filter(Path.is_file, tmp_path.rglob("*"))
    assert not [file for file in files if password.encode() in file.read_bytes()]
