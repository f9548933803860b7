"""Runs each variant of a scenario, checks the expectations, and plots the load."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedmq.experiments.stress.expectations import Outcome, check
from fedmq.experiments.stress.fleets import run_real, run_simulated
from fedmq.experiments.stress.scenario import Scenario
from fedmq.experiments.stress.timeline import check_timeline
from fedmq.experiments.variants import check_outputs
from fedmq.local.federation import Federation
from fedmq.reporting import charts
from fedmq.reporting.progress import quietly
from fedmq_aggregator.storage import database
from fedmq_client.runtime.profiles import ClientProfile, with_sybils
from fedmq_shared.config.loading import resolve, revised
from fedmq_shared.config.settings import Settings
from fedmq_shared.errors import InputError

PLOT = "load.png"


def run_scenario(
    scenario: Scenario,
    folder: Path,
    *,
    real: bool,
    overrides: Mapping[str, Any],
    source: Path | None = None,
) -> list[Outcome]:
    """Run every variant in `folder`. `source` is the file that `scenario` came from."""
    plans = {}
    for variant in scenario.variants:
        where = {
            "out": folder / variant.name,
            "clients": len(scenario.all_devices()),
            "broker": None,
        }
        plans[variant.name] = resolve(
            {**scenario.settings, **variant.settings, **overrides, **where}
        )
        check_timeline(scenario, plans[variant.name])
        if (folder / variant.name / database.FILE).exists():
            raise InputError(f"{folder} holds an earlier test. Remove it, or choose another --out.")
    check_outputs([folder / PLOT], plans.values(), source)
    outcomes, histories = [], {}
    for name, settings in plans.items():
        with quietly():
            result = (run_real if real else run_simulated)(
                scenario, _federation(scenario, settings)
            )
        histories[name] = result.summary["rounds"]
        with database.Database(folder / name, read_only=True) as stored:
            entries = [entry for entry, _ in stored.entries()]
        for expectation in scenario.expect:
            if expectation.variant in (None, name):
                passed, text = check(expectation, histories[name], entries)
                outcomes.append(Outcome(passed, f"{name}: {text}" if len(plans) > 1 else text))
    charts.save(charts.load_figure(histories), folder / PLOT)
    return outcomes


def _federation(scenario: Scenario, settings: Settings) -> Federation:
    fastest = max(kind.speed for kind in scenario.devices)
    profiles = [
        ClientProfile(name, kind.kind, fastest / kind.speed, index)
        for index, (name, kind) in enumerate(scenario.all_devices())
    ]
    starting = revised(settings, clients=len(scenario.initial_devices()))
    return replace(Federation.named(settings), profiles=with_sybils(profiles), settings=starting)
