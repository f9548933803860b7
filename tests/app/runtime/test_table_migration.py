"""A run that began under the first rules for reading tables is migrated when it resumes."""

import json
from pathlib import Path

import pytest
from stored import output_of, summary_of, working_copies
from support import cli, in_background

from fedmq.local.federation import Federation
from fedmq.runtime.clients import join
from fedmq.runtime.serving import serve
from fedmq_shared.config.loading import resolve
from fedmq_shared.errors import InputError
from fedmq_shared.schema import TABLE_RULES

LOG = {"dataset": "log.csv", "model": "mlp", "clients": 2, "window": 4, "policy": "always"}
FANS = {"dataset": "fans.csv", "label": "state", "group": "fan", "model": "mlp"}
COLUMNS = ["year", "month", "day", "x (S/N 7)", "rssi"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flags(settings):
    return [f"--{key}={value}" for key, value in settings.items()]


def schema_of(folder):
    return json.loads((folder / "schema.json").read_text())


def test_a_resume_keeps_the_columns_and_scaling_and_warns_once(caplog):
    (folder,) = working_copies("v1/columns")
    before = schema_of(folder)
    Federation.named(resolve(LOG | {"rounds": 3, "out": folder})).simulate()
    assert "earlier rules" in caplog.text and schema_of(folder)["table_rules"] == TABLE_RULES
    again = cli("simulate", *flags(LOG | {"rounds": 4, "out": folder}))
    assert again.returncode == 0 and "earlier rules" not in again.stderr
    assert before.items() <= schema_of(folder).items()


def test_the_data_is_checked_again_once_it_has_been_recorded_anew():
    (folder,) = working_copies("v1/columns")
    output_of("simulate", *flags(LOG | {"rounds": 3, "out": folder}))
    Path("log.csv").write_text(Path("log.csv").read_text().replace("1.2969", "7.5"))
    refused = cli("simulate", *flags(LOG | {"rounds": 4, "out": folder}))
    assert refused.returncode == 2 and "dataset is" in refused.stderr


def test_a_refused_resume_migrates_nothing():
    (folder,) = working_copies("v1/columns")
    files = [folder / name for name in ("schema.json", "settings.toml", "run.sqlite")]
    before = [file.read_bytes() for file in files]
    with pytest.raises(InputError, match="seed"):
        Federation.named(resolve(LOG | {"seed": 1, "out": folder})).simulate()
    assert [file.read_bytes() for file in files] == before


def test_a_mark_that_ends_each_line_leaves_the_class_names():
    (folder,) = working_copies("v1/finished")
    rows = [line.split(",") for line in Path("fans.csv").read_text().splitlines()]
    assert rows[0][-1] == "state"
    Path("fans.csv").write_text("".join(",".join(row) + ";\n" for row in rows))
    marked = schema_of(folder) | {"label": "state;", "classes": ["sound;", "worn;"]}
    (folder / "schema.json").write_text(json.dumps(marked))
    Federation.named(resolve(FANS | {"label": "state;", "rounds": 9, "out": folder})).simulate()
    assert schema_of(folder)["classes"] == ["sound", "worn"]


def test_a_column_that_is_now_a_time_of_day_stays_an_input():
    clocks = (f"{n // 6:02}{n % 6}000,{n * 7 % 11}.5,{'ab'[n % 2]}" for n in range(144))
    Path("log.csv").write_text("a,b,x,label\n" + "".join(f"2025-03-20,{c}\n" for c in clocks))
    run, folder = LOG | {"window": None, "partition": "iid", "out": "run"}, Path("run")
    Federation.named(resolve(run | {"rounds": 1, "features": "b,x"})).simulate()
    (folder / "schema.json").write_text(json.dumps(schema_of(folder) | {"table_rules": 3}))
    Federation.named(resolve(run | {"rounds": 2})).simulate()
    assert schema_of(folder)["columns"] == ["b", "x"] and len(summary_of(folder)["rounds"]) == 2
    assert len(output_of("predict", folder, "log.csv").splitlines()) == 145


def test_an_aggregator_goes_on_with_devices_that_offer_the_stored_columns(broker):
    (folder,) = working_copies("v1/columns")
    url = {"broker": str(broker.endpoint)}
    server = in_background(serve, resolve(LOG | url | {"rounds": 3, "out": folder}))
    device = url | {"dataset": "log.csv"}
    with pytest.raises(InputError, match="with --features 'year,month,day"):
        in_background(join, resolve(device | {"shard": "0/2"})).result(60)
    device |= {"features": COLUMNS}
    clients = [in_background(join, resolve(device | {"shard": f"{n}/2"})) for n in range(2)]
    server.result(120)
    assert [client.result(60) for client in clients] == [None, None]
    assert len(summary_of(folder)["rounds"]) == 3 and schema_of(folder)["columns"] == COLUMNS
