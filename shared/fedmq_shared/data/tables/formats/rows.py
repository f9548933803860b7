"""Opens a table of any format, and gives its rows."""

import gzip
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedmq_shared.data.notices import log
from fedmq_shared.data.tables.formats.damage import without_noise
from fedmq_shared.data.tables.formats.messages import (
    PAYLOAD,
    are_messages,
    messages_in,
    side_by_side,
)
from fedmq_shared.data.tables.formats.objects import Record, as_rows, objects_in
from fedmq_shared.data.tables.formats.parser import Rows, in_blocks, parsed
from fedmq_shared.errors import InputError
from fedmq_shared.text import decoded

NO_LINE_END = "%s: the last line is left out until it has a line end."
SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", ".jsonl", ".ndjson", ".json", ".xlsx", ".xlsm")
MAX_BYTES = 2**30
_SEPARATORS = "\t;|, "  # on a tie the earlier wins, since decimal commas look like separators
_SAMPLE_LINES = 200
_TYPED_ROWS = 1024  # at a time, so that a small device has room for its store of readings
_JSON_ARRAY = re.compile(rb"\s*\[\s*\{")
_PLAINLY = {"\u00a0": " ", "\u202f": " ", "\u200b": "", "\ufeff": ""}
_PLAINLY |= {chr(0xFEE0 + ord(sign)): sign for sign in "0123456789.-"}  # full-width forms
CLOCK_STAMP = r"(\d{4}-\d\d-\d\d[ T])?(\d\d?:\d\d:\d\d[.:\d]*)"
_STAMP = re.compile(rf"(?m)^\[?{CLOCK_STAMP}(?: -?> |\] )")  # as a terminal begins each line


class Unfinished(type(Path())):  # type: ignore[misc]
    """The path of a table whose last line may be half written, and is left out if it has no end."""


class Excerpt(Unfinished):
    """The path of a table, with some of its lines, which are read in place of the file."""

    content: bytes


class Source(NamedTuple):
    """A file's rows, and what its format says of them."""

    blocks: Iterator[Rows]
    separator: str | None
    """None where the file itself tells numbers from text."""
    names: list[str] | None = None
    """The names of the columns, where each reading names its values."""


def read_rows(path: Path, wanted: set[str], group: str | None, *, growing: bool) -> Source:
    content = path.content if isinstance(path, Excerpt) else _content(path)
    if content.startswith(b"PK\x03\x04"):
        return Source(_typed(_sheet_rows(path)), None)
    content = without_noise(path, content.lstrip(b"\0"))
    text = decoded(_whole_lines(path, content) if isinstance(path, Unfinished) else content, path)
    del content
    if "\0" in text[:100]:
        raise InputError(f"{path} is not a table that fedmq reads. Save it as CSV or xlsx.")
    for odd, plain in _PLAINLY.items():
        text = text.replace(odd, plain)
    head = [line[0].strip() for line in islice(re.finditer(r"\S.*", text), _SAMPLE_LINES)]
    records: Iterable[Record] | None
    if has_messages := are_messages(head):
        records = messages_in(path, text)
    else:
        records = objects_in(path, text, wanted, group, growing=growing)
    if records is None:
        return _separated(text, head)
    if has_messages or f'"{PAYLOAD}"' in text:
        records = side_by_side(path, records)
    names, lines = list[str](), list[int]()
    blocks, line_of_row = _typed(as_rows(path, records, names, lines)), np.array([0, *lines, 0])
    return Source((replace(rows, lines=line_of_row[rows.lines]) for rows in blocks), None, names)


def _separated(text: str, head: list[str]) -> Source:
    declared = re.match(r'"?sep=([\t -~])"?\n', text)
    sample, stamps = _STAMP.subn("", "\n".join(head))
    separator = declared[1] if declared else _separator_of(sample)
    if 2 * stamps > len(head):
        text = _STAMP.sub(lambda at: (at[1] or "").replace(" ", "T") + at[2] + separator, text)
    for end in {";", ",", "|"} - {separator}:  # some loggers end each record with one
        if 2 * sum(line.endswith(end) for line in head) > len(head):
            text = re.sub(rf"(?m)[{end}] *$", "", text)
    return Source(in_blocks(text, separator), separator)


def _typed(rows: Iterable[Iterable[object]]) -> Iterator[Rows]:
    """The rows of a format that has told its cells apart."""
    lines = ("\x1f".join(str(cell).replace("\x1f", " ") for cell in row) for row in rows)
    lines = (line.replace("\n", " ").replace("\r", " ").replace('"', "'") + "\n" for line in lines)
    parts = iter(lambda: "".join(islice(lines, _TYPED_ROWS)), "")
    return in_blocks("".join(parts), "\x1f", _TYPED_ROWS)


def _separator_of(sample: str) -> str:
    """The separator that gives the most lines the same number of cells."""

    def agreement(separator: str) -> float:
        rows = parsed(sample, separator)
        may_end_the_line = (rows.widths == 2) & (rows.reaches == 1)
        counts = np.bincount(rows.widths, np.where(may_end_the_line, 0.5, 1))
        return float(counts[2:].max(initial=0)) * (0.3 if separator == " " else 1)

    scores = {separator: agreement(separator) for separator in _SEPARATORS}
    best = max(scores.values())
    return next(s for s in _SEPARATORS if scores[s] >= 0.8 * best) if best else ","


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            size = path.stat().st_size
            blocks = iter(lambda: file.read(max(size if file is raw else 0, 2**20)), b"")
            content = b"" if size > MAX_BYTES else b"".join(islice(blocks, MAX_BYTES // 2**20 + 1))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Check the path and the file.") from None
    if max(size, len(content)) > MAX_BYTES:
        raise InputError(f"{path} is over 1 GiB, the limit for a table. Split it by device.")
    return content


def _whole_lines(path: Path, content: bytes) -> bytes:
    end = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
    if end % 2 and content[end : end + 1] == b"\0":  # the line end of UTF-16 has two bytes
        end += 1
    is_closed = content[end:].strip(b" \t\0\x1a") in (b"", b"}", b"]")
    if not end or is_closed or _JSON_ARRAY.match(content):
        return content
    log.warning(NO_LINE_END, path.name)
    return content[:end]


def _sheet_rows(path: Path) -> list[list[object]]:
    """The rows of a workbook's fullest sheet."""
    if not find_spec("openpyxl"):
        raise InputError(f"Reading {path} needs openpyxl. Install it, or save the sheet as CSV.")
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.filelist) > MAX_BYTES:
                raise ValueError("unpacked, it is over 1 GiB")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # writers misstate them
            sheets = [list(sheet.iter_rows(values_only=True)) for sheet in book.worksheets]
    except Exception as error:  # openpyxl lets its XML parser's errors through
        raise InputError(f"Cannot read {path}: {error}. Save it again as xlsx or CSV.") from None
    rows = max(sheets, key=lambda sheet: sum(map(any, sheet)))
    return [["" if cell is None else cell for cell in row] for row in rows]
