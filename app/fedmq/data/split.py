"""One data set, split the same way by every process that has the same settings."""

import numpy as np

from fedmq.data.named import CLASSES, load_named
from fedmq.data.partition import partition
from fedmq.models import find_model
from fedmq_shared.examples import ArrayExamples
from fedmq_shared.settings import Settings
from fedmq_shared.task import Task

MOST_VALIDATION = 1000
VALIDATION_SHARE, TEST_SHARE = 0.15, 0.2


class Split:
    """Validation data comes out of the training part, so test data steers nothing."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        source = load_named(settings.dataset, settings.data_dir)
        self._pool, self._own_test = source.train, source.test
        rows = np.random.default_rng([settings.seed, 0]).permutation(len(self._pool))
        tested = 0 if source.test else round(len(rows) * TEST_SHARE)
        validated = min(MOST_VALIDATION, round(len(rows) * VALIDATION_SHARE))
        self._test, self._validation, rest = np.split(rows, [tested, tested + validated])
        self._train = rest[: settings.samples]
        self.task = Task(find_model(settings.model, self._pool.values.shape[1:], CLASSES))

    def validation(self) -> ArrayExamples:
        return self._pool.subset(self._validation)

    def test(self) -> ArrayExamples:
        return self._own_test or self._pool.subset(self._test)

    def shares(self, clients: int) -> list[ArrayExamples]:
        return [self._pool.subset(rows) for rows in self._rows(clients)]

    def share(self, index: int, clients: int) -> ArrayExamples:
        return self._pool.subset(self._rows(clients)[index])

    def _rows(self, clients: int) -> list[np.ndarray]:
        rng = np.random.default_rng([self._settings.seed, 1])
        hands = partition(self._pool.labels[self._train], clients, self._settings.partition, rng)
        return [self._train[hand] for hand in hands]
