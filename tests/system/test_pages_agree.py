"""The pages say what the run's own records say: its scores, its state, and why devices acted."""

import logging
import re
import shutil
import statistics
import threading
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from live import aggregator, client, gated, uploads
from pages import (
    PHONE,
    amount,
    card,
    fetched,
    page_width,
    read_csv,
    row_of,
    served_here,
    table_in,
    tile,
    watched,
)
from playwright.sync_api import expect
from support import V1, entries, tiny
from torch import nn

from fedmq import Task
from fedmq.experiments.stress.runner import run_scenario
from fedmq.experiments.stress.scenario import load_scenario
from fedmq.experiments.table import Row, table
from fedmq.local.federation import Federation
from fedmq.reporting.dashboard.choices import choices_of
from fedmq.reporting.progress import show_end
from fedmq.reporting.report import write_report
from fedmq.runtime import tuning
from fedmq.runtime.results.result import read_summary
from fedmq_aggregator.server.states import State
from fedmq_aggregator.storage.database import Database
from fedmq_aggregator.storage.drift_log import add_finding
from fedmq_aggregator.storage.presence import read_presence
from fedmq_broker.local.broker import free_port
from fedmq_shared.config.loading import resolve
from fedmq_shared.errors import FedmqError
from fedmq_shared.protocol.messages import Finding, InUse
from fedmq_shared.protocol.topics import AGGREGATOR

SMALL_CNN = Task(
    lambda: nn.Sequential(nn.Conv1d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))
)
SCENARIO = """
settings = { model = "mlp", rounds = 2, samples = 200 }
devices = [{ name = "pi", count = 2 }]
expect = [{ metric = "bytes", at_least = 1 }, { metric = "bytes", at_most = 1 }]
"""


class Spoiler:
    """An aggregation rule that ruins the model after round 3."""

    rounds = 0

    def aggregate(self, updates):
        self.rounds += 1
        noise = np.random.default_rng(0).normal(0, 30, len(updates[0].delta))
        return updates[0].delta if self.rounds <= 3 else noise


def from_table(out, header, rows, **settings):
    np.savetxt(file := out.with_suffix(".csv"), rows, "%.3f", ",", header=header, comments="")
    given = {"dataset": str(file), "clients": 2, "rounds": 2, "policy": "always", "out": out}
    return Federation.named(resolve(given | settings)).simulate().summary


