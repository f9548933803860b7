"""A time of day in a column of its own is known by its values, and a measurement is never one."""

import json
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pytest

START = datetime(2025, 3, 20, 9, tzinfo=UTC)
FORECAST = {"window": 4, "horizon": 1, "stride": 1}
ROWS = np.delete(np.arange(300), [100, 200, 201])
FORMS = {
    "digits": ("a,b", "{t:%F,%H%M%S}"),
    "digits without a leading zero": ("a,b", "{t:%F},{t.hour}{t:%M%S}"),
    "digits before a date in digits": ("b,a", "{t:%H%M%S,%Y%m%d}"),
    "digits beside parts": ("year,month,day,b", "{t:%Y,%m,%d,%H%M%S}"),
    "digits beside a month": ("a,year,month,b", "{t:%F,%Y,%m,%H%M%S}"),
    "digits beside local midnight": ("a,b", "{t:%F}T00:00+01:00,{t:%H%M%S}"),
    "digits with a fraction": ("a,b", "{t:%F,%H%M%S}.25"),
    "digits with milliseconds": ("a,b", "{t:%F,%H%M%S}250"),
    "digits with a zone": ("a,b", "{t:%F,%H%M%S}Z"),
    "no seconds": ("a,b", "{t:%F,%H%M}"),
    "dots": ("a,b", "{t:%F,%H.%M.%S}"),
    "dashes": ("a,b", "{t:%F,%H-%M-%S}"),
    "a duration": ("a,b", "/Date({midnight}000)/,{t:PT%HH%MM%SS}"),
    "a sunrise before the clock": ("a,rise,b", "{t:%F},06:{t.day},{t:%T}"),
    "seconds of the day": ("a,seconds", "{t:%F},{seconds}"),
    "hours with a fraction": ("a,time", "{t:%F},{hours:.6f}"),
    "a fraction of the day": ("a,time", "{t:%F},{days:.9f}"),
    "PM in the clock": ("a,b", "{t:%F,%I:%M:%S %p}"),
    "PM before the clock": ("a,b", "{t:%F,%p %I:%M}"),
    "PM after digits": ("a,b", "{t:%F,%I%M%p}"),
    "PM apart": ("a,b,c", "{t:%m/%d/%Y,%I:%M:%S,%p}"),
    "PM apart from digits": ("a,b,c", "{t:%F,%I%M%S},{half}"),
    "PM apart from a date and time": ("a,c", "{t:%F %I:%M,%p}"),
    "PM apart from parts": ("a,hour,minute,c", "{t:%F,%I,%M,%p}"),
    "Date()": ("a", "/Date({unix}000)/"),
    "Date() with an offset": ("a", "/Date({unix}000-0500)/"),
    "Date() still escaped": ("a", r"\/Date({unix}000+0100)\/"),
    "Timestamp()": ("a", "Timestamp({unix})"),
    "@": ("a", "@{unix}"),
}


def spelled(form, seconds):
    t = START + timedelta(seconds=int(seconds))
    unix = int(t.timestamp())
    since = {"seconds": unix % 86400, "hours": unix % 86400 / 3600, "days": unix % 86400 / 86400}
    half = "a.m." if t.hour < 12 else "p.m."
    return form.format(t=t, unix=unix, midnight=unix - unix % 86400, half=half, **since)


def log(names, form, step, rows=ROWS):
    return [f"{names},y", *(f"{spelled(form, step * n)},{n}.5" for n in rows)]


def assert_in_time(records, step):
    assert set(records.columns) - {"hour"} == {"y"}
    assert (records.step, len(records)) == (pytest.approx(step, abs=0.01), len(ROWS) - 3 * 4)
    past = records.values[:, records.columns.index("y")]
    assert (np.diff(np.column_stack([past, records.labels])) == 1).all()


