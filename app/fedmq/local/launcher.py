"""A real federation on this machine: the aggregator here, the broker and clients as children."""

import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from fedmq.local.federation import Federation
from fedmq.runtime.results.result import Result
from fedmq.runtime.server_app import ServerApp, open_live
from fedmq_aggregator.records import ClosedRound
from fedmq_broker.local.broker import PrivateBroker
from fedmq_broker.local.process import Child
from fedmq_broker.mqtt.driver import LiveDriver
from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_client.runtime.profiles import ClientProfile
from fedmq_shared.errors import FedmqError, InputError
from fedmq_shared.machine import core_count
from fedmq_shared.model_files import SETTINGS_FILE
from fedmq_shared.protocol.signatures import KEY_BYTES, Signer
from fedmq_shared.torch.process import use_threads
from fedmq_shared.user_state import users_key

log = logging.getLogger("fedmq")

_EXIT_SECONDS = 10.0
_KILLED = {128 + signal.SIGTERM, 128 + 9}
_INTERRUPTED = "Aborted!"  # what a client says when SIGINT has made it stop cleanly


class ClientProcesses:
    """Keeps `fedmq client` processes going: one that is killed is started again."""

    def __init__(
        self,
        folder: Path,
        profiles: Sequence[ClientProfile],
        threads: int,
        access: Mapping[str, object],
        fail: Callable[[FedmqError], None],
    ) -> None:
        self._folder = folder
        self._profiles = profiles
        self._threads = threads
        self._access = access  # the flags by which a client reaches and knows the aggregator
        self._fail = fail
        self.children: dict[int, Child] = {}
        self._stopping = False
        self._lock = threading.Lock()
        # These clients are the run's own, and must not touch the account of a device of their name.
        self._state_home = tempfile.TemporaryDirectory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._stopping = True
        for child in self.children.values():
            child.release()
        for child in self.children.values():
            child.wait()
        self._state_home.cleanup()

    def wait_for_exits(self) -> None:
        """Give the clients time to exit by themselves, as they do after the last round."""
        give_up_at = time.monotonic() + _EXIT_SECONDS
        for child in list(self.children.values()):
            child.wait(max(0.0, give_up_at - time.monotonic()))

    def start(self, index: int, broker: str, policy: str | None = None) -> None:
        """Start the client with this index against the broker at this URL."""
        profile, count = self._profiles[index], len(self._profiles)
        home = self._folder / "clients" / profile.name
        home.mkdir(parents=True, exist_ok=True)
        flags = {
            "config": self._folder / SETTINGS_FILE,
            "shard": f"{index}/{count}",
            "name": profile.name,
            "out": home,
            "threads": self._threads,
            "slow": f"{count}:{profile.slowdown:f}",
            **self._access,
        }
        if policy:
            flags["policy"] = policy
        if profile.kind not in ("honest", "sybil"):  # a sybil finds its part from the settings
            flags["bad"] = f"{profile.kind}:{count}"
        command = [sys.executable, "-P", "-m", "fedmq", "client"]
        command += [f"--{flag}={value}" for flag, value in flags.items()]
        with self._lock:
            if self._stopping:
                return
            child = Child(command, home / "client.log", self._environment(broker))
            self.children[index] = child
        arguments = index, broker, policy, child
        threading.Thread(target=self._watch, args=arguments, daemon=True).start()

    def _environment(self, broker: str) -> Mapping[str, str]:
        # The URL may hold a password, which a command line would show to everyone.
        return os.environ | {
            "FEDMQ_BROKER": broker,
            "OMP_NUM_THREADS": str(self._threads),
            "XDG_STATE_HOME": self._state_home.name,
        }

    def _watch(self, index: int, broker: str, policy: str | None, child: Child) -> None:
        status = child.wait()
        if self._stopping or status == 0:
            return
        child.release()
        last_line = child.output().strip().rpartition("\n")[2]
        if status in _KILLED or last_line == _INTERRUPTED:
            log.warning("%s was killed; starting it again.", self._profiles[index].name)
            self.start(index, broker, policy)
        else:
            self._fail(
                FedmqError(f"{self._profiles[index].name} stopped: {last_line} See {child.log}.")
            )


class Launch:
    """The parts of a local run: the aggregator, its driver and the client processes."""

    def __init__(
        self,
        server: ServerApp,
        profiles: Sequence[ClientProfile],
        broker: str,
        credentials: Path | None = None,
    ) -> None:
        settings, folder = server.settings, server.run.store.folder
        self.server = server
        self.broker = broker
        endpoint = Endpoint.parse(broker, credentials)
        self.driver = LiveDriver(server.node, endpoint, keepalive=settings.keepalive)
        threads = settings.threads or max(1, core_count() // len(profiles))
        access: dict[str, object] = {"aggregator-key": server.public_key.hex()}
        if credentials:
            access["credentials"] = credentials
        self.clients = ClientProcesses(folder, profiles, threads, access, self.driver.fail)
        use_threads(threads)


@contextmanager
def open_launch(federation: Federation) -> Iterator[Launch]:
    """Open the run and start the broker. The caller starts the clients."""
    if federation.settings.credentials:
        raise InputError("Credentials name one device. Use `fedmq aggregator` and `fedmq client`.")
    with ExitStack() as stack:
        spec, settings = federation.spec, federation.settings
        # Only its own clients reach a private broker, so that run needs no key in a home folder.
        key = users_key() if settings.broker else secrets.token_bytes(KEY_BYTES)
        server = stack.enter_context(open_live(spec, settings, Signer(key, settings.federation)))
        if settings.broker:
            launch = Launch(server, federation.profiles, settings.broker)
        else:
            own = stack.enter_context(PrivateBroker())
            launch = Launch(server, federation.profiles, str(own.endpoint), own.credentials)
            own.keep_running(launch.driver.fail)
        stack.enter_context(launch.clients)
        yield launch


def run_here(federation: Federation, *listeners: Callable[[ClosedRound], None]) -> Result:
    """Run the federation to its end. Each listener is told of each round."""
    with open_launch(federation) as launch:
        launch.server.run.on_commit += listeners
        if not launch.server.run.finished:
            count = len(federation.profiles)
            log.info("Starting %d clients against %s.", count, Endpoint.parse(launch.broker))
            for index in range(count):
                launch.clients.start(index, launch.broker)
            launch.driver.run()
            launch.clients.wait_for_exits()
        return launch.server.write_results()
