"""Finds the header among a file's rows, and puts the cells under it into named columns."""

import difflib
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from fedmq_shared.data.tables.cells import Cells
from fedmq_shared.data.tables.damage import CUT_SHORT, NoRows, is_accident, left_out
from fedmq_shared.data.tables.messages import TOPIC, device_and_name
from fedmq_shared.data.tables.parser import Rows
from fedmq_shared.data.tables.rows import read_rows
from fedmq_shared.errors import InputError
from fedmq_shared.schema import column_key, short_key
from fedmq_shared.tensors.packing import Array

log = logging.getLogger("fedmq")

MAX_COLUMNS = 5000
_HEAD_ROWS = 100
_NUMBER = re.compile(r"[-+−]?[\d.,' ]*\d([eE][-+]?\d+)?")
_SUMMING_UP = re.compile(r"(grand |sub)?(totals?|sum|average|mean)\b.{0,20}", re.IGNORECASE)
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's error
_WORD = re.compile(r"(?!(na|n/a|nan|null|none|unavailable|unknown)$).*[^-?]", re.IGNORECASE)
_MAX_UNIT_ROWS = 4

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Grid:
    """A table's cells as text under their column names, with the line of each row."""

    path: Path
    cells: dict[str, Cells]
    """Text, stripped. A column that had no name is called `column N`."""
    lines: Array
    separator: str | None
    has_keys: bool = False
    """Whether each row named its own values, so that rows may be of different kinds."""
    repeated: frozenset[str] = frozenset()
    """The columns that share their name with another. The second `x` is called `x (2)`."""

    @cached_property
    def _by_key(self) -> dict[str, str]:
        """Each column by its whole name, and by its name without a serial number if unique."""
        whole = {column_key(name): name for name in self.cells}
        short = Counter(map(short_key, self.cells))
        return {short_key(n): n for n in whole.values() if short[short_key(n)] == 1} | whole

    def match(self, name: str) -> str | None:
        """The column that a user means by `name`, if there is one."""
        if TOPIC in self.cells and column_key(name) not in self._by_key:
            name = device_and_name(name)[1]
        return self._by_key.get(column_key(name)) or self._by_key.get(short_key(name))

    def find(self, name: str, flag: str) -> str:
        """The column that a user means by `name`, or else an error that names `flag`."""
        if column := self.match(name):
            return column
        nearest = difflib.get_close_matches(column_key(name), self._by_key, n=1)
        fix = f"It has: {self.listing}."
        if nearest:
            fix = f"Did you mean {self._by_key[nearest[0]]!r}?"
        raise InputError(f"{self.path} has no column {name!r} for {flag}. {fix}")

    def rejoined(self, parts: Sequence[str]) -> list[str]:
        """Names from a list that was split at commas, some of which are within columns' names."""
        if all(map(self.match, parts)):
            return list(parts)
        most = 1 + max(name.count(",") for name in self.cells)
        names, start = [], 0
        while start < len(parts):
            runs = (parts[start : start + count] for count in range(most, 1, -1))
            run = next((r for r in runs if self.match(", ".join(r))), parts[start : start + 1])
            names.append(", ".join(run))
            start += len(run)
        return names

    @property
    def listing(self) -> str:
        return ", ".join(islice(self.cells, 30))

    def fault(self, column: str, where: Array, problem: str) -> InputError:
        """An error about the first cell of `column` for which `where` holds."""
        row = int(where.argmax())
        place = f"{self.path}, line {self.lines[row]}, column {column!r}"
        return InputError(f"{place}: {self.cells[column].at(row)[:60]!r} {problem}")

    def filter(self, kept: Array) -> "Grid":
        if kept.all():
            return self
        cells = {name: column[kept] for name, column in self.cells.items()}
        return replace(self, cells=cells, lines=self.lines[kept])


def read_grid(
    path: Path,
    likely_names: Sequence[str] | None,
    *,
    growing: bool = False,
    whole_lines: bool = False,
) -> Grid:
    """Reads a table whose header may hold one of `likely_names`. With None, it has no header."""
    rows, separator, keys = read_rows(path, growing=growing, whole_lines=whole_lines)
    body = np.flatnonzero(rows.filled[: len(rows.lines)])
    head = [(int(rows.lines[at]), rows.row(at)) for at in body[:_HEAD_ROWS]]
    if not head:
        raise NoRows(f"{path} is empty. Check the file.")
    if keys and likely_names is None:
        raise InputError(f"{path} is JSON, whose keys name its columns. Leave out --no-header.")
    if keys:
        header = keys
    elif likely_names is None:
        header, below = _numbered_columns(path, head)
    else:
        at, header = _header(path, head, {short_key(name) for name in likely_names if name})
        below = _past_units(path, head[at + 1 :])
    if not keys:
        body = _data_rows(path, rows, body[len(head) - len(below) :], header)
    if not len(body):
        raise NoRows(f"{path} has a header but no rows. Check the file.")
    names, repeated = _names(path, header, [rows.row(at) for at in body[:_HEAD_ROWS]])
    cells = {name: rows.column(place, body) for place, name in enumerate(names)}
    grid = Grid(path, cells, rows.lines[body], separator, bool(keys), repeated)
    return grid.filter(_fitting(grid, rows, body, growing=growing))


