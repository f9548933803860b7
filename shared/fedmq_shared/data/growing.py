"""A device's own data, which is read again as its loggers add to it."""

import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash

from fedmq_shared.config.settings import Settings
from fedmq_shared.data.arrays import read_arrays
from fedmq_shared.data.images import image_files, read_images
from fedmq_shared.data.notices import Notices, held, kind_of
from fedmq_shared.data.paths import read_records, report, table_files, tables_in
from fedmq_shared.data.records import Coded, Records
from fedmq_shared.data.tables.examples.series import Reading, read_tables
from fedmq_shared.data.tables.formats.damage import CUT_SHORT
from fedmq_shared.data.tables.formats.rows import NO_LINE_END, Unfinished
from fedmq_shared.dataset import ArrayDataset, Unlabelled
from fedmq_shared.errors import InputError
from fedmq_shared.schema import Schema, category_of
from fedmq_shared.tensors.packing import Array

log = logging.getLogger("fedmq")

PAUSE_FACTOR = 9  # a reading is followed by a pause this many times as long
_NOTABLE_SHARE = 0.1  # by which the number of examples changes before that is logged again
_NO_KEYS = np.zeros(0, np.uint64)

_Stamps = dict[Path, tuple[int, int, int]]


class GrowingData:
    """The data at a path. A table's examples stay for a time after their rows are rotated."""

    def __init__(self, path: Path, settings: Settings, step: float | None = None) -> None:
        """`step` is the time that a run's horizon counts in."""
        self._step = step
        self._features: tuple[str, ...] = ()
        self._path = path.expanduser()
        self._settings = settings
        self._labels_optional = settings.task == "anomaly"
        self._readings: list[Reading] = []
        """What is left of earlier readings, oldest first, and then the whole of the latest."""
        self._most_examples = 0
        self._stamps: _Stamps = {}
        self._next_reading_at = 0.0
        self._said: set[tuple[object, ...]] = set()
        self._said_count = 0
        self._last_error = ""

    def read(self) -> Records:
        """The data as it is now. Call this first."""
        notices: Notices = []
        try:
            with held(notices):
                reading = self._first_reading()
        finally:
            self._said = set(map(kind_of, notices))
            for notice in notices:
                log.handle(notice)
        self._readings, self._most_examples = [reading], len(reading.records)
        records = reading.records
        plain = (name for name in records.columns if not category_of(name, records.categories))
        self._features = (*plain, *(f"{name}=" for name in records.categories))
        return replace(records, task=self._settings.task)

    def examples(self, schema: Schema) -> ArrayDataset:
        """The examples as they were last read."""
        return _examples_of(self._readings, schema)

    @property
    def has_changed(self) -> bool:
        """Whether the files differ from when they were last read."""
        return self._stamps != self._stamps_now(is_table=self._readings[-1].records.kind == "table")

    def refreshed(self, schema: Schema) -> ArrayDataset | None:
        """All the examples, or None if they are unchanged, unreadable, or were only just read."""
        if (started := time.monotonic()) < self._next_reading_at:
            return None
        notices: Notices = []
        try:
            with held(notices):
                examples = self._changed_examples(schema)
        except (InputError, OSError) as error:
            if str(error) != self._last_error:
                log.warning("%s Until then, the data stays as it was.", error)
            self._last_error = str(error)
            return None
        finally:
            now = time.monotonic()
            self._next_reading_at = now + PAUSE_FACTOR * (now - started)
        self._say_new_warnings(notices)
        if examples and abs(len(examples) - self._said_count) >= _NOTABLE_SHARE * self._said_count:
            self._said_count = len(examples)
            log.info("The data has changed: there are now %d examples.", len(examples))
        return examples

    def _first_reading(self) -> Reading:
        path, settings = self._path, self._settings
        files = table_files(path, settings)
        self._stamps = self._stamps_now(is_table=bool(files))
        if not files:
            records = read_records(path, settings)
            return Reading(records, _NO_KEYS, _NO_KEYS)
        notices: Notices = []
        with held(notices):
            reading = self._tables(map(Unfinished, files), settings)
        if any(notice.msg == NO_LINE_END for notice in notices):
            # Many files are saved without a last line end. One that adds a class is half written.
            with suppress(InputError), held([]):
                whole = self._tables(files, settings)
                if _classes(whole) == _classes(reading):
                    reading, notices = whole, [n for n in notices if n.msg != NO_LINE_END]
        for notice in notices:
            log.handle(notice)
        report(reading.records)
        return reading

    def _changed_examples(self, schema: Schema) -> ArrayDataset | None:
        stamps = self._stamps_now(is_table=schema.kind == "table")
        if stamps == self._stamps:
            return None
        self._stamps = stamps
        if not (files := [file for file, (size, *_) in stamps.items() if size]):
            raise InputError(f"{self._path} is missing or empty. Put data there.")
        latest = self._reading_for(schema, files)
        if _are_alike(latest, self._readings[-1]):
            return None
        most = max(self._most_examples, len(latest.records))
        earlier = _vanished(self._readings, latest, most) if schema.kind == "table" else []
        examples = _examples_of([*earlier, latest], schema)
        self._readings, self._most_examples = [*earlier, latest], most
        self._last_error = ""
        return examples

    def _reading_for(self, schema: Schema, files: Sequence[Path]) -> Reading:
        """Reads the data as at first, since a few new rows may suggest other columns."""
        kind = self._settings.label_kind if self._labels_optional else "number"
        kind = "class" if schema.classes else kind
        if schema.kind == "table":
            fixed = {"features": self._features, "label_kind": kind}
            return self._tables(map(Unfinished, files), self._settings.model_copy(update=fixed))
        if schema.kind == "images":
            size = schema.shape[-1], schema.shape[-2]
            records = read_images(self._path, image_files(self._path), size)
        else:
            records = read_arrays(self._path, kind, labels_optional=self._labels_optional)
        return Reading(records, _NO_KEYS, _NO_KEYS)

    def _tables(self, files: Iterable[Path], settings: Settings) -> Reading:
        return read_tables(self._path, list(files), settings, growing=True, step=self._step)

    def _stamps_now(self, *, is_table: bool) -> _Stamps:
        files = [self._path]
        if self._path.is_dir() and is_table:
            with held([]):
                files = tables_in(self._path)
        elif self._path.is_dir():
            files = [self._path / name for name in image_files(self._path)]
        stamps = {}
        for file in files:
            with suppress(FileNotFoundError):
                status = file.stat()
                stamps[file] = status.st_size, status.st_mtime_ns, status.st_ino
        return stamps

    def _say_new_warnings(self, notices: Notices) -> None:
        for notice in notices:
            is_routine = notice.levelno < logging.WARNING or notice.msg in (CUT_SHORT, NO_LINE_END)
            if not (is_routine or kind_of(notice) in self._said):
                self._said.add(kind_of(notice))
                log.handle(notice)


