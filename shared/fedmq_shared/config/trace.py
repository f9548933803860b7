"""A trace: when a device is online, and how fast its link and its processor are, over time."""

import bisect
import csv
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, cast

from fedmq_shared.config.specs import Spec, path
from fedmq_shared.config.units import parse_duration, parse_rate
from fedmq_shared.errors import InputError
from fedmq_shared.text import decoded

MAX_TRACE = 2**17  # characters; it is stored with the settings
FIRST_DATE = 1e9  # seconds; a trace that begins later has a clock's times
_FLAGS = {"1": 1.0, "true": 1.0, "yes": 1.0, "0": 0.0, "false": 0.0, "no": 0.0}
_PARSERS: dict[str, Any] = {
    "seconds": parse_duration,
    "online": lambda cell: _FLAGS[cell.lower().removesuffix(".0")],
    "bandwidth": parse_rate,
    "speed": float,
}
_WANTED = {
    "seconds": "a time that is later than the row before",
    "online": "1 or 0",
    "bandwidth": "a rate above 0, such as 100kbit/s; for no link, set online to 0",
    "speed": "a number of examples a second, above 0",
}

Change = tuple[float, float]
"""A time, and the value that holds from then on."""


@dataclass(frozen=True)
class Trace(Spec):
    """A CSV file's changes to each column. It is stored as its text, so it needs no file again."""

    changes: dict[str, list[Change]] = field(hash=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a trace from its file's path, or from the content itself."""
        if "\n" not in text:
            text = _content_of(Path(cast(str, path(text))).expanduser())
        if len(text) > MAX_TRACE:
            raise ValueError(f"it is over {MAX_TRACE:,} characters; keep only the rows that change")
        (_, head), *rows = _rows_of(text) or [(1, [])]
        head = [name.lower() for name in head]
        if not ({"seconds"} < set(head) <= _PARSERS.keys() and len(set(head)) == len(head)):
            raise ValueError("its columns must be seconds, and any of online, bandwidth and speed")
        changes: dict[str, list[Change]] = {name: [] for name in head if name != "seconds"}
        last = -1.0
        for line, row in rows:
            if len(row) > len(head):
                raise ValueError(f"line {line} should have {len(head)} cells")
            cells = dict(zip(head, row, strict=False))
            last = _value("seconds", cells.pop("seconds", ""), line, above=last)
            if last >= FIRST_DATE and line == rows[0][0]:
                raise ValueError("its seconds must count from the start of the run, not from 1970")
            for name in filter(cells.get, cells):
                least = -1 if name == "online" else 0
                changes[name].append((last, _value(name, cells[name], line, above=least)))
        if last < 0:
            raise ValueError("it has no rows")
        return cls(text, changes)

    def value_at(self, column: str, seconds: float, usual: float) -> float:
        """The column's value at that time. Before its first row, that is `usual`."""
        changes = self.changes.get(column, [])
        index = bisect.bisect(changes, (seconds, math.inf))
        return changes[index - 1][1] if index else usual

    def duration(self, column: str, start: float, usual: float, amount: float) -> float:
        """The seconds that this amount takes, from `start`, at the column's changing rate."""
        changes, rate, now = (
            self.changes.get(column, []),
            self.value_at(column, start, usual),
            start,
        )
        for index in range(bisect.bisect(changes, (start, math.inf)), len(changes)):
            time, next_rate = changes[index]
            if amount <= (time - now) * rate:
                break
            amount, now, rate = amount - (time - now) * rate, time, next_rate
        return now - start + amount / rate


def _content_of(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_TRACE)
        # One that was cut short is left at its full length, so that it is refused for that.
        return (decoded(content, file) if len(content) < MAX_TRACE else " " * MAX_TRACE) + "\n"
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from None
    except InputError:
        raise ValueError("it is not text; save it as CSV") from None


def _rows_of(text: str) -> list[tuple[int, list[str]]]:
    """The number and the cells of each line that has any, as spreadsheets and pandas save them."""
    separator = found[0] if (found := re.search("[,;\t]", text)) else ","
    lines = (text.replace(",", ".") if separator == ";" else text).splitlines()
    rows = []
    for number, row in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True), 1):
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells and cells != ["sep="]:
            rows.append((number, cells))
    has_index = bool(rows) and not rows[0][1][0]
    return [(number, cells[has_index:]) for number, cells in rows]


def _value(column: str, cell: str, line: int, *, above: float) -> float:
    try:
        if above < (value := float(_PARSERS[column](cell))) < 1e15:
            return value
    except (ValueError, KeyError):
        pass
    raise ValueError(f"{column} in line {line} should be {_WANTED[column]}")
