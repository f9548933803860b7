"""The `Trainer` that needs no PyTorch."""

import math
from collections.abc import Iterator

import numpy as np

from fedmq_client.interfaces import Evaluation, TrainRequest
from fedmq_client.onnx.backend import OnnxBackend
from fedmq_client.onnx.fedfa import FedFA
from fedmq_client.onnx.model import OnnxModel, named
from fedmq_client.onnx.private import example_graph
from fedmq_client.training.fedfa import FeatureStatistics
from fedmq_client.training.loop import LocalTrainer
from fedmq_shared.dataset import Dataset
from fedmq_shared.errors import PeerError
from fedmq_shared.protocol.messages import TrainConfig
from fedmq_shared.scores import finite
from fedmq_shared.tensors.layout import Weights
from fedmq_shared.tensors.packing import Array, Tensors


class OnnxTrainer(LocalTrainer):
    """Trains and scores a bundle's model on one device's data, with onnxruntime."""

    engine = "onnxruntime"

    def __init__(
        self, bundle: bytes, data: Dataset, *, threads: int | None, is_private: bool = False
    ) -> None:
        super().__init__()
        self._is_private = is_private
        self._model = OnnxModel(bundle, threads)
        self._bundle, self.layout = self._model.bundle, self._model.layout
        self.use(data)

    @property
    def can_augment(self) -> bool:
        return self._bundle.fedfa is not None

    def use(self, data: Dataset) -> None:
        self._model.check_fits(data)
        if not self._is_private:  # or a refusal would tell the aggregator of one row's label
            self._model.check_classes(data)
        self._data = data
        self.class_counts = data.class_counts

    def count_classes(self) -> int:
        """How many classes the model tells apart."""
        return self._bundle.classes or 1

    def check_private(self) -> None:
        """Raise `InputError` unless this model can be trained by DP-SGD."""
        example_graph(self._bundle)

    def graph_for(self, tensors: Tensors) -> bytes:
        """The graph that predicts with these tensors, as with any others."""
        return self._bundle.evaluation.onnx

    def initial_weights(self, seed: int) -> None:
        """Only PyTorch can rebuild version 0 from its seed."""

    def evaluate(self, weights: Weights, data: Dataset) -> Evaluation:
        """The score is NaN if it is the task's own metric, which only the aggregator can run."""
        self._model.check_fits(data)
        self._model.check_classes(data)
        outputs, labels, losses = zip(*self._evaluated(weights, data), strict=True)
        loss, rule = -finite(-sum(losses) / len(data)), self._bundle.score
        if rule is None or rule.metric == "score":
            return Evaluation(-loss if rule else math.nan, loss)
        try:
            return Evaluation(rule.apply(np.concatenate(outputs), np.concatenate(labels))[0], loss)
        except ValueError:
            raise PeerError(f"the graph's outputs have no {rule.metric} on its labels") from None

    def outputs(self, weights: Weights, data: Dataset) -> Array:
        self._model.check_fits(data, with_labels=False)
        parts = self._evaluated(weights, data, with_labels=False)
        return np.concatenate([outputs for outputs, _, _ in parts])

    def _evaluated(
        self, weights: Weights, data: Dataset, *, with_labels: bool = True
    ) -> Iterator[tuple[Array, Array, float]]:
        """The outputs, the labels and the summed loss of each batch."""
        bundle, size = self._bundle, self._bundle.batch_size
        kept = 8 * len(data) * (math.prod(bundle.outputs.shape) + math.prod(bundle.labels.shape))
        session = self._model.open(bundle.evaluation, kept)
        tensors, rng = named(self.layout.tensors_of(weights)), np.random.default_rng(0)
        shapes = {"outputs": (size, *bundle.outputs.shape), "loss": ()}

        def run(rows: Array) -> tuple[Array, Array, float]:
            filled = np.pad(rows, (0, size - len(rows)), "edge")
            batch = self._model.read(data, filled, with_labels=with_labels)
            results = self._model.run(session, tensors | batch | session.draw_noise(rng), shapes)
            outputs = results["outputs"][: len(rows)].copy()  # or it would stay in the arena
            return outputs, batch["labels"][: len(rows)], float(results["loss"])

        for start in range(0, len(data), size):
            rows = np.arange(start, min(start + size, len(data)))
            outputs, labels, mean = run(rows)
            of_repeats = (size - len(rows)) * run(rows[-1:])[2] if len(rows) < size else 0
            yield outputs, labels, size * mean - of_repeats

    def _stage_channels(self, config: TrainConfig) -> list[int]:
        return [stage.channels for stage in self._bundle.stages]

    def _backend(self, request: TrainRequest, fedfa: FeatureStatistics | None) -> OnnxBackend:
        bundle, config = self._bundle, request.config
        if config.batch_size != bundle.batch_size and not request.private:
            raise PeerError(
                f"the graphs take batches of {bundle.batch_size}, not {config.batch_size}"
            )
        if not fedfa:
            return OnnxBackend(self._model, self._data, request, None)
        if not bundle.fedfa or (fedfa.aligns and not bundle.aligns):
            raise PeerError(f"the graphs were not made for --augment {config.augment}")
        feeder = FedFA(bundle.stages, fedfa, within_classes=request.within_classes)
        return OnnxBackend(self._model, self._data, request, feeder)
