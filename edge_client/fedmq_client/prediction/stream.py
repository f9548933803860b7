"""Turns a table's newest lines into examples, as `predict` would make them of the whole file."""

import json
import logging
import re
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedmq_client.prediction.shortcut import Shortcut
from fedmq_client.prediction.tail import Line
from fedmq_shared.config.settings import Data
from fedmq_shared.data.notices import held
from fedmq_shared.data.tables.columns.table import Table, read_table
from fedmq_shared.data.tables.examples.series import inputs_in
from fedmq_shared.data.tables.formats.damage import TooFewRows
from fedmq_shared.data.tables.formats.messages import PAYLOAD, RECEIVED, device_and_name
from fedmq_shared.data.tables.formats.objects import TOPIC
from fedmq_shared.data.tables.formats.rows import Excerpt
from fedmq_shared.errors import InputError
from fedmq_shared.schema import Schema, column_key
from fedmq_shared.tensors.packing import Array

log = logging.getLogger("fedmq.client")

SPARE_ROWS = 32  # beside a window, from which the reader learns a series' pace and its glitches
SERIES_ROWS = 256  # among which it can tell the series of a few dozen meters apart
MAX_LINES, MAX_TOPICS = 8192, 1000
_HEAD_LINES = 120
_TOPIC = re.compile(rf'\{{"{TOPIC}": ?("(?:[^"\\]|\\.)*"), ?("{PAYLOAD}":)?'.encode())


class Example(NamedTuple):
    """A model's raw inputs, and the fields that say which reading ends them."""

    values: Array
    origin: dict[str, object]


class LiveTable:
    """A growing table, whose topics are read apart so that a reading's cost is that of one."""

    def __init__(self, path: Path, schema: Schema, settings: Data, past: Sequence[Line]) -> None:
        self.path, self._schema, self._settings = path, schema, settings
        self._head: list[bytes] | None = None
        self._streams: dict[str, _Stream] = {}
        with suppress(InputError):  # the next line will raise it again
            for stream, lines in self._by_stream(past):
                stream.remember(lines)

    def examples(self, lines: Sequence[Line]) -> list[Example]:
        with held([]):  # the reading for training gives the same notices
            return [each for stream, own in self._by_stream(lines) for each in stream.take(own)]

    def _by_stream(self, lines: Sequence[Line]) -> list[tuple["_Stream", list[Line]]]:
        by_topic: dict[str, list[Line]] = {}
        for line in lines:
            by_topic.setdefault(_topic_of(line.text), []).append(line)
        if plain := by_topic.pop("", None):
            if self._head is None or plain[0].number == 1:  # a new file may have other columns
                self._read_head()
            if self._head is not None:
                by_topic[""] = [line for line in plain if line.number > len(self._head)]
        return [(self._stream(topic), own) for topic, own in by_topic.items()]

    def _stream(self, topic: str) -> "_Stream":
        head = [] if topic else self._head or []
        stream = self._streams.pop(topic, None)
        if stream is None or stream.head != head:
            stream = _Stream(self.path, self._schema, self._settings, head, topic)
        if len(self._streams) >= MAX_TOPICS:
            del self._streams[next(iter(self._streams))]  # the one that has been silent longest
        self._streams[topic] = stream
        return stream

    def _read_head(self) -> None:
        """Find the lines above the first row, once there is one."""
        self._head = None
        try:
            with self.path.open("rb") as file, held([]):
                texts = [line.rstrip(b"\r\n") for line in islice(file, _HEAD_LINES)]
                table = _table(self.path, texts, self._settings)
        except (OSError, TooFewRows):
            return
        self._head = texts[: table.lines[0] - 1]


