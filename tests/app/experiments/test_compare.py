"""`fedmq compare`: its table, and what it refuses."""

import csv
import json
import os
import shutil
import statistics
import sys
import tomllib

import numpy as np
import pytest
import safetensors.numpy
from support import ROOT, in_background, tiny

from fedmq import InputError
from fedmq.experiments.compare import (
    Comparison,
    Venue,
    load_comparison,
    run_comparison,
    summary_of,
)
from fedmq.experiments.old_defaults import with_stored_defaults
from fedmq.experiments.stress.runner import run_scenario
from fedmq.experiments.stress.scenario import load_scenario
from fedmq.experiments.study import run_study
from fedmq.experiments.table import Row, table
from fedmq.runtime.clients import join
from fedmq_shared.config.loading import resolve

RELEASED = ROOT / "tests/fixtures/v1"
FANS = {"dataset": str(RELEASED / "fans.csv"), "group": "fan", "model": "mlp", "rounds": 2}


def test_the_table_has_each_variants_own_metric_and_balanced_accuracy_if_any(tmp_path):
    variants = [
        {"name": "state", "settings": {"label": "state"}},
        {"name": "heat", "settings": {"label": "heat", "features": ["vibration"]}},
    ]
    comparison = Comparison(seeds=[0, 1], settings=FANS, variants=variants)
    results = run_comparison(comparison, tmp_path)
    head, _, *rows = (
        line[2:-2].split(" | ") for line in run_study(comparison, tmp_path).splitlines()
    )
    state, heat = (dict(zip(head, row, strict=True)) for row in rows)
    balanced = [run["test_balanced_accuracy"] for run in results["state"]]
    fits = [run["test_accuracy"] for run in results["heat"]]
    assert state["test balanced accuracy, %"].startswith(f"{50 * sum(balanced):.2f} ± ")
    assert heat["test R²"].startswith(f"{sum(fits) / 2:.3f} ± ")
    assert state["test R²"] == heat["test accuracy, %"] == heat["test balanced accuracy, %"] == "-"
    assert "accuracy" not in table([Row("heat", results["heat"])])
    with (tmp_path / "table.csv").open(encoding="utf-8") as file:
        state, heat = csv.DictReader(file)
    assert float(state["test_balanced_accuracy_std"]) == statistics.stdev(balanced)
    assert (heat["metric"], heat["test_balanced_accuracy_mean"]) == ("R²", "")


def test_a_comparison_writes_over_no_input_and_into_no_run(tmp_path):
    data = shutil.copy(RELEASED / "fans.csv", tmp_path / "table.csv")
    own_data = Comparison(settings=FANS | {"dataset": str(data)}, variants=[{"name": "a"}])
    with pytest.raises(InputError, match="is an input"):
        run_comparison(own_data, tmp_path)
    (source := tmp_path / "table.md").write_text('[[variants]]\nname = "clients"')
    with pytest.raises(InputError, match="is an input"):
        run_comparison(load_comparison(source), tmp_path, source)
    run = shutil.copytree(RELEASED / "finished", tmp_path / "run")
    with pytest.raises(InputError, match="belongs to the run"):
        run_comparison(load_comparison(source), run, source)
    assert not list(tmp_path.rglob("seed-*"))


def test_a_stress_test_does_not_plot_over_its_scenario(tmp_path):
    (source := tmp_path / "load.png").write_text('[[devices]]\nname = "pi"\ncount = 2')
    with pytest.raises(InputError, match="is an input"):
        run_scenario(load_scenario(source), tmp_path, real=False, overrides={}, source=source)


def test_a_seed_that_the_list_of_seeds_overrides_is_named(tmp_path, caplog):
    (file := tmp_path / "comparison.toml").write_text('settings.seed = 4\n[[variants]]\nname = "a"')
    assert load_comparison(file).seeds == [0, 1, 2]
    assert "'seed'" in caplog.text and "is ignored" in caplog.text


def test_a_scenario_with_too_many_devices_in_all_is_refused(tmp_path):
    classes = "".join(f'[[devices]]\nname = "c{n}"\ncount = 10000\n' for n in range(20))
    (tmp_path / "a.toml").write_text(classes)
    with pytest.raises(InputError, match="200,000 devices"):
        load_scenario(tmp_path / "a.toml")


def test_a_finished_run_is_reused_only_under_the_same_settings(tmp_path, caplog):
    given = {"preset": "fedavg", "rounds": 1, "out": tmp_path}
    summary = summary_of(resolve(given), lambda _: tiny(**given))
    stamp = tmp_path / "finished.json"
    released = json.loads(stamp.read_text()) | {"count_cap": 4.0}
    del released["aggregate"]
    stamp.write_text(json.dumps(released))
    assert summary_of(resolve(given)) == summary and "capped the weight" in caplog.text
    with pytest.raises(InputError, match="seed was 0, and is now 1"):
        summary_of(resolve(given | {"seed": 1}))
    stamp.write_text("{")
    with pytest.raises(InputError, match="is damaged"):
        summary_of(resolve(given))


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_finished_run_of_an_earlier_release_is_reused(tmp_path, version):
    folder = shutil.copytree(RELEASED.with_name(version) / "finished", tmp_path / "run")
    released = tomllib.loads((folder / "settings.toml").read_text())
    (folder / "finished.json").write_text(json.dumps(released | {"dataset": "digits"}))
    named = {"label", "group", "partition", "model", "clients", "rounds"}
    named |= {"holdout", "bad", "server_momentum"} if version == "v1" else set()
    given = {key: released[key] for key in released.keys() & named} | {"out": folder}
    assert len(summary_of(resolve(given))["rounds"]) == released["rounds"]
    with pytest.raises(InputError, match=r"final_rate was 0\.3, and is now 0\.05"):
        summary_of(resolve(given | {"final_rate": 0.05}))


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_begun_run_of_an_earlier_release_keeps_its_schedule(tmp_path, version):
    folder = shutil.copytree(RELEASED.with_name(version) / "finished", tmp_path / "run")
    settings = with_stored_defaults(resolve({"out": folder, "rounds": 100}))
    assert settings.learning_rate_in(settings.rounds) == pytest.approx(0.3 * 0.03)


