"""How long a client may take before a round stops waiting for it."""

from typing import NamedTuple

GRACE = 2.5
MIN_SECONDS = 0.01


class Pace(NamedTuple):
    """When half of a round's clients had reported, and the most examples that any of them had."""

    seconds: float
    examples: int

    def allowance(self, examples: int) -> float:
        """The seconds that a client gets. One with more data is not slow, and gets more."""
        return GRACE * max(self.seconds, MIN_SECONDS) * max(1.0, examples / max(self.examples, 1))
