"""A device's trainer and its data: what is trained on, and what is held out."""

import logging
import threading
from collections.abc import Callable

import numpy as np

from fedmq_client.interfaces import Trainer
from fedmq_shared import anomaly
from fedmq_shared.data.disclosure import MIN_ROWS
from fedmq_shared.data.forecast import last_value_r_squared
from fedmq_shared.dataset import Dataset, Unlabelled
from fedmq_shared.protocol.messages import EvalResult
from fedmq_shared.schema import Schema
from fedmq_shared.tensors.layout import Weights

log = logging.getLogger("fedmq.client")

BLOCKS = 5
LOSS_SAMPLE = 64


def hold_out(
    data: Dataset, share: float, overlap: int = 0, blocks: int = BLOCKS
) -> tuple[Dataset, Dataset | None]:
    """Split a device's data into training and held-out parts.

    Where data may grow, each row's draw decides. Other data is cut into `blocks`, and the last
    `share` of each is held out. Windows overlap, so the `overlap` examples on either side of a
    held-out run go into neither part.
    """
    if data.draws is not None:
        near, held = (data.draws < share).T
    else:
        held = np.arange(len(data)) * blocks % len(data) >= (1 - share) * len(data)
        near = np.convolve(held, np.ones(2 * overlap + 1))[overlap : overlap + len(data)] > 0
    if near.all() or not near.any():
        return data, None
    return data.subset(np.flatnonzero(~near)), data.subset(np.flatnonzero(held)) or None


class Learner:
    """Keeps a trainer on the right examples, and scores models on the rest.

    `share` is the owner's holdout, which outranks the run's. `grown` gives all of the device's
    examples if they have changed.
    """

    def __init__(
        self,
        trainer: Trainer,
        data: Dataset | None = None,
        *,
        share: float | None = None,
        overlap: int = 0,
        blocks: int = BLOCKS,
        grown: Callable[[], Dataset | None] = lambda: None,
        schema: Schema | None = None,
    ) -> None:
        self.trainer = trainer
        self.training = data
        self.held_out: Dataset | None = None
        self.in_use = threading.Lock()
        self.data = data
        self._overlap, self._blocks = overlap, blocks
        self._grown = grown
        self._schema = schema
        self._share = 0.0
        self._is_split = False
        self._avoids_repeats = False
        if share is not None:
            self.hold_out(share)
            self._is_split = True

    def hold_out(self, share: float) -> None:
        """Set a share of the data aside, unless some already is."""
        if self.data and share and not self._is_split:
            self._is_split, self._share = True, share
            self.training, self.held_out = hold_out(self.data, share, self._overlap, self._blocks)
            self._train_on(self.training)

    def avoid_repeats(self) -> None:
        """From now on train on each row in one example at most, as a privacy budget requires."""
        was_avoiding, self._avoids_repeats = self._avoids_repeats, True
        if self.training and not was_avoiding and (repeats := self.training.repeats().sum()):
            self._train_on(self.training)
            text = "Under a privacy budget, %d of %d examples are left out, as they repeat a row."
            log.info(text, repeats, len(self.training))

    def _train_on(self, data: Dataset) -> None:
        self.trainer.use(data.without_repeats() if self._avoids_repeats else data)

    def refresh(self) -> None:
        """Take in new examples. Each goes to the part that its rows' draws put it in."""
        if (data := self.grown()) is not None:
            self.use(data)

    def grown(self) -> Dataset | None:
        """All of the device's examples, if they have changed."""
        data = self._grown()
        self.data = data or self.data
        return data

    def use(self, data: Dataset) -> None:
        """Train and score on these of the device's examples."""
        training, held_out = self.split(data)
        if not training.repeats().all():
            self.training, self.held_out = training, held_out
            self._train_on(training)

    def split(self, data: Dataset) -> tuple[Dataset, Dataset | None]:
        return hold_out(data, self._share) if self._share else (data, None)

    def histogram(self, weights: Weights) -> tuple[int, ...]:
        """Of a detector's scores on the training data; empty for any other model."""
        if not isinstance(data := self.training, Unlabelled):
            return ()
        return anomaly.histogram(anomaly.anomaly_scores(self.trainer.outputs(weights, data), data))

    def test_on(self, data: Dataset) -> None:
        """Score models on the owner's own test data. Nothing else is then held out."""
        assert self.training and self.held_out is None
        self.trainer.use(data)  # which refuses data that does not fit the model
        self._train_on(self.training)
        self.held_out, self._is_split = data, True

    def sample_loss(self, weights: Weights, rng: np.random.Generator) -> float | None:
        """The mean loss on some training examples; None if it has none, or could show a label."""
        if not (data := self.training) or len(data) < MIN_ROWS:
            return None
        sample = data.subset(np.sort(rng.permutation(len(data))[:LOSS_SAMPLE]))
        loss = self.trainer.evaluate(weights, sample).loss
        return loss if abs(loss) < 1e30 else None

    def score(self, weights: Weights, round_: int = 0) -> EvalResult:
        if (data := self.held_out) is None:
            return EvalResult(None, 0, round_)
        is_measured = data.is_regression and data.has_plain_labels
        if is_measured and len(data) < MIN_ROWS:  # even R² and the loss would show the labels
            return EvalResult(None, 0, round_)
        score, loss = self.trainer.evaluate(weights, data)
        if np.isnan(score):  # by a metric whose code this device lacks
            return EvalResult(None, len(data), round_, loss)
        moments = (float(data.labels.mean()), float(data.labels.var())) if is_measured else None
        is_usable = moments is not None and np.isfinite(moments).all() and score <= 1
        result = EvalResult(score, len(data), round_, loss, moments if is_usable else None)
        if self._schema is None:
            return result
        return result._replace(last_value=last_value_r_squared(self._schema, data))
