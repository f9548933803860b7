"""Files that survive a power cut, which leaves the old content or the new but never a mixture."""

import errno
import io
import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors.numpy
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from fedmq_shared.errors import FedmqError, InputError
from fedmq_shared.protocol.binary import digest_of
from fedmq_shared.tensors.packing import Tensors, raw_bytes

log = logging.getLogger("fedmq")

FORMAT = 1
"""The format version of tensor files."""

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


@contextmanager
def sole_use_of(folder: Path) -> Iterator[None]:
    """Create `folder`, and keep other users and processes out. The lock dies with this process."""
    lock = FileLock(folder / "lock", mode=0o600)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
        _make_private(folder)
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


def _make_private(folder: Path) -> None:
    """Close a folder to other users; or if it also holds the user's own files, only ours in it."""
    entries = list(folder.iterdir())
    ours = [entry for entry in entries if _RUN_FILES.fullmatch(entry.name)]
    for path in [folder, *ours] if ours == entries else ours:
        with suppress(OSError):  # FAT has no modes, and only its owner can change a folder's
            path.chmod(path.stat().st_mode & 0o700)


_DATABASE = "run.sqlite"
_CLIENT_MARKERS = ("run.safetensors", "policy.safetensors")
_RUN_MARKERS = (_DATABASE, *_CLIENT_MARKERS)
_MODEL_FILES = ("model.safetensors", "settings.toml", "schema.json", "graph.onnx")
_RESULT_FILES = ("summary.json", "best.safetensors", "last.safetensors")
_RUN_FILES = re.compile(
    r"run\.sqlite.*|(model|best|last|run|policy|replica|frozen|personal|privacy)\.safetensors|(settings|tuning)\.toml"
    r"|(schema|summary|presence|finished|inputs|upstream)\.json|(broker|client|dashboard)\.log"
    r"|lock"
    r"|(receipts|readings-.*)\.jsonl|checkpoints/\d+-.*|checkpoints|clients|sites|readings|tensorboard"
    r"|uplink|device\.name|aggregator\.pub|graph\.onnx|earlier"
    r"|earlier/[0-9a-f]+/((model|personal)\.safetensors|settings\.toml|schema\.json|graph\.onnx)",
    re.IGNORECASE,  # as the file systems of macOS and Windows are
)


def check_output(path: Path, *inputs: Path) -> None:
    """Refuse to write `path` if it is one of a command's `inputs`, or a file of any run or client.

    Links are followed, and a name that a run will use later is refused too.
    """
    target = Path(os.path.realpath(path))
    for source in inputs:
        with suppress(OSError):  # one of them does not exist
            if target.samefile(source):
                raise InputError(f"{source} is an input of this command. Write to another file.")
    for spelling in (target, Path(os.path.realpath(path.parent), path.name)):
        for folder in spelling.parents[:3]:
            name = spelling.relative_to(folder).as_posix()
            if _RUN_FILES.fullmatch(name) and holds_state(folder):
                raise InputError(f"{name} belongs to the run in {folder}. Write to another file.")


def check_run_folder(folder: Path) -> None:
    """Refuse to start a run where it would write over a client's files or the user's own."""
    if (folder / _DATABASE).exists():
        return
    if _holds_client(folder):
        raise InputError(f"{folder} holds a client's state. Choose another --out for the run.")
    for name in (*_MODEL_FILES, *_RESULT_FILES):
        if (folder / name).exists():
            raise InputError(
                f"{folder} holds no run to resume, and a new one would write over its {name}. "
                "Move that file, or choose another --out."
            )


def check_client_folder(folder: Path) -> None:
    """Refuse to keep a client's state where it would write over a run's files."""
    if (folder / _DATABASE).exists() and not _holds_client(folder):
        raise InputError(f"{folder} holds a run. Choose another --out for the client.")


def holds_state(folder: Path) -> bool:
    """Whether a client, a site or a run has been kept in `folder`."""
    return any((folder / marker).exists() for marker in _RUN_MARKERS)


def _holds_client(folder: Path) -> bool:
    return any((folder / marker).exists() for marker in _CLIENT_MARKERS)


def write_tensors(
    path: Path,
    arrays: Tensors,
    *,
    durable: bool = True,
    new: bool = False,
    notes: Mapping[str, str] | None = None,
) -> str:
    """Save arrays as safetensors, with a digest of their content. Returns the digest."""
    digest = _digest(arrays)
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"format": str(FORMAT), "digest": digest, **(notes or {})}
    with replacing(path, durable=durable, new=new) as file:
        file.write(safetensors.numpy.save(contiguous, metadata))
    return digest


def read_notes(path: Path) -> Mapping[str, str]:
    """The metadata of a tensor file, which is empty if the file is missing or damaged."""
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError):
        return {}


def read_tensors(path: Path, digest: str | None = None) -> Tensors | None:
    """Load arrays, or None if the file is missing, is damaged, or has another `digest`."""
    try:
        with safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            arrays = {name: file.get_tensor(name).copy() for name in names}
    except (SafetensorError, OSError):
        return None
    if metadata.get("format", "").isdigit() and int(metadata["format"]) > FORMAT:
        raise InputError(f"{path} is from a later release. Upgrade fedmq to open it.")
    expected = metadata.get("digest") if digest is None else digest
    return arrays if _digest(arrays) == expected else None


def _digest(arrays: Tensors) -> str:
    names = sorted(arrays)
    return digest_of(repr(names).encode(), *(raw_bytes(arrays[name]) for name in names)).hex()


def decoded(content: bytes, source: Path) -> str:
    """The text of the file `source`, with plain line ends and no byte-order mark."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    if b"\0" not in content:
        with suppress(UnicodeDecodeError):
            return newlines.decode(content.decode("utf-8-sig"), final=True).rstrip("\x1a")
    import charset_normalizer  # it takes 3 MiB, and makes several copies of the text

    match = charset_normalizer.from_bytes(
        content,
        # Given more code pages, it takes a lone é or ² among numbers for another alphabet's.
        cp_isolation=["ascii", "utf_8", "utf_16", "utf_16_le", "cp1252"],
        threshold=10.0,  # tables are mostly punctuation, which it would take for noise
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise InputError(f"{source} is not text that fedmq reads. Save it as UTF-8.")
    if match.encoding not in ("ascii", "utf_8", "utf_16"):
        message = "%s is read as %s. If its words come out garbled, save it as UTF-8."
        log.warning(message, source.name, match.encoding)
    return newlines.decode(str(match), final=True).rstrip("\0\x1a")
