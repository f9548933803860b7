"""Readings that name their values: MQTT messages, and a serial monitor's `name: value` pairs."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedmq_shared.data.tables.formats.damage import left_out
from fedmq_shared.data.tables.formats.objects import TOPIC, Object, Record, strict_json

RECEIVED, PAYLOAD = "received time", "payload"
BARE_VALUE = r"(?!(?i:on|off)line)[-+]?[\w.]{1,40}"
_STAMPED = re.compile(r"\[?([0-9][-0-9:.+TZ ]{0,40}(?<=\d)(?:,\d+)?Z?)\]?,?[ \t]+(?:-?> )?(.*)")
_MESSAGE = re.compile(
    rf"(?:([^\s{{}}\[\]\",;#][^{{}}\[\]\",;]{{0,500}})[ \t])?(\{{\s*\".*|(?<=[ \t]){BARE_VALUE})"
)
_PAIR = re.compile(  # then perhaps a unit, and the same reading in another
    r"([^\W\d][\w .]{0,40}?(?:\([^()]{1,9}\))?) *[:=] *"
    r"([-+]?(?:\d+\.\d+(?:[eE][-+]?\d+)?(?![.\d])|\d+(?=[a-z]{2,3}\b)|[\w.]+))"
    r"(?: ?(?:degrees )?(?:%(?: ?RH)?|[℃℉]|[°*] ?\w|\w{1,3}(?:/\w{1,3}(?:\^\d)?)?\b"
    r"(?![.\d]* *[:=(])))?(?:[ ,/]+-?[\d.]+ ?[°*]\w)?"
)
_TOPIC = re.compile(r"[^\W\d][^\s:,;]*/[^\s,;]+")
_ESPHOME = re.compile(r"(.*)/(?:\w*sensor|switch|number|select)/([^/]+)/state")
_FIRST_WAIT = 30  # in rows, until a topic has shown how often it sends


def device_and_name(topic: str) -> tuple[str, str]:
    """What the topic of a bare value says: `hall/sensor/heat/state` is the heat of `hall`."""
    if esphome := _ESPHOME.fullmatch(topic):
        return esphome[1], esphome[2]
    device, _, name = topic.rpartition("/")
    return device or "/", name


def message(line: str) -> Object | None:
    """What `mosquitto_sub -v` or a serial monitor shows on a line, perhaps after the time."""
    origin = {}
    if stamped := _STAMPED.fullmatch(line):
        origin, line = {RECEIVED: stamped[1]}, stamped[2].strip()
    if (parts := _MESSAGE.fullmatch(line)) and (parts[1] or stamped):
        topic = {TOPIC: parts[1].strip()} if parts[1] else {}
        if parts[2].startswith("{"):
            with suppress(ValueError, RecursionError):
                return topic | origin | dict(json.loads(strict_json(parts[2])))
        elif topic and _TOPIC.fullmatch(topic[TOPIC]):
            return topic | origin | {PAYLOAD: parts[2]}
    if _PAIR.match(line) and not _PAIR.sub("", line).strip(" \t,;|") and re.search(r"\d", line):
        return origin | dict(_PAIR.findall(line))
    return None


def are_messages(lines: list[str]) -> bool:
    """Whether most are readings. Other text under a topic, such as a device's log, has no say."""
    others = [line for line in lines if not message(line)]
    return len(lines) - len(others) > sum(not _TOPIC.fullmatch(o.split()[0]) for o in others)


def messages_in(path: Path, text: str) -> list[Record]:
    """The readings. A serial monitor's may take several lines, and ends when a name comes again."""
    others = []
    records: list[Record] = []
    pairs: Object = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (record := message(line.strip())):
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


def side_by_side(path: Path, records: Iterable[Record]) -> list[Record]:
    """Puts each device's bare values side by side. A row ends when a name comes again."""
    whole, bare = list[Record](), list[Record]()
    for line, record in records:
        is_bare = record.keys() - {RECEIVED} == {TOPIC, PAYLOAD}
        is_bare = is_bare and not isinstance(record[PAYLOAD], dict | list)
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
        self.row: Object = {}
        self.fresh, self.before = set[str](), set[str]()  # the names sent in this row, and the last
        self._count = 0
        self._sent_in: dict[str, int] = {}
        self._longest_wait: dict[str, int] = {}

    def begin_row(self, origin: Object) -> None:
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
