"""Finds the rows in JSON: an object a line, an array of them, or a table inside a wrapper."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from fedmq_shared.data.notices import log
from fedmq_shared.data.tables.formats.damage import CUT_SHORT, is_accident, left_out
from fedmq_shared.errors import InputError
from fedmq_shared.schema import short_key

TOPIC = "topic"
_DECODER = json.JSONDecoder()
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]]+|(?:#|//|```).*)*")
_NO_VALUE = re.compile(
    r'([:,\[]) *(?:[-+]?(?i:nan(\(\w*\))?|inf|infinity|none|ovf|undefined)|(?<=":))(?=\s*[,}\]])'
)
_MAX_EMPTY_CELLS, _MAX_EMPTY_PER_FILLED = 10**6, 50
_MAX_BESIDE = 20  # of the lists beside a table, so many are searched for its header

Object = dict[str, Any]
Record = tuple[int, Object]


class _Table(NamedTuple):
    """Rows within a wrapper."""

    place: str
    rows: list[Object]
    around: Object
    """The plain values of the objects that hold the rows."""
    keys: set[str]


def strict_json(text: str) -> str:
    """Strict JSON, from that with the `nan` that C prints, or a comma after the last value."""
    return _NO_VALUE.sub(r"\1null", re.sub(r",(?=\s*[}\]])", "", text))


def objects_in(
    path: Path, text: str, wanted: set[str], group: str | None, *, growing: bool
) -> Iterable[Record] | None:
    """The rows with their lines, or None if the text is no JSON. `wanted` are keys of columns."""
    if re.match(r'\s*\[\s*\[\s*[-"\d]', text):
        text = f'{{"rows": {text}}}'
    if not text.startswith("{", _next_object(text, 0)):
        return None
    records = _objects(path, text, growing=growing)
    first = list(islice(records, 2))
    records = chain(first, records)
    if not first or not (tables := list(_tables_in(first[0][1]))):
        return records
    best = max(tables, key=lambda table: (len(table.keys & wanted), len(table.rows)))
    gain = len(best.keys & wanted) - len(_keys(first[0][1]) & wanted)
    if gain < 0 or (gain == 0 and len(first) > 1):  # the objects are rows, with lists in them
        return records
    alike = [each for _, outer in records for each in _tables_in(outer) if each.keys == best.keys]
    return enumerate(_one_under_another(alike, {*wanted, short_key(group or "")}), 1)


def _next_object(text: str, start: int) -> int:
    return between.end() if (between := _BETWEEN_OBJECTS.match(text, start)) else start


def _objects(path: Path, text: str, *, growing: bool) -> Iterator[Record]:
    """The objects of a file, whether on any number of lines or in one array."""
    line, end, count, damaged, is_strict = 1, 0, 0, [], False
    while (start := _next_object(text, end)) < len(text):
        line, count = line + text.count("\n", end, start), count + 1
        record, end = _decoded(text, start)
        if record is None and not is_strict:
            text, start, is_strict = strict_json(text[start:]), 0, True
            record, end = _decoded(text, start)
        if record is not None:
            yield line, record
        elif count > 1 and _next_object(text, end) == len(text):
            log.warning(CUT_SHORT, path.name, line)
        else:
            damaged.append(line)
        line += text.count("\n", start, end)
    if not is_accident(len(damaged), count, growing=growing):
        raise InputError(f"{path}, line {damaged[0]}: this is not a JSON object. Correct it.")
    left_out(path, damaged, "lines that hold no JSON object")


def _decoded(text: str, start: int) -> tuple[Object | None, int]:
    """The object at `start` and its end, or else None and the end of the line."""
    with suppress(ValueError, RecursionError):
        value, end = _DECODER.raw_decode(text, start)
        if isinstance(value, dict):
            return value, end
    return None, text.find("\n", start) + 1 or len(text)


def _tables_in(wrapper: Object) -> Iterator[_Table]:
    """Every part of an object that can be read as rows, the outer ones first."""
    parts: list[tuple[str, Any, Object, list[Any]]] = [("", wrapper, {}, [])]
    for place, part, around, beside in parts:
        if rows := _rows_of(part, beside):
            yield _Table(place[1:], rows, around, _keys(rows[0]))
        items = part.items() if isinstance(part, dict) else enumerate(part)
        inner = {key: each for key, each in items if isinstance(each, dict | list)}
        if inner and isinstance(part, dict):
            around = around | {key: each for key, each in part.items() if key not in inner}
            beside = list(islice(inner.values(), _MAX_BESIDE))
        parts += [(f"{place}/{key}", each, around, beside) for key, each in inner.items()]


def _rows_of(part: Any, beside: list[Any]) -> list[Object]:
    """The rows of a list or an object, in any of the orientations that pandas can write."""
    kinds = set(map(type, part.values() if isinstance(part, dict) else part))
    if isinstance(part, list) and kinds == {list}:
        lists = (each for each in [*beside, part[0]] if isinstance(each, list))
        headers = (_names_in(each) for each in lists if len(each) == len(part[0]))
        names = next(filter(None, headers), [f"column {n + 1}" for n in range(len(part[0]))])
        return [dict(zip(names, row, strict=False)) for row in part if row != names]
    if isinstance(part, list):
        return part if kinds == {dict} else []
    if kinds == {dict} and len(part) > 1:
        first = next(iter(part.values()))
        if len(first) > len(part) and all(each.keys() == first.keys() for each in part.values()):
            part = {index: {key: each[index] for key, each in part.items()} for index in first}
        return [{"index": index} | row for index, row in part.items()]
    arrays = {key: each for key, each in part.items() if isinstance(each, list)}
    arrays = {k: v for k, v in arrays.items() if not (v and isinstance(v[0], dict | list))}
    if len(arrays) > 1 and len(set(map(len, arrays.values()))) == 1:
        return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
    return []


def _names_in(values: list[Any]) -> list[str]:
    """The names of columns, if that is what a list holds."""
    names: list[Any] = [each.get("name") if isinstance(each, dict) else each for each in values]
    return names if all(isinstance(n, str) and re.match(r"[^-\d]", n) for n in names) else []


def _keys(record: Object) -> set[str]:
    return {short_key(name) for name, _ in _flat(record)}


def _one_under_another(tables: list[_Table], named: Collection[str]) -> Iterator[Object]:
    """The rows, with the named values around them. Each of several places is a topic."""
    are_several = len({table.place for table in tables}) > 1
    for place, rows, around, _ in tables:
        common = {key: value for key, value in around.items() if short_key(key) in named}
        yield from (common | row | ({TOPIC: place} if are_several else {}) for row in rows)


def as_rows(
    path: Path, records: Iterable[Record], names: list[str], lines: list[int]
) -> Iterator[list[object]]:
    """A row for each record. `names` and `lines` grow as they are read."""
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
    names += [name for _, name in columns.values()]


def _flat(record: Object) -> Iterator[tuple[str, object]]:
    """Nested values under names such as `grid.power`."""
    rest = list(reversed(record.items()))
    while rest:
        name, value = rest.pop()
        if isinstance(value, dict | list):
            inner = value.items() if isinstance(value, dict) else enumerate(value)
            rest += reversed([(f"{name}.{key}", each) for key, each in inner])
        else:
            yield name.strip(), "null" if value is None else value
