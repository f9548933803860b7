"""Chooses the optimizer of `--optimizer auto`, by a model's layers and shapes."""

import math
from collections import Counter

from torch import nn

from fedmq_shared.protocol.messages import OptimizerName
from fedmq_shared.torch.model import TorchModel

# An attention block that is written by hand shows only by its embeddings or its normalisation.
_SEQUENCE_LAYERS = (
    *(nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention),
    *(nn.Embedding, nn.EmbeddingBag, nn.LayerNorm),
)


def optimizer_for(network: TorchModel) -> OptimizerName:
    """Muon where no one rate of SGD serves, which is for sequence models and low-rank adapters."""
    task = network.task
    if task.optimizer or task.optimiser or task.step:
        return "sgd"
    is_sequential = any(isinstance(layer, _SEQUENCE_LAYERS) for layer in network.module.modules())
    return "muon" if is_sequential or _has_adapter(network) else "sgd"


def _has_adapter(network: TorchModel) -> bool:
    """Whether two thin trained matrices multiply to the shape of a frozen one, as in LoRA."""
    frozen, trained = set(_matrix_shapes(network, "frozen")), _matrix_shapes(network, "trained")
    thin = Counter((min(shape), max(shape)) for shape in trained)
    return any(
        thin >= Counter([(rank, rows), (rank, columns)])
        for rows, columns in frozen
        for rank, _ in thin
        if rank < min(rows, columns)
    )


def _matrix_shapes(network: TorchModel, part: str) -> list[tuple[int, int]]:
    shapes = (network.layout.slots[name].shape for name in network.layout.names_in(part))
    return [(shape[0], math.prod(shape[1:])) for shape in shapes if len(shape) > 1]
