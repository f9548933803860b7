"""A row that two exports share counts once, and equal rows that are no copies all count."""

import numpy as np
import pytest

from fedmq_shared.config.loading import resolve
from fedmq_shared.data.growing import GrowingData
from fedmq_shared.data.paths import read_records
from fedmq_shared.data.split import Split

X = np.random.default_rng(0).permutation(400) + 0.5


def rows(start, stop, form="{t},{x},{y}", x=X):
    given = range(start, stop)
    return [
        form.format(t=1_700_000_000 + 60 * n, x=x[n], y="ab"[n // 7 % 2], place=n - start)
        for n in given
    ]


@pytest.fixture
def folder(tmp_path):
    def write(header="t,x,y", **files):
        for name, lines in files.items():
            (tmp_path / f"{name}.csv").write_text("\n".join([header, *lines, ""]))
        return read_records(tmp_path, resolve({"label": "y"}))

    return write


JOINED = {
    "twice": rows(0, 300) * 2,
    "three times, with its header": [*rows(0, 300), "t,x,y"] * 3,
    "overlapping": rows(0, 200) + rows(120, 300),
    "newest first": (rows(0, 200) + rows(120, 300))[::-1],
    "sorted": sorted(rows(0, 200) + rows(120, 300)),
    "shuffled": np.random.default_rng(0).permutation(rows(0, 200) + rows(120, 300)),
    "sharing one row": rows(0, 200) + rows(199, 300),
    "with more decimals": rows(0, 200) + rows(120, 300, "{t},{x:.2f},{y}"),
}


@pytest.mark.parametrize("settings", [{}, {"window": 4}, {"label": "x", "horizon": 1}])
@pytest.mark.parametrize("form", JOINED)
def test_exports_in_one_file_read_as_the_log(read, caplog, form, settings):
    clean = read(["t,x,y", *rows(0, 300)], **settings)
    assert np.array_equal(read(["t,x,y", *JOINED[form]], **settings).values, clean.values)
    assert len(caplog.messages) == 1 and "copies of earlier rows" in caplog.text


def test_each_export_may_number_its_rows(read, folder):
    form = "{place},{t},{x},{y}"
    assert len(folder("n,t,x,y", a=rows(0, 200, form), b=rows(120, 300, form))) == 300
    assert len(read(["n,t,x,y", *rows(0, 200, form), *rows(120, 300, form)])) == 300


@pytest.mark.parametrize("settings", [{}, {"group": "room"}, {"window": 4, "horizon": 1}])
def test_rooms_with_equal_readings_stay_when_their_table_is_appended_again(read, settings):
    table = rows(0, 100, "{t},hall,{x},{x}") + rows(0, 100, "{t},loft,{x},{x}")
    once = read(["t,room,x,y", *table], **settings)
    assert np.array_equal(read(["t,room,x,y", *table * 2], **settings).values, once.values)
    assert len(once) == 200 or "window" in settings


HONEST = {
    "no times": ["x,y", *rows(0, 100, "{x},{y}") * 2],
    "devices with no name": ["t,x,y", *rows(0, 100), *rows(0, 100, x=np.where(X < 200, X, 0))],
    "a clock of seconds": ["t,x,y", *(f"{17 * 10**8 + n // 5},{X[n // 8]},a" for n in range(200))],
    "dates": ["t,x,y", *(f"2025-03-{13 + n // 20},{n % 3},a" for n in range(200))],
}


@pytest.mark.parametrize("kind", HONEST)
def test_honest_repeats_stay(read, kind):
    header, *table = HONEST[kind]
    assert len(read([header, *table])) == 200
    assert len(read([header, *table * 2])) == (400 if kind == "no times" else 200)


@pytest.mark.parametrize("span", [(120, 300), (199, 300), (0, 300), (0, 200), (50, 150)])
def test_a_span_in_two_files_counts_once_and_is_in_one_part(folder, tmp_path, span):
    records = folder(march=rows(0, 200), spring=rows(*span))
    assert sorted(records.values[:, 0]) == sorted(X[: max(200, span[1])])
    assert len(GrowingData(tmp_path, resolve({"label": "y"})).read()) == len(records)
    split = Split(resolve({"dataset": str(tmp_path), "label": "y"}))
    assert not set(split.shard(0, 1).values.ravel()) & set(split.test().values.ravel())


def test_an_export_may_lack_a_row_and_end_in_an_unfinished_mean(folder):
    first = [*rows(0, 150), *rows(151, 199), *rows(199, 200, x=X + 0.25)]
    assert len(folder(a=first, b=rows(120, 300))) == 301


def test_a_row_in_train_and_test_is_only_tested(folder):
    records = folder(train=rows(0, 200), test=rows(150, 300))
    assert sorted(records.values[records.for_testing, 0]) == sorted(X[150:300])
    assert len(records) == 300


def test_devices_that_agree_at_times_keep_their_rows(folder, caplog):
    idle = {f"plug.{n}": rows(0, 400, x=np.where(n == X // 20, X, 0)) for n in range(3)}
    assert len(folder(**idle)) == 1200 and not caplog.text


def test_files_with_no_times_or_with_their_devices_name_keep_equal_rows(folder):
    assert len(folder("x,y", a=rows(0, 99, "{x},{y}"), b=rows(0, 99, "{x},{y}"))) == 198
    named = {name: rows(0, 99, f"{name},{{t}},{{x}},{{y}}") for name in "ab"}
    assert len(folder("room,t,x,y", **named)) == 198


def test_devices_that_are_named_by_address_are_no_rotated_log(folder):
    idle = rows(0, 100, x=np.ones(100))
    assert len(folder(**{"10.0.0.1": idle, "10.0.0.2": idle})) == 200


def test_switches_that_agree_throughout_are_named_and_can_be_settled(folder, tmp_path, caplog):
    switch = rows(0, 100, x=np.ones(100))
    assert len(folder(a=switch, b=switch)) == 200 and "log.1.csv" in caplog.text
    for number, name in enumerate("ab"):
        (tmp_path / f"{name}.csv").rename(tmp_path / f"log.{number}.csv")
    assert len(folder()) == 100
