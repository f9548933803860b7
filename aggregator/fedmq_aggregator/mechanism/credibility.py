"""Finds how far the length of a client's updates bears out the work that it claims.

More steps make a longer update. A client that trains on one batch, deals its data out among several
names, or overstates its count, sends one that is short for its claim. It still counts in the model,
but earns less.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from fedmq_aggregator.updates import ClientUpdate
from fedmq_shared.protocol.messages import TrainConfig

GROWTH = 0.6  # an update's norm grows with about this power of its steps
FULL_CREDIT = 0.8  # from this share of the expected norm up
STEEPNESS = 4
FADING = 0.95  # of a client's best showing, with each later update
MIN_UPDATES = 3  # with fewer in a round, none can be called usual


class Credibility:
    """The share of its pay that each client is granted, from its best recent showing."""

    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self._showings: dict[str, float] = {}

    def of(self, client: str) -> float:
        return float(min(1.0, self._showings.get(client, 1.0) / FULL_CREDIT) ** STEEPNESS)

    def observe(self, updates: Sequence[ClientUpdate]) -> None:
        """Take a round's accepted updates. The length of a private one is that of its noise."""
        paces = {
            update.client: update.norm / self._steps(update) ** GROWTH
            for update in updates
            if update.norm and not update.is_private and update.devices == 1
        }
        if len(paces) >= MIN_UPDATES:
            usual = statistics.median(paces.values())
            for client, pace in paces.items():
                best = FADING * self._showings.get(client, 0.0)
                self._showings[client] = min(max(best, pace / usual), 2.0)

    def state_dict(self) -> dict[str, Any]:
        return {"showings": self._showings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._showings = dict(state["showings"])

    def _steps(self, update: ClientUpdate) -> float:
        config = self._config
        steps = math.ceil(update.examples * config.epochs / config.batch_size)
        return max(1.0, min(steps, config.max_steps or math.inf))
