"""A device's own data, as loggers append to it and rotate it."""

import gzip
import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from fedmq_shared.config.loading import resolve
from fedmq_shared.data import growing
from fedmq_shared.data.growing import GrowingData

HEADER = "time,x,label\n"


def rows(start, stop, label=None):
    return "".join(
        f"2026-01-01T{n // 60:02}:{n % 60:02},{n}.5,{label or 'ab'[n % 2]}\n"
        for n in range(start, stop)
    )


def append(file, text):
    with file.open("ab") as opened:
        opened.write(text.encode() if isinstance(text, str) else text)


def started(path, **settings):
    """The first records, and a function that refreshes them."""
    data = GrowingData(path, resolve(settings))
    records = data.read()
    schema = records.described()
    return records, lambda: data.refreshed(schema)


def last_rows(examples):
    return examples.values.reshape(len(examples), -1)[:, -1].astype(int).tolist()


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(growing, "PAUSE_FACTOR", 0)


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log.csv").write_text(HEADER + rows(0, 20))
    return tmp_path / "log.csv"


def test_appended_rows_are_taken_in_with_one_line_in_the_log(log, caplog):
    caplog.set_level("INFO", "fedmq")
    append(log, "2026-01-01T00:20,,a\n")
    _, refreshed = started(log, features="x")
    assert "empty cells" in caplog.text and refreshed() is None
    caplog.clear()
    append(log, rows(21, 30))
    examples = refreshed()
    assert last_rows(examples) == [*range(20), 10, *range(21, 30)]
    assert examples.labels.tolist() == [0, 1] * 15
    assert caplog.messages == ["The data has changed: there are now 30 examples."]
    assert refreshed() is None


@pytest.mark.parametrize("more", [{}, {"horizon": 2, "label": "x"}])
def test_windows_run_through_the_series_and_stay_as_it_grows(log, more):
    append(log, rows(20, 500))
    records, refreshed = started(log, window=8, stride=3, features="x", **more)
    append(log, rows(500, 900))
    examples = refreshed()
    assert last_rows(examples) == list(range(7, 900 - more.get("horizon", 0), 3))
    assert (examples.values[: len(records)] == records.values).all()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_half_a_line_is_left_out_until_it_is_whole(tmp_path, encoding):
    file, content = tmp_path / "log.csv", "x,label\n1.5,é\n2.5,éé\n3.5,éé\n".encode(encoding)
    file.write_bytes(content[:-5])
    records, refreshed = started(file)
    assert len(records) == 2
    for byte in content[-5:-2]:
        append(file, bytes([byte]))
        assert refreshed() is None
    append(file, content[-2:])
    assert refreshed().labels.tolist() == [0, 1, 1]


def test_a_file_that_was_saved_without_a_last_line_end_is_read_whole(tmp_path, caplog):
    (file := tmp_path / "log.csv").write_text("x,label\n1.5,a\n2.5,b\n3.5,b")
    assert len(started(file)[0]) == 3 and "line end" not in caplog.text


def test_a_json_array_needs_no_line_end(tmp_path):
    (tmp_path / "log.json").write_text(json.dumps([{"x": 0.5, "label": "a"}] * 3, indent=1))
    assert len(started(tmp_path / "log.json")[0]) == 3


def test_rotation_keeps_the_newest_lost_rows_once(log, caplog):
    _, refreshed = started(log, features="x")
    log.rename(log.with_suffix(".1"))
    assert refreshed() is None and refreshed() is None
    assert len(caplog.messages) == 1
    log.write_text(HEADER + rows(20, 22))
    assert last_rows(refreshed()) == list(range(22))
    log.write_text(HEADER + rows(15, 30))
    assert last_rows(refreshed()) == list(range(30))
    log.write_text(HEADER + rows(30, 35))
    assert last_rows(refreshed()) == list(range(10, 35))


def test_equal_readings_at_other_times_are_not_duplicates(log):
    log.write_text(HEADER + "2026-01-01,0.5,a\n" * 5)
    _, refreshed = started(log)
    log.write_text(HEADER + "2026-01-02,0.5,a\n" * 3)
    assert len(refreshed()) == 8
    append(log, "2026-01-02,0.5,a\n")
    assert len(refreshed()) == 9


def test_a_corrected_label_replaces_the_old_one(log):
    _, refreshed = started(log, features="x")
    log.write_text(HEADER + rows(0, 20, "b"))
    assert refreshed().labels.tolist() == [1] * 20


def test_files_are_added_to_a_folder_and_rotated_within_it(log, tmp_path):
    _, refreshed = started(tmp_path, features="x")
    (tmp_path / "log.1.csv.gz").write_bytes(gzip.compress(log.read_bytes()))
    log.write_text("")
    assert refreshed() is None
    log.write_text(HEADER + rows(20, 25))
    assert last_rows(refreshed()) == list(range(25))


