"""Takes a run's models for a device that predicts, and has too few labels to train."""

import logging
import math
from collections.abc import Callable

from fedmq_client.joining.schema import check_run
from fedmq_client.model.replica import Replica
from fedmq_client.own_model.rollout import Deployment
from fedmq_client.policy.controller import ParticipationController
from fedmq_shared.errors import FedmqError
from fedmq_shared.protocol.events import (
    Action,
    Connected,
    Event,
    Finished,
    Meter,
    Received,
    Send,
    Work,
)
from fedmq_shared.protocol.messages import Announcement, Fetch, Model
from fedmq_shared.protocol.topics import AGGREGATOR
from fedmq_shared.tensors.layout import Layout
from fedmq_shared.tensors.packing import unpack_tensors

log = logging.getLogger("fedmq.client")

LOOK_SECONDS = 3.0
PAUSE_FACTOR = 50  # a look at the data is followed by a pause this many times as long


class Onlooker:
    """Is no member of the run, and is done once it `can_train`.

    With no labels to judge a model by, it goes by the run's own score, and takes the model at rest.
    """

    def __init__(
        self,
        run: bytes,
        layout: Layout,
        deployment: Deployment,
        controller: ParticipationController,
        can_train: Callable[[], bool],
    ) -> None:
        self.meter = Meter()
        self.wake_at = 0.0
        self.done = False
        self._run, self._replica = run, Replica(layout)
        self._deployment = deployment
        self._dense_bytes = layout.dense_bytes
        self._controller, self._can_train = controller, can_train
        self._news: Announcement | None = None
        self._best = -math.inf

    def handle(self, event: Event, now: float) -> list[Action]:
        actions: list[Action] = []
        match event:
            case Received(_, Announcement() as news):
                check_run(news.run, self._run)
                last = self._news or news
                if (news.epoch, news.round) >= (last.epoch, last.round):
                    self._news = news
                    actions += self._request()
            case Connected():
                actions += self._request()
            case Received(_, Model() as model) if self._news:
                self._take(model, self._news)
            case Finished(result, seconds):
                self.done = result is True
                self.wake_at = now + max(LOOK_SECONDS, PAUSE_FACTOR * seconds)
        if now >= self.wake_at:
            self.wake_at = math.inf
            actions.append(Work(self._can_train, 0))
        return actions

    def _request(self) -> list[Action]:
        news, replica = self._news, self._replica
        if not news or news.version <= (replica.version or 0):
            return []
        is_wanted = news.phase == "resting" or (
            news.phase == "open" and news.accuracy >= self._best
        )
        size = 0 if replica.version else self._dense_bytes
        if not is_wanted or self._controller.limit_reached(self.meter.total, size):
            return []
        return [Send(AGGREGATOR, Fetch(replica.version, replica.frozen_digest))]

    def _take(self, model: Model, news: Announcement) -> None:
        if model.version <= (self._replica.version or 0):  # a repeat, or a replay
            return
        try:
            if model.frozen:
                frozen = unpack_tensors(model.frozen)
                self._replica.hold_frozen({name: each.copy() for name, each in frozen.items()})
            weights = self._replica.advance(model)
            self._deployment.install(weights, None, self._run, news.round - 1)
        except FedmqError as error:
            log.warning("Could not put the run's model into use: %s", error)
        else:
            self._best = news.accuracy
            self._controller.save()
            log.info("Predicting with the model of round %d.", news.round - 1)
