"""Reads one table, as its label, features, times and series."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedmq_shared.config.settings import Data
from fedmq_shared.data.notices import log
from fedmq_shared.data.tables.columns import features, labels, long_form, repeats
from fedmq_shared.data.tables.columns.glitches import glitches
from fedmq_shared.data.tables.formats.cells import Cells
from fedmq_shared.data.tables.formats.damage import NoLabels, is_accident, left_out
from fedmq_shared.data.tables.formats.objects import TOPIC
from fedmq_shared.data.tables.grids.grid import Grid
from fedmq_shared.data.tables.grids.layout import read_grid
from fedmq_shared.data.tables.times.detection import Times, read_times
from fedmq_shared.data.tables.times.stretches import told_apart
from fedmq_shared.tensors.packing import Array

_LARGEST_INPUT = 1e12  # a glitch's square must fit in 32 bits


@dataclass(frozen=True)
class Table:
    """One file's rows, as features, labels, times and series."""

    path: Path
    features: dict[str, Array]
    categories: tuple[str, ...]
    """The columns of words. Each has a feature `column=word` for each of its words."""
    glitches: dict[str, Array]
    """The mask of each measurement's glitches, which `features` still holds."""
    empty: tuple[str, ...]
    """The columns that are left out since they hold no reading."""
    label: str
    labels: Cells | Array | None
    has_label: Array
    """A row without one has a stand-in in `labels`. It may be an input, but not a target."""
    groups: Cells | None
    series: Array
    """A number for each row, which is the same for the rows of one meter, room or topic."""
    times: Times
    written_times: dict[str, Cells]
    is_series: bool
    lines: Array
    keys: Array
    """A hash that stays with each row wherever the row moves, if it is `keyed`."""
    contents: Array
    """Likewise, a hash of what each row says, apart from its time and its number."""


def read_table(
    path: Path, settings: Data, *, labelled: bool, keyed: bool = False, growing: bool = False
) -> Table:
    """Reads the features that the settings name, or else all measurements."""
    grid = wide_grid(path, settings, labelled=labelled, growing=growing)
    names = settings.features
    if growing and not labelled:  # a sensor that has fallen silent must not end the predictions
        names = tuple(n for n in names if grid.match(n) or grid.match(n.partition("=")[0])) or names
    label = labels.label_column(grid) if labelled else ""
    grid = _readings(grid, label or next(iter(names), ""), label)
    grid, group = _with_devices(grid, needed=labelled)
    has_label = labels.labelled_rows(grid, label) if label else np.ones(len(grid.lines), bool)
    if not settings.has_windows:
        grid, has_label = grid.filter(has_label), has_label[has_label]
    chosen, found, times = features.sorted_columns(grid, names, label, group)
    values = features.read_features(grid, chosen)
    contents = np.zeros(0, np.uint64)
    if labelled and (keyed or (not (np.diff(times.values) > 0).all() and times.columns)):
        aside = {*times.columns, *(name for name in found if found[name] == features.ROW_NUMBER)}
        contents = repeats.hashes(grid, grid.columns.keys() - aside, by_value=True)
        devices = repeats.hashes(grid, [group, TOPIC])
        kept = repeats.once_each(grid, times, contents, devices, values.values())
        left_out(path, grid.lines[~kept].tolist(), "copies of earlier rows")
        grid, has_label, contents = grid.filter(kept), has_label[kept], contents[kept]
        values = {name: each[kept] for name, each in values.items()}
        times = times._replace(values=times.values[kept])
    targets = labels.read_labels(grid, label, has_label) if label else None
    features.report(grid, chosen, found)
    measured = {name: values[name] for name, is_category in chosen.values() if not is_category}
    label_name = chosen[label].name if label in chosen else label
    numbers = {label_name: targets} if isinstance(targets, np.ndarray) else {}
    far = glitches(path, measured | numbers)
    if numbers:
        has_label = has_label & ~np.isnan(numbers[label_name])
    if label and label_name in far and settings.task != "anomaly":
        has_label = has_label & ~far[label_name]
    if not has_label.any():
        raise NoLabels(f"{path} has no reading of {label!r}. Check the sensor, or --label.")
    far = {name: mask for name, mask in far.items() if name in measured}
    for name, mask in far.items():
        values[name] = values[name].clip(-_LARGEST_INPUT, _LARGEST_INPUT)
        measured[name] = np.where(mask, np.nan, measured[name])
    series = labels.coded(grid[group]).codes if group else np.zeros(len(grid.lines), int)
    hours = (each.rough for name, each in grid.columns.items() if features.is_cyclic(name, each))
    is_series = settings.has_windows or bool(times.columns) or features.ROW_NUMBER in found.values()
    return Table(
        path,
        {name: column.astype(np.float32) for name, column in values.items()},
        tuple(name for name, is_category in chosen.values() if is_category),
        far,
        tuple(name for name, kind in found.items() if kind == features.EMPTY),
        label_name,
        None if targets is None else labels.with_stand_ins(targets, has_label),
        has_label,
        grid[group] if group else None,
        _series(grid, series, times.values, found, measured) if settings.has_windows else series,
        times,
        {name: column for name, column in grid.columns.items() if name in times.columns},
        is_series or any(map(features.counts, hours)),
        grid.lines,
        repeats.row_keys(grid, "" if settings.horizon else label) if keyed else contents[:0],
        contents,
    )


