"""Collects the readings on a device's own broker into a table of bounded size."""

import hashlib
import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote, unquote

from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_broker.transport.node import Packet
from fedmq_broker.transport.rate_limit import TokenBucket
from fedmq_shared.config.specs import BROKER_SCHEME
from fedmq_shared.data.tables.formats.messages import BARE_VALUE, PAYLOAD, RECEIVED
from fedmq_shared.data.tables.formats.objects import strict_json
from fedmq_shared.errors import FedmqError, InputError
from fedmq_shared.storage.durable import replacing

log = logging.getLogger("fedmq")

MAX_STORE_BYTES, MAX_READING_BYTES = 2**22, 2**14
_MAX_CONTAINERS = 200  # nested much deeper, they would pass the limit of recursion
_WARNINGS_A_SECOND, _WARNING_BURST = 1 / 3600, 3
_URL = re.compile(rf"{BROKER_SCHEME}/(?:([^/]*)@)?([^/@#?]+)/([^@]+)")
_FILTER = re.compile(r"((\+|[^/+#\0]*)/)*(\+|#|[^/+#\0]*)")


def without_login(url: str) -> str:
    """A URL of readings as it may be shown or saved."""
    endpoint, topic = broker_and_topic(url)
    return f"{endpoint}/{topic}"


def store_path(url: str, out: Path) -> Path:
    """Where a client with this folder keeps the readings at `url`."""
    digest = hashlib.sha256(without_login(url).encode()).hexdigest()[:8]
    return out / "readings" / f"readings-{digest}.jsonl"


@contextmanager
def collected(url: str, out: Path, on_stored: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Stores the readings at `url` while the block lasts. Gives the path of their table."""
    from fedmq_broker.mqtt.subscriber import Subscriber  # reading a file needs no paho

    endpoint, topic = broker_and_topic(url)
    store = _Store(store_path(url, out), on_stored)
    log.info("Collecting the readings at %s in %s.", without_login(url), store.path)
    with Subscriber(endpoint, topic, store.add):
        yield store.path


def wait_for_readings(store: Path, count: int) -> None:
    """Returns once the store holds this many readings."""
    if (found := store.read_bytes().count(b"\n")) < count:
        log.info("Waiting for %d readings. There are %d.", count, found)
    while store.read_bytes().count(b"\n") < count:
        time.sleep(1)


def broker_and_topic(url: str, flag: str = "--dataset") -> tuple[Endpoint, str]:
    """The broker and the topic filter. No error repeats the URL, which may hold a password."""
    malformed = InputError(
        f"{flag} is not a broker and a topic. Write mqtt://HOST/TOPIC, where a TOPIC to read may "
        "have + for a level and # for the rest. Write / in a password as %2F, and @ in a topic "
        "as %40."
    )
    if not (parts := _URL.fullmatch(url)) or not _FILTER.fullmatch(topic := unquote(parts[4])):
        raise malformed
    login = f"{quote(parts[2], '%:')}@" if parts[2] else ""
    try:
        return Endpoint.parse(f"{parts[1]}://{login}{parts[3]}"), topic
    except InputError:
        raise malformed from None


class _Store:
    """A file of JSON Lines that loses its oldest quarter whenever it is full."""

    def __init__(self, path: Path, on_stored: Callable[[], None]) -> None:
        self.path = path
        self._on_stored = on_stored
        self._warnings = TokenBucket(_WARNINGS_A_SECOND, _WARNING_BURST)
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.touch(0o600)
            with path.open("rb") as file:
                is_sound = all(map(_is_whole, file))
        except OSError as error:
            raise InputError(
                f"Cannot use {path}: {error.strerror}. Choose another --out."
            ) from None
        if not is_sound:  # a power cut leaves half a line, or zeros
            lines = path.read_bytes().splitlines(keepends=True)
            self._rewrite(b"".join(line for line in lines if _is_whole(line)))

    def add(self, packet: Packet) -> None:
        if len(packet.payload) > MAX_READING_BYTES:
            return self._warn(f"A message on {packet.topic!r:.200} is too large, and is left out.")
        if not (reading := _object_in(packet.payload) or _bare_value(packet.payload)):
            return self._warn(
                f"A message on {packet.topic!r:.200} is no JSON object or value, and is left out."
            )
        reading.pop(RECEIVED, None)
        start = json.dumps({"topic": packet.topic} | reading, separators=(",", ":"))[:-1]
        start += f',"{RECEIVED}":'
        try:
            if not (packet.retain and start.encode() in self.path.read_bytes()):
                self._append(f'{start}"{datetime.now(UTC).isoformat()}"}}\n'.encode())
        except (OSError, FedmqError) as error:
            self._warn(f"A reading is lost, since {self.path} cannot be written: {error}")
        return None

    def _append(self, line: bytes) -> None:
        with self.path.open("ab", buffering=0) as file:
            size = file.tell()
            if file.write(line) < len(line):
                file.truncate(size)
                raise OSError("the disk is full.")
        self._on_stored()
        if size + len(line) > MAX_STORE_BYTES:
            self._rewrite(self.path.read_bytes()[-MAX_STORE_BYTES * 3 // 4 :].partition(b"\n")[2])

    def _rewrite(self, content: bytes) -> None:
        with replacing(self.path) as file:
            file.write(content)

    def _warn(self, message: str) -> None:
        if self._warnings.take(1, time.monotonic()):
            log.warning("%s", message)


def _is_whole(line: bytes) -> bool:
    return line.endswith(b"\n") and bool(_object_in(line))


def _object_in(payload: bytes) -> dict[str, object] | None:
    """The JSON object that a payload holds, with null for NaN and infinity."""
    if payload.count(b"{") + payload.count(b"[") > _MAX_CONTAINERS:
        return None
    try:
        value = json.loads(strict_json(payload.decode()))
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _bare_value(payload: bytes) -> dict[str, object] | None:
    """A reading of one number or word, as ESPHome sends them."""
    text = payload.decode(errors="replace").strip()
    return {PAYLOAD: text} if re.fullmatch(BARE_VALUE, text) else None
