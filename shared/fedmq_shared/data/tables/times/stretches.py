"""Puts a table's rows into series, each in order of time, and cuts those at gaps."""

import re
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedmq_shared.data.notices import log
from fedmq_shared.data.tables.formats.cells import Cells, ranks
from fedmq_shared.errors import InputError
from fedmq_shared.schema import column_key
from fedmq_shared.tensors.packing import Array

_STEADY_SHARE, _SHUFFLED_SHARE, _MANY_TIES = 0.75, 0.2, 0.2
_GAP, _JITTERY_GAP, _UNSTEADY_GAP = 1.5, 1.9, 10
# For a clock that shows seconds, minutes or days, the steps that it takes in a log with no gap:
# two if the log is a little slower than it ticks, and three over a weekend.
_SKIPS = {1.0: 2, 60.0: 2, 86400.0: 3}
_MIN_SERIES_ROWS, _MAX_CANDIDATES, _MIN_LEVELS = 5, 8, 10
_SERIES_NAME = re.compile(
    r"(device|sensor|meter|room|node|mote|station|site|topic|location|place|zone|unit|engine"
    r"|machine|ch|channel|probe|addr|address|slave)(name|no|nr|number|id)?"
)


class Series(NamedTuple):
    """The rows of one source of readings, in order of time."""

    rows: Array
    starts: Array
    """Where in `rows` a stretch begins, after a gap or a clock that stepped back."""
    step: float | None = None
    """The time from one row to the next, if that is steady."""


def by_code(codes: Array) -> list[Array]:
    """The row numbers that have each code."""
    order = np.argsort(codes.astype(np.min_scalar_type(codes.max())), kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)


def filled_forward(values: Array) -> Array:
    """For each cell, the row of the latest that is not NaN, or else 0."""
    rows = np.arange(len(values)).reshape(-1, *(1,) * (values.ndim - 1))
    return np.maximum.accumulate(np.where(np.isnan(values), 0, rows))


def runs_one_way(values: Array) -> bool:
    steps = np.diff(values)
    rises, falls = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    return bool(max(rises, falls) > 9 * min(rises, falls))


def runs_on(values: Array) -> bool:
    """Whether numbers run as a clock does: one way, or at even steps once they are sorted."""
    return runs_one_way(values) or is_even(values)


def is_even(values: Array, share: float = 0.2, slack: float = 0) -> bool:
    levels, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(levels) < 10 or (counts == counts.max()).mean() < 0.8:
        return False
    steps = np.diff(levels)
    return bool(np.isclose(steps, np.median(steps), share, slack).mean() > 0.8)


def in_time(rows: Array, times: Array, *, with_gaps: bool = True, delay: float = 0) -> Series:
    """The series of these rows. One that has no time stays behind the row above it.

    A pause of up to `delay` is no gap.
    """
    times = times[rows]
    if np.isnan(times).all():
        return Series(rows, np.zeros(0, int))
    if np.isnan(times).any():
        times = np.nan_to_num(times[filled_forward(times)], nan=times[np.isfinite(times).argmax()])
    order = _order(times)
    steps = np.diff(times[order])
    if not (with_gaps and (steps > 0).any()):
        return Series(rows[order], np.zeros(0, int))
    usual = float(np.quantile(steps[steps > 0], 0.5, method="lower"))
    is_even = (steps > 0) & (np.abs(steps - np.roll(steps, 1)) < 0.1 * steps)
    if (is_even | (np.abs(steps - usual) <= (_GAP - 1) * usual)).mean() < _STEADY_SHARE:
        # as in a log of changes
        longest = max(_UNSTEADY_GAP * np.quantile(steps[steps > 0], 0.9), delay)
        return Series(rows[order], np.flatnonzero((steps < 0) | (steps > longest)) + 1)
    if usual > 1:  # a reading that came twice counts once
        order, steps = order[np.insert(steps != 0, 0, True)], steps[steps != 0]
    jitter = 4 * np.median(np.abs(steps - usual))
    longest = max(np.clip(usual + jitter, _GAP * usual, _JITTERY_GAP * usual), delay)
    breaks, step = np.flatnonzero((steps < 0) | (steps > longest)), usual
    if usual in _SKIPS and _recur(skips := np.flatnonzero(steps == _SKIPS[usual] * usual)):
        breaks = np.setdiff1d(breaks, skips)
        step = usual if usual == 1 else 0  # a horizon then counts rows
    around = np.median(steps.take(breaks[:, None] + np.arange(-4, 5), mode="wrap"), 1)
    is_slower = (steps[breaks] > 0) & (steps[breaks] <= _GAP * around)  # the rate was changed
    return Series(rows[order], breaks[~is_slower] + 1, step or None)


