"""The one SGD rule, on each back end's vectors, against PyTorch's."""

import numpy as np
import pytest
import torch

from fedmq_client.onnx.vector import FlatVector
from fedmq_client.torch.vector import TensorVector
from fedmq_client.training.optimizers import SGD
from fedmq_shared.config.loading import resolve


def flat(values):
    return FlatVector(values.numpy())


def in_two_tensors(values):
    return TensorVector(list(values.tensor_split(2)))


@pytest.mark.parametrize("vector", [flat, in_two_tensors])
@pytest.mark.parametrize("size", [2, 70_000])  # the larger one is clipped, and has two blocks
def test_sgd_agrees_with_torch_on_the_fedprox_objective(vector, size):
    start = torch.from_numpy(np.random.default_rng(0).standard_normal(size, np.float32))
    ours, theirs = start.clone(), start.clone().requires_grad_()
    config = resolve({"weight_decay": 0.1, "proximal": 0.5}).config
    optimizer = SGD(vector(ours), vector(start), config, 0.1)
    reference = torch.optim.SGD([theirs], 0.1, 0.9, 0, 0.1)
    for _ in range(5):
        optimizer.step(vector(ours.cos()))
        reference.zero_grad()
        theirs.sin().sum().backward()
        torch.nn.utils.clip_grad_norm_(theirs, 5)
        (0.25 * (theirs - start).square().sum()).backward()
        reference.step()
    torch.testing.assert_close(ours, theirs)