@pytest.mark.parametrize("step", [600, 3600])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_order_the_gaps_and_the_step(read, form, step):
    is_shuffled = step == 600 and not FORMS[form][0].endswith(("seconds", "time"))
    rows = np.random.default_rng(0).permutation(ROWS) if is_shuffled else ROWS
    assert_in_time(read(log(*FORMS[form], step, rows), **FORECAST), step)


@pytest.mark.parametrize("step", [1, 7, 600])
@pytest.mark.parametrize(("names", "form"), [FORMS["digits"], ("b", "{t:%H%M%S}")])
def test_digits_carry_at_sixty_with_or_without_a_date(read, names, form, step):
    assert_in_time(read(log(names, form, step), **FORECAST), step)


@pytest.mark.parametrize("clock", ["%T", "%H%M%S"])
def test_a_spreadsheets_whole_days_are_the_date_of_a_clock(read, clock):
    def row(n):
        t = START + timedelta(minutes=10 * int(n), days=int(n >= 100))
        return f"{(t.date() - date(1899, 12, 30)).days},{t:{clock}},{60_000 - 7 * n},{n}.5"

    records = read(["a,b,tank,y", *map(row, range(300))], **FORECAST)
    assert (records.columns, len(records)) == (("tank", "y"), 300 - 2 * 4)


def test_six_digits_just_after_midnight_end_in_seconds(read):
    rows = (f"2025-03-20,00{n // 60:02}{n % 60:02},{n}.5" for n in ROWS)
    assert_in_time(read(["a,b,y", *rows], **FORECAST), 1)


def test_a_log_of_changes_has_a_clock_too(read):
    moments = np.cumsum(np.random.default_rng(0).integers(1, 900, 200))
    assert read(log(*FORMS["digits"], 1, moments), window=4, horizon=1).columns == ("y",)


def test_json_escapes_the_slashes(read):
    rows = [{"a": spelled("/Date({unix}000+0100)/", 60 * n), "y": n + 0.5} for n in ROWS[::-1]]
    assert_in_time(read([json.dumps(rows).replace("/", r"\/")], **FORECAST), 60)


NOISE = np.random.default_rng(0).random(288)
OF_DAY = np.arange(288) % 144
MEASURED = {
    "energy today": (37 * NOISE).astype(int).reshape(2, -1).cumsum(1).ravel(),
    "energy today, in hundreds": 100 * (NOISE < 0.12).reshape(2, -1).cumsum(1).ravel(),
    "a rising pressure": 1000 + np.cumsum(NOISE < 0.15),
    "a pressure": 1000 + (30 * NOISE).astype(int),
    "a ramp": 50 * OF_DAY,
    "a total": 101_200_000 + np.cumsum(1 + 30 * NOISE).astype(int),
}


@pytest.mark.parametrize("kind", MEASURED)
def test_a_measurement_beside_a_date_stays(read, kind):
    rows = (f"2025-03-2{n // 144},{x},{NOISE[n]}" for n, x in enumerate(MEASURED[kind]))
    assert read(["a,x,y", *rows]).columns == ("x",)


def test_what_may_be_hours_or_a_ramp_is_named_and_can_be_settled(read, caplog):
    table = ["a,b,x,y", *(f"2025-03-20,{100 * n},{NOISE[n]},a" for n in range(1, 21))]
    assert read(table, features="b").columns == ("b",) and not caplog.text
    assert read(table).columns == ("x",)
    assert caplog.messages == [
        "log.csv: b is read as a time of day. If it is a measurement, name it in --features."
    ]


@pytest.mark.parametrize("count", [24, 40])
def test_a_shift_called_am_moves_no_time_of_a_24_hour_clock(read, count):
    assert len(read(log("a,b,c", "{t:%F,%T},AM", 600, range(count)), **FORECAST)) == count - 4


def test_a_time_that_is_written_as_code_is_pointed_out(read, caplog):
    read(log("a,x", '"datetime({t.year}, {t.month}, {t.day}, {t.hour})",1.5', 3600))
    assert "cannot be read" in caplog.text
