"""Schema negotiation on a client: describe its data, and learn the schema of the run."""

import logging
import math
from collections.abc import Callable

from fedmq_shared.config.recipe import Recipe, unpack_recipe
from fedmq_shared.errors import FedmqError, InputError, PeerError
from fedmq_shared.protocol import messages
from fedmq_shared.protocol.events import (
    Action,
    Connected,
    Event,
    Meter,
    Received,
    Send,
)
from fedmq_shared.protocol.messages import Agreed, Announcement, Described, Message
from fedmq_shared.protocol.topics import AGGREGATOR
from fedmq_shared.schema import Schema
from fedmq_shared.tensors.layout import Layout

log = logging.getLogger("fedmq.client")

TIMEOUT = 10.0


class SchemaOutdated(FedmqError):
    """The aggregator has begun another run, whose schema may differ from the one in use."""


class SchemaClient:
    """Asks for the run's recipe, and then sends `describe(recipe)` until the aggregator answers.

    `last_run` is the run that it last took part in. With no `describe`, it takes the recipe and
    whatever schema comes with it.
    """

    def __init__(self, describe: Callable[[Recipe], Schema] | None, last_run: bytes) -> None:
        self.meter = Meter()
        self.wake_at = math.inf
        self.done = False
        self.recipe: Recipe | None = None
        self.schema: Schema | None = None
        """None if the aggregator has none, or if `last_run` has finished."""
        self.run = b""
        """The run that `recipe` belongs to; empty while the aggregator collects schemas."""
        self.has_finished = False
        self._announced: tuple[bytes, int] | None = None
        self._describe = describe
        self._last_run = last_run
        self._warned = False

    def handle(self, event: Event, now: float) -> list[Action]:
        ask = now >= self.wake_at or isinstance(event, Connected)
        if now >= self.wake_at and not self._warned:
            self._warned = True
            log.warning("Waiting for the aggregator, or for it to hear from its other clients.")
        try:
            ask |= isinstance(event, Received) and self._receive(event.message)
        except PeerError as error:
            log.warning("Ignored a message from the aggregator: %s.", error)
        if self.done or not ask:
            return []
        self.wake_at = now + TIMEOUT
        if self.recipe is None or self._describe is None:
            return [Send(AGGREGATOR, messages.AskRecipe())]
        return [Send(AGGREGATOR, Described(self._describe(self.recipe).pack()))]

    def _receive(self, message: Message) -> bool:
        """Take a message in, and return whether to ask anew."""
        match message:
            case Agreed(payload) if self.run:
                self.schema, self.done = Schema.unpack(payload) if payload else None, True
            case Agreed():  # its recipe is from before the run began
                self.recipe = None
                return True
            case messages.Recipe(run, settings, schema):
                self.recipe, self.run = unpack_recipe(settings), run
                if self._describe is None:
                    self.schema, self.done = Schema.unpack(schema) if schema else None, True
                return True
            case Announcement() as news if news.phase == "finished":
                # If its run ended while it was away, the client has only to learn so and leave.
                self.done = self.has_finished = news.run == self._last_run
            case Announcement() as news if self._announced != (news.run, news.epoch):
                self._announced, self.recipe, self.run = (news.run, news.epoch), None, b""
                return True
        return False


def check_layout(own: Layout, mismatch: messages.Mismatch) -> None:
    """Refuse a run that has turned the client away, if its model does differ."""
    try:
        theirs = Layout.unpack(mismatch.layout)
    except PeerError:
        return
    if difference := own.difference(theirs, "here", "at the aggregator"):
        raise InputError(
            f"This client's model is not the federation's: {difference}. "
            "Give both sides the same model and the same kind of data."
        )


def check_run(announced: bytes, own: bytes | None) -> None:
    """Keep a client out of any run but the one that its schema or its model came from."""
    if own is not None and announced != own:
        raise SchemaOutdated("The aggregator has begun a new run.")