def _filled(cells: Sequence[str]) -> list[str]:
    return list(filter(None, cells))


def _reach(cells: Sequence[str]) -> int:
    """How many cells there are up to the last that is filled."""
    return max((place for place, cell in enumerate(cells, 1) if cell), default=0)


def _usual_width(head: list[Row]) -> int:
    counts = Counter(len(_filled(cells)) for _, cells in head)
    return max(counts, key=lambda count: (counts[count] * count, count))


def _has_number(cells: Sequence[str]) -> bool:
    return any(map(_NUMBER.fullmatch, _filled(cells)))


def _numbered_columns(path: Path, head: list[Row]) -> tuple[list[str], list[Row]]:
    """The names `column 1`, `column 2` and so on, and the rows that are below any title."""
    data = [row for row in head if _has_number(row[1]) and not _is_comment(row[1])] or head
    width = Counter(len(cells) for _, cells in data).most_common(1)[0][0]
    full = [row for row in data if len(row[1]) == width]
    if above := [line for line, _ in head if line < full[0][0]]:
        log.warning("%s: lines up to %d are taken for a title, and left out.", path.name, above[-1])
    count = max(_reach(cells) for _, cells in full)
    names = [f"column {place}" if place <= count else "" for place in range(1, width + 1)]
    return names, head[len(above) :]


def _header(path: Path, head: list[Row], likely: set[str]) -> tuple[int, list[str]]:
    """The header and its place: a full row with a likely name, or the fullest row of words."""
    width = _usual_width(head)
    for wanted in (likely, {"value"}):  # with one measurement a row, the names are in the cells
        named = [
            (_is_comment(cells), abs(len(_filled(names)) - width), at, names)
            for at, (_, cells) in enumerate(head)
            if len(_filled(names := _uncommented(cells))) >= max(2, width - 1)
            if any(
                short_key(name) in wanted and not _is_value(head, at, place)
                for place, name in enumerate(names)
            )
        ]
        if named:
            return min(named)[2:]
    candidates = []
    for at, (_, cells) in enumerate(head):
        filled = _filled(cells)
        if len(filled) == 1 and len(words := filled[0].lstrip("#").split()) == width:
            candidates.append((width - 1.5, at, words))  # a header with spaces, over tabs
            continue
        numbers = sum(_NUMBER.fullmatch(cell) is not None for cell in filled)
        numbered = numbers > 2 and filled[:3] in (["0", "1", "2"], ["1", "2", "3"])
        if numbered and not candidates and numbers < len(filled) == width:
            return at, cells  # such as pandas writes for an array and its label
        is_title = not candidates and 2 * numbers < len(filled) > width + 1
        if numbers and not is_title and len(filled) > max(0.6 * width, min(2, width - 1)):
            break
        if not numbers:
            candidates.append((min(len(filled), width), at, cells))
    fullness, at, cells = max(candidates, key=lambda c: (c[0], -c[1]), default=(0, 0, []))
    if not fullness or fullness < width / 2 - 1:
        raise InputError(f"{path} has no row of column names above its data. Add --no-header.")
    return at, _uncommented(cells)


def _is_value(head: list[Row], at: int, place: int) -> bool:
    """Whether a word is data: it is among numbers, and recurs in its column or under a like row."""
    cells = head[at][1]
    if not _has_number(cells):
        return False
    kinds = [[_has_number([cell]) for cell in head[row][1]] for row in (at - 1, at)]
    others = (other for _, other in head if other != cells)
    return (at > 0 and kinds[0] == kinds[1]) or any(o[place:][:1] == [cells[place]] for o in others)


def _is_comment(cells: Sequence[str]) -> bool:
    return _COMMENT.match(cells[0]) is not None


def _uncommented(cells: list[str]) -> list[str]:
    return [cells[0].lstrip("# ") or cells[0], *cells[1:]]


