"""Several settings over several seeds, with a table and plots at the end."""

import json
import logging
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from fedmq import charts
from fedmq.federation import Federation
from fedmq.progress import quietly
from fedmq_aggregator import summary
from fedmq_shared import specs
from fedmq_shared.config import checked, read_toml, resolve
from fedmq_shared.errors import InputError
from fedmq_shared.files import replacing
from fedmq_shared.settings import Group, Settings

log = logging.getLogger("fedmq")

Summary = dict[str, Any]
Results = dict[str, list[Summary]]


class Variant(Group):
    name: specs.Name
    settings: dict[str, Any] = Field(default_factory=dict)


class Comparison(Group):
    seeds: list[int] = Field([0, 1, 2], min_length=1)
    settings: dict[str, Any] = Field(default_factory=dict)
    variants: list[Variant] = Field(min_length=1)


def load_comparison(file: Path) -> Comparison:
    return checked(Comparison, read_toml(file), file)


def run_comparison(comparison: Comparison, folder: Path) -> Results:
    plans = {
        variant.name: [
            resolve(
                comparison.settings
                | variant.settings
                | {"seed": seed, "out": folder / variant.name / f"seed-{seed}"}
            )
            for seed in comparison.seeds
        ]
        for variant in comparison.variants
    }
    return {name: [summary_of(settings) for settings in plan] for name, plan in plans.items()}


def summary_of(
    settings: Settings, build: Callable[[Settings], Federation] = Federation.named
) -> Summary:
    """From its folder if these very settings have finished there; else simulated, or resumed."""
    assert settings.out
    stamp, wanted = (
        settings.out / "finished.json",
        settings.model_dump_json(exclude={"out", "threads"}),
    )
    if not (stamp.exists() and stamp.read_text() == wanted):
        if stamp.exists():
            raise InputError(
                f"{settings.out} was run with other settings. Remove it, or choose another --out."
            )
        log.info("Running %s.", settings.out)
        with quietly():
            build(settings).simulate()
        with replacing(stamp) as file:
            file.write(wanted.encode())
    return dict(json.loads((settings.out / summary.FILE).read_text()))


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The mean, and the sample standard deviation if there is one."""
    mean = f"{statistics.fmean(values):.{digits}f}"
    return f"{mean} ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else mean


def markdown(rows: Sequence[Mapping[str, object]]) -> str:
    lines: list[list[object]] = [
        list(rows[0]),
        ["---"] * len(rows[0]),
        *(list(row.values()) for row in rows),
    ]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def total_bytes(run: Summary) -> int:
    return int(run["bytes_up"] + run["bytes_down"])


def uploads(run: Summary) -> int:
    return sum(len(row["uploads"]) for row in run["rounds"])


def compute_seconds(run: Summary) -> float:
    return float(sum(client["compute_seconds"] for client in run["clients"]))


def table(results: Results) -> str:
    return markdown(
        [
            {
                "variant": name,
                "test accuracy, %": spread([100 * run["test_accuracy"] for run in runs]),
                "MB a round": spread([total_bytes(r) / len(r["rounds"]) / 1e6 for r in runs], 4),
                "uploads": spread([uploads(run) for run in runs], 0),
                "client compute a round, s": spread(
                    [compute_seconds(run) / len(run["rounds"]) for run in runs], 1
                ),
                "time, s": spread([run["seconds"] for run in runs], 0),
            }
            for name, runs in results.items()
        ]
    )


def plot(results: Results, file: Path) -> None:
    """Accuracy against rounds, bytes and time: the mean over seeds, and their range."""
    sheet, grid = charts.figure(1, 3)
    for name, runs in results.items():
        series = {
            key: np.array([[row[key] for row in run["rounds"]] for run in runs], float)
            for key in ("round", "bytes", "seconds", "accuracy")
        }
        series["bytes"] = series["bytes"].cumsum(axis=1)
        accuracy = 100 * series["accuracy"]
        for axes, key in zip(grid[0], ("round", "bytes", "seconds"), strict=True):
            along = series[key].mean(axis=0)
            axes.plot(along, accuracy.mean(axis=0), label=name)
            axes.fill_between(along, accuracy.min(axis=0), accuracy.max(axis=0), alpha=0.2)
            axes.set(xlabel=key, xscale="log" if key == "bytes" else "linear")
    grid[0, 0].set_ylabel("validation accuracy, %")
    grid[0, 0].legend(frameon=False)
    sheet.savefig(file)
