"""Who a device is, and which aggregator it trusts.

Both are kept in the user's state folder and in the client's `--out`, so either one may be new.
"""

import itertools
import logging
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fedmq_client.privacy.store import PrivacyStore
from fedmq_shared.config.loading import revised
from fedmq_shared.config.settings import Settings
from fedmq_shared.errors import InputError
from fedmq_shared.protocol.signatures import Verifier
from fedmq_shared.protocol.topics import is_name
from fedmq_shared.storage.durable import replacing
from fedmq_shared.storage.folders import holds_state
from fedmq_shared.user_state import (
    PUBLIC_KEY_FILE,
    device_folder,
    read_key,
    state_folder,
    write_key,
)

log = logging.getLogger("fedmq.client")

NAME_FILE = "device.name"


def with_name(settings: Settings) -> Settings:
    """The settings, with the name that this device was given, has had before, or now takes."""
    name = settings.name
    if name is None and settings.shard:
        name = f"client-{settings.shard.index}"
    if name is None and settings.out:
        name = _read_name(settings.out)
    return revised(settings, name=name or _machines_name(settings.out))


@contextmanager
def name_in_use(settings: Settings) -> Iterator[Settings]:
    """As `with_name`, but a new device takes no default name that another here is using.

    A name with a privacy account is never passed over, or its budget would be too.
    """
    named = with_name(settings)
    is_new = not (settings.name or settings.shard or (settings.out and _read_name(settings.out)))
    for number in itertools.count(1):
        name = str(named.name) if number == 1 else f"{str(named.name)[:60]}-{number}"
        lock = FileLock(device_folder(name) / "name.lock")
        with suppress(Timeout):
            lock.acquire(blocking=False)
        if lock.is_locked or not is_new or PrivacyStore.of_device(name, None).exists:
            break
    try:
        yield revised(named, name=name)
    finally:
        lock.release()


def keep_name(settings: Settings) -> None:
    """Write the device's name into its `--out`."""
    if settings.out and settings.name and _read_name(settings.out) != settings.name:
        _write_name(settings.out, settings.name)


def host_name() -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "-", socket.gethostname()).lstrip("._-")[:64] or "client"


def _machines_name(out: Path | None) -> str:
    """The host's name with a random suffix, since every stock Pi is called `raspberrypi`."""
    home, host = state_folder(), host_name()
    # State that records no name was stored under the host's, and the device keeps that.
    if out and holds_state(out):
        return host
    with FileLock(home / "device.lock"):
        name = _read_name(home)
        if name is None:
            name = host if any(home.glob(f"*/{host}")) else f"{host[:57]}-{secrets.token_hex(3)}"
            _write_name(home, name)
    return name


def _read_name(folder: Path) -> str | None:
    file = folder / NAME_FILE
    if not file.is_file():
        return None
    name = file.read_text("utf-8-sig", "replace").strip()
    if not is_name(name):
        raise InputError(f"{file} holds no name of a device. Correct it, or remove it.")
    return name


def _write_name(folder: Path, name: str) -> None:
    with replacing(folder / NAME_FILE) as file:
        file.write(f"{name}\n".encode())


class Trust:
    """The one aggregator key that a device accepts.

    That is the key that its owner names, or the one in its credentials, or the first that it met.
    """

    def __init__(self, settings: Settings) -> None:
        assert settings.name
        self._files = [device_folder(settings.name) / f"{settings.federation}.pub"]
        if settings.out:
            self._files.insert(0, settings.out / PUBLIC_KEY_FILE)
        self._provisioned = (
            read_key(settings.credentials / PUBLIC_KEY_FILE) if settings.credentials else None
        )
        self._stays = settings.stay
        self._refused: bytes | None = None
        if settings.aggregator_key:
            key: bytes | None = bytes.fromhex(settings.aggregator_key)
        else:
            key = self._provisioned or next(filter(None, map(read_key, self._files)), None)
        if key and key != self._provisioned:
            self._keep(key)
        self.verifier = Verifier(key, settings.federation, self._meet, self._refuse)

    def _meet(self, key: bytes) -> None:
        self._keep(key)
        log.info("From now on, this device trusts only the aggregator with the key %s.", key.hex())

    def _keep(self, key: bytes) -> None:
        for file in self._files:
            if not file.is_file() or file.read_bytes().strip() != key.hex().encode():
                write_key(file, key)

    def _refuse(self, key: bytes) -> None:
        fix = f"start this device once with --aggregator-key {key.hex()}"
        if self._provisioned:
            fix = f"start this device with --aggregator-key {key.hex()}, or give it new credentials"
        refusal = (
            "Refused an aggregator whose key is not the one that this device trusts. If yours "
            f"printed this same key when it started, {fix}."
        )
        if not (self._stays or self.verifier.is_answered):
            raise InputError(refusal)
        if key != self._refused:
            self._refused = key
            log.warning("%s", refusal)
