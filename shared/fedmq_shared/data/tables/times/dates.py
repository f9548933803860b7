"""Dates and times of day, as people and loggers write them."""

import re
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
from dateutil import parser

from fedmq_shared.data.notices import log
from fedmq_shared.data.tables.formats.cells import Cells, blocks, bytes_of
from fedmq_shared.data.tables.grids.grid import Grid
from fedmq_shared.data.tables.times.stretches import by_code, runs_one_way
from fedmq_shared.errors import InputError
from fedmq_shared.tensors.packing import Array

DAY = 86400
_MONTH = r"\b(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = rf"\d[-/.年]\d\d?[-/.月]\d|\d[-/. ]+{_MONTH}[-/., ]+\d|{_MONTH}\.? +\d\d?\w*,? \d"
_DATE_OR_TIME = (  # but no MAC address
    rf"^(?!(\w\w:){{5}}).*({_DATE}|\d:\d\d)|^\d{{8}}[T_ -]\d|^\d{{6}}[T_ -]\d{{4}}"
    r"|^\d{4}(-(W?\d\d|\d{3})\b|_\d\d_\d\d)|\b(?i:date|time)\w*\(\W?\d{4}|^@\d{10}"
)
_CLOCK = re.compile(  # after a date in digits, its parts may have any mark between them, or none
    rb"(?:^(?:\d{8}[T_ -]?|\d{6}[T_ -])(?=(?:\d\d){2,3}(?:\d{3})?(?!\d))|^\d{4}:\d\d:\d\d "
    rb"|^\d+[-./_]\d+[-./_]\d+[T_ -](?=\d\d?[-._]\d\d(?!:))|(?<!\d)(?=\d\d?[:h]\d))"
    rb"(?P<hour>\d\d?)([-:._h]?)(?P<minute>\d\d?)(?:\2(?P<second>\d\d?)(?:[.,:_]?(?P<part>\d+))?)?"
    rb"(?: ?(?P<half>[AaPp])\.?[Mm]\.?)?"
)
_NO_CLOCK = "~"
_WRAPPED = re.compile(r"(?:(?i:date|time\w*)\(|^@)(-?\d+)(?![\d,])")  # an offset after it is a note
_NUMBERED_DATE = re.compile(r"(?<![\d:])(\d\d?)([-/.]|(?=\d{4}[T_ -]~))(\d\d?)\2(\d{4}|\d\d)(?!\d)")
_ORDERS = {"day-first": (4, 3, 1), "month-first": (4, 1, 3), "year-first": (1, 3, 4)}
_ASIDES = re.compile(r"^\[|\]$|(?<=.)(\(.*?\)|\[.*\])| ?(GMT|UTC)| [A-Z]{1,3}T\b")


def is_written_time(cells: Cells) -> bool:
    """Whether most of a column's cells look like a date or a time of day."""
    is_compact = cells.looks_like(r"^\d{8}((\d\d){0,2}|\d{6}(\.\d+|\d{3})?)$")
    if 2 * np.count_nonzero(is_compact) > len(cells):
        first = cells.at(int(is_compact.argmax()))
        return re.match(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]", first) is not None
    times = np.count_nonzero(cells.looks_like(_DATE_OR_TIME))
    return bool(times and 2 * times > np.count_nonzero(cells.filled()))


def written(grid: Grid, name: str, order: str | None) -> tuple[Array, Array]:
    """The start of each cell's day, and its time of day. Either is NaN where there is none."""
    cells = grid[name]
    days, seconds = _without_clock(cells)
    numbered = next(filter(None, map(_NUMBERED_DATE.search, days.distinct)), None)
    orders = [order] if order else list(_ORDERS) if numbered else ["day-first"]
    readings = {each: np.array([_day(text, each) for text in days.distinct]) for each in orders}
    if numbered and not order:
        # Days that follow no order and have no time of day, such as birthdays, are not a log's.
        by_row = (cells.of_cells(days.of_cells(each)) for each in readings.values())
        is_log = bool(np.isfinite(seconds).any()) or any(map(runs_one_way, by_row))
        order = _likeliest(grid, name, readings, numbered[2], is_log)
    return cells.of_cells(days.of_cells(readings[order or orders[0]])), cells.of_cells(seconds)


