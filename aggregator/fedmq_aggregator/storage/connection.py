"""Opens a SQLite file in the way that its file system allows.

A write-ahead log (WAL) commits with one sync and never waits for a reader. But it needs memory
that all processes share, which a network cannot give. There a rollback journal takes its place.
"""

import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import psutil

_LOCAL_TYPES = {"apfs", "btrfs", "ext3", "ext4", "f2fs", "ntfs", "overlay", "tmpfs", "xfs", "zfs"}
_LOCK_SECONDS = 600  # under a rollback journal, a commit waits for readers


def open_for_writing(path: Path, *, durable: bool) -> sqlite3.Connection:
    path.touch(0o600)  # SQLite would let other users read it, and gives its logs the same mode
    sql = _connect(path, "mode=rwc")
    if _is_local(path):
        sql.execute("PRAGMA journal_mode = WAL")
    else:
        sql.execute("PRAGMA locking_mode = EXCLUSIVE")  # to take in a WAL without shared memory
        sql.execute("PRAGMA journal_mode = TRUNCATE")  # whose file stays, for readers to go by
        sql.execute("PRAGMA locking_mode = NORMAL")
    sql.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
    sql.execute("PRAGMA fullfsync = ON")  # macOS's plain fsync stops at the cache
    return sql


def open_for_reading(path: Path) -> sqlite3.Connection:
    """A connection that is safe while another writes, and leaves the folder as it was."""
    if _beside(path, "wal").exists():
        sql = _read_with_wal(path)
    elif _beside(path, "journal").exists():
        sql = _read_with_journal(path)
    elif _is_local(path) and _is_writable(path):
        sql = _connect(path, "mode=rw")  # only a writer removes its temporary files again
    else:
        sql = _connect(path, "immutable=1")
    sql.execute("PRAGMA query_only = ON")
    return sql


def _read_with_wal(path: Path) -> sqlite3.Connection:
    can_share = _is_local(path) and (_is_writable(path) or _beside(path, "shm").exists())
    if can_share or os.name != "posix":
        return _connect(path, "mode=ro")
    sql = _connect(path, "mode=ro&vfs=unix-none")
    sql.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps the log's index in our own memory
    return sql


def _read_with_journal(path: Path) -> sqlite3.Connection:
    sql = _connect(path, "mode=ro")
    try:
        sql.execute("PRAGMA user_version")
    except sqlite3.OperationalError as error:
        sql.close()
        if error.sqlite_errorcode != sqlite3.SQLITE_READONLY_ROLLBACK:
            raise
        return _rolled_back_copy(path)
    return sql


def _rolled_back_copy(path: Path) -> sqlite3.Connection:
    """The database in memory, without the commit that a killed writer left half done."""
    memory = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    with tempfile.TemporaryDirectory() as scratch:
        for file in (_beside(path, "journal"), path):
            shutil.copyfile(file, Path(scratch, file.name))
        with closing(sqlite3.connect(Path(scratch, path.name))) as copy:
            copy.backup(memory)
    return memory


def _connect(path: Path, options: str) -> sqlite3.Connection:
    uri = f"{path.resolve().as_uri()}?{options}"
    # A round is settled on a worker thread, while the event loop leaves the database alone.
    return sqlite3.connect(
        uri, timeout=_LOCK_SECONDS, uri=True, isolation_level=None, check_same_thread=False
    )


def _is_local(path: Path) -> bool:
    """Whether `path` is known to be on a disk of this machine."""
    mounts = {Path(mount.mountpoint): mount for mount in psutil.disk_partitions(all=True)}
    for folder in path.resolve().parents:
        if mount := mounts.get(folder):
            is_remote = "remote" in mount.opts.split(",")  # Windows calls a share NTFS too
            return mount.fstype.lower() in _LOCAL_TYPES and not is_remote
    return False


def _is_writable(path: Path) -> bool:
    return os.access(path.parent, os.W_OK) and os.access(path, os.W_OK)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}-{suffix}")
