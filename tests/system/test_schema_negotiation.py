"""Devices with tables of their own, against a real broker."""

import json
import subprocess

import numpy as np
import pytest
from support import command, entries, eventually, in_background, started

from fedmq.runtime.clients import join
from fedmq.runtime.serving import serve
from fedmq.site.live import run_site
from fedmq_broker.local.broker import LocalBroker
from fedmq_shared.config.loading import resolve
from fedmq_shared.data.split import Split
from fedmq_shared.errors import InputError

CENTRES = {"idle": {"x": 0, "y": 4, "z": 0}, "busy": {"x": 4, "y": 0, "z": 1}}


@pytest.fixture
def common(broker):
    return {"broker": str(broker.endpoint), "model": "mlp", "label": "state", "policy": "always"}


@pytest.fixture
def table(tmp_path):
    """Writes a table in which swapping x and y swaps the classes."""

    def write(name, columns):
        rng, lines = np.random.default_rng(list(name.encode())), [",".join([*columns, "state"])]
        for state in list(CENTRES) * 60:
            readings = (f"{rng.normal(CENTRES[state][column], 0.5):.3f}" for column in columns)
            lines.append(",".join([*readings, state]))
        (tmp_path / f"{name}.csv").write_text("\n".join(lines))
        return str(tmp_path / f"{name}.csv")

    return write


def flags(settings):
    return [f"--{key}={value}" for key, value in settings.items()]


def has_paid(folder):
    return (folder / "summary.json").exists() and entries(folder)


def test_clients_left_running_take_the_schema_of_each_new_run(tmp_path, common, table):
    first = common | {"validation": table("first", "xy"), "clients": 2, "rounds": 10**6}
    del first["policy"]
    old_run = command("aggregator", *flags(first), "--out", tmp_path / "first")
    with started(old_run, stdout=subprocess.DEVNULL):
        devices = [common | {"name": name, "dataset": table(name, "xy")} for name in "ab"]
        clients = [in_background(join, resolve(device)) for device in devices]
        eventually(lambda: has_paid(tmp_path / "first"))
    second = {"validation": table("second", "yx"), "clients": 2, "rounds": 6, "local_epochs": 3}
    result = in_background(serve, resolve(common | second | {"out": tmp_path / "b"})).result(120)
    assert json.loads((tmp_path / "b/schema.json").read_text())["columns"] == ["y", "x"]
    assert result.summary["rounds"][-1]["accuracy"] > 0.95
    assert [client.result(60) for client in clients] == [None, None]


def test_a_device_that_shares_no_column_is_named_and_the_others_go_on(common, table, caplog):
    clients = {
        name: in_background(join, resolve(common | {"name": name, "dataset": table(name, columns)}))
        for name, columns in {"a": "z", "b": "xy", "c": "yx"}.items()
    }
    settings = resolve(common | {"dataset": "none", "clients": 3, "rounds": 30, "mode": "sync"})
    result = in_background(serve, settings).result(120)
    assert result.summary["rounds"][0]["uploads"] == ["b", "c"]
    assert "Going on without a," in caplog.text
    with pytest.raises(InputError, match="'x'"):
        clients["a"].result(60)


def test_a_device_sits_out_a_run_that_asks_for_a_column_that_it_keeps(broker, tmp_path):
    rows = "".join(f"Secret{n},{n % 7}.5,{n % 5}.25\n" for n in range(300))
    (tmp_path / "log.csv").write_text(f"patient,temp,hum\n{rows}")
    url, run = f"--broker={broker.endpoint}", tmp_path / "run"
    device = command(
        "client", url, "--stay", "--features=temp,hum", "--dataset", tmp_path / "log.csv"
    )
    asking = command("aggregator", url, "--dataset=none", "--label=patient", "--out", run)
    with started(device, stderr=subprocess.PIPE) as process, started(asking):
        line = next(line for line in process.stderr if "Sitting this run out" in line)
        assert "--label 'patient'" in line and not (run / "schema.json").exists()


def test_devices_under_a_site_split_by_the_seed_of_the_run_above(broker, tmp_path):
    run = {"broker": str(broker.endpoint), "model": "mlp", "policy": "always", "seed": 1}
    run = resolve(run | {"samples": 300, "clients": 1, "rounds": 1})
    with LocalBroker() as local:
        root = in_background(serve, run)
        links = {"broker": str(local.endpoint), "upstream": str(broker.endpoint), "name": "annex"}
        site = in_background(run_site, resolve(links | {"clients": 2, "out": tmp_path / "site"}))
        device = {"broker": str(local.endpoint), "model": "mlp"}
        with pytest.raises(InputError, match="--seed 1"):
            in_background(join, resolve(device | {"shard": "0/2", "seed": 0})).result(60)
        clients = [in_background(join, resolve(device | {"shard": f"{n}/2"})) for n in range(2)]
        root.result(120)
        counts = [client["examples"] for client in site.result(60).summary["clients"]]
        assert [client.result(60) for client in clients] == [None, None]
    assert counts == list(map(len, Split(run).shards(2)))
