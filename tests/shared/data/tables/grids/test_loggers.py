"""Tables as loggers and databases save them."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli

from fedmq import InputError
from fedmq.local.federation import Federation
from fedmq_shared.config.loading import resolve
from fedmq_shared.data.paths import read_records
from fedmq_shared.data.tables.formats.cells import Cells
from fedmq_shared.data.tables.formats.parser import parsed
from fedmq_shared.schema import agreed

X = [round(20 + 7 * n % 23 * 0.5, 1) for n in range(48)]
Y = [round(50 + 11 * n % 29 * 0.5, 1) for n in range(48)]
TIMES = [f"2026-01-{1 + n // 24:02}T{n % 24:02}:00:00" for n in range(48)]
ROWS = list(zip(TIMES, X, Y, strict=True))


def lines(form, *head):
    return [*head, *(form.format(n=n, t=t, x=x, y=y) for n, (t, x, y) in enumerate(ROWS))]


def long(form, *head):
    """All of x, then all of y."""
    rows = [
        (k, t, name, v)
        for k, name in enumerate("xy")
        for t, v in zip(TIMES, [X, Y][k], strict=True)
    ]
    return [*head, *(form.format(k=k, t=t, name=name, v=v) for k, t, name, v in rows)]


def backwards(table):
    return [table[0], *table[:0:-1]]


def assert_x_and_y(records):
    np.testing.assert_allclose(records.values, np.array(X)[:, None], 1e-6)
    assert records.labels.tolist() == Y


DATABASE = ("#types,s,long,time,double,s", ",result,table,_time,_value,_field")
FORMS = {
    "rows of units": lines(
        "{t},{n},{x},{y}", "LOG,hall,7,v2,a,b,c", "time,record,x,y", "TS,RN,C,%", ",,Avg,Smp"
    ),
    "a unit for the time alone": lines("{t},{x},{y}", "time,x,y", "UTC+1,-,-"),
    "rows of units that share words": lines(
        "{t},{x},{y}", "time,x,y", "[-],[C],[-]", "[-],[avg],[-]"
    ),
    "rows of alarms": lines("{t},{x},{y}", "time,x,y", "Alarm1,Low,Low", "Alarm2,High,High"),
    "a station among units": lines("hall,{t},{x},{y}", "station,time,x,y", "hall,UTC,degC,%"),
    "a semicolon ends each record": lines("{t},{x},{y};", "time,x,y"),
    "a comma ends each record": lines("{t}\t{x}\t{y},", "time\tx\ty"),
    "serial numbers": lines("{t},{x},{y}", 'time,"x (S/N: 41, ch 1)",y [serial 42]'),
    "topics": lines('hall/a b {{"x": {x}, "y": {y}}}', "hall/status Online"),
    "times and topics": backwards(lines('{t}+0100 hall/a {{"x": {x}, "y": {y}}}', "")),
    "a list": lines('{t},{x},{y},"204,201,205,204"', "t,x,y,rssi"),
    "an address": lines("{t},{x},{y},192.168.100.200", "t,x,y,host"),
    "a measurement a row": long("{t},{name},{v}", "time,sensor,level"),
    "a database's export": long(",,{k},{t},{v},{name}", *DATABASE),
    "a reading sent twice": [*long("{t},{name},{v}", "t,k,value"), f"{TIMES[3]},x,{X[3]}"],
    "newest first, in local form": backwards(lines("{n:02}.01.26 10:00,{x},{y}", "when,x,y")),
    "newest first, in seconds": backwards(lines("17000{n:02}000,{x},{y}", "timestamp,x,y")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_readings_in_order(read, form):
    assert_x_and_y(read(FORMS[form]))


def test_columns_without_a_header_are_numbered_and_no_row_is_lost(read):
    table = lines("{x}  {y} ", "Rig 4 of hall B")
    records = read(table, header=False, label="column 2")
    assert_x_and_y(records)
    assert records.columns == ("column 1",)
    with pytest.raises(InputError, match="--no-header"):
        read(table[1:])


@pytest.mark.parametrize(("cell", "flag"), [("-200", -200), ("9999.0", "9999"), ("ERR", "err")])
def test_a_value_for_no_reading_is_as_an_empty_cell(read, caplog, cell, flag):
    def table(gap):
        return [*lines("{x},{y}", "x,y"), *[f"{gap},51.5", f"21.5,{gap}"] * 3]

    found, empty = read(table(cell), missing=flag), read(table(""))
    np.testing.assert_equal([found.values[:, 0], found.labels], [empty.values[:, 0], empty.labels])
    assert len(found) == 51 and "no reading" not in caplog.text
    if cell != "ERR":
        read(table(cell))
        assert f"{flag} in x, y is far" in caplog.text and f"--missing={flag}." in caplog.text


def test_a_machine_that_is_off_a_single_peak_or_a_sensors_limit_is_no_such_value(read, caplog):
    read([*lines("{x},{y}", "x,y"), *["0,51.5"] * 9, "21.5,400", *["21.5,75"] * 3])
    assert not caplog.text


def test_unknown_is_an_empty_cell_among_numbers_and_a_class_among_words(read):
    records = read(["x,y", "1.5,unknown", "Unavailable,dry", "unknown,wet", "2.5,dry"])
    assert np.isnan(records.values[:, 0]).tolist() == [False, True, True, False]
    assert records.labels.names == ("dry", "unknown", "wet")


def test_numbers_that_may_be_misread_or_lost_get_a_warning(read, caplog):
    read(lines("{x};{x} °C;{y}", "x;inside;y"))
    assert "inside is left out, since its numbers have text" in caplog.text
    read(["x;y", *["1,426;0,5", "920;1,5"] * 3])
    assert "x is read with a decimal comma" in caplog.text


def test_a_second_column_that_is_mostly_empty_is_no_line_end(read):
    rows = (f"2026-01-01 10:{n:02},{'' if n % 5 else n + 0.5}" for n in range(60))
    assert len(read(["time,y", *rows], horizon=5)) == 11


def test_rows_with_no_reading_yet_are_not_units(read):
    assert len(read(["x,y", "NA,dry", "NA,wet", "1,dry", "3,wet"])) == 4
    assert len(read(["x,y", ",boot", ",boot", "1,dry", "3,wet"])) == 4
    assert len(read(["x,y", "m/s2,-", "Avg,Smp", "NAN,dry", "1,dry", "3,wet"])) == 3
    assert len(read(["x,y", "-,0/1", "1,dry", "3,wet"])) == 2
    assert len(read(["x,y", ",wet", "1,dry", "3,wet"])) == 3
    assert len(read(["t,x,y", f"{TIMES[0]},,damp", f"{TIMES[1]},1,dry", f"{TIMES[2]},3,wet"])) == 3
    assert len(read(["who,x,y", "ann,,wet", "bo,1,dry", "cy,3,wet"], features="x")) == 3


def test_a_first_reading_that_failed_is_treated_as_a_later_one_is(read, caplog):
    def with_error(at):
        caplog.clear()
        rows = [f"{t},{'ERR' if t == TIMES[at] else x},dry" for t, x in zip(TIMES, X, strict=True)]
        return len(read(["t,x,y", *rows[:-9], *(r.replace("dry", "wet") for r in rows[-9:])]))

    assert with_error(5) == with_error(0) == len(TIMES) and "ERR" in caplog.text


def test_a_list_is_pointed_out_and_can_be_named_as_a_number(read, caplog):
    table = lines('{x},{y},"204,204,205"', "x,y,meter")
    assert read(table).columns == ("x",) and "looks like a list" in caplog.text
    assert read(table, features="meter").values[0, 0] == np.float32(204_204_205)
    assert read(lines('{x},{y},"1,204,205"', "x,y,meter")).columns == ("x", "meter")


def test_loggers_with_other_serial_numbers_share_columns_but_other_units_do_not(tmp_path):
    def write(name, heading):
        (tmp_path / name).write_text("\n".join(lines("{x},{y}", f'"{heading}",y')))

    write("a.csv", "Temp, °C (S/N: 1)")
    write("b.csv", "Temp, °C (S/N: 2)")
    for features in ((), "temp, °C", "Temp, °C (S/N: 1)"):
        records = read_records(tmp_path, resolve({"label": "y", "features": features}))
        assert records.values.shape == (96, 1)
    write("b.csv", "Temp, °F (S/N: 2)")
    with pytest.raises(InputError, match=r"b\.csv has no column 'Temp, °C"):
        read_records(tmp_path, resolve({"label": "y"}))


def test_two_probes_of_one_logger_keep_their_serial_numbers(read):
    records = read(lines("{x},{x},{y}", "T (SN 1),T (SN 2),y"))
    assert records.columns == ("T (SN 1)", "T (SN 2)")
    with pytest.raises(InputError, match="for both"):
        read(lines("{x},{y}", "T (SN 1),y"), features=records.columns)


def test_devices_agree_across_serial_numbers(read):
    a, b = (read(lines("{x},{x},{y}", f"T (SN {n}),x,y")) for n in (1, 2))
    schema = agreed({"a": a.described(), "b": b.described()})
    assert schema.columns == ("T (SN 1)", "x") and b.inputs(schema).shape == (48, 2)


def test_measurements_in_rows_are_joined_by_time_and_device_with_their_label(read):
    rows = ["0:00,a,x,1.5,u", "0:00,b,x,3.5,v", "0:00,b,z,4.5,v", "0:00,a,z,2.5,u", "0:10,a,z,5,v"]
    records = read(["time,node,what,value,y", *rows], features="x,z", group="node")
    np.testing.assert_equal(records.values, [[1.5, 2.5], [np.nan, 5], [3.5, 4.5]])
    assert records.labels.codes.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("table", "settings", "cause"),
    [
        (FORMS["a database's export"], {"label": "_value"}, "one measurement a row: .* mixes x, y"),
        (long(",,0,{t},{v},x", *DATABASE), {"label": "_value"}, "no measurements"),
        (["time,k,value", "0:00,y,1", "0:00,y,2"], {}, "line 3.*add --group"),
        (long("{t}.{k},{name},{v}", "time,k,value"), {}, "not taken at the same times"),
        (long("{name},{v}", "k,value"), {}, "no time"),
        (long("{t},{name},{v},{v}", "time,k,low,high"), {}, "which column holds its value"),
        ([json.dumps({"x": 1, "y": 2})], {"header": False}, "Leave out --no-header"),
        (["x,y", *(f"w{n},1" for n in range(51))], {"features": "x"}, "over 50 different"),
        (lines("{x},{y}%", "x,y"), {}, "line 2, column 'y': .* text beside it"),
        (["x,y", "A,1", "A-,2"], {"features": "x"}, "line 3.*too like 'A'"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(read, table, settings, cause):
    with pytest.raises(InputError, match=cause):
        read(table, **settings)


def test_a_time_in_several_columns_orders_the_rows_and_the_hour_stays(read):
    rows = [f"2026,1,{1 + n // 24},{n % 24},{x},{y}" for n, (_, x, y) in enumerate(ROWS)]
    records = read(["year,month,day,hour,x,y", *rows[30:], *rows[:30]])
    assert records.columns == ("hour", "x") and records.blocks is not None
    assert records.labels.tolist() == Y


def test_an_hour_under_any_name_is_no_row_number(read):
    rows = (f"{n % 24},{n % 16},{x},{y}" for n, (_, x, y) in enumerate(ROWS))
    records = read(["Stunde,cycle,x,y", *rows])
    assert records.columns == ("Stunde", "x") and records.blocks is not None


def test_devices_agree_on_all_the_words_of_a_category(read, caplog):
    a = read(["x,wind,y", "1,N,u", "3,n,v", "5,NA,u", "7,S,v"], features="wind,x")
    b = read(["Wind,x,y", "E,4,u", "S,4,v"], features="x,wind")
    schema = agreed({"a": a.described(), "b": b.described()})
    assert schema.columns == ("x", "Wind=E", "wind=N", "wind=S")
    words = a.examples(schema).batch(np.arange(4))[0][:, 1:]
    assert words.tolist() == [[0, 1, 0], [0, 1, 0], [0, 0, 0], [0, 0, 1]]
    later = read(["x,wind,y", "1,W,u", "2,E,u"], features=schema.columns)
    assert later.inputs(schema).tolist() == [[1, 0, 0, 0], [2, 1, 0, 0]] and "wind=W" in caplog.text


def test_the_files_of_a_folder_may_have_different_words(tmp_path):
    (tmp_path / "a.csv").write_text("mode,label\neco,u\nfull,v\n")
    (tmp_path / "b.csv").write_text("mode,label\noff,u\n")
    records = read_records(tmp_path, resolve({"features": "mode"}))
    assert records.values.tolist() == np.eye(3).tolist()


def test_table_settings_are_named_where_there_is_no_table(tmp_path, caplog):
    np.savez(tmp_path / "d.npz", x=np.ones((4, 2)), y=[0, 1, 0, 1])
    read_records(tmp_path / "d.npz", resolve({"missing": -1}))
    assert "is not a table: missing" in caplog.text
    with pytest.raises(InputError, match="--horizon"):
        read_records(tmp_path / "d.npz", resolve({"horizon": 1}))


def test_predict_reads_a_file_as_its_run_did(tmp_path):
    file, run = tmp_path / "log.txt", tmp_path / "run"
    file.write_text("\n".join([*lines("{x} {y}"), "ERR 51.5", "-200 51.5", "NA 51.5"]))
    reading = {"dataset": str(file), "header": False, "label": "column 2", "missing": ["ERR", -200]}
    training = {"clients": 1, "partition": "iid", "rounds": 1, "out": run}
    Federation.named(resolve(reading | training)).simulate()
    rows = cli("predict", run, file).stdout.splitlines()
    assert len(rows) == 52 and len({row.split(",")[1] for row in rows[-3:]}) == 1


def test_quotes_padding_and_a_title_together(read):
    assert_x_and_y(read(lines('"{t}", {x},{y},"a, b",', "A title", "time,x,y,note,")))


CELLS = ["1", "2.5", "", "a b", "a,b", 'a"b', '"a"', '",', "#", "a\nb", "é", ",", "1,\n,2"]


@given(st.lists(st.lists(st.sampled_from(CELLS), min_size=2, max_size=4), min_size=1, max_size=5))
def test_the_parser_reads_what_the_standard_library_writes(rows):
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    found = parsed(text.getvalue(), ",")
    assert [found.row(at) for at in range(len(rows))] == rows


def test_a_table_of_many_blocks_and_many_values_loses_only_its_damaged_lines(read, caplog):
    values = np.random.default_rng(0).normal(size=70_000).round(9).repeat(2)
    rows = [f'{value},"a\nb",a' for value in values.tolist()]
    records = read(["x,note,y", *rows[:-9], "# moved", "x,note,y", "1,2", *rows[-9:], "Total,,"])
    assert np.array_equal(records.values[:, 0], values.astype(np.float32))
    assert f"line {2 * len(rows[:-9]) + 4}, are left out: 1." in caplog.text


def test_a_folder_gets_each_kind_of_notice_once(tmp_path, caplog):
    for name, gap in zip("abc", (-200, -200, -999), strict=True):
        table = [*lines("{x},{y}", "x,y"), ",51.5", *[f"{gap},51.5"] * 3]
        (tmp_path / f"{name}.csv").write_text("\n".join(table))
    read_records(tmp_path, resolve({"label": "y"}))
    empty, first_gap, other_gap = caplog.messages
    assert empty.startswith("a.csv: empty cells") and empty.endswith("in 2 more files.")
    assert "-200. Likewise in 1 more file." in first_gap and other_gap.endswith("-999.")


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=30))
def test_floats_are_read_exactly(numbers):
    assert Cells.of(["+1", ".5", "007", "1.", "-0.5E1"]).floats.tolist() == [1, 0.5, 7, 1, -5]
    assert Cells.of(map(repr, numbers)).floats.tolist() == numbers
