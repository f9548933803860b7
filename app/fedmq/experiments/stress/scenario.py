"""The format of a scenario's TOML file, which docs/stress.md explains."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from fedmq.experiments.stress.arrivals import Arrivals
from fedmq.experiments.variants import Variant, Variants, keys_set_by
from fedmq_shared.config.checking import checked
from fedmq_shared.config.fleet import Latency, Rate, located, members
from fedmq_shared.config.settings import Group
from fedmq_shared.config.settings.fields import Fleet, Positive
from fedmq_shared.config.toml_files import read_toml
from fedmq_shared.errors import InputError

Metric = Literal["load", "bytes", "accuracy", "join_rate", "pay", "alpha", "beta", "gamma"]
Decision = Literal["drift", "fault"]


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
    """Bounds on the mean of a metric over some rounds, or on a number of decisions."""

    metric: Metric | Decision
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
    devices: Fleet
    stream: Arrivals | None = None
    timeline: list[TimelineEvent] = Field(default_factory=list)
    variants: Variants = Field([Variant(name="run")])
    expect: list[Expectation] = Field(default_factory=list)

    def initial_devices(self) -> list[int]:
        """The indices of the devices present in round 1: those whose first event is no arrival."""
        arrives_first: dict[str | None, bool] = {}
        for event in sorted(self.timeline, key=lambda event: event.round):
            arrives_first = {event.arrive: True, event.leave: False} | arrives_first
        return [
            i
            for i, (_, kind) in enumerate(members(self.devices))
            if not arrives_first.get(kind.name)
        ]


def load_scenario(file: Path) -> Scenario:
    """Read a scenario's TOML file, and refuse one that could not run or could not fail."""
    scenario = checked(Scenario, located(read_toml(file), file), file)
    classes = [device.name for device in scenario.devices]
    variants = [variant.name for variant in scenario.variants]
    uses = [
        (f"Event {number} (round {event.round})", "class of devices", classes, name)
        for number, event in enumerate(scenario.timeline, 1)
        for name in (event.arrive, event.leave, event.devices)
    ]
    for number, change in enumerate(scenario.stream.changes if scenario.stream else (), 1):
        uses.append((f"Change {number}", "class of devices", classes, change.devices))
    for number, expectation in enumerate(scenario.expect, 1):
        uses.append((f"Expectation {number}", "class of devices", classes, expectation.devices))
        uses.append((f"Expectation {number}", "variant", variants, expectation.variant))
    for user, what, known, name in uses:
        if name not in (None, *known):
            raise InputError(f"{user}: {file} has no {what} {name!r}. It has: {', '.join(known)}.")
    if any(e.at_most is None and e.at_least is None for e in scenario.expect):
        raise InputError(f"An expectation in {file} cannot fail. Give it at_most or at_least.")
    if any(
        e.devices and e.metric not in ("join_rate", "pay", "drift", "fault")
        for e in scenario.expect
    ):
        raise InputError(
            f"In {file}, only join_rate and pay, drift and fault can be narrowed to devices. "
            "Remove `devices`."
        )
    if any(e.window and e.metric in ("drift", "fault") for e in scenario.expect):
        raise InputError(f"In {file}, drift and fault are counts. Remove their `window`.")
    keys = keys_set_by(scenario.settings, scenario.variants)
    if taken := keys & {"clients", "devices", "bad", "slow", "out"}:
        raise InputError(f"{file} cannot set {min(taken)!r}: [[devices]] and --out decide that.")
    if not scenario.initial_devices():
        raise InputError(f"In {file} no devices are there from round 1. Some must be.")
    return scenario
