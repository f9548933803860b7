"""DP-SGD's gradient: the mean of clipped gradients, with Gaussian noise."""

from collections.abc import Iterable
from statistics import NormalDist

import numpy as np

from fedmq_client.interfaces import PrivateSteps
from fedmq_shared.tensors.packing import Array

CLIPPING_NORM = 1.0


def noisy_mean(
    clipped: Iterable[Array], uniform: Array, plan: PrivateSteps, examples: int
) -> Array:
    """The mean of a step's clipped gradients, with noise from a uniform number for each weight.

    It divides by the expected size of the batch, since the true one would tell who was drawn.
    """
    normal = np.fromiter(map(NormalDist().inv_cdf, uniform.data), np.float64, len(uniform))
    total = plan.noise_multiplier * CLIPPING_NORM * normal
    for gradient in clipped:
        total += gradient
    return total / (plan.sample_rate * examples)
