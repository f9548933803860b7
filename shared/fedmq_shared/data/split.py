"""One data set, split the same way by every process that has the same settings."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmq_shared.config.settings import Settings
from fedmq_shared.config.specs import Partition
from fedmq_shared.data.holdout import Parts, split_records, split_shuffled
from fedmq_shared.data.named import NAMES, NamedData, load_named
from fedmq_shared.data.partition import DEFAULT_CLIENTS, by_group, partition
from fedmq_shared.data.paths import check_table_settings, read_records
from fedmq_shared.data.records import Coded, Records
from fedmq_shared.dataset import ArrayDataset
from fedmq_shared.errors import InputError
from fedmq_shared.protocol.binary import digest_of
from fedmq_shared.schema import Schema, agreed
from fedmq_shared.tensors.packing import Array, raw_bytes


class Split:
    """The clients' shards, the validation data and the test data of one data set."""

    def __init__(self, settings: Settings, named: NamedData | None = None) -> None:
        self._settings = settings
        self.named = named
        """A named data set as it was loaded. Given to another split, it spares a second copy."""
        self.partition = settings.partition
        """The setting, or `group` for devices' tables when it was left unset."""
        self._groups: Coded | None = None
        self._own_validation: ArrayDataset | None = None
        self._own_test: ArrayDataset | None = None
        self.identity = settings.dataset
        """Identifies the data by name or content, wherever its files are."""
        if settings.dataset in NAMES:
            if settings.validation or settings.test_groups:
                raise InputError("--validation and --test-groups need a --dataset given by path.")
            if settings.task == "anomaly":
                raise InputError("--task anomaly needs a --dataset given by path.")
            check_table_settings(settings, settings.dataset)
            source = self.named = named or load_named(settings.dataset, settings.data_dir)
            self._pool, self._own_test, self.schema = source.train, source.test, source.schema
            self._parts = split_shuffled(len(self._pool), source.test is not None, settings)
            return
        self._records = read_records(Path(settings.dataset), settings)
        has_devices = self._records.kind == "table" and self._records.groups
        if has_devices and not settings.is_given("partition"):
            self.partition = Partition.parse("group")
        self._validation_records = settings.validation and read_records(
            settings.validation, settings
        )
        self._groups = self._records.groups
        is_anomaly = settings.task == "anomaly"  # then a label must not even steer the split
        records = replace(self._records, labels=None) if is_anomaly else self._records
        self._parts = split_records(records, settings, self.partition)
        if is_anomaly and not settings.test_groups and records.for_testing is None:
            self._parts = self._parts._replace(test=np.arange(len(records)))
        self.adopt(self._own_schema())
        digest = digest_of(raw_bytes(self._pool.values), self._pool.labels)
        self.identity = f"{len(self._pool)} examples with the hash {digest.hex()}"

    @property
    def parts(self) -> Parts:
        return self._parts

    @property
    def records(self) -> Records | None:
        """The data as it was read from a path. A named data set has none."""
        return None if self._settings.dataset in NAMES else self._records

    def adopt(self, schema: Schema) -> None:
        """Fits data from a path to a federation's columns, classes and scaling."""
        self.schema, self._pool = schema, self._records.examples(schema)
        self._own_validation = (
            self._validation_records.examples(schema) if self._validation_records else None
        )

    def validation(self) -> ArrayDataset:
        return self._own_validation or self._pool.subset(self._parts.validation)

    def test(self) -> ArrayDataset:
        return self._own_test or self._pool.subset(self._parts.test)

    def client_names(self) -> list[str]:
        """Clients are named after their groups if each has exactly one, or else numbered."""
        groups = self.client_groups()
        tidy = ["client-" + re.sub(r"[^A-Za-z0-9._-]", "-", name)[:50] for name in groups]
        if groups and len({name.lower() for name in tidy}) == len(groups):
            return tidy
        count = self._settings.clients or len(groups) or DEFAULT_CLIENTS
        return [f"client-{index}" for index in range(count)]

    def client_groups(self) -> list[str]:
        """Each client's group as the data spells it, if each client has exactly one."""
        if self.partition.kind != "group" or not self._groups:
            return []
        names = [self._groups.names[code] for code in np.unique(self._group_codes())]
        return names if self._settings.clients in (None, len(names)) else []

    def shards(self, clients: int) -> list[ArrayDataset]:
        return [self._pool.subset(rows) for rows in self._rows(clients)]

    def shard(self, index: int, clients: int) -> ArrayDataset:
        return self._pool.subset(self._rows(clients)[index])

    def public_schema(self) -> Schema:
        """The schema of data from a path, scaled by no row that a device may have a budget for."""
        classes, validation = self._settings.classes, self._validation_records
        names = self._records.described(None, classes).without_scaling()
        if validation:
            return agreed({"--dataset": names, "--validation": validation.described()})
        if self._settings.epsilon:
            return names
        return self._records.described(self._parts.validation, classes)

    def _own_schema(self) -> Schema:
        if self._settings.epsilon:
            return self.public_schema()
        return self._records.described(self._parts.train, self._settings.classes)

    def _group_codes(self) -> Array:
        if self._groups is None:
            raise InputError(
                "--partition group needs groups: --group for a table, a file for each device, "
                "or a `group` array in an .npz."
            )
        return self._groups.codes[self._parts.train]

    def _rows(self, clients: int) -> list[Array]:
        rng, train = np.random.default_rng([self._settings.seed, 1]), self._parts.train
        if self.partition.kind == "group":
            shards = by_group(self._group_codes(), clients)
        else:
            shards = partition(self._pool.labels[train], clients, self.partition, rng)
        if self._settings.dataset in NAMES:
            return [train[shard] for shard in shards]
        return [np.sort(train[shard]) for shard in shards]  # in order of time, for --holdout
