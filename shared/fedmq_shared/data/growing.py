"""A device's own data, which is read again as its loggers add to it."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmq_shared.config.settings import Settings
from fedmq_shared.data.arrays import read_arrays
from fedmq_shared.data.images import image_files, read_images
from fedmq_shared.data.notices import Notices, held, kind_of
from fedmq_shared.data.paths import read_records, report, table_files, tables_in
from fedmq_shared.data.records import Coded, Records
from fedmq_shared.data.tables.rows import CUT_SHORT, NO_LINE_END
from fedmq_shared.data.tables.series import Reading, read_growing
from fedmq_shared.dataset import ArrayDataset, Unlabelled
from fedmq_shared.errors import InputError
from fedmq_shared.schema import Schema, class_key

log = logging.getLogger("fedmq")

PAUSE_FACTOR = 9  # a reading is followed by a pause this many times as long
_NO_KEYS = np.zeros(0, np.int64)

_Stamps = dict[Path, tuple[int, int, int]]


class GrowingData:
    """The data at a path. A table's examples stay for a time after their rows are rotated."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self._path = path.expanduser()
        self._settings = settings
        self._labels_optional = settings.task == "anomaly"
        self._readings: list[Reading] = []
        """What is left of earlier readings, oldest first, and then the whole of the latest."""
        self._most_examples = 0
        self._stamps: _Stamps = {}
        self._next_reading_at = 0.0
        self._said: set[tuple[object, ...]] = set()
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
        return replace(reading.records, task=self._settings.task)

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
        if examples:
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
            reading = self._tables(files, settings)
        if any(notice.msg == NO_LINE_END for notice in notices):
            # Many files are saved without a last line end. One that adds a class is half written.
            with suppress(InputError), held([]):
                whole = self._tables(files, settings, whole_lines=False)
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
        examples = _examples([each.records for each in (*earlier, latest)], schema)
        self._readings, self._most_examples = [*earlier, latest], most
        self._last_error = ""
        return examples

    def _reading_for(self, schema: Schema, files: Sequence[Path]) -> Reading:
        """Reads the data as `schema` has it, since a few new rows may suggest other columns."""
        kind = self._settings.label_kind if self._labels_optional else "number"
        kind = "class" if schema.classes else kind
        if schema.kind == "table":
            features = (*schema.columns, *(f"{name}=" for name in schema.categories))
            fixed = {"features": features, "label_kind": kind}
            return self._tables(files, self._settings.model_copy(update=fixed))
        if schema.kind == "images":
            size = schema.shape[-1], schema.shape[-2]
            records = read_images(self._path, image_files(self._path), size)
        else:
            records = read_arrays(self._path, kind, labels_optional=self._labels_optional)
        return Reading(records, _NO_KEYS, _NO_KEYS)

    def _tables(
        self, files: Sequence[Path], settings: Settings, whole_lines: bool = True
    ) -> Reading:
        return read_growing(
            self._path,
            files,
            settings,
            labels_optional=self._labels_optional,
            whole_lines=whole_lines,
        )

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


def _examples(parts: Sequence[Records], schema: Schema) -> ArrayDataset:
    known = [_of_known_classes(part, schema) for part in parts]
    sets = [part.examples(schema) for part in known if len(part)]
    if not sets:
        raise InputError(f"{parts[-1].source} has none of the run's classes. Check its labels.")
    if len(sets) == 1:
        return sets[0]
    values = np.concatenate([each.values for each in sets])
    repeats = np.concatenate([each.repeats() for each in sets])
    if schema.task == "anomaly":
        return Unlabelled(values, sets[0].mean, sets[0].spread, None, repeats)
    labels = np.concatenate([each.labels for each in sets])
    return ArrayDataset(values, labels, sets[0].mean, sets[0].spread, repeats)


def _of_known_classes(records: Records, schema: Schema) -> Records:
    """The records without the classes that the model has no output for."""
    if not schema.classes or not isinstance(labels := records.labels, Coded):
        return records
    keys = set(map(class_key, schema.classes))
    is_known = np.array([class_key(name) in keys for name in labels.names])
    if is_known.all():
        return records
    kept = is_known[labels.codes]
    if not kept.all():
        log.warning(
            "%s: examples of a class that this run lacks, such as %r, are left out. Start a new "
            "run to learn it.",
            *(records.source, labels.names[labels.codes[kept.argmin()]]),
        )
    names = tuple(name for name, known in zip(labels.names, is_known, strict=True) if known)
    records = replace(records, labels=Coded(np.cumsum(is_known)[labels.codes] - 1, names))
    return records.subset(np.flatnonzero(kept))
