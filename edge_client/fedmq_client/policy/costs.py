"""Measures what a round costs this device, and fits its work to the round's time limit."""

import math
from typing import Any, NamedTuple

from fedmq_shared.averages import ema
from fedmq_shared.protocol.messages import Telemetry

TRIAL_ROUNDS = 4  # a first join does this many rounds' work, divided by the rounds that are left
MIN_DENSITY_SHARE = 0.25
USUAL_DECAY = 0.97  # a busy spell or a weak link that lasts becomes usual
MIN_ROUND_TRIP = 0.02  # seconds; shorter times say more of the scheduler than of the link


class Workload(NamedTuple):
    """How much of a round a device would do, and how long that should take."""

    work: float = 1.0  # the share of a full round's steps
    density_share: float = 1.0  # of the round's density
    size: int = 0  # in bytes, both ways
    transfer_seconds: float = 0.0
    train_seconds: float = 0.0
    load: float = 0.0  # that the device is under
    least_work: float = 1.0  # such as one step
    slowdown: float = 1.0  # how many times longer than usual a full round would take
    full_steps: float = 1.0  # of a full round, which change with its epochs and the device's data

    def shortened(self, share: float) -> "Workload":
        """The same with this share of its steps, or as few as it can take."""
        work = min(self.work, max(self.least_work, share * self.work))
        return self._replace(work=work, train_seconds=self.train_seconds * work / self.work)


class CostMeter:
    """Scales the times of the last join by the load and the link's round trip as they are now."""

    def __init__(self) -> None:
        self.round_trip = MIN_ROUND_TRIP
        """From the device's latest choice to the aggregator's answer."""
        self.size_factor = 1.0
        """The bytes that its last join moved, over the estimate of them."""
        self._step_seconds: float | None = None  # on an idle device
        self._seconds_per_byte = 0.0  # on a link with no delay to speak of
        self._usual_load = self._usual_lag = math.inf

    @property
    def link_speed(self) -> float | None:
        """In bytes a second; None until the first join."""
        seconds = self.transfer_seconds(1)
        return 1 / seconds if seconds else None

    def transfer_seconds(self, size: int) -> float:
        return size * self._seconds_per_byte * self._lag

    def observe(self, report: Telemetry, expected: Workload) -> None:
        steps = report.work * expected.full_steps
        self._step_seconds = report.train_seconds / steps / max(1.0, expected.load)
        size = report.bytes_down + report.bytes_up
        self.size_factor = size / expected.size if expected.size else 1.0
        self.observe_transfer(size, report.transfer_seconds)

    def observe_transfer(self, size: int, seconds: float) -> None:
        self._seconds_per_byte = seconds / max(1, size) / self._lag

    def workload(
        self, size: int, load: float, time_limit: float | None, least_work: float, rounds_left: int
    ) -> Workload:
        """What to do in a round that would move `size` bytes. With no limit, all of it."""
        steps = 1 / least_work
        if self._step_seconds is None:  # a short trial, as the device may be very slow
            trial = min(1.0, max(least_work, TRIAL_ROUNDS / rounds_left))
            return Workload(trial if time_limit else 1.0, size=size, load=load, full_steps=steps)
        transfer, training = (
            self.transfer_seconds(size),
            steps * self._step_seconds * max(1.0, load),
        )
        slowdown = self._slowdown(transfer, training, max(1.0, load))
        full = Workload(1.0, 1.0, size, transfer, training, load, least_work, slowdown, steps)
        if not time_limit or transfer + training <= time_limit:
            return full
        # Each may take half of the time, and whatever the other leaves.
        for_transfer = time_limit - min(training, time_limit / 2)
        for_training = time_limit - min(transfer, time_limit / 2)
        density_share = min(1.0, max(MIN_DENSITY_SHARE, for_transfer / (transfer + 1e-9)))
        fitted = full.shortened(for_training / (training + 1e-9))
        return fitted._replace(density_share=density_share)

    def state_dict(self) -> dict[str, Any]:
        return {
            "round_trip": self.round_trip,
            "size_factor": self.size_factor,
            "step_seconds": self._step_seconds,
            "seconds_per_byte": self._seconds_per_byte,
            "usual": [self._usual_load, self._usual_lag],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.round_trip, self.size_factor = state["round_trip"], state["size_factor"]
        self._step_seconds = state.get("step_seconds")  # if absent, the next join measures it
        self._seconds_per_byte = state["seconds_per_byte"]
        self._usual_load, self._usual_lag = state["usual"]

    @property
    def _lag(self) -> float:
        """TCP's speed falls with the round trip, and with the root of the loss that comes along."""
        return math.pow(max(1.0, self.round_trip / MIN_ROUND_TRIP), 1.5)

    def _slowdown(self, transfer: float, training: float, load: float) -> float:
        self._usual_load = min(load, ema(self._usual_load, load, USUAL_DECAY))
        self._usual_lag = min(self._lag, ema(self._usual_lag, self._lag, USUAL_DECAY))
        usual = transfer * self._usual_lag / self._lag + training * self._usual_load / load
        return (transfer + training) / usual if usual else 1.0
