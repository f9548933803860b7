"""A round of DP-SGD: Poisson sampling, clipped gradients and Gaussian noise."""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedmq_client.interfaces import TrainRequest
from fedmq_client.torch.private.gradients import CLIPPING_NORM, ExampleGradients, unpadded
from fedmq_shared.dataset import Dataset
from fedmq_shared.tensors.packing import Array
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.state import from_stored

MAX_BATCH_VALUES = 2**23  # of the gradients of each example that are held at once

Read = Callable[[Array], tuple[Any, Any]]


class Randomness:
    """Uniform and Gaussian numbers from a source of random bytes."""

    def __init__(self, random_bytes: Callable[[int], bytes]) -> None:
        self._bytes = random_bytes

    def uniform(self, count: int) -> Array:
        """In (0, 1), with 52 bits each."""
        bits = np.frombuffer(self._bytes(8 * count), np.uint64) >> np.uint64(12)
        return (bits + 0.5) / 2.0**52

    def normal(self, count: int) -> Tensor:
        return torch.special.ndtri(torch.from_numpy(self.uniform(count)))  # type: ignore[no-any-return]


def take_private_steps(
    network: TorchModel,
    data: Dataset,
    request: TrainRequest,
    read: Read,
    step: Callable[[list[Tensor]], None],
) -> None:
    """Train for one round. `read` gives a batch, and `step` applies the noisy mean gradient."""
    assert request.private
    noise_multiplier, rate, steps = request.private
    random = Randomness(request.rng.bytes if request.seeds_noise else os.urandom)
    gradients, size = ExampleGradients(network, data), network.layout.size
    for _ in range(steps):
        if request.cancelled.is_set():
            return
        rows = np.flatnonzero(random.uniform(len(data)) < rate)
        total = noise_multiplier * CLIPPING_NORM * random.normal(size)
        for part in np.array_split(rows, math.ceil(len(rows) * size / MAX_BATCH_VALUES) or 1):
            for batch in unpadded(data, read, part):
                total += gradients.clipped_sum(batch)
        means = network.layout.split((total / (rate * len(data))).numpy()).values()
        pairs = zip(map(torch.tensor, means), network.trained, strict=True)
        step([from_stored(mean, parameter).to(parameter) for mean, parameter in pairs])
