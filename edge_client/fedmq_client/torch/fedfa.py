"""FedFA in a PyTorch model: augmentation after each stage, and FedFA+'s alignment of the last.

Both work through forward hooks, so the model's `state_dict` and evaluation are untouched.
"""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedmq_client.interfaces import TrainRequest
from fedmq_client.training.fedfa import FeatureStatistics, pooling_of
from fedmq_shared.tensors.packing import Array
from fedmq_shared.torch.fedfa.alignment import LOSS_WEIGHT, soft_histogram, symmetric_kl
from fedmq_shared.torch.fedfa.redraw import Redraw, moments_of
from fedmq_shared.torch.fedfa.stages import Stage, after_stages


class FedFA:
    """One round's FedFA.

    With `in_backward`, the alignment loss joins the backward pass by itself, for a training step
    that does not add `penalty` to its loss.
    """

    def __init__(
        self,
        model: nn.Module,
        stages: list[Stage],
        statistics: FeatureStatistics,
        request: TrainRequest,
        *,
        in_backward: bool = False,
    ) -> None:
        self.penalty: Tensor | None = None  # the alignment loss of the latest batch
        self._model = model
        self._stages = stages
        self._statistics = statistics
        self._request = request
        self._in_backward = in_backward
        self._classes: Array | None = None

    def attached(self, classes: Array | None) -> AbstractContextManager[None]:
        """Hook into the model for one batch, whose examples have these classes."""
        self._classes, self.penalty = classes, None
        return after_stages(self._stages, self._after_stage)

    def _after_stage(self, index: int, features: Tensor) -> Tensor:
        if not self._model.training:  # a task's own step may score it
            return features
        noise = self._statistics.draw_noise(index, len(features), self._request.rng)
        if noise is not None:
            features = self._augmented(index, features, noise)
        if self._statistics.aligns and index == len(self._stages) - 1:
            self.penalty = self._alignment_loss(features)
            if self._in_backward and self.penalty is not None:
                features = _WithPenalty.apply(features, self.penalty)
        return features

    def _augmented(self, index: int, features: Tensor, noise: Array) -> Tensor:
        moments, count = moments_of(features, np), len(features)
        self._statistics.track_moments(index, moments.sum(0) / count)
        # A model may fold frames or views into the batch axis, and then the classes do not fit.
        fits = self._classes is not None and len(self._classes) == count
        classes = self._classes if fits else None
        pooling = pooling_of(count, classes, within_classes=self._request.within_classes)
        return Redraw.apply(features, moments, noise, *pooling) if pooling else features

    def _alignment_loss(self, features: Tensor) -> Tensor | None:
        ours, target = soft_histogram(features), self._statistics.target
        self._statistics.track_histogram(ours.numpy(force=True))
        if target is None:
            return None
        return LOSS_WEIGHT * symmetric_kl(ours, torch.from_numpy(target).to(ours.device))


class _WithPenalty(torch.autograd.Function):
    """Passes features on unchanged, and makes any backward pass through them minimise a penalty."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, penalty: Tensor) -> Tensor:
        ctx.one = torch.ones_like(penalty)
        return features.clone()  # the next layer may work in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        return upstream, ctx.one
