"""What a device tells a run of its data: no rare word, and no statistics of a few rows."""

import logging
from collections.abc import Sequence

import numpy as np

from fedmq_shared.data.records import Coded, Records
from fedmq_shared.errors import InputError
from fedmq_shared.schema import UNNAMED, Schema, category_of, class_key
from fedmq_shared.tensors.packing import Array

log = logging.getLogger("fedmq")

MIN_ROWS = 10  # behind a mean or a standard deviation
MIN_REPEATS = 3  # of a class name, or of a category's word


def disclosed(records: Records, classes: Sequence[str] = ()) -> Schema:
    """The schema that may leave the device. Its owner has named `classes`, so those may too."""
    schema = records.described(None, classes)
    if rare := rare_classes(records, classes):
        log.warning(
            "%s: the names of %d classes, such as %r, stay on this device, since so few rows have "
            "them. Name any that may leave with --classes.",
            *(records.source, len(rare), rare[0]),
        )
        told = tuple(name for name in schema.classes if name not in rare)
        schema = schema.model_copy(update={"classes": told or (UNNAMED,)})
    support = len(records)
    if records.kind == "table":
        kept = _common_columns(records)
        schema = _with_columns(schema, kept)
        support = min([support, *_rows_behind_means(records, kept)])
    if support < MIN_ROWS:
        log.warning("%s has so few examples that their means stay on this device.", records.source)
        return schema.without_scaling()
    return schema


def rare_classes(records: Records, offered: Sequence[str]) -> list[str]:
    """The classes whose names stay on the device."""
    if records.task == "anomaly" or not isinstance(labels := records.labels, Coded):
        return []
    if records.kind == "arrays" and labels.names == tuple(map(str, range(len(labels.names)))):
        return []  # they only number the model's outputs
    counts = records.row_counts.classes if records.row_counts else labels.counts()
    harmless = {*map(class_key, offered), *"0123456789"}
    pairs = zip(labels.names, are_rare(counts), strict=True)
    return [name for name, is_rare in pairs if is_rare and class_key(name) not in harmless]


def are_rare(counts: Array) -> Array:
    """Which of a column's words are rare, by their counts. If it is nearly unique, all are."""
    rare: Array = counts < MIN_REPEATS
    is_nearly_unique = 2 * counts[rare].sum() > counts.sum()
    return np.ones_like(rare) if is_nearly_unique else rare


def _common_columns(records: Records) -> list[int]:
    """The places of a table's columns, less rare words and columns with few readings."""
    assert records.row_counts
    rows, filled, _ = records.row_counts
    rare = (filled < MIN_ROWS) & (2 * filled <= rows)
    categories = [category_of(name, records.categories) for name in records.columns]
    for category in records.categories:
        words = np.array([each == category for each in categories], bool)
        rare[words] = are_rare(filled[words])
    if rare.all():
        raise InputError(
            f"No column of {records.source} has enough readings to tell a run of. Add data, or "
            "name other columns with --features."
        )
    if rare.any():
        log.warning(
            "%s: %d columns or words, such as %r, stay on this device, as so few rows have them.",
            *(records.source, rare.sum(), records.columns[rare.argmax()]),
        )
    return [place for place, is_rare in enumerate(rare) if not is_rare]


def _with_columns(schema: Schema, places: Sequence[int]) -> Schema:
    parts = {"columns": schema.columns, "mean": schema.mean, "spread": schema.spread}
    kept = {key: tuple(part[place] for place in places) for key, part in parts.items()}
    return schema.model_copy(update={**kept, "shape": (len(places), *schema.shape[1:])})


def _rows_behind_means(records: Records, places: Sequence[int]) -> list[int]:
    """For each measurement, how many rows have a reading of it, and how many examples."""
    assert records.row_counts
    counts = []
    for place in places:
        if not category_of(records.columns[place], records.categories):
            is_empty = np.isnan(records.values[:, place]).reshape(len(records), -1).all(1)
            counts += [int(records.row_counts.columns[place]), int((~is_empty).sum())]
    return counts
