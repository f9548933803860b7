"""What a client does while it sits a run out."""

import math

from fedmq_shared.protocol.events import (
    Action,
    Event,
    Meter,
    Received,
)
from fedmq_shared.protocol.messages import Announcement

RETRY_SECONDS = 60.0


class StandBy:
    """Does nothing until another run is announced, or until it is time to try again."""

    def __init__(self, seconds: float = RETRY_SECONDS) -> None:
        self._seconds = seconds
        self.meter = Meter()
        self.wake_at = math.inf
        self.done = False
        self._run: bytes | None = None

    def handle(self, event: Event, now: float) -> list[Action]:
        self.wake_at = min(self.wake_at, now + self._seconds)
        self.done = now >= self.wake_at
        if isinstance(event, Received) and isinstance(news := event.message, Announcement):
            self.done |= self._run not in (None, news.run)
            self._run = news.run
        return []
