"""How good a model is on some data."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedmq_shared.examples import Examples
from fedmq_shared.network import Network
from fedmq_shared.tensors import Array

_BATCH_VALUES = 2**17  # inputs in a batch: small enough that its feature maps stay in the cache

Batch = tuple[Tensor, Tensor]


class Score(NamedTuple):
    accuracy: float  # for a regression, R²; or the task's own metric
    quality: float  # minus the loss
    balanced: float | None  # the mean over classes of the share that it gets right


def in_batches(data: Examples, rows: Array) -> list[Array]:
    size = max(1, _BATCH_VALUES // data.inputs(rows[:1]).numel())
    return np.array_split(rows, math.ceil(len(rows) / size))


@torch.no_grad()
def score(network: Network, data: Examples, batches: Iterable[Batch] | None = None) -> Score:
    """`batches`, if given, are all of `data` in order."""
    network.module.eval()
    loss, parts = 0.0, []
    for inputs, labels in batches or map(data.batch, in_batches(data, np.arange(len(data)))):
        outputs = network.outputs(inputs)
        loss += float(network.loss(outputs, labels)) * len(labels)
        parts.append(outputs.cpu())
    outputs, labels = torch.cat(parts), torch.from_numpy(data.labels)
    if metric := network.task.metric:
        accuracy, balanced = float(metric(outputs, labels)), None
    elif data.is_regression:
        error = float((outputs.reshape(labels.shape) - labels).square().mean())
        accuracy, balanced = 1 - error / (float(data.labels.var()) or 1.0), None
    else:
        right = (_chosen(outputs, labels) == labels).numpy()
        accuracy = 1 - float((~right).sum()) / right.size
        balanced = float(np.mean([right[data.labels == c].mean() for c in np.unique(data.labels)]))
    return Score(_finite(accuracy), _finite(-loss / len(data)), balanced)


def _chosen(outputs: Tensor, labels: Tensor) -> Tensor:
    if outputs.numel() == labels.numel():  # one logit for each yes-or-no label
        return outputs.reshape(labels.shape) > 0
    return outputs.argmax(1)


def _finite(value: float) -> float:
    return min(max(value, -1e9), 1e9) if math.isfinite(value) else -1e9
