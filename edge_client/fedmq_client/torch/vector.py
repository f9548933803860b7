"""The optimizer's arithmetic, on a model's tensors."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fedmq_shared.torch.state import as_real


class TensorVector:
    """A tensor for each trained parameter, on that parameter's device."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors

    def zeros(self) -> "TensorVector":
        return TensorVector([torch.zeros_like(tensor) for tensor in self.tensors])

    def norm(self) -> float:
        return float(torch.stack(torch._foreach_norm(self.tensors)).norm())

    @torch.no_grad()
    def add(self, other: "TensorVector", factor: float, *, keep: float = 1) -> None:
        if keep != 1:
            torch._foreach_mul_(self.tensors, keep)
        torch._foreach_add_(self.tensors, other.tensors, alpha=factor)

    def parts(self) -> Iterator[Tensor]:
        return (as_real(tensor).float() for tensor in self.tensors)

    @torch.no_grad()
    def add_parts(self, parts: Iterable[Tensor], factor: float) -> None:
        for tensor, part in zip(self.tensors, parts, strict=True):
            as_real(tensor).add_(part, alpha=factor)
