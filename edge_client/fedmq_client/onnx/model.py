"""A bundle's model: reads batches for its graphs, and runs one graph at a time."""

from collections.abc import Mapping

import numpy as np

from fedmq_shared.dataset import Dataset
from fedmq_shared.errors import InputError, PeerError
from fedmq_shared.graphs.bundle import Example, Graph, unpack_bundle
from fedmq_shared.graphs.memory import check_spare
from fedmq_shared.graphs.session import Session
from fedmq_shared.tensors.packing import Array, Tensors

_MODEL_COPIES = 3  # that a round holds outside the graph: weights, velocity and the update


class OnnxModel:
    """A peer's graphs, whose results are checked before they are used."""

    def __init__(self, bundle: bytes, threads: int | None) -> None:
        self.bundle, self.layout = unpack_bundle(bundle)
        check_spare(_MODEL_COPIES * self.layout.dense_bytes)
        self._threads = threads
        self._session: Session | None = None

    def open(self, graph: Graph, kept: int = 0) -> Session:
        """The session of this graph. Only one is held, so that only one takes memory."""
        if self._session is None or self._session.graph is not graph or kept:
            self._session = None
            reserved = _MODEL_COPIES * self.layout.dense_bytes + self.bundle.feed_bytes(graph)
            self._session = Session(graph, self._threads, reserved + kept)
        return self._session

    def run(
        self, session: Session, feed: Tensors, shapes: Mapping[str, tuple[int, ...]]
    ) -> Tensors:
        self._session = None  # after a failure, its memory is freed and measured anew
        results = session.run(feed)
        for name, shape in shapes.items():
            if (found := results.get(name)) is None or found.dtype != "f4" or found.shape != shape:
                raise PeerError(f"the graph gives no {name} of shape {shape}")
        self._session = session
        return results

    def read(self, data: Dataset, rows: Array, *, with_labels: bool = True) -> Tensors:
        inputs, labels = _arrays(data, rows)
        takes = self.bundle.labels
        if not with_labels:
            labels = np.zeros((len(rows), *takes.shape))
        return {
            "inputs": np.ascontiguousarray(inputs, self.bundle.inputs.dtype),
            "labels": np.ascontiguousarray(labels, takes.dtype).reshape(len(rows), *takes.shape),
        }

    def check_fits(self, data: Dataset, *, with_labels: bool = True) -> None:
        bundle = self.bundle
        if not len(data):
            raise InputError(f"{data.name} is empty. Give it at least one example.")
        inputs, labels = (
            Example(a.dtype.name, a.shape[1:]) for a in _arrays(data, np.zeros(1, int))
        )
        if inputs.shape != bundle.inputs.shape or not _converts(inputs, bundle.inputs):
            raise _misfit(data, f"inputs of {bundle.inputs}", str(inputs))
        if not with_labels:
            return
        if _squeezed(labels) != _squeezed(bundle.labels) or not _converts(labels, bundle.labels):
            raise _misfit(data, f"labels of {bundle.labels}", str(labels))

    def check_classes(self, data: Dataset) -> None:
        bundle = self.bundle
        if bundle.classes and data.has_plain_labels:
            found = np.setdiff1d(data.labels, bundle.score.ignored if bundle.score else ())
            if len(found) and not 0 <= found[0] <= found[-1] < bundle.classes:
                takes = f"classes from 0 to {bundle.classes - 1}"
                raise _misfit(data, takes, f"labels from {found[0]:g} to {found[-1]:g}")


def _arrays(data: Dataset, rows: Array) -> tuple[Array, Array]:
    inputs, labels = data.batch(rows)
    return np.asarray(inputs), np.asarray(inputs if labels is None else labels)


def named(tensors: Tensors) -> Tensors:
    return {f"tensor/{name}": values for name, values in tensors.items()}


def _converts(found: Example, wanted: Example) -> bool:
    return np.can_cast(found.dtype, wanted.dtype, "same_kind")


def _squeezed(example: Example) -> list[int]:
    return [side for side in example.shape if side != 1]


def _misfit(data: Dataset, takes: str, has: str) -> InputError:
    return InputError(
        f"The run's model takes {takes}, but {data.name} has {has}. "
        "Give this device data of the same form as the aggregator's."
    )