def frozen_for_a_while(out):
    """client-1 hears nothing until the run has gone on without it; client-2 dies."""
    federation = tiny(3, SMALL_CNN, (1, 6), out=out, policy="dqn", rounds=12, decision_window=2)

    def after_round(closed):
        if closed.row["round"] == 9:
            simulation.devices[2].host.crash()

    with federation.simulation() as simulation:
        simulation.devices[1].host._free_at["down"] = 3.0  # it then joins, as all do at first
        simulation.server.run.on_commit.append(after_round)
        return simulation.run().summary


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One folder of runs of every kind, its dashboard, and its report."""
    home, rng = tmp_path_factory.mktemp("runs"), np.random.default_rng(0)
    pump = rng.normal(size=(400, 1)) * [1, 2, -1] + rng.normal(0, 0.1, (400, 3))
    is_faulty = rng.random(400) < 0.1
    pump[is_faulty, 0] += 4
    spoiled = tiny(aggregate="python:it", server_momentum=0, out=home / "kept")
    spec = replace(spoiled.bare_spec, objects={"python:it": Spoiler})
    slow_wave = np.c_[np.arange(400), 100 + 20 * np.sin(np.arange(400) / 30)]
    ahead = {"label": "level", "window": 4, "horizon": 1, "partition": "iid", "model": "mlp"}
    ahead |= {"bad": "sign-flip:1", "screening": False, "keep_best": False, "clients": 1}
    summaries = {
        "detector": from_table(
            home / "detector", "a,b,c,label", np.c_[pump, is_faulty], task="anomaly"
        ),
        "forecast": from_table(home / "forecast", "time,level", slow_wave, **ahead),
        "kept": replace(spoiled, bare_spec=spec).simulate().summary,
        "sites": tiny(8, sites=2, bad="zero:1", rounds=3, out=home / "sites").simulate().summary,
        "frozen": frozen_for_a_while(home / "frozen"),
    }
    file, extras = write_report([home / name for name in summaries], home / "all #1.html")
    with served_here(home) as (url, _):
        yield SimpleNamespace(home=home, url=url, file=file, extras=extras, **summaries)


def rows_of(runs, table, run):
    return [row for row in read_csv(runs.extras / table) if row["run"] == run]


def results_in(page):
    """The report's results, by their labels and then by the variants' names."""
    return {row.pop(""): row for row in table_in(card(page, "Results"))}


def test_a_detector_shows_its_roc_auc_its_threshold_and_what_it_flags(browser, runs):
    auc, found = f"{runs.detector['test_accuracy']:.3f}", runs.detector["detector"]
    with watched(browser, f"{runs.url}?run=detector") as page:
        expect(page.locator(".tile:visible").first).to_have_text(
            f"Test ROC AUC{auc}0.500 for guessing at random"
        )
        flags = f"over {found['threshold']:.3g}: {found['flagged']:.1%} of"
        expect(card(page, "Scores")).to_contain_text(flags)
        expect(card(page, "Scores")).to_contain_text(f"median is {found['quantiles']['0.5']:.3g}")
        expect(card(page, "Validation reconstruction R²")).to_be_visible()
    (row,) = rows_of(runs, "results.csv", "detector")
    assert (row["score_name"], row["baseline"]) == ("Test ROC AUC", "0.5")
    assert list(row)[:3] == ["run", "score_name", "score"]
    assert float(row["threshold"]) == found["threshold"]
    metrics = fetched(f"{runs.url}metrics?run=detector")
    assert 'fedmq_score_baseline{data="test",name="ROC AUC"} 0.5' in metrics


def test_a_forecast_leads_with_its_error_beside_that_of_the_last_value(browser, runs):
    tested, validated = runs.forecast["test_metrics"], runs.forecast["metrics"]
    assert tested["rmse"] > tested["last_value_rmse"]
    with watched(browser, f"{runs.url}?run=forecast") as page:
        expect(tile(page, "Test RMSE")).to_have_text(f"{tested['rmse']:#.4g}")
        expect(tile(page, "Test RMSE")).to_have_class("over")
        baseline = f"{tested['last_value_rmse']:#.4g} for repeating the last value"
        expect(page.locator(".tile:visible").first).to_contain_text(baseline)
        legend = card(page, "Validation RMSE").locator(".legendtext")
        expect(legend).to_have_text(["RMSE", "repeating the last value"])
    last = rows_of(runs, "rounds.csv", "forecast")[runs.forecast["model_round"] - 1]
    shown = [float(last["score"]), float(last["baseline"])]
    assert shown == pytest.approx([validated["rmse"], validated["last_value_rmse"]])


def test_the_terminal_and_a_comparison_name_the_same_scores(runs, caplog):
    with caplog.at_level(logging.INFO, "fedmq"):
        show_end(runs.detector, "runs/a")
        assert caplog.messages[-1].startswith(f"Test ROC AUC {runs.detector['test_accuracy']:.3f}")
        assert "The detector flags scores over" in caplog.text
        show_end(runs.forecast, "runs/a")
    assert caplog.messages[-1].startswith(f"Test RMSE {runs.forecast['test_metrics']['rmse']:#.4g}")
    assert "does not beat repeating the last value" in caplog.messages[-1]
    head = table([Row("a", [runs.detector]), Row("b", [runs.forecast])]).partition("\n")[0]
    names = ["test ROC AUC", "guessing at random", "test RMSE", "repeating the last value"]
    assert all(name in head for name in names) and "R²" not in head


def test_a_kept_model_shows_its_own_scores(browser, runs):
    best = runs.kept["best_accuracy"]
    assert runs.kept["rounds"][-1]["accuracy"] < best - 0.1
    with watched(browser, f"{runs.url}?run=kept") as page:
        expect(card(page, "Scores")).to_contain_text(f"model of round {runs.kept['best_round']}.")
        shown = {row["Score"]: row["Model"] for row in table_in(card(page, "Scores"))}
        assert shown["Validation accuracy"] == f"{best:.1%}"


def test_the_report_names_each_score_counts_no_site_and_links_its_files(browser, runs):
    with watched(browser, runs.file.as_uri(), offline=True, viewport=PHONE) as page:
        results = results_in(page)
        assert results["Test ROC AUC"]["detector"] == f"{runs.detector['test_accuracy']:.3f}"
        assert (
            results["Test RMSE"]["detector"] == results["Test ROC AUC"]["forecast"] == "\N{EN DASH}"
        )
        assert "Test R²" not in results and results["Share flagged"]["detector"].endswith("%")
        assert (results["Devices"]["sites"], results["Sites"]["sites"]) == ("8", "2")
        links = page.get_by_role("link").evaluate_all("links => links.map(link => link.href)")
        linked = {unquote(urlsplit(link).path) for link in links}
        assert linked == set(map(str, runs.extras.iterdir())) and page_width(page) == 375


def test_sites_are_apart_from_devices_and_screening_is_counted(browser, runs):
    paid = sum(site["paid"] for site in runs.sites["clients"])
    screened = [e for e in entries(runs.home / "sites/sites/site-1") if e.verdict == "screened"]
    with watched(browser, f"{runs.url}?run=sites") as page:
        expect(page.locator(".tile:visible").last).to_have_text("Devices88 devices at 2 sites")
        devices = table_in(card(page, "Devices"))
        assert [row["Site"] for row in devices] == 4 * ["site-0"] + 4 * ["site-1"]
        assert [row["Simulated as"] for row in devices] == 7 * [""] + ["zero"]
        count = sum(entry.client == "client-7" for entry in screened)
        assert count > 1 and devices[7]["Note"] == f"{count} screened: it is empty"
        assert [row["Devices"] for row in table_in(card(page, "Sites"))] == ["4", "4"]
    rows = rows_of(runs, "devices.csv", "sites")
    assert sum(float(row["pay"]) for row in rows) == pytest.approx(paid)
    assert (rows[7]["site"], rows[7]["simulated_as"], rows[7]["epsilon"]) == ("site-1", "zero", "")
    pays = re.findall(r"fedmq_device_pay\S+ (\S+)", fetched(f"{runs.url}metrics?run=sites"))
    assert len(pays) == 8 and sum(map(float, pays)) == pytest.approx(paid)


def test_a_panel_tells_why_for_any_round_even_of_a_frozen_or_dead_device(browser, runs):
    folder, rounds = runs.home / "frozen", runs.frozen["rounds"]
    paid = [entry for entry in entries(folder) if entry.client == "client-1"]
    late = next(e for e in paid if "client-1" not in rounds[e.joined - 1]["joined"])
    with Database(folder, read_only=True) as database:
        (choice,) = (c for c in choices_of(database, "client-1") if c["round"] == late.joined)
    with watched(browser, f"{runs.url}?run=frozen") as page:
        row_of(page, "client-1").click()
        page.get_by_role("spinbutton").fill(str(late.joined))
        answer = page.locator(".tile", has_text="Choice in round")
        expect(answer).to_contain_text(re.compile("joined.*Q-value; its answer came after"))
        expect(tile(page, "Q-value with FedFA")).to_have_text(amount(choice["q_fedfa"]))
        page.get_by_role("button", name="Close").click()

        canvas = page.get_by_role("img", name="What each client did")
        box = canvas.bounding_box()
        canvas.click(position={"x": box["width"] - 3, "y": box["height"] - 3})
        expect(page.get_by_role("spinbutton")).to_have_value("12")
        expect(answer).to_contain_text("offlineit was not connected")
        expect(page.get_by_role("dialog")).to_contain_text("offline since round")


def test_on_a_phone_reasons_are_wide_close_stays_and_a_panel_opens_at_its_top(browser, runs):
    with watched(browser, f"{runs.url}?run=frozen", viewport=PHONE) as page:
        reason = card(page, "Why the weights changed").locator("td:last-child").first
        assert reason.bounding_box()["width"] > 300
        for name in ("client-0", "client-1"):
            row_of(page, name).get_by_role("button").click()
            expect(tile(page, "Total pay")).to_be_in_viewport()
            assert page.get_by_role("dialog").evaluate("dialog => dialog.scrollTop") == 0
            card(page, "Choices").locator("table").scroll_into_view_if_needed()
            expect(tile(page, "Total pay")).not_to_be_in_viewport()
            expect(page.get_by_role("button", name="Close")).to_be_in_viewport(ratio=1)
            page.keyboard.press("Escape")


def test_a_page_follows_a_resumed_run_mends_its_panel_and_keeps_the_focus(browser, tmp_path):
    def order():
        return page.locator("td button").all_inner_texts()

    tiny(4, out=tmp_path, rounds=1).simulate()
    port = free_port()
    with ExitStack() as pages:
        with served_here(tmp_path, port) as (url, viewers):
            viewers.closing = True  # as when it ends with the run
            page = pages.enter_context(watched(browser, url, outages=True))
            expect(page.get_by_role("alert")).to_contain_text("The dashboard has closed")
        row_of(page, "client-0").click()
        expect(page.get_by_role("dialog")).to_contain_text("needs the dashboard's server")
        with served_here(tmp_path, port):
            expect(tile(page, "Total pay")).to_be_visible()
            page.keyboard.press("Escape")
            page.get_by_role("button", name="Pay", exact=True).first.click()
            first = order()[0]
            row_of(page, first).get_by_role("button").focus()
            with tiny(4, out=tmp_path, rounds=8).simulation() as simulation:
                dying = simulation.devices[int(first[-1])]
                simulation.server.run.on_commit.append(lambda _: dying.host.crash())
                simulation.run()
            expect(page.locator(".tile", has_text="8 of 8")).to_be_visible()
            assert order()[0] != first
            expect(page.locator(":focus")).to_have_text(first)


def test_a_lost_broker_and_a_resumed_runs_wait_are_told(browser, broker, drivers, tmp_path):
    def stop(name):
        driver = [each for each in drivers if each._node.address.name == name][-1]
        driver.fail(FedmqError("it was switched off"))

    def hold(report):
        gate.clear()  # so that no further round closes

    (gate := threading.Event()).set()
    settings = {"out": tmp_path, "clients": 2, "rounds": 100, "mode": "sync", "callback": hold}
    server = aggregator(broker, **settings)
    for name in "ab":
        client(broker, name, gated(gate, threading.Event()))
    with ExitStack() as stack:
        stack.callback(gate.set)
        url, _ = stack.enter_context(served_here(tmp_path))
        page = stack.enter_context(watched(browser, url))
        expect(tile(page, "Devices online")).to_have_text("2 of 2")
        expect(page.locator("main > header")).to_contain_text("the last round closed at")
        broker.child.stop()
        expect(page.get_by_role("status")).to_have_text("no broker")
        expect(page.get_by_role("alert")).to_contain_text("no connection to its broker since")
        expect(tile(page, "Devices online")).to_have_text("0 of 2")
        metrics, lost = fetched(f"{url}metrics"), read_presence(tmp_path)
        assert "fedmq_broker_connected 0.0" in metrics and 'online{device="a"} 0.0' in metrics
        closed_at = re.search(r"\nfedmq_last_round_timestamp_seconds (\S+)", metrics)[1]
        assert float(closed_at) == lost.closed_at <= lost.since

        status = row_of(page, "b").locator(".dot").inner_text()
        for name in ("a", "b", AGGREGATOR):
            stop(name)
        server.exception(60)
        broker.start()
        aggregator(broker, **settings)
        expect(page.get_by_role("alert")).to_contain_text("0 of 2 are back. Away: a, b.")
        expect(row_of(page, "b")).to_contain_text(status)
        resumed = read_presence(tmp_path)
        assert (resumed.offline_since, resumed.closed_at) == (lost.offline_since, lost.closed_at)


def test_a_sensors_readings_reach_the_page_and_make_devices_skip(
    browser, broker, drivers, tmp_path, monkeypatch
):
    (battery := tmp_path / "supplies/BAT0").mkdir(parents=True)
    for name, text in {"type": "Battery", "capacity": "20", "status": "Discharging"}.items():
        (battery / name).write_text(text)
    monkeypatch.setattr("fedmq_client.device.POWER_SUPPLIES", battery.parent)
    chips = {"cpu": [SimpleNamespace(current=71.0)]}
    monkeypatch.setattr("psutil.sensors_temperatures", lambda: chips, raising=False)
    limits = {"a": {}, "b": {"min_battery": 30}, "c": {"max_temperature": 60}}
    for name, limit in limits.items():
        client(broker, name, **limit)
    server = aggregator(broker, clients=3, rounds=2, mode="sync", out=tmp_path / "run")
    assert uploads(server) == [["a"]] * 2
    with served_here(tmp_path / "run") as (url, _), watched(browser, url) as page:
        expect(page.get_by_role("status")).to_have_text("finished")
        a, b, c = table_in(card(page, "Devices"))
        assert (a["Battery"], a["Temp."]) == ("20%", "71 °C")
        assert "battery is under" in b["Note"] and "hotter" in c["Note"]


@pytest.fixture
def study(runs, tmp_path):
    """As `compare` lays it out: seven variants, of which one has two seeds and a trial."""
    names = ["zeta", *(f"v{n}" for n in range(6))]
    for name in names:
        shutil.copytree(V1 / "finished", tmp_path / name / "seed-0")
    for other in ("seed-1", "trial-0/seed-0"):
        shutil.copytree(runs.home / "kept", tmp_path / "zeta" / other)
    (tmp_path / "table.csv").write_text("\n".join(["variant", *names]))
    return tmp_path


def test_a_study_opens_with_the_means_of_its_variants_in_colours_of_their_own(browser, runs, study):
    scores = [read_summary(V1 / "finished")["test_accuracy"], runs.kept["test_accuracy"]]
    mean = f"{statistics.fmean(scores):.1%} ± {statistics.stdev(scores):.1%}"
    with served_here(study) as (url, _):
        for address in (write_report([study])[0].as_uri(), url):
            with watched(browser, address) as page:
                expect(card(page, "Results")).to_be_visible()
                shown = list(results_in(page)["Test accuracy"].items())
                assert shown[:2] == [("zeta", mean), ("v0", "98.3%")] and len(shown) == 7
                lines = card(page, "Validation accuracy").locator(".trace:not(.dashed)")
                colours = lines.evaluate_all("all => all.map(n => getComputedStyle(n).stroke)")
                assert len(set(colours)) == 7 and "none" not in colours
                page.get_by_text("zeta/seed-1", exact=True).click()
                expect(page.get_by_role("row", name="client-2")).to_be_visible()


def test_a_long_setting_does_not_push_the_second_run_out_of_the_report(browser, tmp_path):
    for name in "ab":
        file = shutil.copytree(V1 / "finished", tmp_path / name) / "settings.toml"
        file.write_text(re.sub("(?m)^dataset = .*", f'dataset = "{name * 80}"', file.read_text()))
    with watched(browser, write_report([tmp_path])[0].as_uri()) as page:
        expect(card(page, "Settings")).to_contain_text("b" * 80)
        shown = card(page, "Settings").locator(".scroll").first
        assert shown.evaluate("node => node.scrollWidth <= node.clientWidth")


def test_a_scenario_opens_with_its_verdicts(browser, tmp_path):
    (scenario := tmp_path / "scenario.toml").write_text(SCENARIO)
    outcomes = run_scenario(load_scenario(scenario), tmp_path / "out", real=False, overrides={})
    with served_here(tmp_path / "out") as (url, _), watched(browser, url) as page:
        expect(card(page, "Verdicts")).to_be_visible()
        shown = [row["Verdict"] == "passed" for row in table_in(card(page, "Verdicts"))]
        assert shown == [outcome.passed for outcome in outcomes] == [True, False]


def test_each_tuning_is_listed_once_at_the_round_after_which_it_held(browser, tmp_path):
    def tune(closed):
        if budget := {2: "4kB", 4: "3kB"}.get(closed.row["round"]):
            tuning.request(tmp_path, {"budget": budget})

    settings = {"out": tmp_path, "budget": "1MB", "hard_budget": True}
    with tiny(rounds=5, **settings).simulation() as simulation:
        simulation.server.run.on_commit.insert(0, tune)
        simulation.run()
    rounds = tiny(rounds=7, **settings).simulate().summary["rounds"]
    assert [row["budget"] for row in rounds] == [10**6] * 2 + [4000] * 2 + [3000] * 3
    with served_here(tmp_path) as (url, _), watched(browser, url) as page:
        expect(page.get_by_role("status")).to_have_text("finished")
        rows = table_in(card(page, "Why the weights changed"))
        tuned = [row for row in rows if "fedmq tune set --budget" in row["Because"]]
        assert [row["Round"] for row in tuned] == ["4", "2"]
        assert "budget 4.0 kB → 3.0 kB" in tuned[0]["From then on"]


@pytest.mark.parametrize("is_hard", [False, True])
def test_a_reason_calls_load_only_what_the_chart_shows(browser, tmp_path, is_hard):
    wide = Task(lambda: nn.Sequential(nn.Linear(6, 50), nn.Linear(50, 3)))
    budget = {"budget": "9kB", "hard_budget": is_hard, "codec": "dense"}
    rounds = tiny(5, wide, out=tmp_path, **budget).simulate().summary["rounds"]
    loads = [row["bytes"] / 1000 for row in rounds]
    with served_here(tmp_path) as (url, _), watched(browser, url) as page:
        expect(page.get_by_role("status")).to_have_text("finished")
        rows = table_in(card(page, "Why the weights changed"))
    (reason,) = (row["Because"] for row in rows if row["Round"] == "3")
    name, size, limit = re.search(
        r"mean (\w+).*? ([\d.]+) kB is over (.*?) of 9.0 kB", reason
    ).groups()
    if is_hard:
        assert max(loads) <= 9 < 13.5 < float(size)
        assert (name, limit) == ("demand", "1.5 times the hard budget")
    else:
        assert float(size) == pytest.approx(statistics.fmean(loads[1:3]), abs=0.06)
        assert (name, limit) == ("load", "80% of the budget")


def test_a_run_with_no_end_shows_its_rest_its_models_its_alarms_and_drift(browser, tmp_path):
    with ExitStack() as stack:
        simulation = stack.enter_context(tiny(rounds="none", out=tmp_path).simulation())
        aggregator, database = simulation.server.aggregator, simulation.server.run.store.database
        url, _ = stack.enter_context(served_here(tmp_path))
        page = stack.enter_context(watched(browser, url, viewport=PHONE))
        simulation.switch_on()
        simulation.clock.run_until(lambda: aggregator.run.state.round == 2)
        expect(tile(page, "The run is")).to_have_text("learning")
        simulation.clock.run_until(lambda: aggregator.state is State.RESTING)
        aggregator.sessions.by_client["client-1"].in_use = InUse(9, 200, 7, 0.5)
        for kind in ("unusual", "passed", "unusual"):
            add_finding(database, 9, "client-1", Finding(b"run", kind, 500, 32))
        expect(page.locator(".tile:visible").first).to_contain_text(
            re.compile(r"resting\s*since \d+:\d\d")
        )
        expect(page.locator(".tile", has_text="Alarms")).to_contain_text("7in 200 predictions")
        expect(page.locator(".tile", has_text="undecided")).to_contain_text("0 drifts, 1 fault")
        expect(card(page, "Drift and faults")).to_contain_text("the fleet did not share it")
        row = table_in(card(page, "Devices"))[1]
        assert (row["Status"], row["Model in use"], row["Last change"]) == (
            "resting",
            "round 9",
            "unusual",
        )
        assert page_width(page) == 375
        since = read_presence(tmp_path).since
        found = dict(re.findall(r"^fedmq_(\S+) (\S+)$", fetched(f"{url}metrics"), re.MULTILINE))
        expected = {
            'state{state="resting"}': 1,
            "state_since_timestamp_seconds": since,
            'data_changes_total{kind="fault"}': 1,
            'device_unusual{device="client-1"}': 1,
            'device_model_round{device="client-1"}': 9,
            'device_alarms_total{device="client-1"}': 7,
        }
        assert {name: float(found[name]) for name in expected} == expected
