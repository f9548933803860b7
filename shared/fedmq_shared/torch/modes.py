"""Puts a model into the mode in which it trains."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def train_mode(model: nn.Module) -> None:
    """As `model.train()`, but a frozen BatchNorm's statistics stay, or they would be sent."""
    model.train()
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and layer.affine and not layer.weight.requires_grad:
            layer.eval()
