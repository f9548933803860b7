"""Makes the next example from a plain row, without the cost of the table reader.

It learns from the reader's own result which cells are the inputs, and is used only if it gives that
result too. A row that is in any way unlike those before it is left to the reader.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from fedmq_shared.config.settings import Data
from fedmq_shared.data.tables.columns.table import Table
from fedmq_shared.schema import Schema, column_key
from fedmq_shared.tensors.packing import Array

_USUAL_SPREADS = 10  # within which the reader takes no value for a glitch
_LARGEST = 1e12  # and up to which it leaves a detector's inputs as they are
_NO_GAP = 1.5  # times the usual step
_UNLIKE = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)

Cells = dict[str, Any]


@dataclass
class _Series:
    """The latest window of one series, and the steps in time that would continue it."""

    window: Array
    time: float = 0.0
    usual_step: float = 0.0
    steps: tuple[float, float] = (0.0, 0.0)  # the least and the greatest in that window

    def is_continued_at(self, time: float) -> bool:
        step = time - self.time
        return 0 < step <= _NO_GAP * self.usual_step or self.steps[0] <= step <= self.steps[1]


class Shortcut:
    """Continues the series of a table whose `texts` are a line for each row, under `header`.

    `examples` holds the reader's example for each row that has one.
    """

    def __init__(
        self,
        schema: Schema,
        settings: Data,
        header: bytes,
        table: Table,
        texts: Sequence[bytes],
        examples: dict[int, Array],
    ) -> None:
        self._schema, self._length = schema, settings.window or 1
        self._missing = [number for text in settings.missing for number in _as_number(text)]
        self._mean, std = (part.ravel() for part in schema.scaling())
        self._reach = _LARGEST if schema.task == "anomaly" else _USUAL_SPREADS * std
        self._series: dict[tuple[Any, ...], _Series] = {}
        self._naming: list[str] = []  # the columns that may tell series apart
        self._clock = ""
        self._separator = max(b"\t;|,", key=header.count).to_bytes() if header else b""
        with suppress(*_UNLIKE):
            self._names = self._split(header) if header else []
            self._learn(settings, table, [self._cells(text) for text in texts], examples)

    def example(self, text: bytes) -> tuple[Array, Cells] | None:
        """The example that ends with this row, and the row's cells; or None if it is unusual."""
        if not self._series:
            return None
        try:
            cells = self._cells(text)
            series, values = self._series[self._key(cells)], self._values(cells)
            time = _moment(cells[self._clock]) if self._clock else 0.0
        except _UNLIKE:
            return None
        is_usual = (np.abs(values - self._mean) <= self._reach).all()
        if not (is_usual and series.is_continued_at(time)):
            return None
        series.window, series.time = np.column_stack([series.window[:, 1:], values]), time
        return series.window.reshape(self._schema.shape), cells

    def _learn(
        self, settings: Data, table: Table, rows: list[Cells], examples: dict[int, Array]
    ) -> None:
        names = list(rows[-1])
        places = self._schema.places_in(names)
        self._features = [names[place] for place in places]  # type: ignore[index]
        series = [np.flatnonzero(table.series == code) for code in np.unique(table.series)]
        if settings.has_windows:
            aside = {*table.times.columns, *(n for n in names if _is_label(n, settings))}
            self._naming = [
                name
                for name in names
                if name not in aside
                if all(len({rows[at].get(name) for at in own}) == 1 for own in series)
            ]
        if self._length > 1 and np.isfinite(table.times.values).any():
            self._clock = _clock_of(table, rows)
        keys = [self._key(rows[own[-1]]) for own in series]
        if self._length > 1 and len(set(keys)) < len(keys):
            return
        for key, own in zip(keys, series, strict=True):
            if own[-1] in examples:
                with suppress(*_UNLIKE):
                    self._series[key] = self._latest([rows[at] for at in own], examples[own[-1]])

    def _latest(self, rows: list[Cells], example: Array) -> _Series:
        series = _Series(example.reshape(-1, self._length))
        count = self._length if self._schema.horizon else 1  # a forecast may thin, or fill, its own
        own = np.column_stack([self._values(row) for row in rows[-count:]])
        if not np.array_equal(own, series.window[:, -count:]):
            raise ValueError("the reader reads it otherwise")
        if self._clock:
            times = [_moment(row[self._clock]) for row in rows]
            steps = np.diff(times)
            inside = steps[1 - self._length :]
            series.time, series.usual_step = times[-1], float(np.median(steps))
            series.steps = inside.min(), inside.max()
        return series

    def _key(self, cells: Cells) -> tuple[Any, ...]:
        return tuple(cells.get(name) for name in self._naming)

    def _values(self, cells: Cells) -> Array:
        values = [float(cells[name]) for name in self._features]
        if any(number in values for number in self._missing):
            raise ValueError("no reading")
        return np.array(values).clip(-1e30, 1e30).astype(np.float32)

    def _cells(self, text: bytes) -> Cells:
        if self._separator:
            return dict(zip(self._names, self._split(text), strict=True))
        return dict(_flat(json.loads(text).items(), ""))

    def _split(self, text: bytes) -> list[str]:
        return [cell.decode("utf-8-sig").strip(' "') for cell in text.split(self._separator)]


def _flat(items: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in items:
        if isinstance(value, dict | list):
            inner = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _flat(inner, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _is_label(name: str, settings: Data) -> bool:
    return column_key(name) == column_key(settings.label or "")


def _as_number(text: str) -> Iterator[float]:
    with suppress(ValueError):
        yield float(text)


def _moment(cell: Any) -> float:
    """A time as a number, in its own unit."""
    with suppress(ValueError):
        return float(cell)
    moment = datetime.fromisoformat(cell)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _clock_of(table: Table, rows: list[Cells]) -> str:
    """The one column from which the reader has taken the rows' times."""
    times = table.times.values[-2:]
    for name in table.times.columns:
        with suppress(*_UNLIKE):
            own = np.array([_moment(row[name]) for row in rows[-2:]])
            if any(np.allclose(own / unit, times, 0, 1e-5) for unit in (1, 1e3, 1e6, 1e9)):
                return name
    raise ValueError("the times are not plain")