class _Stream:
    """The recent lines of one topic, or of a table that has no topics."""

    def __init__(
        self, path: Path, schema: Schema, settings: Data, head: list[bytes], topic: str
    ) -> None:
        self.head = head
        self._path, self._schema, self._settings, self._topic = path, schema, settings, topic
        self._lines: deque[Line] = deque(maxlen=MAX_LINES)
        self._open = 0  # how many of the last lines may still begin a row with no answer
        self._room = SPARE_ROWS  # how many rows to keep
        self._shortcut: Shortcut | None = None
        self._time_columns: list[str] = []
        self._has_warned = False

    def remember(self, lines: Sequence[Line]) -> None:
        self._lines.extend(lines)

    def take(self, lines: Sequence[Line]) -> list[Example]:
        examples: list[Example] = []
        for at, line in enumerate(lines):
            if not (self._shortcut and (found := self._shortcut.example(line.text))):
                return examples + self._take_carefully(lines[at:])
            examples.append(Example(found[0], self._origin(line, found[1])))
            self._lines.append(line)
            if len(self._lines) > self._room:
                self._lines.popleft()
            elif len(self._lines).bit_count() == 1:  # twice the rows may show the reader more
                self._shortcut = None
        return examples

    def _take_carefully(self, new: Sequence[Line]) -> list[Example]:
        """Ask the reader. A line that it refuses costs only itself."""
        self._shortcut = None
        try:
            return self._read([*self._lines, *new], self._open + len(new))
        except InputError as error:
            if len(new) > 1:
                return [example for line in new for example in self.take([line])]
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "A reading in %s gets no prediction: %s", self._topic or "the file", error
                )
        try:
            self._read(list(self._lines), 0)
        except InputError:  # the fault is in the earlier lines
            self._lines, self._open = deque(new, MAX_LINES), 0
        return []

    def _read(self, lines: list[Line], unanswered: int) -> list[Example]:
        schema, settings = self._schema, self._settings
        try:
            table = _table(self._path, [*self.head, *(line.text for line in lines)], settings)
        except TooFewRows:
            self._lines, self._open = deque(lines[-SPARE_ROWS:], MAX_LINES), 0
            return []
        places = table.lines - len(self.head) - 1
        try:
            records, rows = inputs_in(table, settings, schema)
            examples = dict(zip(rows.tolist(), records.fitted(schema).inputs(schema), strict=True))
        except TooFewRows:
            examples = {}
        self._time_columns = [name for name in table.written_times if name != RECEIVED]
        self._time_columns = self._time_columns or list(table.written_times)
        self._room, self._open = max(self._room, _rows_to_keep(table, schema, settings)), 0
        if len(places) < 2 or np.median(np.diff(places)) <= 1:
            self._room = max(self._room, SERIES_ROWS if settings.window else 0)
            texts, header = [lines[at].text for at in places], b"".join(self.head[-1:])
            self._shortcut = Shortcut(schema, settings, header, table, texts, examples)
        elif any(np.isnan(each[-1]) and not np.isnan(each[-2]) for each in table.features.values()):
            examples.pop(len(places) - 1, None)  # a row takes several lines, and more are to come
            self._open = len(lines) - places[-1]
        else:
            self._open = len(lines) - places[-1] - 1
        self._lines = deque(lines[places[-self._room :][0] :], MAX_LINES)
        return [
            Example(values, self._origin(lines[places[row]], _cells_at(table, row, settings)))
            for row, values in examples.items()
            if places[row] >= len(lines) - unanswered
        ]

    def _origin(self, line: Line, cells: Mapping[str, Any]) -> dict[str, object]:
        written = " ".join(str(cells.get(name, "")) for name in self._time_columns).strip()
        time = json.loads(written) if re.fullmatch(r"[1-9]\d{0,18}(\.\d+)?|0", written) else written
        origin = {"time": datetime.now(UTC).isoformat() if time == "" else time}
        origin |= {"topic": self._topic} if self._topic else {"line": line.number}
        for name, cell in cells.items() if self._settings.group else ():
            if column_key(name) == column_key(self._settings.group or ""):
                origin["group"] = str(cell)
        return origin


def _table(path: Path, texts: Sequence[bytes], settings: Data) -> Table:
    excerpt = Excerpt(path)
    excerpt.content = b"\n".join([*texts, b""])
    return read_table(excerpt, settings, labelled=False, growing=True)


def _cells_at(table: Table, row: int, settings: Data) -> dict[str, str]:
    columns = dict(table.written_times)
    if settings.group and table.groups is not None:
        columns[settings.group] = table.groups
    return {name: cells.at(row) for name, cells in columns.items()}


def _rows_to_keep(table: Table, schema: Schema, settings: Data) -> int:
    """Enough for a window of each series, also if a forecast takes only each nth row."""
    nth, steps = 1, np.diff(table.times.values[table.series == table.series[-1]])
    if schema.step and table.times.are_seconds and (steps > 0).any():
        nth = max(1, round(schema.step / np.median(steps[steps > 0])))
    return len(np.unique(table.series)) * (2 * nth * (settings.window or 0) + SPARE_ROWS)


def _topic_of(text: bytes) -> str:
    """The topic of a collected reading, or the device that a bare value belongs to."""
    if not (start := _TOPIC.match(text)):
        return ""
    topic = str(json.loads(start[1], strict=False))
    return device_and_name(topic)[0] if start[2] else topic
