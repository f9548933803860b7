"""The `Trainer` of a client with PyTorch."""

import numpy as np
import torch

from fedmq_client.interfaces import Evaluation, TrainRequest
from fedmq_client.torch.backend import TorchBackend
from fedmq_client.torch.fedfa import FedFA
from fedmq_client.training.fedfa import FeatureStatistics
from fedmq_client.training.loop import LocalTrainer
from fedmq_shared.dataset import Dataset
from fedmq_shared.errors import InputError
from fedmq_shared.protocol.messages import TrainConfig
from fedmq_shared.tensors.layout import Weights
from fedmq_shared.tensors.packing import Array
from fedmq_shared.torch.datasets import evaluation_batches, read_batch
from fedmq_shared.torch.fedfa.stages import Stage, stages_of
from fedmq_shared.torch.metrics import score
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.nested import concatenate, main_output
from fedmq_shared.torch.notices import warn_once
from fedmq_shared.torch.task import Task


class TorchTrainer(LocalTrainer):
    """Trains and scores a task's model on one device's data."""

    engine = "PyTorch"

    def __init__(self, task: Task, data: Dataset, device: str) -> None:
        super().__init__()
        self._task = task
        self._network = TorchModel(task, 0, device, data)
        self._data = self._network.usable_part(data)
        self._stages: dict[tuple[str, ...], list[Stage]] = {}
        self.layout = self._network.layout
        self.class_counts = self._data.class_counts

    @property
    def can_augment(self) -> bool:
        return bool(self._stages_at(()))

    def use(self, data: Dataset) -> None:
        self._network.check_fits(data)  # the rest of the data may be held out, to be scored
        self._data = self._network.usable_part(data)
        self.class_counts = self._data.class_counts

    @torch.no_grad()
    def count_classes(self) -> int:
        """How many classes the model tells apart."""
        self._network.module.eval()
        inputs, labels = read_batch(self._data, np.zeros(2, int))
        outputs = main_output(self._network.outputs(inputs))
        return outputs.shape[self._network.class_axis(outputs, labels)] if outputs.ndim > 1 else 1

    def check_private(self) -> None:
        check_private(self._network, self._data)

    def initial_weights(self, seed: int) -> Weights:
        return TorchModel(self._task, seed, "cpu", self._data).read()

    def evaluate(self, weights: Weights, data: Dataset) -> Evaluation:
        self._network.load(weights)
        scored = score(self._network, data)
        return Evaluation(scored.accuracy, -scored.quality)

    @torch.no_grad()
    def outputs(self, weights: Weights, data: Dataset) -> Array:
        network = self._network
        network.load(weights)
        network.module.eval()
        inputs = (read_batch(data, r)[0] for r in evaluation_batches(data, np.arange(len(data))))
        parts = [main_output(network.outputs(batch)).cpu() for batch in inputs]
        outputs: Array = concatenate(parts, lambda _: 0).numpy()
        return outputs

    def _stage_channels(self, config: TrainConfig) -> list[int]:
        return [stage.channels for stage in self._stages_at(config.augment_layers)]

    def _backend(self, request: TrainRequest, fedfa: FeatureStatistics | None) -> TorchBackend:
        self._warn_of_unused_settings(request.config)
        if not fedfa:
            return TorchBackend(self._network, self._data, request, None)
        stages = self._stages_at(request.config.augment_layers)
        has_own_step = self._task.step is not None
        hooks = FedFA(self._network.module, stages, fedfa, request, in_backward=has_own_step)
        return TorchBackend(self._network, self._data, request, hooks)

    def _warn_of_unused_settings(self, config: TrainConfig) -> None:
        task = self._task
        if task.own_optimizer and config.momentum:
            warn_once(
                f"Task's optimizer replaces SGD, so momentum={config.momentum:g} and gradient "
                "clipping do not apply. Set momentum=0 to silence this."
            )
        if task.has_own_training and config.optimizer != "sgd":
            warn_once(
                f"Task has its own optimizer or step, so {config.optimizer} is not used. "
                'Set optimizer="sgd" to silence this.'
            )
        if config.logit_offset and self._data.has_class_labels and (task.step or task.loss):
            lack = "loss gets no logit offset"
            if task.step:
                lack = "step gets neither the logit offset nor gradient clipping"
            warn_once(f"Task's {lack}. Set logit_offset=False to silence this.")

    def _stages_at(self, layers: tuple[str, ...]) -> list[Stage]:
        if layers not in self._stages:
            self._stages[layers] = stages_of(self._network, self._data, layers)
        return self._stages[layers]


def check_private(network: TorchModel, sample: Dataset | None) -> None:
    """Raise `InputError` unless this model can be trained by DP-SGD."""
    try:
        from fedmq_client.torch import private
    except ImportError:
        raise InputError("A privacy budget needs its extra: pip install '.[privacy]'.") from None
    private.check_private(network, sample)
