"""A client that also wants the final model, and scores it on data that it held out."""

import logging
from collections.abc import Callable

from fedmq_shared.errors import PeerError
from fedmq_shared.layout import Layout, Weights
from fedmq_shared.machine import Action, Around, Event, Finished, Received, Role, Send, Work
from fedmq_shared.messages import Appraisal, Collect, Final, Welcome
from fedmq_shared.tensors import unpack_tensors
from fedmq_shared.topics import AGGREGATOR

log = logging.getLogger("fedmq.client")


class Collector(Around):
    def __init__(self, inner: Role, layout: Layout, take: Callable[[Weights], Appraisal]) -> None:
        super().__init__(inner)
        self._layout = layout
        self._take = take

    def handle(self, event: Event, now: float) -> list[Action]:
        match event:
            case Received(_, Welcome() as welcome):
                return [Send(AGGREGATOR, Collect(welcome.run)), *self.inner.handle(event, now)]
            case Received(_, Final(payload)):
                try:
                    weights = self._layout.weights_from(unpack_tensors(payload))
                except PeerError as error:
                    log.warning("Ignored the final model: %s.", error)
                    return []
                return [Work(lambda: self._appraised(weights), 0)]
            case Finished(Appraisal() as appraisal):
                return [Send(AGGREGATOR, appraisal)]
        return self.inner.handle(event, now)

    def _appraised(self, weights: Weights) -> Appraisal:
        try:
            return self._take(weights)
        except Exception as error:  # the user's model or the disk; the run must end all the same
            log.error("Could not keep or score the final model: %s", error)
            return Appraisal(None, 0)
