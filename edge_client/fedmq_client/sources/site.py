"""Updates from a site's local rounds, which the aggregator of the same process runs."""

from collections.abc import Callable

from fedmq_client.interfaces import TrainResult
from fedmq_client.jobs import Job
from fedmq_client.model.local_model import LocalModel
from fedmq_client.sources.interfaces import Assignment, LocalUpdate, Prospects
from fedmq_shared.errors import FedmqError, InputError
from fedmq_shared.handoffs import Ended, Fetched, Finishing, Paid, Pooled, Scored
from fedmq_shared.protocol.events import Posted, Work
from fedmq_shared.protocol.messages import (
    DP_SGD,
    SITE,
    Announcement,
    EvalResult,
    Receipt,
    Welcome,
)
from fedmq_shared.tensors.layout import Layout, Weights


class NoDeviceTrained(FedmqError):
    """None of a site's devices sent an update for the round above."""


class SiteSource:
    """An `UpdateSource` that hands each round down to the site's devices, and their pay too.

    `in_flight` is an update that an earlier process may have sent. The root counts it once.
    """

    capabilities: tuple[str, ...] = (SITE, DP_SGD)
    spent_epsilon = None
    least_work = 1.0
    is_private = False  # its devices keep their own budgets

    def __init__(
        self,
        name: str,
        layout: Layout,
        origin: Weights,
        examples: int,
        in_flight: Pooled | None,
        post_down: Callable[[Posted], None],
    ) -> None:
        self.layout = layout
        self.examples = examples
        self.wants_final_model = False
        self._name = name
        self._origin = origin
        self._in_flight = in_flight
        self._post_down = post_down
        self._final: Weights | None = None

    def initial_weights(self, seed: int) -> Weights:
        return self._origin

    def enter(self, welcome: Welcome, model: LocalModel) -> tuple[Announcement, int, Work] | None:
        if not welcome.rounds:
            raise InputError("A site needs a run that ends. Give the root a number of --rounds.")
        self._model, pooled = model, self._in_flight
        if pooled is None:
            return None
        return pooled.announcement, pooled.version, self.take(pooled)

    def hear(self, announcement: Announcement) -> None:
        if announcement.phase == "finished":
            total = dict(announcement.site_pay).get(self._name)
            self._post_down(Posted(Ended(total, self._final)))

    def prospects(self, announcement: Announcement, rounds_left: int) -> Prospects:
        return Prospects()

    def train(self, assignment: Assignment, rounds_left: int) -> None:
        weights = assignment.weights.copy()
        self._post_down(Posted(Fetched(assignment.announcement, assignment.version, weights)))

    def score(self, weights: Weights, round_: int) -> EvalResult:
        raise RuntimeError("a site's scores come with its updates")

    def finish(self, weights: Weights, origin: Weights | None) -> None:
        self._final = weights
        self._post_down(Posted(Finishing(self._final)))

    def take(self, posted: object) -> Work:
        match posted:
            case Pooled():
                self.examples, self.wants_final_model = posted.examples, posted.wants_final
                return Work(lambda: self._encoded(posted), 0, Job.TRAIN)
            case Scored(result):
                return Work(lambda: result, 0, Job.FINISH)
        return Work(lambda: NoDeviceTrained("no device sent an update"), 0, Job.TRAIN)

    def settle(self, round_: int, receipt: Receipt | None) -> None:
        self._post_down(Posted(Paid(round_, receipt)))

    def _encoded(self, pooled: Pooled) -> LocalUpdate:
        result = TrainResult(pooled.change.vector, pooled.change.buffers, {})
        encoded = self._model.encoded(result, pooled.announcement.density)
        return LocalUpdate(
            encoded,
            pooled.examples,
            pooled.evaluation,
            pooled.epsilon,
            pooled.devices,
            waited_seconds=pooled.seconds,
        )
