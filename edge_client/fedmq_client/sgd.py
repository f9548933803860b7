"""SGD with momentum. `torch.optim` would import the compiler, which costs a Pi over 100 MiB."""

import torch
from torch import Tensor

from fedmq_shared.messages import Recipe

MAX_GRADIENT_NORM = 5.0


class Borrowed:
    """A user's torch optimiser, with the same step."""

    def __init__(self, optimiser: "torch.optim.Optimizer") -> None:
        self._optimiser = optimiser

    def step(self, loss: Tensor) -> None:
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()


class SGD:
    """Lasts one round: momentum starts at zero, and FedProx's anchor is where the round began."""

    def __init__(self, parameters: list[Tensor], recipe: Recipe, learning_rate: float) -> None:
        self._parameters = parameters
        self._recipe = recipe
        self._learning_rate = learning_rate
        self._velocities = [torch.zeros_like(parameter) for parameter in parameters]
        self._anchors = [p.detach().clone() for p in parameters] if recipe.proximal else []

    def step(self, loss: Tensor) -> None:
        parameters, velocities, recipe = self._parameters, self._velocities, self._recipe
        found = torch.autograd.grad(loss, parameters, materialize_grads=True)
        gradients = [gradient.to_dense() for gradient in found]
        with torch.no_grad():
            norm = float(torch.stack(torch._foreach_norm(gradients)).norm())
            torch._foreach_mul_(velocities, recipe.momentum)
            clip = MAX_GRADIENT_NORM / max(norm, MAX_GRADIENT_NORM)
            torch._foreach_add_(velocities, gradients, alpha=clip)
            if pull := recipe.weight_decay + recipe.proximal:
                torch._foreach_add_(velocities, parameters, alpha=pull)
            if recipe.proximal:
                torch._foreach_add_(velocities, self._anchors, alpha=-recipe.proximal)
            torch._foreach_add_(parameters, velocities, alpha=-self._learning_rate)
