"""Which columns of a device's tables a run may choose.

They are those that the owner named, or else the measurements and a plausible label.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedmq_shared.config.settings import Data
from fedmq_shared.data.disclosure import MIN_REPEATS, MIN_ROWS, are_rare
from fedmq_shared.data.records import MAX_WHOLE_CLASSES
from fedmq_shared.data.tables.columns import long_form
from fedmq_shared.data.tables.columns.features import IDENTIFIER, IDENTIFIER_NAME, TEXT, kind_of
from fedmq_shared.data.tables.columns.labels import most_classes
from fedmq_shared.data.tables.columns.table import wide_grid
from fedmq_shared.data.tables.formats.cells import Cells
from fedmq_shared.data.tables.formats.damage import NoRows
from fedmq_shared.data.tables.formats.rows import Unfinished
from fedmq_shared.data.tables.grids.grid import USUAL_LABELS, Grid
from fedmq_shared.data.tables.times.detection import Times, read_times
from fedmq_shared.errors import InputError
from fedmq_shared.schema import class_key, column_key, short_key

_ROWS_PER_WORD = 5
_MAX_WORD_LENGTH = 40
_PERSONAL_NAME = re.compile(
    r"(first|last|full|sur|user|file|host)?name|(e?mail|ip|mac)(address)?|address|[gu]uid|badge"
    r"|(patient|person|user|customer|employee|owner|operator|subject|account|(tele)?phone|serial)"
    r"(name|number|no)?"
)
_SERIAL_NUMBER = re.compile(r"(?<![.,\d])\d{5}")


class NotOffered(InputError):
    """A run asks for a column that the device has, but that its owner has not offered."""


def chosen_columns(files: Sequence[Path], owners: Data, run: Data) -> dict[str, Any]:
    """The `label` and `features` by which to read `files` for a run.

    `run` is the owner's settings, with the run's in their place wherever it has any.
    """
    label = None if owners.label else run.label
    features = run.features
    if owners.features:
        named = set(map(column_key, (*owners.features, owners.label or "")))
        if not named.issuperset(map(column_key, features)):
            features = owners.features
        if label and not run.horizon:
            features = tuple(name for name in features if short_key(name) != short_key(label))
            if not features:
                raise NotOffered("The run's label is the only feature here. Add to --features.")
    asked = [("--label", label)] if label else []
    if not owners.features:
        asked += [("--features", name) for name in features]
    if asked:
        _check(files, owners, run, asked)
    return {"label": owners.label or label, "features": features}


def _check(files: Sequence[Path], owners: Data, run: Data, asked: list[tuple[str, str]]) -> None:
    """Refuses a column that is not offered. Words are counted over all the files together."""
    words: dict[tuple[str, str], Counter[str]] = {}
    for file in files:
        try:
            grid = _owners_grid(file, owners, [name for _, name in asked])
        except NoRows:
            continue
        named = set(map(grid.match, [*grid.rejoined(owners.features), owners.label]))
        times = read_times(grid, ())
        for flag in ("--label", "--features"):
            for name in grid.rejoined([name for each, name in asked if each == flag]):
                column = grid.find(name, flag)
                is_own_label = flag == "--label" and column_key(column) in USUAL_LABELS
                if is_own_label or column in named:
                    continue
                are_words = grid[column].is_text
                if flag == "--label":
                    are_words = are_words or _may_be_classes(grid, column, run)
                reason = _reason_to_keep(grid, column, times, are_words=are_words)
                _refuse(flag, column, run, reason)
                if are_words:
                    words.setdefault((flag, column), Counter()).update(_counted(grid[column]))
    for (flag, column), counts in words.items():
        _refuse(flag, column, run, _words_reason(counts))


def _refuse(flag: str, column: str, run: Data, reason: str | None) -> None:
    if reason:
        value = column if flag == "--label" else ",".join(run.features)
        raise NotOffered(
            f"The run asks for the column {column!r}, which this device does not offer: it is "
            f"{reason}. To offer it, start the device with {flag} {value!r:.300}."
        )


def _owners_grid(file: Path, owners: Data, asked: Sequence[str]) -> Grid:
    """A table as its owner's settings show it, so that a run's names cannot pick its header."""
    grid = wide_grid(Unfinished(file), owners, labelled=True, growing=True)
    names = None if owners.features else long_form.name_column(grid, asked)
    if names and column_key(names) not in long_form.NAME_NAMES:  # the run would learn its cells
        names = None if _names_someone(names) or _words_reason(_counted(grid[names])) else names
    return long_form.widened(grid, names) if names else grid


def _may_be_classes(grid: Grid, column: str, run: Data) -> bool:
    """Whether a label of numbers may be read as classes, whose names are the numbers."""
    if run.label_kind:
        return run.label_kind == "class"
    distinct = np.unique(grid[column].rough[~np.isnan(grid[column].rough)])
    most = most_classes(column, is_forecast=bool(run.horizon))
    return len(distinct) <= most and not (distinct % 1).any()


def _reason_to_keep(grid: Grid, column: str, times: Times, *, are_words: bool) -> str | None:
    """Why a column that the owner did not name stays on the device, if it does."""
    owners = grid.settings
    if owners.features:
        return "not in --features"
    if column == grid.match(owners.group):
        return "the --group"
    if are_words and _names_someone(column):
        return IDENTIFIER
    reason = kind_of(grid, column, times)
    may_be_the_label = reason == TEXT and not owners.label
    return None if may_be_the_label or grid[column].is_empty else reason


def _names_someone(column: str) -> bool:
    return bool(IDENTIFIER_NAME.search(column) or _PERSONAL_NAME.fullmatch(column_key(column)))


def _counted(cells: Cells) -> Counter[str]:
    words = cells[cells.filled()].mapped(class_key)
    return Counter(dict(zip(words.distinct, words.counts().tolist(), strict=True)))


def _words_reason(counts: Counter[str]) -> str | None:
    """Why these are not the few words of a label or a category. A rare word never leaves anyway."""
    if counts.total() >= MIN_ROWS and are_rare(np.array(list(counts.values()))).all():
        return "nearly unique"
    words = [word for word, count in counts.items() if count >= MIN_REPEATS]
    if len(words) > min(max(MIN_ROWS, counts.total()) // _ROWS_PER_WORD + 1, MAX_WHOLE_CLASSES):
        return "too varied for classes"
    if any(len(word) > _MAX_WORD_LENGTH for word in words):
        return "free text"
    return IDENTIFIER if any(map(_SERIAL_NUMBER.search, words)) else None
