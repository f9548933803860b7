"""Which columns of a table tell the time, and the time of each row."""

import logging
import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from dateutil import parser

from fedmq_shared.data.tables.cells import Cells, text_of
from fedmq_shared.data.tables.grid import Grid
from fedmq_shared.data.tables.numbers import Numbers
from fedmq_shared.schema import column_key
from fedmq_shared.tensors.packing import Array

log = logging.getLogger("fedmq")

_DAY = 86400
_MAX_METERS = 8  # so few large numbers are more likely serial numbers than times
_MONTH = r"\b(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = rf"\d[-/.年]\d\d?[-/.月]\d|\d[-/. ]+{_MONTH}[-/., ]+\d|{_MONTH}\.? +\d\d?\w*,? \d"
_DATE_OR_TIME = rf"{_DATE}|\d:\d\d|^\d{{8}}[T_ -]\d|^\d{{4}}-(W?\d\d|\d{{3}})\b"
_CLOCK = re.compile(
    rb"(?:(?<!\d)(?=\d\d?[:h]\d)|^\d{8}[T_ -]?(?=(?:\d\d){2,3}\b|\d{4,6}Z)"
    rb"|^\d+[-./]\d+[-./]\d+[T_ ](?=\d\d?[-.]\d\d(?!:)))"
    rb"(?P<h>\d\d?)([-:.h]?)(?P<m>\d\d?)(?:\2(?P<s>\d\d?)(?:[.,:](?P<f>\d+))?)?"
)
_NUMBERED_DATE = re.compile(r"(?<![\d:])(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
_ASIDES = re.compile(  # brackets, names of zones, and the PM that has been counted already
    r"^\[|\]$|(?<=.)(\(.*?\)|\[.*\])|(?<=0)\s?(?i:[ap]\.?m\.?)| ?(GMT|UTC)| [A-Z]{1,3}T\b"
)
_CLOCK_ALONE = r"^\D*\d\d?[:h]\d\d[\d:.,]*\D*([-+][\d:]+)?$"
_ORDERS = {"day-first": (4, 3, 1), "month-first": (4, 1, 3), "year-first": (1, 3, 4)}
_COUNTS_TIME = re.compile(r".*(time|date).*|(unix|utc)?(epoch|ts|millis)(utc|m?s)?")
_PARTS = {  # each part's usual names, and its greatest value
    "year": ("year|yr|yy|yyyy", 9999),
    "month": ("month|mon?|mm", 12),
    "day": ("day|dy|dd|doy|dayof(month|year)", 366),
    "hour": ("hour|hr|hh|hourofday", 2400),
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


def read_times(grid: Grid, numbers: Numbers, order: str | None, taken: Collection[str]) -> Times:
    """The times in the columns that are not `taken`. `order` is that of --dates."""
    dates, clocks, counts, unread, unnamed = {}, {}, {}, {}, {}
    for name, cells in grid.cells.items():
        if name in taken:
            continue
        if is_written_time(cells):
            days, seconds = _written(grid, name, order)
            if np.isfinite(days).mean() > 0.5:
                dates[name] = days + np.nan_to_num(seconds)
                if (wrong := np.isnan(days) & cells.filled()).any():
                    fault = grid.fault(name, wrong, "is no time, unlike the column's other cells.")
                    log.warning("%s Such rows take the time of the row above.", fault)
            elif cells.looks_like(_CLOCK_ALONE).mean() > 0.5:
                clocks[name] = seconds
            elif not numbers.is_numeric(name):
                unread[name] = seconds
        if numbers.is_numeric(name) and name not in dates:
            values = numbers.roughly(name)
            unit, is_named = _unix_unit(values), _COUNTS_TIME.fullmatch(column_key(name))
            if unit and is_named:
                dates[name] = values / unit
            elif unit and _may_be_unix_times(cells, values):
                unnamed[name] = values / unit
            elif is_named and _runs_on(values):
                counts[name] = values
    dates |= {name: each for name, each in unnamed.items() if _agrees(each, dates, clocks)}
    best = max(dates, key=lambda name: len(grid.cells[name].texts), default="")
    is_by_day = bool(best) and not np.nansum(dates[best] % _DAY)
    parts = _parts(grid, numbers, has_date=is_by_day)
    columns = {*dates, *clocks, *counts, *unread, *parts.values()}
    if is_by_day and not clocks:
        clocks = {name: _from_digits(each) for name, each in counts.items() if each.max() < 240000}
    if unread and not (dates or parts):
        name = next(iter(unread))
        note = "%s: the date in %r cannot be read, so a gap of days is not seen. Use ISO dates."
        log.warning(note, grid.path.name, grid.cells[name].at(0))
        clocks = clocks or {name: unread[name]}
    clock = next(iter(clocks.values()), None)
    if (parts and not best) or (is_by_day and (parts or clocks)):
        values = _from_parts({part: numbers.roughly(name) for part, name in parts.items()})
        if not parts.keys() & {"year", "month"}:
            values = values + dates[best]
        if clock is not None and "hour" not in parts:
            values = values + clock
        return Times(columns, values, True, parts.get("hour", ""), "parts" if parts else "")
    if best:
        is_iso = grid.cells[best].looks_like(r"^\d{4}-\d\d-\d\d([ T]\d\d:|$)").all()
        return Times(columns, dates[best], True, parts.get("hour", ""), "iso" if is_iso else "")
    if clock is not None:
        steps = np.diff(clock, prepend=clock[0])
        midnights = np.where((np.abs(steps) > 0.8 * _DAY) & _runs_one_way(clock), steps, 0)
        return Times(columns, clock - _DAY * np.cumsum(np.sign(midnights)), True)
    return Times(columns, next(iter(counts.values()), np.full(len(grid.lines), np.nan)))


def is_written_time(cells: Cells) -> bool:
    """Whether most of a column's cells look like a date or a time of day."""
    is_compact = cells.looks_like(r"^\d{8}(\d\d){0,3}$")
    if is_compact.mean() > 0.5:
        return bool(
            re.match(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]", cells.at(int(is_compact.argmax())))
        )
    return bool(2 * cells.looks_like(_DATE_OR_TIME).sum() > cells.filled().sum())


def _written(grid: Grid, name: str, order: str | None) -> tuple[Array, Array]:
    """The start of each cell's day, and its time of day. Either is NaN where there is none."""
    cells = grid.cells[name]
    days, seconds = _without_clock(cells)
    numbered = next(filter(None, map(_NUMBERED_DATE.search, days.distinct)), None)
    orders = [order] if order else list(_ORDERS) if numbered else ["day-first"]
    readings = {each: np.array([_day(text, each) for text in days.distinct]) for each in orders}
    if len(orders) > 1:
        assert numbered
        # Days that follow no order and have no time of day, such as birthdays, are not a log's.
        by_row = (each[days.codes[cells.codes]] for each in readings.values())
        is_log = bool(np.isfinite(seconds).any()) or any(map(_runs_one_way, by_row))
        order = _likeliest(grid, name, readings, is_dotted=numbered[2] == ".", is_log=is_log)
    return readings[order or orders[0]][days.codes[cells.codes]], seconds[cells.codes]


def _without_clock(cells: Cells) -> tuple[Cells, Array]:
    """The different texts at 0:00, which leaves few for the library, and the seconds taken off."""
    texts, layouts = cells.texts.copy(), cells.with_ones(b"023456789")
    codes, seconds = texts.view(np.uint8).reshape(len(texts), -1), np.full(len(texts), np.nan)
    by_layout = np.split(np.argsort(layouts.codes, kind="stable"), np.cumsum(layouts.counts()))
    for layout, rows in zip(layouts.texts.tolist(), by_layout, strict=False):
        if not (clock := _CLOCK.search(layout)):
            continue
        fields = {key: np.zeros(len(rows)) for key in "hmsf"}
        for key, field in fields.items():
            for place in range(*clock.span(key)):
                field[:] = 10 * field + (codes[rows, place] - ord("0"))
                codes[rows, place] = ord("0")
        hours = fields["h"] % 12 if re.search(r"(?i)\d ?[ap]\.?m", text_of(layout)) else fields["h"]
        fraction = fields["f"] / 10.0 ** len(clock["f"] or b"")
        is_valid = (hours <= 24) & (fields["m"] < 60)
        seconds[rows] = np.where(is_valid, 3600 * hours + 60 * fields["m"] + fields["s"], np.nan)
        seconds[rows] += fraction + _DAY / 2 * bool(re.search(rb"(?i)\d ?p\.?m", layout))
    return Cells.packed(texts), seconds


def _day(text: str, order: str) -> float:
    """The Unix time at which a text's day begins, or NaN. Without an offset, it is in UTC."""
    text = _ASIDES.sub("", text)
    content = text.encode()
    if clock := _CLOCK.search(content):
        day, zone = text_of(content[: clock.start("h")]), text_of(content[clock.end() :])
        if not day and re.search(_DATE, zone):
            day, zone = zone.strip(" ,"), ""
        text = f"{day.rstrip('T_ :,-')} 00:00{zone}" if day else ""
    if date := _NUMBERED_DATE.search(text):
        year, month, day = date.group(*_ORDERS[order])
        year = year if len(year) > 2 else f"{19 if int(year) > 68 else 20}{year:0>2}"
        text = text.replace(date[0], f"{year}-{month:0>2}-{day:0>2}")
    text = re.sub("[年月]", "-", re.sub(r"^(\d{8})(\d\d)$", r"\1T\2", text)).replace("日", "")
    for parse in (parser.isoparse, _spelled):
        with suppress(ValueError, OverflowError):
            moment = parse(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return np.nan


def _spelled(text: str) -> datetime:
    if not re.search(_DATE, text) or re.match(r"\d{4}\D(1[3-9]|[2-9]\d)", text):
        raise ValueError("no date")  # the library would make one up, or swap day and month
    return parser.parse(text, default=datetime(2000, 1, 1), tzinfos=lambda _, offset: offset or 0)


def _likeliest(
    grid: Grid, name: str, readings: dict[str, Array], *, is_dotted: bool, is_log: bool
) -> str:
    """The order of day, month and year in which most dates exist, and follow most closely."""
    most = max(np.isfinite(days).sum() for days in readings.values())
    leaps = {
        order: np.diff(np.unique(days[np.isfinite(days)])).max(initial=0)
        for order, days in readings.items()
        if np.isfinite(days).sum() == most and not (is_dotted and order == "month-first")
    }
    best, *others = sorted(leaps, key=leaps.__getitem__) or ["month-first"]
    if not others or not leaps[best]:
        return best
    problem = f"may be {best} or {others[0]}."
    fault = grid.fault(name, grid.cells[name].filled(), problem)
    are_sorted_alike = np.array_equal(readings[best].argsort(), readings[others[0]].argsort())
    if is_log and 2 * leaps[best] > leaps[others[0]] and not are_sorted_alike:
        raise grid.fault(name, grid.cells[name].filled(), f"{problem} Say which with --dates.")
    log.warning("%s It is read as %s, which leaves fewer gaps. --dates settles it.", fault, best)
    return best


def _unix_unit(values: Array) -> float | None:
    """The counts in a second, if these could be Unix times from this century."""
    usual = np.median(np.nan_to_num(values[:: 1 + len(values) // 1000]))
    return next((unit for unit in (1, 1e3, 1e6, 1e9) if 9.4e8 < usual / unit < 4.2e9), None)


def _may_be_unix_times(cells: Cells, values: Array) -> bool:
    """The clocks of several devices in one table may differ a little, so far rows decide too."""
    is_drifting = len(values) >= 100 and _runs_one_way(values[::10])
    return len(cells.texts) > _MAX_METERS and (is_drifting or _runs_on(values))


def _agrees(unix: Array, dates: dict[str, Array], clocks: dict[str, Array]) -> bool:
    """Whether numbers tell the time that other columns do, if any does. A counter does not."""
    if running := list(filter(_runs_on, dates.values())):
        return any((np.abs(unix - each) < 2 * _DAY).mean() > 0.5 for each in running)
    drifts = (np.diff(unix - each) % _DAY for each in clocks.values())
    return not clocks or any((np.minimum(d, _DAY - d) <= 60).mean() > 0.5 for d in drifts)


def _runs_one_way(values: Array) -> bool:
    steps = np.diff(values)
    rises, falls = (steps > 0).sum(), (steps < 0).sum()
    return bool(max(rises, falls) > 9 * min(rises, falls))


def _runs_on(values: Array) -> bool:
    """Whether numbers run as a clock does: one way, or at even steps once they are sorted."""
    if _runs_one_way(values):
        return True
    levels, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(levels) < 10 or (counts == counts.max()).mean() < 0.8:
        return False
    steps = np.diff(levels)
    return bool(np.isclose(steps, np.median(steps), 0.2, 0).mean() > 0.8)


def _parts(grid: Grid, numbers: Numbers, *, has_date: bool) -> dict[str, str]:
    """The column of each part of a time that is spread over several, from the year down."""
    found: dict[str, str] = {}
    keys = {name: re.sub(r"^#|\(\d\)$", "", column_key(name)) for name in grid.cells}
    for part, (pattern, greatest) in _PARTS.items():
        for name in (name for name, key in keys.items() if re.fullmatch(pattern, key)):
            values = numbers.roughly(name)
            is_valid = (values >= 0) & (values <= greatest) & (values == np.floor(values))
            if is_valid.mean() > 0.95 and name not in found.values():
                found.setdefault(part, name)
    if "hour" not in found:
        found = {part: found[part] for part in ("year", "month", "day") if part in found}
    if len(found.keys() & {"year", "month", "day"}) > 1:
        return found
    return {p: found[p] for p in ("hour", "minute", "second") if p in found and has_date}


def _from_digits(clock: Array) -> Array:
    """Seconds from a time of day that is written as 14, 1430 or 143000."""
    most = np.nanmax(clock)
    clock = clock * (10_000 if most <= 24 else 100 if most <= 2400 else 1)
    return np.asarray(3600 * (clock // 10_000) + 60 * (clock // 100 % 100) + clock % 100)


def _from_parts(parts: dict[str, Array]) -> Array:
    """Seconds from the parts of a time. Without a day, they are counted from midnight."""
    seconds: Array = _from_digits(parts.get("hour", np.zeros(1)))
    seconds += 60 * parts.get("minute", 0) + parts.get("second", 0)
    if not parts.keys() & {"year", "month"}:
        return seconds
    months = 12 * (parts.get("year", 2000) - 1970) + parts.get("month", 1) - 1
    starts = np.nan_to_num(months).clip(-1e5, 1e5).astype(int).astype("M8[M]").astype("M8[s]")
    seconds = seconds + starts.astype(float) + _DAY * (parts.get("day", 1) - 1)
    return np.where(np.isnan(months), np.nan, seconds)
