"""A whole federation in one process."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedmq.runtime.results.result import Result
from fedmq.runtime.server_app import ServerApp, open_aggregator
from fedmq.runtime.server_spec import ServerSpec
from fedmq.simulator.clock import Clock
from fedmq.simulator.conditions import Conditions
from fedmq.simulator.dropouts import dropouts
from fedmq.simulator.hosts import Hardware, Host, SimulatedBroker
from fedmq.simulator.streams import Stream
from fedmq.simulator.workers import Workers
from fedmq_aggregator.records import simulated_run_id
from fedmq_aggregator.server.states import State
from fedmq_aggregator.storage.noise import choose_noise, is_noise_seeded
from fedmq_client.continual.watcher import LOOK_SECONDS
from fedmq_client.device import DeviceStatus
from fedmq_client.own_model.rollout import Deployment
from fedmq_client.policy.interfaces import Policy
from fedmq_client.privacy.store import PrivacyStore
from fedmq_client.runtime.app import ClientApp
from fedmq_client.runtime.equipment import Equipment
from fedmq_client.runtime.profiles import ClientProfile
from fedmq_client.state_store import StateStore, StoredReceipt
from fedmq_shared.config.fleet import DeviceClass
from fedmq_shared.config.settings import Settings
from fedmq_shared.errors import FedmqError, InputError
from fedmq_shared.protocol.signatures import Verifier
from fedmq_shared.tensors.packing import Tensors

SERVER = Hardware(bandwidth=math.inf, latency=0.0)
LAST_RECEIPT_SECONDS = 5.0
MAX_UNWRITTEN = 100  # receipts


class LazyStateStore(StateStore):
    """Reaches the disk only when flushed: a simulated client loses no power."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__(folder)
        self._groups: dict[str, Tensors] = {}
        self._receipts: list[StoredReceipt] = []

    def add_receipt(self, receipt: StoredReceipt) -> None:
        if self.folder:
            self._receipts.append(receipt)
        if len(self._receipts) >= MAX_UNWRITTEN:
            self.flush()

    def save(self, group: str, arrays: Tensors) -> None:
        self._groups[group] = arrays

    def load(self, group: str, *, once: bool = False, vital: bool = False) -> Tensors:
        if group in self._groups:
            return self._groups[group]
        return super().load(group, once=once, vital=vital)

    def flush(self) -> None:
        for group, arrays in self._groups.items():
            super().save(group, arrays)
        while self._receipts:
            super().add_receipt(self._receipts.pop(0))


class ClientSpec(NamedTuple):
    """What a simulated client is made from."""

    equipment: Equipment
    profile: ClientProfile
    make_policy: Callable[[], Policy | str]
    home: Path | None
    kind: DeviceClass | None = None
    stream: Stream | None = None


