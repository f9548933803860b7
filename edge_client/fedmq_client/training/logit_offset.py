"""The logit offset: the device's log class prior, which the model then need not learn."""

import numpy as np

from fedmq_shared.tensors.packing import Array


def log_prior(class_counts: Array, classes: int) -> Array:
    counts = np.pad(class_counts, (0, classes - len(class_counts))) + 1.0
    offset: Array = np.log(counts / counts.max())
    return offset
