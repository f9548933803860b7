"""Where the benchmarks find their data and keep their runs."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedmq.experiments.compare import Summary, summary_of
from fedmq.local.federation import Federation
from fedmq.reporting.tabulate import mean_and_std
from fedmq_shared.config.loading import resolve
from fedmq_shared.config.settings import Settings

SKEWED_FASHION = {
    "dataset": "fashion-mnist",
    "samples": 12000,
    "model": "mlp",
    "clients": 20,
    "partition": "dirichlet:0.3",
    "rounds": 100,
}
NO_DATA = "Skipped: give --data the folder that docs/benchmarks.md describes."


@dataclass(frozen=True)
class Context:
    """Where the benchmarks find their data and keep their runs."""

    out: Path
    data_folders: Mapping[str, Path | None]

    def settings(self, **values: Any) -> Settings:
        return resolve({"data_dir": self.data_folders.get(values.get("dataset", "")), **values})

    def runs(
        self,
        name: str,
        seeds: Iterable[int],
        values: Mapping[str, Any],
        build: Callable[[Settings], Federation] = Federation.named,
    ) -> list[Summary]:
        return [
            summary_of(self.settings(**values, seed=s, out=self.out / name / f"seed-{s}"), build)
            for s in seeds
        ]


def test_accuracy(runs: Iterable[Summary]) -> str:
    return mean_and_std([100 * run["test_accuracy"] for run in runs])


def recent_accuracy(run: Summary) -> list[float]:
    """For each round, the mean validation accuracy of it and the four before; 0 until round 5."""
    accuracy = [row["accuracy"] for row in run["rounds"]]
    return [sum(accuracy[n - 5 : n]) / 5 if n >= 5 else 0 for n in range(1, len(accuracy) + 1)]


def rounds_until_near(run: Summary, reference: Summary) -> list[dict[str, Any]] | None:
    """The rounds until `run` is 1 point under where `reference` ends; None if it never is."""
    target = recent_accuracy(reference)[-1] - 0.01 - 1e-9
    reached = (n for n, accuracy in enumerate(recent_accuracy(run), 1) if accuracy >= target)
    count = next(reached, None)
    return list(run["rounds"][:count]) if count else None


def megabytes_until_near(run: Summary, reference: Summary) -> float:
    rounds = rounds_until_near(run, reference)
    return sum(row["bytes"] for row in rounds) / 1e6 if rounds else math.inf


def ratio(theirs: Iterable[float], ours: Iterable[float]) -> str:
    """Of the means."""
    return f"{statistics.fmean(theirs) / statistics.fmean(ours):.3g}"
