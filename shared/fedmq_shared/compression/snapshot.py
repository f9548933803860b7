"""A whole model, losslessly, at about a byte an entry.

The weights that clients hold start on a grid, and patches keep them on one. So each tensor can be
sent as one exact patch.
"""

import numpy as np

from fedmq_shared.compression.entropy import pack_patch, unpack_patches
from fedmq_shared.compression.patch import eight_bit, exact_patch
from fedmq_shared.protocol.binary import Buffer
from fedmq_shared.tensors.layout import Layout, Weights
from fedmq_shared.tensors.packing import Array


def on_grid(weights: Weights, layout: Layout) -> Weights:
    """The weights with each tensor rounded to 8 bits. This is version 0 as clients hold it."""
    vector = np.zeros_like(weights.vector)
    for span in layout.spans.values():
        eight_bit(weights.vector[span]).add_to(vector[span])
    return Weights(vector, dict(weights.buffers), weights.frozen)


def pack_snapshot(vector: Array, layout: Layout) -> bytes | None:
    """One exact patch for each tensor, or None if some tensor has left its grid."""
    parts = []
    for span in layout.spans.values():
        patch = exact_patch(vector[span])
        if patch is None:
            return None
        parts.append(pack_patch(patch))
    return b"".join(parts)


def unpack_snapshot(payload: Buffer, layout: Layout) -> Array:
    spans = layout.spans.values()
    patches = unpack_patches(payload, [span.stop - span.start for span in spans])
    vector = np.zeros(layout.size, np.float32)
    for span, patch in zip(spans, patches, strict=True):
        patch.add_to(vector[span])
    return vector
