"""What a user keeps across runs, outside any run's folder: keys, and each device's own state."""

import secrets
from pathlib import Path

from filelock import FileLock
from platformdirs.unix import Unix

from fedmq_shared.errors import InputError
from fedmq_shared.protocol.signatures import KEY_BYTES, Signer
from fedmq_shared.storage.durable import replacing

PRIVATE_KEY_FILE = "aggregator.key"
PUBLIC_KEY_FILE = "aggregator.pub"


def state_folder(*parts: str) -> Path:
    """A folder under `$XDG_STATE_HOME/fedmq`, created for this user alone."""
    root = Unix("fedmq").user_state_path  # the same on every system
    folder = root.joinpath(*parts)
    try:
        root.mkdir(parents=True, exist_ok=True)
        root.chmod(0o700)
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot use {folder}: {error.strerror}. Set XDG_STATE_HOME to a folder that lasts "
            "and that this user can write."
        ) from None
    return folder


def device_folder(name: str) -> Path:
    """The state that follows a device's name, whichever `--out` it has."""
    return state_folder("devices", name)


def signer_for(federation: str, credentials: Path | None) -> Signer:
    """An aggregator signs with the key in its credentials, or else with its user's."""
    provisioned = read_key(credentials / PRIVATE_KEY_FILE) if credentials else None
    return Signer(provisioned or users_key(), federation)


def users_key() -> bytes:
    """This user's private key, made at its first use."""
    file = state_folder() / PRIVATE_KEY_FILE
    with FileLock(file.with_suffix(".lock")):
        key = read_key(file)
        if key is None:
            key = secrets.token_bytes(KEY_BYTES)
            write_key(file, key)
    return key


def read_key(file: Path) -> bytes | None:
    """The key in `file`, or None if there is no such file."""
    try:
        key = bytes.fromhex(file.read_text("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check who owns it.") from None
    except ValueError:
        key = b""
    if len(key) != KEY_BYTES:
        raise InputError(f"{file} holds no key of 64 hex digits. Restore it from a copy.")
    return key


def write_key(file: Path, key: bytes) -> None:
    with replacing(file) as stream:
        stream.write(f"{key.hex()}\n".encode())
