"""What the client needs from whatever trains its model."""

import threading
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedmq_shared.layout import Layout, Weights
from fedmq_shared.messages import Recipe
from fedmq_shared.tensors import Array, Tensors


@dataclass(frozen=True)
class Lesson:
    weights: Weights
    recipe: Recipe
    learning_rate: float
    features: Tensors  # the federation's FedFA statistics; empty when they are not news
    rng: np.random.Generator
    cancelled: threading.Event


@dataclass(frozen=True)
class Learned:
    delta: Array
    extras: Tensors  # the buffers that changed
    features: Tensors


class Learner(Protocol):
    @property
    def layout(self) -> Layout: ...

    @property
    def class_counts(self) -> Array: ...

    @property
    def examples(self) -> int: ...

    def initial_weights(self, seed: int) -> Weights: ...

    def train(self, lesson: Lesson) -> Learned: ...


def examples_per_round(examples: int, recipe: Recipe) -> int:
    wanted = max(1, round(examples * recipe.epochs))
    return min(wanted, recipe.max_steps * recipe.batch_size) if recipe.max_steps else wanted
