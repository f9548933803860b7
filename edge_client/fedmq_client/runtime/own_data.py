"""A command-line client's data, read anew by the recipe of each run."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedmq_client.runtime.profiles import profile_of
from fedmq_client.runtime.readings import collected, wait_for_readings
from fedmq_client.runtime.shards import check_shards, splitting_for
from fedmq_shared.config.loading import revised
from fedmq_shared.config.recipe import READING, Recipe, unset_in
from fedmq_shared.config.settings import Settings
from fedmq_shared.config.specs import is_broker_url
from fedmq_shared.data.disclosure import MIN_ROWS, disclosed, rare_classes
from fedmq_shared.data.growing import GrowingData
from fedmq_shared.data.named import NAMES
from fedmq_shared.data.notices import held
from fedmq_shared.data.paths import table_files
from fedmq_shared.data.records import Records
from fedmq_shared.data.split import Split
from fedmq_shared.data.tables.columns.offer import NotOffered, chosen_columns
from fedmq_shared.data.tables.columns.table import read_table
from fedmq_shared.data.tables.examples.series import read_unlabelled
from fedmq_shared.data.tables.formats.damage import NoRows, TooFewRows
from fedmq_shared.dataset import ArrayDataset, Dataset
from fedmq_shared.errors import InputError
from fedmq_shared.prediction.files import reading_for
from fedmq_shared.schema import Schema, class_key

log = logging.getLogger("fedmq.client")

_COLUMNS = ("label", "features")
# The rest of a recipe could choose which names leave, or put a row in many examples.
_HARMLESS = {"task", "image_size"}


_Source = Split | tuple[GrowingData, Records]


class Examples(NamedTuple):
    """A client's examples under one run's schema."""

    data: Dataset
    schema: Schema | None
    settings: Settings  # by which they were read
    grown: Callable[[], Dataset | None] = lambda: None


class OwnData:
    """Reads the data by the owner's settings, and where those are silent by a run's recipe."""

    def __init__(self, settings: Settings, *, is_collected: bool = False) -> None:
        self.count = 0
        self.is_live = is_collected or bool(settings.predictions)
        """Whether more readings are sure to come."""
        self._owners = settings
        self._settings: Settings | None = None
        self._source: _Source | None = None
        self._recipe: Recipe | None = None  # that the source was last read for
        self._description: Schema | None = None
        self._described_count = 0

    def check(self) -> None:
        """Refuse data that cannot be read. A client that stays may yet be told of its label."""
        try:
            self._try_reading()
        except InputError as error:
            if not self._owners.predictions:
                raise
            with held([]):  # labels may come later, and it can predict without them
                self.count = len(read_table(self._first_table, self._owners, labelled=False).lines)
            log.warning("It cannot train yet. %s", error)

    def can_train(self, recipe: Recipe) -> bool:
        try:
            with held([]):
                self._read_by(recipe)
        except InputError:
            return False
        finally:
            self.forget()
        return True

    def can_predict(self, schema: Schema) -> bool:
        """Whether its readings have the inputs of this schema's model."""
        try:
            with held([]):
                settings = reading_for(schema, self._owners)
                read_unlabelled(self._first_table, settings, schema)[0].inputs(schema)
        except InputError:
            return False
        return True

    @property
    def _first_table(self) -> Path:
        path = Path(self._owners.dataset).expanduser()
        return next(iter(table_files(path, self._owners)), path)

    def _try_reading(self) -> None:
        if not self._may_lack_label:
            self._read(self._owners)
            return
        with held([]):  # the run may read it otherwise
            self._read(revised(self._owners, task="anomaly"))
        self.forget()

    def forget(self) -> None:
        """Make the next use read the data afresh."""
        self._source = self._recipe = None

    def describe(self, recipe: Recipe) -> Schema:
        """What the run may learn of the data."""
        source = self._read_by(recipe)
        # The means of two readings that differ by a few rows would show those rows.
        if self._description is None or abs(self.count - self._described_count) >= MIN_ROWS:
            self._described_count = self.count
            records = _training_records(source)
            if records is not None:
                self._description = disclosed(records, self._owners.classes)
            else:
                assert isinstance(source, Split)
                self._description = source.schema
        is_private = self._owners.epsilon or recipe.get("epsilon")
        return self._description.without_scaling() if is_private else self._description

    def examples(self, recipe: Recipe, schema: Schema | None) -> Examples:
        """With no schema, as from an aggregator in Python, the inputs are taken as they are."""
        source, settings = self._read_by(recipe), self._settings
        assert settings
        self.forget()  # the next run reads it afresh
        if isinstance(source, Split):
            if schema is None or source.records is None:
                return Examples(_shard_of(source, settings), source.schema, settings)
            source.adopt(_with_rare_classes(schema, source.records, settings))
            return Examples(_in_classes_of(schema, _shard_of(source, settings)), schema, settings)
        growing, records = source
        if schema is None:
            return Examples(_as_it_is(records), None, settings)
        if records.step and schema.step and not math.isclose(records.step, schema.step):
            growing = GrowingData(Path(settings.dataset), settings, schema.step)
            growing.read()
        data = growing.examples(schema)
        return Examples(data, schema, settings, lambda: growing.refreshed(schema))

    @property
    def _may_lack_label(self) -> bool:
        return self._owners.stay and self._owners.dataset not in NAMES and not self._owners.horizon

    @property
    def _is_outdated(self) -> bool:
        return isinstance(self._source, tuple) and self._source[0].has_changed

    def _read_by(self, recipe: Recipe) -> _Source:
        recipe = {key: recipe[key] for key in (*READING, "split") if key in recipe}
        if self._source is not None and recipe == self._recipe and not self._is_outdated:
            return self._source
        if recipe != self._recipe:
            self._description = None
        self._recipe = None
        if self._owners.dataset in NAMES:
            source = self._read(_changed(self._owners, splitting_for(self._owners, recipe)))
        else:
            source = self._read_files_by(recipe)
        if isinstance(source, Split):
            assert self._settings
            check_shards(source, self._settings, recipe)
        elif self.is_live and self.count < MIN_ROWS:  # or their scaling could not be told
            raise TooFewRows(f"They make {self.count} of the {MIN_ROWS} examples that it takes.")
        self._recipe = recipe
        return source

    def _read_files_by(self, recipe: Recipe) -> _Source:
        owners = self._owners
        asked = unset_in(owners, recipe, READING)
        chosen = sorted(key for key in asked.keys() - _HARMLESS if asked[key])
        if owners.epsilon and chosen:
            raise InputError(
                "Under its own --epsilon, a device lets no run choose its label, columns or "
                "windows. If you agree to this run's, set them here too: "
                + ", ".join(f"{key.replace('_', '-')} = {asked[key]!r:.200}" for key in chosen)
            )
        shapes = {key: asked[key] for key in asked.keys() - set(_COLUMNS)}
        settings = _changed(owners, shapes | splitting_for(owners, recipe))
        wanted = revised(settings, **{key: recipe[key] for key in _COLUMNS if recipe.get(key)})
        try:
            with held([]):  # the reading that follows gives the same notices
                files = table_files(Path(owners.dataset).expanduser(), owners)
                columns = chosen_columns(files, owners, wanted) if files else {}
            return self._read(_changed(settings, columns))
        except NotOffered:
            raise
        except InputError as error:  # the aggregator's own file may name its columns otherwise
            try:
                return self._read(settings)
            except InputError:
                raise error from None

    def _read(self, settings: Settings) -> _Source:
        if self._source is None or settings != self._settings:
            if settings.dataset in NAMES or settings.shard:
                named = self._source.named if isinstance(self._source, Split) else None
                self._source = Split(settings, named)
                self.count = len(_shard_of(self._source, settings))
            else:
                growing = GrowingData(Path(settings.dataset), settings)
                self._source = growing, growing.read()
                self.count = len(self._source[1])
            self._settings = settings
        elif self._is_outdated:
            growing = GrowingData(Path(settings.dataset), settings)
            try:
                with held([]):  # it would repeat the notices of the first reading
                    self._source = growing, growing.read()
                self.count = len(self._source[1])
            except InputError as error:
                log.warning("%s Until then, the data stays as it was.", error)
        return self._source


