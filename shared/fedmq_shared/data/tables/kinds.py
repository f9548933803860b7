"""Tells the columns that are no measurements: times, row numbers, identifiers, lists and text."""

import re
from collections.abc import Mapping

import numpy as np

from fedmq_shared.config.settings import Data
from fedmq_shared.data.tables.grid import Grid
from fedmq_shared.data.tables.numbers import Numbers
from fedmq_shared.data.tables.times import Times
from fedmq_shared.schema import column_key
from fedmq_shared.tensors.packing import Array

EMPTY, IDENTIFIER, LIST, TEXT = "empty", "an identifier", "a list", "text"
_TIMESTAMP, _ROW_NUMBER = "a timestamp", "a row number"
_COUNTER_NAME = re.compile(r"#|index|idx|row(name|number)?s?|seq|nr|unnamed:\d+")
_IDENTIFIER_NAME = re.compile(r"(^|[ _.-])(?i:id)$|[a-z]I[dD]$")
_SERIES_NAME = re.compile(
    r"(device|sensor|meter|room|node|mote|station|site|topic|location|place|zone|unit|engine"
    r"|machine)(name|no|nr|number|id)?"
)


def kind_of(grid: Grid, name: str, numbers: Numbers, times: Times, settings: Data) -> str | None:
    """Why a column is no measurement, if it is none."""
    if name in times.columns:
        return None if name == times.hour else _TIMESTAMP
    if numbers.is_empty(name):
        return EMPTY
    if not numbers.is_numeric(name):
        return TEXT
    values = numbers.roughly(name)
    if _COUNTER_NAME.fullmatch(column_key(name)):
        return _ROW_NUMBER
    if any(_counts_up(each) and not _is_cyclic(name, each) for each in (values, values[::-1])):
        return _ROW_NUMBER
    is_nameless = name == "column 1" and settings.header
    is_numbering = column_key(name) in ("table", "series") and not (values % 1).any()
    is_serial = grid.cells[name].looks_like(r"^\d{16,}$").all()  # no sensor has so many digits
    if is_identifier(name) or is_nameless or is_numbering or is_serial:
        return IDENTIFIER
    return LIST if numbers.is_list(name) else None


def is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER_NAME.search(name))


def is_named_as_series(name: str) -> bool:
    return bool(_SERIES_NAME.fullmatch(column_key(name)))


def may_name_series(name: str, kind: str | None, numbers: Numbers) -> bool:
    """Whether a column of this kind could say which of several meters a row is from."""
    if kind is None:
        values = numbers.roughly(name)
        return not ((values % 1).any() or _is_cyclic(name, values))
    return kind in (IDENTIFIER, TEXT)


def has_counter(grid: Grid, numbers: Numbers, kinds: Mapping[str, str | None]) -> bool:
    """Whether a row number or an hour shows that the rows follow one another."""
    numeric = filter(numbers.is_numeric, grid.cells)
    columns = ((name, numbers.roughly(name)) for name in numeric)
    is_hourly = any(_counts_up(values) and _is_cyclic(name, values) for name, values in columns)
    return is_hourly or _ROW_NUMBER in kinds.values()


def _counts_up(values: Array) -> bool:
    return len(values) > 4 and bool((np.diff(values) == 1).mean() > 0.9)


def _is_cyclic(name: str, values: Array) -> bool:
    """Whether a column that counts up is the hour or the month, which come round."""
    if re.fullmatch("month|mon?|mm|hour|hr|hh|hourofday", column_key(name)):
        return bool(np.nanmax(values) <= 24)
    least, most = np.nanmin(values), np.nanmax(values)
    return bool(least in (0, 1) and most - least == 23 and (np.diff(values) == -23).any())
