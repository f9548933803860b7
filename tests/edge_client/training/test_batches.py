from unittest.mock import Mock

import numpy as np
import pytest

from fedmq_client.training.batches import batches
from fedmq_shared.config.loading import resolve


@pytest.mark.parametrize(
    ("examples", "settings", "sizes"),
    [
        (33, {}, [17, 16]),
        (1, {}, [2]),
        (32, {"local_epochs": 2}, [32, 32]),
        (999, {"local_steps": 2}, [32, 32]),
    ],
)
def test_batches(examples, settings, sizes):
    found = batches(examples, resolve(settings).config, np.random.default_rng(0))
    assert [len(rows) for rows in found] == sizes


def test_many_epochs_are_not_shuffled_all_at_once():
    rng = Mock(wraps=np.random.default_rng(0))
    next(batches(60_000, resolve({"local_epochs": 500}).config, rng))
    assert rng.permutation.call_count < 100
    config = resolve({"local_epochs": 2.5, "batch_size": 10**6}).config
    visits = np.bincount(np.concatenate(list(batches(3 * 10**6, config, rng))))
    assert set(np.unique(visits)) == {2, 3} and visits.sum() == 7.5 * 10**6
