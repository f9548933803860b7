"""The public description of what is to be learned. Importing it does not load PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from fedmq_shared.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer


@dataclass(frozen=True)
class Task:
    """A model, and how to train and score it.

    Whole-number labels are classes, and floats make a regression. Without labels, the inputs are
    the target.
    """

    model: Callable[[], nn.Module]
    """Called with no arguments, it returns a fresh model. A class will do."""
    loss: Callable[[Any, Any], Tensor] | None = None
    """Maps (outputs, labels) to their mean loss. Unset: cross-entropy, or squared error."""
    _: KW_ONLY
    optimizer: Callable[[list[Tensor], float], Optimizer] | None = None
    """Maps (parameters, learning rate) to one round's optimizer, as `torch.optim.Adam` does."""
    optimiser: Callable[[list[Tensor], float], Optimizer] | None = None
    """Another spelling of `optimizer`."""
    metric: Callable[[Tensor, Any], float | Mapping[str, float]] | None = None
    """Maps (outputs, labels) of a whole set to a score that replaces accuracy; higher is better.

    It may return a dict of scores, of which the first replaces accuracy.
    """
    step: Callable[[nn.Module, Any, Any, Optimizer], object] | None = None
    """Trains on one batch, given (model, inputs, labels, optimizer), in place of fedmq's step."""
    collate: Callable[[list[Any]], Any] | None = None
    """Maps a list of the data's items to (inputs, labels), as a DataLoader's `collate_fn` does."""

    def __post_init__(self) -> None:
        if self.optimizer and self.optimiser:
            raise InputError("Task got both optimizer and optimiser, which are one. Give either.")

    @property
    def own_optimizer(self) -> Callable[[list[Tensor], float], Optimizer] | None:
        """`optimizer`, in either spelling."""
        return self.optimizer or self.optimiser

    @property
    def has_own_training(self) -> bool:
        """Whether its own optimizer or step takes the place of `--optimizer`."""
        return bool(self.own_optimizer or self.step)
