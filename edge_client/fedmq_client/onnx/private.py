"""Each example's clipped gradient, from a graph that is not trusted."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from fedmq_client.onnx.model import OnnxModel
from fedmq_client.training.batches import Uniform
from fedmq_client.training.noise import CLIPPING_NORM
from fedmq_shared.errors import InputError, OutOfMemory, PeerError
from fedmq_shared.graphs.bundle import Bundle, Graph
from fedmq_shared.graphs.inspection import check_fixed_shapes
from fedmq_shared.tensors.packing import Array, Tensors


def example_graph(bundle: Bundle) -> Graph:
    if isinstance(bundle.per_example, str):
        raise InputError(
            f"The run's model cannot be trained privately: {bundle.per_example:.300}. "
            "The aggregator needs another, such as --model scatternet or mlp."
        )
    # Examples share one pool of memory, so one that took more could make the others fail.
    check_fixed_shapes(bundle.per_example.onnx)
    return bundle.per_example


class ExampleGradients:
    """Runs a graph on one example at a time, and keeps nothing of a run but a clipped gradient.

    So whatever the graph computes, one example moves a step's sum by the clipping norm at most.
    `tensors` are the model's, and `read` gives a batch of some rows.
    """

    def __init__(
        self,
        model: OnnxModel,
        tensors: Tensors,
        read: Callable[[Array, np.random.Generator], Tensors],
    ) -> None:
        self._model = model
        self._tensors = tensors
        self._read = read
        self._session = model.open(example_graph(model.bundle))
        # A graph that cannot run at all is reported, so it is tried on what is not private.
        takes = {"inputs": model.bundle.inputs, "labels": model.bundle.labels}
        blank = {name: np.zeros((1, *each.shape), each.dtype) for name, each in takes.items()}
        self._gradient(blank, np.random.default_rng(0))

    def clipped(self, rows: Array, uniform: Uniform) -> Iterator[Array]:
        """An example that fails, or is not finite, is left out: an error would give it away."""
        for row in rows[:, None]:
            # From a shared stream, the numbers would tell the graph how many examples came before.
            rng = np.random.default_rng(uniform(4).view(np.uint64))
            with suppress(PeerError, OutOfMemory):
                gradient = self._gradient(self._read(row, rng), rng).astype(np.float64)
                norm = math.sqrt(np.einsum("i,i", gradient, gradient))
                if math.isfinite(norm):
                    gradient *= CLIPPING_NORM / max(norm, CLIPPING_NORM)
                    yield gradient

    def _gradient(self, example: Tensors, rng: np.random.Generator) -> Array:
        feed = self._tensors | example | self._session.draw_noise(rng)
        shapes = {"gradient": (self._model.layout.size,)}
        return self._model.run(self._session, feed, shapes)["gradient"]
