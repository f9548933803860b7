"""The end of a run on a device: it makes the final model its own, keeps it and scores it."""

import logging
from collections.abc import Callable

import numpy as np

from fedmq_client.own_model.learner import Learner
from fedmq_client.own_model.personal import LocalLayers, trained_alone
from fedmq_shared import anomaly
from fedmq_shared.averages import ema
from fedmq_shared.dataset import Unlabelled
from fedmq_shared.protocol.messages import Announcement, EvalResult, Welcome
from fedmq_shared.tensors.layout import Weights

log = logging.getLogger("fedmq.client")

Keep = Callable[[Weights, float | None, bytes], None]
"""Takes the device's model, a detector's threshold on the device's data, and the run's id."""


class FinalModel:
    """What a device does with the final model of one run."""

    def __init__(
        self, learner: Learner, welcome: Welcome, layers: LocalLayers, keep: Keep | None
    ) -> None:
        self._learner = learner
        self._welcome = welcome
        self._layers = layers
        self._keep = keep
        self._first_rate = 0.0
        self._epochs = 0.0  # the mean of the rounds heard of
        self._last: Announcement | None = None

    @property
    def is_needed(self) -> bool:
        """Whether the device keeps it, or the run needs it scored."""
        learner = self._learner
        reports = learner.held_out or isinstance(learner.training, Unlabelled)
        return bool(self._keep or reports)

    def observe(self, announcement: Announcement) -> None:
        """Note a round's learning rate and epochs, for training on alike."""
        epochs = announcement.applied_to(self._welcome.config).epochs
        if not self._last or announcement.round != self._last.round:
            self._epochs = ema(self._epochs or epochs, epochs, 1 - 1 / announcement.round)
        self._last = announcement
        self._first_rate = max(self._first_rate, announcement.learning_rate)

    def take(self, weights: Weights, origin: Weights | None, *, may_report: bool) -> EvalResult:
        """Returns the answer for the aggregator, which is empty unless it `may_report`."""
        try:
            with self._learner.in_use:
                result = self._finish(weights, origin)
        except Exception as error:  # the user's model or the disk; the run must end all the same
            log.error("Could not keep or score the final model: %s", error)
        else:
            if result.accuracy is not None:
                text = "The final model scores %.3f on %d examples here."
                log.info(text, result.accuracy, result.examples)
            if may_report:
                return result
        return EvalResult(None, 0)

    def _finish(self, weights: Weights, origin: Weights | None) -> EvalResult:
        learner, config = self._learner, self._welcome.config
        trainer, rng = learner.trainer, np.random.default_rng(self._welcome.seed)
        result, own = learner.score(weights), self._layers.applied_to(weights)
        result = result._replace(anomaly_scores=learner.histogram(weights))
        if config.fine_tune and self._last:
            tuning = config._replace(epochs=config.fine_tune, max_steps=None)
            own = trained_alone(trainer, own, tuning, [self._last.learning_rate], rng)
        if self._keep:
            self._keep(own, anomaly.threshold([result.anomaly_scores]), self._welcome.run)
        if origin and self._last and learner.held_out:
            rates = np.linspace(self._first_rate, self._last.learning_rate, self._last.round)
            alike = config._replace(epochs=self._epochs)
            alone = trained_alone(trainer, origin, alike, rates, rng)
            personal, by_itself = (learner.score(each).accuracy for each in (own, alone))
            result = result._replace(personal=personal, alone=by_itself)
        return result
