"""Which columns of a table tell the time, and the time of each row."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from fedmq_shared.data.notices import log
from fedmq_shared.data.tables.formats.messages import RECEIVED
from fedmq_shared.data.tables.grids.grid import Grid
from fedmq_shared.data.tables.times.clocks import (
    HALVES,
    across_days,
    from_digits,
    in_24_hours,
    time_of_day,
)
from fedmq_shared.data.tables.times.dates import DAY, is_written_time, written
from fedmq_shared.data.tables.times.stretches import is_even, runs_on, runs_one_way
from fedmq_shared.schema import column_key
from fedmq_shared.tensors.packing import Array

_MAX_DELAY = 1  # as Wi-Fi or a busy device causes
_MAX_METERS = 8  # so few large numbers are more likely serial numbers than times
_CLOCK_ALONE = r"^\D*\d\d?[:h]\d\d[\d:.,]*\D*([-+][\d:]+)?$"
_COUNTS_TIME = re.compile(
    r".*(time|date).*|(unix|utc)?(epoch|ts|millis)(utc|m?s)?"
    r"|elapsed.*|ms|micros|sec(ond)?s|zeit"
)
_DAYS_TO_1970 = 25569, 719529, 2440587.5  # as Excel, MATLAB and astronomers count
_OF_A_DAY = {"hour", "minute", "second"}
_PARTS = {  # each part's usual names, and its greatest value
    "year": ("year|yr|yy|yyyy", 9999),
    "month": ("month|mon?|mm", 12),
    "day": ("day|dy|dd|doy|dayof(month|year)", 366),
    "hour": ("hour|hr|hh|hhmm|hourofday", 2400),
    "minute": ("minute|min|mn|mi|mm", 59),
    "second": ("second|sec|ss", 60),
}


class Times(NamedTuple):
    """A table's columns of times, and what they say together."""

    columns: Collection[str]
    values: Array
    """Each row's time, or NaN where it cannot be read."""
    are_seconds: bool = False
    """False for a count in an unknown unit, such as a device's uptime."""
    hour: str = ""
    """The one of `columns` that is a measurement too."""
    form: str = ""
    """`iso` or `parts` for the forms by which the rules of earlier releases sorted rows."""
    delay: float = 0
    """How many seconds late a time may be, since it is that of a message's arrival."""


def read_times(grid: Grid, taken: Collection[str], order: str | None = None) -> Times:
    """The times in the columns that are not `taken`. `order` stands in for --dates."""
    dates, clocks, counts, unread, unnamed = {}, {}, {}, {}, {}
    for name, column in grid.columns.items():
        if name not in taken and is_written_time(column):
            days, seconds = written(grid, name, grid.settings.dates or order)
            if np.isfinite(days).mean() > 0.5:
                dates[name] = days + np.nan_to_num(seconds)
                if (wrong := np.isnan(days) & column.filled()).any():
                    fault = grid.fault(name, wrong, "is no time, unlike the column's other cells.")
                    log.warning("%s Such rows take the time of the row above.", fault)
            elif column.looks_like(_CLOCK_ALONE).mean() > 0.5:
                clocks[name] = seconds
            elif not column.is_numeric:
                unread[name] = seconds
        if name not in taken and name not in dates and column.is_numeric:
            unix, is_named = _as_unix(column.rough), _COUNTS_TIME.fullmatch(column_key(name))
            if unix is not None and is_named:
                dates[name] = unix
            elif (
                unix is not None and len(column.texts) > _MAX_METERS and _may_be_times(column.rough)
            ):
                unnamed[name] = unix
            elif runs_on(column.rough) if is_named else name == "t" and is_even(column.rough):
                counts[name] = column.rough
    dates |= {name: each for name, each in unnamed.items() if _agrees(each, dates, clocks)}
    best = max(dates, key=lambda name: len(grid[name].texts), default="")
    is_by_day = bool(best) and not (np.diff(np.unique(dates[best])) < DAY - 3600).any()
    parts = _parts(grid, has_date=is_by_day)
    columns, hour = {*dates, *clocks, *counts, *unread, *parts.values()}, parts.get("hour", "")
    values = dates.get(best)
    if is_by_day and not parts.keys() >= {"year", "day"}:
        parts = {part: name for part, name in parts.items() if part in _OF_A_DAY}
    if parts and (is_by_day or not best):
        is_by_day, spread = True, _from_parts({part: grid[n].rough for part, n in parts.items()})
        values = spread + (dates[best] if parts.keys() <= _OF_A_DAY else 0)
    elif best and not is_by_day:
        parts, clocks = {}, {}
    halves = [name for name in grid.columns if grid[name].looks_like(HALVES).mean() > 0.5]
    for name in counts | grid.columns if is_by_day or not best else ():
        if not (hour or clocks or name in taken or name in dates or name in parts.values()):
            found = time_of_day(grid, name, values, halves, is_named=name in counts)
            clocks = {} if found is None else {name: found}
    if (unread := {n: unread[n] for n in unread if n not in clocks}) and values is None:
        note = "%s: the date in %r cannot be read, so a gap of days is not seen. Use ISO dates."
        log.warning(note, grid.path.name, grid[next(iter(unread))].at(0))
        clocks = clocks or unread
    if values is None and not clocks:
        return Times(columns, next(iter(counts.values()), np.full(len(grid.lines), np.nan)))
    clock = "" if hour else max(clocks, key=lambda name: len(grid[name].texts), default="")
    times = (0 if values is None else values) + clocks.get(clock, np.zeros(1))
    times = in_24_hours(grid, times, [*filter(None, [clock]), *halves])
    if values is None:
        day, times = across_days(grid, times, grid.columns.keys() - set(taken))
        columns |= day
    is_iso = best and not clock and grid[best].looks_like(r"^\d{4}-\d\d-\d\d([ T]\d\d:|$)").all()
    columns |= {*clocks, *halves} - set(taken)
    delay = _MAX_DELAY if (best or clock) == RECEIVED else 0
    return Times(columns, times, True, hour, "parts" if parts else "iso" if is_iso else "", delay)


