"""Finds where a model's convolutional stages end, by watching one forward pass."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Stage(NamedTuple):
    module: nn.Module
    call: int  # a module may be called more than once in a pass, as a shared pooling layer is
    channels: int


def find_stages(model: nn.Module, forward: Callable[[], object]) -> list[Stage]:
    """For each size of feature map, the last layer that follows a convolution and yields it."""
    calls: Counter[nn.Module] = Counter()
    ends: list[tuple[Stage, torch.Size]] = []  # one for each convolution

    def watch(module: nn.Module, _: object, output: object) -> None:
        calls[module] += 1
        if not isinstance(output, Tensor) or output.ndim < 3 or output.shape[2:].numel() < 2:
            return
        end = Stage(module, calls[module], output.shape[1]), output.shape[2:]
        if isinstance(module, _CONVOLUTIONS):
            ends.append(end)
        elif ends and end[0].channels == ends[-1][0].channels:
            ends[-1] = end

    leaves = (m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule))
    hooks = [leaf.register_forward_hook(watch) for leaf in leaves if not list(leaf.children())]
    model.eval()
    try:
        with torch.no_grad():
            forward()
    finally:
        for hook in hooks:
            hook.remove()
    return list({size: stage for stage, size in ends}.values())
