"""What a device keeps of a run: the final model, or its personal one."""

from collections.abc import Callable
from pathlib import Path

from fedmq_client.session.earlier_runs import set_aside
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

    def __call__(self, weights: Weights, threshold: float | None, run: bytes) -> None:
        self.weights, folder = weights, self._folder
        if folder is None:
            return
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
        model_files.save_model(folder, self._layout, weights, run=run)
