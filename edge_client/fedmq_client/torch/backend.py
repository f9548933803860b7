"""Gradients from PyTorch, for the training loop."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedmq_client.interfaces import PrivateSteps, TrainRequest
from fedmq_client.torch.fedfa import FedFA
from fedmq_client.torch.image_augmentation import augment_images
from fedmq_client.torch.own_optimizer import OwnOptimizer
from fedmq_client.torch.vector import TensorVector
from fedmq_client.training.batches import Uniform
from fedmq_client.training.logit_offset import log_prior
from fedmq_client.training.noise import noisy_mean
from fedmq_shared.dataset import Dataset
from fedmq_shared.tensors.packing import Array, Tensors
from fedmq_shared.torch.datasets import read_batch
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.modes import train_mode
from fedmq_shared.torch.notices import warn_once
from fedmq_shared.torch.state import from_stored


class TorchBackend:
    """A task's model during one round."""

    def __init__(
        self, network: TorchModel, data: Dataset, request: TrainRequest, fedfa: FedFA | None
    ) -> None:
        self._network = network
        self._data = data
        self._request = request
        self._fedfa = fedfa
        self._read = partial(_read, data, request)
        self._takes_offset = request.config.logit_offset and network.classifies(data)
        self._offset: Tensor | None = None
        network.load(request.weights)
        train_mode(network.module)
        self._start = network.flatten(network.trained)  # as loaded: half precision rounds it
        self.parameters = TensorVector(network.trained)
        self.anchor = None
        if request.config.proximal:
            self.anchor = TensorVector([tensor.detach().clone() for tensor in network.trained])
        self.own_optimizer = None
        if network.task.has_own_training:
            self.own_optimizer = OwnOptimizer(network, self.anchor, request)
        if request.private:
            from fedmq_client.torch.private import ExampleGradients  # it needs the privacy extra

            self._private = ExampleGradients(network, data)

    @property
    def own_step(self) -> Callable[[Array], None] | None:
        return self._take_own_step if self._network.task.step else None

    def gradient(self, rows: Array) -> TensorVector:
        inputs, labels = self._read(rows)
        with self._augmenting(labels):
            outputs = self._network.outputs(inputs)
        loss = self._network.loss(self._with_offset(outputs), labels)
        if self._fedfa and self._fedfa.penalty is not None:
            loss = loss + self._fedfa.penalty
        if self.own_optimizer:
            return self.own_optimizer.backward(loss)
        found = torch.autograd.grad(loss, self._network.trained, materialize_grads=True)
        return TensorVector([gradient.to_dense() for gradient in found])

    def private_gradient(self, rows: Array, plan: PrivateSteps, uniform: Uniform) -> TensorVector:
        layout, clipped = self._network.layout, self._private.clipped(rows, self._read)
        return self.vector_of(noisy_mean(clipped, uniform(layout.size), plan, len(self._data)))

    def vector_of(self, values: Array) -> TensorVector:
        pairs = zip(self._network.layout.split(values).values(), self._network.trained, strict=True)
        return TensorVector(
            [from_stored(torch.tensor(part), like).to(like) for part, like in pairs]
        )

    def finish(self) -> tuple[Array, Tensors]:
        has_stepped = self.own_optimizer and self.own_optimizer.has_stepped
        if self.own_step and not has_stepped and not self._request.cancelled.is_set():
            warn_once(
                "Task's step did not call step() on the optimizer that it was given, so "
                "learning_rate, momentum, weight_decay and proximal had no effect."
            )
        delta = self._network.flatten(self._network.trained)
        delta -= self._start
        return delta, self._network.copies("buffer")

    def _take_own_step(self, rows: Array) -> None:
        network = self._network
        assert network.task.step and self.own_optimizer
        inputs, labels = self._read(rows)
        self.own_optimizer.optimizer.zero_grad()
        with self._augmenting(labels):
            batch = network.place_inputs(inputs), network.place_labels(labels)
            network.task.step(network.module, *batch, self.own_optimizer.optimizer)

    def _augmenting(self, labels: Any) -> AbstractContextManager[None]:
        if not self._fedfa:
            return nullcontext()
        classes = labels.numpy(force=True) if self._data.has_class_labels else None
        return self._fedfa.attached(classes)

    def _with_offset(self, outputs: Any) -> Any:
        if not self._takes_offset:
            return outputs
        if self._offset is None:
            prior = log_prior(self._data.class_counts, outputs.shape[1])
            self._offset = torch.from_numpy(prior).to(outputs)
        return outputs + self._offset


def _read(data: Dataset, request: TrainRequest, rows: Array) -> tuple[Any, Any]:
    return augment_images(*read_batch(data, rows), request.config.image_augment, request.rng)
