"""The units in which gains and costs are paid for."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from fedmq_shared.averages import ema, running_median
from fedmq_shared.protocol.messages import Telemetry

GAIN_DECAY = 0.98  # slow, since late gains are mostly noise that should not be magnified
MAX_GAIN, MAX_MEAN_GAIN = 4.0, 1.5
MAX_COST_RATIO = 100.0


def cpu_seconds(telemetry: Telemetry) -> float:
    return telemetry.cpu_share * telemetry.train_seconds


class Units:
    """Scales gains and costs so that a usual one is 1, or leaves them raw as the paper does.

    In raw units the costs dwarf the gain, and every client quits.
    """

    def __init__(self, *, relative: bool) -> None:
        self._relative = relative
        self._gain = 0.0
        self._transfer_seconds = 0.0
        self._cpu_seconds = 0.0

    def observe(self, raw_gains: Sequence[float], reports: Sequence[Telemetry]) -> None:
        """Learn what is usual from one round. Medians keep one client from moving the costs."""
        if raw_gains:
            size = statistics.fmean(map(abs, raw_gains))
            # It rises at once, or tiny first gains would send pay between its bounds for long.
            self._gain = max(ema(self._gain or size, size, GAIN_DECAY), size / MAX_MEAN_GAIN)
        transfers = [report.transfer_seconds for report in reports]
        computes = [cpu_seconds(report) for report in reports]
        self._transfer_seconds = running_median(self._transfer_seconds, transfers, MAX_COST_RATIO)
        self._cpu_seconds = running_median(self._cpu_seconds, computes, MAX_COST_RATIO)

    def gain(self, raw_gain: float) -> float:
        """ΔQ."""
        if not self._relative:
            return raw_gain
        return max(-MAX_GAIN, min(raw_gain / self._gain, MAX_GAIN)) if self._gain else 0.0

    def costs(self, report: Telemetry) -> tuple[float, float]:
        """The communication cost C and the compute cost L."""
        if self._relative:  # the logarithm keeps a device ten times slower within reach of pay
            return (
                math.log2(1 + report.transfer_seconds / max(self._transfer_seconds, 1e-6)),
                math.log2(1 + cpu_seconds(report) / max(self._cpu_seconds, 1e-6)),
            )
        megabytes = (report.bytes_up + report.bytes_down) / 1e6
        bandwidth_times_data = megabytes**2 / max(report.transfer_seconds, 1e-3)
        return min(bandwidth_times_data, 1e9), min(cpu_seconds(report), 1e9)

    def state_dict(self) -> dict[str, Any]:
        return {
            "gain": self._gain,
            "transfer_seconds": self._transfer_seconds,
            "cpu_seconds": self._cpu_seconds,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._gain = float(state["gain"])
        self._transfer_seconds = float(state["transfer_seconds"])
        self._cpu_seconds = float(state["cpu_seconds"])
