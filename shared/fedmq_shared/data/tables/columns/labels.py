"""A table's label column: which one it is, which rows have a label, and what each label says."""

import re
from collections.abc import Sequence
from typing import TypeVar, cast

import numpy as np

from fedmq_shared.config.settings import Data
from fedmq_shared.data.notices import log
from fedmq_shared.data.records import MAX_WHOLE_CLASSES, Coded
from fedmq_shared.data.tables.formats.cells import Cells
from fedmq_shared.data.tables.formats.damage import NoLabels
from fedmq_shared.data.tables.grids.grid import USUAL_LABELS, Grid
from fedmq_shared.errors import InputError
from fedmq_shared.schema import MAX_CLASSES, class_key, column_key
from fedmq_shared.tensors.packing import Array

_Labels = TypeVar("_Labels", bound=Cells | Array)

_CLASS_NAME = re.compile(r"class(id|no|number|label)?|category")
_MIN_ROWS_PER_STRAY = 50
_FRACTION = re.compile(r"[.,][0-9]*[1-9]")
_WHOLE = re.compile(r"^'?\+?(-?[0-9]+)([.,]0{0,2})?$")


def label_column(grid: Grid) -> str:
    """The column that --label names, or else the only one with a label's usual name."""
    if grid.settings.label:
        return grid.find(grid.settings.label, "--label")
    usual = [name for name in grid.columns if column_key(name) in USUAL_LABELS]
    if not usual and grid.settings.task == "anomaly" and not grid.settings.horizon:
        return ""
    if len(usual) != 1:
        raise InputError(f"Name the label column of {grid.path} with --label: {grid.listing}.")
    return usual[0]


def most_classes(label: str, *, is_forecast: bool) -> int:
    """With more different whole numbers than this, a label is a measurement."""
    if _CLASS_NAME.fullmatch(column_key(label)):
        return MAX_CLASSES
    return 2 if is_forecast else MAX_WHOLE_CLASSES


def labelled_rows(grid: Grid, label: str) -> Array:
    """The mask of the rows that have a label. It warns of the others."""
    cells, empty, settings = grid[label], grid[label].no_name, grid.settings
    if empty.all():
        raise NoLabels(f"{grid.path} has no row with a value for {label!r}. Check --label.")
    if empty.any():
        fate = "which serve only as inputs" if settings.has_windows else "left out"
        log.warning("%s: rows with no %s, %s: %d.", grid.path.name, label, fate, empty.sum())
    if settings.label_kind != "number" and (strays := _strays(cells, empty, settings)):
        is_stray = cells.where(strays.__contains__)
        fault = grid.fault(label, is_stray, "is unlike the other classes, and counts as no label.")
        log.warning("%s If it is one, name it with --classes.", fault)
        empty = empty | is_stray
    return ~empty


def _strays(cells: Cells, empty: Array, settings: Data) -> set[str]:
    """The rare labels that are the start of a common one, or a fraction or code among numbers."""
    if len(cells.texts) > MAX_WHOLE_CLASSES or settings.horizon:
        return set()
    cells = cells[~empty] if empty.any() else cells
    counts = dict(zip(cells.distinct, cells.counts().tolist(), strict=True))
    rare = {text for text, count in counts.items() if count < 3 and text not in settings.classes}
    common = [_plain_name(text) for text in counts.keys() - rare]
    if _MIN_ROWS_PER_STRAY * sum(map(counts.__getitem__, rare)) > max(len(cells), 50) or not common:
        return set()
    if len(common) > 1 and all(map(_WHOLE.match, common)):
        return {text for text in rare if re.fullmatch(r"-?(\d*[.,]\d*[1-9]\d*|9{3,}|65535)", text)}
    keys = set(map(class_key, common))
    torn = (text for text in rare if class_key(text) not in keys and not _WHOLE.match(text))
    return {text for text in torn if any(name.startswith(text) for name in common)}


def read_labels(grid: Grid, name: str, has_label: Array) -> Cells | Array:
    """The labels as text, or as floats if they may be measurements. Those have NaN for none."""
    cells, kind = with_stand_ins(grid[name], has_label), grid.settings.label_kind
    if not kind and cells.has_units:
        problem = "is a number with text beside it. Remove the text, or add --label-kind class."
        raise grid.fault(name, has_label, problem)
    are_varied = len(cells.texts) > MAX_WHOLE_CLASSES or any(map(_FRACTION.search, cells.distinct))
    if kind == "number" or (not kind and are_varied and grid[name].is_numeric):
        return grid.numbers(name)
    return cells.mapped(_plain_name)


def with_stand_ins(labels: _Labels, has_label: Array) -> _Labels:
    """The labels, with the first that there is for each row that has none."""
    if has_label.all():
        return labels
    return cast(_Labels, labels[np.where(has_label, np.arange(len(has_label)), has_label.argmax())])


def _plain_name(cell: str) -> str:
    name = _WHOLE.sub(r"\1", cell)
    return class_key(name) if re.match(r"\d+\.", name) else name


def classes_or_numbers(
    parts: Sequence[Cells | Array], kind: str | None, max_classes: int
) -> Coded | Array:
    """Tables' labels as classes, or as numbers if `kind` says so or they look like measurements."""
    numbers = np.concatenate([part.floats if isinstance(part, Cells) else part for part in parts])
    if kind is None and (np.abs(numbers) < 1e30).all():
        is_measured = (numbers != np.floor(numbers)).any() or len(np.unique(numbers)) > max_classes
        kind = "number" if is_measured else "class"
    if kind == "number":
        return numbers
    texts = [p if isinstance(p, Cells) else Cells.packed(p.astype(bytes)) for p in parts]
    return coded(Cells.joined(texts).mapped(_plain_name))


def coded(cells: Cells) -> Coded:
    """Texts as codes, with each name spelled as it most often is."""
    texts, codes, counts = cells.distinct, cells.codes, cells.counts()
    order = sorted(range(len(texts)), key=lambda at: (-counts[at], texts[at]))
    return Coded.of(np.argsort(order)[codes], [texts[at] for at in order])
