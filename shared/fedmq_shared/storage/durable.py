"""Files that survive a power cut, which leaves the old content or the new but never a mixture."""

import errno
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fedmq_shared.errors import FedmqError

READER_TIMEOUT = 10.0  # seconds that a write waits, on Windows, for readers to close the file


@contextmanager
def replacing(path: Path, *, durable: bool = True, new: bool = False) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` in one step, once it is written whole.

    Only its owner can read it. With `durable`, it is then on the disk itself. With `new`,
    nothing of value is at `path`, and writing in place spares the disk a second sync.
    """
    draft = path if new else path.with_name(path.name + ".part")
    try:
        draft.unlink(missing_ok=True)  # in a stranger's folder, it may be a link to another file
        with open(draft, "wb", opener=privately) as file:
            yield file
            if durable:
                file.flush()
                _sync(file.fileno())
        if not new:
            _replace(draft, path)
        if durable:
            _sync_folder(path.parent)
    except OSError as error:
        with suppress(OSError):  # a failing SD card turns read-only
            draft.unlink()
        raise FedmqError(
            f"Cannot write {path}: {error.strerror}. What was saved before is intact; free some "
            "space or make the file writable, then run the same command again."
        ) from None


def copy_file(source: Path, target: Path) -> None:
    """Copy a file durably, making the folders that `target` lies in."""
    for folder in reversed(target.parents):
        if not folder.exists():
            folder.mkdir(mode=0o700)
            _sync_folder(folder.parent)
    with source.open("rb") as original, replacing(target) as copy:
        shutil.copyfileobj(original, copy)


def remove(path: Path) -> None:
    """Remove a file durably, if it is there."""
    with suppress(FileNotFoundError):
        path.unlink()
        _sync_folder(path.parent)


def privately(path: str, flags: int) -> int:
    """An opener for `open`, under which a new file is its owner's alone."""
    return os.open(path, flags, 0o600)


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # its fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):  # network file systems do not have it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_folder(folder: Path) -> None:
    """Make the names in `folder` durable, where the system can: Windows and some shares cannot."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP):
            raise


def _replace(draft: Path, path: Path) -> None:
    if sys.platform == "win32":  # it refuses while anyone, such as the dashboard, reads the file
        give_up_at = time.monotonic() + READER_TIMEOUT
        while time.monotonic() < give_up_at:
            with suppress(PermissionError):
                draft.replace(path)
                return
            time.sleep(0.02)
    draft.replace(path)
