"""Which columns of a table tell the time, and the order that they put its rows in."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import pairwise

import numpy as np

from fedmq_shared.data.tables.cells import Cells
from fedmq_shared.data.tables.numbers import Numbers
from fedmq_shared.schema import column_key
from fedmq_shared.tensors.packing import Array

DATE_OR_TIME = r"[0-9][-/.][0-9]{1,2}[-/.][0-9]|[0-9]:[0-9]{2}|[0-9]{1,2}[- ][A-Za-z]{3}"
_TIME_NAME = re.compile(r"(unix|utc|local)?(date|time|datetime|timestamp|epoch|ts)(utc|m?s)?")
_ISO_TIME = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9]{2}:[0-9:.]+ ?(Z|[-+][0-9]{2}:?[0-9]{2})?)?$"
_HEAD_ROWS = 2000
_PARTS = {  # each part's usual names, and its greatest value
    "year": ("year|yr|yy|yyyy", 9999),
    "month": ("month|mon?|mm", 12),
    "day": ("day|dy|dd|doy|dayof(month|year)", 366),
    "hour": ("hour|hr|hh|hourofday", 2400),
    "minute": ("minute|min|mn|mi", 59),
    "second": ("second|sec|ss", 60),
}


def is_timestamp(name: str, cells: Cells, numbers: Numbers) -> bool:
    """Whether a column is named as a time, or is text that mostly looks like one."""
    if _TIME_NAME.fullmatch(re.sub(r"\W", "", column_key(name))):
        return True
    return not numbers.is_numeric(name) and bool(cells.looks_like(DATE_OR_TIME).mean() > 0.5)


def is_clock(name: str, values: Array) -> bool:
    """Whether a column of numbers rises as a clock does, and has a clock's name or size."""
    steps = np.diff(values)
    timely = "time" in name.lower() or "date" in name.lower() or (values > 1e9).all()
    return bool(timely and len(steps) and (steps >= 0).mean() > 0.95 and steps.any())


def is_cyclic(name: str, values: Array) -> bool:
    """Whether a column that counts up is the hour, the month or the like, which come round."""
    if any(re.fullmatch(_PARTS[part][0], column_key(name)) for part in ("month", "hour")):
        return bool(np.nanmax(values) <= 24)
    return bool(np.nanmin(values) in (0, 1) and (np.diff(values) == -23).any()) and (
        np.nanmax(values) - np.nanmin(values) == 23
    )


def time_parts(names: Iterable[str], numbers: Numbers) -> dict[str, str]:
    """The column of each part of a time that is spread over several, from the year down."""
    found = {}
    for part, (pattern, greatest) in _PARTS.items():
        for name in names:
            if re.fullmatch(pattern, column_key(name).lstrip("#")):
                values = numbers.roughly(name)
                if ((values >= 0) & (values <= greatest) & (values == np.floor(values))).all():
                    found[part] = name
        if part not in found and part != "month":  # the day may be that of the year
            break
    return found if len(found) > 1 else {}


def iso_ranks(stamps: Iterable[Cells]) -> list[Array]:
    """Numbers that sort the rows by the first column of ISO times, if there is one."""
    for cells in stamps:
        if cells.head(1).looks_like(_ISO_TIME).all() and cells.looks_like(_ISO_TIME).all():
            if cells.looks_like(":.*[0-9][-+]").all():  # offsets may differ, as summer time begins
                with suppress(ValueError):
                    return [cells.computed(lambda c: datetime.fromisoformat(c).timestamp(), float)]
            return [cells.ranks()]
    return []


def is_newest_first(stamps: Sequence[Cells]) -> bool:
    """Whether times in any format run backwards.

    From one row to the next, mostly one number in a time changes, and that shows the direction.
    """
    rows = zip(*(cells.head(_HEAD_ROWS) for cells in stamps), strict=True)
    times = [[int(digits) for digits in re.findall("[0-9]{1,30}", " ".join(row))] for row in rows]
    falls = []
    for before, after in pairwise(times):
        changes = [new < old for old, new in zip(before, after, strict=False) if new != old]
        falls += changes if len(changes) == 1 else []
    return len(falls) > 2 and sum(falls) > 0.8 * len(falls)