def _without_clock(cells: Cells) -> tuple[Cells, Array]:
    """The texts with their clocks struck out, which leaves few for the library, and the seconds."""
    texts, shapes = cells.texts.copy(), cells.shapes
    codes, seconds = bytes_of(texts), np.full(len(texts), np.nan)
    for shape, alike in zip(shapes.texts.tolist(), by_code(shapes.codes), strict=True):
        if not (clock := _CLOCK.search(shape)):
            continue
        for rows in (alike[block] for block in blocks(len(alike))):
            digits = codes.take(rows, 0) - ord("0")
            hour, minute, second, part = (
                digits[:, start:end] @ 10.0 ** np.arange(end - start)[::-1]
                for start, end in map(clock.span, ("hour", "minute", "second", "part"))
            )
            if clock["half"]:
                hour = hour % 12 + (12 if clock["half"] in b"Pp" else 0)
            time = 3600 * hour + 60 * minute + second + part / 10.0 ** len(clock["part"] or b"")
            seconds[rows] = np.where((hour <= 24) & (minute < 60), time, np.nan)
            codes[rows, clock.start("hour") : clock.end()] = ord(_NO_CLOCK)
    return Cells.packed(texts), seconds


def _day(text: str, order: str) -> float:
    """The Unix time at which a text's day begins, or NaN. Without an offset, it is in UTC."""
    if wrapped := _WRAPPED.search(text):  # as in /Date(1700000000000+0100)/
        return float(wrapped[1]) / (1 if len(wrapped[1]) == 10 else 1000)
    text = re.sub(r"(\d{4})[_:年](\d\d?)[_:月](\d\d?)日?", r"\1-\2-\3", _ASIDES.sub("", text))
    if date := _NUMBERED_DATE.search(text):
        year, month, day = date.group(*_ORDERS[order])
        year = year if len(year) > 2 else f"{19 if int(year) > 68 else 20}{year:0>2}"
        text = text.replace(date[0], f"{year}-{month:0>2}-{day:0>2}")
    if _NO_CLOCK in text:
        day, zone = re.split(f"{_NO_CLOCK}+", text, maxsplit=1)
        if not day and re.search(_DATE, zone):
            day, zone = zone.strip(" ,"), ""
        text = f"{day.rstrip('T_ :,-')} 00:00{zone}" if day else ""
    for parse in (parser.isoparse, _spelled):
        with suppress(ValueError, OverflowError):
            moment = parse(re.sub(r"^(\d{8})(\d\d)$", r"\1T\2", text))
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return np.nan


def _spelled(text: str) -> datetime:
    if not re.search(_DATE, text) or re.match(r"\d{4}\D(1[3-9]|[2-9]\d)", text):
        raise ValueError("no date")  # the library would make one up, or swap day and month
    return parser.parse(text, default=datetime(2000, 1, 1), tzinfos=lambda _, offset: offset or 0)


def _likeliest(grid: Grid, name: str, readings: dict[str, Array], mark: str, is_log: bool) -> str:
    """The order of day, month and year in which most dates exist, and follow most closely."""
    most = max(np.isfinite(days).sum() for days in readings.values())
    leaps = {
        order: np.diff(np.unique(days[np.isfinite(days)])).max(initial=0)
        for order, days in readings.items()
        if np.isfinite(days).sum() == most and not (mark == "." and order == "month-first")
    }
    best, *others = sorted(leaps, key=leaps.__getitem__) or ["month-first"]
    if not others or not leaps[best]:
        return best
    fault = grid.fault(name, grid[name].filled(), f"may be {best} or {others[0]}.")
    are_sorted_alike = np.array_equal(readings[best].argsort(), readings[others[0]].argsort())
    if is_log and 2 * leaps[best] > leaps[others[0]] and not are_sorted_alike:
        raise InputError(f"{fault} Say which with --dates.")
    log.warning("%s It is read as %s, which leaves fewer gaps. --dates settles it.", fault, best)
    return best
