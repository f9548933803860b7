"""A table is a set of series in time, however its times are written and its rows are ordered."""

from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from fedmq_shared.config.loading import resolve
from fedmq_shared.data.paths import read_records
from fedmq_shared.data.tables.examples.series import read_unlabelled
from fedmq_shared.errors import InputError

START, COUNT = datetime(2025, 12, 30, 21, 50, tzinfo=UTC), 300
FORECAST = {"window": 4, "horizon": 2, "stride": 1}
INDIA = timezone(timedelta(hours=5.5))
SPELLINGS = {
    "iso": ("when", "{t:%Y-%m-%dT%H:%M:%S}"),
    "iso with a fraction": ("when", "{t:%Y-%m-%d %H:%M:%S.%f}Z"),
    "iso with an offset": ("when", "{local:%Y-%m-%dT%H:%M%z}"),
    "iso by week": ("when", "{t:%G-W%V-%uT%H:%M}"),
    "iso by day of the year": ("when", "{t:%Y-%jT%H:%M}"),
    "iso without marks": ("when", "{t:%Y%m%dT%H%M%S}Z"),
    "a file's name": ("when", "{t:%Y-%m-%d_%H-%M-%S}"),
    "compact": ("when", "{t:%Y%m%d_%H%M%S}"),
    "compact, with a short year": ("when", "{t:%y%m%d_%H%M%S}"),
    "underscores": ("when", "{t:%Y_%m_%d_%H_%M_%S}"),
    "dashes": ("when", "{t:%Y-%m-%d-%H-%M-%S}"),
    "a camera's": ("when", "{t:%Y:%m:%d %H:%M:%S}"),
    "one number, to the millisecond": ("when", "{t:%Y%m%d%H%M%S}250"),
    "one number": ("when", "{t:%Y%m%d%H%M}"),
    "one number, with a short year": ("a", "{t:%y%m%d%H%M%S}"),
    "one number, with a short year and no second": ("time", "{t:%y%m%d%H%M}"),
    "one number, saved as a float": ("a", "{t:%Y%m%d%H%M%S}.0"),
    "two numbers": ("a", "{t:%y%m%d %H%M%S}"),
    "a spreadsheet's days": ("a", "{days:.5f}"),
    "day first": ("when", "{t:%d/%m/%Y %H:%M}"),
    "dotted": ("when", "{t:%d.%m.%y %H:%M:%S}"),
    "month first": ("when", "{t.month}/{t.day}/{t.year} {t:%I:%M %p}"),
    "year first": ("when", "{t:%Y/%m/%d %H:%M}"),
    "a month's name": ("when", "{t:%d-%b-%Y %H:%M:%S} CET"),
    "ctime": ("when", "{t:%a %b %d %H:%M:%S %Y}"),
    "mail": ("when", '"{t:%a, %d %b %Y %H:%M:%S} GMT"'),
    "the time first": ("when", "{t:%H:%M:%S %d/%m/%Y}"),
    "in brackets": ("when", "[{t:%Y-%m-%d %H:%M:%S} +0000 UTC]"),
    "no leading zeros": ("when", "{t:%Y/%m/%d (%A)} {t.hour}:{t.minute}:{t.second}"),
    "chinese": ("when", "{t:%Y年%m月%d日 %H:%M}"),
    "unix": ("a", "{unix}"),
    "milliseconds": ("a", "{unix}000"),
    "nanoseconds": ("a", "{unix}000000000"),
    "date and time": ("a,b", "{t:%d/%m/%Y,%H:%M:%S}"),
    "date, hour and minute": ("a,hour,minute", "{t:%Y-%m-%d,%H,%M}"),
    "parts": ("YY,MM,DD,hh,mm", "{t:%Y,%m,%d,%H,%M}"),
}


