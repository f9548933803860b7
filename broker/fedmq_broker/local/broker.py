"""A broker on loopback: Mosquitto if it is installed and will start, otherwise amqtt."""

import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from fedmq_broker.local.mosquitto_config import QUEUE_LIMITS, access_file, password_hash
from fedmq_broker.local.process import Child
from fedmq_broker.mqtt.endpoint import LOGIN, Endpoint
from fedmq_shared.errors import FedmqError

log = logging.getLogger("fedmq")

LOOPBACK = "127.0.0.1"
_START_SECONDS = 60
SPEED = ("set_tcp_nodelay true", *QUEUE_LIMITS)
TUNING = ("allow_anonymous true", *SPEED)
# Otherwise glibc hands each chunk's memory back, and refilling it triples Mosquitto's CPU time.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**22), "MALLOC_TRIM_THRESHOLD_": str(2**25)}
APPARMOR_HINT = (
    "Ubuntu 25.04 and later confine Mosquitto to /etc/mosquitto with AppArmor; "
    "docs/testbed.md shows how to allow another folder."
)


def find_mosquitto() -> str | None:
    """Mosquitto's path. FEDMQ_MOSQUITTO names another program or, if empty, asks for amqtt."""
    name = os.environ.get("FEDMQ_MOSQUITTO", "mosquitto")
    daemons = os.pathsep.join(["/usr/sbin", "/usr/local/sbin", "/opt/homebrew/sbin"])
    return (shutil.which(name) or shutil.which(name, path=daemons)) if name else None


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return int(server.getsockname()[1])


def start_broker(command: Sequence[str], log_file: Path) -> Child:
    """Start a broker, and return once it is listening."""
    child = Child(command, log_file, os.environ | ALLOCATOR)
    give_up_at = time.monotonic() + _START_SECONDS
    # Its log is read rather than its port tried, which could be someone else's by now.
    while " running" not in child.output():
        if not child.running or time.monotonic() > give_up_at:
            child.stop()
            output = " ".join(child.output().split())[-500:].rstrip(".")
            hint = f" {APPARMOR_HINT}" if "Unable to open config file" in output else ""
            raise FedmqError(f"{Path(command[0]).name} did not start: {output}.{hint}")
        time.sleep(0.01)
    return child


class LocalBroker:
    """A broker on a free loopback port, open to all. `config` holds Mosquitto's config lines."""

    def __init__(self, config: Sequence[str] = TUNING) -> None:
        self.endpoint = Endpoint(LOOPBACK, free_port())
        self._config = config
        self._scratch = tempfile.TemporaryDirectory(prefix="fedmq-broker-")
        self._folder = Path(self._scratch.name)  # which only its owner can enter
        self.child: Child
        self._closed = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
        self.child.stop()
        self._scratch.cleanup()

    def keep_running(self, fail: Callable[[FedmqError], None]) -> None:
        """Restart the broker whenever it dies, and call `fail` if that does not work."""

        def watch() -> None:
            while True:
                self.child.wait()
                with self._lock:
                    if self._closed:
                        return None
                    log.warning("The local broker stopped; starting it again.")
                    self.child.release()
                    try:
                        self.start()
                    except FedmqError as error:
                        return fail(error)

        threading.Thread(target=watch, daemon=True).start()

    def start(self) -> None:
        mosquitto = find_mosquitto()
        log_file, config = self._folder / "broker.log", self._folder / "mosquitto.conf"
        cause = "Mosquitto is not installed."
        if mosquitto:
            lines = [f"listener {self.endpoint.port} {LOOPBACK}", *self._lines_for(mosquitto)]
            config.write_text("\n".join(lines) + "\n")
            try:
                self.child = start_broker([mosquitto, "-c", str(config)], log_file)
                return
            except FedmqError as error:
                if self._config != TUNING:  # amqtt would ignore what the caller asked for
                    raise
                cause = str(error)
        log.warning("%s So amqtt stands in, which is fine for a demo but not for real runs.", cause)
        try:
            self.child = start_broker(self._amqtt_command(), log_file)
        except FedmqError as error:
            raise FedmqError(f"{error} Fix that, or name a running broker with --broker.") from None

    def _lines_for(self, mosquitto: str) -> Sequence[str]:
        return self._config

    def _amqtt_command(self) -> list[str]:
        return [sys.executable, "-P", "-m", "fedmq_broker.local.embedded", str(self.endpoint.port)]


class PrivateBroker(LocalBroker):
    """A local broker with one random password, which only files of this user's ever hold."""

    def __init__(self) -> None:
        super().__init__()
        self.credentials = self._folder
        """The folder to give as --credentials."""
        user, password = "fedmq", secrets.token_urlsafe(24)
        self._passwords = self._folder / "passwords"
        self._passwords.touch(0o600)
        self._passwords.write_text(f"{user}:{password_hash(password)}\n")
        (self.credentials / LOGIN).write_text(f"{user}:{password}")
        self.endpoint = Endpoint.parse(str(self.endpoint), self.credentials)

    def _lines_for(self, mosquitto: str) -> Sequence[str]:
        return [
            "user root",  # counts only for root, who would become a user that cannot read our files
            "allow_anonymous false",
            access_file(mosquitto, "password_file", self._passwords),
            *SPEED,
        ]

    def _amqtt_command(self) -> list[str]:
        return [*super()._amqtt_command(), str(self.credentials / LOGIN)]
