"""DP-SGD's gradient: the mean of clipped gradients, with Gaussian noise."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedmq_client.interfaces import PrivateSteps
from fedmq_client.torch.private.batches import unpadded
from fedmq_client.torch.private.gradients import CLIPPING_NORM, ExampleGradients
from fedmq_client.training.batches import Uniform
from fedmq_shared.dataset import Dataset
from fedmq_shared.tensors.packing import Array
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.state import from_stored

MAX_BATCH_VALUES = 2**23  # of the gradients of each example that are held at once


class PrivateGradients:
    """One round's noisy gradients. `read` gives the inputs and labels of some rows."""

    def __init__(
        self,
        network: TorchModel,
        data: Dataset,
        plan: PrivateSteps,
        read: Callable[[Array], tuple[Any, Any]],
    ) -> None:
        self._network = network
        self._data = data
        self._plan = plan
        self._read = read
        self._gradients = ExampleGradients(network, data)

    def noisy_mean(self, rows: Array, uniform: Uniform) -> list[Tensor]:
        """Over the expected number of rows, since the true one would tell who was drawn."""
        layout = self._network.layout
        normal = torch.special.ndtri(torch.from_numpy(uniform(layout.size)))
        total = self._plan.noise_multiplier * CLIPPING_NORM * normal
        parts = math.ceil(len(rows) * layout.size / MAX_BATCH_VALUES)
        for part in np.array_split(rows, max(parts, 1)):
            for batch in unpadded(self._data, self._read, part):
                total += self._gradients.clipped_sum(batch)
        mean = total / (self._plan.sample_rate * len(self._data))
        pairs = zip(layout.split(mean.numpy()).values(), self._network.trained, strict=True)
        return [from_stored(torch.tensor(values), like).to(like) for values, like in pairs]
