"""Finds where a model's convolutional stages end, and hooks in after them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from fedmq_shared.dataset import Dataset
from fedmq_shared.errors import InputError
from fedmq_shared.torch.datasets import read_batch
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.notices import warn_once

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Stage(NamedTuple):
    """The layer call after which FedFA acts."""

    module: nn.Module
    call: int  # a module may be called more than once in a pass, as a shared pooling layer is
    channels: int


@contextmanager
def after_stages(
    stages: Sequence[Stage], change: Callable[[int, Tensor], Tensor]
) -> Iterator[None]:
    """For one forward pass, put each stage's number and features through `change`."""
    calls: Counter[int] = Counter()

    def hook(index: int, _: object, __: object, features: Tensor) -> Tensor:
        calls[index] += 1
        return change(index, features) if calls[index] == stages[index].call else features

    with ExitStack() as hooks:
        for index, stage in enumerate(stages):
            hooks.enter_context(stage.module.register_forward_hook(partial(hook, index)))
        yield


def stages_of(network: TorchModel, data: Dataset, names: Sequence[str]) -> list[Stage]:
    """The stages that end at the named layers; without names, those that `find_stages` finds."""
    sample, model = read_batch(data, np.zeros(2, int))[0], network.module
    if names:
        return [_named_stage(model, name, lambda: network.outputs(sample)) for name in names]
    if not any(isinstance(layer, _CONVOLUTIONS) for layer in model.modules()):
        return []
    try:
        return find_stages(model, lambda: network.outputs(sample))
    except Exception:
        if not network.task.step:
            raise
        warn_once(
            "FedFA is off: it finds its layers by calling the model, which only Task's step can."
        )
        return []


def _named_stage(model: nn.Module, name: str, forward: Callable[[], object]) -> Stage:
    layer, outputs = dict(model.named_modules(remove_duplicate=False)).get(name), []
    if layer is not None:
        _run_with_hooks(model, [layer], lambda _, __, output: outputs.append(output), forward)
    if layer is None or not outputs or not _is_feature_map(outputs[-1]):
        raise InputError(
            f"The model has no layer {name!r} that yields feature maps, batch × channels × space. "
            "Correct --augment-layers, or leave it out to have them found."
        )
    return Stage(layer, len(outputs), outputs[-1].shape[1])


def _is_feature_map(output: object) -> TypeGuard[Tensor]:
    return isinstance(output, Tensor) and output.ndim >= 3 and output.shape[2:].numel() >= 2


def find_stages(model: nn.Module, forward: Callable[[], object]) -> list[Stage]:
    """For each size of feature map, the last layer that follows a convolution and yields it."""
    calls: Counter[nn.Module] = Counter()
    ends: list[tuple[Stage, torch.Size]] = []  # one for each convolution

    def watch(module: nn.Module, _: object, output: object) -> None:
        calls[module] += 1
        if not _is_feature_map(output):
            return
        end = Stage(module, calls[module], output.shape[1]), output.shape[2:]
        if isinstance(module, _CONVOLUTIONS):
            ends.append(end)
        elif ends and end[0].channels == ends[-1][0].channels:
            ends[-1] = end

    layers = [
        layer
        for name, layer in model.named_modules()
        if isinstance(layer, _CONVOLUTIONS) or not list(layer.children())
        if not isinstance(layer, torch.jit.ScriptModule) and "parametrizations" not in name
    ]
    _run_with_hooks(model, layers, watch, forward)
    return list({size: stage for stage, size in ends}.values())


def _run_with_hooks(
    model: nn.Module,
    layers: Sequence[nn.Module],
    watch: Callable[[nn.Module, Any, Any], None],
    forward: Callable[[], object],
) -> None:
    hooks = [layer.register_forward_hook(watch) for layer in layers]
    model.eval()
    try:
        with torch.no_grad():
            forward()
    finally:
        for hook in hooks:
            hook.remove()
