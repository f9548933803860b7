"""A table's columns by name, with the line of each row, so that a message can point at a cell."""

import difflib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from fedmq_shared.config.settings import Data
from fedmq_shared.data.notices import log
from fedmq_shared.data.tables.formats.damage import is_accident
from fedmq_shared.data.tables.formats.messages import device_and_name
from fedmq_shared.data.tables.formats.objects import TOPIC
from fedmq_shared.data.tables.grids.numbers import Column
from fedmq_shared.errors import InputError
from fedmq_shared.schema import column_key, short_key
from fedmq_shared.tensors.packing import Array

USUAL_LABELS = ("label", "class", "target")


@dataclass(frozen=True)
class Grid:
    """A table's cells as text under their column names, and the settings to read them by."""

    path: Path
    settings: Data
    growing: bool
    columns: dict[str, Column]
    """A column that had no name is called `column N`, and a second `x` is called `x (2)`."""
    lines: Array
    separator: str | None
    has_keys: bool
    """Whether each row named its own values, so that rows may be of different kinds."""
    repeated: frozenset[str]
    """The columns that had the name of another."""

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    @cached_property
    def _by_key(self) -> dict[str, str]:
        """Each column by its whole name, and by its name without a serial number if unique."""
        whole = {column_key(name): name for name in self.columns}
        short = Counter(map(short_key, self.columns))
        return {short_key(n): n for n in whole.values() if short[short_key(n)] == 1} | whole

    def match(self, name: str | None) -> str:
        """The column that a user means by `name`, or else no text."""
        if name and TOPIC in self.columns and column_key(name) not in self._by_key:
            name = device_and_name(name)[1]
        keys = (column_key(name), short_key(name)) if name else ()
        return next((self._by_key[key] for key in keys if key in self._by_key), "")

    def find(self, name: str, flag: str) -> str:
        """The column that a user means by `name`, or else an error that names `flag`."""
        if column := self.match(name):
            return column
        near = difflib.get_close_matches(column_key(name), self._by_key, n=1)
        fix = f"Did you mean {self._by_key[near[0]]!r}?" if near else f"It has: {self.listing}."
        raise InputError(f"{self.path} has no column {name!r} for {flag}. {fix}")

    def rejoined(self, parts: Sequence[str]) -> list[str]:
        """Names from a list that was split at commas, some of which are within columns' names."""
        if all(map(self.match, parts)):
            return list(parts)
        most = 1 + max(name.count(",") for name in self.columns)
        names, start = [], 0
        while start < len(parts):
            runs = (parts[start : start + count] for count in range(most, 1, -1))
            run = next((r for r in runs if self.match(", ".join(r))), parts[start : start + 1])
            names.append(", ".join(run))
            start += len(run)
        return names

    @property
    def listing(self) -> str:
        return ", ".join(islice(self.columns, 30))

    def fault(self, name: str, where: Array, problem: str) -> InputError:
        """An error about the first cell of a column for which `where` holds."""
        row = int(where.argmax())
        place = f"{self.path}, line {self.lines[row]}, column {name!r}"
        return InputError(f"{place}: {self[name].at(row)[:60]!r} {problem}")

    def filter(self, kept: Array) -> "Grid":
        if kept.all():
            return self
        columns = {name: column[kept] for name, column in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[kept])

    def numbers(self, name: str) -> Array:
        """Floats, with NaN for an empty cell and for a few that are no number."""
        column, mark = self[name], self.settings.decimal or self._mark_in(name)
        if (wrong := ~(column.written_with[mark] | column.no_reading)).any():
            fault = self.fault(name, wrong, f"is not a number with a decimal {mark}.")
            if not is_accident(wrong.sum(), len(wrong), growing=self.growing):
                raise InputError(
                    f"{fault} Correct the cell, name it with --missing if it means no reading, or "
                    "leave the column out with --features."
                )
            log.warning("%s Such cells count as empty.", fault, extra={"about": name})
        values = column.numbers(mark)
        if not (self.settings.decimal or column.marks) and _falls_apart(np.abs(values[:1000])):
            log.warning(
                "%s: %s is read with a decimal %s, but its fractions lie far below its whole "
                "numbers. If that mark groups thousands, save the file without it.",
                *(self.path.name, name, mark),
                extra={"about": name},
            )
        return values

    @cached_property
    def _marks(self) -> set[str]:
        return {mark for each in self.columns.values() if each.is_numeric for mark in each.marks}

    def _mark_in(self, name: str) -> str:
        """The column's decimal mark, told by its own cells or else by the file's."""
        column = self[name]
        ambiguous = column.written_with["point"] & column.looks_like("[.,]")
        if column.marks or not ambiguous.any():
            return max(column.marks, key=column.marks.__getitem__, default="point")
        is_plain = not (self._marks or column.looks_like(",").any() or self.separator == ";")
        if is_plain or self._marks == {"point"}:
            return "point"
        if self._marks == {"comma"} and self.separator:
            return "comma"
        problem = "has a decimal mark or a thousands mark. Add --decimal point or --decimal comma."
        raise self.fault(name, ambiguous, problem)


def _falls_apart(values: Array) -> bool:
    """Whether these look like 950 and 1,050 read as 950 and 1.05."""
    whole, fractions = values[values % 1 == 0], values[values % 1 > 0]
    are_enough = min(len(whole), len(fractions)) > 2
    return bool(are_enough and 20 * np.median(fractions) < np.median(whole) < 1000)
