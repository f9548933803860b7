"""A command-line client's data, read anew by the recipe of each run."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fedmq_client.runtime.profiles import profile_of
from fedmq_client.runtime.readings import collected, wait_for_readings
from fedmq_shared.config.loading import revised
from fedmq_shared.config.recipe import READING, Recipe, unset_in
from fedmq_shared.config.settings import Settings
from fedmq_shared.config.specs import is_broker_url
from fedmq_shared.data.growing import GrowingData
from fedmq_shared.data.named import NAMES
from fedmq_shared.data.notices import held
from fedmq_shared.data.records import Records
from fedmq_shared.data.split import Split
from fedmq_shared.dataset import ArrayDataset, Dataset
from fedmq_shared.errors import InputError
from fedmq_shared.schema import Schema

MIN_EXAMPLES = 10
# The rest of a recipe could have any column sent as class names, or put a row in many examples.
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

    def __init__(self, settings: Settings) -> None:
        self.count = 0
        self.rows_for_an_example = (settings.window or 1) + (settings.horizon or 0)
        self._owners = settings
        self._settings: Settings | None = None
        self._source: _Source | None = None

    def check(self) -> None:
        """Refuse data that cannot be read. A client that stays may yet be told of its label."""
        if not self._may_lack_label:
            self._read(self._owners)
            return
        with held([]):  # the run may read it otherwise
            self._read(revised(self._owners, task="anomaly"))
        self.forget()

    def forget(self) -> None:
        """Make the next use read the data afresh."""
        self._source = None

    def describe(self, recipe: Recipe) -> Schema:
        source = self._read_by(recipe)
        own = (
            source.schema
            if isinstance(source, Split)
            else source[1].described(None, self._owners.classes)
        )
        return own.without_scaling() if self._owners.epsilon or recipe.get("epsilon") else own

    def examples(self, recipe: Recipe, schema: Schema | None) -> Examples:
        """With no schema, as from an aggregator in Python, the inputs are taken as they are."""
        source = self._read_by(recipe)
        assert self._settings
        if isinstance(source, Split):
            return self._shard(source, schema, self._settings)
        if schema is None:
            return Examples(_as_it_is(source[1]), None, self._settings)
        if schema.is_legacy and source[1].lacks(schema):
            source = self._read(revised(self._settings, features=schema.columns), legacy=True)
        assert not isinstance(source, Split)
        (growing, records), self._source = source, None  # the next run reads it afresh
        return Examples(
            records.examples(schema), schema, self._settings, lambda: growing.refreshed(schema)
        )

    @property
    def _may_lack_label(self) -> bool:
        return self._owners.stay and self._owners.dataset not in NAMES and not self._owners.horizon

    def _shard(self, split: Split, schema: Schema | None, settings: Settings) -> Examples:
        if schema and settings.dataset not in NAMES:
            if schema.is_legacy:
                split = Split(revised(settings, features=schema.columns), legacy=True)
            split.adopt(schema)
        self._source, count = None, settings.shard.count if settings.shard else 1
        return Examples(split.shard(profile_of(settings).shard, count), split.schema, settings)

    def _read_by(self, recipe: Recipe) -> _Source:
        asked = {} if self._owners.dataset in NAMES else unset_in(self._owners, recipe, READING)
        if self._owners.epsilon and (chosen := sorted(asked.keys() - _HARMLESS)):
            raise InputError(
                "Under its own --epsilon, a device lets no run choose its label, columns or "
                "windows. If you agree to this run's, set them here too: "
                + ", ".join(f"{key.replace('_', '-')} = {asked[key]!r:.200}" for key in chosen)
            )
        try:
            return self._read(revised(self._owners, **asked))
        except InputError as error:  # the aggregator's own file may name its columns otherwise
            try:
                rest = {key: asked[key] for key in asked.keys() - {"label", "features"}}
                return self._read(revised(self._owners, **rest))
            except InputError:
                raise error from None

    def _read(self, settings: Settings, *, legacy: bool = False) -> _Source:
        if self._source is None or settings != self._settings:
            if settings.dataset in NAMES or settings.shard:
                self._source = Split(settings)
                shards = settings.shard.count if settings.shard else 1
                self.count = len(self._source.shard(profile_of(settings).shard, shards))
            else:
                growing = GrowingData(Path(settings.dataset), settings, legacy=legacy)
                self._source = growing, growing.read()
                self.count = len(self._source[1])
            self._settings = settings
        return self._source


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
def open_data(settings: Settings) -> Iterator[OwnData]:
    """The client's data. Readings from a broker are collected for as long as it is open."""
    if not is_broker_url(settings.dataset):
        data = OwnData(settings)
        data.check()
        yield data
        return
    if settings.out is None:
        raise InputError("Readings from a broker are kept in the client's folder. Add --out.")
    with collected(settings.dataset, settings.out / "readings") as store:
        data = OwnData(revised(settings, dataset=str(store)))
        _wait_for_examples(data, store)
        yield data


def _wait_for_examples(data: OwnData, store: Path) -> None:
    """Wait for ever more readings, until they make enough examples. A window takes many."""
    for count in itertools.count(MIN_EXAMPLES, MIN_EXAMPLES):
        wait_for_readings(store, count)
        try:
            data.check()
        except InputError:
            if count > MIN_EXAMPLES + data.rows_for_an_example:
                raise
        if data.count >= MIN_EXAMPLES:
            return
        data.forget()
