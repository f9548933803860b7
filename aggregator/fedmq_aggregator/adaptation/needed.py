"""Finds the slow clients that are worth waiting for."""

import logging
from collections.abc import Sequence
from typing import Any

from fedmq_aggregator.records import Entry

log = logging.getLogger("fedmq")

NEEDED_GAIN = 2.0  # of ΔQ, where a usual update has 1
PATIENCE = 20  # updates; while rounds wait, the model knows its data, so large gains come seldom


class NeededClients:
    """Slow clients whose data teaches what nobody else's does.

    A late update is weighed down, and is seldom worth much. One that still gains twice the
    usual shows that the model has been missing its data, as with the sole owner of a class.
    """

    def __init__(self) -> None:
        self._updates_left: dict[str, int] = {}

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self._updates_left)

    def observe(self, entries: Sequence[Entry]) -> None:
        """Take a round's entries. A client is needed until PATIENCE updates in a row gain less."""
        for entry in entries:
            client, left = entry.client, self._updates_left.pop(entry.client, 0)
            if (left or entry.staleness) and entry.gain >= NEEDED_GAIN:
                self._updates_left[client] = PATIENCE
                if not left:
                    log.warning(
                        "Rounds now wait for %s. It is slow, but its data teaches what no other "
                        "device's does. To go on without waiting, set --quorum.",
                        client,
                    )
            elif left > 1:
                self._updates_left[client] = left - 1

    def state_dict(self) -> dict[str, Any]:
        return {"updates_left": dict(self._updates_left)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._updates_left = {str(c): int(left) for c, left in state["updates_left"].items()}
