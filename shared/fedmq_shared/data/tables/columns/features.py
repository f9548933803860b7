"""Chooses a table's features, reads them, and says why the other columns are left out."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedmq_shared.data.notices import log
from fedmq_shared.data.tables.columns.long_form import mixed_measurements
from fedmq_shared.data.tables.grids.grid import Grid
from fedmq_shared.data.tables.grids.numbers import Column
from fedmq_shared.data.tables.times.dates import is_written_time
from fedmq_shared.data.tables.times.detection import Times, read_times
from fedmq_shared.errors import InputError
from fedmq_shared.schema import column_key, in_order
from fedmq_shared.tensors.packing import Array

MAX_WORDS = 50
EMPTY, IDENTIFIER, LIST, TEXT = "empty", "an identifier", "a list", "text"
ROW_NUMBER = "a row number"
IDENTIFIER_NAME = re.compile(r"(^|[ _.-])(?i:id)$|[a-z]I[dD]$")
_COUNTER_NAME = re.compile(r"#|index|idx|row(name|number)?s?|seq|nr|unnamed:\d+")
_LIST = r"^(\d{3}([,. ]\d{3}){2,}|\d\d?([,. ]\d{3}){4,})$"  # such as 204,204,205

Kinds = dict[str, str | None]  # why each column is no measurement, if it is none


class Feature(NamedTuple):
    """A column that is an input."""

    name: str
    """What the schema calls it."""
    is_category: bool = False


def sorted_columns(
    grid: Grid, names: Sequence[str], label: str, group: str
) -> tuple[dict[str, Feature], Kinds, Times]:
    """The features by column, the kind of each column that no setting names, and the times."""
    chosen, settings = _named(grid, names), grid.settings
    if label in chosen and not settings.horizon:
        raise InputError(
            f"{label!r} is the label, so it cannot be a feature. Take it out of --features, "
            "or forecast it with --horizon."
        )
    taken = [label or grid.match(settings.label), group, *chosen]
    times = read_times(grid, taken)
    found = {name: kind_of(grid, name, times) for name in grid.columns if name not in taken}
    if not chosen:
        chosen = {name: Feature(name) for name, kind in found.items() if not kind}
        if message := mixed_measurements(grid, [*taken, *chosen]):
            if not chosen:
                raise InputError(message)
            log.warning("%s", message)
    if label and settings.horizon:
        chosen.setdefault(label, Feature(label, not grid[label].is_numeric))
    if not chosen:
        fix = f"Name some with --features: {grid.listing}."
        raise InputError(f"{grid.path} has no measurements. {fix}")
    if twice := grid.repeated & {label, group, *chosen}:
        fix = "Rename one, or leave them out with --features."
        raise InputError(f"{grid.path} has more than one column called {min(twice)!r}. {fix}")
    return chosen, found, times


def kind_of(grid: Grid, name: str, times: Times) -> str | None:
    """Why a column is no measurement, if it is none."""
    column, key = grid[name], column_key(name)
    if name in times.columns:
        return None if name == times.hour else "a timestamp"
    if column.is_empty or not column.is_numeric:
        return EMPTY if column.is_empty else TEXT
    if _COUNTER_NAME.fullmatch(key) or (counts(column.rough) and not is_cyclic(name, column)):
        return ROW_NUMBER
    is_nameless = name == "column 1" and grid.settings.header
    is_numbering = key in ("table", "series") and not (column.rough % 1).any()
    is_serial = column.looks_like(r"^\d{16,}$").all()  # no sensor has so many digits
    if IDENTIFIER_NAME.search(name) or is_nameless or is_numbering or is_serial:
        return IDENTIFIER
    return LIST if (column.looks_like(_LIST) | column.no_reading).all() else None


def counts(values: Array) -> bool:
    """Whether nearly every value is one more than the last, or nearly every one is one less."""
    steps = np.diff(values)
    most = max(np.count_nonzero(steps == 1), np.count_nonzero(steps == -1))
    return len(values) > 4 and bool(most > 0.9 * len(steps))


def is_cyclic(name: str, column: Column) -> bool:
    """Whether a column of whole numbers is the hour or the month, which come round."""
    least, most = np.fmin.reduce(values := column.rough), np.fmax.reduce(values)
    if re.fullmatch("month|mon?|mm|hour|hr|hh|hourofday", column_key(name)):
        return bool(most <= 24)
    return bool(least in (0, 1) and most - least == 23 and (np.abs(np.diff(values)) == 23).any())


def _named(grid: Grid, names: Sequence[str]) -> dict[str, Feature]:
    """The features that `names` ask for. A schema asks for a category as `column=word`."""
    chosen: dict[str, Feature] = {}
    for name in grid.rejoined(names):
        stems = (name[: sign.start()] for sign in re.finditer("=", name) if not grid.match(name))
        category = next(filter(grid.match, stems), None)
        column = grid.find(asked := category or name, "--features")
        if grid[column].is_text and not category and is_written_time(grid[column]):
            problem = "is a time, not a number. Leave the column out of --features."
            raise grid.fault(column, grid[column].filled(), problem)
        spelled = column if column_key(column) == column_key(asked) else asked
        first = chosen.setdefault(column, Feature(spelled, bool(category) or grid[column].is_text))
        if first.name != spelled:
            raise InputError(
                f"{grid.path} has only {column!r} for both {first.name!r} and {spelled!r}. "
                "Name the columns alike in every file."
            )
    return chosen


def read_features(grid: Grid, chosen: Mapping[str, Feature]) -> dict[str, Array]:
    """The values of each feature. The category `wind` becomes `wind=N`, `wind=S` and so on."""
    values: dict[str, Array] = {}
    for column, (name, is_category) in chosen.items():
        if is_category:
            values |= {f"{name}={word}": each for word, each in _one_hot(grid, column).items()}
        else:
            values[name] = grid.numbers(column)
    empty = {name: np.count_nonzero(np.isnan(each)) for name, each in values.items()}
    if counts := ", ".join(f"{count} in {name}" for name, count in empty.items() if count):
        filling = "the last reading" if grid.settings.horizon else "their column's mean"
        log.warning("%s: empty cells take %s: %s.", grid.path.name, filling, counts)
    return values


def _one_hot(grid: Grid, name: str) -> dict[str, Array]:
    """A column of 0 and 1 for each word. An empty cell is 0 in all of them."""
    column = grid[name]
    spellings: dict[str, list[str]] = {}
    for word in sorted(column[~column.no_name].distinct)[: 10 * MAX_WORDS]:
        spellings.setdefault(column_key(word), []).append(word)
    if len(spellings) > MAX_WORDS:
        raise InputError(
            f"{grid.path}, column {name!r} holds neither numbers nor a category: it has over "
            f"{MAX_WORDS} different texts. Leave it out of --features."
        )
    for alike in spellings.values():
        if len(words := in_order(alike)) > 1:
            problem = f"is too like {words[0]!r} to be another word. Spell them alike, or apart."
            raise grid.fault(name, column.where(words[1].__eq__), problem)
    return {alike[0]: column.where(alike.__contains__) for alike in spellings.values()}


def report(grid: Grid, chosen: Mapping[str, Feature], found: Kinds) -> None:
    file = grid.path.name
    names = (f"{name} (a category)" if is_words else name for name, is_words in chosen.values())
    log.info("%s: %d rows. Features: %s.", file, len(grid.lines), ", ".join(names))
    unused = {name: found[name] or "not in --features" for name in found if name not in chosen}
    if listed := ", ".join(f"{name} ({reason})" for name, reason in unused.items()):
        note = "%s: left out: %s. --features can name any that holds numbers or a few words."
        log.info(note, file, listed)
    for name, reason in unused.items():
        if reason == LIST:
            why = "%r looks like a list. If it is one number, name it in --features."
        elif reason == TEXT and grid[name].has_units:
            why = "its numbers have text beside them, as in %r. Remove the text to use it."
        else:
            continue
        why %= max(grid[name].distinct)
        log.warning("%s: %s is left out, since %s", file, name, why, extra={"about": name})
