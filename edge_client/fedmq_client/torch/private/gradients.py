"""Each example's own gradient, and their sum once each is clipped."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from opacus import GradSampleModule
from torch import Tensor, nn

from fedmq_client.torch.private.batches import Batch, unpadded
from fedmq_client.training.noise import CLIPPING_NORM
from fedmq_shared.dataset import Dataset
from fedmq_shared.tensors.packing import Array
from fedmq_shared.torch.datasets import read_batch
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.nested import map_leaves
from fedmq_shared.torch.process import all_seeded
from fedmq_shared.torch.state import as_real

MAX_BATCH_VALUES = 2**23  # of the gradients of each example that are held at once
TOLERANCE = 1e-3  # of the examples' norms, by which their sum may differ from autograd's

# Opacus hooks the first layer too, whose input needs no gradient.
warnings.filterwarnings("ignore", "Full backward hook", module=__name__)
warnings.filterwarnings("ignore", "There is a performance drop")  # as it tries an LSTM


class ExampleGradients:
    """Finds each example's gradient, for one round.

    Opacus' hooks find a whole batch's in one pass, but see only what a layer's own call does with
    its parameters. So every batch is checked against autograd. Once the hooks have failed,
    autograd takes the examples one by one, which is slower and right for any model.
    """

    def __init__(self, network: TorchModel, data: Dataset) -> None:
        self._network = network
        self._data = data
        self._hooked: TorchModel | None = None
        with suppress(Exception), all_seeded(0):  # Opacus raises many kinds of error
            hooked = _hooked_copy(network)
            for size in 2, 3:  # an axis of time may be as long as one batch, but not as both
                for batch in unpadded(data, partial(read_batch, data), np.zeros(size, int)):
                    _by_hooks(hooked, batch)
            self._hooked = hooked

    def clipped(self, rows: Array, read: Callable[[Array], tuple[Any, Any]]) -> Iterator[Array]:
        """The clipped gradients of these rows, summed in parts that fit in memory."""
        parts = math.ceil(len(rows) * self._network.layout.size / MAX_BATCH_VALUES)
        for part in np.array_split(rows, max(parts, 1)):
            for batch in unpadded(self._data, read, part):
                yield self.clipped_sum(batch).numpy(force=True)

    def clipped_sum(self, batch: Batch) -> Tensor:
        """The sum as one vector, which no example moves by more than the clipping norm."""
        gradients, norms = self._gradients(batch)
        factors = (CLIPPING_NORM / norms.clamp(min=CLIPPING_NORM)).nan_to_num(0)
        if not norms.isfinite().all():  # a NaN in the update would tell that its example was drawn
            gradients = [each.nan_to_num(0, 0, 0) for each in gradients]
        return torch.cat([factors @ each for each in gradients]).cpu()

    def _gradients(self, batch: Batch) -> tuple[list[Tensor], Tensor]:
        """For each parameter, a matrix with a row for each example; and each example's norm."""
        if self._hooked:
            with suppress(Exception):
                return _by_hooks(self._hooked, batch)
            self._hooked = None
        return _one_by_one(self._network, batch)


def _one_by_one(network: TorchModel, batch: Batch) -> tuple[list[Tensor], Tensor]:
    whole = batch.inputs, batch.labels
    examples = [_row(whole, at) for at in range(batch.size)] if batch.size > 1 else [whole]
    rows = []
    for inputs, labels in examples:
        network.module.zero_grad()
        loss = network.loss(network.outputs(inputs), labels)
        if loss.requires_grad:
            loss.backward()
        rows.append(torch.cat([_flat_gradient(parameter) for parameter in network.trained]))
    gradients = torch.stack(rows)
    return [gradients], gradients.norm(dim=1)


def _by_hooks(network: TorchModel, batch: Batch) -> tuple[list[Tensor], Tensor]:
    """Raises an error unless the examples' gradients add up to autograd's for the batch."""
    parameters: list[Any] = network.trained
    network.module.zero_grad()
    try:
        _summed_loss(network, batch).backward()
        gradients = [_hooked_gradients(parameter, batch.size) for parameter in parameters]
    finally:
        for parameter in parameters:
            parameter.grad_sample = None
            vars(parameter).pop("_current_grad_sample", None)  # left by an unfinished pass
    norms = torch.stack([each.norm(dim=1) for each in gradients])
    sums = zip(gradients, parameters, strict=True)
    errors = torch.stack([each.sum(0).dist(_flat_gradient(parameter)) for each, parameter in sums])
    scales = norms.sum(1) + 0.01 * norms.sum()  # some parameters' gradients are all rounding
    if (errors > max(TOLERANCE, torch.finfo(parameters[0].dtype).eps) * scales).any():
        raise ValueError("the hooks missed a use of a parameter")
    return gradients, norms.norm(dim=0)


def _hooked_copy(network: TorchModel) -> TorchModel:
    """Other layers around the same tensors, so that nothing of Opacus stays on the model."""
    kept = [network.task, network.layout, *network.module.parameters(), *network.module.buffers()]
    hooked = copy.deepcopy(network, {id(each): each for each in kept})
    for layer in hooked.module.modules():
        if getattr(layer, "inplace", False):  # it would overwrite what the hooks have kept
            layer.inplace = False  # type: ignore[assignment]
        if isinstance(layer, nn.Conv2d):  # Opacus misreads images that are stored channels last
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    GradSampleModule(hooked.module, loss_reduction="sum", strict=False)
    return hooked


def _summed_loss(network: TorchModel, batch: Batch) -> Tensor:
    """A user's loss may compare a batch's examples, and an ignored label changes a mean's count."""
    outputs, labels = network.outputs(batch.inputs), batch.labels
    is_plain = network.task.loss is None and isinstance(labels, Tensor)
    if is_plain and (labels.is_floating_point() or labels.min() >= 0):
        return batch.size * network.loss(outputs, labels)
    losses = [network.loss(_row(outputs, at), _row(labels, at)) for at in range(batch.size)]
    return torch.stack(losses).sum()


def _hooked_gradients(parameter: Any, count: int) -> Tensor:
    found = parameter.grad_sample
    if found is None and parameter.grad is None:  # it took no part in this pass
        return torch.zeros(count, as_real(parameter).numel(), device=parameter.device)
    if not isinstance(found, Tensor) or len(found) != count:
        raise ValueError("the hooks missed a parameter, or the batch is not on the first axis")
    return as_real(found).reshape(count, -1).float()


def _flat_gradient(parameter: Tensor) -> Tensor:
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return as_real(gradient.to_dense()).flatten().float()


def _row(batch: Any, at: int) -> Any:
    return map_leaves(lambda leaf: leaf[at : at + 1] if isinstance(leaf, Tensor) else leaf, batch)
