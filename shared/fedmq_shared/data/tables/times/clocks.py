"""Times of day in columns of their own: digits such as 143000, and AM or PM."""

import re
from functools import partial

import numpy as np

from fedmq_shared.data.notices import log
from fedmq_shared.data.tables.grids.grid import Grid
from fedmq_shared.data.tables.times.dates import DAY
from fedmq_shared.data.tables.times.stretches import is_even, runs_on, runs_one_way
from fedmq_shared.tensors.packing import Array

_AM, _PM = r"(?<![a-z])a\.? ?m\b\.?|上午|午前|오전", r"(?<![a-z])p\.? ?m\b\.?|下午|午後|오후"
HALVES = rf"(?i)^({_AM}|{_PM})$"
# such as 14.30.00, 143000Z, PT14H30M or 2 PM
_MARKED = r"(?i)^(?:PT|T(?=.{4}))?(\d\d?)[-._h]?(\d\d)?[-._m]?(\d\d)?(?:[sz]| ?[ap]\.?m\.?)?$"
_NOON, _ONE_PM = 12 * 3600, 13 * 3600
_DAY_LENGTHS = 1, 24, 1440, DAY, 1000 * DAY


def in_24_hours(grid: Grid, times: Array, names: list[str]) -> Array:
    """Times from a 12-hour clock, if one of the columns `names` says AM or PM."""
    for column in (grid[name] for name in names):
        if column.looks_like(f"(?i){_AM}|{_PM}").mean() > 0.5 and np.nanmax(times % DAY) < _ONE_PM:
            moved = times + _NOON * (column.looks_like(f"(?i){_PM}") - times % DAY // _NOON)
            if (np.diff(times) < 0).any() or not (np.diff(moved) < 0).any():  # or it is a shift
                return np.asarray(moved)
    return times


def across_days(grid: Grid, clock: Array, names: set[str]) -> tuple[set[str], Array]:
    """Counts the days by the midnights, or by a column of Excel's that changes only at those."""
    steps = np.diff(clock, prepend=clock[0])
    for name in (name for name in sorted(names) if 36500 < grid[name].rough[0] < 74000):
        rises = np.diff(days := grid[name].rough, prepend=days[0])
        if (np.sign(rises) * steps < -DAY / 4).sum() > 0.6 * np.count_nonzero(rises):
            return {name}, clock + DAY * (days - 25569)
    midnights = np.where((np.abs(steps) > 0.8 * DAY) & runs_one_way(clock), steps, 0)
    return set(), clock - DAY * np.cumsum(np.sign(midnights))


def from_digits(clock: Array, least: float = 0) -> Array:
    """Seconds from 14, 14.30, 1430, 143000 or 143000250, with NaN where digits make no time."""
    most = max(least, np.quantile(np.nan_to_num(clock), 0.99))
    scale = next((each for each in (1e4, 100, 1, 0.01, 0.001) if most * each <= 240_000), np.nan)
    hours, rest = np.divmod(np.round(clock * scale, 3), 10_000)
    is_time = (hours >= 0) & (hours <= 24) & (rest < 6000) & (rest % 100 < 60)
    return np.where(is_time, 3600 * hours + 60 * (rest // 100) + rest % 100, np.nan)


def time_of_day(
    grid: Grid, name: str, days: Array | None, halves: list[str], *, is_named: bool
) -> Array | None:
    """The seconds since midnight, if a column's digits are a clock's and not a measurement's."""
    column, starts = grid[name], 0 if days is None else days
    if not (column.is_numeric or column.looks_like(_MARKED).mean() > 0.9):
        return None
    unmarked = partial(re.sub, _MARKED, lambda parts: "".join(parts.groups("00")))
    values = column.rough if column.is_numeric else column.mapped(unmarked).floats
    may_run = days is not None or runs_one_way(values[:10_000])
    if not may_run or len(levels := np.unique(values[np.isfinite(values)])) < 2:
        return None
    least = 2401 if column.looks_like(r"^\d{6}").any() or not column.is_numeric else 0
    are_digits = np.isfinite(from_digits(levels, least)).mean() > 0.98
    if is_named and days is not None:
        length = next((n for n in _DAY_LENGTHS if 0.9 * n < levels[-1] <= n), DAY)
        if levels[-1] <= length and not (are_digits and (values % 1 != 0.5).all()):
            return np.asarray(values * DAY / length)
    if not are_digits:
        return None
    seconds = in_24_hours(grid, from_digits(values, least), [name, *halves])
    if is_named and days is not None:
        return seconds
    moments = np.unique(times := starts + seconds)
    if not runs_on(times) or len(moments) < 2 * len(np.unique(starts)) or levels[-1] < 100:
        return None
    ticks = np.unique(np.floor(seconds[np.isfinite(seconds)]))
    ticks /= next(unit for unit in (3600, 60, 1) if not (ticks % unit).any())
    is_varied = len(np.unique(ticks % 60)) >= 20  # no measurement then avoids 60 to 99 by chance
    if len(ticks) > 3 and np.ptp(ticks[1:-1]) > 60 and (is_varied or is_even(moments)):
        return seconds
    if days is None or not is_even(moments if len(ticks) == 24 else times):
        return None
    if len(moments) == len(levels) and column.is_numeric:
        note = "%s: %s is read as a time of day. If it is a measurement, name it in --features."
        log.warning(note, grid.path.name, name)
    return seconds
