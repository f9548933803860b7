"""One bad value costs one value."""

import numpy as np
import pytest

from fedmq_shared.config.loading import resolve
from fedmq_shared.data.split import Split
from fedmq_shared.data.tables.examples.series import read_unlabelled

HEAT = (20 + np.random.default_rng(0).normal(0, 2, 500)).round(2)


def table(values):
    return ["x,y", *(f"{value},{'ab'[n % 2]}" for n, value in enumerate(values))]


@pytest.mark.parametrize(
    "codes",
    [
        [65535],
        [3.4e38],
        [1e99],
        [-127],
        [-242.02, -243.11] * 3,
        [-9999, 65535, 3.4e38],
        [-999] * 90,
    ],
)
def test_glitches_count_as_empty_and_are_named(read, caplog, codes):
    records = read(table([*HEAT[:250], *codes, *HEAT[250:]]))
    assert np.isnan(records.values).sum() == len(codes)
    assert records.described().spread[0] == pytest.approx(HEAT.std())
    assert f"{codes[0]:.7g} in x is far" in caplog.text and "set aside" in caplog.text


@pytest.mark.parametrize("seed", range(10))
def test_honest_heavy_tails_and_rare_states_stay(read, seed):
    rng = np.random.default_rng(seed)
    rain = (rng.lognormal(0, 1.5, 2000) * (rng.random(2000) < 0.05)).round(1)
    heater = np.where(rng.random(2000) < 0.03, rng.normal(2000, 9, 2000), rng.random(2000)).round(2)
    for values in (rain, heater, rng.random(2000) < 0.01, 255 * (rng.random(2000) < 0.01)):
        assert not np.isnan(read(table(values)).values).any()


def test_a_glitch_is_no_target(read):
    records = read(["x,y", *(f"{n % 7},{y}" for n, y in enumerate([*HEAT, 65535]))])
    assert len(records) == len(HEAT) and records.labels.max() < 30


def test_a_detector_learns_without_a_spike_and_still_sees_it(tmp_path):
    (file := tmp_path / "log.csv").write_text("\n".join(["x", *map(str, [*HEAT, 3.4e38, *HEAT])]))
    settings = resolve({"dataset": str(file), "task": "anomaly", "window": 4, "stride": 1})
    split = Split(settings)
    assert split.schema.spread[0] < 3 and split.shard(0, 1).values.max() < 30
    assert split.validation().values.max() < 30 < split.test().values.max()
    records, lines = read_unlabelled(file, settings, split.schema)
    assert lines[records.values.max((1, 2)) > 1e6].tolist() == [502, 503, 504, 505]


@pytest.mark.parametrize(("classes", "stray"), [("0123", "1.5"), (["idle", "busy"], "bu")])
def test_one_odd_label_makes_no_class_and_no_regression(read, caplog, classes, stray):
    labels = [*classes] * 100 + [stray]
    records = read(["x,y", *(f"{HEAT[n]},{label}" for n, label in enumerate(labels))])
    assert set(records.labels.names) == set(classes) and repr(stray) in caplog.text


def test_a_dead_sensor_in_one_file_takes_no_column_from_the_others(tmp_path):
    for name, values in {"a": [""] * 50, "b": HEAT[:50], "c": [65535] * 50}.items():
        rows = (f"{value},{n % 7},{n % 2}" for n, value in enumerate(values))
        (tmp_path / f"{name}.csv").write_text("\n".join(["x,z,label", *rows]))
    schema = Split(resolve({"dataset": str(tmp_path)})).schema
    assert schema.mean[schema.columns.index("x")] == pytest.approx(20, abs=1)
