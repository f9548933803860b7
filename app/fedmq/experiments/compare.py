"""Runs variants of the settings over several seeds, and tabulates and plots the results.

The roles are imported late, so that a study on a cluster does not wait for PyTorch to load.
"""

from __future__ import annotations

import json
import logging
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import Field

from fedmq.experiments.input_record import InputRecord
from fedmq.experiments.old_defaults import with_defaults_of, with_stored_defaults
from fedmq.experiments.variants import Variants, check_outputs, keys_set_by
from fedmq.reporting import charts
from fedmq.reporting.progress import quietly
from fedmq.reporting.tabulate import markdown, mean_and_std, save_csv
from fedmq.runtime.results.result import read_summary
from fedmq_aggregator.records import simulated_run_id
from fedmq_aggregator.storage import database
from fedmq_shared.config.checking import checked
from fedmq_shared.config.loading import resolve, revised
from fedmq_shared.config.roles import AGGREGATOR, warn_of_unused
from fedmq_shared.config.settings import Group, Settings, Watching
from fedmq_shared.config.stored import upgraded
from fedmq_shared.config.toml_files import read_toml
from fedmq_shared.errors import InputError
from fedmq_shared.storage import replacing

if TYPE_CHECKING:
    from fedmq.local.federation import Federation

log = logging.getLogger("fedmq")

TABLE, CSV, PLOT = "table.md", "table.csv", "accuracy.png"
STAMP = "finished.json"

Summary = dict[str, Any]
Results = dict[str, list[Summary]]


class Comparison(Group):
    """The content of a comparison's TOML file."""

    seeds: list[int] = Field([0, 1, 2], min_length=1)
    settings: dict[str, Any] = Field(default_factory=dict)
    variants: Variants


class Venue(NamedTuple):
    """Where the runs happen: on a Dask cluster, on devices behind a broker, or else here."""

    cluster: str | None = None
    broker: str | None = None
    credentials: Path | None = None

    @property
    def clock(self) -> str:
        return "simulated" if self.broker is None and self.credentials is None else "real"


HERE = Venue()


def load_comparison(file: Path) -> Comparison:
    """Read and check a comparison's TOML file."""
    comparison = checked(Comparison, read_toml(file), file)
    for key in sorted(keys_set_by(comparison.settings, comparison.variants) & {"seed", "out"}):
        log.warning("The setting %r in %s is ignored: `seeds` and --out decide that.", key, file)
    return comparison


def run_comparison(
    comparison: Comparison, folder: Path, source: Path | None = None, venue: Venue = HERE
) -> Results:
    """The summaries of each variant's runs. `source` is the file that `comparison` came from."""
    link = {"broker": venue.broker, "credentials": venue.credentials}
    link = {key: value for key, value in link.items() if value is not None}
    if link and venue.cluster is not None:
        raise InputError("--cluster simulates, and a broker leads to real devices. Choose one.")
    plans = {
        variant.name: [
            resolve(
                comparison.settings
                | variant.settings
                | link
                | {"seed": seed, "out": folder / variant.name / f"seed-{seed}"}
            )
            for seed in comparison.seeds
        ]
        for variant in comparison.variants
    }
    runs = list({run.out: run for plan in plans.values() for run in plan}.values())
    check_outputs([folder / name for name in (TABLE, CSV, PLOT)], runs, source)
    left = _left_to_do(runs, venue)
    if left and venue.clock == "real":
        _warn_of_testbed(comparison, left)
    for run in _carry_out(left, venue) if left else ():
        _mark_finished(run)
    return {name: list(map(_summary, plan)) for name, plan in plans.items()}


def summary_of(
    settings: Settings, build: Callable[[Settings], Federation] | None = None
) -> Summary:
    """The summary of a run, which is simulated or resumed unless it has finished already."""
    if _left_to_do([settings], HERE):
        _mark_finished(_simulated(settings, build))
    return _summary(settings)


