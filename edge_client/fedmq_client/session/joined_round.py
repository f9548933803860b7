"""A round that a client has joined and that is not yet settled: what it cost, and what it paid."""

from dataclasses import dataclass, field

from fedmq_client.device import DeviceStatus
from fedmq_client.policy.costs import Workload
from fedmq_client.policy.interfaces import Outcome
from fedmq_client.sources.interfaces import LocalUpdate
from fedmq_shared import payoff
from fedmq_shared.protocol.events import Finished
from fedmq_shared.protocol.messages import Announcement, Join, Receipt, Telemetry, Update


@dataclass
class JoinedRound:
    """How far the client has come with one round."""

    announcement: Announcement
    join: Join
    joined_at: float
    version: int | None = None  # known once the model is here
    workload: Workload = field(default_factory=Workload)
    bytes_down: int = 0
    fetch_seconds: float = 0.0
    update: Update | None = None

    @property
    def round(self) -> int:
        return self.announcement.round

    def report(
        self, run: bytes, work: Finished, upload_speed: float | None, status: DeviceStatus
    ) -> Update:
        """The `Update` message for the finished training."""
        assert self.version is not None
        made: LocalUpdate = work.result
        encoded = made.encoded
        # An upload cannot carry its own duration, so the last one's speed stands in.
        upload_seconds = encoded.size / upload_speed if upload_speed else self.fetch_seconds
        seconds = made.waited_seconds + work.seconds
        telemetry = Telemetry(
            self.bytes_down,
            encoded.size,
            self.fetch_seconds + upload_seconds,
            seconds,
            work.cpu_share * (work.seconds / seconds) if seconds else 0.0,
            status.memory_mib,
            status.battery,
            status.temperature,
            encoded.energy_sent,
            made.epsilon,
            made.work,
            made.loss,
        )
        bodies = encoded.form, encoded.delta, encoded.buffers, encoded.features
        return Update(
            run,
            self.round,
            self.version,
            made.examples,
            telemetry,
            *bodies,
            self.join.augmented,
            made.devices,
            encoded.mean_gradient,
        )

    def outcome(self, receipt: Receipt) -> Outcome:
        terms, costs = self.announcement.terms, (receipt.communication, receipt.compute)
        return Outcome(
            receipt.round,
            receipt.verdict == "accepted",
            receipt.gain,
            *costs,
            receipt.pay,
            receipt.pay - payoff.cost(terms.beta, terms.gamma, *costs),
            self.join.augmented,
        )
