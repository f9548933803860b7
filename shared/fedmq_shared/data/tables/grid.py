"""Finds the header among a file's rows, and puts the cells under it into named columns."""

import difflib
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fedmq_shared.data.tables.cells import Cells
from fedmq_shared.data.tables.rows import CUT_SHORT, SPACE, Row, Rows, read_rows
from fedmq_shared.errors import InputError
from fedmq_shared.schema import column_key, short_key
from fedmq_shared.tensors.packing import Array

log = logging.getLogger("fedmq")

MAX_COLUMNS = 5000
MAX_DAMAGED = 0.05  # the share of a growing table that power cuts and glitches may have spoilt
_HEAD_ROWS, _BATCH_CELLS = 100, 4000
_MIN_BULK_CHARACTERS = 2**20  # a smaller file is read in the time that polars takes to load
_NUMBER = re.compile(r"[-+−]?[\d.,' \u00a0\u202f]*\d([eE][-+]?\d+)?")
_SUMMING_UP = re.compile(r"(grand |sub)?(totals?|sum|average|mean)\b.{0,20}", re.IGNORECASE)
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's error
_WORD = re.compile(r"(?!(na|n/a|nan|null|none|unavailable|unknown)$).*[^-?]", re.IGNORECASE)
_MAX_UNIT_ROWS = 4


@dataclass(frozen=True)
class Grid:
    """A table's cells as text under their column names, with the line of each row."""

    path: Path
    cells: dict[str, Cells]
    """Text, stripped. A column that had no name is called `column N`."""
    lines: Array
    separator: str | None

    @cached_property
    def _by_key(self) -> dict[str, str]:
        """Each column by its whole name, and by its name without a serial number if unique."""
        whole = {column_key(name): name for name in self.cells}
        short = Counter(map(short_key, self.cells))
        return {short_key(n): n for n in whole.values() if short[short_key(n)] == 1} | whole

    def match(self, name: str) -> str | None:
        """The column that a user means by `name`, if there is one."""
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
        cells = {name: column.filter(kept) for name, column in self.cells.items()}
        return Grid(self.path, cells, self.lines[kept], self.separator)


def read_grid(
    path: Path,
    likely_names: Sequence[str] | None,
    *,
    growing: bool = False,
    whole_lines: bool = False,
) -> Grid:
    """Reads a table whose header may hold one of `likely_names`. With None, it has no header."""
    source = read_rows(path, whole_lines=whole_lines)
    rows = (row for row in source.rows if "".join(row[1]).strip(SPACE))
    head = list(islice(rows, _HEAD_ROWS))
    if not head:
        raise InputError(f"{path} is empty. Check the file.")
    if likely_names is None:
        header, below = _numbered_columns(path, head)
    else:
        at, header = _header(path, head, {short_key(name) for name in likely_names if name})
        below = _past_units(path, head[at + 1 :])
    has_comments = 2 * sum(_is_comment(cells) for _, cells in below) <= len(below)
    body = _data_rows(path, header, chain(below, rows), has_comments)
    sample = list(islice(body, _HEAD_ROWS))
    if not sample:
        raise InputError(f"{path} has a header but no rows. Check the file.")
    names = _names(path, header, [cells for _, cells in sample])
    if columns := _in_bulk(source, sample[0], header, len(names)):
        lines = sample[0][0] + np.arange(len(columns[0]))
    else:
        fitted = _fitted(path, len(names), chain(sample, body), MAX_DAMAGED * growing)
        columns, lines = _row_by_row(fitted, len(names))
    return Grid(path, dict(zip(names, columns, strict=True)), lines, source.separator)


def _in_bulk(source: Rows, first: Row, header: list[str], width: int) -> list[Cells] | None:
    """The columns of a large file in which no rule leaves out a row, if polars is installed."""
    if len(source.text) < _MIN_BULK_CHARACTERS or not find_spec("polars"):
        return None
    from fedmq_shared.data.tables.bulk import clean_columns

    if not (columns := clean_columns(source, first, header, width)):
        return None
    last = [column.at(len(column) - 1) for column in columns]
    return None if _SUMMING_UP.fullmatch(last[0]) or not any(last[1:]) else columns