def _changed(settings: Settings, values: Recipe) -> Settings:
    """`settings` with these values. If they change nothing, the data need not be read again."""
    changes = {key: value for key, value in values.items() if value != getattr(settings, key)}
    return revised(settings, **changes)


def _training_records(source: _Source) -> Records | None:
    """None for a named data set, which is public."""
    if not isinstance(source, Split):
        return source[1]
    return None if source.records is None else source.records.subset(source.parts.train)


def _shard_of(split: Split, settings: Settings) -> ArrayDataset:
    return split.shard(profile_of(settings).shard, settings.shard.count if settings.shard else 1)


def _with_rare_classes(schema: Schema, records: Records, settings: Settings) -> Schema:
    """The run's schema, followed by the classes that it lacks because their names stayed here."""
    if not schema.classes:
        return schema
    known = set(map(class_key, schema.classes))
    more = [n for n in rare_classes(records, settings.classes) if class_key(n) not in known]
    return schema.model_copy(update={"classes": (*schema.classes, *more)})


def _in_classes_of(schema: Schema, data: ArrayDataset) -> ArrayDataset:
    """The examples whose class the run's model has an output for."""
    if not schema.classes or (is_known := data.labels < len(schema.classes)).all():
        return data
    if not is_known.any():
        raise InputError(
            "The run has none of this device's classes, whose names are too rare to leave it. "
            "Check --label, or name them with --classes."
        )
    log.warning("Examples of rare classes that the run lacks are left out: %d.", (~is_known).sum())
    return data.subset(np.flatnonzero(is_known))


