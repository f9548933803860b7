"""Sets the codec's density by how much of their updates the clients get through."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from fedmq_shared.protocol.messages import Telemetry

TARGET_ENERGY, LATE_TARGET_ENERGY = 0.4, 0.85
EARLY_ROUNDS = 30
MIN_DENSITY, FIRST_DENSITY, MAX_DENSITY = 0.015, 0.02, 0.08
GAIN = 2.0  # of the logarithm of the density, for each unit of energy that is missing


class DensityController:
    """Raises the density while updates lose too much to compression, and lowers it otherwise.

    Early updates have a few strong components. What a model still learns after that is spread
    thinly over many, so a run that goes on improving is sent more of each update.
    """

    def __init__(self) -> None:
        self.density = FIRST_DENSITY

    def observe(self, round_: int, reports: Sequence[Telemetry], headroom: float) -> None:
        """Take a round's reports. Their median keeps one client from moving the density.

        `headroom` is the largest factor by which the density may grow towards the late target.
        """
        if kept := [report.energy_sent for report in reports if report.energy_sent is not None]:
            energy = statistics.median_low(kept)
            factor = math.exp(GAIN * (TARGET_ENERGY - energy))
            if round_ > EARLY_ROUNDS:
                factor = max(factor, min(math.exp(GAIN * (LATE_TARGET_ENERGY - energy)), headroom))
            self.density = min(max(self.density * factor, MIN_DENSITY), MAX_DENSITY)

    def state_dict(self) -> dict[str, Any]:
        return {"density": self.density}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.density = float(state["density"])