def _carry_out(runs: Sequence[Settings], venue: Venue) -> Iterator[Settings]:
    """Yield each run as it finishes."""
    if venue.cluster is not None:
        from fedmq.cluster.study import simulate_all

        return simulate_all(runs, venue.cluster)
    return map(_served if venue.clock == "real" else _simulated, runs)


def _simulated(
    settings: Settings, build: Callable[[Settings], Federation] | None = None
) -> Settings:
    from fedmq.local.federation import Federation

    log.info("Running %s.", settings.out)
    with quietly():
        (build or Federation.named)(with_stored_defaults(settings)).simulate()
    return settings


def _served(settings: Settings) -> Settings:
    from fedmq.runtime.serving import serve

    log.info("Running %s.", settings.out)
    serve(with_stored_defaults(settings))
    return settings


def _warn_of_testbed(comparison: Comparison, runs: Sequence[Settings]) -> None:
    """Point out what would make runs on real devices differ from what the file describes."""
    warn_of_unused(AGGREGATOR, runs[0], keys_set_by(comparison.settings, comparison.variants))
    if not all(run.clients for run in runs):
        log.warning("Each run starts with the first device. Set `clients` to wait for all.")


def _summary(settings: Settings) -> Summary:
    assert settings.out
    return read_summary(settings.out)


def _mark_finished(settings: Settings) -> None:
    assert settings.out
    with replacing(settings.out / STAMP) as file:
        file.write(json.dumps(_fingerprint(settings)).encode())


def _left_to_do(runs: Sequence[Settings], venue: Venue) -> list[Settings]:
    """The runs that have not finished. The inputs of those that are new are recorded."""
    inputs = InputRecord()
    progress = [(run, _progress(run, venue, inputs)) for run in runs]
    for run, stage in progress:
        if stage == "new":
            inputs.write(run)
    return [run for run, stage in progress if stage != "finished"]


def _progress(
    run: Settings, venue: Venue, inputs: InputRecord
) -> Literal["new", "begun", "finished"]:
    """How far a run is. One with other settings or inputs, or on the other clock, is refused."""
    assert run.out
    stamp = run.out / STAMP
    if stamp.exists():
        _check_same_settings(stamp, run)
    clock = _clock_of(run.out, run.seed)
    if clock not in (None, venue.clock):
        raise InputError(f"{run.out} holds a {clock} run. Choose another --out.")
    if clock is None and not stamp.exists():
        return "new"
    last_written = stamp if stamp.exists() else run.out / database.FILE
    if changed := inputs.first_changed(run, last_written.stat().st_mtime):
        raise InputError(
            f"{changed} has changed since {run.out} was run. Choose another --out, or remove the "
            "folders of the runs that used it."
        )
    return "finished" if stamp.exists() else "begun"


def _clock_of(folder: Path, seed: int) -> str | None:
    """The clock of the run in `folder`, if one has begun there."""
    if not (folder / database.FILE).is_file():
        return None
    with database.Database(folder, read_only=True) as stored:
        run = stored.has_tables and stored.fact("run")
    if not run:
        return None
    begun_with = run["identity"].get("seed", seed)
    return "simulated" if run["id"] == simulated_run_id(begun_with).hex() else "real"


def _check_same_settings(stamp: Path, settings: Settings) -> None:
    """Refuse a finished run whose settings, as `stamp` records them, are not these."""
    fix = "Remove that folder, or choose another --out."
    try:
        # Parsed as settings, so that a setting that a later release adds makes no difference.
        written = dict(json.loads(stamp.read_bytes()))
        values, notice = upgraded(written, stamp)
        stored = Settings.model_validate(values)
    except (OSError, ValueError, TypeError):
        raise InputError(f"{stamp} is damaged, or from a later release. {fix}") from None
    if notice:
        log.warning("%s", notice)
    if "low_rank" not in written:  # format 1, which had other defaults
        settings = with_defaults_of(values, settings)
    if "optimizer" not in written and settings.optimizer == "auto":  # SGD was the only one
        settings = revised(settings, optimizer="sgd")
    old, new = _fingerprint(stored), _fingerprint(settings)
    changed = [key for key in new if new[key] != old[key]]
    if changed == ["count_cap"] and stored.preset and not stored.is_given("aggregate"):
        # The first release, which had no `aggregate`, kept the cap under its presets.
        log.warning("%s capped the weight of large clients. Remove it to rerun it.", stamp.parent)
    elif changed:
        key = changed[0]
        raise InputError(
            f"{stamp.parent} was run with other settings: {key} was {old[key]!r}, and is now "
            f"{new[key]!r}. {fix}"
        )


