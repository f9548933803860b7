"""The torch optimizer of a task that brings its own optimizer, or its own step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedmq_client.interfaces import TrainRequest
from fedmq_client.torch.vector import TensorVector
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.notices import warn_once


class OwnOptimizer:
    """A torch optimizer for one round, whose gradients gain weight decay and FedProx's term.

    They are added by a hook on `optimizer.step()`, so a user's own training step gets them too.
    """

    def __init__(
        self, network: TorchModel, anchor: TensorVector | None, request: TrainRequest
    ) -> None:
        config, rate = request.config, request.learning_rate
        self.has_stepped = False
        self._parameters = network.trained
        self._anchor = anchor
        self._weight_decay, self._proximal = config.weight_decay, config.proximal
        if make := network.task.own_optimizer:
            self.optimizer = make(network.trained, rate)
        else:  # for the task's step, which calls it as PyTorch's
            self.optimizer = torch.optim.SGD(
                network.trained, rate, config.momentum, weight_decay=config.weight_decay
            )
            self._weight_decay = 0
        if isinstance(self.optimizer, torch.optim.Optimizer):
            self.optimizer.register_step_pre_hook(self._before_step)
        elif self._weight_decay or self._proximal:
            warn_once("weight_decay and proximal are off: Task's optimizer is no torch Optimizer.")

    def backward(self, loss: Tensor) -> TensorVector:
        """The gradient as torch's optimizers know it: a part may be sparse, or None if unused."""
        self.optimizer.zero_grad()
        loss.backward()
        found: list[Any] = [parameter.grad for parameter in self._parameters]
        return TensorVector(found)

    def step(self, gradient: TensorVector) -> None:
        for parameter, part in zip(self._parameters, gradient.tensors, strict=True):
            parameter.grad = part
        self.optimizer.step()

    def _before_step(
        self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        self.has_stepped = True
        if not (self._weight_decay or self._proximal):
            return None
        closure: Callable[[], Tensor] | None = args[1] if args[1:] else kwargs.get("closure")
        if closure is None:
            self._add_penalties()
            return None

        def penalised() -> Tensor:  # as L-BFGS takes it, the closure computes the gradients
            loss = closure()
            self._add_penalties()
            return loss

        return args[:1], kwargs | {"closure": penalised}

    @torch.no_grad()
    def _add_penalties(self) -> None:
        for index, parameter in enumerate(self._parameters):
            if parameter.grad is None:
                continue
            if parameter.grad.is_sparse:
                warn_once("weight_decay and proximal skip parameters with sparse gradients.")
                continue
            parameter.grad.add_(parameter, alpha=self._weight_decay + self._proximal)
            if self._anchor:
                parameter.grad.sub_(self._anchor.tensors[index], alpha=self._proximal)