def _classes(reading: Reading) -> tuple[str, ...]:
    labels = reading.records.labels
    return labels.names if isinstance(labels, Coded) else ()


def _are_alike(new: Reading, old: Reading) -> bool:
    """Whether a table's change, such as half a line more, left its examples as they were."""
    if not len(new.keys) or not np.array_equal(new.keys, old.keys):
        return False
    ours, theirs = new.records.labels, old.records.labels
    if isinstance(ours, Coded) and isinstance(theirs, Coded):
        return ours.names == theirs.names and np.array_equal(ours.codes, theirs.codes)
    return type(ours) is type(theirs) and np.array_equal(np.asarray(ours), np.asarray(theirs))


def _vanished(earlier: Sequence[Reading], latest: Reading, room: int) -> list[Reading]:
    """The newest examples, up to `room`, of rows that are no longer in the tables."""
    kept: list[Reading] = []
    for reading in reversed(earlier):
        rows = np.flatnonzero(~np.isin(reading.keys, latest.row_keys))
        if len(rows := rows[max(0, len(rows) - room) :]):
            # An edited row, or a forecast's label, may still be in the tables.
            records = replace(reading.records.subset(rows), repeats=np.ones(len(rows), bool))
            kept.insert(0, Reading(records, reading.keys[rows], _NO_KEYS))
            room -= len(rows)
    return kept


def _examples_of(readings: Sequence[Reading], schema: Schema) -> ArrayDataset:
    """The examples that suit the run, with their keys and the draws by which they are held out."""
    parts = [replace(each.records, keys=each.keys if len(each.keys) else None) for each in readings]
    known = [part for part in (each.fitted(schema) for each in parts) if len(part)]
    if not known:
        raise InputError(
            f"{parts[-1].source} has none of the run's classes. Check --label. If their names "
            "are too rare to leave the device, name them with --classes."
        )
    data, *later = sets = [part.examples(schema) for part in known]
    if later:
        values = np.concatenate([each.values for each in sets])
        repeats = np.concatenate([each.repeats() for each in sets])
        labels = np.concatenate([each.labels for each in sets])
        if schema.task == "anomaly":
            data = Unlabelled(values, data.mean, data.spread, None, repeats)
        else:
            data = ArrayDataset(values, labels, data.mean, data.spread, repeats)
    keys = [_keys(part) for part in known]
    data.draws = np.concatenate(list(map(_draws, known, keys)))
    data.keys, rows = np.concatenate(keys), readings[-1].row_keys
    data.row_keys = np.concatenate([data.keys[~np.isin(data.keys, rows)], rows])
    return data


def _keys(records: Records) -> Array:
    """A table's own, or else a hash of each example."""
    if records.keys is not None:
        return records.keys
    return np.array([xxhash.xxh64_intdigest(each.tobytes()) for each in records.values], np.uint64)


def _draws(records: Records, keys: Array) -> Array:
    return np.column_stack([keys / 2.0**64] * 2) if records.draws is None else records.draws
