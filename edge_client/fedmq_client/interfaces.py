"""What the client needs from whatever trains its model."""

import threading
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fedmq_shared.dataset import Dataset
from fedmq_shared.protocol.messages import TrainConfig
from fedmq_shared.tensors.layout import Layout, Weights
from fedmq_shared.tensors.packing import Array, Tensors


class PrivateSteps(NamedTuple):
    """One round of DP-SGD: all that its cost in privacy depends on."""

    noise_multiplier: float
    sample_rate: float
    steps: int


@dataclass(frozen=True)
class TrainRequest:
    """What a round of local training starts from."""

    weights: Weights
    config: TrainConfig
    learning_rate: float
    features: Tensors  # the federation's FedFA statistics; empty if they are unchanged
    rng: np.random.Generator
    cancelled: threading.Event
    within_classes: bool = False  # whether FedFA takes its batch variance within classes
    private: PrivateSteps | None = None
    seeds_noise: bool = False  # only a simulation may draw DP-SGD's noise from `rng`
    correction: Array | None = None  # to add to each gradient


@dataclass(frozen=True)
class TrainResult:
    """What a round of local training changed."""

    delta: Array  # trained weights minus those of the request
    buffers: Tensors  # the buffers that changed
    features: Tensors  # this client's FedFA statistics
    mean_gradient: Array | None = None  # under a correction, and without it


class Evaluation(NamedTuple):
    """How well some weights do on some data."""

    score: float  # accuracy, R² or the task's metric
    loss: float


class Trainer(Protocol):
    """A model together with one device's data."""

    @property
    def layout(self) -> Layout: ...

    @property
    def class_counts(self) -> Array: ...

    @property
    def examples(self) -> int: ...

    @property
    def can_augment(self) -> bool:
        """Whether FedFA has a stage in this model."""

    def use(self, data: Dataset) -> None:
        """Train on `data` from now on."""

    def initial_weights(self, seed: int) -> Weights | None:
        """Version 0, if this trainer can build it from the seed."""

    def train(self, request: TrainRequest) -> TrainResult: ...

    def evaluate(self, weights: Weights, data: Dataset) -> Evaluation: ...

    def outputs(self, weights: Weights, data: Dataset) -> Array:
        """The model's main output for every example, in evaluation mode."""

    def state_dict(self) -> Tensors:
        """A copy of all that is carried from one round to the next."""

    def load_state_dict(self, state: Tensors) -> None: ...


def examples_per_round(examples: int, config: TrainConfig) -> int:
    """How many examples a round trains on, counting repeats."""
    wanted = max(1, round(examples * config.epochs))
    return min(wanted, config.max_steps * config.batch_size) if config.max_steps else wanted


def shortened(config: TrainConfig, examples: int, work: float) -> TrainConfig:
    """The settings for this share of a round's steps, and for at least one."""
    if work >= 1:
        return config
    steps = round(work * examples_per_round(examples, config) / config.batch_size)
    return config._replace(max_steps=max(1, steps))
