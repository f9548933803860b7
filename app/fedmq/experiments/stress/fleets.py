"""Runs a scenario in the simulator, or on real processes whose links go through proxies."""

import threading
from contextlib import ExitStack

from fedmq.experiments.stress.scenario import Scenario
from fedmq.experiments.stress.timeline import TimelinePlayer
from fedmq.local.federation import Federation
from fedmq.local.launcher import open_launch
from fedmq.runtime.results.result import Result
from fedmq.simulator.hosts import Hardware
from fedmq.simulator.simulation import Simulation
from fedmq_broker.local.broker import LOOPBACK
from fedmq_broker.local.proxy import LinkProxy
from fedmq_broker.mqtt.endpoint import Endpoint

_ARRIVAL_SECONDS = 60.0


class _SimulatedFleet:
    """The simulator's devices. One that leaves is switched off."""

    def __init__(self, simulation: Simulation) -> None:
        self._clock = simulation.clock
        self._devices = simulation.devices

    def arrive(self, device: int) -> None:
        self._clock.at(self._clock.now, self._devices[device].boot)

    def leave(self, device: int) -> None:
        self._devices[device].host.crash()

    def drop(self, device: int, seconds: float) -> None:
        host = self._devices[device].host
        host.disconnect()
        self._clock.at(self._clock.now + seconds, host.connect)

    def set_link(self, device: int, bandwidth: float | None, latency: float | None) -> None:
        profile = self._devices[device].host.profile
        profile.bandwidth = bandwidth or profile.bandwidth
        profile.latency = profile.latency if latency is None else latency


def run_simulated(scenario: Scenario, federation: Federation) -> Result:
    """Run the scenario on a virtual clock."""
    with federation.simulation() as simulation:
        for device, (_, kind) in zip(simulation.devices, scenario.all_devices(), strict=True):
            device.host.profile = Hardware(kind.speed, kind.bandwidth, kind.latency)
        player = TimelinePlayer(scenario, simulation.server, _SimulatedFleet(simulation))
        simulation.server.run.on_commit.append(player.after_round)
        return simulation.run([simulation.devices[index] for index in scenario.initial_devices()])


class _RealFleet:
    """Client processes. All run from the start, and one that is away has its link down."""

    def __init__(self, links: list[LinkProxy], present: list[int]) -> None:
        self._links = links
        self._present = set(present)
        for device, link in enumerate(links):
            link.down = device not in self._present

    def arrive(self, device: int) -> None:
        self._present.add(device)
        self._restore(device)

    def leave(self, device: int) -> None:
        self._present.discard(device)
        self._links[device].down = True
        self._links[device].cut()

    def drop(self, device: int, seconds: float) -> None:
        self._links[device].down = True
        self._links[device].cut()
        timer = threading.Timer(seconds, self._restore, [device])
        timer.daemon = True
        timer.start()

    def set_link(self, device: int, bandwidth: float | None, latency: float | None) -> None:
        link = self._links[device]
        link.rate = bandwidth or link.rate
        link.latency = link.latency if latency is None else latency

    def await_arrivals(self, _: object) -> None:
        """Hold the next round until arrivals have connected, which may take many rounds' time."""
        for device in self._present:
            self._links[device].answered.wait(_ARRIVAL_SECONDS)

    def _restore(self, device: int) -> None:
        self._links[device].down = device not in self._present


def run_real(scenario: Scenario, federation: Federation) -> Result:
    """Run the scenario on client processes and a broker of its own."""
    with ExitStack() as stack:
        launch = stack.enter_context(open_launch(federation))
        port = Endpoint.parse(launch.broker).port
        links = [
            stack.enter_context(LinkProxy(port, kind.bandwidth, kind.latency))
            for _, kind in scenario.all_devices()
        ]
        fleet = _RealFleet(links, scenario.initial_devices())
        player = TimelinePlayer(scenario, launch.server, fleet)
        launch.server.run.on_commit += [player.after_round, fleet.await_arrivals]
        for device, link in enumerate(links):
            launch.clients.start(device, f"mqtt://{LOOPBACK}:{link.port}")
        launch.driver.run()
        launch.clients.wait_for_exits()
        return launch.server.write_results()
