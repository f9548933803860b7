import errno
import itertools
import os
import stat
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from fedmq_shared import storage
from fedmq_shared.errors import FedmqError, InputError
from fedmq_shared.storage import check_output, replacing, sole_use_of


def test_a_write_that_fails_keeps_the_old_content(tmp_path):
    path = tmp_path / "state"
    path.write_text("old")
    with pytest.raises(FedmqError, match="No space"), replacing(path) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("state", "old")]


def test_a_folder_has_one_user_at_a_time(tmp_path):
    with sole_use_of(tmp_path), pytest.raises(InputError, match="Another"), sole_use_of(tmp_path):
        pass


def test_one_flipped_bit_in_a_tensor_file_is_noticed(tmp_path):
    path = tmp_path / "a.safetensors"
    storage.write_tensors(path, {"w": np.arange(6.0).reshape(2, 3).T, "count": np.array(7)})
    assert storage.read_tensors(path)["w"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert storage.read_tensors(path)["count"].shape == ()
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    assert storage.read_tensors(path) is None


@pytest.mark.parametrize(
    "spelling",
    [
        "run/run.sqlite",
        "run/run.sqlite-wal",
        "run/MODEL.safetensors",
        "run/checkpoints/../settings.toml",
        "run/checkpoints/000000001-step.safetensors",
        "run/clients/a/policy.safetensors",
        "run/graph.onnx",
        "run/clients/a/earlier/0a1b2c3d/model.safetensors",
        "linked-folder/summary.json",
        "linked-file",
        "data.csv",
        "hard-link.csv",
    ],
)
def test_a_runs_files_and_a_commands_inputs_are_not_written_over(tmp_path, spelling):
    for folder in ("run/checkpoints", "run/clients/a"):
        (tmp_path / folder).mkdir(parents=True)
    for file in ("run/run.sqlite", "run/clients/a/policy.safetensors", "data.csv"):
        (tmp_path / file).touch()
    (tmp_path / "linked-folder").symlink_to("run")
    (tmp_path / "linked-file").symlink_to("run/run.sqlite")
    (tmp_path / "hard-link.csv").hardlink_to(tmp_path / "data.csv")
    with pytest.raises(InputError, match="another file"):
        check_output(tmp_path / spelling, tmp_path / "data.csv")
    for free in ("run/export.onnx", "model.safetensors", "run/checkpoints/mine.safetensors"):
        check_output(tmp_path / free, tmp_path / "data.csv")


@pytest.mark.parametrize("is_supported", [True, False])
def test_on_macos_the_file_and_its_folder_pass_the_drives_cache(
    tmp_path, monkeypatch, is_supported
):
    synced = []

    def fcntl(_, operation):
        if not is_supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")
        synced.append(operation)

    monkeypatch.setattr(storage, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=fcntl, F_FULLFSYNC="full"))
    monkeypatch.setattr(os, "fsync", lambda _: synced.append("plain"))
    with replacing(tmp_path / "state") as file:
        file.write(b"new")
    assert synced == ["full" if is_supported else "plain"] * 2


def test_a_folder_without_sync_is_fine_but_a_failing_disk_is_not(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    code = errno.EIO
    with pytest.raises(FedmqError, match="Input/output error"), replacing(tmp_path / "state"):
        pass
    code = errno.EINVAL
    with replacing(tmp_path / "state") as file:
        file.write(b"new")
    assert (tmp_path / "state").read_text() == "new"


def test_on_windows_a_write_waits_for_a_reader_but_not_for_ever(tmp_path, monkeypatch):
    path, replace, refusals = tmp_path / "summary.json", os.replace, iter(range(3))

    def replace_unless_open(source, target):
        if next(refusals, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(storage, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(os, "replace", replace_unless_open)
    with replacing(path) as file:
        file.write(b"first")
    refusals = itertools.count()
    monkeypatch.setattr(storage, "READER_TIMEOUT", 0.1)
    with pytest.raises(FedmqError, match="Access is denied"), replacing(path) as file:
        file.write(b"second")
    assert path.read_text() == "first"
