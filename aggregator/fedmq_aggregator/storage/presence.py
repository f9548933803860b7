"""presence.json: what the aggregator is doing, and who is online. Its age shows whether it runs."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import msgspec

from fedmq_shared.errors import FedmqError
from fedmq_shared.storage.durable import replacing

FILE = "presence.json"
HEARTBEAT_SECONDS, STALE_SECONDS = 1.0, 15.0
MAX_DEPARTURES = 1000
NO_BROKER, STOPPED = "no broker", "stopped"


class ModelInUse(msgspec.Struct):
    """What a device predicts with, and its counts since its process started."""

    round: int
    predictions: int
    alarms: int
    threshold: float | None


class Status(msgspec.Struct):
    """What an aggregator tells of itself at one moment."""

    activity: str = "gathering"
    round: int = 0  # the last one closed
    working: dict[str, bool] = {}
    """For each client that is online, whether it is working on a round."""
    in_use: dict[str, ModelInUse] = {}


class Presence(Status):
    """The content of presence.json: a status, and the Unix times at which its parts changed."""

    format: int = 1
    since: float | None = None  # when its activity began
    closed_at: float | None = None  # when its round closed
    offline_since: dict[str, float] = {}
    """For the latest clients to go offline."""

    def updated(self, status: Status, now: float) -> Self:
        left = self.offline_since | dict.fromkeys(self.working, now)
        away = [(name, since) for name, since in left.items() if name not in status.working]
        last_ran = self.since if self.activity == STOPPED else now
        return type(self)(
            **msgspec.structs.asdict(status),
            since=self.since if self.since and status.activity == self.activity else now,
            closed_at=last_ran if self.since and status.round != self.round else self.closed_at,
            offline_since=dict(away[-MAX_DEPARTURES:]),
        )


@contextmanager
def heartbeat(folder: Path, status: Callable[[], Status]) -> Iterator[None]:
    """Keep the file current from a thread. Write errors are ignored.

    A run that has not finished leaves the file, and takes its times up again when it is resumed.
    """
    file, stopped = folder / FILE, threading.Event()

    def write(presence: Presence) -> None:
        with replacing(file, durable=False) as stream:
            stream.write(msgspec.json.encode(presence))

    def beat() -> None:
        presence, written = read_presence(folder) or Presence(), None
        while True:
            presence = presence.updated(status(), time.time())
            if stopped.is_set():
                break
            with suppress(OSError, FedmqError):
                if presence != written:
                    write(presence)
                    written = presence
                file.touch()
            stopped.wait(HEARTBEAT_SECONDS)
        with suppress(OSError, FedmqError):
            if presence.activity == "finished":
                file.unlink()
            else:
                write(presence.updated(Status(STOPPED, presence.round), time.time()))

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def read_presence(folder: Path) -> Presence | None:
    """The file's content, if there is one. An aggregator that was killed is told as stopped."""
    with suppress(OSError, msgspec.DecodeError):
        touched = (folder / FILE).stat().st_mtime
        found = msgspec.json.decode((folder / FILE).read_bytes(), type=Presence)
        if time.time() - touched < STALE_SECONDS:
            return found
        return found.updated(Status(STOPPED, found.round), touched)
    return None
