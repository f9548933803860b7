"""A stand-in for a complex tensor while a model is traced."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedmq_aggregator.graphs.errors import ExportError

_LINEAR = """
    __getitem__ chunk clone contiguous detach fft_fftshift fft_ifftshift flatten flip index_select
    mean movedim narrow neg permute reshape roll select squeeze sum transpose unflatten unsqueeze
    view
"""
LINEAR = frozenset(_LINEAR.split())
"""What acts on the real part and on the imaginary part alike."""


class ComplexPair:
    """The real and the imaginary part, with the operations that models apply to a spectrum."""

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real, self.imag = real, imag
        self.shape, self.ndim, self.device = real.shape, real.ndim, real.device
        self.size, self.dim = real.size, real.dim

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, first = function.__name__, args[0]
        if name in ("cat", "stack"):
            parts = zip(*((each.real, each.imag) for each in map(_paired, first)), strict=True)
            return cls(*(function(part, *args[1:], **kwargs or {}) for part in parts))
        if name in ("real", "imag"):
            return getattr(first, name)
        if name in LINEAR:
            return first._on_both(function, *args[1:], **kwargs or {})
        if name in ("matmul", "__matmul__") and isinstance(first, Tensor):
            return cls(first @ args[1].real, first @ args[1].imag)
        return getattr(_paired(first), name)(*args[1:], **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "mT"):
            return self._on_both(getattr, name)
        if name in LINEAR:
            return partial(self._on_both, getattr(Tensor, name))
        if name.startswith("_"):
            raise AttributeError(name)
        raise ExportError(f"it uses {name} on complex numbers, which devices cannot run")

    def _on_both(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        real, imag = (function(part, *args, **kwargs) for part in (self.real, self.imag))
        if isinstance(real, tuple):
            return tuple(map(ComplexPair, real, imag))
        return ComplexPair(real, imag)

    def __getitem__(self, index: Any) -> "ComplexPair":
        return ComplexPair(self.real[index], self.imag[index])

    def view_as_real(self) -> Tensor:
        return torch.stack([self.real, self.imag], -1)

    def conj(self) -> "ComplexPair":
        return ComplexPair(self.real, -self.imag)

    def abs(self) -> Tensor:
        """Its gradient at zero is zero, as in PyTorch."""
        squares = self.real.square() + self.imag.square()
        is_zero = squares == 0
        return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)

    def angle(self) -> Tensor:
        real = self.real.masked_fill(self.real == 0, 1e-18)
        half_turn = torch.where(self.imag < 0, -math.pi, math.pi)
        return (self.imag / real).atan() + torch.where(real < 0, half_turn, 0.0)

    def add(self, other: Any) -> "ComplexPair":
        other = _paired(other)
        return ComplexPair(self.real + other.real, self.imag + other.imag)

    def sub(self, other: Any) -> "ComplexPair":
        return self.add(-1 * other)

    def mul(self, other: Any) -> "ComplexPair":
        return self._product(torch.mul, _paired(other))

    def matmul(self, other: Any) -> "ComplexPair":
        return self._product(torch.matmul, _paired(other))

    def div(self, other: Any) -> "ComplexPair":
        other = _paired(other)
        return self.mul(other.conj()).mul(1 / (other.real.square() + other.imag.square()))

    def _product(self, times: Any, other: "ComplexPair") -> "ComplexPair":
        real = times(self.real, other.real) - times(self.imag, other.imag)
        return ComplexPair(real, times(self.real, other.imag) + times(self.imag, other.real))

    __abs__, __sub__, __matmul__, __truediv__ = abs, sub, matmul, div
    __add__ = __radd__ = add
    __mul__ = __rmul__ = mul


def _paired(value: Any) -> ComplexPair:
    if isinstance(value, ComplexPair):
        return value
    tensor = torch.as_tensor(value)
    if tensor.is_complex():
        return ComplexPair(tensor.real, tensor.imag)
    return ComplexPair(tensor, torch.zeros_like(tensor))
