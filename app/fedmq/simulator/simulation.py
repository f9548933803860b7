"""A whole federation in one process."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fedmq.aggregator_side import AggregatorSide, Brief, open_aggregator
from fedmq.cast import Part
from fedmq.client_side import ClientSide
from fedmq.cores import core_count
from fedmq.keepsake import Keepsake
from fedmq.result import Result
from fedmq.simulator.clock import Clock
from fedmq.simulator.hosts import Host, Network, Profile
from fedmq.simulator.workers import Workers
from fedmq_client.learner import Learner
from fedmq_client.memory import Memory
from fedmq_client.vitals import Vitals
from fedmq_shared.errors import FedmqError
from fedmq_shared.settings import Settings
from fedmq_shared.tensors import Tensors
from fedmq_shared.wire import digest_of

SERVER = Profile(bandwidth=math.inf, latency=0.0)


class _LazyMemory(Memory):
    """Reaches the disk only when flushed: a simulated client loses no power."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__(folder)
        self._groups: dict[str, Tensors] = {}

    def save(self, group: str, arrays: Tensors) -> None:
        self._groups[group] = arrays

    def load(self, group: str, *, once: bool = False) -> Tensors:
        return self._groups[group] if group in self._groups else super().load(group, once=once)

    def flush(self) -> None:
        for group, arrays in self._groups.items():
            super().save(group, arrays)


class Member(NamedTuple):
    learner: Learner
    part: Part
    keepsake: Keepsake
    home: Path | None


class Device:
    def __init__(self, member: Member, settings: Settings, host: Host) -> None:
        self.learner = member.learner
        self.name = member.part.name
        self.host = host
        self.memory = _LazyMemory(member.home)
        self._keepsake = member.keepsake
        self.side: ClientSide | None = None
        self._settings = settings
        self._boots = 0

    def boot(self) -> None:
        self._boots += 1
        self.side = ClientSide(
            self.learner,
            self.name,
            self._settings,
            memory=self.memory,
            sensors=lambda: Vitals(hour=int(self.host.now // 3600)),
            instance=self._boots,
            keepsake=self._keepsake,
        )
        self.host.boot(self.side.node, self.side.will)


class Simulation:
    """Nothing is switched on until `run`, so a caller can first add events to `clock`."""

    def __init__(self, side: AggregatorSide, members: Sequence[Member], workers: Workers) -> None:
        self.side = side
        self.clock = Clock()
        self.network = Network(self.clock)
        self.server = Host(self.network, workers, SERVER)
        self.devices = []
        for member in members:
            host = Host(self.network, workers, Profile(speed=Profile.speed / member.part.slowdown))
            self.devices.append(Device(member, side.run.settings, host))

    def switch_on(self, devices: Sequence[Device] | None = None) -> None:
        """Boot the aggregator and these devices, or all."""
        self.server.boot(self.side.node)
        for device in self.devices if devices is None else devices:
            device.boot()

    def run(self, devices: Sequence[Device] | None = None) -> Result:
        self.switch_on(devices)
        if not self.clock.run_until(lambda: self.side.node.role.done):
            raise FedmqError("The simulation stalled: no client is left to take part.")
        return self.side.write_results()


@contextmanager
def open_simulation(
    brief: Brief, members: Sequence[Member], settings: Settings
) -> Iterator[Simulation]:
    run_id = digest_of(b"%d" % settings.seed)[:4]
    with (
        Workers(settings.threads or core_count(), settings.seed) as workers,
        open_aggregator(brief, settings, run_id) as side,
    ):
        simulation = Simulation(side, members, workers)
        try:
            yield simulation
        finally:
            for device in simulation.devices:
                if device.side:
                    device.side.client.interrupt()
                device.memory.flush()
