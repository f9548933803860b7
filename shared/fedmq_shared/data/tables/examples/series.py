"""Tables to examples: a row or a window each, in blocks that a split must keep whole."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

import numpy as np

from fedmq_shared.config.settings import Data
from fedmq_shared.data.notices import log
from fedmq_shared.data.records import Coded, Records, RowCounts
from fedmq_shared.data.tables.columns.labels import coded
from fedmq_shared.data.tables.columns.table import Table, read_table
from fedmq_shared.data.tables.examples.folder import combined, read_all
from fedmq_shared.data.tables.examples.windows import TOLERANCE, Stretch, paced, windows
from fedmq_shared.data.tables.times.stretches import by_code, filled_forward, in_time
from fedmq_shared.schema import Schema, category_of
from fedmq_shared.tensors.packing import Array

BLOCKS = 100
MIN_WINDOWS_IN_BLOCK = 3  # end to end
_FAR_SPREADS = 10


class Reading(NamedTuple):
    """The examples of growing tables, with the keys by which a later reading knows them."""

    records: Records
    keys: Array
    """The key of each example's last row."""
    row_keys: Array
    """The keys of all rows."""


def read_tables(
    source: Path, files: Sequence[Path], settings: Data, *, growing: bool, step: float | None = None
) -> Reading:
    """The examples in `files`. Each of several files is a device, unless --group names a column.

    If they are `growing`, a new row changes no window, since they are not cut into blocks. `step`
    is the time that a run's horizon counts in.
    """
    tables = read_all(files, settings, growing=growing)
    records, (numbers, times, has_label, keys) = combined(source, tables, settings)
    records = replace(records, row_counts=_row_counts(records, has_label))
    delay, with_gaps = max(table.times.delay for table in tables), settings.has_windows
    series = [in_time(rows, times, with_gaps=with_gaps, delay=delay) for rows in by_code(numbers)]
    in_seconds = all(table.times.are_seconds for table in tables)
    if settings.horizon and in_seconds and (steps := [each.step for each in series if each.step]):
        records = replace(records, step=step or median_high(steps))
    stretches = list(paced(str(source), series, records.horizon, records.step, all_rows=False))
    if gaps := sum(len(each.starts) for each in series):
        log.info("No example spans a gap in time, or a clock that steps back: %d.", gaps)
    if tables[0].is_series and not (growing or settings.horizon):
        length = max(len(records) // BLOCKS, MIN_WINDOWS_IN_BLOCK * (settings.window or 1))
        parts = (np.array_split(rows, max(1, len(rows) // length)) for rows, _ in stretches)
        stretches = [Stretch(block) for blocks in parts for block in blocks]
    cut, first, last = windows(records, stretches, has_label, settings, settings.window_stride)
    rows = np.concatenate([each.rows for each in stretches])
    cut = replace(cut, blocks=cut.blocks if tables[0].is_series else None)
    if settings.horizon:
        shares = np.zeros(len(records))  # where each row lies in its series
        for each in series:
            shares[each.rows] = np.arange(len(each.rows)) / len(each.rows)
        spans = np.column_stack([shares[rows[first]], shares[rows[last]]])
        cut = replace(cut, spans=spans, draws=1 - spans[:, ::-1])  # the latest are held out
    elif growing:
        cut = replace(cut, draws=_draws(keys[rows], last, settings.window or 1))
    if records.has_glitch is not None:
        counts = np.cumsum(np.insert(records.has_glitch[rows], 0, False))
        cut = replace(cut, has_glitch=counts[last + 1] > counts[first])
    kept = ~cut.has_glitch if growing and cut.has_glitch is not None else np.ones(len(cut), bool)
    if (latest := cut.last_values()) is not None:
        kept &= ~np.isnan(latest)  # a forecast has nothing to start from
    if cut.step:
        ahead = np.array([each.ahead for each in stretches])[cut.blocks]
        waited = (times[rows[last]] - times[rows[last - ahead]]) / cut.step
        kept &= ~(np.abs(waited - cut.horizon) > 0.5 + TOLERANCE * cut.horizon)  # the rate changed
    if kept.any() and not kept.all():
        cut, last = cut.subset(np.flatnonzero(kept)), last[kept]
    return Reading(cut, keys[rows[last]] if growing else keys, keys)


def _draws(keys: Array, last: Array, window: int) -> Array:
    """The least and the greatest draw of the rows in each window.

    A row's draw is uniform, and follows from its key and those of the few rows before it. It
    stays the same for two windows' length, so that whole windows fit into a held-out part.
    """
    reach = 1 if window == 1 else 2 * window
    own = np.concatenate([np.ones(reach - 1), keys / 2.0**64])
    draws = 1 - (1 - np.lib.stride_tricks.sliding_window_view(own, reach).min(1)) ** reach
    inside = np.lib.stride_tricks.sliding_window_view(draws, window)[last - window + 1]
    return np.column_stack([inside.min(1), inside.max(1)])


def _row_counts(records: Records, has_label: Array) -> RowCounts:
    labels, values = records.labels, records.values
    are_words = [bool(category_of(name, records.categories)) for name in records.columns]
    classes = labels[has_label].counts() if isinstance(labels, Coded) else np.zeros(0, int)
    filled = np.where(are_words, values == 1, ~np.isnan(values))
    return RowCounts(len(values), filled.sum(0), classes)


def read_unlabelled(file: Path, settings: Data, schema: Schema) -> tuple[Records, Array]:
    """An example for every row that ends a window, and that row's line."""
    table = read_table(file, settings, labelled=False)
    records, rows = inputs_in(table, settings, schema)
    return records, table.lines[rows]


def inputs_in(table: Table, settings: Data, schema: Schema) -> tuple[Records, Array]:
    """An example for every row that ends a window, and that row's number."""
    file, table = table.path, replace(table, glitches=_glitches_to(schema, table))
    records, (numbers, times, *_) = combined(file, [table], settings)
    if not settings.has_windows:
        return records, np.arange(len(records))
    if schema.has_earlier_rules:
        stretches = _as_earlier_rules(table, records, schema)
    else:
        series = [in_time(rows, times, delay=table.times.delay) for rows in by_code(numbers)]
        step = schema.step if table.times.are_seconds else None
        found = paced(str(file), series, schema.horizon, step, all_rows=True)
        stretches = [Stretch(rows) for rows, _ in found]
    records, _, last = windows(records, stretches, table.has_label, settings, 1)
    ends = np.concatenate([each.rows for each in stretches])[last]
    return records.subset(np.argsort(ends)), np.sort(ends)


def _glitches_to(schema: Schema, table: Table) -> dict[str, Array]:
    """Those that are far from what the model knows too. Among few rows, any jump looks like one."""
    names, found = list(table.glitches), {}
    for at, mean, spread in zip(schema.places_in(names), *schema.scaling(), strict=True):
        if at is not None and not schema.has_earlier_rules:
            is_far = np.abs(table.features[names[at]] - mean) > _FAR_SPREADS * spread
            found[names[at]] = table.glitches[names[at]] & is_far
    return found


def _as_earlier_rules(table: Table, records: Records, schema: Schema) -> list[Stretch]:
    """The rows as a model of an earlier release learned from them: sorted, and with no gaps."""
    order, times = np.arange(len(records)), table.times
    if schema.table_rules > 1 and np.nansum(np.sign(np.diff(times.values))) < 0:
        order = order[::-1]
    if times.form == "iso" or (times.form and schema.table_rules > 1):
        order = order[np.argsort(times.values[order], kind="stable")]
    groups = np.zeros_like(order) if table.groups is None else coded(table.groups).codes[order]
    runs = [order[places] for places in by_code(groups)]
    for rows in runs if schema.horizon else ():
        part = records.values[rows]
        records.values[rows] = np.take_along_axis(part, filled_forward(part), 0)
    for place, mean in zip(schema.places_in(records.columns), schema.mean, strict=True):
        if place is not None:
            np.nan_to_num(records.values[:, place], copy=False, nan=mean)
    return list(map(Stretch, runs))
