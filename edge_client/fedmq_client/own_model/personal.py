"""A model for each device: layers of which it keeps its own version, and training on its own."""

import threading
from collections.abc import Iterable, Sequence

import numpy as np

from fedmq_client.interfaces import Trainer, TrainRequest, TrainResult
from fedmq_client.own_model.earlier_runs import folder_of, set_aside
from fedmq_client.state_store import StateStore
from fedmq_shared.protocol.messages import TrainConfig
from fedmq_shared.tensors.layout import Layout, Weights
from fedmq_shared.tensors.packing import Tensors


class LocalLayers:
    """The device's own version of some layers, which the global model never overwrites.

    Their changes are still sent, so the global model has the devices' mean and works by itself.
    """

    def __init__(
        self, layout: Layout, layers: Sequence[str], store: StateStore, run: bytes
    ) -> None:
        self._layout = layout
        self._names = [name for layer in layers for name in layout.tensors_in(layer)]
        self._store = store
        self._run = np.frombuffer(run, np.uint8)
        saved = _saved_layers(store, run) if self._names else {}
        self._own = {name: saved[f"own/{name}"] for name in self._names if saved}

    def applied_to(self, weights: Weights) -> Weights:
        if not self._own:
            return weights
        return self._layout.weights_from(self._layout.tensors_of(weights) | self._own)

    def keep(self, start: Weights, result: TrainResult) -> None:
        if self._names:
            tensors = self._layout.tensors_of(_after(start, result))
            self._own = {name: tensors[name].copy() for name in self._names}
            saved = {f"own/{name}": values for name, values in self._own.items()}
            self._store.save("personal", saved | {"run": self._run})


def _saved_layers(store: StateStore, run: bytes) -> Tensors:
    """The layers that the device has of this run. Those of another are set aside."""
    if store.folder is None:
        return {}
    saved = store.load("personal")
    if saved and saved["run"].tobytes() == run:
        return saved
    if saved:
        set_aside(store.folder, run)
    return StateStore(folder_of(run, store.folder)).load("personal")  # if it was here before


def trained_alone(
    trainer: Trainer,
    weights: Weights,
    config: TrainConfig,
    rates: Iterable[float],
    rng: np.random.Generator,
) -> Weights:
    """The weights after a round of training at each of these rates, with no other device."""
    for rate in rates:
        request = TrainRequest(weights, config, rate, {}, rng, threading.Event())
        weights = _after(weights, trainer.train(request))
    return weights


def _after(start: Weights, result: TrainResult) -> Weights:
    return Weights(start.vector + result.delta, start.buffers | result.buffers, start.frozen)
