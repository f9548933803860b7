"""Refuses a task under which one example's gradient, or anything sent, depends on the others."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedmq_client.torch.private.batches import unpadded
from fedmq_client.torch.private.gradients import ExampleGradients
from fedmq_shared.dataset import Dataset
from fedmq_shared.errors import InputError
from fedmq_shared.torch.datasets import read_batch
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.nested import main_output, map_leaves
from fedmq_shared.torch.process import all_seeded, torch_seeded


def check_private(network: TorchModel, data: Dataset | None) -> None:
    """Raise `InputError` unless DP-SGD can train this task. No budget is spent on finding out."""
    if network.task.step:
        raise InputError("DP-SGD must take each step itself. Leave out Task's step, or epsilon.")
    for name, layer in network.module.named_modules():
        if fix := _fix_for(layer):
            raise InputError(
                f"The layer {name!r}, a {type(layer).__name__}, cannot be trained privately: "
                f"DP-SGD needs each example's own gradient, and no other change. {fix}"
            )
    if not data:
        return
    _check_examples_stay_apart(network, data)
    try:
        with all_seeded(0):
            gradients = ExampleGradients(network, data)
            for batch in unpadded(data, partial(read_batch, data), np.zeros(2, int)):
                gradients.clipped_sum(batch)
    except Exception as error:  # it is the user's code, and may raise anything
        raise InputError(
            f"DP-SGD needs each example's own gradient, but the model fails on a batch of one: "
            f"{error!s:.200}. A `squeeze()` that drops the batch's axis is a usual cause."
        ) from error


def _fix_for(layer: nn.Module) -> str | None:
    if getattr(layer, "max_norm", None) or getattr(layer, "scale_grad_by_freq", False):
        return "Leave out its max_norm and scale_grad_by_freq."
    if isinstance(layer, _BatchNorm) or getattr(layer, "track_running_stats", False):
        return "Use --model scatternet or mlp, or put nn.GroupNorm in its place."
    return None


@torch.no_grad()
def _check_examples_stay_apart(network: TorchModel, data: Dataset) -> None:
    """Run a batch, then again with all but its first example changed."""
    inputs = read_batch(data, np.arange(4) % len(data))[0]
    others_changed = map_leaves(_with_others_changed, copy.deepcopy(inputs))
    network.module.train()
    firsts, buffers = [], []
    for batch in (inputs, others_changed):
        with torch_seeded(0):
            firsts.append(main_output(network.outputs(batch))[0])
        held = network.module.named_buffers()
        buffers.append({name: buffer.to_dense().nan_to_num() for name, buffer in held})
    if not torch.allclose(firsts[0], firsts[1], rtol=1e-3, atol=1e-5, equal_nan=True):
        raise InputError(
            "The model's output for one example depends on the others in its batch, or on earlier "
            "batches, so it cannot be trained privately. Remove what mixes them."
        )
    for name, before in buffers[0].items():
        if not before.equal(buffers[1][name]):
            raise InputError(
                f"The buffer {name!r} changes in training, so it could carry one example into "
                "the gradients of others. Keep it fixed, or leave out epsilon."
            )


def _with_others_changed(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        leaf[1:] = 3 * leaf[1:] + 1 if leaf.is_floating_point() else leaf[:1]
    return leaf
