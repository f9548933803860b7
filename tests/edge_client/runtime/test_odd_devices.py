"""One odd device decides nothing for the others, and still trains."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

from fedmq_client.own_model.learner import Learner
from fedmq_client.runtime.own_data import OwnData, open_data
from fedmq_shared.config.loading import resolve
from fedmq_shared.config.roles import CLIENT
from fedmq_shared.data import growing
from fedmq_shared.schema import agreed

HEADER = "time,x,z,label\n"


def rows(start, stop, x="{x}", label="{label}"):
    """Each row's `z` tells its number."""
    form = f"{{time}},{x},{{z}},{label}\n"
    return "".join(
        form.format(time=1_700_000_000 + 60 * n, x=n * 7 % 23, z=n / 2, label=n % 3)
        for n in range(start, stop)
    )


@pytest.fixture
def device(tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "PAUSE_FACTOR", 0)

    def start(name, content, **flags):
        (tmp_path / name).write_text(HEADER + content)
        data = OwnData(resolve({"dataset": str(tmp_path / name)} | flags, role=CLIENT))
        data.check()
        return data

    return start


@pytest.mark.parametrize(
    ("odd", "count"),
    [
        (rows(0, 60, x=""), 60),
        (rows(0, 60, x="65535"), 60),
        (rows(0, 60, x="{x}e9"), 60),
        (rows(0, 59) + rows(59, 60, label="1.5"), 59),
        (rows(0, 50) + rows(50, 60, label="1.5"), 50),
    ],
    ids=["no readings", "an error code", "another unit", "one fraction", "many fractions"],
)
def test_the_majority_decides_and_the_odd_device_trains(device, odd, count):
    devices = {"a": device("a", odd), "b": device("b", rows(0, 60)), "c": device("c", rows(0, 60))}
    schema = agreed({name: data.describe({}) for name, data in devices.items()})
    assert set(schema.columns) == {"x", "z"} and schema.classes == ("0", "1", "2")
    assert schema.spread[schema.columns.index("x")] == pytest.approx(6.6, abs=0.2)
    data = devices["a"].examples({}, schema).data
    assert len(data) == count and np.isfinite(data.values).all()


def test_the_aggregators_data_outweighs_the_majority(device):
    dead, sound = (device("a", rows(0, 60, x=x)).describe({}) for x in ("", "{x}"))
    parts = {"the aggregator": sound, "a": dead, "b": dead, "c": dead, "d": sound}
    assert agreed(parts).columns == ("z",)
    assert agreed(parts, first_decides=True).columns == ("x", "z")


def test_a_run_is_told_of_the_data_as_it_is_when_the_run_begins(device, tmp_path):
    data = device("a", rows(0, 30, x="", label="idle"))
    (tmp_path / "a").write_text(
        HEADER + rows(0, 30, x="", label="idle") + rows(30, 90, label="busy")
    )
    schema = data.describe({})
    assert (schema.columns, schema.classes) == (("x", "z"), ("busy", "idle"))
    with (tmp_path / "a").open("a") as file:
        file.write(rows(90, 91, label="busy"))
    assert data.describe({}) == schema  # or the difference would show the new row
    (tmp_path / "a").write_text(HEADER)
    assert len(data.examples({}, schema).data) == 91


def test_a_device_waits_for_the_first_rows_of_its_log(tmp_path):
    (file := tmp_path / "log.csv").write_text(HEADER)
    threading.Timer(0.3, file.write_text, [HEADER + rows(0, 30)]).start()
    with open_data(resolve({"dataset": str(file)}, role=CLIENT)) as data:
        assert data.count == 30


@pytest.mark.parametrize("shape", [{}, {"window": 4}, {"window": 4, "horizon": 2, "label": "z"}])
def test_no_row_that_was_trained_on_is_held_out_after_growth_or_a_restart(device, tmp_path, shape):
    def learner_of(start, stop):
        data = device("a", rows(start, stop), features="x,z", **shape)
        examples = data.examples({}, data.describe({}))
        trainer = SimpleNamespace(use=lambda _: None)
        return Learner(trainer, examples.data, share=0.2, grown=examples.grown)

    def rows_in(part):
        return set(part.values[:, 1].ravel().tolist())

    learner = learner_of(0, 600)
    trained, held_at_first = rows_in(learner.training), len(learner.held_out)
    (tmp_path / "a").write_text(HEADER + rows(0, 1500))
    learner.refresh()
    trained |= rows_in(learner.training)
    assert not trained & rows_in(learner.held_out) and len(learner.held_out) > 1.5 * held_at_first
    assert not trained & rows_in(learner_of(333, 1700).held_out)
