"""What a scenario file may say. docs/stress.md explains it."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fedmq.compare import Variant
from fedmq.simulator.hosts import Profile
from fedmq_shared import specs
from fedmq_shared.config import checked, read_toml
from fedmq_shared.errors import InputError
from fedmq_shared.settings import Duration, Group, Positive, Share
from fedmq_shared.units import parse_duration, parse_rate

MOST_DEVICES = 10_000

Rate = Annotated[float, BeforeValidator(parse_rate), Field(gt=0)]
Latency = Annotated[float, BeforeValidator(parse_duration), Field(ge=0, le=60)]
Metric = Literal["load", "bytes", "accuracy", "join_rate", "pay", "alpha", "beta", "gamma"]


class DeviceClass(Group):
    name: specs.Name
    count: Annotated[Positive, Field(le=MOST_DEVICES)]
    speed: float = Field(Profile.speed, gt=0)
    bandwidth: Rate = Profile.bandwidth
    latency: Latency = Profile.latency
    dropout: Share = 0.0
    outage: Duration = 2.0
    kind: Literal["honest"] | specs.BadKind = "honest"


class Event(Group):
    """Takes effect as its round opens."""

    round: Annotated[Positive, Field(ge=2)]
    set: dict[str, Any] = Field(default_factory=dict)
    arrive: str | None = None
    leave: str | None = None
    devices: str | None = None
    bandwidth: Rate | None = None
    latency: Latency | None = None


class Expectation(Group):
    metric: Metric
    rounds: tuple[Positive, Positive] | None = None
    window: Positive | None = None
    devices: str | None = None
    variant: str | None = None
    at_most: float | None = None
    at_least: float | None = None


class Scenario(Group):
    description: str = ""
    settings: dict[str, Any] = Field(default_factory=dict)
    devices: list[DeviceClass] = Field(min_length=1)
    timeline: list[Event] = Field(default_factory=list)
    variants: list[Variant] = Field([Variant(name="run")], min_length=1)
    expect: list[Expectation] = Field(default_factory=list)

    def members(self) -> list[tuple[str, DeviceClass]]:
        return [(f"{c.name}-{number}", c) for c in self.devices for number in range(c.count)]


def load_scenario(file: Path) -> Scenario:
    scenario = checked(Scenario, read_toml(file), file)
    classes = [device.name for device in scenario.devices]
    variants = [variant.name for variant in scenario.variants]
    named = [name for e in scenario.timeline for name in (e.arrive, e.leave, e.devices)]
    for what, known, used in (
        ("class of devices", classes, named + [e.devices for e in scenario.expect]),
        ("variant", variants, [e.variant for e in scenario.expect]),
    ):
        if len(set(known)) < len(known):
            raise InputError(f"{file} gives more than one {what} the same name. Rename one.")
        if unknown := {name for name in used if name is not None} - set(known):
            raise InputError(f"{file} has no {what} {min(unknown)!r}. It has: {', '.join(known)}.")
    if any(e.at_most is None and e.at_least is None for e in scenario.expect):
        raise InputError(f"An expectation in {file} cannot fail. Give it at_most or at_least.")
    if taken := scenario.settings.keys() & {"clients", "bad", "slow", "out"}:
        raise InputError(f"{file} cannot set {min(taken)!r}: [[devices]] and --out decide that.")
    if set(classes) <= {event.arrive for event in scenario.timeline}:
        raise InputError(f"In {file} every class arrives later. One must be there from round 1.")
    return scenario
