"""Sorts a table's columns into label, group, features and what is left out, and says so."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from fedmq.data.records import Coded
from fedmq.data.tables.grid import Grid, read_grid
from fedmq.data.tables.numbers import NO_LABEL, Numbers
from fedmq_shared.errors import InputError
from fedmq_shared.schema import class_key, column_key
from fedmq_shared.settings import Settings
from fedmq_shared.tensors import Array

log = logging.getLogger("fedmq")

TIMESTAMP, ROW_NUMBER = "a timestamp", "a row number"
_USUAL_LABELS = ("label", "class", "target")
_TIME_NAME = re.compile(r"(unix|utc|local)?(date|time|datetime|timestamp|epoch|ts)(utc|m?s)?")
_COUNTER_NAME = re.compile(r"#|index|idx|row(name|number)?s?|seq|nr|unnamed:\d+")
_IDENTIFIER_NAME = re.compile(r"(^|[ _.-])(?i:id)$|[a-z]I[dD]$")
_DATE_OR_TIME = r"[0-9][-/.][0-9]{1,2}[-/.][0-9]|[0-9]:[0-9]{2}|[0-9]{1,2}[- ][A-Za-z]{3}"
_ISO_TIME = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9]{2}:[0-9:.]+Z?)?$"


@dataclass(frozen=True)
class Table:
    features: dict[str, Array]
    label: str
    labels: pl.Series | None
    """Text, with numbers spelled plainly."""
    groups: pl.Series | None
    lines: Array
    is_series: bool
    times: Array | None
    """The rank of each row in time, if the table's timestamps can be trusted to sort."""


def read_table(path: Path, settings: Settings, *, labelled: bool = True) -> Table:
    grid = read_grid(path)
    label = _label_column(grid, settings.label) if labelled else ""
    if label and (bare := grid.cells[label].str.to_lowercase().is_in(NO_LABEL)).any():
        log.warning("%s: rows with no %s, left out: %d.", path.name, label, bare.sum())
        grid = grid.filter(~bare)
    if grid.cells.is_empty():
        raise InputError(f"{path} has no row with a value for {label!r}. Check --label.")
    group = grid.find(settings.group, "--group") if settings.group else ""
    if group and (nameless := grid.cells[group] == "").any():
        raise grid.fault(group, nameless, "names no device. Fill the cell in.")
    numbers = Numbers(grid, settings.decimal)
    chosen = [grid.find(name, "--features") for name in settings.features]
    if label in chosen:
        raise InputError(f"{label!r} is the label, so it cannot be a feature. Mend --features.")
    left_out = {
        name: reason
        for name in grid.cells.columns
        if name not in (label, group, *chosen)
        and (reason := _reason_to_leave_out(name, grid.cells[name], numbers, bool(chosen)))
    }
    names = chosen or [n for n in grid.cells.columns if n not in (label, group, *left_out)]
    if not names:
        raise InputError(f"{path} has no measurements. Name some with --features: {grid.listing}.")
    features = {name: numbers.read(name).cast(pl.Float32).to_numpy() for name in names}
    _report(grid, features, left_out)
    stamps = (grid.cells[name] for name, reason in left_out.items() if reason == TIMESTAMP)
    return Table(
        features,
        label,
        _labels(grid, label, numbers, settings.label_kind) if label else None,
        grid.cells[group] if group else None,
        grid.lines.to_numpy(),
        bool({TIMESTAMP, ROW_NUMBER} & set(left_out.values())),
        next((s.rank("dense").to_numpy() for s in stamps if s.str.contains(_ISO_TIME).all()), None),
    )


def coded(texts: pl.Series) -> Coded:
    """Each name is spelled as it most often is."""
    counts = texts.alias("name").value_counts().sort("count", "name", descending=[True, False])
    names = counts["name"].to_list()
    return Coded.of(texts.cast(pl.Enum(names)).to_physical().to_numpy(), names)


def _label_column(grid: Grid, wanted: str | None) -> str:
    if wanted:
        return grid.find(wanted, "--label")
    usual = [name for name in grid.cells.columns if column_key(name) in _USUAL_LABELS]
    if len(usual) != 1:
        raise InputError(f"Name the label column of {grid.path} with --label: {grid.listing}.")
    return usual[0]


def _labels(grid: Grid, name: str, numbers: Numbers, kind: str | None) -> pl.Series:
    cells = grid.cells[name]
    measured = numbers.is_numeric(name) and cells.str.contains("[.,][0-9]*[1-9]").any()
    if kind != "number" and not (measured and kind is None):
        plain = cells.str.replace(r"^'?\+?(-?[0-9]+)([.,]0{0,2})?$", "$1")
        return plain.replace({n: class_key(n) for n in plain.unique() if re.match(r"\d+\.", n)})
    values = numbers.read(name)
    if values.has_nulls():
        raise grid.fault(name, values.is_null(), "is not a number. Mend or empty the cell.")
    return values.cast(pl.String).str.strip_suffix(".0")


def _reason_to_leave_out(name: str, cells: pl.Series, numbers: Numbers, chosen: bool) -> str | None:
    if numbers.is_empty(name):
        return "empty"
    if _TIME_NAME.fullmatch(re.sub(r"\W", "", column_key(name))):
        return TIMESTAMP
    if not numbers.is_numeric(name):
        if cells.str.contains(_DATE_OR_TIME).sum() > len(cells) / 2:
            return TIMESTAMP
        return "text"
    values = cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).to_numpy()
    steps = np.diff(values)
    if _COUNTER_NAME.fullmatch(column_key(name)) or (len(steps) > 3 and (steps == 1).mean() > 0.9):
        return ROW_NUMBER
    timely = "time" in name.lower() or "date" in name.lower() or (values > 1e9).all()
    if timely and len(steps) and (steps >= 0).mean() > 0.95 and steps.any():
        return TIMESTAMP
    if _IDENTIFIER_NAME.search(name) or name == "column 1":
        return "an identifier"
    return "not in --features" if chosen else None


def _report(grid: Grid, features: dict[str, Array], left_out: dict[str, str]) -> None:
    file = grid.path.name
    log.info("%s: %d rows. Features: %s.", file, len(grid.cells), ", ".join(features))
    if left_out:
        reasons = ", ".join(f"{name} ({reason})" for name, reason in left_out.items())
        log.info("%s: left out: %s. --features overrides this.", file, reasons)
    empty = {name: int(np.isnan(values).sum()) for name, values in features.items()}
    if counts := ", ".join(f"{count} in {name}" for name, count in empty.items() if count):
        log.warning("%s: empty cells take their column's mean: %s.", file, counts)
