"""A client on a real broker."""

import re
import secrets
import socket
from contextlib import nullcontext

from torch import nn

from fedmq.cast import Part, cast
from fedmq.client_side import ClientSide, make_learner
from fedmq.cores import use_threads
from fedmq.keepsake import Keepsake
from fedmq.saved_model import save_description
from fedmq_broker.endpoint import Endpoint
from fedmq_broker.live import LiveDriver
from fedmq_client.learner import Learner
from fedmq_client.memory import Memory
from fedmq_client.vitals import Sensors
from fedmq_shared.examples import Examples
from fedmq_shared.files import sole_use_of
from fedmq_shared.schema import Schema
from fedmq_shared.settings import Settings
from fedmq_shared.task import Task


def shard_of(settings: Settings) -> tuple[int, int]:
    index, count = (settings.shard or "0/1").split("/")
    return int(index), int(count)


def part_of(settings: Settings) -> Part:
    index, count = shard_of(settings)
    part = cast(settings, count)[index]
    host = re.sub(r"[^A-Za-z0-9._-]", "-", socket.gethostname()).lstrip("._-")[:64]
    return part._replace(name=settings.name or (part.name if settings.shard else host or "client"))


def take_part(
    task: Task, data: Examples, settings: Settings, schema: Schema | None = None
) -> nn.Module | None:
    """Returns the final model, if it was asked for and came."""
    part, keepsake = part_of(settings), Keepsake(task, data, settings, settings.out)
    if settings.threads:
        use_threads(settings.threads)
    drive_client(make_learner(task, keepsake.training, part, settings), part, settings, keepsake)
    if keepsake.model is not None and settings.out:
        save_description(settings.out, settings, schema)
    return keepsake.model


def drive_client(
    learner: Learner, part: Part, settings: Settings, keepsake: Keepsake | None = None
) -> None:
    """Until the run finishes."""
    endpoint = Endpoint.parse(settings.broker, settings.credentials)
    with sole_use_of(settings.out) if settings.out else nullcontext():
        side = ClientSide(
            learner,
            part.name,
            settings,
            memory=Memory(settings.out),
            sensors=Sensors(),
            instance=secrets.randbits(32),
            keepsake=keepsake,
        )
        driver = LiveDriver(side.node, endpoint, keepalive=settings.keepalive, will=side.will)
        driver.slowdown = part.slowdown
        try:
            driver.run(on_leaving=side.client.interrupt)
        finally:
            side.client.save()
