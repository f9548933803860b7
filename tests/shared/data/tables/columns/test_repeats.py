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
    for name, rotated in (("a", "log"), ("b", "log.1")):
        (tmp_path / f"{name}.csv").rename(tmp_path / f"{rotated}.csv")
    assert len(folder()) == 100


def logged(seconds, values):
    start = np.datetime64("2025-10-25T00:00:00")
    return [
        f"{start + int(t)},{x},{'ab'[int(x > 0)]}" for t, x in zip(seconds, values, strict=True)
    ]


MINUTES = np.arange(3 * 1440)
NOISE = np.random.default_rng(0).normal(size=len(MINUTES))
SLOW = (20 + 0.1 * NOISE.cumsum()).round(1)[MINUTES // 8]
LAMPS = {
    "on for a moment": 60 * (MINUTES % 1440 // 10 == 100),
    "dimmed in steps": np.array([0, 0, 30, 80, 100, 60, 40, 10])[MINUTES // 180 % 8],
    "dimmed evenly": (100 * np.sin(np.pi * (MINUTES - 360) / 720)).clip(0).round(1),
    "counting energy": (MINUTES % 1440 > 1000).cumsum(),
}


@pytest.mark.parametrize("names", [("hall", "loft"), ("lamp.1", "lamp.2")])
@pytest.mark.parametrize("later", [0, 900])
@pytest.mark.parametrize("kind", LAMPS)
def test_two_lamps_on_one_schedule_keep_their_rows(folder, caplog, kind, later, names):
    lamp = logged(60 * MINUTES, LAMPS[kind])
    assert len(folder(**{names[0]: lamp, names[1]: lamp[later:]})) == 2 * len(lamp) - later
    assert sum("log.1.csv" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("settings", [{}, {"group": "lamp"}])
def test_two_lamps_in_one_table_keep_their_rows(read, settings):
    lamp = logged(60 * MINUTES, LAMPS["dimmed in steps"])
    table = [f"{number},{row}" for row in lamp for number in (1, 2)]
    assert len(read(["lamp,t,x,y", *table], **settings)) == len(table)


AUTUMN = 60 * np.where(MINUTES < 1620, MINUTES, MINUTES - 60)
JITTER = np.floor(MINUTES + 0.5 + 0.2 * NOISE[::-1])
POLLS = {"evenly": MINUTES // 5, "unevenly": np.sort(MINUTES + 2 + NOISE).astype(int) // 5}
LOGS = {
    **{f"5 Hz, {how}": logged(at, NOISE[at]) for how, at in POLLS.items()},
    "5 Hz, from the end of a second": logged(POLLS["evenly"], NOISE[POLLS["evenly"]])[4:],
    "autumn, idle": logged(AUTUMN, LAMPS["dimmed in steps"] * (MINUTES // 120 != 13)),
    "autumn, switched": logged(AUTUMN, (MINUTES % 1440 > 900) | (MINUTES == 1600)),
    "autumn, a short cycle": logged(AUTUMN, 7 * MINUTES % 20),
    "autumn, a slow sensor": logged(AUTUMN, np.where(MINUTES // 100 == 16, SLOW[1599], SLOW)),
    "autumn, late at times": logged(AUTUMN + (NOISE > 0), LAMPS["dimmed in steps"]),
    "jitter, a lamp": logged(JITTER, LAMPS["dimmed in steps"]),
    "jitter, a slow sensor": logged(JITTER, SLOW),
    "a clock that runs slow": logged(0.998 * MINUTES, SLOW),
}


@pytest.mark.parametrize("kind", LOGS)
def test_rows_that_a_clock_gives_one_time_stay(read, kind):
    assert len(read(["t,x,y", *LOGS[kind]])) == len(LOGS[kind])


EXPORTED = {
    **{kind: LOGS[kind] for kind in LOGS if "5 Hz" in kind or "jitter" in kind},
    **{kind: logged(60 * MINUTES, values) for kind, values in LAMPS.items()},
}


@pytest.mark.parametrize("kind", EXPORTED)
def test_exports_of_a_log_with_equal_rows_read_as_the_log(read, kind):
    log = EXPORTED[kind]
    clean, joined = read(["t,x,y", *log]), read(["t,x,y", *log[:3002], *log[1203:]])
    assert np.array_equal(joined.values, clean.values)


def test_exports_of_a_slow_sensor_count_once(folder):
    log = logged(60 * MINUTES, SLOW)
    assert len(folder(march=log[:3000], spring=log[2700:])) == len(log)


@pytest.mark.parametrize("table", [LOGS["autumn, a short cycle"], sorted(rows(0, 300) * 2)])
def test_rows_that_may_be_copies_stay_with_one_message(read, caplog, table):
    assert len(read(["t,x,y", *table])) == len(table)
    assert len(caplog.messages) == 1 and "remove the copies" in caplog.text
