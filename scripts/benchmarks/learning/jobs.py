"""The suite's jobs: small, and each hard for federated learning in its own way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.learning.waves import Recurrent, Transformer, lora, on_waves
from fedmq.local.federation import Federation
from fedmq_shared.config.settings import Settings
from fedmq_shared.dataset import ArrayDataset

HAR_TEST_PEOPLE = "2,4,9,10,12,13,18,20,24"
OWNED_CLASS = 9


@dataclass(frozen=True)
class SuiteJob:
    """Data, a model and a number of rounds. No other setting is given."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    build: Callable[[Settings], Federation] = Federation.named
    score: str = "test_accuracy"
    is_set_aside: bool = False
    """Whether the defaults were tuned without it."""
    is_made_up: bool = False
    """Such data stays out of the mean lead, since FedAvg barely learns some of it."""


def jobs(data: Path, scratch: Path) -> dict[str, SuiteJob]:
    """The jobs by name. Data that is derived from that in `data` is kept in `scratch`."""
    mnist, fashion = {"dataset": "mnist"}, {"dataset": "fashion-mnist"}
    mlp = {"model": "mlp"}

    def file(name: str, **settings: Any) -> dict[str, Any]:
        return {"dataset": str(data / name), "partition": "group", **settings}

    activities = str(_activity_features(data / "uci-har.npz", scratch / "activities.npz"))
    cifar = {"dataset": "cifar10", "data_dir": data, "samples": 5000, "model": "compact"}
    crowd = {"samples": 6000, "clients": 50, "partition": "dirichlet:0.1"}
    skewed = {"samples": 12000, "clients": 20, "partition": "dirichlet:0.3"}
    motes = file("csv/single-hop-motes.csv", group="mote_id", window=16)
    har = file("uci-har.npz", model="compact", test_groups=HAR_TEST_PEOPLE, rounds=20)
    air = file("beijing-air", label="PM2.5", window=24, horizon=6, samples=12000)
    return {
        "uneven": SuiteJob(fashion | mlp | {"samples": 5000, "clients": 1}, _one_large_four_small),
        "one-class": SuiteJob(mnist | mlp | {"samples": 4000, "partition": "shards:1"}),
        "crowd": SuiteJob(mnist | mlp | crowd),
        "activities": SuiteJob(mlp | {"dataset": activities, "partition": "group"}),
        "rare-events": SuiteJob(motes, score="test_balanced_accuracy"),
        "spoken-digits": SuiteJob(file("spoken-digits.npz") | mlp),
        "mnist": SuiteJob(mnist | {"samples": 4000}),
        "cifar10-small": SuiteJob(cifar, _half_size),
        "lstm": SuiteJob(build=partial(on_waves, Recurrent), is_made_up=True),
        "transformer": SuiteJob(build=partial(on_waves, Transformer), is_made_up=True),
        "lora": SuiteJob(build=partial(on_waves, lora), is_made_up=True),
        "skewed-fashion": SuiteJob(fashion | mlp | skewed, is_set_aside=True),
        "har": SuiteJob(har, is_set_aside=True),
        "office": SuiteJob(file("office-caltech10.npz", samples=384, rounds=40), is_set_aside=True),
        "beijing": SuiteJob(air, is_set_aside=True),
    }


def with_sole_owner(settings: Settings) -> Federation:
    """client-0 keeps its share, and also gets every example of OWNED_CLASS."""
    federation = Federation.named(settings)
    shares = [share for share in federation.shards if isinstance(share, ArrayDataset)]
    values, labels = (np.concatenate([getattr(s, k) for s in shares]) for k in ("values", "labels"))
    owners = np.repeat(np.arange(len(shares)), [len(share) for share in shares])
    owners[labels == OWNED_CLASS] = 0
    pool = ArrayDataset(values, labels, shares[0].mean, shares[0].spread)
    dealt = [pool.subset(np.flatnonzero(owners == client)) for client in range(len(shares))]
    return replace(federation, shards=dealt)


def with_unvalidated_owner(settings: Settings) -> Federation:
    """The same, and the validation data has no example of that class."""
    federation = with_sole_owner(settings)
    whole = federation.bare_spec.validation
    assert whole
    validation = whole.subset(np.flatnonzero(whole.labels != OWNED_CLASS))
    return replace(federation, bare_spec=replace(federation.bare_spec, validation=validation))


def _one_large_four_small(settings: Settings) -> Federation:
    whole = Federation.named(settings)
    (pool,) = whole.shards
    rows = np.split(np.arange(len(pool)), len(pool) - 200 * np.arange(4, 0, -1))
    return Federation.of(whole.bare_spec, [pool.subset(part) for part in rows], settings)


def _half_size(settings: Settings) -> Federation:
    """The same federation, on images of half the width and height."""

    def halved(images: object) -> ArrayDataset:
        assert isinstance(images, ArrayDataset)
        count, channels, height, width = images.values.shape
        blocks = images.values.reshape(count, channels, height // 2, 2, width // 2, 2)
        return ArrayDataset(blocks.mean((3, 5), "f4"), images.labels, images.mean, images.spread)

    whole = Federation.named(settings)
    spec = whole.bare_spec
    spec = replace(spec, validation=halved(spec.validation), test=halved(spec.test))
    return Federation.of(spec, [halved(share) for share in whole.shards], settings)


def _activity_features(source: Path, file: Path) -> Path:
    """A few statistics of each window of HAR's total acceleration, as a phone's app would log them.

    As in life, some activities are common and some rare, and each person does some never.
    """
    if not file.exists():
        with np.load(source) as har:
            windows, labels, people = har["x"][:, 6:].astype("f4"), har["y"], har["group"]
            kept = {name: har[name] for name in ("y", "group", "segment")}
            classes = har["classes"]
        rng, person = np.random.default_rng(0), np.unique(people, return_inverse=True)[1]
        habits = np.array([1, 0.3, 0.25, 0.2, 0.15, 0.8]) * (rng.random((30, 6)) < 0.7)
        rows = rng.random(len(labels)) < habits[person, labels]
        quantiles = np.quantile(windows, [0, 0.25, 0.5, 0.75, 1], axis=2)
        features = np.hstack([windows.std(2), np.abs(np.diff(windows)).mean(2), *quantiles])
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, x=features[rows], classes=classes, **{k: v[rows] for k, v in kept.items()})
    return file
