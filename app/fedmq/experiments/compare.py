"""Runs variants of the settings over several seeds, and keeps each run for the next time.

The roles are imported late, so that a study on a cluster does not wait for PyTorch to load.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field

from fedmq.experiments.input_record import InputRecord
from fedmq.experiments.old_defaults import with_defaults_of, with_stored_defaults
from fedmq.experiments.variants import Variant, check_outputs, keys_set_by, naming, unique_names
from fedmq.reporting.progress import quietly
from fedmq.runtime.results.result import read_summary
from fedmq_aggregator.records import simulated_run_id
from fedmq_aggregator.storage import database
from fedmq_shared.config.checking import checked, shown
from fedmq_shared.config.fleet import located
from fedmq_shared.config.loading import resolve, revised
from fedmq_shared.config.presets import HAND_TUNED
from fedmq_shared.config.roles import AGGREGATOR, warn_of_unused
from fedmq_shared.config.settings import Group, Settings, Watching
from fedmq_shared.config.settings.fields import Fleet
from fedmq_shared.config.stored import upgraded
from fedmq_shared.config.toml_files import read_toml
from fedmq_shared.errors import InputError
from fedmq_shared.storage.durable import replacing

if TYPE_CHECKING:
    from fedmq.local.federation import Federation

log = logging.getLogger("fedmq")

TABLE, CSV, PLOT = "table.md", "table.csv", "accuracy.png"
STAMP = "finished.json"

Summary = dict[str, Any]
Results = dict[str, list[Summary]]


Seeds = Annotated[list[int], AfterValidator(lambda seeds: list(dict.fromkeys(seeds)))]
"""A seed that is named twice is one run, and must not narrow the spread."""


class Job(Variant):
    """Settings that every variant runs on, and the validation score that they are to reach."""

    target: float | None = None


class TunedVariant(Variant):
    """A variant, with further settings to try. The best of them is then added to its own."""

    trials: list[dict[str, Any]] = Field(default_factory=list)


class Comparison(Group):
    """The content of a comparison's TOML file."""

    seeds: Seeds = Field([0, 1, 2], min_length=1)
    settings: dict[str, Any] = Field(default_factory=dict)
    devices: Fleet = ()
    target: float | None = None
    tuning_seeds: Seeds = Field([100], min_length=1)
    jobs: Annotated[list[Job], AfterValidator(unique_names)] = Field(default_factory=list)
    variants: Annotated[list[TunedVariant], AfterValidator(unique_names)] = Field(min_length=1)

    @property
    def keys(self) -> set[str]:
        """The names of all the settings that it gives."""
        tried = (trial for variant in self.variants for trial in variant.trials)
        return keys_set_by(self.settings, [*self.jobs, *self.variants]).union(*tried)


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
    comparison = checked(Comparison, located(read_toml(file), file), file)
    if comparison.devices and "devices" in comparison.settings:
        raise InputError(f"{file} has [[devices]], and devices under [settings]. Keep one.")
    jobs = [job.settings for job in comparison.jobs]
    variants = [variant.settings for variant in comparison.variants]
    for settings in (comparison.settings, *jobs, *variants):
        settings.update(located(settings, file))
    is_tuned = any(variant.trials for variant in comparison.variants)
    if is_tuned and set(comparison.seeds) & set(comparison.tuning_seeds):
        raise InputError(f"{file} tunes on a seed that it reports. Give other tuning_seeds.")
    for key in sorted(comparison.keys & {"seed", "out"}):
        log.warning("The setting %r in %s is ignored: `seeds` and --out decide that.", key, file)
    return comparison


def run_comparison(
    comparison: Comparison, folder: Path, source: Path | None = None, venue: Venue = HERE
) -> Results:
    """The summaries of each variant's runs. `source` is the file that `comparison` came from."""
    plans = plans_of(comparison, folder, venue)
    runs = [run for plan in plans.values() for run in plan]
    check_outputs([folder / name for name in (TABLE, CSV, PLOT)], runs, source)
    return run_plans(plans, comparison, source, venue)


def plans_of(comparison: Comparison, folder: Path, venue: Venue) -> dict[str, list[Settings]]:
    """The settings of each variant's runs."""
    link = {"broker": venue.broker, "credentials": venue.credentials}
    link = {key: value for key, value in link.items() if value is not None}
    if link and venue.cluster is not None:
        raise InputError("--cluster simulates, and a broker leads to real devices. Choose one.")
    common = ({"devices": comparison.devices} if comparison.devices else {}) | comparison.settings
    plans = {}
    for variant in comparison.variants:
        given, home = common | variant.settings | link, folder / variant.name
        with naming(f"Variant {variant.name!r}"):
            plans[variant.name] = [
                resolve(given | {"seed": seed, "out": home / f"seed-{seed}"})
                for seed in comparison.seeds
            ]
            if link and plans[variant.name][0].rounds is None:
                raise InputError("On devices, a comparison needs runs that end. Set rounds.")
    return plans


def run_plans(
    plans: Mapping[str, Sequence[Settings]],
    comparison: Comparison,
    source: Path | None,
    venue: Venue,
) -> Results:
    """Carry out those of these runs that have not finished, and return the summaries of all."""
    runs = [run for plan in plans.values() for run in plan]
    check_outputs([], runs, source)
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
    awaited = settings.clients or sum(kind.count for kind in settings.devices) or None
    serve(with_stored_defaults(revised(settings, clients=awaited)))
    return settings


def _warn_of_testbed(comparison: Comparison, runs: Sequence[Settings]) -> None:
    """Point out what would make runs on real devices differ from what the file describes."""
    warn_of_unused(AGGREGATOR, runs[0], comparison.keys)
    stated = {key for run in runs for kind in run.devices for key in kind.model_fields_set}
    if idle := sorted(stated - {"name", "count", "watts"}):
        log.warning("Ignored, since real devices have their own: %s.", ", ".join(idle))
    if not all(run.clients or run.devices for run in runs):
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
        schedule = HAND_TUNED if settings.final_rate is None else {}
        settings = revised(settings, optimizer="sgd", **schedule)
    old, new = _fingerprint(stored), _fingerprint(settings)
    changed = [key for key in new if new[key] != old[key]]
    if changed == ["count_cap"] and stored.preset and not stored.is_given("aggregate"):
        # The first release, which had no `aggregate`, kept the cap under its presets.
        log.warning("%s capped the weight of large clients. Remove it to rerun it.", stamp.parent)
    elif changed:
        key = changed[0]
        raise InputError(
            f"{stamp.parent} was run with other settings: {key} was {shown(old[key])}, and is "
            f"now {shown(new[key])}. {fix}"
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
