"""A device with a shard trains on none of its run's test and validation rows."""

from unittest.mock import patch

import numpy as np
import pytest

from fedmq_client.runtime.own_data import OwnData
from fedmq_shared.config.loading import resolve
from fedmq_shared.config.recipe import pack_recipe, unpack_recipe
from fedmq_shared.config.roles import CLIENT
from fedmq_shared.data.named import load_named
from fedmq_shared.data.split import Split
from fedmq_shared.errors import InputError


@pytest.fixture
def fans(tmp_path):
    rng = np.random.default_rng(0)
    rows = (f"fan{n % 4},{rng.normal():.6f},{'ab'[n // 4 % 2]}\n" for n in range(400))
    (tmp_path / "fans.csv").write_text("fan,x,state\n" + "".join(rows))
    return {"dataset": str(tmp_path / "fans.csv"), "label": "state"}


def shards(run, device):
    """The run's split, and the rows that two devices with these flags train on."""
    settings, rows = resolve(run), []
    split = Split(settings)
    recipe = unpack_recipe(pack_recipe(settings, has_named_model=True))
    for index in range(2):
        data = OwnData(resolve(device | {"shard": f"{index}/2"}, role=CLIENT))
        data.describe(recipe)
        rows.append(rows_of(data.examples(recipe, split.schema).data))
    return split, rows


def rows_of(data):
    return {example.tobytes() for example in data.values}


@pytest.mark.parametrize("run", [{"seed": 1}, {"seed": 2, "samples": 300, "partition": "iid"}])
def test_named_data_is_split_as_the_run_splits_it(run):
    split, rows = shards(run, {"model": "mlp"})
    assert rows == list(map(rows_of, split.shards(2)))


@pytest.mark.parametrize(
    "run",
    [
        {"seed": 1},
        {"group": "fan", "test_groups": "fan2"},
        {"group": "fan", "samples": 100},
        {"seed": 3, "window": 3, "partition": "iid"},
    ],
)
def test_a_file_is_split_as_the_run_splits_it(fans, run):
    split, rows = shards(fans | run, fans)
    assert rows == list(map(rows_of, split.shards(2)))


@pytest.mark.parametrize(
    ("run", "device", "fix"),
    [
        ({"seed": 1}, {"seed": 0}, "--seed 1"),
        ({"seed": 1}, {"epsilon": 2}, "--seed 1"),
        ({"group": "fan", "test_groups": "fan2"}, {"test_groups": "fan1"}, "--test-groups fan2"),
        ({"group": "fan", "samples": 100}, {"samples": 200}, "--samples 100"),
        ({}, {"group": "fan"}, "--group left out"),
    ],
)
def test_an_owners_value_that_would_train_on_test_rows_is_refused(fans, run, device, fix):
    with pytest.raises(InputError, match=f"run's test or validation data.*{fix}"):
        shards(fans | run, fans | device)


def test_an_owners_value_that_spares_the_test_rows_holds():
    split, rows = shards({"seed": 1}, {"partition": "iid", "samples": 200})
    assert list(map(len, rows)) == [100, 100]
    assert not set.union(*rows) & (rows_of(split.test()) | rows_of(split.validation()))


def test_named_data_is_loaded_once_to_be_split_anew_and_checked():
    recipe = unpack_recipe(pack_recipe(resolve({"seed": 1}), has_named_model=True))
    data = OwnData(resolve({"shard": "0/2", "partition": "iid"}, role=CLIENT))
    with patch("fedmq_shared.data.split.load_named", wraps=load_named) as load:
        data.check()
        data.examples(recipe, None)
    assert load.call_count == 1


@pytest.mark.parametrize("run", [{"dataset": "none"}, {"dataset": "mnist"}])
def test_an_owners_seed_holds_where_the_run_tests_on_other_data(run):
    recipe = unpack_recipe(pack_recipe(resolve(run | {"seed": 1}), has_named_model=True))
    device = resolve({"shard": "0/2", "seed": 5}, role=CLIENT)
    data = OwnData(device).examples(recipe, None).data
    assert rows_of(data) == rows_of(Split(device).shard(0, 2))
