import errno
import itertools
import os
import stat
import sys
from types import SimpleNamespace

import pytest

from fedmq_shared.errors import FedmqError
from fedmq_shared.storage import durable
from fedmq_shared.storage.durable import replacing


def test_a_write_that_fails_keeps_the_old_content(tmp_path):
    path = tmp_path / "state"
    path.write_text("old")
    with pytest.raises(FedmqError, match="No space"), replacing(path) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("state", "old")]


@pytest.mark.parametrize("is_supported", [True, False])
def test_on_macos_the_file_and_its_folder_pass_the_drives_cache(
    tmp_path, monkeypatch, is_supported
):
    synced = []

    def fcntl(_, operation):
        if not is_supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")
        synced.append(operation)

    monkeypatch.setattr(durable, "sys", SimpleNamespace(platform="darwin"))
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

    monkeypatch.setattr(durable, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(os, "replace", replace_unless_open)
    with replacing(path) as file:
        file.write(b"first")
    refusals = itertools.count()
    monkeypatch.setattr(durable, "READER_TIMEOUT", 0.1)
    with pytest.raises(FedmqError, match="Access is denied"), replacing(path) as file:
        file.write(b"second")
    assert path.read_text() == "first"
