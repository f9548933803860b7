"""Series to examples: windows and forecasts that stay within a stretch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedmq_shared.config.settings import Data
from fedmq_shared.data.notices import log
from fedmq_shared.data.records import Records, check_size
from fedmq_shared.data.tables.formats.damage import TooFewRows
from fedmq_shared.data.tables.times.stretches import Series, filled_forward
from fedmq_shared.schema import fill_steps
from fedmq_shared.tensors.packing import Array

TOLERANCE = 0.15  # of a horizon, or of the time between rows


class Stretch(NamedTuple):
    """Rows that follow one another with no gap."""

    rows: Array
    ahead: int = 0
    """How many rows after a window's last its label lies."""


def paced(
    source: str, series: Sequence[Series], horizon: int, step: float | None, *, all_rows: bool
) -> Iterator[Stretch]:
    """Stretches in which a horizon is that many times `step`. A faster log gives each nth row."""
    for each in series:
        ratio = step / each.step if step and each.step else 1
        nth = max(1, round(ratio))
        ahead = horizon * ratio / nth
        if abs(ahead - round(ahead)) > TOLERANCE * ahead:
            log.warning(
                "%s: readings that are %g s apart are left out, as none lies %g s after another. "
                "Choose a --horizon that suits all logs, which counts steps of %g s.",
                *(source, each.step, horizon * (step or 0), step),
            )
            continue
        offsets = range(nth if all_rows else 1)
        for rows in np.split(each.rows, each.starts):
            yield from (Stretch(rows[at::nth], round(ahead)) for at in offsets)


def windows(
    records: Records, stretches: Sequence[Stretch], has_label: Array, settings: Data, stride: int
) -> tuple[Records, Array, Array]:
    """An example for each window, with the first and the last row that it is made of.

    The rows are given by their places in `stretches`, laid end to end.
    """
    length = settings.window or 1
    sizes = np.array([len(each.rows) for each in stretches], int)
    rows = np.concatenate([np.zeros(0, int), *(each.rows for each in stretches)])
    numbers = np.repeat(np.arange(len(sizes)), sizes)
    if not settings.has_windows:
        ends = np.flatnonzero(has_label.take(rows))
        return replace(records.subset(rows.take(ends)), blocks=numbers.take(ends)), ends, ends
    places = np.arange(len(rows)) - (np.cumsum(sizes) - sizes)[numbers]
    ahead = np.array([each.ahead for each in stretches], int)[numbers]
    ends = np.flatnonzero((places >= length - 1) & (places + ahead < sizes[numbers]))
    ends = ends[has_label[rows[ends + ahead[ends]]]]
    if not len(ends):
        later = f" and a label {records.horizon} rows later" if records.horizon else ""
        flags = "--window or --horizon" if records.horizon else "--window"
        problem = f"No device in {records.source} has {length} rows{later} with no gap in time."
        raise TooFewRows(f"{problem} Lower {flags}.")
    strides = ends - (places[ends] - length + 1) % stride
    ends = ends[np.diff(strides, prepend=-stride) != 0]
    size = len(ends) * length * records.values[0].nbytes
    check_size(f"The windows of {records.source}", size, "Raise --stride, or use fewer rows.")
    cut, first, last = records.subset(rows[ends]), ends - length + 1, ends + ahead[ends]
    values = records.values[rows]
    inputs = np.lib.stride_tricks.sliding_window_view(values, length, axis=0)[first]
    if records.horizon:
        inputs, first = _filled(inputs, values, first, places)
    labels = None if records.labels is None else records.labels[rows[last]]
    cut = replace(cut, values=inputs if settings.window else inputs[..., 0], labels=labels)
    return replace(cut, blocks=numbers[ends], repeats=_repeats(first, last)), first, last


def _filled(inputs: Array, values: Array, first: Array, places: Array) -> tuple[Array, Array]:
    """Windows filled as a deployed model fills them, and the first row that each then draws on.

    A column that is empty throughout a window takes its last reading in the stretch.
    """
    gappy = np.flatnonzero(np.isnan(inputs).any((1, 2)))
    part, start = inputs[gappy], first[gappy, None]
    for sources in fill_steps(inputs.shape[-1]):
        part = np.where(np.isnan(part), part[..., sources], part)
    latest = filled_forward(values)[first[gappy]]
    earlier = np.take_along_axis(values, latest, 0)
    is_used = np.isnan(part[..., 0]) & ~np.isnan(earlier) & (latest >= start - places[start])
    inputs[gappy] = np.where(is_used[..., None], earlier[..., None], part)
    first = first.copy()
    first[gappy] = np.where(is_used, latest, start).min(1)
    return inputs, first


def _repeats(first: Array, last: Array) -> Array:
    """The mask of the windows, from row `first` to `last`, that overlap an earlier unmasked one."""
    repeats, free_from = np.ones(len(first), bool), 0
    for index, (start, end) in enumerate(zip(first.tolist(), last.tolist(), strict=True)):
        if start >= free_from:
            repeats[index], free_from = False, end + 1
    return repeats
