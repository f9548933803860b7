"""Schema negotiation on a client: describe its data, and learn the schema of the run.

`SchemaClient` runs before the model exists, and `SchemaGuard` for the rest of the run.
"""

import logging
import math
from collections.abc import Callable

from fedmq_shared.config.recipe import Recipe, unpack_recipe
from fedmq_shared.errors import FedmqError, PeerError
from fedmq_shared.protocol import messages
from fedmq_shared.protocol.events import (
    Action,
    Connected,
    Event,
    Meter,
    Middleware,
    Received,
    Send,
    StateMachine,
)
from fedmq_shared.protocol.messages import Agreed, Announcement, Described, Message, Welcome
from fedmq_shared.protocol.topics import AGGREGATOR
from fedmq_shared.schema import Schema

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
        """The run that `schema` belongs to. An aggregator announces it before it answers."""
        self.has_finished = False
        self._epoch: int | None = None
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
            case Agreed(payload) if self.recipe is not None:
                self.schema, self.done = Schema.unpack(payload) if payload else None, True
            case messages.Recipe(run, settings, schema):
                self.recipe = unpack_recipe(settings)
                if self._describe is None:
                    self.schema = Schema.unpack(schema) if schema else None
                    self.run, self.done = run, True
                return True
            case Announcement() as news if news.phase == "finished":
                # If its run ended while it was away, the client has only to learn so and leave.
                self.done = self.has_finished = news.run == self._last_run
            case Announcement() as news if (self.run, self._epoch) != (news.run, news.epoch):
                self.recipe = None
                self.run, self._epoch = news.run, news.epoch
                return True
        return False


class SchemaGuard(Middleware):
    """Raises `SchemaOutdated` before a client can enter any run but the one its schema is from.

    If that `run` is not known, it is the first that the client hears of.
    """

    def __init__(self, inner: StateMachine, run: bytes) -> None:
        super().__init__(inner)
        self._run = run

    def handle(self, event: Event, now: float) -> list[Action]:
        if isinstance(event, Received) and isinstance(event.message, Announcement | Welcome):
            run = event.message.run  # empty while an aggregator collects schemas
            self._run = self._run or run
            if not run or run != self._run:
                raise SchemaOutdated("The aggregator has begun a new run.")
        return self.inner.handle(event, now)
