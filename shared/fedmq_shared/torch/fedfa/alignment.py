"""FedFA+'s alignment: draws a client's feature histograms towards the federation's."""

import torch
from torch import Tensor

from fedmq_shared.fedfa import BINS, HISTOGRAM_FLOOR

LOSS_WEIGHT = 0.1


def soft_histogram(features: Tensor) -> Tensor:
    """C×BINS shares of a batch's pooled features, each channel scaled to [0, 1]."""
    pooled = features.flatten(2).mean(2).float()
    low, high = pooled.detach().aminmax(dim=0)
    position = (pooled - low) / (high - low + 1e-6) * (BINS - 1)
    distance = position.unsqueeze(2) - torch.arange(BINS, device=features.device)
    shares = (1 - distance.abs()).relu().mean(0)  # each value is split between two bins
    return (shares + HISTOGRAM_FLOOR) / (1 + BINS * HISTOGRAM_FLOOR)


def symmetric_kl(ours: Tensor, theirs: Tensor) -> Tensor:
    """The mean of KL in both directions, averaged over channels."""
    return ((ours - theirs) * (ours.log() - theirs.log())).sum(1).mean() / 2
