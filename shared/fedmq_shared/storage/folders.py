"""Keeps other processes, users and commands out of the folder of a run or a client."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fedmq_shared.errors import InputError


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
