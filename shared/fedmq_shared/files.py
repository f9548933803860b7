"""Writing files so that a power cut leaves the old content or the new, never a mixture."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from fedmq_shared.errors import FedmqError, InputError


@contextmanager
def replacing(path: Path, *, durable: bool = True, new: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole.

    With `new`, nothing of value is there, and writing in place spares the disk a second sync.
    """
    draft = path if new else path.with_name(path.name + ".part")
    try:
        with draft.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if not new:
            draft.replace(path)
    except OSError as error:
        with suppress(OSError):  # a failing SD card turns read-only
            draft.unlink()
        raise FedmqError(
            f"Cannot write {path}: {error.strerror}. What was saved before is intact; "
            "free some space or mend the folder, then run the same command again."
        ) from None
    if durable and os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def sole_use_of(folder: Path) -> Iterator[None]:
    """Create `folder` and keep other processes out. The lock dies with this process."""
    lock = FileLock(folder / "lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another fedmq process is using {folder}. Stop it, or choose another --out."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot use {folder} as a folder: {error.strerror}. Choose another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()
