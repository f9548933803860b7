"""Lines that arrive one by one give the examples that the whole file gives."""

import json
from datetime import datetime, timedelta

import numpy as np
import pytest

from fedmq_client.prediction import stream
from fedmq_client.prediction.tail import BLOCK_BYTES, Tail
from fedmq_shared.config.loading import resolve
from fedmq_shared.data.tables.examples.series import read_unlabelled
from fedmq_shared.prediction.files import reading_for
from fedmq_shared.schema import Schema

ROWS, KNOWN = 90, 50


def readings():
    """Two pumps, with a gap in time, an error code, an empty cell and a stated missing value."""
    values = np.random.default_rng(0).normal(20, 2, (ROWS, 2)).round(3).tolist()
    values[60][0], values[66][1], values[72][0] = 99999, "", -1
    for at, (heat, flow) in enumerate(values):
        time = datetime(2026, 3, 1) + timedelta(seconds=5 * (at // 2) + 600 * (at >= 78))
        yield time, at % 2, heat, flow


def message(time, pump, heat, flow):
    body = {"topic": f"plant/{pump}", "heat": heat, "flow": flow or None}
    return json.dumps(body | {"received time": time.isoformat()})


def bare(time, _, heat, flow):
    stamp = {"received time": time.isoformat()}
    pairs = (("heat", heat), ("flow", flow or 20))
    return "\n".join(json.dumps({"topic": f"a/{n}", "payload": str(v)} | stamp) for n, v in pairs)


FORMS = {
    "csv": ("Hall 2\ntime,pump,flow,heat\n", lambda t, p, h, f: f"{t},p{p},{f},{h}", 3),
    "unix": ("ts;pump;heat;flow\n", lambda t, p, h, f: f"{t.timestamp():.0f};{p};{h};{f}\r", 3),
    "messages": ("", message, 3),
    "rows": ("heat,flow,label\n", lambda t, p, h, f: f"{h},{f},{'on' if p else ''}", None),
    "bare values": ("", bare, None),
}


def model_of(window):
    shape, columns = (2, window) if window else (2,), ("heat", "flow")
    schema = Schema(
        kind="table", shape=shape, columns=columns, mean=(20, 20), spread=(2, 2), table_rules=3
    )
    return schema, reading_for(schema, resolve({"missing": "-1"}))


def follow(file, window):
    tail = Tail(file)
    table = stream.LiveTable(file, *model_of(window), tail.skip_to_end())

    def add(text):
        with file.open("a", newline="") as log:
            log.write(text)
        return table.examples(tail.read())

    return add


@pytest.mark.parametrize("form", FORMS)
def test_each_new_line_gives_the_example_that_the_whole_file_does(form, tmp_path, monkeypatch):
    (head, write, window), file = FORMS[form], tmp_path / "log.txt"
    lines = [write(*reading) + "\n" for reading in readings()]
    file.write_text(head + "".join(lines[:KNOWN]), newline="")
    known = file.read_bytes().count(b"\n")
    readers, read_table = [], stream.read_table
    monkeypatch.setattr(
        stream, "read_table", lambda *a, **k: readers.append(1) or read_table(*a, **k)
    )
    add = follow(file, window)
    found = [each for line in "".join(lines[KNOWN:]).splitlines(True) for each in add(line)]
    schema, settings = model_of(window)
    records, places = read_unlabelled(file, settings, schema)
    assert len(found) >= 34
    np.testing.assert_array_equal([e.values for e in found], records.inputs(schema)[places > known])
    if "line" in found[0].origin:
        assert [each.origin["line"] for each in found] == places[places > known].tolist()
    if form == "messages":
        assert found[-1].origin == {"time": "2026-03-01T00:13:40", "topic": "plant/1"}
    if form != "bare values":
        assert len(readers) < 16  # the plain rows took the shortcut


def test_a_forecast_thins_a_faster_log_as_predict_does(tmp_path):
    file, lines = tmp_path / "log.csv", [f"{1_800_000_000 + 5 * at},{at},20\n" for at in range(48)]
    file.write_text("ts,heat,flow\n" + "".join(lines[:40]))
    schema = model_of(3)[0].model_copy(update={"horizon": 1, "step": 10.0, "label": "heat"})
    tail = Tail(file)
    table = stream.LiveTable(file, schema, reading_for(schema, resolve({})), tail.skip_to_end())
    for at in range(40, 48):
        file.write_text("ts,heat,flow\n" + "".join(lines[: at + 1]))
        (example,) = table.examples(tail.read())
        assert example.values[0].tolist() == [at - 4, at - 2, at]
        assert example.origin == {"time": 1_800_000_000 + 5 * at, "line": at + 2}


def test_damage_costs_only_its_own_lines_and_a_new_file_may_have_other_columns(tmp_path):
    file = tmp_path / "log.csv"
    file.write_text("heat,flow\n" + "".join(f"{19 + at / 9:.2f},21\n" for at in range(9)))
    add = follow(file, None)
    found = add("20,22\n1,2,3\n4,5,6\n\0\0\n21,23\n22,2") + add("4\n")
    assert [each.values.tolist() for each in found] == [[20, 22], [21, 23], [22, 24]]
    file.rename(tmp_path / "old.csv")
    assert add("flow,heat\n") == []
    found = add("25,18\n") + add("26,17\n")
    assert [each.values.tolist() for each in found] == [[18, 25], [17, 26]]


def test_a_tail_keeps_its_place_in_a_file_that_loses_its_start(tmp_path):
    file, lines = tmp_path / "log", [f"{at:099}\n" for at in range(BLOCK_BYTES // 40)]
    file.write_text("".join(lines))
    tail = Tail(file)
    assert tail.skip_to_end()[-1] == (len(lines), lines[-1].strip().encode())
    file.write_text("".join([*lines[-20:], "new\n", "half"]))
    assert (tail.read(), tail.read()) == ([(21, b"new")], [])
