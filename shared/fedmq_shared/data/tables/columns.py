"""Sorts a table's columns into label, group, features and what is left out, and says so."""

import logging
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from fedmq_shared.config.settings import Data
from fedmq_shared.data.tables import long_form, times
from fedmq_shared.data.tables.categories import one_hot
from fedmq_shared.data.tables.cells import Cells
from fedmq_shared.data.tables.grid import MAX_DAMAGED, Grid, read_grid
from fedmq_shared.data.tables.labels import (
    USUAL_LABELS,
    as_floats,
    label_column,
    labelled_rows,
    read_labels,
)
from fedmq_shared.data.tables.missing import Missing, warn_of_sentinels
from fedmq_shared.data.tables.numbers import Numbers, has_units
from fedmq_shared.errors import InputError
from fedmq_shared.schema import column_key
from fedmq_shared.tensors.packing import Array

log = logging.getLogger("fedmq")

IDENTIFIER, TEXT = "an identifier", "text"
_TIMESTAMP, _ROW_NUMBER, _LIST = "a timestamp", "a row number", "a list"
_COUNTER_NAME = re.compile(r"#|index|idx|row(name|number)?s?|seq|nr|unnamed:\d+")
_SERIES_NAME = re.compile("table|series")
_IDENTIFIER_NAME = re.compile(r"(^|[ _.-])(?i:id)$|[a-z]I[dD]$")


@dataclass(frozen=True)
class Table:
    """One file's rows, as features, labels and groups."""

    features: dict[str, Array]
    categories: tuple[str, ...]
    """The columns of words. Each has a feature `column=word` for each of its words."""
    label: str
    labels: Cells | Array | None
    groups: Cells | None
    lines: Array
    is_series: bool
    order: Array
    """The row numbers in order of time, as far as that is known."""
    stamps: list[Cells]
    """The columns of times."""
    has_label: Array
    """A row without one has a stand-in in `labels`. It may be an input, but not a target."""
    keys: Array | None
    """In a growing table, a hash that stays with each row wherever the row moves."""


def read_table(
    path: Path,
    settings: Data,
    features: Sequence[str],
    *,
    labelled: bool,
    labels_optional: bool = False,
    growing: bool = False,
    whole_lines: bool = False,
) -> Table:
    """Reads the named `features`, or else all measurements."""
    missing = Missing(settings.missing)
    grid = wide_grid(
        path,
        settings,
        features,
        missing,
        labelled=labelled,
        growing=growing,
        whole_lines=whole_lines,
    )
    label = label_column(grid, settings.label, is_optional=labels_optional) if labelled else ""
    has_label = np.ones(len(grid.lines), bool)
    if label:
        are_kept = bool(settings.window or settings.horizon)
        has_label = labelled_rows(grid, label, missing, are_kept=are_kept)
        if not are_kept:
            grid, has_label = grid.filter(has_label), has_label[has_label]
    group = _group_column(grid, settings.group, needed=labelled)
    numbers = Numbers(grid, settings.decimal, missing)
    chosen = _chosen(grid, features, numbers)
    if not settings.horizon and any(each.column == label for each in chosen):
        raise InputError(
            f"{label!r} is the label, so it cannot be a feature. Take it out of --features, "
            "or forecast it with --horizon."
        )
    sorter = Sorter(grid, numbers, has_header=settings.header)
    taken = (label, group, *(each.column for each in chosen))
    left_out = {
        name: reason
        for name in grid.cells
        if name not in taken
        and (reason := sorter.reason_to_leave_out(name) or (chosen and "not in --features"))
    }
    if not chosen:
        names = [name for name in grid.cells if name not in (*taken, *left_out)]
        chosen = [_Feature(name, name) for name in names]
        if message := long_form.mixed_measurements(grid, [*taken, *names]):
            if not names:
                raise InputError(message)
            log.warning("%s", message)
    if label and settings.horizon and all(each.column != label for each in chosen):
        chosen.append(_Feature(label, label, not numbers.is_numeric(label)))
    if not chosen:
        raise InputError(f"{path} has no measurements. Name some with --features: {grid.listing}.")
    values = _read_features(grid, chosen, numbers, missing, MAX_DAMAGED * growing)
    keys = _row_keys(grid, "" if settings.horizon else label) if growing else None
    if not has_label.all():
        stand_ins = np.where(has_label, np.arange(len(has_label)), has_label.argmax())
        grid = replace(grid, cells=grid.cells | {label: grid.cells[label].take(stand_ins)})
        numbers = Numbers(grid, settings.decimal, missing)
    if label and not settings.label_kind and has_units(grid.cells[label]):
        problem = "is a number with text beside it. Remove the text, or add --label-kind class."
        raise grid.fault(label, has_label, problem)
    labels = read_labels(grid, label, numbers, settings.label_kind) if label else None
    _report(grid, chosen, values, left_out, is_forecast=bool(settings.horizon))
    measured = {each.name: values[each.name] for each in chosen if not each.is_category}
    label_name = next((each.name for each in chosen if each.column == label), label)
    if labels is not None:
        with np.errstate(over="ignore"):
            measured.setdefault(label_name, as_floats(labels)[has_label].astype(np.float32))
    warn_of_sentinels(path, measured)
    stamps = [grid.cells[name] for name, reason in left_out.items() if reason == _TIMESTAMP]
    return Table(
        values,
        tuple(each.name for each in chosen if each.is_category),
        label_name,
        labels,
        grid.cells[group] if group else None,
        grid.lines,
        sorter.is_series(left_out),
        sorter.order(stamps),
        stamps,
        has_label,
        keys,
    )


