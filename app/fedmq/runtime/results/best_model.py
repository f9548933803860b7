"""The model that has scored best on the validation data so far."""

from typing import NamedTuple

from fedmq_aggregator.interfaces import Score
from fedmq_aggregator.storage.store import Store
from fedmq_shared.model_files import save_model
from fedmq_shared.storage.tensor_files import read_tensors
from fedmq_shared.tensors.layout import Layout, Weights

BEST_FILE, LAST_FILE = "best.safetensors", "last.safetensors"
CLEAR_LEAD = 0.01  # a smaller one is mostly the noise of the validation data


class _Record(NamedTuple):
    """When the best model was reached, and its scores."""

    round: int
    accuracy: float
    quality: float


class BestModel:
    """Keeps the best weights in memory, and in the run's folder when told to."""

    def __init__(self, store: Store, layout: Layout) -> None:
        self.record: _Record | None = None
        self.weights: Weights | None = None
        self._store = store
        self._layout = layout
        self._is_saved = True
        stored = store.database.fact("best")
        if stored and (tensors := read_tensors(store.folder / BEST_FILE, stored.pop("digest"))):
            self.record, self.weights = _Record(**stored), layout.weights_from(tensors)

    def observe(self, round_: int, score: Score, weights: Weights) -> None:
        if self.record is None or (score.accuracy, score.quality) > self.record[1:]:
            self.record, self._is_saved = _Record(round_, score.accuracy, score.quality), False
            self.weights = weights.copy()

    def clearly_beats(self, score: Score) -> bool:
        """Whether its loss is lower than in `score`, and its accuracy well over."""
        best = self.record
        return bool(
            best and best.accuracy > score.accuracy + CLEAR_LEAD and best.quality > score.quality
        )

    def save(self) -> None:
        if self.record and self.weights and not self._is_saved:
            digest = save_model(self._store.folder, self._layout, self.weights, BEST_FILE)
            with self._store.database.transaction():
                self._store.database.set_fact("best", self.record._asdict() | {"digest": digest})
            self._is_saved = True
