"""Numbers in a table's cells, with a decimal point or a decimal comma. It never guesses."""

import logging
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Literal

import numpy as np

from fedmq_shared.data.tables.cells import Cells
from fedmq_shared.data.tables.damage import is_accident
from fedmq_shared.data.tables.grid import Grid
from fedmq_shared.data.tables.missing import Missing
from fedmq_shared.schema import TRUTHS
from fedmq_shared.tensors.packing import Array

log = logging.getLogger("fedmq")

Mark = Literal["point", "comma"]

_SWITCHES = TRUTHS | {"on": "1", "off": "0"}
_HEAD_ROWS = 1000
_GROUPING = "' \u2019"


def _pattern(mark: str, grouping: str) -> str:
    whole = rf"([0-9]+|[1-9][0-9]{{0,2}}([{grouping}{_GROUPING}][0-9]{{3}})+)"
    number = rf"[-+−]?({whole}({mark}[0-9]*)?|{mark}[0-9]+)(e[-+−]?[0-9]+)?"
    return rf"(?i)^'?({number}|{'|'.join(_SWITCHES)})$"


_PATTERNS = {"point": _pattern(r"\.", ","), "comma": _pattern(",", r"\.")}
_TO_PLAIN = {
    "point": str.maketrans("−", "-", f",{_GROUPING}"),
    "comma": str.maketrans("−,", "-.", f".{_GROUPING}"),
}
_LIST = r"^([0-9]{3}([,. ][0-9]{3}){2,}|[0-9]{1,2}([,. ][0-9]{3}){4,})$"


class _Column:
    """The cells of one column. Each test is made only when an answer depends on it."""

    def __init__(self, cells: Cells, missing: Missing) -> None:
        self.cells = cells
        self._missing = missing

    @cached_property
    def empty(self) -> Array:
        return self._missing.among_numbers(self.cells)

    @cached_property
    def written_with(self) -> dict[str, Array]:
        """For each decimal mark, the cells that are numbers if that is the one."""
        return {mark: self.cells.looks_like(pattern) for mark, pattern in _PATTERNS.items()}

    @cached_property
    def is_numeric(self) -> bool:
        numbers = np.count_nonzero(self.written_with["point"] | self.written_with["comma"])
        return bool(
            numbers and (2 * numbers > len(self.cells) or 2 * numbers > (~self.empty).sum())
        )

    @cached_property
    def marks(self) -> dict[str, int]:
        """How many cells can be read only with each mark, for the marks that have any."""
        point, comma = self.written_with.values()
        only = {"point": point & ~comma, "comma": comma & ~point}
        return {mark: int(cells.sum()) for mark, cells in only.items() if cells.any()}

    def ambiguous(self) -> Array:
        point, comma = self.written_with.values()
        mask: Array = point & comma & self.cells.looks_like("[.,]")
        return mask


def has_units(cells: Cells) -> bool:
    """Whether a column seems to hold measurements with text beside them, such as `21.5 °C`."""
    with_text = cells.looks_like(r"^[^\w]?[-+]?[0-9]+([.,][0-9]+)? ?[^0-9.,][^0-9]{0,5}$")
    enough = 10 if cells.looks_like("[0-9][.,][0-9]").any() else 50
    return bool(len(cells.texts) > enough and with_text.mean() > 0.5)


def _plainly(table: Mapping[int, int | None], cell: str) -> str:
    digits = cell.lower().translate(table)
    return _SWITCHES.get(digits, digits)


def _falls_apart(values: Array) -> bool:
    """Whether these look like 950 and 1,050 read as 950 and 1.05."""
    head = np.abs(values[:_HEAD_ROWS])
    whole, fractions = head[head % 1 == 0], head[head % 1 > 0]
    return bool(
        min(len(whole), len(fractions)) > 2 and 20 * np.median(fractions) < np.median(whole) < 1000
    )


class Numbers:
    """Reads the columns of a grid as numbers."""

    def __init__(self, grid: Grid, mark: Mark | None, missing: Missing) -> None:
        self._grid = grid
        self._mark = mark
        self._missing = missing
        self._columns = {name: _Column(cells, missing) for name, cells in grid.cells.items()}

    def is_numeric(self, name: str) -> bool:
        """Whether most of what the column holds is numbers."""
        return self._columns[name].is_numeric

    def is_empty(self, name: str) -> bool:
        """Whether no cell of the column holds a reading."""
        column = self._columns[name]
        if len(self._missing.numbers):
            return bool((column.empty | np.isin(self.roughly(name), self._missing.numbers)).all())
        return bool(column.empty.all())

    def are_readings(self, name: str) -> Array:
        """The mask of the cells that hold digits, or a word for no reading."""
        column = self._columns[name]
        mask: Array = column.cells.looks_like("[0-9]") | (column.empty & column.cells.filled())
        return mask

    def is_list(self, name: str) -> bool:
        """Whether cells such as `204,204,205` are more likely lists than numbers with thousands."""
        column = self._columns[name]
        return bool((column.cells.looks_like(_LIST) | column.empty).all())

    def roughly(self, name: str) -> Array:
        """Floats for telling what kind of column this is, with NaN for any unusual cell."""
        cells = self._columns[name].cells
        if cells.looks_like(",").any():
            cells = cells.mapped(lambda cell: cell.replace(",", ".", 1))
        return cells.floats

    def read(self, name: str, *, growing: bool = False, forgiving: bool = True) -> Array:
        """Floats, with NaN for an empty cell and, if `forgiving`, for a few that are no number."""
        column, mark = self._columns[name], self._mark_in(name)
        wrong = ~(column.written_with[mark] | column.empty)
        if wrong.any():
            problem = f"is not a number with a decimal {mark}."
            if not (forgiving and is_accident(wrong.sum(), len(wrong), growing=growing)):
                fix = (
                    "Correct the cell, name it with --missing if it means no reading, or leave "
                    "the column out with --features."
                )
                raise self._grid.fault(name, wrong, f"{problem} {fix}")
            fault = self._grid.fault(name, wrong, problem)
            log.warning("%s Such cells count as empty.", fault, extra={"about": name})
        values, is_empty = column.cells.floats, wrong | column.empty
        if mark == "comma" or (np.isnan(values) & ~is_empty).any():
            values = column.cells.mapped(partial(_plainly, _TO_PLAIN[mark])).floats
        if (is_empty := is_empty | np.isin(values, self._missing.numbers)).any():
            values = np.where(is_empty, np.nan, values)
        if not self._mark and _falls_apart(values) and not column.marks:
            log.warning(
                "%s: %s is read with a decimal %s, but its fractions lie far below its whole "
                "numbers. If that mark groups thousands, save the file without it.",
                *(self._grid.path.name, name, mark),
                extra={"about": name},
            )
        return values

    @cached_property
    def _marks_in_file(self) -> set[str]:
        return {m for column in self._columns.values() if column.is_numeric for m in column.marks}

    def _mark_in(self, name: str) -> str:
        """The column's decimal mark, told by its own cells or else by the file's."""
        column, separator = self._columns[name], self._grid.separator
        if self._mark or column.marks or not column.ambiguous().any():
            return self._mark or max(column.marks, key=column.marks.__getitem__, default="point")
        marks = self._marks_in_file
        has_commas = column.cells.looks_like(",").any()
        if marks == {"point"} or (not marks and not has_commas and separator != ";"):
            return "point"
        if marks == {"comma"} and separator is not None:
            return "comma"
        raise self._grid.fault(
            name,
            column.ambiguous(),
            "has a decimal mark or a thousands mark. Add --decimal point or --decimal comma.",
        )
