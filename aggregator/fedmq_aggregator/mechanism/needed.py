"""Finds the slow clients that are worth waiting for."""

import logging
from collections.abc import Sequence
from typing import Any

from fedmq_aggregator.records import Entry
from fedmq_shared.config.settings import ServerSettings

log = logging.getLogger("fedmq")

NEEDED_GAIN = 2.0  # of ΔQ, where a usual update has 1
PATIENCE = 20  # updates; while rounds wait, the model knows its data, so large gains come seldom
FAR_BEHIND = 5  # steps; a client this late adds too little to teach a class by itself


def can_find_needed(settings: ServerSettings) -> bool:
    """Whether the wait is ours to choose, and ΔQ shows what a client's data is worth."""
    has_gains = settings.valuation != "off" and settings.units == "relative"
    return has_gains and settings.mode == "async" and settings.quorum is None


class NeededClients:
    """Slow clients whose data the model lacks.

    A late update is weighed down, and is seldom worth much. One that still gains twice the
    usual suggests that the model has been missing its data, as with the sole owner of a class.
    """

    def __init__(self) -> None:
        self._updates_left: dict[str, int] = {}
        self._has_warned = False

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self._updates_left)

    def observe(self, entries: Sequence[Entry], deadline: float) -> None:
        """Take a round's entries. A client that cannot meet the deadline is not waited for."""
        for entry in entries:
            had = self._updates_left.pop(entry.client, 0)
            shows_need = entry.gain >= NEEDED_GAIN and (had or entry.staleness)
            left = PATIENCE if shows_need else had - 1
            if left > 0 and entry.train_seconds + entry.transfer_seconds <= deadline:
                self._updates_left[entry.client] = left
                if not had:
                    log.warning(
                        "Rounds now wait for %s: it is slow, but its late update helped far more "
                        "than most. To go on without it, set --quorum 0.75.",
                        entry.client,
                    )
            elif had:
                log.warning("Rounds no longer wait for %s.", entry.client)

    def warn_of_late(self, entries: Sequence[Entry], waited_for: frozenset[str]) -> None:
        behind = (entry for entry in entries if entry.staleness >= FAR_BEHIND)
        late = next((entry for entry in behind if entry.client not in waited_for), None)
        if late and not self._has_warned:
            self._has_warned = True
            log.warning(
                "An update from %s came %d rounds late, as rounds are not waiting for it. "
                "If a class that only it holds is not being learned, use --mode sync, with a "
                "--deadline that it can meet.",
                late.client,
                late.staleness,
            )

    def state_dict(self) -> dict[str, Any]:
        return {"updates_left": dict(self._updates_left)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._updates_left = {str(c): int(left) for c, left in state["updates_left"].items()}