@dataclass(frozen=True)
class _Feature:
    """A column that is an input, and what the schema calls it."""

    name: str
    column: str
    is_category: bool = False


def wide_grid(
    path: Path,
    settings: Data,
    features: Sequence[str],
    missing: Missing,
    *,
    labelled: bool,
    growing: bool,
    whole_lines: bool,
) -> Grid:
    """The file's cells, with a column for each measurement even if it has a row for each."""
    named = [*([settings.label] if labelled and settings.label else []), *features]
    likely = [*named, *(name.partition("=")[0] for name in features), *USUAL_LABELS]
    grid = read_grid(
        path, likely if settings.header else None, growing=growing, whole_lines=whole_lines
    )
    unknown = [name for name in grid.rejoined(named) if not grid.match(name)]
    if names := long_form.name_column(grid, unknown):
        group = _group_column(grid, settings.group, needed=labelled)
        return long_form.widened(grid, names, group, Numbers(grid, settings.decimal, missing))
    return grid


def _group_column(grid: Grid, wanted: str | None, *, needed: bool) -> str:
    if not wanted:
        return ""
    if not needed and not grid.match(wanted):
        log.warning("%s has no column %r, so it is taken as one device.", grid.path.name, wanted)
        return ""
    group = grid.find(wanted, "--group")
    if (nameless := grid.cells[group].where(operator.not_)).any():
        raise grid.fault(group, nameless, "names no device. Fill the cell in.")
    return group


def _chosen(grid: Grid, names: Sequence[str], numbers: Numbers) -> list[_Feature]:
    """The features that `names` ask for. A schema asks for a category as `column=word`."""
    chosen: dict[str, _Feature] = {}
    for name in grid.rejoined(names):
        stems = (name[: sign.start()] for sign in re.finditer("=", name) if not grid.match(name))
        category = next(filter(grid.match, stems), None)
        asked = category or name
        column = grid.find(asked, "--features")
        is_words = not (numbers.is_numeric(column) or numbers.is_empty(column))
        if is_words and not category and times.is_timestamp(column, grid.cells[column], numbers):
            problem = "is a time, not a number. Leave the column out of --features."
            raise grid.fault(column, grid.cells[column].where(bool), problem)
        spelled = column if column_key(column) == column_key(asked) else asked
        first = chosen.setdefault(column, _Feature(spelled, column, bool(category) or is_words))
        if first.name != spelled:
            raise InputError(
                f"{grid.path} has only {column!r} for both {first.name!r} and {spelled!r}. "
                "Name the columns alike in every file."
            )
    return list(chosen.values())


def _read_features(
    grid: Grid, chosen: Sequence[_Feature], numbers: Numbers, missing: Missing, tolerance: float
) -> dict[str, Array]:
    values: dict[str, Array] = {}
    for each in chosen:
        if each.is_category:
            words = one_hot(grid, each.column, missing)
            values |= {f"{each.name}={word}": column for word, column in words.items()}
        else:
            values[each.name] = numbers.read(each.column, tolerance).astype(np.float32)
    return values


def _row_keys(grid: Grid, label: str) -> Array:
    """A hash of each row's filled cells but its label, and of how many rows above are the same."""
    keys = np.zeros(len(grid.lines), np.int64)
    for name in grid.cells.keys() - {label}:
        keys += grid.cells[name].computed(partial(_cell_key, column_key(name)), np.int64)
    order = np.argsort(keys, kind="stable")
    keys[order] += np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return keys


