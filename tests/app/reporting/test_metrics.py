"""/metrics, as a real Prometheus reads it."""

import json
import socket
import subprocess
import urllib.parse
import urllib.request
from contextlib import suppress

import pytest
from support import command, eventually, started, tiny

from fedmq_client.device import DeviceStatus

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def fetch(url):
    with suppress(OSError):
        return OPENER.open(url).read()


def samples(address):
    """Each of fedmq's series by its name and its own labels' values; empty until a scrape."""
    query = urllib.parse.urlencode({"query": '{__name__=~"fedmq_.*"}'})
    answer = fetch(f"http://{address}/api/v1/query?{query}")
    return {
        tuple(v for k, v in each["metric"].items() if k not in ("job", "instance")): float(
            each["value"][1]
        )
        for each in (json.loads(answer)["data"]["result"] if answer else ())
    }


def test_prometheus_scrapes_a_run_and_promtool_finds_no_fault(
    needs_prometheus, tmp_path, monkeypatch
):
    status = DeviceStatus(battery=80.0, temperature=41.0, hour=0)
    monkeypatch.setattr("fedmq.simulator.simulation.DeviceStatus", lambda **_: status)
    summary = tiny(out=tmp_path / "run", budget="1MB").simulate().summary
    dashboard, address = free_address(), free_address()
    job = {
        "job_name": "fedmq",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [dashboard]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    prometheus = [
        "prometheus",
        f"--config.file={tmp_path / 'prometheus.yml'}",
        f"--storage.tsdb.path={tmp_path / 'series'}",
        f"--web.listen-address={address}",
    ]
    serving = command("dashboard", tmp_path / "run", "--port", dashboard.partition(":")[2])
    with started(prometheus), started(serving):
        text = eventually(lambda: fetch(f"http://{dashboard}/metrics"))
        subprocess.run(["promtool", "check", "metrics"], input=text, check=True)
        found = eventually(lambda: samples(address))

    assert len(found) == sum(not line.startswith(b"#") for line in text.splitlines())
    assert found["fedmq_rounds_total",] == 6
    assert found["fedmq_bytes_total", "up"] == summary["bytes_up"]
    assert found["fedmq_accuracy_ratio",] == summary["rounds"][-1]["accuracy"]
    assert found["fedmq_device_pay", "client-1"] == pytest.approx(summary["clients"][1]["paid"])
    assert found["fedmq_device_online", "client-1"] == found["fedmq_running",] == 0
    device = {name: value for (name, *labels), value in found.items() if labels == ["client-1"]}
    assert device["fedmq_device_updates_total"] == 6
    assert device["fedmq_device_battery_ratio"] == 0.8
    assert b"# TYPE fedmq_device_updates_total counter" in text
