"""What a device keeps of a run: the final model, its personal one, or the one in use."""

from collections.abc import Callable
from pathlib import Path

from fedmq_client.own_model.earlier_runs import set_aside
from fedmq_shared import model_files
from fedmq_shared.config.settings import Settings
from fedmq_shared.schema import Schema
from fedmq_shared.tensors.layout import Layout, Weights
from fedmq_shared.tensors.packing import Tensors

MakeGraph = Callable[[Tensors], bytes | None]
"""Gives the graph that predicts with these tensors, if the model needs one and has one."""


class FinalModelKeeper:
    """Takes the model at the end of a run, and writes it into the client's folder."""

    def __init__(
        self,
        layout: Layout,
        folder: Path | None,
        description: tuple[Settings, Schema | None] | None,
        make_graph: MakeGraph = lambda _: None,
    ) -> None:
        self.weights: Weights | None = None
        self._layout = layout
        self._folder = folder
        self._description = description
        self._make_graph = make_graph
        self._described = b""  # the run whose description the folder holds

    def __call__(self, weights: Weights, threshold: float | None, run: bytes) -> None:
        self.weights = weights
        if self._folder:
            self._describe(self._folder, weights, threshold, run)
            model_files.save_model(self._folder, self._layout, weights, run=run)

    def put_into_use(
        self, weights: Weights, threshold: float | None, run: bytes, round_: int
    ) -> Path:
        """Write a round's model. Within a run only that one file changes. Returns the folder."""
        assert self._folder
        if self._described != run:
            self._describe(self._folder, weights, None, run)
        model_files.save_model(
            self._folder, self._layout, weights, run=run, round_=round_, threshold=threshold
        )
        return self._folder

    def _describe(
        self, folder: Path, weights: Weights, threshold: float | None, run: bytes
    ) -> None:
        model_files.check_replaceable(folder)
        graph = self._make_graph(self._layout.tensors_of(weights))
        folder.mkdir(parents=True, exist_ok=True)
        set_aside(folder, run)
        if model_files.run_of_model(folder) != run:
            model_files.remove_model(folder)
        if self._description:
            settings, schema = self._description
            schema = schema and schema.model_copy(update={"threshold": threshold})
            model_files.save_description(folder, settings, schema)
        model_files.save_graph(folder, graph)
        self._described = run
