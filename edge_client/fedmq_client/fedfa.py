"""FedFA: redraws the mean and spread of each feature map in training, and FedFA+'s alignment.

Both work through forward hooks, so the model's `state_dict` and evaluation are untouched.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedmq_client.alignment import Alignment
from fedmq_client.stages import Stage
from fedmq_shared.tensors import Array, Tensors

CHANCE = 0.5
EPSILON = 1e-6
MOMENTUM = 0.99


def channel_weights(variances: Array) -> Array:
    """k = C·t / Σt with t = S / (1 + S), along the last axis, from the variances across clients."""
    tamed = variances / (1 + variances)
    total = tamed.sum(axis=-1, keepdims=True)
    return np.where(total > 0, tamed.shape[-1] * tamed / np.maximum(total, 1e-30), 1.0)


class Augmenter:
    """One stage. Its arrays are 2×C: a row for the mean μ and one for the spread σ."""

    def __init__(self, channels: int) -> None:
        self.weights = np.ones((2, channels), np.float32)
        self._running = np.zeros((2, channels), np.float32)
        self._mass = 0.0

    @property
    def moments(self) -> Array:
        """The running means of μ and σ, corrected for start-up."""
        return self._running / max(self._mass, EPSILON)

    def __call__(self, features: Tensor, rng: np.random.Generator) -> Tensor:
        # The B×C statistics are tiny, and NumPy handles them with less overhead than PyTorch.
        space = tuple(range(2, features.ndim))
        plain = features.detach().float()
        mean, power = plain.mean(space).numpy(force=True), plain.square().mean(space)
        spread = np.sqrt(np.maximum(power.numpy(force=True) - mean * mean, 0) + EPSILON)
        statistics = np.stack([mean, spread], axis=1)
        centre = statistics.sum(axis=0) / len(statistics)
        self._running += (1 - MOMENTUM) * (centre - self._running)
        self._mass += (1 - MOMENTUM) * (1 - self._mass)

        variance = np.square(statistics - centre).sum(axis=0) / len(statistics)
        noise = rng.standard_normal(statistics.shape, np.float32)
        drawn = statistics + noise * np.sqrt((1 + self.weights) * variance)
        # A map that is flat has no pattern to rescale, only a gradient to blow up.
        scale = np.where(spread > 10 * EPSILON**0.5, drawn[:, 1] / spread, 1)
        shift = drawn[:, 0] - scale * mean
        shape = scale.shape + (1,) * len(space)
        scale_, shift_ = (torch.from_numpy(a.reshape(shape)).to(features) for a in (scale, shift))
        return torch.addcmul(shift_, features, scale_)


class FedFA:
    def __init__(self, stages: list[Stage], *, align: bool) -> None:
        self._stages = stages
        self._augmenters = [Augmenter(stage.channels) for stage in stages]
        self._alignment = Alignment(stages[-1].channels) if align else None
        self._calls: Counter[int] = Counter()
        self._penalty: Tensor | None = None

    @contextmanager
    def attached(self, rng: np.random.Generator) -> Iterator[None]:
        hooks = [
            stage.module.register_forward_hook(partial(self._after_stage, index, rng))
            for index, stage in enumerate(self._stages)
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def end_pass(self) -> Tensor | None:
        """Call after each forward pass; returns the alignment loss, if there is one."""
        self._calls.clear()
        penalty, self._penalty = self._penalty, None
        return penalty

    def statistics(self) -> Tensors:
        """What this client shares. Half precision is ample for a variance across clients."""
        moments = np.concatenate([augmenter.moments for augmenter in self._augmenters], axis=1)
        shared = {"moments": moments.clip(-6e4, 6e4)}
        if self._alignment:
            shared["histogram"] = self._alignment.histogram
        return {name: values.astype(np.float16) for name, values in shared.items()}

    def adopt(self, merged: Tensors) -> None:
        """Take in the federation's statistics, where they fit this model."""
        ends = np.cumsum([stage.channels for stage in self._stages])
        spread = merged.get("moments")
        if spread is not None and spread.shape == (2, ends[-1]):
            parts = np.split(spread.astype(np.float32) ** 2, ends[:-1], axis=1)
            for augmenter, variances in zip(self._augmenters, parts, strict=True):
                augmenter.weights = channel_weights(variances).astype(np.float32)
        if self._alignment and "histogram" in merged:
            self._alignment.adopt(merged["histogram"])

    def _after_stage(
        self, index: int, rng: np.random.Generator, module: nn.Module, _: object, features: Tensor
    ) -> Tensor | None:
        self._calls[index] += 1
        if not module.training or self._calls[index] != self._stages[index].call:
            return None
        if rng.random() < CHANCE:
            features = self._augmenters[index](features, rng)
        if self._alignment and index == len(self._stages) - 1:
            self._penalty = self._alignment(features)
        return features
