"""A table's label column: which one it is, which rows have a label, and what each label says."""

import logging
import re
from collections.abc import Sequence

import numpy as np

from fedmq_shared.data.records import MAX_WHOLE_CLASSES, Coded
from fedmq_shared.data.tables.cells import Cells
from fedmq_shared.data.tables.grid import Grid
from fedmq_shared.data.tables.missing import Missing
from fedmq_shared.data.tables.numbers import Numbers
from fedmq_shared.errors import InputError
from fedmq_shared.schema import class_key, column_key
from fedmq_shared.tensors.packing import Array

log = logging.getLogger("fedmq")

USUAL_LABELS = ("label", "class", "target")
_HEAD_ROWS = 1000
_WHOLE = re.compile(r"^'?\+?(-?[0-9]+)([.,]0{0,2})?$")


def label_column(grid: Grid, wanted: str | None, *, is_optional: bool) -> str:
    """The column that --label names, or else the only one with a label's usual name."""
    if wanted:
        return grid.find(wanted, "--label")
    usual = [name for name in grid.cells if column_key(name) in USUAL_LABELS]
    if is_optional and not usual:
        return ""
    if len(usual) != 1:
        raise InputError(f"Name the label column of {grid.path} with --label: {grid.listing}.")
    return usual[0]


def labelled_rows(grid: Grid, label: str, missing: Missing, *, are_kept: bool) -> Array:
    """The mask of the rows that have a label. It warns of the others."""
    empty = missing.among_names(grid.cells[label])
    if empty.all():
        raise InputError(f"{grid.path} has no row with a value for {label!r}. Check --label.")
    if empty.any():
        fate = "which serve only as inputs" if are_kept else "left out"
        log.warning("%s: rows with no %s, %s: %d.", grid.path.name, label, fate, empty.sum())
    return ~empty


def read_labels(grid: Grid, name: str, numbers: Numbers, kind: str | None) -> Cells | Array:
    """The labels as text, or as floats if they may be measurements. Every row must have one."""
    cells = grid.cells[name]
    are_varied = kind is None and any(map(_are_varied, (cells.head(_HEAD_ROWS), cells)))
    if kind != "number" and not (are_varied and numbers.is_numeric(name)):
        return cells.mapped(_plain_name)
    values = numbers.read(name)
    if (empty := np.isnan(values)).any():
        raise grid.fault(name, empty, "is not a number. Correct or empty the cell.")
    return values


def _are_varied(cells: Cells) -> bool:
    are_many = len(cells.distinct()) > MAX_WHOLE_CLASSES
    return are_many or bool(cells.looks_like("[.,][0-9]*[1-9]").any())


def _plain_name(cell: str) -> str:
    name = _WHOLE.sub(r"\1", cell)
    return class_key(name) if re.match(r"\d+\.", name) else name


def as_floats(labels: Cells | Array) -> Array:
    return labels.floats if isinstance(labels, Cells) else labels


def _as_text(labels: Cells | Array) -> Cells:
    if isinstance(labels, Cells):
        return labels
    distinct, codes = np.unique(labels, return_inverse=True)
    return Cells([str(value).removesuffix(".0") for value in distinct.tolist()], codes)


def classes_or_numbers(
    parts: Sequence[Cells | Array], kind: str | None, *, is_forecast: bool
) -> Coded | Array:
    """Tables' labels as classes, or as numbers if `kind` says so or they look like measurements."""
    numbers = np.concatenate([as_floats(part) for part in parts])
    if kind is None and (np.abs(numbers) < 1e30).all():
        max_classes = 2 if is_forecast else MAX_WHOLE_CLASSES
        is_measured = (numbers % 1).any() or len(np.unique(numbers)) > max_classes
        kind = "number" if is_measured else "class"
    return numbers if kind == "number" else coded(Cells.joined(map(_as_text, parts)))


def coded(cells: Cells) -> Coded:
    """Texts as codes, with each name spelled as it most often is."""
    texts, codes = cells.numbered()
    counts = np.bincount(codes)
    order = sorted(range(len(texts)), key=lambda at: (-counts[at], texts[at]))
    return Coded.of(np.argsort(order)[codes], [texts[at] for at in order])
