"""Finds the header and the rows of data among a file's titles, units, comments and totals."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, compress
from pathlib import Path

import numpy as np

from fedmq_shared.config.settings import Data
from fedmq_shared.data.notices import log
from fedmq_shared.data.tables.formats.cells import Cells, ranks
from fedmq_shared.data.tables.formats.damage import CUT_SHORT, NoRows, is_accident, left_out
from fedmq_shared.data.tables.formats.parser import Rows
from fedmq_shared.data.tables.formats.rows import CLOCK_STAMP, read_rows
from fedmq_shared.data.tables.grids.grid import USUAL_LABELS, Grid
from fedmq_shared.data.tables.grids.numbers import NO_READING, Column
from fedmq_shared.errors import InputError
from fedmq_shared.schema import column_key, short_key
from fedmq_shared.tensors.packing import Array

MAX_COLUMNS = 5000
_HEAD_ROWS, _MAX_UNIT_ROWS = 100, 4
_NUMBER = re.compile(r"[-+−]?[\d.,' ]*\d([eE][-+]?\d+)?")
_SUMMING_UP = re.compile(r"(grand |sub)?(totals?|sum|average|mean)\b.{0,20}", re.IGNORECASE)
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's error

_Head = list[list[str]]


def read_grid(path: Path, settings: Data, named: Sequence[str], *, growing: bool) -> Grid:
    """Reads a table in which the user has `named` some columns."""
    wanted = {short_key(part) for name in named for part in (name, name.partition("=")[0])}
    source = read_rows(path, wanted, settings.group, growing=growing)
    blocks: Iterator[Rows] = (rows[rows.reaches > 0] for rows in source.blocks)
    if not (first := next(filter(len, blocks), None)):
        raise NoRows(f"{path} is empty. Check the file.")
    if (header := source.names) and not settings.header:
        raise InputError(f"{path} is JSON, whose keys name its columns. Leave out --no-header.")
    if not header:
        header, first = _past_header(path, first, wanted if settings.header else None)
        blocks = (_data_rows(path, rows, header) for rows in chain([first], blocks))
        if not (first := next(filter(len, blocks), None)):
            raise NoRows(f"{path} has a header but no rows. Check the file.")
    names, repeated = _names(path, header, _head(first))
    blocks, is_text = chain([first], blocks), bool(source.separator)
    texts, lines = _fitting(path, blocks, len(names), is_text=is_text, growing=growing)
    cells = {name: Cells.packed(np.concatenate(texts.pop(0))) for name in names}
    columns = {name: Column(c.texts, c.codes, settings.missing) for name, c in cells.items()}
    has_keys = bool(source.names)
    return Grid(path, settings, growing, columns, lines, source.separator, has_keys, repeated)


def _head(rows: Rows) -> _Head:
    return [rows.row(at) for at in range(min(len(rows), _HEAD_ROWS))]


def _filled(cells: Sequence[str]) -> list[str]:
    return list(filter(None, cells))


def _reach(cells: Sequence[str]) -> int:
    """How many cells there are up to the last that is filled."""
    return max((place for place, cell in enumerate(cells, 1) if cell), default=0)


def _are_numbers(cells: Sequence[str]) -> list[bool]:
    return [_NUMBER.fullmatch(cell) is not None for cell in cells]


def _past_header(path: Path, rows: Rows, wanted: set[str] | None) -> tuple[list[str], Rows]:
    """The header, and the rows below it and its units. With None as `wanted`, they are numbered."""
    head = _head(rows)
    if wanted is None:
        data = [row for row in head if any(_are_numbers(row)) and not _COMMENT.match(row[0])]
        width = Counter(map(len, data or head)).most_common(1)[0][0]
        full = [row for row in data or head if len(row) == width]
        at, last = head.index(full[0]), max(map(_reach, full))
        left_out(path, rows.lines[:at].tolist(), "lines that are taken for a title")
        return [f"column {n}" if n <= last else "" for n in range(1, width + 1)], rows[at:]
    at, header = _header(path, head, {*wanted, *USUAL_LABELS})
    start = at + 1 + _unit_rows(head[at + 1 :])
    for line in rows.lines[at + 1 : start]:
        log.info("%s: line %d is taken for units, and is left out.", path.name, line)
    return header, rows[start:]


def _header(path: Path, head: _Head, likely: Collection[str]) -> tuple[int, list[str]]:
    """The header and its place: a full row with a likely name, or the fullest row of words."""
    counts = Counter(len(_filled(cells)) for cells in head)
    width = max(counts, key=lambda count: (counts[count] * count, count))
    uncommented = [[first.lstrip("# ") or first, *others] for first, *others in head]
    for wanted in (likely, {"value"}):  # with one measurement a row, the names are in the cells
        named = [
            (bool(_COMMENT.match(head[at][0])), abs(len(_filled(names)) - width), at, names)
            for at, names in enumerate(uncommented)
            if len(_filled(names)) >= max(2, width - 1)
            if any(
                short_key(name) in wanted and not _is_value(head, at, place)
                for place, name in enumerate(names)
            )
        ]
        if named:
            return min(named)[2:]
    candidates = []
    for at, cells in enumerate(uncommented):
        filled, numbers = _filled(cells), sum(_are_numbers(head[at]))
        if len(filled) == 1 and len(words := filled[0].split()) == width:
            candidates.append((width - 1.5, at, words))  # a header with spaces, over tabs
            continue
        is_numbered = filled[:3] in (["0", "1", "2"], ["1", "2", "3"])
        if is_numbered and not candidates and numbers < len(filled) == width:
            return at, cells  # such as pandas writes for an array and its label
        is_title = not candidates and 2 * numbers < len(filled) > width + 1
        if numbers and not is_title and len(filled) > max(0.6 * width, min(2, width - 1)):
            break
        if not numbers:
            candidates.append((min(len(filled), width), at, cells))
    fullness, at, cells = max(candidates, key=lambda each: each[0], default=(0, 0, []))
    if not fullness or fullness < width / 2 - 1:
        raise InputError(f"{path} has no row of column names above its data. Add --no-header.")
    return at, cells


def _is_value(head: _Head, at: int, place: int) -> bool:
    """Whether a word is data: it is among numbers, and recurs in its column or under a like row."""
    cells, kinds = head[at], _are_numbers(head[at])
    recurs = any(other != cells and other[place:][:1] == [cells[place]] for other in head)
    return any(kinds) and (recurs or (at > 0 and _are_numbers(head[at - 1]) == kinds))


def _unit_rows(rows: _Head) -> int:
    """How many of the rows below the header hold units and the like.

    Such a row has no number. Nor has data from before the first reading, but at least half of
    its words, such as a class or the form of a time, are found in the data below.
    """
    has_number = [any(_are_numbers(cells)) for cells in rows]
    count = has_number.index(True) if any(has_number[: _MAX_UNIT_ROWS + 1]) else 0
    if has_number[count : count + 2] != [True, True] or _COMMENT.match(rows[0][0]):
        return 0
    for at, cells in enumerate(rows[:count]):
        repeats = [row for row in rows[at + 1 : count] if row == cells]
        below = set().union(*map(_words, [*repeats, *compress(rows, has_number)]))
        found, others = _words(cells) & below, {word for _, word in _words(cells) - below}
        if len(found) >= max(1, len(others)):
            return at
    return count


def _words(cells: Sequence[str]) -> set[tuple[int, str]]:
    """The cells that say something, with their places, and with each number in them as a 0."""
    filled = (each for each in enumerate(cells) if not re.match(NO_READING, each[1]))
    return {(place, re.sub(r"\d+", "0", cell)) for place, cell in filled}


def _data_rows(path: Path, rows: Rows, header: list[str]) -> Rows:
    """The rows that are not comments, repeats of the header, or notes or totals at the end."""
    is_aside = rows.having("#", 0)
    is_aside[is_aside] = Cells.packed(rows[is_aside].texts(0)).where(_COMMENT.match)
    if 2 * is_aside.sum() > len(rows):  # then they are values, such as colours
        is_aside[:] = False
    last, own = _reach(header) - 1, slice(len(header) > 2, len(header))  # the first may be a time
    for at in np.flatnonzero(rows.having(header[last], last)).tolist():
        is_aside[at] |= _filled(rows.row(at)[own]) == _filled(header[own])
    rows = rows[~is_aside]
    while rows.is_last_block and len(rows):
        first, *others = rows.row(-1)
        is_note = len(header) > 2 and not any(others) and not _NUMBER.fullmatch(first)
        is_total = _SUMMING_UP.fullmatch(first)  # unless it heads another row too, as a value
        if not is_note and (not is_total or first.encode() in rows[:-1].texts(0)):
            break
        log.info("%s: line %d is a note or a total, and is left out.", path.name, rows.lines[-1])
        rows = rows[:-1]
    return rows


def _names(path: Path, header: list[str], sample: _Head) -> tuple[list[str], frozenset[str]]:
    """A name of its own for each column, and those of the columns that had the same."""
    names = [" ".join(cell.split()) for cell in header[: _reach(header)]]
    one_longer = min(map(len, sample)) > len(header) and len(names) + 1 in map(_reach, sample)
    if one_longer and len({cells[0] for cells in sample}) == len(sample):
        names.insert(0, "")  # R writes no heading above its row names
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{path} has over {MAX_COLUMNS} columns. Save it as .npz instead.")
    names[0] = re.sub(f"^{CLOCK_STAMP}$", "time", names[0])  # a terminal stamps the header too
    names = [name or f"column {place}" for place, name in enumerate(names, 1)]
    keys = np.array(list(map(column_key, names)))
    names = [f"{name} ({n + 1})" if n else name for name, n in zip(names, ranks(keys), strict=True)]
    seen = Counter(keys)
    return names, frozenset(name for name, key in zip(names, keys, strict=True) if seen[key] > 1)


def _fitting(
    path: Path, blocks: Iterable[Rows], width: int, *, is_text: bool, growing: bool
) -> tuple[list[list[Array]], Array]:
    """Each column's texts by block, and the lines, of the rows with a cell for each column.

    In other rows, values may have shifted. Those that hold no number are status messages.
    """
    columns: list[list[Array]] = [[] for _ in range(width)]
    lines, misfits, sample = list[Array](), list[tuple[int, list[str], bool]](), _Head()
    for rows in blocks:
        fits = ~rows.has_open_quote & (rows.reaches <= width)
        if is_text:
            fits &= rows.widths >= width
        if rows.is_last_block and len(rows) > 1 and not fits[-1] and rows.widths[-1] < width:
            log.warning(CUT_SHORT, path.name, rows.lines[-1])
            rows, fits = rows[:-1], fits[:-1]
        unfit, rows = rows[~fits], rows[fits]
        misfits += [
            (n, unfit.row(at), unfit.has_open_quote[at]) for at, n in enumerate(unfit.lines)
        ]
        sample = sample or _head(rows)
        lines.append(rows.lines)
        for place, texts in enumerate(columns):
            texts.append(rows.texts(place))
    has_numbers = any(any(_are_numbers(cells)) for cells in sample)
    damaged = [each for each in misfits if not has_numbers or any(_are_numbers(each[1]))]
    if not is_accident(len(damaged), sum(map(len, lines)) + len(misfits), growing=growing):
        line, cells, has_open_quote = damaged[0]
        cause = (
            f" has {len(cells)} cells, but there are {width} columns. Look for a missing or stray "
            "separator, such as a decimal comma without quotes."
        )
        unclosed = ": a quotation mark is not closed. Close or remove it."
        raise InputError(f"{path}, line {line}{unclosed if has_open_quote else cause}")
    left_out(path, [line for line, *_ in misfits], "lines with too many or too few cells")
    return columns, np.concatenate(lines)
