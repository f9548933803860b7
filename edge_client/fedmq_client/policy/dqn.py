"""A small deep Q-network with replay and a target network, in NumPy.

At this size PyTorch would spend ten times longer dispatching than computing.
"""

import logging
import math
from collections.abc import Sequence

import numpy as np

from fedmq_shared.tensors.packing import Array, Tensors

log = logging.getLogger("fedmq.client")

HIDDEN = 32
DISCOUNT = 0.2  # at 0.5, clients pass up paying rounds to raise their next bonus
LEARNING_RATE = 0.01
TAU = 0.05  # the share of the gap that the target network closes at each step
ADAM_BETAS = (0.9, 0.99)
FIRST_SHAPE = (13, 32, 2)  # inputs, hidden units and actions, of a stored DQN that states none


class QNetwork:
    """One hidden layer with a linear bypass, which lets it extend a trend past what it has seen."""

    def __init__(self, inputs: int, actions: int) -> None:
        self.weights = np.zeros(sum(map(math.prod, _layer_shapes(inputs, HIDDEN, actions))))
        layers = _layers(self.weights, (inputs, HIDDEN, actions))
        self.into, self.hidden_bias, self.out_of, self.bypass, self.bias = layers

    def __call__(self, states: Array) -> Array:
        return self._forward(states)[1]

    def gradient(self, states: Array, targets: Array) -> Array:
        """The gradient of the mean Huber loss against `targets`, summed over actions."""
        hidden, values = self._forward(states)
        errors = (values - targets).clip(-1, 1) / len(states)
        hidden_errors = errors @ self.out_of.T * (hidden > 0)
        parts = (
            states.T @ hidden_errors,
            hidden_errors.sum(0),
            hidden.T @ errors,
            states.T @ errors,
            errors.sum(0),
        )
        return np.concatenate(parts, axis=None)

    def _forward(self, states: Array) -> tuple[Array, Array]:
        hidden = np.maximum(states @ self.into + self.hidden_bias, 0)
        return hidden, hidden @ self.out_of + states @ self.bypass + self.bias


class DQN:
    """An online and a target network, trained by Adam."""

    def __init__(self, inputs: int, actions: int, rng: np.random.Generator) -> None:
        self._shape = inputs, HIDDEN, actions
        self.online, self.target = QNetwork(inputs, actions), QNetwork(inputs, actions)
        self.online.into[:] = rng.normal(0, inputs**-0.5, self.online.into.shape)
        self.target.weights[:] = self.online.weights
        self._moments = np.zeros((2, len(self.online.weights)))
        self._steps = np.zeros(1)

    def learn(self, states: Array, rewards: Array, next_states: Array) -> None:
        """One Adam step. `rewards` and `next_states` hold an outcome for each state and action."""
        future = self.target(next_states).max(axis=-1)
        gradient = self.online.gradient(states, rewards + DISCOUNT * future)
        self._steps += 1
        corrected = []
        for moment, beta, power in zip(self._moments, ADAM_BETAS, (1, 2), strict=True):
            moment += (1 - beta) * (gradient**power - moment)
            corrected.append(moment / (1 - beta**self._steps))
        self.online.weights -= LEARNING_RATE * corrected[0] / (np.sqrt(corrected[1]) + 1e-8)
        self.target.weights += TAU * (self.online.weights - self.target.weights)

    def state_dict(self) -> Tensors:
        return {
            "shape": np.array(self._shape),
            "online": self.online.weights,
            "target": self.target.weights,
            "moments": self._moments,
            "steps": self._steps,
        }

    def load_state_dict(self, state: Tensors) -> None:
        """Load a DQN of any shape. Weights that it lacked start at 0, which keeps its Q-values."""
        shape = tuple(map(int, state.get("shape", FIRST_SHAPE)))
        if shape != self._shape:
            log.info("Migrated the stored DQN from the shape %s to %s.", shape, self._shape)
        ours = self.online.weights, self.target.weights, *self._moments
        stored = state["online"], state["target"], *state["moments"]
        for vector, saved in zip(ours, stored, strict=True):
            layers = _layers(vector, self._shape)
            layers[0][:, : shape[1]] = 0  # new hidden units keep their random start
            for layer, old in zip(layers, _layers(saved, shape), strict=True):
                copy_overlap(old, layer)
        self._steps[:] = state["steps"]


def copy_overlap(source: Array, destination: Array) -> None:
    """Copy the leading entries that both arrays have, along every axis."""
    shared = tuple(map(slice, map(min, source.shape, destination.shape)))
    destination[shared] = source[shared]


def _layer_shapes(inputs: int, hidden: int, actions: int) -> list[tuple[int, int]]:
    return [(inputs, hidden), (1, hidden), (hidden, actions), (inputs, actions), (1, actions)]


def _layers(weights: Array, shape: Sequence[int]) -> list[Array]:
    """Views of a network's flat weights, one for each matrix and bias."""
    shapes = _layer_shapes(*shape)
    parts = np.split(weights, np.cumsum([math.prod(each) for each in shapes])[:-1])
    return list(map(np.reshape, parts, shapes))
