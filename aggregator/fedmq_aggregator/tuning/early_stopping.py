"""Early stopping, as a callback."""

import logging
import math
from typing import Any

from fedmq_aggregator.interfaces import RoundReport

log = logging.getLogger("fedmq")


class EarlyStopping:
    """Ends the run once `patience` rounds with updates have brought no better accuracy."""

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._best = -math.inf
        self._rounds_since = 0

    def on_round_end(self, report: RoundReport) -> bool:
        if report.accuracy is None or not report.pay:
            return False
        self._rounds_since = 0 if report.accuracy > self._best else self._rounds_since + 1
        self._best = max(self._best, report.accuracy)
        if is_over := self._rounds_since >= self._patience:
            log.info("Stopping early: %d rounds have brought no improvement.", self._rounds_since)
        return is_over

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "rounds_since": self._rounds_since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._rounds_since = float(state["best"]), int(state["rounds_since"])