class Device:
    """A simulated device. Each boot starts a new client process on the same stored state."""

    def __init__(self, spec: ClientSpec, server: ServerApp, host: Host) -> None:
        self.trainer = spec.equipment.learner.trainer
        self.status = DeviceStatus()
        """What its sensors read, apart from the time."""
        self.name = spec.profile.name
        self.host = host
        self.store = LazyStateStore(spec.home)
        # Written at once, since a simulation that is killed can be resumed.
        self._privacy_store = PrivacyStore([spec.home] if spec.home else [])
        self._seeds_noise = is_noise_seeded(server.run.store.database)
        self._spec = spec
        self.deployment: Deployment | None = None
        """What takes the models that it puts into use, from its next boot on."""
        self.app: ClientApp | None = None
        self._settings = server.settings
        self.verifier = Verifier(server.public_key, server.settings.federation)
        self._boots = 0

    def boot(self) -> None:
        self._boots += 1
        self.app = ClientApp(
            self._spec.equipment,
            self.name,
            self._settings,
            self.verifier,
            policy=self._spec.make_policy(),
            store=self.store,
            sensors=self._read_sensors,
            instance=self._boots,
            privacy_store=self._privacy_store,
            seeds_noise=self._seeds_noise,
            deployment=self.deployment,
        )
        self.host.boot(self.app.node, self.app.will)

    def _read_sensors(self) -> DeviceStatus:
        load = max(self.status.load, self.host.profile.load_at(self.host.now))
        return self.status._replace(hour=int(self.host.now // 3600), load=load)


class Simulation:
    """An aggregator and its devices on one virtual clock.

    Nothing is switched on until `run`, so a caller can first add events to `clock`.
    """

    def __init__(
        self,
        server: ServerApp,
        clients: Sequence[ClientSpec],
        workers: Workers,
        clock: Clock | None = None,
    ) -> None:
        self.server = server
        self.clock = clock or Clock(server.run.state.seconds)
        self.network = SimulatedBroker(self.clock)
        self.server_host = Host(self.network, None, SERVER)
        if server.settings.epsilon:
            choose_noise(server.run.store.database, is_seeded=server.settings.is_given("seed"))
        self.devices = []
        self._data_ends_at = 0.0
        for spec in clients:
            if spec.stream:
                spec.stream.now = lambda: self.clock.now
                seen_at = spec.stream.times[-1] + 2 * LOOK_SECONDS
                self._data_ends_at = max(self._data_ends_at, seen_at)
            usual = Hardware(speed=Hardware.speed / spec.profile.slowdown)
            host = Host(self.network, workers, Hardware.of(spec.kind) if spec.kind else usual)
            self.devices.append(Device(spec, server, host))
        self.metered = [device.host for device in self.devices]
        """The hosts whose energy the run counts."""
        self._joules = 0.0
        server.run.joules_in = self._take_joules
        if kinds := [spec.kind for spec in clients if spec.kind]:
            self._follow_traces(kinds)
            server.run.on_commit.append(dropouts(kinds, server.settings.seed, self._drop))
        if server.settings.changing:
            self._vary_conditions()

    def switch_on(self, devices: Sequence[Device] | None = None) -> None:
        """Boot the aggregator and, unless its run is over, these devices or all."""
        self.server_host.boot(self.server.node)
        if self.server.node.role.done:
            return
        for device in self.devices if devices is None else devices:
            device.boot()

    def switch_off(self) -> None:
        """Stop any training, and write the devices' state."""
        for device in self.devices:
            if device.app:
                device.app.client.interrupt()
            device.store.flush()

    def run(self, devices: Sequence[Device] | None = None) -> Result:
        self.switch_on(devices)
        if not self.clock.run_until(self._is_over):
            raise FedmqError("The simulation stalled: no client is left to take part.")
        return self.finish()

    def finish(self) -> Result:
        """Let the last receipts arrive, and write the results."""
        give_up_at = self.clock.now + LAST_RECEIPT_SECONDS
        self.clock.run_until(lambda: self.clock.now > give_up_at or self._clients_are_done())
        return self.server.write_results()

    def _take_joules(self, _: object) -> float:
        before, self._joules = self._joules, sum(host.joules for host in self.metered)
        return self._joules - before

    def _drop(self, device: int, seconds: float) -> None:
        host = self.devices[device].host
        host.disconnect()
        self.clock.at(self.clock.now + seconds, host.connect)

    def _follow_traces(self, kinds: Sequence[DeviceClass]) -> None:
        def switch(host: Host, is_online: bool) -> None:
            host.is_in_range = is_online
            host.connect() if is_online else host.disconnect()

        def check_someone_is_left() -> None:
            if not (self.server.run.finished or any(k.is_online_at(math.inf) for k in kinds)):
                raise InputError(
                    f"The traces end with every device offline, after round "
                    f"{self.server.run.state.round}. Lengthen them, or lower rounds."
                )

        end = self.clock.now
        for device, kind in zip(self.devices, kinds, strict=True):
            device.host.is_in_range = kind.is_online_at(self.clock.now)
            for time, is_online in kind.switches_after(self.clock.now):
                self.clock.at(time, partial(switch, device.host, is_online))
                end = max(end, time)
        self.clock.at(end, check_someone_is_left)

    def _vary_conditions(self) -> None:
        chains = [
            Conditions(
                d.host.profile,
                np.random.default_rng([self.server.settings.seed, *d.name.encode(), 4]),
            )
            for d in self.devices
        ]

        def vary(_: object = None) -> None:
            for device, chain in zip(self.devices, chains, strict=True):
                device.host.profile, device.status = chain.next_round()

        vary()
        self.server.run.on_commit.append(vary)

    def _is_over(self) -> bool:
        """A run with no end is over once it rests, and no more data is to come."""
        is_resting = self.server.aggregator.state is State.RESTING
        return self.server.node.role.done or (is_resting and self.clock.now >= self._data_ends_at)

    def _clients_are_done(self) -> bool:
        return all(
            device.host.node is None or device.host.node.role.done for device in self.devices
        )


@contextmanager
def open_simulation(
    spec: ServerSpec, clients: Sequence[ClientSpec], settings: Settings, workers: Workers
) -> Iterator[Simulation]:
    run_id = simulated_run_id(settings.seed)
    with workers, open_aggregator(spec, settings, run_id) as server:
        simulation = Simulation(server, clients, workers)
        try:
            yield simulation
        finally:
            simulation.switch_off()
