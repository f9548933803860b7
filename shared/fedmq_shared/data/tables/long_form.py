"""Tables with one measurement in each row: a time, the measurement's name and its value."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedmq_shared.data.tables.cells import Cells
from fedmq_shared.data.tables.grid import Grid
from fedmq_shared.data.tables.numbers import Numbers
from fedmq_shared.data.tables.times import read_times
from fedmq_shared.errors import InputError
from fedmq_shared.schema import column_key
from fedmq_shared.tensors.packing import Array

log = logging.getLogger("fedmq")

_VALUE_NAMES = ("value", "val", "reading", "state")
NAME_NAMES = ("field", "variable", "parameter", "metric", "quantity", "measurement", "entityid")
_MAX_MEASUREMENTS = 1000


def name_column(grid: Grid, unknown: Sequence[str]) -> str | None:
    """The column whose cells hold one of the `unknown` names, which no column has."""
    wanted = set(map(column_key, unknown))
    for name, cells in grid.cells.items() if wanted else ():
        if len(cells.texts) <= _MAX_MEASUREMENTS and wanted & set(map(column_key, cells.distinct)):
            return name
    return None


def mixed_measurements(grid: Grid, used: Sequence[str]) -> str | None:
    """A message, if one of the `used` columns seems to hold measurements of several kinds."""
    by_key = {column_key(name): name for name in grid.cells}
    values = [by_key[key] for key in _VALUE_NAMES if by_key.get(key) in used]
    for name in (by_key[key] for key in NAME_NAMES if values and key in by_key):
        kinds = sorted(grid.cells[name].distinct)
        if name not in used and len(kinds) > 1:
            return (
                f"{grid.path} has one measurement a row: {values[0]!r} mixes "
                f"{', '.join(kinds[:10])}. Name these with --label or --features, "
                "and each becomes a column."
            )
    return None


def widened(grid: Grid, names: str, group: str, numbers: Numbers, dates: str | None) -> Grid:
    """A row for each time and device, with a column for each name in the column `names`."""
    times = read_times(grid, numbers, dates, (names, group)).columns
    others = [name for name in grid.cells if name not in (names, group, *times)]
    value = _value_column(grid, names, others, numbers)
    if not times:
        raise InputError(
            f"{grid.path} has one measurement a row, named in {names!r}, but no time by which to "
            "put them side by side. Add a column of times."
        )
    cells, each = grid.cells, np.arange(len(grid.lines))
    first = np.zeros_like(each)  # the first row with the same time and device
    for name in (*times, *([group] if group else [])):
        first = _first_alike(first, cells[name])
    spellings: dict[str, str] = {}
    kinds = cells[names].mapped(lambda name: spellings.setdefault(column_key(name), name))
    first_of_kind = _first_alike(first, kinds)
    again = (first_of_kind != each) & (_first_alike(first_of_kind, cells[value]) == each)
    if again.any():
        fix = "Remove one." if group else "If there are several devices, add --group."
        raise grid.fault(names, again, f"has a second value for the same time. {fix}")
    starts, places = np.unique(first, return_inverse=True)
    measured, codes = kinds.distinct, kinds.codes
    if sum(map(bool, measured)) > 1 and len(starts) > 0.9 * len(each):
        raise InputError(
            f"{grid.path} has one measurement a row, and they were not taken at the same times. "
            "Export them at common times, such as the mean of each minute."
        )
    taken = {column_key(name) for name in (names, value, *filter(None, measured))}
    wide = {  # what all of a row's measurements have in common, such as a label
        name: column[starts]
        for name, column in cells.items()
        if column_key(name) not in taken and (_first_alike(first, column) == first).all()
    }
    values_then_empty = Cells.joined([cells[value], Cells.of([""])])
    for code in dict.fromkeys(codes.tolist()):
        if name := measured[code]:
            rows = np.full(len(starts), len(each))
            rows[places[codes == code]] = each[codes == code]
            wide[name] = values_then_empty[rows]
    log.info("%s: one measurement a row. Each name in %s becomes a column.", grid.path.name, names)
    return replace(grid, cells=wide, lines=grid.lines[starts])


def _first_alike(first: Array, cells: Cells) -> Array:
    """For each row, the first row that has the same `first` and the same cell."""
    pairs = first.astype(np.int64) * len(first) + cells.codes
    _, firsts, places = np.unique(pairs, return_index=True, return_inverse=True)
    return firsts[places]


def _value_column(grid: Grid, names: str, others: Sequence[str], numbers: Numbers) -> str:
    usual = [name for key in _VALUE_NAMES for name in others if column_key(name) == key]
    numeric = [name for name in others if numbers.is_numeric(name)]
    if not usual and len(numeric) != 1:
        raise InputError(
            f"{grid.path} seems to have one measurement a row, named in {names!r}, but which "
            f"column holds its value? Call that one 'value'. It has: {grid.listing}."
        )
    return (usual or numeric)[0]
