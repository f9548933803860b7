"""What is to be learned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Task:
    """A model to train. Labels that are whole numbers are classes; floats make it a regression.

    `model` is called with no arguments and returns a fresh `nn.Module`; a class will do.
    `loss` takes a batch's outputs and labels and returns their mean loss. The default is
    cross-entropy for classes and squared error for a regression.
    """

    model: Callable[[], nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
