"""Runs each variant of a scenario, checks the expectations, and plots the load."""

import json
import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedmq.experiments.stress.expectations import Outcome, check
from fedmq.experiments.stress.fleets import run_real, run_simulated
from fedmq.experiments.stress.scenario import Scenario
from fedmq.experiments.stress.timeline import check_timeline
from fedmq.experiments.variants import check_outputs, naming
from fedmq.local.federation import Federation
from fedmq.reporting import charts
from fedmq.reporting.progress import quietly
from fedmq_aggregator.storage import database
from fedmq_aggregator.storage.drift_log import read_drift_log
from fedmq_shared.config.fleet import members
from fedmq_shared.config.loading import resolve, revised
from fedmq_shared.config.settings import Settings
from fedmq_shared.errors import InputError
from fedmq_shared.storage.durable import replacing

log = logging.getLogger("fedmq")

PLOT, VERDICTS = "load.png", "verdicts.json"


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
        own = {"out": folder / variant.name, "devices": scenario.devices}
        with _naming_variant(scenario, variant.name):
            plans[variant.name] = resolve(
                {**scenario.settings, **variant.settings, **overrides, **own}
            )
            check_timeline(scenario, plans[variant.name])
            _check_end(scenario, plans[variant.name], real=real)
        if (folder / variant.name / database.FILE).exists():
            raise InputError(f"{folder} holds an earlier test. Remove it, or choose another --out.")
    if not real and any(settings.broker for settings in plans.values()):
        log.warning("Ignored, since it is for --real: broker.")
    check_outputs([folder / PLOT, folder / VERDICTS], plans.values(), source)
    outcomes, verdicts, histories = [], [], {}
    for name, settings in plans.items():
        with quietly(), _naming_variant(scenario, name):
            federation = _federation(scenario, settings)
            (run_real if real else run_simulated)(scenario, federation)
        with database.Database(folder / name, read_only=True) as stored:
            histories[name], events = list(stored.rounds()), read_drift_log(stored).events
            entries = [entry for entry, _ in stored.entries()]
        for expectation in scenario.expect:
            if expectation.variant in (None, name):
                passed, text = check(expectation, histories[name], entries, events)
                verdicts.append({"variant": name, "passed": passed, "text": text})
                outcomes.append(Outcome(passed, f"{name}: {text}" if len(plans) > 1 else text))
        with replacing(folder / VERDICTS) as file:  # now, as a later variant may fail
            file.write(json.dumps(verdicts, indent=1).encode())
    charts.save(charts.load_figure(histories), folder / PLOT)
    return outcomes


def _check_end(scenario: Scenario, settings: Settings, *, real: bool) -> None:
    if scenario.stream and settings.rounds:
        raise InputError('A [stream] is for a run with no end. Set rounds = "none".')
    if real and not settings.rounds:
        raise InputError("Only the simulator can finish a run with no end. Leave out --real.")


def _naming_variant(scenario: Scenario, name: str) -> AbstractContextManager[None]:
    return naming(f"Variant {name!r}") if scenario.is_given("variants") else nullcontext()


def _federation(scenario: Scenario, settings: Settings) -> Federation:
    """The scenario's federation, which waits only for the devices that are there at first."""
    federation, fleet = Federation.named(settings), members(scenario.devices)
    present = sum(fleet[index].kind.is_online_at(0) for index in scenario.initial_devices())
    if scenario.stream:
        federation = scenario.stream.streamed(federation, [kind.name for _, kind in fleet])
    return replace(federation, settings=revised(federation.settings, clients=present or 1))
