"""Sorts a device's examples as they arrive: into normal ones, a fault, and a drift.

New examples are reviewed in blocks. Unusual blocks make an episode, which is not learned while it
is undecided. It is a fault if it passes, and a drift if it lasts or the fleet shares it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import numpy as np

from fedmq_shared.dataset import Dataset, Unlabelled
from fedmq_shared.protocol.messages import FindingKind
from fedmq_shared.tensors.packing import Array, Tensors

BLOCK = 16  # examples
EPISODE_BLOCKS = 2  # so many unusual ones are reported, and so many usual ones in a row end it
LASTING, LASTING_WITH_LABELS = 256, 64  # examples, at least
MEMORY, MAX_MEMORY = 128, 4096  # examples
NEW_SHARE, MIN_NEW = 0.1, 32  # of its examples, which a device must gain before it offers them
MAX_EXAMPLES = 20_000  # or as many as the device began with
SETTLING_ROUNDS = 30  # the longest wait for a model that has learned what is normal

Judge = Callable[[Dataset], Callable[[Dataset], bool]]
"""From the normal examples, makes the test of whether a block is unusual."""


@dataclass
class _Marks:
    """Where the watch stands. A place is a row's number in the order of arrival."""

    rows: int = 0  # that have arrived
    reviewed: int = 0  # the place up to which examples are reviewed
    offered: int = 0  # and were offered
    drifted: int = 0  # the place after which the latest drift began
    faults: list[tuple[int, int]] = field(default_factory=list)  # each after a place, up to one
    episode: tuple[int, int] | None = None  # likewise
    unusual_blocks: int = 0  # in the episode
    calm_blocks: int = 0  # since its last unusual one
    evidence: int = 0  # a CUSUM of unusual examples, from which each usual one takes a half
    seen: int = 0  # examples reviewed
    seen_at_drift: int | None = None
    most: int = MAX_EXAMPLES
    memory: int = MEMORY  # how many examples it takes to know what is normal
    learning: int = MEMORY  # how many of those are still to come
    learned_in: int = 0  # the round in which the last of them came


