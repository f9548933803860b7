"""Readings that name their values: JSON objects, MQTT messages, and `name: value` pairs."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedmq_shared.data.tables.damage import CUT_SHORT, is_accident, left_out, log
from fedmq_shared.errors import InputError

TOPIC, RECEIVED, PAYLOAD = "topic", "received time", "payload"
BARE_VALUE = r"(?!(?i:on|off)line)[-+]?[\w.]{1,40}"
_MESSAGE = re.compile(
    r"([0-9][-0-9:.+TZ ]{0,40}[ \t](?:-> )?)?"
    rf"(?:([^\s{{}}\[\]\",;#][^{{}}\[\]\",;]{{0,500}})[ \t])?(\{{\s*\".*|(?<=[ \t]){BARE_VALUE})\s*"
)
_PAIR = re.compile(  # then perhaps a unit, and the same reading in another
    r"([^\W\d][\w ]{0,40}?) ?[:=] ?([-+]?[\w.]+)"
    r"(?: ?(?:%|[°*]\w|\w{1,3}(?:/\w{1,3}(?:\^\d)?)?\b(?! ?[:=])))?(?:[ ,/]+-?[\d.]+ ?[°*]\w)?"
)
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]]+|(?:#|//|```).*)*")
_NOT_A_NUMBER = re.compile(r"(?i)(?<=[:,\[]) *[-+]?(nan|inf|infinity)(?=\s*[,}\]])")
_ESPHOME = re.compile(r"(.*)/(?:\w*sensor|switch|number|select)/([^/]+)/state")
_MAX_EMPTY_CELLS, _MAX_EMPTY_PER_FILLED = 10**6, 50
_FIRST_WAIT = 30  # in rows, until a topic has shown how often it sends

Record = tuple[int, dict[str, Any]]


def strict_json(text: str) -> str:
    """Strict JSON, from that with the `nan` that C prints, or a comma after the last value."""
    return _NOT_A_NUMBER.sub("null", re.sub(r",(?=\s*[}\]])", "", text))


def device_and_name(topic: str) -> tuple[str, str]:
    """What the topic of a bare value says: `hall/sensor/heat/state` is the heat of `hall`."""
    if esphome := _ESPHOME.fullmatch(topic):
        return esphome[1], esphome[2]
    device, _, name = topic.rpartition("/")
    return device or "/", name


def records_in(path: Path, text: str, head: list[str], *, growing: bool) -> Iterable[Record] | None:
    """The readings with their lines, or None if a text that begins with `head` is not of them."""
    if 2 * sum(map(bool, map(_message, head))) > len(head):
        return _joined(path, _from_lines(path, text))
    if not text.startswith("{", _next_object(text, 0)):
        return None
    objects = _objects(path, _unwrapped(path, strict_json(text)), growing=growing)
    return _joined(path, objects) if f'"{PAYLOAD}"' in text else objects


def _message(line: str) -> dict[str, Any] | None:
    """What `mosquitto_sub -v` or a serial monitor shows on a line, perhaps after the time."""
    if (parts := _MESSAGE.fullmatch(line)) and (parts[1] or parts[2]):
        time, topic, payload = (parts[1] or "").strip("-> \t"), (parts[2] or "").strip(), parts[3]
        origin = {key: value for key, value in ((TOPIC, topic), (RECEIVED, time)) if value}
        if payload.startswith("{"):
            with suppress(ValueError, RecursionError):
                return origin | dict(json.loads(strict_json(payload)))
        elif re.fullmatch(r"[^\W\d][^\s:]*/\S+", topic):
            return origin | {PAYLOAD: payload}
    time, _, rest = line.rpartition(" -> ")
    if _PAIR.match(rest) and not _PAIR.sub("", rest).strip(" \t,;|") and re.search(r"\d", rest):
        return ({RECEIVED: time} if time else {}) | dict(_PAIR.findall(rest))
    return None


def _from_lines(path: Path, text: str) -> list[Record]:
    """The readings. A serial monitor's may take several lines, and ends when a name comes again."""
    others = []
    records: list[Record] = []
    pairs: dict[str, Any] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (record := _message(line.strip())):
            if line.strip():
                others.append(number)
        elif TOPIC in record or "{" in line:
            records.append((number, record))
        elif pairs and (record.keys() - {RECEIVED}).isdisjoint(pairs):
            pairs.update(record | pairs)
        else:
            pairs = record
            records.append((number, pairs))
    left_out(path, others, "lines that hold no reading")
    return records


def _joined(path: Path, records: Iterable[Record]) -> list[Record]:
    """Puts each device's bare values side by side. A row ends when a name comes again."""
    whole, bare = list[Record](), list[Record]()
    for line, record in records:
        is_bare = record.keys() - {RECEIVED} == {TOPIC, PAYLOAD}
        (bare if is_bare else whole).append((line, record))
    if len(bare) <= len(whole):
        left_out(path, [line for line, _ in bare], "bare values among JSON objects")
        return whole
    left_out(path, [line for line, _ in whole], "JSON objects among bare values")
    rows: list[Record] = []
    devices: dict[str, _Device] = defaultdict(_Device)
    for line, record in bare:
        topic, name = device_and_name(str(record[TOPIC]))
        device = devices[topic]
        if not device.fresh or name in device.fresh:
            device.begin_row({TOPIC: topic, RECEIVED: record.get(RECEIVED, "")})
            rows.append((line, device.row))
        device.put(name, record[PAYLOAD])
    unfinished = [each.row for each in devices.values() if each.before - each.fresh]
    return [(line, row) for line, row in rows if not any(row is each for each in unfinished)]