def spelled(form, minutes):
    moment = START + timedelta(minutes=int(minutes))
    unix, days = int(moment.timestamp()), moment - datetime(1899, 12, 30, tzinfo=UTC)
    return form.format(
        t=moment, local=moment.astimezone(INDIA), unix=unix, days=days / timedelta(1)
    )


def log(minutes, values=None, spelling="iso"):
    """A table whose `y` is each row's minute, unless `values` are given."""
    names, form = SPELLINGS[spelling]
    pairs = zip(minutes, minutes if values is None else values, strict=True)
    return [f"{names},y", *(f"{spelled(form, minute)},{y + 0.5}" for minute, y in pairs)]


def examples(records):
    """The past of `y` in each window, and then its label."""
    past = records.values[:, records.columns.index("y")]
    return sorted(map(tuple, np.column_stack([past, records.labels]).round(2).tolist()))


def steps_in(records):
    return {tuple(np.diff(each).tolist()) for each in examples(records)}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_order_gaps_and_step(read, spelling):
    minutes = np.delete(10 * np.arange(COUNT), [100, 200, 201])
    shuffled = np.random.default_rng(0).permutation(minutes)
    records = read(log(shuffled, spelling=spelling), **FORECAST)
    assert (records.step, len(records)) == (600, len(minutes) - 3 * 5)
    assert steps_in(records) == {(10, 10, 10, 20)}


@pytest.mark.parametrize("seed", range(40))
def test_a_disguised_series_gives_the_examples_that_were_not_touched(read, seed):
    rng = np.random.default_rng(seed)
    minutes = 10 * np.arange(COUNT)
    values = (20 + np.cumsum(rng.normal(0, 0.2, COUNT))).round(2)
    cut, spoilt = np.split(rng.choice(COUNT, 8, replace=False), [rng.integers(9)])
    logged = values.copy()
    logged[spoilt] = rng.choice([65534.5, -999.5, 3.4e38], len(spoilt))
    spelling = rng.choice(list(SPELLINGS))
    header, *rows = log(np.delete(minutes, cut), np.delete(logged, cut), spelling)
    rows = [f"{row},hall" for row in rows]
    if has_other := rng.random() < 0.5:
        other = log(minutes + rng.choice([0, 5]), values[::-1] + 30, spelling)[1:]
        pairs = zip(np.delete(np.arange(COUNT), cut), rows, strict=True)
        both = [*pairs, *((at, f"{row},loft") for at, row in enumerate(other))]
        rows = [row for _, row in sorted(both, key=lambda pair: pair[0])]
    rows = [rows, rows[::-1], rng.permutation(rows)][rng.integers(3)]
    found = examples(read([f"{header},place", *rows], **FORECAST))

    def clean(values, touched):
        starts = (at for at in range(COUNT - 5) if not set(range(at, at + 6)) & set(touched))
        return {tuple((values[[*range(at, at + 4), at + 5]] + 0.5).round(2)) for at in starts}

    untouched = clean(values, [*cut, *spoilt]) | (
        clean(values[::-1] + 30, []) if has_other else set()
    )
    assert untouched <= set(found) and len(found) <= len(untouched) + 5 * len(spoilt)
    assert 0 < np.min(found) < np.max(found) < 100


def test_a_time_of_day_runs_past_midnight(read):
    rows = (f"{START + timedelta(minutes=n):%H:%M:%S}.25,{n}.5" for n in range(COUNT))
    assert len(read(["t,y", *rows], **FORECAST)) == COUNT - 5


def test_a_date_that_reads_two_ways_is_named_and_can_be_settled(read, caplog):
    hours = (datetime(2025, 3, 1) + timedelta(hours=n) for n in range(96))
    records = read(["t,y", *(f"{t:%m/%d/%Y %H:%M},{t.day}.5" for t in hours)], **FORECAST)
    assert len(records) == 91 and "read as month-first" in caplog.text
    table = ["t,x,y", "01/02/2025,1,a", "02/01/2025,2,b"]
    with pytest.raises(InputError, match=r"'01/02/2025' may be day-first or month-first.*--dates"):
        read(table)
    firsts = [read(table, dates=order).values[0, 0] for order in ("day-first", "month-first")]
    assert firsts == [2, 1]


