"""What a column's cells hold: numbers with either decimal mark, or a word for no reading."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmq_shared.data.tables.formats.cells import Cells
from fedmq_shared.schema import TRUTHS
from fedmq_shared.tensors.packing import Array

_NO_NAME = "|na|n/a|#n/a|nan|null"
_NO_NUMBER = (
    r"[-−]{1,3}|[?\u2013\u2014]|\\n|[-−]nan|[-−]?inf|ovf|unavailable|unknown|undefined|missing|nil"
)
NO_READING = rf"(?i)^'?({_NO_NAME}|{_NO_NUMBER}|none)$"
_SWITCHES = TRUTHS | {"on": "1", "off": "0"}
_MARKS = {"point": (".", ","), "comma": (",", ".")}  # before decimals, and between thousands
_SPACES = "' \u2019"


@dataclass(frozen=True)
class Column(Cells):
    """A table's column. Each test is made only when an answer depends on it."""

    missing: tuple[str, ...]
    """The words and numbers of --missing."""

    @cached_property
    def rough(self) -> Array:
        """Floats for telling what kind of column this is, with NaN for any unusual cell."""
        if not self.looks_like(",").any():
            return self.floats
        dotted = np.frombuffer(self.texts.tobytes().replace(b",", b"."), self.texts.dtype)
        return Cells(dotted, self.codes).floats

    @cached_property
    def no_reading(self) -> Array:
        """The mask of the cells that are empty, if this is a column of measurements."""
        return self._is_missing | self.looks_like(NO_READING)

    @cached_property
    def no_name(self) -> Array:
        """The mask of the empty cells of a label or a category. `unknown` or `-` may be a class."""
        is_numbered = self.looks_like(r"^[-+]?\d").mean() > 0.5
        words = f"{_NO_NAME}|{_NO_NUMBER}" if is_numbered else _NO_NAME
        return self._is_missing | self.looks_like(f"(?i)^({words})$")

    @cached_property
    def written_with(self) -> dict[str, Array]:
        """For each decimal mark, the cells that are numbers if that is the one."""
        return {name: self.looks_like(_pattern(*marks)) for name, marks in _MARKS.items()}

    @cached_property
    def marks(self) -> dict[str, int]:
        """How many cells can be read only with each mark, for the marks that have any."""
        point, comma = self.written_with.values()
        only = {"point": point & ~comma, "comma": comma & ~point}
        return {mark: int(np.count_nonzero(cells)) for mark, cells in only.items() if cells.any()}

    @cached_property
    def is_numeric(self) -> bool:
        """Whether most of what the column holds is numbers."""
        numbers = np.count_nonzero(self.written_with["point"] | self.written_with["comma"])
        return bool(2 * numbers > np.count_nonzero(~self.no_reading))

    @property
    def is_empty(self) -> bool:
        return bool(self.no_reading.all())

    @property
    def is_text(self) -> bool:
        return not (self.is_numeric or self.is_empty)

    @property
    def has_units(self) -> bool:
        """Whether it seems to hold measurements with text beside them, such as `21.5 °C`."""
        with_text = self.looks_like(r"(?a)^[^\w]?[-+]?\d+([.,]\d+)? ?[^\d.,]\D{0,5}$")
        enough = 10 if self.looks_like(r"\d[.,]\d").any() else 50
        return bool(len(self.texts) > enough and with_text.mean() > 0.5)

    def numbers(self, mark: str) -> Array:
        """Floats, with NaN for a cell that is empty, or no number with this decimal mark."""
        point, thousands = _MARKS[mark]
        table = str.maketrans(f"−{point}", "-.", thousands + _SPACES)
        is_number, values = self.written_with[mark] & ~self.no_reading, self.rough
        is_unusual = is_number & (np.isnan(values) | self.looks_like(f"[{thousands}]"))
        if is_unusual.any() or not is_number.all():
            values = np.where(is_number, values, np.nan)
            plain = self[is_unusual].mapped(lambda cell: cell.lower().translate(table))
            values[is_unusual] = plain.mapped(lambda cell: _SWITCHES.get(cell, cell)).floats
            values[np.isin(values, self._missing.floats)] = np.nan
        return values

    @property
    def _missing(self) -> Cells:
        return Cells.of(map(_plainly, self.missing))

    @cached_property
    def _is_missing(self) -> Array:
        if not self.missing:
            return np.zeros(len(self), bool)
        words, is_word = self._missing.distinct, np.isnan(self.rough)
        mask = np.isin(self.rough, self._missing.floats)
        mask[is_word] = self[is_word].where(lambda cell: _plainly(cell) in words)
        return mask


def _pattern(mark: str, thousands: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}{_SPACES}]\d{{3}})+)"
    number = rf"[-+−]?({whole}([{mark}]\d*)?|[{mark}]\d+)(e[-+−]?\d+)?"
    return rf"(?ai)^'?({number}|{'|'.join(_SWITCHES)})$"


def _plainly(cell: str) -> str:
    return cell.casefold().removeprefix("'").replace("−", "-").replace(",", ".", 1)
