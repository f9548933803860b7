"""Writes and removes a testbed's files, and never one that someone else made or edited."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from fedmq_shared.errors import InputError
from fedmq_shared.storage.durable import replacing

DIGESTS = "written.sha256"

Files = dict[Path, bytes]


class OwnFiles:
    """The files that provisioning wrote in a folder, known by the digests of their content."""

    def __init__(self, folder: Path) -> None:
        self._list = folder / DIGESTS
        self.is_listed = self._list.exists()
        self._digests = set(read(self._list).split()) if self.is_listed else set()

    def __contains__(self, file: Path) -> bool:
        return file.is_file() and _digest(read(file)) in self._digests

    def adopt(self, files: Iterable[Path]) -> None:
        """Count these files as our own, as they are now."""
        self._digests.update(_digest(read(file)) for file in files if file.is_file())

    def write(self, files: Mapping[Path, bytes]) -> None:
        """Write the files in order, or refuse before the first if one is in the way."""
        self.check(files)
        self._digests.update(map(_digest, files.values()))
        # The list goes first, so that a file is known to be ours however the command ends.
        _write(self._list, b"".join(digest + b"\n" for digest in sorted(self._digests)))
        for file, content in files.items():
            _write(file, content)

    def check(self, files: Iterable[Path]) -> None:
        for file in files:
            if os.path.lexists(file) and file not in self:
                raise InputError(
                    f"`fedmq provision` would write over {file}, which it did not make or which "
                    "was edited since. Move that file away, and run the same command again."
                )

    def remove(self, folder: Path) -> None:
        """Remove our files from `folder`, and the folder too unless it holds others."""
        for file in folder.glob("*"):
            if file in self:
                file.unlink()
        with suppress(OSError):
            folder.rmdir()


def read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Restore it.") from None


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _write(file: Path, content: bytes) -> None:
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {file.parent}: {error.strerror}. Make way for it.") from None
    with replacing(file) as stream:
        stream.write(content)
    file.chmod(0o600)