@pytest.mark.parametrize("name", ["Ts", "time", "epoch"])
def test_a_measurement_is_no_time_whatever_its_name(read, name):
    heat = (20 + 3 * np.sin(np.arange(200) / 9)).round(1)
    assert read([f"{name},y", *(f"{value},a" for value in heat)]).columns == (name,)


@pytest.mark.parametrize("start", [45_000, 2_503_110_000, 250_311_000_000])
def test_a_meters_total_is_no_date(read, start):
    totals = start + np.cumsum(np.random.default_rng(0).uniform(0.1, 0.5, COUNT)).round(2)
    header, *rows = log(range(COUNT))
    assert read([f"kwh,{header}", *map("{},{}".format, totals, rows)]).columns == ("kwh",)
    if start < 1e9:  # or else it could be a Unix time
        assert read(["kwh,y", *(f"{total},a" for total in totals)]).columns == ("kwh",)


def test_unix_times_that_could_be_a_date_in_digits_stay_seconds(read):
    assert read(["t,y", *(f"{1_801_010_000 + n},{n}.5" for n in range(40))], **FORECAST).step == 1


@pytest.mark.parametrize("name", ["t", "ms", "elapsed_s", "Seconds"])
def test_an_uptime_orders_the_rows_and_shows_a_gap(read, name):
    rows = (f"{5 * n},{n}.5" for n in reversed(range(COUNT)) if n != 100)
    records = read([f"{name},y", *rows], **FORECAST)
    assert records.columns == ("y",) and steps_in(records) == {(1, 1, 1, 2)}


def test_numbered_channels_that_are_read_in_turn_are_told_apart(read):
    rows = (f"{1_700_000_000 + 30 * n},{n % 2},{n // 2 + n % 2 * 500}.5" for n in range(COUNT))
    assert steps_in(read(["t,ch,y", *rows], **FORECAST)) == {(1, 1, 1, 2)}


def test_a_folder_keeps_its_rotated_logs_and_does_without_a_dead_sensor(tmp_path, caplog):
    files = {
        "log.csv": log(range(100, 200)),
        "log.csv.1": log(range(150)),
        "dead.csv": log(range(100), [np.nan] * 100),
    }
    for name, table in files.items():
        (tmp_path / name).write_text("\n".join(table))
    records = read_records(tmp_path, resolve({"label": "y", "horizon": 1}))
    assert len(records) == 2 * 99 and "no labels or no rows: dead.csv" in caplog.text


def test_a_bad_label_costs_its_row(read):
    rows = [f"{n % 7},{n}.5" for n in range(COUNT)]
    assert len(read(["x,y", *rows, "3,ERR", *rows])) == 2 * COUNT
    rows = [f"{n % 7},{n % 2}" for n in range(COUNT)]
    assert read(["x,y", "3,65535", *rows]).labels.names == ("0", "1")


@pytest.mark.parametrize("again", [range(88, 188), range(-(10**6), 100 - 10**6)])
def test_no_window_crosses_a_clock_that_steps_back(read, again):
    records = read(log([*range(100), *again, *again], range(300)), **FORECAST)
    assert len(records) == 3 * 95 and steps_in(records) == {(1, 1, 1, 2)}


def test_rows_that_came_a_little_late_are_put_in_order(read):
    minutes = np.arange(COUNT)
    minutes[[50, 51, 200, 202]] = 51, 50, 202, 200
    assert len(read(log(minutes), **FORECAST)) == COUNT - 5


def test_a_log_of_changes_is_cut_only_at_an_outage(read):
    waits = np.ceil(np.random.default_rng(0).exponential(20, COUNT))
    waits[150] = 10_000
    records = read(log(np.cumsum(waits), range(COUNT)), **FORECAST)
    assert (len(records), records.step) == (COUNT - 2 * 5, None)


