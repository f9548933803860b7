"""The format of a scenario's TOML file, which docs/stress.md explains."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from fedmq.experiments.variants import Variant, Variants, keys_set_by, unique_names
from fedmq.simulator.hosts import Hardware
from fedmq_shared.config import specs
from fedmq_shared.config.checking import checked
from fedmq_shared.config.settings import Duration, Group, Positive, Share
from fedmq_shared.config.toml_files import read_toml
from fedmq_shared.config.units import parse_duration, parse_rate
from fedmq_shared.errors import InputError

log = logging.getLogger("fedmq")

Rate = Annotated[float, BeforeValidator(parse_rate), Field(gt=0)]
Latency = Annotated[float, BeforeValidator(parse_duration), Field(ge=0, le=60)]
Metric = Literal["load", "bytes", "accuracy", "join_rate", "pay", "alpha", "beta", "gamma"]


class DeviceClass(Group):
    """A number of devices with the same hardware, link and behaviour."""

    name: specs.Name
    count: Positive
    speed: float = Field(Hardware.speed, gt=0)
    bandwidth: Rate = Hardware.bandwidth
    latency: Latency = Hardware.latency
    dropout: Share = 0.0
    outage: Duration = 2.0
    kind: Literal["honest"] | specs.BadKind = "honest"


class TimelineEvent(Group):
    """A change of settings, devices or links that takes effect as its round opens."""

    round: Annotated[Positive, Field(ge=2)]
    set: dict[str, Any] = Field(default_factory=dict)
    arrive: str | None = None
    leave: str | None = None
    devices: str | None = None
    bandwidth: Rate | None = None
    latency: Latency | None = None


class Expectation(Group):
    """Bounds on the mean of a metric over some rounds."""

    metric: Metric
    rounds: tuple[Positive, Positive] | None = None
    window: Positive | None = None
    devices: str | None = None
    variant: str | None = None
    at_most: float | None = None
    at_least: float | None = None


class Scenario(Group):
    """The content of a scenario's file."""

    description: str = ""
    settings: dict[str, Any] = Field(default_factory=dict)
    devices: Annotated[list[DeviceClass], AfterValidator(unique_names)] = Field(min_length=1)
    timeline: list[TimelineEvent] = Field(default_factory=list)
    variants: Variants = Field([Variant(name="run")])
    expect: list[Expectation] = Field(default_factory=list)

    def all_devices(self) -> list[tuple[str, DeviceClass]]:
        """Each device's name and class."""
        return [(f"{c.name}-{number}", c) for c in self.devices for number in range(c.count)]

    def initial_devices(self) -> list[int]:
        """The indices of the devices present in round 1: those whose first event is no arrival."""
        arrives_first: dict[str | None, bool] = {}
        for event in sorted(self.timeline, key=lambda event: event.round):
            arrives_first = {event.arrive: True, event.leave: False} | arrives_first
        return [
            i for i, (_, kind) in enumerate(self.all_devices()) if not arrives_first.get(kind.name)
        ]


def load_scenario(file: Path) -> Scenario:
    """Read a scenario's TOML file, and refuse one that could not run or could not fail."""
    scenario = checked(Scenario, read_toml(file), file)
    if (count := sum(device.count for device in scenario.devices)) > specs.MAX_CLIENTS:
        raise InputError(f"{file} has {count:,} devices. Keep to {specs.MAX_CLIENTS:,} in all.")
    classes = [device.name for device in scenario.devices]
    variants = [variant.name for variant in scenario.variants]
    named = [name for e in scenario.timeline for name in (e.arrive, e.leave, e.devices)]
    for what, known, used in (
        ("class of devices", classes, named + [e.devices for e in scenario.expect]),
        ("variant", variants, [e.variant for e in scenario.expect]),
    ):
        if unknown := {name for name in used if name is not None} - set(known):
            raise InputError(f"{file} has no {what} {min(unknown)!r}. It has: {', '.join(known)}.")
    if any(e.at_most is None and e.at_least is None for e in scenario.expect):
        raise InputError(f"An expectation in {file} cannot fail. Give it at_most or at_least.")
    if any(e.devices and e.metric not in ("join_rate", "pay") for e in scenario.expect):
        raise InputError(
            f"In {file}, only join_rate and pay can be narrowed to devices. Remove `devices`."
        )
    keys = keys_set_by(scenario.settings, scenario.variants)
    if taken := keys & {"clients", "bad", "slow", "out"}:
        raise InputError(f"{file} cannot set {min(taken)!r}: [[devices]] and --out decide that.")
    if "broker" in keys:
        log.warning("The broker in %s is ignored: a stress test starts its own.", file)
    if not scenario.initial_devices():
        raise InputError(f"In {file} every class arrives later. One must be there from round 1.")
    return scenario
