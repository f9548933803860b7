"""Tables to examples: a row or a window each, in blocks that a split must keep whole."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedmq_shared.config.settings import Data
from fedmq_shared.data.notices import Notices, held, say_once
from fedmq_shared.data.records import Coded, Records, RowCounts, check_size
from fedmq_shared.data.tables.cells import Cells
from fedmq_shared.data.tables.columns import Table, read_table
from fedmq_shared.data.tables.labels import classes_or_numbers, coded
from fedmq_shared.data.tables.times import iso_ranks
from fedmq_shared.errors import InputError
from fedmq_shared.schema import Schema, all_columns, category_of, class_key, column_key
from fedmq_shared.tensors.packing import Array

BLOCKS = 100
MIN_WINDOWS_IN_BLOCK = 3  # end to end


class Reading(NamedTuple):
    """The examples of growing tables, with the keys by which a later reading knows them."""

    records: Records
    keys: Array
    """The key of each example's last row."""
    row_keys: Array
    """The keys of all rows."""


def read_tables(
    source: Path, files: Sequence[Path], settings: Data, *, labels_optional: bool
) -> Records:
    """The examples in `files`. Each of several files is a device, unless --group names a column."""
    tables = _tables(files, settings, labels_optional=labels_optional)
    return _examples(source, files, tables, settings, in_blocks=True)[0]


def read_growing(
    source: Path, files: Sequence[Path], settings: Data, *, labels_optional: bool, whole_lines: bool
) -> Reading:
    """As `read_tables`, but appending a row changes no window, since a device is one block."""
    tables = _tables(
        files, settings, labels_optional=labels_optional, growing=True, whole_lines=whole_lines
    )
    records, ends = _examples(source, files, tables, settings, in_blocks=False)
    keys = np.concatenate([table.keys for table in tables if table.keys is not None])
    return Reading(records, keys[ends], keys)


def _tables(
    files: Sequence[Path],
    settings: Data,
    *,
    labels_optional: bool,
    growing: bool = False,
    whole_lines: bool = False,
) -> list[Table]:
    """The tables in `files`, all with the features of the first."""
    labels_optional = labels_optional and not settings.horizon
    read = partial(
        read_table,
        labelled=True,
        labels_optional=labels_optional,
        growing=growing,
        whole_lines=whole_lines,
    )
    tables, features = [], settings.features
    notices: list[Notices] = [[] for _ in files]
    try:
        for file, own in zip(files, notices, strict=True):
            with held(own):
                tables.append(read(file, settings, features))
            features = (*tables[0].features, *(f"{name}=" for name in tables[0].categories))
    finally:
        say_once(notices)
    return tables