def test_a_log_that_is_a_little_slower_than_its_clock_ticks_has_no_gaps(read):
    rows = (f"{1_700_000_000 + int(1.05 * n)},{n}.5" for n in range(COUNT))
    assert steps_in(records := read(["t,y", *rows], window=4, horizon=1)) == {(1, 1, 1, 1)}
    assert len(records) > 0.9 * COUNT


def test_a_horizon_is_the_same_time_at_every_rate(tmp_path, caplog):
    for name, every in {"a": 10, "b": 10, "c": 2, "d": 20, "e": 70}.items():
        minutes = every * np.arange(50)
        (tmp_path / f"{name}.csv").write_text("\n".join(log(minutes, minutes + ord(name))))
    settings = resolve({"label": "y", "features": "y"} | FORECAST)
    records = read_records(tmp_path, settings)
    assert {steps[-1] for steps in steps_in(records)} == {20}
    assert set(records.groups.codes) == {0, 1, 2, 3} and "4200 s apart" in caplog.text
    fast, lines = read_unlabelled(tmp_path / "c.csv", settings, records.described())
    assert (np.diff(fast.values) == 10).all() and lines.tolist() == list(range(17, 52))


def test_a_label_lies_at_the_horizon_after_the_rate_has_changed(read):
    records = read(log([*range(0, 2000, 10), *range(2000, 2200, 2)]), **FORECAST)
    assert max(steps[-1] for steps in steps_in(records)) == 20 and len(records) < 200


@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("t,unit,y", "{t},{n},{y}"),
        ("t,floor,side,y", "{t},F{floor},S{side},{y}"),
        ("t,mac,y", "{t},a4:c1:38:00:11:2{n},{y}"),
        ("t,serial,y", "{t},99000012000000001{n},{y}"),
    ],
)
def test_meters_in_one_table_are_told_apart(read, header, form):
    rows = [
        form.format(t=1_700_000_000 + 60 * at, n=n, floor=n // 2, side=n % 2, y=1000 * n + at + 0.5)
        for at in range(50)
        for n in range(4)
    ]
    records = read([header, *rows], **FORECAST)
    assert len(records) == 4 * 45 and steps_in(records) == {(1, 1, 1, 2)}


def test_a_column_of_words_does_not_divide_one_series(read):
    winds = np.random.default_rng(0).choice(list("NESW"), COUNT)
    header, *rows = log(range(COUNT))
    table = [f"{header},wind", *map(",".join, zip(rows, winds, strict=True))]
    assert len(read(table, **FORECAST)) == COUNT - 5


def test_rooms_that_report_at_their_own_moments_are_told_apart(read):
    delays = iter(np.random.default_rng(0).integers(20, size=200))
    rows = (f"{1_700_000_000 + 60 * n + next(delays)},{k},{n}.5" for n in range(100) for k in "ab")
    records = read(["t,where,y", *rows], **FORECAST)
    assert len(records) == 2 * 95 and steps_in(records) == {(1, 1, 1, 2)}


def test_meters_that_nothing_tells_apart_are_refused(read):
    with pytest.raises(InputError, match=r"same times.*--group"):
        read(log(np.repeat(range(100), 2), np.arange(200) % 2 * 500 + np.arange(200)), **FORECAST)


def test_a_reading_that_came_twice_is_one_step(read):
    assert len(read(log(sorted([*range(COUNT), 7, 90, 91])), **FORECAST)) == COUNT - 5


def test_a_time_that_cannot_be_read_is_named_and_costs_its_row(read, caplog):
    table = log(range(COUNT))
    table[100] = "2025-13-45T99:00,7.5"
    records = read(table, **FORECAST)
    assert len(records) == COUNT - 1 - 2 * 5 and "line 101, column 'when'" in caplog.text
