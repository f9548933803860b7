"""Chooses the optimizer of `--optimizer auto`, by a model's layers and their first weights."""

import math
from collections import Counter

from torch import nn

from fedmq_shared.dataset import Dataset
from fedmq_shared.protocol.messages import OptimizerName
from fedmq_shared.torch.datasets import read_batch
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.nested import tensors_in

MIN_SIGNAL = 0.01  # PyTorch's own initialisation keeps a sixth in each layer with a ReLU

# An attention block that is written by hand shows only by its embeddings or its normalisation.
_SEQUENCE_LAYERS = (
    *(nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention),
    *(nn.Embedding, nn.EmbeddingBag, nn.LayerNorm),
)
_NORMALISING_LAYERS = nn.modules.batchnorm._NormBase, nn.GroupNorm
_GAIN_OVER_RELU = {nn.Tanh: 2.0, nn.Sigmoid: 1 / 8}  # in variance, near 0


def optimizer_for(network: TorchModel, sample: Dataset | None) -> OptimizerName:
    """Muon where no one rate of SGD serves: sequence models, adapters, and a fading signal."""
    if network.task.has_own_training:
        return "sgd"
    is_sequential = any(isinstance(layer, _SEQUENCE_LAYERS) for layer in network.module.modules())
    if is_sequential or _has_adapter(network) or _signal_kept(network, sample) < MIN_SIGNAL:
        return "muon"
    return "sgd"


def _signal_kept(network: TorchModel, sample: Dataset | None) -> float:
    """About the share of its input's variance that reaches the last layer, by He's formula."""
    uses = _uses(network, sample) if sample else Counter()
    kept = last = 1.0
    for layer in network.module.modules():
        if isinstance(layer, _NORMALISING_LAYERS):
            kept = last = 1.0
        kept *= _GAIN_OVER_RELU.get(type(layer), 1.0)
        for weight in layer.parameters(recurse=False):
            if weight.requires_grad and weight.ndim > 1 and weight.numel():
                gain = min(1.0, float(weight.detach().norm()) ** 2 / len(weight) / 2)
                kept *= last * gain ** max(0, uses[id(weight)] - 1)
                last = gain
    return kept


def _uses(network: TorchModel, sample: Dataset) -> Counter[int]:
    """How often a forward pass uses each parameter, by its id. A recurrence does so many times."""
    weights = network.read()
    network.module.eval()
    outputs = network.outputs(read_batch(sample, sample.trial_rows()[0])[0])
    network.load(weights)  # a layer may note what it has seen
    waiting = [output.grad_fn for output in tensors_in(outputs) if output.grad_fn]
    uses, seen = Counter[int](), set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node and hasattr(node, "variable"):
                uses[id(node.variable)] += 1
            elif node and node not in seen:
                seen.add(node)
                waiting.append(node)
    return uses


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