def wide_grid(path: Path, settings: Data, *, labelled: bool, growing: bool) -> Grid:
    """The file's cells, with a column for each measurement even if it has a row for each."""
    named = [*([settings.label] if labelled and settings.label else []), *settings.features]
    grid = read_grid(path, settings, named, growing=growing)
    names = long_form.name_column(grid, named)
    return long_form.widened(grid, names) if names else grid


def _readings(grid: Grid, needed: str, label: str) -> Grid:
    """Without the messages that hold no measurement, or whose topic never has what is `needed`."""
    if not grid.has_keys:
        return grid
    times, kept = read_times(grid, (label,), "day-first"), np.zeros(len(grid.lines), bool)
    for name, column in grid.columns.items():
        if column.is_numeric and name not in times.columns:
            kept |= column.looks_like(r"\d") | (column.no_reading & column.filled())
    if TOPIC in grid.columns and (name := grid.match(needed)):
        topics = grid[TOPIC].codes
        kept &= np.isin(topics, topics[grid[name].filled() & kept])
    if not kept.any():
        return grid
    left_out(grid.path, grid.lines[~kept].tolist(), "status messages")
    return grid.filter(kept)


def _with_devices(grid: Grid, *, needed: bool) -> tuple[Grid, str]:
    """The table without the few rows that name no device, and the column of --group."""
    if not (wanted := grid.settings.group) or not (needed or grid.match(wanted)):
        if wanted:
            log.warning("%s has no column %r, so it is one device.", grid.path.name, wanted)
        return grid, ""
    group = grid.find(wanted, "--group")
    nameless = ~grid[group].filled()
    if not is_accident(nameless.sum(), len(nameless), growing=grid.growing):
        raise grid.fault(group, nameless, "names no device. Fill the cell in.")
    left_out(grid.path, grid.lines[nameless].tolist(), "rows that name no device")
    return grid.filter(~nameless), group


def _series(
    grid: Grid, groups: Array, times: Array, found: features.Kinds, measured: dict[str, Array]
) -> Array:
    """Each row's series: its group, divided by topic and by any column that tells meters apart."""
    if grid.has_keys and TOPIC in grid.columns:
        groups = groups * len(grid[TOPIC].texts) + labels.coded(grid[TOPIC]).codes

    def may_name_series(name: str) -> bool:
        if found[name]:
            return found[name] in (features.IDENTIFIER, features.TEXT)
        return not ((grid[name].rough % 1).any() or features.is_cyclic(name, grid[name]))

    others: dict[str, Cells] = {name: grid[name] for name in filter(may_name_series, found)}
    return told_apart(grid.path, groups, times, others, measured)
