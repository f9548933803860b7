"""The rows of a CSV, TSV, JSON Lines or xlsx file, as text, each with its line number."""

import csv
import gzip
import json
import logging
import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from fedmq_shared.errors import InputError
from fedmq_shared.storage import decoded

log = logging.getLogger("fedmq")

CUT_SHORT = "%s: the last line, %d, is cut short, and is left out."
NO_LINE_END = "%s: the last line is left out until it has a line end."
SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", ".jsonl", ".ndjson", ".json", ".xlsx", ".xlsm")
MAX_BYTES = 2**30
SPACE = " \t\n\u00a0\u200b\u202f\ufeff"
_SEPARATORS = "\t;|, "  # on a tie the earlier wins, since decimal commas look like separators
_SAMPLE_LINES = 200
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]]+|(?:#|//).*)*")
_JSON_ARRAY = re.compile(rb"\s*\[\s*\{")
_TOPIC = r"([^\s{}\[\]\",;#][^{}\[\]\",;\n]{0,500})[ \t]"
_MESSAGE = re.compile(rf"{_TOPIC}(?=\{{\s*\")")  # a JSON object after its topic

Row = tuple[int, list[str]]


class Rows(NamedTuple):
    """A file's rows, which are parsed only as they are asked for."""

    rows: Iterator[Row]
    separator: str | None
    """None where the file itself tells numbers from text."""
    text: str = ""
    """What the rows of a separated file are parsed from."""


def read_rows(path: Path, *, whole_lines: bool = False) -> Rows:
    """Opens a table of any format.

    With `whole_lines`, a last line that has no line end may be half written, and is left out.
    """
    content = _content(path)
    if content.startswith(b"PK\x03\x04"):
        return Rows(_sheet_rows(path), None)
    text = decoded(_whole_lines(path, content) if whole_lines else content, path)
    if "\0" in text[:10_000]:
        raise InputError(f"{path} is not a table that fedmq reads. Save it as CSV or xlsx.")
    head = [line for line in islice(_lines(text, ""), _SAMPLE_LINES) if line.strip()]
    if 2 * sum(bool(_MESSAGE.match(line)) for line in head) > len(head):
        text = _with_topics_inside(path, text)
    if text.startswith("{", _next_object(text, 0)):
        return Rows(_json_rows(path, text), None)
    declared = re.match(r'"?sep=(.)"?\n', text)
    separator = declared[1] if declared else _separator_of(text)
    for end in {";", ",", "|"} - {separator}:  # some loggers end each record with one
        if 2 * sum(line.rstrip().endswith(end) for line in head) > len(head):
            text = re.sub(rf"(?m)[{end}] *$", "", text)
    return Rows(_separated_rows(path, text, separator), separator, text)


def _with_topics_inside(path: Path, text: str) -> str:
    """JSON Lines from lines of `topic {...}` or `time topic {...}`, as MQTT clients print them."""
    lines, others = text.split("\n"), []
    for at, line in enumerate(lines):
        if message := _MESSAGE.match(line):
            before = re.fullmatch(r"([0-9][-0-9:.+TZ ]*[ \t])?(.*)", message[1].strip())
            assert before
            keys = {"topic": before[2]} | ({"received time": before[1]} if before[1] else {})
            lines[at] = f"{json.dumps(keys)[:-1]},{line[message.end() + 1 :]}"
        elif line.strip():
            lines[at] = ""
            others.append(at + 1)
    if others:
        note = "%s: lines that hold no JSON object, left out: %d, from line %d."
        log.warning(note, path.name, len(others), others[0])
    return "\n".join(lines)


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            blocks = iter(lambda: file.read(2**20), b"")
            too_large = path.stat().st_size > MAX_BYTES
            content = b"" if too_large else b"".join(islice(blocks, MAX_BYTES // 2**20 + 1))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Check the path and the file.") from None
    if too_large or len(content) > MAX_BYTES:
        raise InputError(f"{path} is over 1 GiB, the limit for a table. Split it by device.")
    return content


def _whole_lines(path: Path, content: bytes) -> bytes:
    end = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
    if end % 2 and content[end : end + 1] == b"\0":  # the line end of UTF-16 has two bytes
        end += 1
    if not end or content[end:].strip(b" \t\0\x1a") in (b"", b"}") or _JSON_ARRAY.match(content):
        return content
    log.warning(NO_LINE_END, path.name)
    return content[:end]


def _lines(text: str, separator: str) -> Iterator[str]:
    for match in re.finditer(r".*\n|.+", text):
        yield " ".join(match[0].split()) if separator == " " else match[0]


def _reader(text: str, separator: str, *, strict: bool) -> Any:
    lines = _lines(text, separator)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _separator_of(text: str) -> str:
    """The separator that gives the most lines the same number of cells."""

    def agreement(separator: str) -> float:
        try:
            sample = list(islice(_reader(text, separator, strict=False), _SAMPLE_LINES))
        except csv.Error:
            return 0
        widths: dict[int, float] = defaultdict(float)
        for cells in (cells for cells in sample if len(cells) > 1):
            widths[len(cells)] += 0.5 if cells[1:] == [""] else 1  # it may only end the line
        return max(widths.values(), default=0) * (0.3 if separator == " " else 1)

    scores = {separator: agreement(separator) for separator in _SEPARATORS}
    best = max(scores.values())
    return next(s for s in _SEPARATORS if scores[s] >= 0.8 * best) if best else ","


def _separated_rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader, line = _reader(text, separator, strict=False), 1
    try:
        for cells in reader:
            if reader.line_num > line + 20 or (reader.line_num > line and _unclosed(cells, text)):
                raise csv.Error("a quotation mark is not closed")
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check its quotation marks.") from None


def _unclosed(cells: list[str], text: str) -> bool:
    return "\n" in cells[-1] and text.endswith(f'"{cells[-1]}')


def _cell(value: object) -> str:
    return "" if value is None else str(value)


def _flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict | list):
            inner = value if isinstance(value, dict) else {str(n): v for n, v in enumerate(value)}
            yield from _flat(inner, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}".strip(), _cell(value)


def _next_object(text: str, start: int) -> int:
    between = _BETWEEN_OBJECTS.match(text, start)
    return between.end() if between else start


def _json_records(
    path: Path, text: str, *, warn: bool = False
) -> Iterator[tuple[int, dict[str, str]]]:
    """The objects of a file, whether on any number of lines or in one array, and their lines."""
    decoder, line, end = json.JSONDecoder(), 1, 0
    while (start := _next_object(text, end)) < len(text):
        line += text.count("\n", end, start)
        try:
            record, end = decoder.raw_decode(text, start)
            yield line, dict(_flat(record))
        except (ValueError, RecursionError, AttributeError):
            rest = text[start:].rstrip()
            if line > 1 and "\n" not in rest and not rest.endswith("}"):
                if warn:
                    log.warning(CUT_SHORT, path.name, line)
                return
            raise InputError(
                f"{path}, line {line}: this is not a JSON object. Correct it."
            ) from None
        line += text.count("\n", start, end)


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    names: dict[str, str] = {}
    for _, record in _json_records(path, text):  # a key may first appear on any line
        for key in record:
            names.setdefault(key.casefold(), key)
    yield 0, list(names.values())
    for line, record in _json_records(path, text, warn=True):
        folded = {key.casefold(): value for key, value in record.items()}
        yield line, [folded.get(key, "") for key in names]


def _sheet_rows(path: Path) -> Iterator[Row]:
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
            sheets = []
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # writers misstate them
                sheets.append([list(map(_cell, row)) for row in sheet.iter_rows(values_only=True)])
    except Exception as error:  # openpyxl lets its XML parser's errors through
        raise InputError(f"Cannot read {path}: {error}. Save it again as xlsx or CSV.") from None
    rows = max(sheets, key=lambda sheet: sum(map(any, sheet)))
    width = max(map(len, rows), default=0)
    return ((line, row + [""] * (width - len(row))) for line, row in enumerate(rows, 1))
