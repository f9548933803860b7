"""Local training with PyTorch."""

import logging
import math
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedmq_client.fedfa import FedFA
from fedmq_client.jitter import jittered
from fedmq_client.learner import Learned, Lesson, examples_per_round
from fedmq_client.sgd import SGD, Borrowed
from fedmq_client.stages import NO_STAGES, stages_of
from fedmq_shared.examples import Examples
from fedmq_shared.layout import Weights
from fedmq_shared.messages import Recipe
from fedmq_shared.network import Network, main_output
from fedmq_shared.task import Task
from fedmq_shared.tensors import Array

log = logging.getLogger("fedmq.client")


class Trainer:
    def __init__(self, task: Task, data: Examples, device: str) -> None:
        self._task = task
        self._data = data
        self._network = Network(task, 0, device, data)
        self._fedfa: dict[object, FedFA | None] = {}
        self.layout = self._network.layout
        self.class_counts = data.class_counts
        self.examples = len(data)

    @property
    @torch.no_grad()
    def outputs(self) -> int:
        """How many classes the model tells apart."""
        self._network.module.eval()
        return main_output(self._network.outputs(self._data.inputs(np.zeros(2, int))))[0].numel()

    def initial_weights(self, seed: int) -> Weights:
        return Network(self._task, seed, "cpu", self._data).read()

    def train(self, lesson: Lesson) -> Learned:
        network = self._network
        network.load(lesson.weights)
        start = network.flatten(network.trained)  # as loaded: a half-precision model rounds it
        fedfa = self._fedfa_for(lesson.recipe)
        if fedfa:
            fedfa.adopt(lesson.features)
        network.module.train()
        _hold_frozen_statistics(network.module)
        with fedfa.attached(lesson.rng) if fedfa else nullcontext():
            (self._take_own_steps if self._task.step else self._descend)(lesson, fedfa)
        delta = network.flatten(network.trained)
        delta -= start
        changed = {
            name: values
            for name, values in network.extras("buffer").items()
            if not np.array_equal(values, lesson.weights.extras[name])
        }
        return Learned(delta, changed, fedfa.statistics() if fedfa else {})

    def _descend(self, lesson: Lesson, fedfa: FedFA | None) -> None:
        network, offset = self._network, None
        optimiser: SGD | Borrowed = (
            Borrowed(self._torch_optimiser(lesson))
            if self._task.optimiser
            else SGD(network.trained, lesson.recipe, lesson.learning_rate)
        )
        for inputs, labels in self._batches(lesson):
            outputs = network.outputs(inputs)
            if lesson.recipe.logit_offset and network.classifies(labels):
                offset = self._log_prior(outputs) if offset is None else offset
                outputs = outputs + offset
            loss = network.loss(outputs, labels)
            if fedfa and (penalty := fedfa.end_pass()) is not None:
                loss = loss + penalty
            optimiser.step(loss)

    def _take_own_steps(self, lesson: Lesson, fedfa: FedFA | None) -> None:
        assert self._task.step
        network, optimiser = self._network, self._torch_optimiser(lesson)
        for inputs, labels in self._batches(lesson):
            optimiser.zero_grad()
            batch = network.fitted(inputs), labels.to(network.device)
            self._task.step(network.module, *batch, optimiser)
            if fedfa:
                fedfa.end_pass()

    def _torch_optimiser(self, lesson: Lesson) -> "torch.optim.Optimizer":
        trained, rate, recipe = self._network.trained, lesson.learning_rate, lesson.recipe
        if self._task.optimiser:
            return self._task.optimiser(trained, rate)
        return torch.optim.SGD(trained, rate, recipe.momentum, weight_decay=recipe.weight_decay)

    def _batches(self, lesson: Lesson) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in batches(len(self._data), lesson.recipe, lesson.rng):
            if lesson.cancelled.is_set():
                return
            inputs, labels = self._data.batch(rows)
            yield jittered(inputs, lesson.recipe.image_augment, lesson.rng), labels

    def _log_prior(self, outputs: Tensor) -> Tensor:
        """Explains the device's own skew, so that the shared weights need not learn it."""
        counts = np.pad(self.class_counts, (0, outputs.shape[1] - len(self.class_counts))) + 1.0
        return torch.from_numpy(np.log(counts / counts.max())).to(outputs)

    def _fedfa_for(self, recipe: Recipe) -> FedFA | None:
        key = recipe.augment, recipe.augment_layers
        if recipe.augment != "none" and key not in self._fedfa:
            stages = stages_of(self._network, self._data, recipe.augment_layers)
            self._fedfa[key] = FedFA(stages, recipe.augment) if stages else None
            if not stages:
                log.info(NO_STAGES)
        return self._fedfa.get(key)


def _hold_frozen_statistics(model: nn.Module) -> None:
    """A frozen BatchNorm would otherwise go on changing, and have to be sent."""
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and layer.affine and not layer.weight.requires_grad:
            layer.eval()


def batches(examples: int, recipe: Recipe, rng: np.random.Generator) -> Iterator[Array]:
    """Shuffled batches of nearly equal size, so that no last one is too small for BatchNorm."""
    total = max(2, examples_per_round(examples, recipe))
    passes = [rng.permutation(examples) for _ in range(math.ceil(total / examples))]
    count = math.ceil(total / recipe.batch_size)
    if recipe.batch_size > 1:
        count = min(count, total // 2)
    yield from np.array_split(np.concatenate(passes)[:total], count)