@pytest.fixture
def study(tmp_path, monkeypatch):
    """A comparison that has finished in `out`, on files in the working folder."""
    monkeypatch.chdir(tmp_path)
    for folder in ("data", "installed"):
        (tmp_path / folder).mkdir()
    for name in ("data/a.csv", "checks.csv"):
        shutil.copy(RELEASED / "fans.csv", name)
    code = {
        "net.py": "from torch import nn\nimport width\nmake = lambda: nn.Linear(2, width.CLASSES)",
        "width.py": "CLASSES = 3",
        "installed/same_pay.py": "def pay(contribution):\n    return 0.25",
    }
    for name, text in code.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "installed")
    safetensors.numpy.save_file({"weight": np.ones((3, 2), "f4")}, "start.safetensors")
    settings = FANS | {"dataset": "data", "validation": "checks.csv", "label": "state"}
    settings |= {"model": "net.py:make", "weights": "start.safetensors", "reward": "same_pay:pay"}
    comparison = Comparison(seeds=[0], settings=settings, variants=[{"name": "a"}])
    run_comparison(comparison, tmp_path / "out")
    yield comparison
    del sys.modules["same_pay"], sys.modules["width"]


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_run_is_neither_reused_nor_lost_once_one_of_its_files_changes(
    study, tmp_path, is_finished
):
    out = tmp_path / "out"
    results = run_comparison(study, out)
    if not is_finished:
        (out / "a/seed-0/finished.json").unlink()
    stored = {file: file.read_bytes() for file in out.rglob("*.*")}
    for name, setting in {
        "data/a.csv": "data",
        "checks.csv": "checks.csv",
        "net.py": "net.py:make",
        "width.py": "net.py:make",
        "start.safetensors": "start.safetensors",
        "installed/same_pay.py": "same_pay:pay",
    }.items():
        content = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(content + b"\n")
        with pytest.raises(InputError, match=f"^{setting} has changed"):
            run_comparison(study, out)
        (tmp_path / name).write_bytes(content)
    assert {file: file.read_bytes() for file in out.rglob("*.*")} == stored
    assert run_comparison(study, out)["a"][0]["rounds"] == results["a"][0]["rounds"]


def test_a_run_with_no_record_of_its_inputs_goes_by_when_they_were_modified(study, tmp_path):
    run = tmp_path / "out/a/seed-0"
    (run / "inputs.json").unlink()
    assert run_comparison(study, tmp_path / "out") and not (run / "inputs.json").exists()
    later = (run / "finished.json").stat().st_mtime + 1
    os.utime("data/a.csv", (later, later))
    with pytest.raises(InputError, match="data has changed"):
        run_comparison(study, tmp_path / "out")


def test_a_comparison_on_devices_is_their_aggregator_run_after_run(broker, tmp_path, drivers):
    url = str(broker.endpoint).replace("//", "//lab:hunter2@")
    variants = [{"name": "auto"}, {"name": "dense", "settings": {"codec": "dense"}}]
    common = {"model": "mlp", "rounds": 2, "policy": "always"}
    fleet = [{"name": "client", "count": 2, "watts": 3}]
    comparison = Comparison(seeds=[0], settings=common, devices=fleet, variants=variants)
    running = in_background(run_comparison, comparison, tmp_path, None, Venue(broker=url))
    for _ in variants:
        devices = [resolve({"model": "mlp", "shard": f"{n}/2", "broker": url}) for n in range(2)]
        for device in [in_background(join, settings) for settings in devices]:
            device.result(120)
    results = running.result(120)
    (auto,), (dense,) = results.values()
    assert len(auto["clients"]) == len(dense["clients"]) == 2
    assert 0 < auto["bytes_up"] < dense["bytes_up"] / 2
    assert not [file for file in tmp_path.rglob("*.*") if b"hunter2" in file.read_bytes()]
    elsewhere = Venue(broker="mqtt://127.0.0.1:1")
    assert run_comparison(comparison, tmp_path, None, elsewhere) == results
    assert auto["joules"] == pytest.approx(3 * sum(row["device_seconds"] for row in auto["rounds"]))
    assert auto["joules"] > 0 and auto["joules_are_estimates"]
    assert "joules, estimated from stated watts" in run_study(comparison, tmp_path, None, elsewhere)
    with pytest.raises(InputError, match="holds a real run"):
        run_comparison(comparison, tmp_path)
    with pytest.raises(InputError, match="Choose one"):
        run_comparison(comparison, tmp_path, None, Venue("127.0.0.1:1", url))
