"""Tables with one measurement in each row: a time, the measurement's name and its value."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedmq_shared.data.notices import log
from fedmq_shared.data.tables.columns.repeats import grouped, hashes, mixed
from fedmq_shared.data.tables.formats.cells import Cells
from fedmq_shared.data.tables.grids.grid import Grid
from fedmq_shared.data.tables.times.detection import read_times
from fedmq_shared.errors import InputError
from fedmq_shared.schema import column_key
from fedmq_shared.tensors.packing import Array

_VALUE_NAMES = ("value", "val", "reading", "state")
NAME_NAMES = ("field", "variable", "parameter", "metric", "quantity", "measurement", "entityid")
_MAX_MEASUREMENTS = 1000


def name_column(grid: Grid, asked: Sequence[str]) -> str | None:
    """The column whose cells hold one of the names that are `asked` for, and that no column has."""
    wanted = {column_key(name) for name in grid.rejoined(asked) if not grid.match(name)}
    for name, cells in grid.columns.items() if wanted else ():
        if len(cells.texts) <= _MAX_MEASUREMENTS and wanted & set(map(column_key, cells.distinct)):
            return name
    return None


def mixed_measurements(grid: Grid, used: Sequence[str]) -> str | None:
    """A message, if one of the `used` columns seems to hold measurements of several kinds."""
    values = [name for name in map(grid.match, _VALUE_NAMES) if name and name in used]
    for name in filter(None, map(grid.match, NAME_NAMES if values else ())):
        if name not in used and len(kinds := sorted(grid[name].distinct)) > 1:
            mixes = f"{values[0]!r} mixes {', '.join(kinds[:10])}"
            fix = "Name these with --label or --features, and each becomes a column."
            return f"{grid.path} has one measurement a row: {mixes}. {fix}"
    return None


def widened(grid: Grid, names: str) -> Grid:
    """A row for each time and device, with a column for each name in the column `names`."""
    group = grid.match(grid.settings.group)
    times, each = read_times(grid, (names, group)).columns, np.arange(len(grid.lines))
    others = [name for name in grid.columns if name not in (names, group, *times)]
    usual = [name for name in map(grid.match, _VALUE_NAMES) if name in others]
    values = usual[:1] or [name for name in others if grid[name].is_numeric]
    problem = f"{grid.path} has one measurement a row, named in {names!r}, but"
    if len(values) != 1:
        fix = f"Call that one 'value'. It has: {grid.listing}."
        raise InputError(f"{problem} which column holds its value? {fix}")
    if not times:
        raise InputError(f"{problem} no time by which to put them side by side. Add one.")
    first, value = _first_alike(hashes(grid, [*times, group])), grid[values[0]]
    spellings: dict[str, str] = {}
    kinds = grid[names].mapped(lambda name: spellings.setdefault(column_key(name), name))
    of_kind = _first_alike(first * len(each) + kinds.codes)
    is_new = _first_alike(mixed(value.hashes()) + of_kind.view("u8")) == each
    if (again := (of_kind != each) & is_new).any():
        fix = "Remove one." if group else "If there are several devices, add --group."
        raise grid.fault(names, again, f"has a second value for the same time. {fix}")
    starts, places = np.unique(first, return_inverse=True)
    if sum(map(bool, kinds.distinct)) > 1 and len(starts) > 0.9 * len(each):
        fix = "Export them at common times, such as the mean of each minute."
        raise InputError(f"{problem} they were not taken at the same times. {fix}")
    taken = set(map(column_key, (names, *values, *filter(None, kinds.distinct))))
    wide = {  # what all of a row's measurements have in common, such as a label
        name: column[starts]
        for name, column in grid.columns.items()
        if column_key(name) not in taken and (column.hashes() == column.hashes()[first]).all()
    }
    then_empty = Cells.joined([value, Cells.of([""])])
    value = replace(value, texts=then_empty.texts, codes=then_empty.codes)
    for code in dict.fromkeys(kinds.codes.tolist()):
        if name := kinds.distinct[code]:
            rows = np.full(len(starts), len(each))
            rows[places[kinds.codes == code]] = each[kinds.codes == code]
            wide[name] = value[rows]
    log.info("%s: one measurement a row. Each name in %s becomes a column.", grid.path.name, names)
    return replace(grid, columns=wide, lines=grid.lines[starts])


def _first_alike(keys: Array) -> Array:
    """For each row, the first row that has its key."""
    firsts, places, _ = grouped(keys)
    return firsts[places]
