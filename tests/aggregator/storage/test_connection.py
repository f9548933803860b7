"""Runs on a network file system, where SQLite must use no shared memory."""

import shutil
from types import SimpleNamespace

import psutil
import pytest
from support import V1, entries, in_background, tiny

from fedmq.reporting import audit
from fedmq.reporting.dashboard.history import History
from fedmq_aggregator.storage.database import Database


@pytest.fixture
def share(tmp_path, monkeypatch):
    """A folder that the table of mounts shows as NFS."""
    (folder := tmp_path / "share").mkdir()
    nfs = SimpleNamespace(mountpoint=str(folder), fstype="nfs4", opts="rw")
    local = SimpleNamespace(mountpoint="/", fstype="ext4", opts="rw")
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: [nfs, local])
    return folder


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("run.sqlite*")}


def test_a_run_on_a_share_is_watched_without_shared_memory(share):
    history, files = History(share), set()

    def look(_):
        in_background(history.refresh).result(60)
        files.update(file.name for file in share.glob("run.sqlite-*"))

    with tiny(out=share, rounds=3).simulation() as simulation:
        simulation.server.run.on_commit.append(look)
        simulation.run()
    assert len(history.rounds) == 3 and files == {"run.sqlite-journal"}
    assert "entries verify" in audit.verify(share)


def test_a_local_disk_keeps_the_cheaper_log_also_for_a_run_from_a_share(share, tmp_path):
    with Database(share):
        pass
    local = shutil.copytree(share, tmp_path / "local")
    with Database(local) as database:
        database.set_fact("epoch", 1)
        assert contents(local).keys() == {"run.sqlite", "run.sqlite-wal", "run.sqlite-shm"}


@pytest.mark.parametrize("name", ["finished", "interrupted"])
def test_a_stored_run_opens_whole_on_a_share_for_reading_and_for_writing(share, tmp_path, name):
    expected = entries(shutil.copytree(V1 / name, tmp_path / name))
    folder = shutil.copytree(V1 / name, share / name)
    before = contents(folder)
    with Database(folder, read_only=True) as database:
        assert [entry for entry, _ in database.entries()] == expected
        assert contents(folder) == before
    assert contents(folder) == before
    with Database(folder):
        assert entries(folder) == expected
        assert contents(folder).keys() == {"run.sqlite", "run.sqlite-journal"}


def test_a_commit_that_was_cut_short_is_not_seen_and_reading_leaves_it(share):
    (live := share / "live").mkdir()
    with Database(live) as database:
        database.set_fact("epoch", 1)
        database.sql.execute("PRAGMA cache_size = 1")  # so that half a commit reaches the file
        with database.transaction():
            database.set_fact("epoch", 2)
            database.set_fact("padding", "x" * 10**6)
            killed = shutil.copytree(live, share / "killed")
    before = contents(killed)
    assert len(before["run.sqlite"]) > 10**5 and before["run.sqlite-journal"]
    with Database(killed, read_only=True) as database:
        assert (database.fact("epoch"), database.fact("padding")) == (1, None)
    assert contents(killed) == before
