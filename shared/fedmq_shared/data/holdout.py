"""The train, validation and test split."""

import math
from typing import NamedTuple

import numpy as np

from fedmq_shared.config.settings import Settings
from fedmq_shared.config.specs import Partition
from fedmq_shared.data.records import Coded, Records
from fedmq_shared.data.tables.formats.cells import ranks
from fedmq_shared.errors import InputError
from fedmq_shared.schema import class_key
from fedmq_shared.tensors.packing import Array

MAX_VALIDATION = 1000
VALIDATION_FRACTION, TEST_FRACTION = 0.15, 0.2
_GOLDEN = 0.6180339887  # its multiples fill [0, 1) evenly, however few of them are taken


class Parts(NamedTuple):
    """The row numbers of each part."""

    train: Array
    validation: Array
    test: Array


def split_shuffled(count: int, has_test: bool, settings: Settings) -> Parts:
    """A plain random split, for the named data sets."""
    rows = np.random.default_rng([settings.seed, 0]).permutation(count)
    tested = 0 if has_test else round(count * TEST_FRACTION)
    validated = min(MAX_VALIDATION, round(count * VALIDATION_FRACTION))
    test, validation, rest = np.split(rows, [tested, tested + validated])
    return Parts(rest[: settings.samples], validation, test)


def split_records(records: Records, settings: Settings, partition: Partition) -> Parts:
    """A split that keeps each block whole: by time for forecasts, or else stratified."""
    rng = np.random.default_rng([settings.seed, 0])
    draws, rows = _stratified_draws(records, rng), rng.permutation(len(records))
    named = _named_test(records, settings)
    tested = draws >= 1 - TEST_FRACTION if named is None else named
    fraction = 0 if settings.validation else VALIDATION_FRACTION
    if records.blocks is None:
        fraction = min(fraction, MAX_VALIDATION / len(records))
    validated = ~tested & (draws < fraction)
    trained = ~(tested | validated)
    if records.spans is not None:
        trained, validated, tested = _periods(records.spans, fraction, named)
    elif records.kind == "table" and fraction:
        _lend_rare_classes(records, trained, validated, settings.window_overlap)
    if records.has_glitch is not None:
        trained, validated = trained & ~records.has_glitch, validated & ~records.has_glitch
    pool, test = rows[trained[rows]], np.flatnonzero(tested)
    evenly = partition.kind == "group" and records.groups is not None
    if evenly and records.groups:
        pool = pool[np.argsort(ranks(records.groups.codes[pool]), kind="stable")]
    train, spare = np.split(pool, [settings.samples or len(pool)])
    if evenly and records.blocks is None and named is None:
        test = np.concatenate([test, spare])
    parts = Parts(train, rows[validated[rows]][:MAX_VALIDATION], test)
    if not (len(train) and len(test) and (len(parts.validation) or settings.validation)):
        raise InputError(
            f"{records.source} gives too few separate examples to train, validate and test on. "
            f"Add data, or lower --window{' or --horizon' if records.horizon else ''}."
        )
    return parts


def _lend_rare_classes(records: Records, trained: Array, validated: Array, overlap: int) -> None:
    """Move the last training examples of each class that validation lacks into validation.

    A rare event often fills one block. Without it, the device that saw it would look harmful.
    """
    if not isinstance(labels := records.labels, Coded):
        return
    for code in np.setdiff1d(labels.codes[trained], labels.codes[validated]):
        own = np.flatnonzero(trained & (labels.codes == code))
        count = math.ceil(VALIDATION_FRACTION * len(own))
        if len(own) >= 2 * (count + overlap) + 1:
            for row in own[-count:]:
                trained[max(0, row - overlap) : row + overlap + 1] = False
            validated[own[-count:]] = True


def _periods(
    spans: Array, validated: float, named_test: Array | None
) -> tuple[Array, Array, Array]:
    """Masks of the earliest examples, the next, and the latest. One across a border is in none."""
    first, last = spans.T
    test_from = 1 - TEST_FRACTION if named_test is None else 1
    tested = first >= test_from if named_test is None else named_test
    border = test_from - validated
    return ~tested & (last < border), ~tested & (first >= border) & (last < test_from), tested


def _stratified_draws(records: Records, rng: np.random.Generator) -> Array:
    """A number in [0, 1) for each example, the same throughout a block."""
    blocks = np.arange(len(records)) if records.blocks is None else records.blocks
    rarity, group = np.full(blocks.max() + 1, np.inf), np.zeros(blocks.max() + 1)
    if isinstance(labels := records.labels, Coded):  # a block goes by its rarest class
        by_count = np.argsort(np.argsort(np.bincount(labels.codes), kind="stable"))
        np.minimum.at(rarity, blocks, by_count[labels.codes])
    if records.groups:
        group[blocks] = records.groups.codes
    order = np.lexsort([rng.random(len(rarity)), group, rarity])
    # The first block is for training, in case the rarest class has no other.
    draws: Array = (np.argsort(order) * _GOLDEN + 0.25) % 1
    return draws[blocks]


def _named_test(records: Records, settings: Settings) -> Array | None:
    """The mask of the test part that --test-groups or the data itself names, if any."""
    if not settings.test_groups:
        return records.for_testing
    names = records.groups.names if records.groups else ()
    keys = [class_key(name) for name in names]
    for name in settings.test_groups:
        if class_key(name) not in keys:
            known = f"It has: {', '.join(names[:30])}." if names else "Add --group."
            raise InputError(f"{records.source} has no group {name!r} for --test-groups. {known}")
    assert records.groups
    return np.isin(records.groups.codes, [keys.index(class_key(n)) for n in settings.test_groups])
