"""Chooses the server's momentum for each step, by the validation loss."""

from typing import Any

from fedmq_aggregator.interfaces import ModelEvaluator
from fedmq_aggregator.model.global_model import GlobalModel
from fedmq_shared.averages import ema
from fedmq_shared.tensors.layout import Weights
from fedmq_shared.tensors.packing import Array, Tensors

MOMENTA = (0.0, 0.3, 0.5, 0.65, 0.8, 0.9)
BLIND_MOMENTUM = 0.5  # for a run with no validation data
TOLERANCE = 0.01  # of the loss; within it the larger momentum wins, as it pays off later
AVERAGE_SHARE, WARM_UP_STEPS = 0.5, 5


class MomentumSearch:
    """Tries the last momentum and its two neighbours, at one forward pass each, and keeps the best.

    Each trial is scored halfway to the model's moving average. A step's own loss would count noise
    that the average removes, and so favour steps that are too short.
    """

    def __init__(self, model: GlobalModel, evaluator: ModelEvaluator) -> None:
        self._model = model
        self._evaluator = evaluator
        self._index = 0

    def choose(self, update: Array, buffers: Tensors) -> float:
        """The momentum with which to apply this aggregated update and these new buffers."""
        model = self._model
        share = AVERAGE_SHARE * min(1.0, model.version / WARM_UP_STEPS)

        def loss(index: int) -> float:
            stepped = model.optimizer.preview(model.master.vector, update, MOMENTA[index])
            trial = Weights(
                ema(model.reported.vector, stepped, share),
                model.master.buffers | buffers,
                model.master.frozen,
            )
            return -self._evaluator.score(trial).quality

        nearby = range(max(0, self._index - 1), min(self._index + 2, len(MOMENTA)))
        losses = {index: loss(index) for index in nearby}
        good = min(losses.values()) + TOLERANCE * abs(min(losses.values()))
        self._index = max((index for index in nearby if losses[index] <= good), default=0)
        return MOMENTA[self._index]

    def state_dict(self) -> dict[str, Any]:
        return {"momentum": MOMENTA[self._index]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._index = sum(momentum <= state["momentum"] for momentum in MOMENTA[1:])
