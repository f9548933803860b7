"""Tells from the validation scores whether the model still learns, and whether it overfits."""

import math
from typing import Any

from fedmq_aggregator.interfaces import Score

PATIENCE = 10  # steps
MIN_LOSS_GAIN = 0.01  # as a share of the loss
PACE_DECAY = 0.9
OVERFIT_RISE, OVERFIT_STEPS = 0.1, 3  # the loss is this far over its least, for so many steps
LEAST_NEED, FULL_NEED = 0.5, 0.9  # shares of the work that the fleet could do in a round
MUCH_LOSS_LEFT = 1 / 3
MIN_JOINERS = 2  # or a small fleet would leave rounds empty


class Progress:
    """The best loss and accuracy so far, and how long ago either improved."""

    def __init__(self) -> None:
        self.pace = 1.0
        """It fades from 1 with each round that is not seen to take the loss to a clear new low."""
        self._first_loss = self._least_loss = math.inf
        self._best_accuracy = -math.inf
        self._steps_without_gain = 0
        self._steps_overfitting = 0

    @property
    def has_overfitted(self) -> bool:
        """Whether the loss has ever stayed well over its least value."""
        return self._steps_overfitting >= OVERFIT_STEPS

    @property
    def is_learning(self) -> bool:
        """Whether the loss or the accuracy has improved of late."""
        return self._steps_without_gain < PATIENCE

    @property
    def loss_left(self) -> float:
        """The least loss, as a share of the first. It stays high where a job is hard."""
        is_known = 0 < self._first_loss < math.inf
        return max(0.0, self._least_loss / self._first_loss) if is_known else 0.0

    def work_needed(self, clients: int, *, is_late: bool) -> float:
        """The share of the work on offer that the next round should get.

        A sample of the fleet will do, except while every step gains, or while a model that is
        still learning has few rounds or much of its loss left.
        """
        is_behind = is_late or self.loss_left > MUCH_LOSS_LEFT
        is_urgent = self.pace == 1 or (is_behind and self.is_learning)
        return min(max(FULL_NEED if is_urgent else LEAST_NEED, MIN_JOINERS / clients), 1.0)

    def slow_down(self) -> None:
        self.pace *= PACE_DECAY

    def observe(self, score: Score) -> None:
        loss, accuracy = -score.quality, score.balanced or score.accuracy
        if self._least_loss == math.inf:
            self._first_loss = loss
        has_fallen = loss + MIN_LOSS_GAIN * abs(loss) < self._least_loss
        if not has_fallen:
            self.slow_down()
        has_gained = has_fallen or accuracy > self._best_accuracy
        self._steps_without_gain = 0 if has_gained else self._steps_without_gain + 1
        self._least_loss = loss if has_fallen else self._least_loss
        self._best_accuracy = max(self._best_accuracy, accuracy)
        is_over = self.has_overfitted or loss - OVERFIT_RISE * abs(loss) > self._least_loss
        self._steps_overfitting = self._steps_overfitting + 1 if is_over else 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_overfitting": self._steps_overfitting,
            "pace": self.pace,
            "first_loss": self._first_loss,
            "least_loss": self._least_loss,
            "best_accuracy": self._best_accuracy,
            "steps_without_gain": self._steps_without_gain,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps_overfitting = int(state["steps_overfitting"])
        self.pace = float(state.get("pace", 1.0))  # formats 1 and 2 have neither
        self._first_loss = float(state.get("first_loss", math.inf))
        self._least_loss = float(state["least_loss"])
        self._best_accuracy = float(state["best_accuracy"])
        self._steps_without_gain = int(state["steps_without_gain"])
