"""A comparison's results: what each run scored and cost, as Markdown, as CSV and as a plot."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fedmq.experiments.compare import (
    CSV,
    PLOT,
    TABLE,
    Summary,
    compute_seconds,
    total_bytes,
    uploads,
)
from fedmq.reporting import charts
from fedmq.reporting.scores import round_score, scores_of
from fedmq.reporting.tabulate import markdown, mean_and_std, save_csv
from fedmq_shared.storage.durable import replacing


class Row(NamedTuple):
    """The runs of one variant on one job."""

    variant: str
    runs: Sequence[Summary]
    clock: str = "simulated"
    target: float | None = None
    job: str = ""
    tuning: str = ""
    """What its trials chose."""


class _Column(NamedTuple):
    """A column of the Markdown table: which measure it shows, and how."""

    heading: str
    measure: str
    scale: float
    digits: int


_COLUMNS = (
    _Column("MB a round", "bytes_per_round", 1e-6, 4),
    _Column("uploads", "uploads", 1, 0),
    _Column("client compute a round, s", "compute_seconds_per_round", 1, 1),
    _Column("time, s", "seconds", 1, 0),
    _Column("joules", "joules", 1, 0),
    _Column("MB to target", "bytes_to_target", 1e-6, 2),
    _Column("joules to target", "joules_to_target", 1, 0),
    _Column("time to target, s", "seconds_to_target", 1, 0),
)


def _measures(run: Summary, target: float | None) -> dict[str, float | None]:
    rounds, scores = len(run["rounds"]), scores_of(run)
    measures = {
        "score": scores[0].value if scores else None,
        "baseline": scores[0].baseline if scores else None,
        "test_accuracy": run["test_accuracy"],
        "test_balanced_accuracy": run["test_balanced_accuracy"],
        "bytes_per_round": total_bytes(run) / rounds,
        "uploads": uploads(run),
        "compute_seconds_per_round": compute_seconds(run) / rounds,
        "seconds": run["seconds"],
        "joules": _total("joules", run["rounds"]),
    }
    until = [] if target is None else _rounds_to(target, run)
    return measures | {
        "bytes_to_target": _total("bytes", until),
        "joules_to_target": _total("joules", until),
        "seconds_to_target": until[-1]["seconds"] if until else None,
    }


def _total(key: str, rounds: Sequence[Mapping[str, Any]]) -> float | None:
    """None unless every round has it."""
    return sum(row[key] for row in rounds) if rounds and all(key in r for r in rounds) else None


def _rounds_to(target: float, run: Summary) -> list[dict[str, Any]]:
    """The rounds up to the first whose score meets the target; none if that never happens."""
    for count, row in enumerate(run["rounds"], 1):
        score = round_score(run, row)
        sign = -1 if score.kind == "error" else 1
        if score.value is not None and sign * score.value >= sign * target:
            return list(run["rounds"][:count])
    return []


def _samples(row: Row) -> dict[str, list[float]]:
    """The values of each measure, from the runs that have it."""
    measured = [_measures(run, row.target) for run in row.runs]
    return {key: [v for m in measured if (v := m[key]) is not None] for key in measured[0]}


def _score_cells(runs: Sequence[Summary]) -> dict[str, str]:
    """Each test score by its own name, or with none the best that there is, and its baseline."""
    cells = {}
    for place, scores in enumerate(zip(*map(scores_of, runs), strict=False)):
        first = scores[0]
        unit, scale, digits = (", %", 100, 2) if first.kind == "share" else ("", 1, 3)
        if first.data == "test" or not place:
            values = [scale * (score.value or 0) for score in scores]
            cells[f"{first.data} {first.name}{unit}"] = mean_and_std(values, digits)
        if first.baseline is not None and not place:
            baseline = statistics.fmean(scale * (score.baseline or 0) for score in scores)
            cells[f"{first.baseline_name}{unit}"] = f"{baseline:.{digits}f}"
    return cells


def _cells(row: Row) -> dict[str, str]:
    cells = {"job": row.job, "variant": row.variant} | _score_cells(row.runs)
    samples = _samples(row)
    for heading, measure, scale, digits in _COLUMNS:
        values = [scale * value for value in samples[measure]]
        if "joules" in measure and row.clock == "real":
            heading += ", estimated from stated watts"
        if values:
            if 0 < max(values) < 10**-digits:  # which would read as 0
                digits = 1 - math.floor(math.log10(max(values)))
            some = f" ({len(values)} of {len(row.runs)})" if len(values) < len(row.runs) else ""
            cells[heading] = mean_and_std(values, digits) + some
        elif row.target is not None and "target" in measure and not samples["seconds_to_target"]:
            cells[heading] = "never"
    return {key: cell for key, cell in (cells | {"tuned to": row.tuning}).items() if cell}


def table(rows: Sequence[Row]) -> str:
    """The rows as Markdown, without the columns that none of them has."""
    cells = list(map(_cells, rows))
    headings = dict.fromkeys((heading for row in cells for heading in row), "-")
    return markdown([headings | row for row in cells])


def _csv_row(row: Row) -> Mapping[str, Any]:
    first, samples = row.runs[0], _samples(row)
    score = next(iter(scores_of(first)), None)
    found = {
        "variant": row.variant,
        "seeds": len(row.runs),
        "score_name": score and f"{score.data} {score.name}",
        "baseline_name": score and score.baseline_name,
    }
    for measure, values in samples.items():
        found[f"{measure}_mean"] = statistics.fmean(values) if values else None
        found[f"{measure}_std"] = statistics.stdev(values) if len(values) > 1 else None
    return found | {
        "metric": first.get("test_metric") or first["metric"],  # what `test_accuracy` holds
        "seeds_at_target": None if row.target is None else len(samples["seconds_to_target"]),
        "joules_are_estimates": row.clock == "real",
        "job": row.job,
        "tuned_to": row.tuning,
    }


def write_table(rows: Sequence[Row], folder: Path) -> str:
    """Write the table as Markdown and as CSV. Returns the Markdown."""
    text = table(rows)
    with replacing(folder / TABLE) as file:
        file.write(text.encode())
    save_csv(map(_csv_row, rows), folder / CSV)
    return text


def write_plot(rows: Sequence[Row], folder: Path) -> None:
    curves = [charts.curve_of(row.variant, row.runs, row.clock) for row in rows]
    charts.save(charts.accuracy_figure(curves), folder / PLOT)