def _examples(
    source: Path, files: Sequence[Path], tables: Sequence[Table], settings: Data, *, in_blocks: bool
) -> tuple[Records, Array]:
    """The examples, and the row that ends each."""
    labels = [table.labels for table in tables if table.labels is not None]
    if 0 < len(labels) < len(tables):
        bare = next(f for f, table in zip(files, tables, strict=True) if table.labels is None)
        raise InputError(
            f"{bare} has no label, unlike other tables. Give all of them one, or none."
        )
    stems, lengths = _stems(source, files), [len(table.lines) for table in tables]
    is_split = sorted(stem.lower() for stem in stems) == ["test", "train"]
    if len(files) > 1 and not (settings.group or is_split):
        tables = [
            replace(table, groups=Cells.repeated(stem, len(table.lines)))
            for stem, table in zip(stems, tables, strict=True)
        ]
    names = [table.groups for table in tables if table.groups is not None]
    records = replace(
        _inputs(source, tables, settings),
        labels=classes_or_numbers(labels, settings.label_kind, is_forecast=bool(settings.horizon))
        if labels
        else None,
        label=tables[0].label,
        groups=coded(Cells.joined(names)) if names else None,
        for_testing=np.repeat([s.lower() == "test" for s in stems], lengths) if is_split else None,
    )
    has_label = np.concatenate([table.has_label for table in tables])
    records = replace(records, row_counts=_row_counts(records, has_label))
    if not (settings.window or settings.horizon or tables[0].is_series):
        return records, np.arange(len(records))
    starts = np.cumsum([0, *lengths])
    runs = [
        run
        for table, start in zip(tables, starts, strict=False)
        for run in _runs(table.order + start, records.groups)
    ]
    if settings.horizon:
        return _forecasts(records, runs, has_label, settings)
    if in_blocks:
        length = max(len(records) // BLOCKS, MIN_WINDOWS_IN_BLOCK * (settings.window or 1))
        runs = [block for run in runs for block in np.array_split(run, max(1, len(run) // length))]
    return _windows(records, runs, has_label, settings.window, settings.window_stride)


def _row_counts(records: Records, has_label: Array) -> RowCounts:
    are_words = [bool(category_of(name, records.categories)) for name in records.columns]
    filled = np.where(are_words, records.values == 1, ~np.isnan(records.values)).sum(0)
    labels = records.labels
    classes = labels[has_label].counts() if isinstance(labels, Coded) else np.zeros(0, int)
    return RowCounts(len(records), filled, classes)


def read_unlabelled(file: Path, settings: Data, schema: Schema) -> tuple[Records, Array]:
    """An example for every row that ends a window, and that row's line."""
    table = read_table(file, settings, settings.features, labelled=False)
    records = _inputs(file, [table], settings)
    order = table.order
    if schema.has_first_rules:  # the model learned from rows that only ISO times had sorted
        order = np.lexsort([table.lines, *iso_ranks(table.stamps)])
    runs = _runs(order, None if table.groups is None else coded(table.groups))
    if settings.horizon:
        _fill_forward(records.values, runs)
    if not settings.window:
        return records, table.lines
    records, ends = _windows(records, runs, table.has_label, settings.window, 1)
    order = np.argsort(ends)
    return records.subset(order), table.lines[ends[order]]


def _stems(source: Path, files: Sequence[Path]) -> list[str]:
    """The files' names, or their folders if that is what tells them apart."""
    stems = [file.name.removesuffix(".gz").rsplit(".", 1)[0] for file in files]
    if len(set(map(class_key, stems))) == len(stems):
        return stems
    folders = [file.parent.relative_to(source).as_posix() for file in files]
    return (
        folders if len(set(folders)) == len(files) else [str(f.relative_to(source)) for f in files]
    )


def _inputs(source: Path, tables: Sequence[Table], settings: Data) -> Records:
    """The tables' features, one under another. A word that a table lacks is 0 there."""
    categories = tables[0].categories
    columns = all_columns([list(table.features) for table in tables], categories)
    places = {column_key(name): place for place, name in enumerate(columns)}
    count, start = sum(len(table.lines) for table in tables), 0
    check_size(source, 4 * count * len(columns), "Name fewer columns with --features.")
    values = np.zeros((count, len(columns)), np.float32)
    for table in tables:
        for name, column in table.features.items():
            if column_key(name) not in places:
                raise InputError(
                    f"{name.partition('=')[0]!r} holds numbers in one table of {source}, and "
                    "words in another. If a word means no reading, name it with --missing."
                )
            values[start : start + len(column), places[column_key(name)]] = column
        start += len(table.lines)
    return Records(
        str(source),
        "table",
        values,
        None,
        columns,
        categories=categories,
        horizon=settings.horizon or 0,
    )


def _runs(order: Array, groups: Coded | None) -> list[Array]:
    """Splits rows that are in order of time into those of each device."""
    if groups is None:
        return [order]
    order = order[np.argsort(groups.codes[order], kind="stable")]
    return np.split(order, np.flatnonzero(np.diff(groups.codes[order])) + 1)


def _fill_forward(values: Array, runs: Sequence[Array]) -> Array:
    """Gives each empty cell its device's last reading. Returns how far back each row now goes."""
    ages = np.zeros(len(values), int)
    for run in runs:
        part = values[run]
        latest = np.maximum.accumulate(np.arange(len(run))[:, None] * ~np.isnan(part))
        values[run] = np.take_along_axis(part, latest, 0)
        back = np.arange(len(run))[:, None] - latest
        ages[run] = np.where(np.isnan(values[run]), 0, back).max(1, initial=0)
    return ages


def _forecasts(
    records: Records, runs: Sequence[Array], has_label: Array, settings: Data
) -> tuple[Records, Array]:
    """Windows that are labelled by the row --horizon rows after their last."""
    assert records.labels is not None
    ages = _fill_forward(records.values, runs)
    horizon, before = records.horizon, (settings.window or 1) - 1
    targets, can_end = np.arange(len(records)), np.zeros(len(records), bool)
    spans = np.zeros((len(records), 2))
    for run in runs:
        targets[run[:-horizon]] = run[horizon:]
        can_end[run[:-horizon]] = has_label[run[horizon:]]
        spans[run] = (np.arange(len(run))[:, None] + [-before, horizon]) / len(run)
    records = replace(records, labels=records.labels[targets], spans=spans)
    return _windows(records, runs, can_end, settings.window, settings.window_stride, ages)


def _windows(
    records: Records,
    blocks: Sequence[Array],
    can_end: Array,
    window: int | None,
    stride: int,
    ages: Array | None = None,
) -> tuple[Records, Array]:
    """The windows that lie within one block each, and the row that ends each window."""
    length, rows = window or 1, np.concatenate(blocks)
    stops = np.cumsum([len(block) for block in blocks])
    ends = []
    for block, stop in zip(blocks, stops, strict=True):
        possible = np.flatnonzero(can_end[block[length - 1 :]])
        _, first_in_stride = np.unique(possible // stride, return_index=True)
        ends.append(stop - len(block) + length - 1 + possible[first_in_stride])
    last = np.concatenate(ends)
    if not len(last):
        ahead = f" and a label {records.horizon} rows later" if records.horizon else ""
        flags = "--window or --horizon" if records.horizon else "--window"
        raise InputError(f"No device in {records.source} has {length} rows{ahead}. Lower {flags}.")
    size = len(last) * length * records.values[0].nbytes
    check_size(f"The windows of {records.source}", size, "Raise --stride, or use fewer rows.")
    cut = records.subset(rows[last])
    if window:
        views = np.lib.stride_tricks.sliding_window_view(records.values[rows], window, axis=0)
        cut = replace(cut, values=views[last - window + 1])
    numbers = np.repeat(np.arange(len(blocks)), [len(each) for each in ends])
    first = last - length + 1
    if ages is not None:
        first -= ages[rows[first]]
    repeats = _repeats(first, last + records.horizon)
    return replace(cut, blocks=numbers, repeats=repeats), rows[last]


def _repeats(first: Array, last: Array) -> Array:
    """The mask of the windows, from row `first` to `last`, that overlap an earlier unmasked one."""
    repeats, free_from = np.ones(len(first), bool), 0
    for index, (start, end) in enumerate(zip(first.tolist(), last.tolist(), strict=True)):
        if start >= free_from:
            repeats[index], free_from = False, end + 1
    return repeats
