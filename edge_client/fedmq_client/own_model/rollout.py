"""Which of the run's models a device predicts with: each new one must do as well as the last."""

import logging
from typing import Protocol

import numpy as np

from fedmq_client.own_model.learner import Learner
from fedmq_shared import anomaly
from fedmq_shared.dataset import Dataset
from fedmq_shared.protocol.messages import InUse
from fedmq_shared.tensors.layout import Weights
from fedmq_shared.tensors.packing import Array

log = logging.getLogger("fedmq.client")

MAX_EXAMPLES = 1024  # on which two models are compared


class Deployment(Protocol):
    """The model that a device predicts with."""

    @property
    def report(self) -> InUse | None:
        """None until there is one."""

    def outputs(self, data: Dataset) -> Array | None:
        """What it gives for these examples, in the run's units. None if it has another task."""

    def install(self, weights: Weights, threshold: float | None, run: bytes, round_: int) -> None:
        """Replace it, and its threshold, in one step."""


def offer(
    deployment: Deployment,
    learner: Learner,
    weights: Weights,
    run: bytes,
    round_: int,
    *,
    is_settled: bool = False,
) -> None:
    """Put the model of a round into use, unless it is worse here. The caller holds the learner.

    A settled classifier wins a tie in accuracy: the least loss of many on a few examples is luck.
    """
    data = learner.held_out or learner.training
    assert data
    if len(data) > MAX_EXAMPLES:
        data = data.subset(np.arange(MAX_EXAMPLES) * len(data) // MAX_EXAMPLES)
    try:
        errors = _errors(learner.trainer.outputs(weights, data), data)
        in_use = deployment.outputs(data)
        compared = errors[:1] if is_settled and data.has_class_labels else errors
        if np.isinf(errors).any() or (in_use is not None and compared > _errors(in_use, data)):
            log.info("The model of round %d does worse here, and is not put into use.", round_)
            return
        deployment.install(weights, anomaly.threshold([learner.histogram(weights)]), run, round_)
    except Exception as error:  # the user's model or the disk; the round must go on all the same
        log.error("Could not put the model of round %d into use: %s", round_, error)
    else:
        log.info("Predicting with the model of round %d.", round_)


def _errors(outputs: Array, data: Dataset) -> tuple[float, float]:
    """The share of wrong classes and the cross-entropy; or else 0 and the mean squared error."""
    rows = np.arange(len(data))
    outputs, labels = outputs.reshape(len(data), -1).astype(float), data.batch(rows)[1]
    if not np.isfinite(outputs).all():
        return np.inf, np.inf
    if not data.has_class_labels:
        return 0.0, float(np.square(outputs - labels.reshape(len(data), -1)).mean())
    losses = np.logaddexp.reduce(outputs, 1) - outputs[rows, labels]
    return float((outputs.argmax(1) != labels).mean()), float(losses.mean())