def _cell_key(column: str, cell: str) -> int:
    return hash(f"{column}={cell}") if cell else 0


class Sorter:
    """Tells the columns that are not measurements, and the order in time that they give."""

    def __init__(self, grid: Grid, numbers: Numbers, *, has_header: bool) -> None:
        self._cells = grid.cells
        self._length = len(grid.lines)
        self._numbers = numbers
        self._has_header = has_header
        self._parts = times.time_parts(grid.cells, numbers)

    def reason_to_leave_out(self, name: str) -> str | None:
        numbers = self._numbers
        if numbers.is_empty(name):
            return "empty"
        if name in self._parts.values():
            return None if name == self._parts.get("hour") else _TIMESTAMP
        if times.is_timestamp(name, self._cells[name], numbers):
            return _TIMESTAMP
        if not numbers.is_numeric(name):
            return TEXT
        values = numbers.roughly(name)
        if _COUNTER_NAME.fullmatch(column_key(name)):
            return _ROW_NUMBER
        if _counts_up(values) and not times.is_cyclic(name, values):
            return _ROW_NUMBER
        if times.is_clock(name, values):
            return _TIMESTAMP
        if is_identifier(name) or (name == "column 1" and self._has_header):
            return IDENTIFIER
        if _counts_up(values[::-1]) and not times.is_cyclic(name, values[::-1]):
            return _ROW_NUMBER
        if _SERIES_NAME.fullmatch(column_key(name)) and _numbers_series(values):
            return IDENTIFIER
        return _LIST if numbers.is_list(name) else None

    def is_series(self, left_out: Mapping[str, str]) -> bool:
        """Whether the rows follow one another in time, so that neighbours are alike."""
        if self._parts or {_TIMESTAMP, _ROW_NUMBER} & set(left_out.values()):
            return True
        numeric = filter(self._numbers.is_numeric, self._cells)
        columns = ((name, self._numbers.roughly(name)) for name in numeric)
        return any(_counts_up(values) and times.is_cyclic(name, values) for name, values in columns)

    def order(self, stamps: Sequence[Cells]) -> Array:
        """The row numbers by ISO time or by a time in parts, and else by the file's direction."""
        rows = np.arange(self._length)
        if times.is_newest_first(stamps):
            rows = -rows
        keys = [self._numbers.roughly(name) for name in self._parts.values()]
        return np.lexsort([rows, *reversed(times.iso_ranks(stamps) + keys)])


def is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER_NAME.search(name))


def _counts_up(values: Array) -> bool:
    return len(values) > 4 and bool((np.diff(values) == 1).mean() > 0.9)


def _numbers_series(values: Array) -> bool:
    """Whether these are the numbers 0, 1, 2 and so on, which a database gave its result's parts."""
    distinct = np.unique(values)
    return bool(distinct[0] in (0, 1) and (np.diff(distinct) == 1).all())


def _report(
    grid: Grid,
    chosen: Sequence[_Feature],
    values: Mapping[str, Array],
    left_out: Mapping[str, str],
    *,
    is_forecast: bool,
) -> None:
    file = grid.path.name
    names = (each.name + " (a category)" * each.is_category for each in chosen)
    log.info("%s: %d rows. Features: %s.", file, len(grid.lines), ", ".join(names))
    if left_out:
        log.info(
            "%s: left out: %s. --features can name any that holds numbers or a few words.",
            file,
            ", ".join(f"{name} ({reason})" for name, reason in left_out.items()),
        )
    for name in (name for name, reason in left_out.items() if reason == _LIST):
        log.warning(
            "%s: %s is left out, since %r looks like a list. If it is one number, add %s to "
            "--features.",
            *(file, name, max(grid.cells[name]), name),
            extra={"about": name},
        )
    for name in (name for name, reason in left_out.items() if reason == TEXT):
        if has_units(grid.cells[name]):
            log.warning(
                "%s: %s is left out, since its numbers have text beside them, as in %r. Remove "
                "the text to use it.",
                *(file, name, max(grid.cells[name])),
                extra={"about": name},
            )
    empty = {name: int(np.isnan(column).sum()) for name, column in values.items()}
    if counts := ", ".join(f"{count} in {name}" for name, count in empty.items() if count):
        filling = "the last reading" if is_forecast else "their column's mean"
        log.warning("%s: empty cells take %s: %s.", file, filling, counts)
