"""Builds a fresh module from a user's factory."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from torch import Tensor, nn

from fedmq_shared.errors import InputError
from fedmq_shared.torch.process import seed_all


@dataclass(frozen=True)
class _ByIdentity:
    """A cache key for a factory, which need not be hashable."""

    identity: int
    factory: Callable[[], object] = field(compare=False)


def build(factory: Callable[[], nn.Module], seed: int) -> nn.Module:
    """A module that shares no parameter with any other. It reseeds the global generators."""
    if isinstance(factory, nn.Module):
        raise InputError("Task(model=...) takes a factory: write Task(model=MyNet), not MyNet().")
    must_copy = _reuses_parameters(_ByIdentity(id(factory), factory))
    seed_all(seed)
    return _copied(factory()) if must_copy else factory()


@lru_cache(maxsize=4)
def _reuses_parameters(key: _ByIdentity) -> bool:
    """Whether two calls return the same parameters, as `lambda: net` does."""
    try:
        one, other = key.factory(), key.factory()
    except TypeError as error:
        raise InputError(
            f"The model factory failed: {error}. It is called with no arguments; "
            "give it any with a lambda."
        ) from error
    if not (isinstance(one, nn.Module) and isinstance(other, nn.Module)):
        raise InputError(f"The model factory returned {type(one).__name__}, not an nn.Module.")
    return not set(one.parameters()).isdisjoint(other.parameters())


def _copied(module: nn.Module) -> nn.Module:
    # deepcopy refuses the computed tensors that weight_norm and pruning leave on a layer.
    detached = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, detached)