class _Device:
    """The latest row of a device that sends each value on a topic of its own."""

    def __init__(self) -> None:
        self.row: dict[str, Any] = {}
        self.fresh, self.before = set[str](), set[str]()  # the names sent in this row, and the last
        self._count = 0
        self._sent_in: dict[str, int] = {}
        self._longest_wait: dict[str, int] = {}

    def begin_row(self, origin: dict[str, Any]) -> None:
        self._count += 1
        self.before, self.fresh = self.fresh, set()
        self.row = {name: self.row[name] for name in filter(self._holds, self.row)} | origin

    def put(self, name: str, value: object) -> None:
        if name in self._sent_in:
            wait = self._count - self._sent_in[name]
            self._longest_wait[name] = max(wait, self._longest_wait.get(name, 0))
        self.row[name], self._sent_in[name] = value, self._count
        self.fresh.add(name)

    def _holds(self, name: str) -> bool:
        """A word such as ON holds until it changes, and a number until the next is overdue."""
        if name not in self._sent_in or not re.search(r"\d", str(self.row[name])):
            return True
        return self._count - self._sent_in[name] <= 2 * self._longest_wait.get(name, _FIRST_WAIT)


def _next_object(text: str, start: int) -> int:
    between = _BETWEEN_OBJECTS.match(text, start)
    return between.end() if between else start


def _unwrapped(path: Path, text: str) -> str:
    """If the text is one object, its longest array of objects, or the rows of its arrays."""
    decoder, found, end = json.JSONDecoder(), [], 0
    try:
        wrapper = decoder.decode(text)
    except (ValueError, RecursionError):
        return text
    for array in (
        re.finditer(r'(?<!\\)"\s*:\s*(\[)\s*\{', text) if isinstance(wrapper, dict) else ()
    ):
        if array.start() >= end:
            rows, end = decoder.raw_decode(text, array.start(1))
            found.append((len(rows), array.start(1), end, set(rows[0])))
    if found:
        *others, (_, start, end, keys) = sorted(found)
        if alike := sum(count for count, _, _, each in others if each == keys):
            note = "%s: only the longest array is read, and not %d like rows in others. %s"
            log.warning(note, path.name, alike, "Put each array in a file, and name their folder.")
        return "\n" * text.count("\n", 0, start) + text[start:end]
    for part in [wrapper, *wrapper.values()] if isinstance(wrapper, dict) else ():
        arrays = {k: v for k, v in part.items() if type(v) is list} if type(part) is dict else {}
        if len(arrays) > 1 and len(set(map(len, arrays.values()))) == 1:
            rows = zip(*arrays.values(), strict=True)
            return "\n".join(json.dumps(dict(zip(arrays, row, strict=True))) for row in rows)
    return text


def _objects(path: Path, text: str, *, growing: bool) -> Iterator[Record]:
    """The objects of a file, whether on any number of lines or in one array."""
    decoder, line, end, count, damaged = json.JSONDecoder(), 1, 0, 0, []
    while (start := _next_object(text, end)) < len(text):
        line, count, record = line + text.count("\n", end, start), count + 1, None
        with suppress(ValueError, RecursionError):
            record, end = decoder.raw_decode(text, start)
        if isinstance(record, dict):
            yield line, record
        else:
            end = text.find("\n", start) + 1 or len(text)
            if count > 1 and _next_object(text, end) == len(text):
                log.warning(CUT_SHORT, path.name, line)
            else:
                damaged.append(line)
        line += text.count("\n", start, end)
    if not is_accident(len(damaged), count, growing=growing):
        raise InputError(f"{path}, line {damaged[0]}: this is not a JSON object. Correct it.")
    left_out(path, damaged, "lines that hold no JSON object")


def as_rows(path: Path, records: Iterable[Record], lines: list[int]) -> Iterator[list[object]]:
    """A row for each record, and last the names, since one may first appear in any record."""
    columns: dict[str, tuple[int, str]] = {}
    filled = 0
    for line, record in records:
        cells = {
            columns.setdefault(name.casefold(), (len(columns), name))[0]: value
            for name, value in _flat(record)
        }
        lines.append(line)
        filled += len(cells)
        if len(lines) * len(columns) > _MAX_EMPTY_CELLS + _MAX_EMPTY_PER_FILLED * filled:
            raise InputError(
                f"{path} is no table: its first {len(lines)} objects have {len(columns)} different "
                "keys, and each has few of them. Give every reading the same keys."
            )
        yield [cells.get(place, "") for place in range(len(columns))]
    yield [name for _, name in columns.values()]


def _flat(record: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Nested values under names such as `grid.power`."""
    rest = list(reversed(record.items()))
    while rest:
        name, value = rest.pop()
        if isinstance(value, dict | list):
            inner = value.items() if isinstance(value, dict) else enumerate(value)
            rest += reversed([(f"{name}.{key}", each) for key, each in inner])
        else:
            yield name.strip(), "null" if value is None else value
