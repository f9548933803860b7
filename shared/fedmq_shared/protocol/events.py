"""The interface between a role's logic and whatever drives it, live or simulated.

A role takes an event and the time, and returns what to do. It touches no socket, no clock and
no global random generator.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

from fedmq_shared.protocol.messages import Announcement, Message


@dataclass(frozen=True, slots=True)
class Connected:
    """The broker accepted our subscriptions. Anything sent before may have been lost."""


@dataclass(frozen=True, slots=True)
class Disconnected:
    """Until the next `Connected`, nothing gets in or out."""


@dataclass(frozen=True, slots=True)
class Received:
    """A valid message arrived, `size` bytes long."""

    sender: str
    message: Message
    size: int


@dataclass(frozen=True, slots=True)
class Malformed:
    """Something arrived that breaks the protocol."""

    sender: str
    reason: str


@dataclass(frozen=True, slots=True)
class Delivered:
    """The peer has the whole of the large message last sent to it."""

    peer: str
    size: int
    seconds: float


@dataclass(frozen=True, slots=True)
class Finished:
    """The outcome of a `Work`: what it returned, or the exception that it raised."""

    result: Any
    seconds: float
    cpu_share: float
    job: Enum | None = None


@dataclass(frozen=True, slots=True)
class Tick:
    """Time has passed, or the meter has moved. Harmless when early."""


@dataclass(frozen=True, slots=True)
class Posted:
    """Something from another state machine of the same process, as between a site's two sides."""

    value: object


Event = Posted | Connected | Disconnected | Received | Malformed | Delivered | Finished | Tick


@dataclass(frozen=True, slots=True)
class Send:
    """Send a message to one peer."""

    peer: str
    message: Message
    wait_to_be_asked: bool = False


@dataclass(frozen=True, slots=True)
class Announce:
    """Publish on the round topic, where `audience` clients are listening."""

    message: Announcement
    audience: int


@dataclass(frozen=True, slots=True)
class Abandon:
    """Stop sending the large message that is on its way to this peer."""

    peer: str


@dataclass(frozen=True, slots=True)
class Work:
    """A job to run off the event loop. The role leaves its inputs alone until `Finished`."""

    run: Callable[[], Any]
    examples: int
    job: Enum | None = None
    """Which of the role's jobs this is. `Finished` repeats it, and so names who gets the result."""

    def outcome(self) -> Any:
        try:
            return self.run()
        except Exception as error:  # a user's model may raise anything; the role reports it
            return error


Action = Send | Announce | Abandon | Work


@dataclass
class Meter:
    """Payload bytes moved. The transport counts; the role reads, and may set a ceiling."""

    sent: int = 0
    received: int = 0
    payload_bytes: int = 0
    """The part of both that was the content of large messages."""
    ceiling: float = math.inf
    """Transfers pause rather than take `total` past this."""
    reserve: int = 0
    """How far past the ceiling other messages may take `total`, while transfers are paused."""
    promised: int = 0
    """Asked of peers and not yet here."""
    stalled: frozenset[str] = frozenset()
    """The peers whose transfers wait for the ceiling to rise."""

    @property
    def total(self) -> int:
        return self.sent + self.received

    @property
    def room(self) -> float:
        return self.ceiling - self.total - self.promised

    @property
    def is_exhausted(self) -> bool:
        """Whether the peers of paused transfers, which keep asking, have used up the reserve."""
        return bool(self.stalled) and self.room + self.reserve < 0


class StateMachine(Protocol):
    """The logic of one role: the aggregator or a client."""

    meter: Meter

    @property
    def wake_at(self) -> float:
        """When a `Tick` is next due."""

    @property
    def done(self) -> bool: ...

    def handle(self, event: Event, now: float) -> list[Action]: ...