def _row_by_row(rows: Iterator[Row], width: int) -> tuple[list[Cells], Array]:
    """The columns of these rows, and their lines. Batches keep few texts in memory at once."""
    parts, lines = [], []
    while batch := list(islice(rows, _HEAD_ROWS + _BATCH_CELLS // width)):
        columns = zip(*(cells for _, cells in batch), strict=True)
        parts.append([Cells.of(each).mapped(lambda cell: cell.strip(SPACE)) for each in columns])
        lines.append(np.array([line for line, _ in batch]))
    return list(map(Cells.joined, zip(*parts, strict=True))), np.concatenate(lines)


def _filled(cells: Sequence[str]) -> list[str]:
    return [text for cell in cells if (text := cell.strip(SPACE))]


def _reach(cells: Sequence[str]) -> int:
    """How many cells there are up to the last that is filled."""
    return max((place for place, cell in enumerate(cells, 1) if cell.strip(SPACE)), default=0)


def _usual_width(head: list[Row]) -> int:
    counts = Counter(len(_filled(cells)) for _, cells in head)
    return max(counts, key=lambda count: (counts[count] * count, count))


def _has_number(cells: Sequence[str]) -> bool:
    return any(map(_NUMBER.fullmatch, _filled(cells)))


def _numbered_columns(path: Path, head: list[Row]) -> tuple[list[str], list[Row]]:
    """The names `column 1`, `column 2` and so on, and the rows that are below any title."""
    if head[0][0] == 0:
        raise InputError(f"{path} is JSON, whose keys name its columns. Leave out --no-header.")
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
    if head[0][0] == 0:  # the keys of JSON objects
        return 0, head[0][1]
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


def _data_rows(
    path: Path, header: list[str], rows: Iterator[Row], has_comments: bool
) -> Iterator[Row]:
    """The rows that are not comments, repeats of the header, or notes or totals at the end."""
    last: list[Row] = []
    sums_seen = set()  # a word that heads two rows, such as `average`, is a value
    for line, cells in rows:
        first = cells[0].strip(SPACE)
        if cells[1:] == header[1:] and first == header[0].strip(SPACE):
            continue
        if has_comments and first.startswith("#") and _is_comment(cells):
            continue
        lone_note = len(header) > 2 and not any(cells[1:]) and not _NUMBER.fullmatch(first)
        if lone_note or (_SUMMING_UP.fullmatch(first) and first not in sums_seen):
            sums_seen.add(first)
            last.append((line, cells))
            continue
        yield from last
        last.clear()
        yield line, cells
    for line, _ in last:
        log.info("%s: line %d is a note or a total, and is left out.", path.name, line)


def _names(path: Path, header: list[str], sample: list[list[str]]) -> list[str]:
    names = [" ".join(cell.strip(SPACE).split()) for cell in header[: _reach(header)]]
    one_longer = all(len(cells) > len(header) for cells in sample) and any(
        _reach(cells) == len(names) + 1 for cells in sample
    )
    if one_longer and len({cells[0] for cells in sample}) == len(sample):
        names.insert(0, "")  # R writes no heading above its row names
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{path} has over {MAX_COLUMNS} columns. Save it as .npz instead.")
    names = [name or f"column {place}" for place, name in enumerate(names, 1)]
    key, count = Counter(map(column_key, names)).most_common(1)[0]
    if count > 1:
        twice = next(name for name in names if column_key(name) == key)
        raise InputError(f"{path} has more than one column called {twice!r}. Rename one.")
    return names


def _fitted(path: Path, width: int, rows: Iterator[Row], tolerance: float) -> Iterator[Row]:
    """The rows, checked for too many or too few cells, which would shift values to other names.

    A share of such rows up to `tolerance` is left out.
    """
    misfits: list[tuple[int, int]] = []  # the line, and its count of cells
    count = line = 0
    for line, cells in rows:
        if misfits and not tolerance:
            break
        count += 1
        if len(cells) == width or (len(cells) > width and _reach(cells) <= width):
            yield line, cells[:width]
        else:
            misfits.append((line, len(cells)))
    is_cut_short = count > 1 and misfits and misfits[-1][0] == line and misfits[-1][1] < width
    if is_cut_short:
        misfits.pop()
    if len(misfits) > tolerance * count:
        raise InputError(
            f"{path}, line {misfits[0][0]} has {misfits[0][1]} cells, but there are {width} "
            "columns. Look for a missing or stray separator, such as a decimal comma without "
            "quotes."
        )
    if is_cut_short:
        log.warning(CUT_SHORT, path.name, line)
    if misfits:
        log.warning(
            "%s: lines with too many or too few cells, such as line %d, are left out: %d.",
            *(path.name, misfits[0][0], len(misfits)),
        )
