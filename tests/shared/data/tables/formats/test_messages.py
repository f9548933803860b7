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


def wrapped(value):
    return [json.dumps(value, indent=1)]


NAMES, LISTS = list(ROWS[0]), [list(row.values()) for row in ROWS]
FORMS = {
    "a wrapper in a fence": ["```json", *wrapped([{"site": "roof", "data": ROWS}]), "```"],
    "pages": [json.dumps({"page": at, "data": ROWS[at : at + 8]}) for at in range(0, 40, 8)],
    "lists and their names": wrapped({"series": [{"columns": NAMES, "values": LISTS}]}),
    "lists and their fields": wrapped({"fields": [{"name": n} for n in NAMES], "rows": LISTS}),
    "lists under a header": wrapped([NAMES, *LISTS]),
    "rows by key": wrapped({"log": {f"k{n}": row for n, row in enumerate(ROWS)}, "about": {}}),
    "columns by time": wrapped({key: {r["time"]: r[key] for r in ROWS[::-1]} for key in "xy"}),
    "an array for each sensor": wrapped(
        {key: [{"ts": row["time"], "value": row[key]} for row in ROWS] for key in "xy"}
    ),
    "stamps in brackets": ["[2026-01-01 09:59:59] x,y", *lines("[2026-01-01 {clock}] {x},{y}")],
    "another monitor": ["09:59:59 > x y", *lines("{clock} > {x} {y}")],
    "stamped pairs": lines("{time} x={x} y={y}"),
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
    "units with no space": lines("x={x}C y={y}%RH"),
    "longer units": lines("x  : {x} % RH, y  : {y} degrees C"),
    "exponents": lines("x: {x:e} ℃ y: {y:e}"),
    "a comma after the time": lines("{time}:00,120, x={x}, y={y}"),
    "values that keep their line end": wrapped([row | {"y": f"{row['y']}\r\n"} for row in ROWS]),
    "zeros before the header": ["\0" * 512 + "x,y", *lines("{x},{y}")],
    "a device's log among bare values": lines(
        "a/debug [D]: x\na/sensor/x/state {x}\na/debug [D]: y\na/sensor/y/state {y}"
    ),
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


def test_a_name_may_hold_a_point_or_a_unit(read):
    records = read(lines("PM2.5: {x} ug/m3 Heat (C): {x} Range: 45cm y: {y}"))
    assert records.columns == ("PM2.5", "Heat (C)", "Range")
    assert records.values.tolist() == [[row["x"], row["x"], 45] for row in ROWS]


@pytest.mark.parametrize("word", ["-nan", "nan(ind)", "ovf", "None", ""])
def test_a_bare_nan_is_an_empty_cell(read, word):
    records = read(lines("{json}", f'{{"time": "2026-01-01T10:09:30", "x":{word}, "y": 1.5e1}}'))
    assert np.isnan(records.values[:, 0]).nonzero()[0].tolist() == [10]


def test_each_array_of_like_rows_is_a_series(read):
    records = read(wrapped({"hall": ROWS, "attic": ROWS[:30]}), window=3, horizon=1)
    assert len(records) == 37 + 27
    devices = [{"id": 7, "readings": ROWS}, {"id": 9, "readings": ROWS[:30]}]
    groups = read(wrapped({"devices": devices}), group="id").groups
    assert (groups.names, groups.counts().tolist()) == (("7", "9"), [40, 30])


@pytest.mark.parametrize("count", [1, 40])
def test_a_row_with_lists_in_it_is_no_wrapper(read, count):
    records = read(json.dumps({"y": row["y"], "a": [1.5, 2], "b": [3, 4]}) for row in ROWS[:count])
    assert records.values.tolist() == [[1.5, 2, 3, 4]] * count


def test_a_short_pause_in_arrivals_is_no_gap(read):
    seconds = np.cumsum([0.6 if n % 20 == 0 else 3 if n == 50 else 0.05 for n in range(100)])
    rows = (f'10:00:{at:06.3f} hall {{"y": {n}.5}}' for n, at in enumerate(seconds))
    late_labels = 4
    assert len(read(rows, window=4, horizon=1, stride=1)) == 100 - 2 * 4 - late_labels


def test_an_object_under_payload_keeps_its_names(read):
    records = read((json.dumps({"topic": "a/b", "payload": r}) for r in ROWS), label="payload.y")
    assert (records.columns, len(records)) == (("payload.x",), 40)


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
