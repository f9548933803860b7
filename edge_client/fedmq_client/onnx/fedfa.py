"""Passes FedFA's noise into a graph, and its feature statistics out."""

import numpy as np

from fedmq_client.training.fedfa import FeatureStatistics, Pooling, pooling_of
from fedmq_shared.fedfa import BINS
from fedmq_shared.graphs.bundle import FeatureShape
from fedmq_shared.tensors.packing import Array, Tensors


class FedFA:
    """One round's FedFA. A graph cannot branch, so a stage that is left alone gets zero noise."""

    def __init__(
        self,
        stages: tuple[FeatureShape, ...],
        statistics: FeatureStatistics,
        *,
        within_classes: bool,
    ) -> None:
        self._statistics = statistics
        self._stages = stages
        self._within_classes = within_classes
        self._drawn: list[int] = []

    def feed(
        self, size: int, distinct: int, classes: Array | None, rng: np.random.Generator
    ) -> Tensors:
        """The inputs for a batch of `size` examples, in which the first `distinct` are repeated."""
        feed, self._drawn = self._alignment_feed(), []
        for index, stage in enumerate(self._stages):
            pooling = None
            if (noise := self._statistics.draw_noise(index, stage.rows, rng)) is not None:
                self._drawn.append(index)
                if stage.rows != size:
                    pooling = self._pooling(stage.rows, None)
                elif self._pooling(distinct, classes):
                    pooling = self._pooling(size, classes)
            if noise is None or pooling is None:
                noise = np.zeros((stage.rows, 2, stage.channels), np.float32)
            means, divisor = pooling or Pooling(None, stage.rows)
            if means is None:
                means = np.full((stage.rows, stage.rows), 1 / stage.rows, np.float32)
            feed[f"redraw/{index}"], feed[f"means/{index}"] = noise, means
            feed[f"divisor/{index}"] = np.array(divisor, np.float32)
        return feed

    def result_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {
            f"moments/{index}": (2, stage.channels) for index, stage in enumerate(self._stages)
        }
        if self._statistics.aligns:
            shapes["histogram"] = self._stages[-1].channels, BINS
        return shapes

    def track(self, results: Tensors) -> None:
        """Take in what the graph gave for the latest feed."""
        for index in self._drawn:
            self._statistics.track_moments(index, results[f"moments/{index}"])
        if self._statistics.aligns:
            self._statistics.track_histogram(results["histogram"])

    def _pooling(self, count: int, classes: Array | None) -> Pooling | None:
        classes = None if classes is None else classes[:count]
        return pooling_of(count, classes, within_classes=self._within_classes)

    def _alignment_feed(self) -> Tensors:
        target = self._statistics.target
        aligned = np.array(target is not None, np.float32)
        if target is None:
            target = np.full((self._stages[-1].channels, BINS), 1 / BINS, np.float32)
        return {"target": target, "aligned": aligned}