def _as_unix(values: Array) -> Array | None:
    """Unix times, if these could be times of this century: yymmddHHMM[SS], days, or seconds."""
    usual = np.median(np.nan_to_num(values[:: 1 + len(values) // 1000]).clip(0, 1e19))
    if 2e9 < usual < 4e9 or 1e11 < usual < 4e11:  # below, a few Unix times may fit by chance
        digits = values.clip(0, 1e12) * (100 if usual < 4e9 else 1)
        parts = {part: digits // 100**at % 100 for at, part in enumerate(reversed(_PARTS))}
        pairs = np.column_stack(list(parts.values()))
        are_valid = (pairs >= (0, 0, 0, 1, 1, 0)) & (pairs <= (59, 59, 23, 31, 12, 99))
        if (are_valid.all(1) & (values == np.floor(values))).mean() > 0.98:
            return _from_parts(parts | {"year": 2000 + parts["year"]})
    for zero in (each for each in _DAYS_TO_1970 if 9.4e8 < DAY * (usual - each) < 4.2e9):
        # A meter's total may be as large, but it does not rise as evenly.
        seconds = np.round(DAY * (values.clip(0, 1e7) - zero))
        if np.nanmin(seconds) > 0 and (seconds % DAY > 0).any() and is_even(seconds, 0, 1.5):
            return np.asarray(seconds)
    units = (unit for unit in (1, 1e3, 1e6, 1e9) if 9.4e8 < usual / unit < 4.2e9)
    return next((values / unit for unit in units), None)


def _may_be_times(values: Array) -> bool:
    """The clocks of several devices in one table may differ a little, so far rows decide too."""
    is_drifting = len(values) >= 100 and runs_one_way(values[::10])
    return is_drifting or runs_one_way(values) or is_even(np.unique(values))


def _agrees(unix: Array, dates: dict[str, Array], clocks: dict[str, Array]) -> bool:
    """Whether numbers tell the time that other columns do, if any does. A counter does not."""
    if running := list(filter(runs_on, dates.values())):
        return any((np.abs(unix - each) < 2 * DAY).mean() > 0.5 for each in running)
    drifts = (np.diff(unix - each) % DAY for each in clocks.values())
    return not clocks or any((np.minimum(d, DAY - d) <= 60).mean() > 0.5 for d in drifts)


def _parts(grid: Grid, *, has_date: bool) -> dict[str, str]:
    """The column of each part of a time that is spread over several, from the year down."""
    found: dict[str, str] = {}
    keys = {name: re.sub(r"^#|\(\d\)$", "", column_key(name)) for name in grid.columns}
    for part, (pattern, greatest) in _PARTS.items():
        for name in (name for name, key in keys.items() if re.fullmatch(pattern, key)):
            values = grid[name].rough
            is_valid = (values >= 0) & (values <= greatest) & (values == np.floor(values))
            if is_valid.mean() > 0.95 and name not in found.values():
                found.setdefault(part, name)
    if "hour" not in found:
        found = {part: name for part, name in found.items() if part not in _OF_A_DAY}
    if len(found.keys() - _OF_A_DAY) > 1:
        return found
    return {p: found[p] for p in found if p in _OF_A_DAY and has_date}


def _from_parts(parts: dict[str, Array]) -> Array:
    """Seconds from the parts of a time. Without a day, they are counted from midnight."""
    seconds: Array = from_digits(parts.get("hour", np.zeros(1)))
    seconds += 60 * parts.get("minute", 0) + parts.get("second", 0)
    if parts.keys() <= _OF_A_DAY:
        return seconds
    months = 12 * (parts.get("year", 2000) - 1970) + parts.get("month", 1) - 1
    starts = np.nan_to_num(months).clip(-1e5, 1e5).astype(int).astype("M8[M]").astype("M8[s]")
    seconds = seconds + starts.astype(float) + DAY * (parts.get("day", 1) - 1)
    return np.where(np.isnan(months), np.nan, seconds)
