"""What a device keeps of a run: the final model, or its personal one."""

from pathlib import Path

from fedmq_shared.config.settings import Settings
from fedmq_shared.model_files import save_description, save_model
from fedmq_shared.schema import Schema
from fedmq_shared.tensors.layout import Layout, Weights


class FinalModelKeeper:
    """Takes the model at the end of a run, and writes it into the client's folder."""

    def __init__(
        self,
        layout: Layout,
        folder: Path | None,
        description: tuple[Settings, Schema | None] | None,
    ) -> None:
        self.weights: Weights | None = None
        self._layout = layout
        self._folder = folder
        self._description = description

    def __call__(self, weights: Weights, threshold: float | None) -> None:
        self.weights = weights
        if self._folder is None:
            return
        save_model(self._folder, self._layout, weights)
        if self._description:
            settings, schema = self._description
            schema = schema and schema.model_copy(update={"threshold": threshold})
            save_description(self._folder, settings, schema)
