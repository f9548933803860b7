"""`fedmq compare`: its table, and what it refuses."""

import csv
import json
import shutil
import statistics

import pytest
from support import ROOT, in_background, tiny

from fedmq import InputError
from fedmq.experiments.compare import (
    Comparison,
    Venue,
    load_comparison,
    run_comparison,
    summary_of,
    table,
    write_results,
)
from fedmq.experiments.stress.runner import run_scenario
from fedmq.experiments.stress.scenario import load_scenario
from fedmq.runtime.clients import join
from fedmq_shared.config.loading import resolve

RELEASED = ROOT / "tests/fixtures/v1"
FANS = {"dataset": str(RELEASED / "fans.csv"), "group": "fan", "model": "mlp", "rounds": 2}


def test_the_table_has_each_variants_own_metric_and_balanced_accuracy_if_any(tmp_path):
    variants = [
        {"name": "state", "settings": {"label": "state"}},
        {"name": "heat", "settings": {"label": "heat", "features": ["vibration"]}},
    ]
    results = run_comparison(Comparison(seeds=[0, 1], settings=FANS, variants=variants), tmp_path)
    head, _, *rows = (
        line[2:-2].split(" | ") for line in write_results(results, tmp_path).splitlines()
    )
    state, heat = (dict(zip(head, row, strict=True)) for row in rows)
    balanced = [run["test_balanced_accuracy"] for run in results["state"]]
    fits = [run["test_accuracy"] for run in results["heat"]]
    assert state["balanced test accuracy, %"].startswith(f"{50 * sum(balanced):.2f} ± ")
    assert heat["test R²"].startswith(f"{sum(fits) / 2:.3f} ± ")
    assert state["test R²"] == heat["test accuracy, %"] == heat["balanced test accuracy, %"] == "-"
    assert "accuracy" not in table({"heat": results["heat"]})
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


def test_a_comparison_on_devices_is_their_aggregator_run_after_run(broker, tmp_path, drivers):
    url = str(broker.endpoint).replace("//", "//lab:hunter2@")
    variants = [{"name": "auto"}, {"name": "dense", "settings": {"codec": "dense"}}]
    common = {"model": "mlp", "rounds": 2, "clients": 2, "policy": "always"}
    comparison = Comparison(seeds=[0], settings=common, variants=variants)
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
    with pytest.raises(InputError, match="holds a real run"):
        run_comparison(comparison, tmp_path)
    with pytest.raises(InputError, match="Choose one"):
        run_comparison(comparison, tmp_path, None, Venue("127.0.0.1:1", url))
