"""Decides the density: the share of an update, or of a step, that the codec sends."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedmq_aggregator.tuning.progress import Progress
from fedmq_shared.config.settings import ServerSettings
from fedmq_shared.protocol.messages import Telemetry
from fedmq_shared.tensors.layout import Layout

FIRST_AIM, LAST_AIM = 0.25, 0.75  # shares of an update's energy that should get through
LAST_LEAD, FIRST_LEAD = -0.1, 0.25  # of the pace over the loss left, at which those aims hold
MIN_DENSITY, FIRST_DENSITY, MAX_DENSITY = 0.015, 0.02, 0.12
MIN_ENTRIES = 1600  # of a step; control messages would outweigh fewer
GAIN = 2.0  # of the logarithm of the density, for each unit of energy that is missing
FLEET_UPLOAD, LEAST_UPLOAD = 5, 0.5  # of all clients and of one, over the size of a step
TOP_K_DENSITY = 0.02
MUON_DENSITY = 2.5  # times the usual, since its steps give weak components as much as strong ones
PRIVATE_DENSITY = 0.5  # noise hides which entries matter, so many are sent coarsely
MAX_THINNING = 4.0  # how many times fewer entries are sent while the load is over the budget


class DensityController:
    """Steers the density so that updates keep a share of their energy, which grows over a run.

    Early updates have a few strong components. What a model still learns after that is spread
    thinly over many. So the share rises as the run stalls, and sooner if much loss is left.
    """

    def __init__(self) -> None:
        self.density = FIRST_DENSITY

    def choose(
        self,
        settings: ServerSettings,
        layout: Layout,
        congestion: float,
        clients: int,
        *,
        takes_mean: bool,
    ) -> tuple[float, float]:
        """The density of the clients' updates, and that of the model's steps."""
        share = 1.0
        if settings.epsilon:
            down = PRIVATE_DENSITY
        elif settings.low_rank:
            down = self.density
            # What updates lose partly cancels in their mean. What a step loses, every client lacks.
            share = min(max(FLEET_UPLOAD / max(1, clients), LEAST_UPLOAD), 1.0)
        else:
            down = TOP_K_DENSITY
        down = max(down, MIN_ENTRIES / layout.size)
        if settings.optimizer == "muon" and not settings.epsilon:
            down *= MUON_DENSITY
        up, down = min(1.0, share * down), min(1.0, down)
        thinning = min(math.exp(2 * congestion), MAX_THINNING)
        up = (settings.density_up or up) / thinning
        if settings.density_up is None and not takes_mean:
            up = 1.0  # the median of sparse updates is 0 nearly everywhere
        return up, (settings.density_down or down) / thinning

    def observe(self, progress: Progress, reports: Sequence[Telemetry], headroom: float) -> None:
        """Take a round's reports. Their median keeps one client from moving the density.

        `headroom` is the largest factor by which it may grow past what the first aim needs.
        """
        if kept := [report.energy_sent for report in reports if report.energy_sent is not None]:
            lead = progress.pace - progress.loss_left
            aims = FIRST_AIM, float(np.interp(lead, (LAST_LEAD, FIRST_LEAD), (LAST_AIM, FIRST_AIM)))
            least, wanted = (math.exp(GAIN * (aim - statistics.median_low(kept))) for aim in aims)
            factor = max(least, min(wanted, headroom))
            self.density = min(max(self.density * factor, MIN_DENSITY), MAX_DENSITY)

    def state_dict(self) -> dict[str, Any]:
        return {"density": self.density}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.density = float(state["density"])
