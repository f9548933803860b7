"""A client's contact with the aggregator: what it last heard, and when to say Hello again."""

import logging
import math

from fedmq_shared.config.settings import DEFAULT_ROUNDS
from fedmq_shared.protocol.messages import Announcement, Welcome

log = logging.getLogger("fedmq.client")

FIRST_TIMEOUT, MAX_TIMEOUT = 8.0, 60.0


class Contact:
    """Holds the latest announcement and Welcome, and a timeout that doubles while none answers."""

    def __init__(self) -> None:
        self.announcement: Announcement | None = None
        self.welcome: Welcome | None = None
        self.is_hello_unanswered = False
        self.wake_at = math.inf
        self._timeout = FIRST_TIMEOUT
        self._since = math.inf  # the first Welcome after either side last connected

    @property
    def is_welcomed(self) -> bool:
        """Whether the aggregator that made the latest announcement has welcomed the client."""
        news, welcome = self.announcement, self.welcome
        return bool(news and welcome and (welcome.run, welcome.epoch) == (news.run, news.epoch))

    def unbroken_since(self, now: float) -> float:
        """When the last outage ended. A time that spans one says nothing of the link's speed."""
        return min(self._since, now)

    def rounds_left(self, news: Announcement) -> int:
        """The announced round and those after it; for a run with no end, a usual run's length."""
        assert self.welcome
        rounds = self.welcome.rounds
        return max(1, rounds - news.round + 1) if rounds else DEFAULT_ROUNDS

    def take_announcement(self, news: Announcement) -> bool:
        """Keep an announcement unless a later one came first, and return whether it was kept."""
        last = self.announcement
        if last and last.run == news.run and (news.epoch, news.round) < (last.epoch, last.round):
            return False
        self.announcement = news
        return True

    def take_welcome(self, welcome: Welcome, now: float) -> bool:
        """Keep a Welcome unless a later epoch's came first, and return whether it was kept."""
        last = self.welcome
        if last and last.run == welcome.run and welcome.epoch < last.epoch:
            return False
        self.welcome, self.is_hello_unanswered, self.wake_at = welcome, False, math.inf
        self._since = self.unbroken_since(now)
        return True

    def said_hello(self, now: float) -> None:
        self._timeout, self.is_hello_unanswered, self._since = FIRST_TIMEOUT, True, math.inf
        self.expect_answer(now)

    def repeated_hello(self, now: float) -> None:
        if self.is_hello_unanswered and self._timeout == FIRST_TIMEOUT:
            log.warning(
                "Waiting for the aggregator. If it is running, check that both sides use the "
                "same --federation, and that the broker's ACL lets this name use its topics."
            )
        self._timeout, self.is_hello_unanswered = min(2 * self._timeout, MAX_TIMEOUT), True
        self.expect_answer(now)

    def back_off(self) -> None:
        """Say Hello as seldom as possible from the next one on."""
        self._timeout = MAX_TIMEOUT

    def expect_answer(self, now: float) -> None:
        self.wake_at = now + self._timeout

    def expect_overdue_answer(self, now: float) -> None:
        """Like `expect_answer`, but never put off a timeout that is already running."""
        self.wake_at = min(self.wake_at, now + self._timeout)

    def clear_timeout(self) -> None:
        """Expect nothing more, except the answer to a Hello."""
        if not self.is_hello_unanswered:
            self._timeout, self.wake_at = FIRST_TIMEOUT, math.inf
