"""PyTorch's random operators, in terms of uniform or normal numbers that a device draws."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fedmq_shared.graphs.bundle import Distribution

Draw = Callable[[Distribution, tuple[int, ...]], Tensor]


def _bernoulli(draw: Draw, x: Tensor, p: Tensor | float | None = None, **_: Any) -> Tensor:
    return (draw("uniform", x.shape) < (x if p is None else p)).to(x.dtype)


def _dropout(draw: Draw, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    kept = draw("uniform", x.shape) < 1 - p
    return x * kept / (1 - p), kept


def _normal(draw: Draw, x: Tensor, mean: float = 0, std: float = 1, **_: Any) -> Tensor:
    return mean + std * draw("normal", x.shape)


def _uniform(draw: Draw, x: Tensor, low: float = 0, high: float = 1, **_: Any) -> Tensor:
    return low + (high - low) * draw("uniform", x.shape)


RANDOM: dict[str, Callable[..., Any]] = {
    "bernoulli": _bernoulli,
    "bernoulli_": lambda draw, x, p=0.5, **_: _bernoulli(draw, x, p),
    "native_dropout": _dropout,
    "normal_": _normal,
    "normal_functional": _normal,
    "rand": lambda draw, shape, **_: draw("uniform", shape),
    "rand_like": _uniform,
    "randn": lambda draw, shape, **_: draw("normal", shape),
    "randn_like": _normal,
    "uniform": _uniform,
    "uniform_": _uniform,
}