def _past_units(path: Path, rows: list[Row]) -> list[Row]:
    """The rows below those of units and the like, which loggers put under the header."""
    has_number = [_has_number(cells) for _, cells in rows[: _MAX_UNIT_ROWS + 2]]
    count = has_number.index(True) if any(has_number) else 0
    if not count or has_number[count : count + 2] != [True, True] or _is_comment(rows[0][1]):
        return rows
    for _, cells in rows[:count] if count > 1 else []:  # or they are data with no readings yet
        over_numbers = (a for a, b in zip(cells, rows[count][1], strict=False) if _has_number([b]))
        if not any(map(_WORD.match, _filled(list(over_numbers)))):
            return rows
    for line, _ in rows[:count]:
        log.info("%s: line %d is taken for units, and is left out.", path.name, line)
    return rows[count:]


def _data_rows(path: Path, rows: Rows, body: Array, header: list[str]) -> Array:
    """The rows that are not comments, repeats of the header, or notes or totals at the end."""
    is_comment = rows.begin_with("#", 0, body)
    is_comment[is_comment] = rows.column(0, body[is_comment]).where(_COMMENT.match)
    if 2 * is_comment[:_HEAD_ROWS].sum() <= len(body[:_HEAD_ROWS]):
        body = body[~is_comment]
    last = max(0, _reach(header) - 1)
    headers = body[rows.begin_with(header[last], last, body)]
    for place in reversed(range(len(header) > 2, len(header))):  # the first may be a time
        headers = headers[rows.column(place, headers).where(header[place].__eq__)]
    body = body[~np.isin(body, headers)]
    while len(body):
        first, *others = rows.row(body[-1])
        is_note = len(header) > 2 and not any(others) and not _NUMBER.fullmatch(first)
        is_total = _SUMMING_UP.fullmatch(first)  # unless it heads another row too, as a value
        if not is_note and (not is_total or first in rows.column(0, body[:-1]).distinct):
            break
        log.info(
            "%s: line %d is a note or a total, and is left out.", path.name, rows.lines[body[-1]]
        )
        body = body[:-1]
    return body


def _names(
    path: Path, header: list[str], sample: list[list[str]]
) -> tuple[list[str], frozenset[str]]:
    """A name of its own for each column, and those of the columns that had the same."""
    names = [" ".join(cell.split()) for cell in header[: _reach(header)]]
    one_longer = all(len(cells) > len(header) for cells in sample) and any(
        _reach(cells) == len(names) + 1 for cells in sample
    )
    if one_longer and len({cells[0] for cells in sample}) == len(sample):
        names.insert(0, "")  # R writes no heading above its row names
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{path} has over {MAX_COLUMNS} columns. Save it as .npz instead.")
    names[0] = re.sub(r"^\d\d:\d\d:[\d.]+$", "time", names[0])  # a serial monitor stamps each line
    names = [name or f"column {place}" for place, name in enumerate(names, 1)]
    keys, seen = list(map(column_key, names)), Counter[str]()
    for place, key in enumerate(keys):
        seen[key] += 1
        if seen[key] > 1:
            names[place] += f" ({seen[key]})"
    return names, frozenset(name for name, key in zip(names, keys, strict=True) if seen[key] > 1)


def _fitting(grid: Grid, rows: Rows, body: Array, *, growing: bool) -> Array:
    """The mask of the rows with a cell for each column. In others, values may have shifted."""
    path, width = grid.path, len(grid.cells)
    fits: Array = rows.filled[body] == sum(cells.filled() for cells in grid.cells.values())
    if grid.separator:
        fits &= (rows.widths[body] >= width) & ~rows.has_open_quote[body]
    misfits = body[~fits].tolist()
    if len(body) > 1 and not fits[-1] and rows.widths[body[-1]] < width:
        log.warning(CUT_SHORT, path.name, rows.lines[misfits.pop()])
    has_numbers = any(_has_number(rows.row(at)) for at in body[fits][:_HEAD_ROWS])
    damaged = [at for at in misfits if not has_numbers or _has_number(rows.row(at))]
    if not is_accident(len(damaged), len(body), growing=growing):
        place = f"{path}, line {rows.lines[damaged[0]]}"
        if rows.has_open_quote[damaged[0]]:
            raise InputError(f"{place}: a quotation mark is not closed. Close or remove it.")
        raise InputError(
            f"{place} has {rows.widths[damaged[0]]} cells, but there are {width} columns. Look "
            "for a missing or stray separator, such as a decimal comma without quotes."
        )
    left_out(path, rows.lines[misfits].tolist(), "lines with too many or too few cells")
    return fits