def _fingerprint(settings: Settings) -> dict[str, Any]:
    """The settings that affect the results. A broker's URL does not, and may hold a password."""
    where = {"out", "threads", "cluster", "broker", "credentials"}
    return settings.model_dump(mode="json", exclude={*where, *Watching.model_fields})


def total_bytes(run: Summary) -> int:
    return int(run["bytes_up"] + run["bytes_down"])


def uploads(run: Summary) -> int:
    return sum(len(row["uploads"]) for row in run["rounds"])


def compute_seconds(run: Summary) -> float:
    return float(sum(client["compute_seconds"] for client in run["clients"]))


def _measures(run: Summary) -> dict[str, float | None]:
    rounds = len(run["rounds"])
    return {
        "test_accuracy": run["test_accuracy"],
        "test_balanced_accuracy": run["test_balanced_accuracy"],
        "bytes_per_round": total_bytes(run) / rounds,
        "uploads": uploads(run),
        "compute_seconds_per_round": compute_seconds(run) / rounds,
        "seconds": run["seconds"],
    }


def _samples(runs: Sequence[Summary]) -> dict[str, list[float]]:
    """The values of each measure, from the runs that have it."""
    measured = [_measures(run) for run in runs]
    return {key: [v for m in measured if (v := m[key]) is not None] for key in measured[0]}


class _Column(NamedTuple):
    """A column of the Markdown table: which measure it shows, and how."""

    heading: str
    measure: str
    scale: float
    digits: int


def _columns(metric: str) -> list[_Column]:
    is_share = metric == "accuracy"
    return [
        _Column("test accuracy, %", "test_accuracy", 100, 2)
        if is_share
        else _Column(f"test {metric}", "test_accuracy", 1, 3),
        _Column("balanced test accuracy, %", "test_balanced_accuracy", 100, 2),
        _Column("MB a round", "bytes_per_round", 1e-6, 4),
        _Column("uploads", "uploads", 1, 0),
        _Column("client compute a round, s", "compute_seconds_per_round", 1, 1),
        _Column("time, s", "seconds", 1, 0),
    ]


def table(results: Results) -> str:
    """The results as Markdown, without the columns that no variant has."""
    rows = []
    for name, runs in results.items():
        samples, row = _samples(runs), {"variant": name}
        for heading, measure, scale, digits in _columns(runs[0]["metric"]):
            if values := samples[measure]:
                row[heading] = mean_and_std([scale * value for value in values], digits)
        rows.append(row)
    headings = dict.fromkeys((heading for row in rows for heading in row), "-")
    return markdown([headings | row for row in rows])


def _csv_row(name: str, runs: Sequence[Summary]) -> dict[str, Any]:
    row: dict[str, Any] = {"variant": name, "seeds": len(runs), "metric": runs[0]["metric"]}
    for measure, values in _samples(runs).items():
        row[f"{measure}_mean"] = statistics.fmean(values) if values else None
        row[f"{measure}_std"] = statistics.stdev(values) if len(values) > 1 else None
    return row


def write_results(results: Results, folder: Path, venue: Venue = HERE) -> str:
    """Write the table as Markdown and CSV, and the plot. Returns the Markdown."""
    text = table(results)
    with replacing(folder / TABLE) as file:
        file.write(text.encode())
    save_csv((_csv_row(name, runs) for name, runs in results.items()), folder / CSV)
    curves = []
    for name, runs in results.items():
        metric, rounds = runs[0]["metric"], [run["rounds"] for run in runs]
        curves.append(charts.Curve(name, rounds, metric, metric == "accuracy", venue.clock))
    charts.save(charts.accuracy_figure(curves), folder / PLOT)
    return text
