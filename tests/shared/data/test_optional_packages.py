"""The readers without the packages that the small client lacks."""

import sys

import pytest

from fedmq import InputError
from fedmq_shared.config.loading import resolve
from fedmq_shared.data.named import load_named
from fedmq_shared.data.paths import read_records


@pytest.fixture(autouse=True)
def small_client(monkeypatch):
    for name in ("PIL", "openpyxl", "polars", "torchvision"):
        monkeypatch.setitem(sys.modules, name, None)


def test_a_folder_of_tables_needs_none_of_them(tmp_path):
    (tmp_path / "log.csv").write_text("x,label\n" + f"0.5{'0' * 500},a\n" * 2500)
    (tmp_path / "plot.png").write_text("")
    assert len(read_records(tmp_path, resolve({}))) == 2500


@pytest.mark.parametrize(("name", "fix"), [("1.png", "`images` extra"), ("1.xlsx", "openpyxl")])
def test_a_file_that_needs_one_names_it(tmp_path, name, fix):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / name).write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match=fix):
        read_records(tmp_path, resolve({}))


def test_an_absent_data_set_must_be_copied(tmp_path):
    with pytest.raises(InputError, match=r"needs torchvision.*--data-dir"):
        load_named("mnist", tmp_path)