def test_a_class_that_the_run_lacks_is_left_out_with_one_warning(log, caplog):
    _, refreshed = started(log, features="x")
    for start in (20, 30):
        append(log, rows(start, start + 8, "aa") + rows(start + 8, start + 10))
        examples = refreshed()
    assert last_rows(examples) == [*range(20), 28, 29, 38, 39]
    assert examples.labels.tolist() == [0, 1] * 12
    assert len(caplog.messages) == 1 and "'aa'" in caplog.text


@pytest.mark.parametrize(
    ("damage", "count"), [("2026-01-01T00:20,ERR,a\n", 40), ("2026-01-01T00:20,20.5,", 38)]
)
def test_a_damaged_line_stops_neither_later_rows_nor_a_restart(log, caplog, damage, count):
    _, refreshed = started(log, features="x")
    append(log, damage + rows(21, 30))
    refreshed()
    append(log, rows(30, 40))
    assert len(refreshed()) == count
    assert sum("line 22" in message for message in caplog.messages) == 1
    assert len(started(log, features="x")[0]) == count


def test_many_bad_cells_are_reported_once_and_can_be_corrected(log, caplog):
    _, refreshed = started(log, features="x")
    for more in ("2026-01-01T00:20,ERR,a\n" * 3, rows(21, 22)):
        append(log, more)
        assert refreshed() is None
    assert len(caplog.messages) == 1 and "line 22" in caplog.text
    log.write_text(HEADER + rows(0, 22))
    assert len(refreshed()) == 22


def test_a_reading_is_followed_by_nine_times_as_long_a_pause(log, monkeypatch):
    clock = iter([100, 102, 119, 120, 121])
    monkeypatch.setattr(growing, "PAUSE_FACTOR", 9)
    monkeypatch.setattr(growing, "time", SimpleNamespace(monotonic=clock.__next__))
    _, refreshed = started(log, features="x")
    append(log, rows(20, 21))
    assert len(refreshed()) == 21
    append(log, rows(21, 22))
    assert refreshed() is None and len(refreshed()) == 22


def test_rewritten_arrays_take_the_place_of_the_old(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.arange(4.0), y=[0, 1, 0, 1])
    _, refreshed = started(tmp_path / "d.npz")
    np.savez(tmp_path / "d.npz", x=np.arange(5.0, 8), y=[1, 7, 0])
    assert last_rows(refreshed()) == [5, 7]


def test_added_images_get_the_size_of_the_run(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.new("RGB", (6, 4)).save(tmp_path / name / "1.png")
    _, refreshed = started(tmp_path)
    assert refreshed() is None
    Image.new("RGB", (9, 9)).save(tmp_path / "b/2.png")
    assert refreshed().values.shape == (3, 3, 4, 6)


@pytest.mark.parametrize("heading", ["x", "x °C"])
@pytest.mark.parametrize(
    "damage",
    [
        b"2026-01-01T00:2" + bytes(700) + b"\n",
        bytes(512) + b"\n",
        b"\xff\xfe\x81 noise\n",
        b"2026-01-01T00:20,2\xc3\n",
        b'2026-01-01T00:20,"20.5,a\n',
        b'"\n',
        b"Booting, please wait\n",
        b"2026-01-01T00:20,20.5,\x01\n",
    ],
)
def test_damage_costs_a_line_to_a_running_client_and_to_a_restart(log, caplog, heading, damage):
    log.write_text(f"time,{heading},label\n{rows(0, 20)}")
    first, refreshed = started(log, features=heading)
    append(log, damage + rows(21, 40).encode())
    assert last_rows(refreshed()) == [*range(20), *range(21, 40)] and "line 22" in caplog.text
    again = started(log, features=heading)[0]
    assert (again.columns, last_rows(again)) == (first.columns, [*range(20), *range(21, 40)])


def test_a_file_with_only_a_header_is_skipped(log, tmp_path, caplog):
    (tmp_path / "a new.csv").write_text(HEADER)
    assert len(started(tmp_path, features="x")[0]) == 20 and "a new.csv" in caplog.text


@pytest.mark.parametrize(("copy", "count"), [("log.csv.gz", 27), ("log.1.csv.gz", 24)])
def test_a_row_in_a_log_and_in_its_archive_counts_once(log, tmp_path, copy, count):
    (tmp_path / copy).write_bytes(gzip.compress(log.read_bytes()))
    log.write_text(HEADER + rows(10, 30))
    assert sorted(last_rows(started(tmp_path, features="x")[0])) == list(range(30))
    assert len(started(tmp_path, features="x", window=4)[0]) == count
