"""The settings of a process: its files, its name, its broker and what it runs beside."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from fedmq_shared.config import specs
from fedmq_shared.config.settings.fields import Duration, Fleet, Group, Location, Size, about

Preset = Literal["fedavg", "fedprox", "scaffold", "fedbuff", "fedadam", "paper", "frugal"]


class General(Group):
    """Where a process keeps its files, and what it computes on."""

    title = "General"

    preset: Preset | None = about(
        None,
        "Start from other defaults: a baseline or the incentive paper as published, or frugal, "
        "which gives up accuracy for fewer joins and shorter rounds.",
    )
    seed: int = about(
        0,
        "Seeds the model, the split and every random choice; if given, also a simulation's privacy"
        " noise.",
        ge=0,
        lt=2**32,
    )
    out: Location | None = about(None, "The folder for the run, or for a client's state.")
    device: Annotated[str, AfterValidator(specs.device)] = about(
        "cpu", "What PyTorch computes on: cpu, cuda, cuda:N or mps."
    )
    threads: Annotated[int, Field(gt=0, le=1024)] | None = about(
        None, "Threads for PyTorch. By default, clients on one machine share its cores."
    )


class Transport(Group):
    """How a process reaches the MQTT broker."""

    title = "MQTT"

    broker: str | None = about(
        None, "The MQTT broker: mqtt://host:port, mqtts://, ws:// or wss://."
    )
    credentials: Location | None = about(
        None, "A folder from `fedmq provision`, with the broker's address and this side's login."
    )
    federation: specs.Name = about("default", "A name that keeps federations on one broker apart.")
    chunk_size: Size = about(262_144, "The largest piece of a model in one message.", ge=1024)
    keepalive: Duration = about(
        30.0, "MQTT keepalive. A peer counts as gone after 1.5 times this silence.", ge=1, le=65535
    )


class Spreading(Group):
    """Where a simulation's clients train."""

    title = "Cluster"

    cluster: Annotated[str, Field(min_length=1)] | None = about(
        None, "The address of a Dask scheduler, whose workers then do the clients' training."
    )


class Watching(Group):
    """The live page of a run, and its curves."""

    title = "Dashboard"

    tensorboard: bool = about(
        False, "Write curves for TensorBoard. It needs the tensorboard extra."
    )
    dashboard: bool = about(False, "Serve a live page, and Prometheus metrics at /metrics.")
    dashboard_host: str = about("127.0.0.1", "The address to serve it on. The page has no login.")
    dashboard_port: int | None = about(
        None,
        "The port to serve it on. By default 8765, or a free one if that is taken.",
        ge=0,
        lt=2**16,
    )


class Identity(Group):
    """Which client a `fedmq client` process is."""

    title = "One client"

    name: specs.Name | None = about(
        None,
        "The client's name. By default the one that it had, or the host's with a random suffix, or"
        " client-I with --shard I/N.",
    )
    aggregator_key: Annotated[str, AfterValidator(specs.key)] | None = about(
        None,
        "Trust the aggregator with this key from now on. By default, the one in the credentials, or"
        " the first that answers.",
    )
    shard: specs.Shard | None = about(None, "I/N takes part I, from 0, of a data set split N ways.")
    stay: bool = about(False, "When a run ends, wait for the next, and take its model and recipe.")
    predictions: str | None = about(
        None,
        "Publish a prediction for each new reading, on mqtt://host/topic. It implies --stay.",
    )


class Conditions(Group):
    """What the devices are like, and what simulated ones go through."""

    title = "Fleet"

    devices: Fleet = about(
        (),
        "The fleet, as [[devices]] tables or a file of them: each kind's speed, link, watts, trace "
        "and policy. Of real devices, only the watts are used.",
    )
    changing: bool = about(False, "Let each device's link, load and battery change during the run.")


class Sites(Group):
    """Aggregators between the devices and the root, each on a broker of its own."""

    title = "Sites"

    sites: Annotated[int, Field(gt=0, le=1000)] | None = about(
        None, "Deal the clients out among this many sites."
    )
    site_budget: Size | None = about(None, "Like --budget, within each site.")
    upstream: str | None = about(None, "The URL of the broker of the aggregator above this site.")
    upstream_credentials: Location | None = about(
        None, "This site's folder from `fedmq provision`, for the broker above."
    )
