"""Readings as web services, serial monitors and MQTT clients give them."""

import json

import numpy as np
import pytest

from fedmq_shared.errors import InputError

ROWS = [
    {"time": f"2026-01-01T10:{n:02}", "x": 20 + n * 7 % 23 / 2, "y": 50 + n * 11 % 29 / 2}
    for n in range(40)
]


def lines(form, *between):
    """Each row in this form, with the lines `between` after the tenth."""
    rows = [
        form.format(**row, json=json.dumps(row), clock=f"{row['time'][11:]}:00.120") for row in ROWS
    ]
    return [*rows[:10], *between, *rows[10:]]


FORMS = {
    "a wrapper": [json.dumps({"site": "roof", "units": [{"x": "C"}], "data": ROWS})],
    "a deep wrapper": [json.dumps({"result": {"count": 40, "feeds": ROWS}}, indent=1)],
    "an array for each column": [
        json.dumps({"hourly": {key: [row[key] for row in ROWS] for key in ROWS[0]}})
    ],
    "a serial monitor": [
        "09:59:58.001 -> Booting",
        "09:59:59.004 -> x,y",
        *lines("{clock} -> {x},{y}", "10:09:30.000 -> WiFi lost", "10:09:31.000 -> x,y"),
    ],
    "a serial plotter": lines("{clock} -> x:{x},y:{y}", "10:09:30.000 -> WiFi lost"),
    "names and units": lines("x: {x} °C  y = {y} %"),
    "json on a serial monitor": lines('{clock} -> {{"x": {x}, "y": {y}}}'),
    "status messages": lines("plug {json}", 'plug/state {"y":"online"}', 'plug/set {"mode":"ON"}'),
    "another kind of message": lines("tele/SENSOR {json}", 'tele/STATE {"heap": 25, "x": 1}'),
    "a status in json lines": lines("{json}", '{"time": "2026-01-01T10:09", "event": "boot"}'),
    "a comma too many": ["```json", *lines('{{"x": {x}, "y": {y},}}'), "```"],
    "a torn object": lines("{json}", '{"time": "2026-01-01T10:09", "x": 2'),
    "bare values": lines("hall/sensor/x/state {x}\nhall/sensor/y/state {y}", "hall/status online"),
    "a repeated name": ["unit,x,unit,y", *lines("C,{x},%,{y}")],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_readings(read, form):
    records = read(FORMS[form])
    assert records.values.tolist() == [[row["x"]] for row in ROWS]
    assert records.labels.tolist() == [row["y"] for row in ROWS]


def test_a_bare_nan_is_an_empty_cell(read):
    records = read(lines("{json}", '{"time": "2026-01-01T10:09:30", "x":-nan, "y": 1.5e1}'))
    assert np.isnan(records.values[:, 0]).nonzero()[0].tolist() == [10]


def test_each_topic_is_a_series(read):
    rows = (f'room/{n % 2} {{"y": {100 * (n % 2) + n // 2}.5}}' for n in range(100))
    records = read(rows, window=3, horizon=1)
    assert len(records) == 2 * 47 and (np.diff(records.values) == 1).all()


def test_objects_that_share_no_keys_are_refused_early(read):
    with pytest.raises(InputError, match=r"first \d{4} objects .* same keys"):
        read(json.dumps({f"key {n % 4900}": 1, "y": 2}) for n in range(50_000))


def test_a_column_called_class_holds_classes_however_many(read):
    records = read(["x,class", *(f"{n % 7}.5,{n * 7 % 60}" for n in range(300))], label="class")
    assert len(records.labels.names) == 60
