"""The optimizer's arithmetic, on a model's tensors."""

import torch
from torch import Tensor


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
