"""The local optimizer, written once over the arithmetic that each back end supplies."""

from typing import Generic, Protocol, Self, TypeVar

from fedmq_shared.protocol.messages import TrainConfig

MAX_GRADIENT_NORM = 5.0


class Vector(Protocol):
    """A number for each trained weight, held where the back end computes. It changes in place."""

    def zeros(self) -> Self: ...

    def norm(self) -> float: ...

    def add(self, other: Self, factor: float, *, keep: float = 1) -> None:
        """Become keep · self + factor · other."""


V = TypeVar("V", bound=Vector)
V_contra = TypeVar("V_contra", bound=Vector, contravariant=True)


class Optimizer(Protocol[V_contra]):
    """Moves the parameters that it was made for, during one round."""

    def step(self, gradient: V_contra) -> None: ...


class SGD(Generic[V]):
    """SGD with gradient clipping, weight decay and momentum, which starts at zero.

    FedProx pulls towards `anchor`. `torch.optim` would serve only one back end, and imports the
    compiler, which costs a Pi over 100 MiB.
    """

    def __init__(
        self, parameters: V, anchor: V | None, config: TrainConfig, learning_rate: float
    ) -> None:
        self._parameters = parameters
        self._anchor = anchor
        self._config = config
        self._learning_rate = learning_rate
        self._velocity = parameters.zeros()

    def step(self, gradient: V) -> None:
        config, velocity = self._config, self._velocity
        clipping = MAX_GRADIENT_NORM / max(gradient.norm(), MAX_GRADIENT_NORM)
        velocity.add(gradient, clipping, keep=config.momentum)
        if config.weight_decay or config.proximal:
            velocity.add(self._parameters, config.weight_decay + config.proximal)
        if self._anchor is not None:
            velocity.add(self._anchor, -config.proximal)
        self._parameters.add(velocity, -self._learning_rate)
