"""The torch optimizer of a task that brings its own optimizer, or its own step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedmq_client.interfaces import TrainRequest
from fedmq_client.torch.vector import TensorVector
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.notices import warn_once


def own_optimizer(
    network: TorchModel, anchor: TensorVector | None, request: TrainRequest
) -> "OwnOptimizer | None":
    """The task's optimizer, or SGD in the form that its step can call, or else None."""
    task, trained, config = network.task, network.trained, request.config
    if make := task.optimizer or task.optimiser:
        optimizer, weight_decay = make(trained, request.learning_rate), config.weight_decay
    elif task.step:
        optimizer = torch.optim.SGD(
            trained, request.learning_rate, config.momentum, weight_decay=config.weight_decay
        )
        weight_decay = 0
    else:
        return None
    return OwnOptimizer(optimizer, trained, anchor, weight_decay, config.proximal)


class OwnOptimizer:
    """A torch optimizer for one round, whose gradients gain weight decay and FedProx's term.

    They are added by a hook on `optimizer.step()`, so a user's own training step gets them too.
    """

    def __init__(
        self,
        optimizer: "torch.optim.Optimizer",
        parameters: list[Tensor],
        anchor: TensorVector | None,
        weight_decay: float,
        proximal: float,
    ) -> None:
        self.optimizer = optimizer
        self.has_stepped = False
        self._parameters = parameters
        self._anchor = anchor
        self._weight_decay, self._proximal = weight_decay, proximal
        if isinstance(optimizer, torch.optim.Optimizer):
            optimizer.register_step_pre_hook(self._before_step)
        elif weight_decay or proximal:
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