class DriftWatch:
    """Knows which of a device's examples to learn from, and what to tell the aggregator."""

    def __init__(self, data: Dataset, saved: Tensors) -> None:
        """With nothing `saved`, all of `data` is normal."""
        self.findings: list[tuple[FindingKind, int, int]] = []
        """Each with the examples seen by then, and how many it is about. The caller empties it."""
        self._marks = _Marks(most=max(MAX_EXAMPLES, len(data)))
        self._keys, self._key_places = np.zeros(0, np.uint64), np.zeros(0, np.int64)
        if saved:
            self._marks = msgspec.json.decode(saved["marks"].tobytes(), type=_Marks)
            self._keys, self._key_places = saved["keys"], saved["places"]
        self.take(data)
        if not saved:
            self._accept(np.argsort(self._places), 0)
            self._offer()

    @property
    def progress(self) -> tuple[int, int]:
        """Changes whenever the examples to learn from may have."""
        return self._marks.reviewed, self._marks.drifted

    def state_dict(self) -> Tensors:
        marks = np.frombuffer(msgspec.json.encode(self._marks), np.uint8)
        return {"marks": marks, "keys": self._keys, "places": self._key_places}

    def take(self, data: Dataset) -> None:
        """Take the device's data as it is now. Rows that are new get the next places."""
        assert data.keys is not None and data.row_keys is not None
        keys, first = np.unique(data.row_keys, return_index=True)
        is_known = np.isin(keys, self._keys, assume_unique=True)
        places, marks = np.zeros(len(keys), np.int64), self._marks
        places[is_known] = self._key_places[np.searchsorted(self._keys, keys[is_known])]
        places[~is_known] = marks.rows + 1 + np.argsort(np.argsort(first[~is_known]))
        marks.rows += int((~is_known).sum())
        marks.faults = [fault for fault in marks.faults if fault[1] >= places.min()]
        self._keys, self._key_places = keys, places
        self._data, self._places = data, places[np.searchsorted(keys, data.keys)]

    def normal(self) -> Dataset:
        """The examples to learn from."""
        rows = np.sort(self._normal_rows())
        subset = self._data.subset(rows)
        subset.draws = None if self._data.draws is None else self._data.draws[rows]
        return subset

    def review(self, judge: Judge | None, round_: int, *, is_resting: bool) -> None:
        """Review what has arrived. `judge` is None while the device holds no model."""
        marks, is_unusual = self._marks, None
        waiting = np.flatnonzero(self._places > marks.reviewed)
        if len(waiting) < (1 if marks.learning else BLOCK):
            return
        waiting = waiting[np.argsort(self._places[waiting], kind="stable")]
        if not len(self._normal_rows()):  # all that it knew was rotated away
            marks.learning, marks.episode = marks.memory, None
        while len(waiting):
            if marks.learning:
                block, waiting = np.split(waiting, [marks.learning])
                self._accept(block, round_)
                continue
            is_settled = round_ > marks.learned_in + (0 if is_resting else SETTLING_ROUNDS)
            if not (judge and is_settled and len(waiting) >= BLOCK):
                break
            is_unusual = is_unusual or judge(self.normal())
            block, waiting = np.split(waiting, [BLOCK])
            self._add_block(block, round_, is_unusual=is_unusual(self._data.subset(block)))
        self._offer()

    def _offer(self) -> None:
        marks, places = self._marks, self._places[self._normal_rows()]
        new = int((places > marks.offered).sum())
        # While the memory fills, each offer doubles what the model has seen of it.
        doubling = marks.memory - marks.learning - new if marks.learning else 0
        if not marks.episode and new >= max(MIN_NEW, NEW_SHARE * (len(places) - new), doubling):
            self._find("new", new)

    def share(self, round_: int) -> None:
        """Hear that most of the fleet has an episode too."""
        if self._marks.episode:
            self._drift("shared", round_)

    def _accept(self, rows: Array, round_: int) -> None:
        """Take examples as normal unseen, since no model knows yet what is."""
        marks = self._marks
        marks.reviewed, marks.seen = int(self._places[rows[-1]]), marks.seen + len(rows)
        marks.learning, marks.learned_in = max(0, marks.learning - len(rows)), round_
        if not marks.learning:
            self._find("new", self._count((marks.offered, marks.reviewed)))

    def _add_block(self, block: Array, round_: int, *, is_unusual: bool) -> None:
        marks, before = self._marks, self._marks.reviewed
        marks.reviewed, marks.seen = int(self._places[block[-1]]), marks.seen + BLOCK
        marks.evidence = max(0, marks.evidence + (BLOCK if is_unusual else -BLOCK // 2))
        if is_unusual:
            marks.unusual_blocks = marks.unusual_blocks + 1 if marks.episode else 1
            marks.episode = marks.episode[0] if marks.episode else before, marks.reviewed
            marks.calm_blocks = 0
            if marks.evidence >= self._lasting:
                self._drift("lasted", round_)
            elif marks.unusual_blocks == EPISODE_BLOCKS:
                self._find("unusual", self._count(marks.episode))
        elif marks.episode:
            marks.calm_blocks += 1
            if marks.calm_blocks == EPISODE_BLOCKS:
                self._end(marks.episode)

    @property
    def _lasting(self) -> float:
        """Labels show that a change is real. Without, it must rival what was normal."""
        if isinstance(self._data, Unlabelled):
            return max(LASTING, len(self._normal_rows()) / 2)
        return LASTING_WITH_LABELS

    def _end(self, episode: tuple[int, int]) -> None:
        marks = self._marks
        marks.episode = None
        if isinstance(self._data, Unlabelled):  # a labelled example is right, however rare
            marks.faults.append(episode)
        if marks.unusual_blocks >= EPISODE_BLOCKS:
            self._find("passed", self._count(episode))

    def _drift(self, kind: FindingKind, round_: int) -> None:
        marks = self._marks
        assert marks.episode
        # Drifts in quick succession are a cycle, which takes a longer memory.
        last = marks.seen_at_drift
        is_soon = last is not None and marks.seen - last < 4 * marks.memory
        marks.memory = min(2 * marks.memory, MAX_MEMORY) if is_soon else MEMORY
        marks.drifted, marks.seen_at_drift = marks.episode[0], marks.seen
        marks.episode, marks.evidence = None, 0
        count = self._count((marks.drifted, marks.reviewed))
        marks.learning, marks.learned_in = max(0, marks.memory - count), round_
        self._find(kind, count)

    def _find(self, kind: FindingKind, examples: int) -> None:
        if kind not in ("unusual", "passed"):
            self._marks.offered = self._marks.reviewed
        self.findings.append((kind, self._marks.seen, examples))

    def _count(self, span: tuple[int, int]) -> int:
        return int(self._within(span).sum())

    def _within(self, span: tuple[int, int]) -> Array:
        return (self._places > span[0]) & (self._places <= span[1])

    def _normal_rows(self) -> Array:
        """In each class, examples from before a drift give way as new ones fill the memory."""
        marks, places = self._marks, self._places
        is_kept = places <= marks.reviewed
        for span in filter(None, [*marks.faults, marks.episode]):
            is_kept &= ~self._within(span)
        rows = np.flatnonzero(is_kept)
        rows = rows[np.argsort(-places[rows], kind="stable")][: marks.most]  # newest first
        labels = self._data.labels.ravel()[rows] if self._data.has_class_labels else 0 * rows
        classes, kept = np.unique(labels), [rows[:0]]
        for label in classes:
            own = rows[labels == label]
            new = int((places[own] > marks.drifted).sum())
            kept.append(own[: max(new, marks.memory // len(classes))] if new else own)
        return np.concatenate(kept)