def _as_it_is(records: Records) -> Dataset:
    blank = records.described().without_scaling()
    if not all(name.isdecimal() for name in blank.classes):
        raise InputError(
            "The aggregator was started from Python, and has no class names to agree on. "
            f"Number the classes in {records.source} from 0, as its model does."
        )
    count = max(map(int, blank.classes), default=-1) + 1
    data: ArrayDataset = records.examples(
        blank.model_copy(update={"classes": tuple(map(str, range(count)))})
    )
    return data


@contextmanager
def open_data(
    settings: Settings, on_reading: Callable[[], None] = lambda: None
) -> Iterator[OwnData]:
    """The client's data. Readings from a broker are collected for as long as it is open."""
    if not is_broker_url(settings.dataset):
        data = OwnData(settings)
        try:
            data.check()
        except NoRows as error:
            log.warning("%s Waiting for its logger to write some.", error)
            _wait_for_examples(data, lambda _: time.sleep(1))
        yield data
        return
    if settings.out is None:
        raise InputError("Readings from a broker are kept in the client's folder. Add --out.")
    with collected(settings.dataset, settings.out, on_reading) as store:
        data = OwnData(revised(settings, dataset=str(store)), is_collected=True)
        _wait_for_examples(data, lambda count: wait_for_readings(store, count))
        yield data


def _wait_for_examples(data: OwnData, wait: Callable[[int], None]) -> None:
    """Wait for ever more readings, until they make enough examples. A window takes many."""
    for count in itertools.count(MIN_ROWS, MIN_ROWS):
        wait(count)
        try:
            data.check()
        except InputError as error:
            if count > 2 * MIN_ROWS and not isinstance(error, TooFewRows):
                raise
        if data.count >= MIN_ROWS:
            return
        data.forget()