def _recur(places: Array) -> bool:
    """Whether these come at about even distances, as rounding does and lost readings do not."""
    spaces = np.diff(places)
    return len(places) >= 10 and bool(np.quantile(spaces, 0.75) < 1.5 * np.quantile(spaces, 0.25))


def _order(times: Array) -> Array:
    """The rows sorted by time, unless that would interleave what a clock counted twice."""
    order, steps = np.arange(len(times)), np.diff(times)
    rises, falls = (steps > 0).sum(), (steps < 0).sum()
    if falls > rises:
        order, steps = order[::-1], -steps[::-1]
    if not (rises and falls):
        return order
    by_time = order[np.argsort(times[order], kind="stable")]
    close = 0.75 * np.median(steps[steps > 0])
    crowded = (np.diff(times[by_time]) < close).sum() - ((steps >= 0) & (steps < close)).sum()
    is_shuffled = min(rises, falls) > _SHUFFLED_SHARE * (rises + falls)
    return by_time if is_shuffled or crowded <= min(rises, falls) else order


def told_apart(
    path: Path, known: Array, times: Array, columns: dict[str, Cells], measured: dict[str, Array]
) -> Array:
    """Each row's series: its `known` one, divided by any of `columns` that tells several apart."""
    naming = [name for name in columns if _SERIES_NAME.fullmatch(column_key(name))]
    few = [n for n, c in columns.items() if 1 < len(c.texts) <= len(c) / _MIN_SERIES_ROWS]
    few = sorted(few, key=lambda name: (name in measured, len(columns[name].texts)))
    ties = _ties(known, times)
    for names in (each for n in (1, 2) for each in combinations(few[:_MAX_CANDIDATES], n)):
        codes = known
        for name in names:
            codes = codes.astype(np.int64) * len(columns[name].texts) + columns[name].codes
        are_blocks = names[0] in naming and np.count_nonzero(np.diff(codes)) < len(np.unique(codes))
        if ties > _MANY_TIES:
            are_few = len(np.unique(codes)) < 4 * len(np.unique(known)) / (1 - ties)
            is_telling = are_few and _ties(codes, times) < 0.1 * ties
        elif len(names) > 1 or (names[0] in measured and names[0] not in naming):
            continue
        elif names[0] in naming and (names[0] not in measured or are_blocks):
            is_telling = _is_steady(codes, times) or not _is_steady(known, times)
        else:
            is_telling = _take_turns(known, codes, times, measured.values())
        if is_telling:
            note = "%s: each %s is a series of its own. With --group %s, each is also a device."
            log.info(note, path.name, " and ".join(names), names[0])
            return np.unique(codes, return_inverse=True)[1]
    order = np.argsort(known, kind="stable")
    if (is_new := np.diff(times[order], prepend=np.nan) != 0).mean() < 1 - _MANY_TIES:
        places = ranks(np.cumsum(is_new))[np.argsort(order)]  # among neighbours of the same time
        if _take_turns(known, known * len(order) + places, times, measured.values()):
            raise InputError(
                f"{path} has unlike readings for the same times, and no column that tells whose "
                "each is. Add one, and name it with --group."
            )
    return known


def _is_steady(codes: Array, times: Array) -> bool:
    """Whether the rows of each code come at steady times. A few stray rows are no series."""
    parts = [rows for rows in by_code(codes) if len(rows) >= _MIN_SERIES_ROWS]
    if len(parts) < 2 and codes.min() < codes.max():
        return False
    return all(in_time(rows, times).step for rows in parts[:_MAX_CANDIDATES])


def _take_turns(known: Array, codes: Array, times: Array, measured: Iterable[Array]) -> bool:
    """Whether the codes alternate, and the rows of each are steadier or smoother than all are."""
    together, apart = (np.lexsort([times, each]) for each in (known, codes))
    if (np.diff(codes[together]) != 0).mean() < 0.2:
        return False
    all_steady, each_steady = _is_steady(known, times), _is_steady(codes, times)
    if all_steady and not each_steady:
        return False
    if each_steady and not all_steady and _ties(known, times) < _MANY_TIES:
        return True
    graded = (values for values in measured if len(np.unique(values)) > _MIN_LEVELS)
    share = 0.75 if each_steady else 0.5  # steady turns need less other evidence
    return any(_jumps(values[apart]) < share * _jumps(values[together]) for values in graded)


def _ties(codes: Array, times: Array) -> float:
    """The share of the rows that have the time of an earlier one with their code."""
    order = np.lexsort([times, codes])
    are_tied = (np.diff(codes[order]) == 0) & (np.diff(times[order]) == 0)
    return int(np.count_nonzero(are_tied)) / max(1, len(are_tied))


def _jumps(values: Array) -> float:
    return float(np.abs(np.diff(values[~np.isnan(values)])).sum())
