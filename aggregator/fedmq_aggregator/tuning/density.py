"""Decides the density: the share of an update, or of a step, that the codec sends."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from fedmq_shared.compression.codecs import least_density
from fedmq_shared.config.settings import ServerSettings
from fedmq_shared.protocol.messages import Telemetry
from fedmq_shared.tensors.layout import Layout

TARGET_ENERGY, LATE_TARGET_ENERGY = 0.4, 0.85
EARLY_ROUNDS = 30
MIN_DENSITY, FIRST_DENSITY, MAX_DENSITY = 0.015, 0.02, 0.08
GAIN = 2.0  # of the logarithm of the density, for each unit of energy that is missing
TOP_K_DENSITY = 0.02
PRIVATE_DENSITY = 0.5  # noise hides which entries matter, so many are sent coarsely
MAX_THINNING = 4.0  # how many times fewer entries are sent while the load is over the budget


class DensityController:
    """Raises the density while updates lose too much to compression, and lowers it otherwise.

    Early updates have a few strong components. What a model still learns after that is spread
    thinly over many, so a run that goes on improving is sent more of each update.
    """

    def __init__(self) -> None:
        self.density = FIRST_DENSITY

    def choose(
        self, settings: ServerSettings, layout: Layout, congestion: float, *, takes_mean: bool
    ) -> tuple[float, float]:
        """The density of the clients' updates, and that of the model's steps."""
        if settings.epsilon:
            usual = PRIVATE_DENSITY
        elif settings.low_rank:
            usual = self.density
        else:
            usual = TOP_K_DENSITY
        usual = max(usual, least_density(layout))
        thinning = min(math.exp(2 * congestion), MAX_THINNING)
        up = (settings.density_up or usual) / thinning
        if settings.density_up is None and not takes_mean:
            up = 1.0  # the median of sparse updates is 0 nearly everywhere
        return up, (settings.density_down or usual) / thinning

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
