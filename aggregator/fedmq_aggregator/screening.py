"""Keeps harmful and worthless updates out of the model.

An update is judged by its direction alone, at the version that it was trained from. So neither
its size, its claimed examples nor its lateness count against it.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fedmq_aggregator.books import Account
from fedmq_aggregator.contribution import Contribution
from fedmq_aggregator.global_model import GlobalModel
from fedmq_shared.tensors import Array

if TYPE_CHECKING:
    from fedmq_aggregator.judge import Judge

VERSIONS_KEPT = 8
REPUTATION_MEMORY = 0.5
LEAST_MARGIN = -0.13
LEAST_DESCENT = -0.02
MOST_ECHO = 0.6
NOISE_SIGMAS = 2.5
LEAST_SIZE_FOR_NOISE = 10_000  # in fewer dimensions, chance alone gives large cosines


class Evidence(NamedTuple):
    descent: float | None
    """The cosine with the quality's gradient; None if that version's is no longer kept."""
    margin: float
    """The cosine with the margin's gradient."""
    echo: float
    """The share of the update that lies in the span of recent versions, which anyone can copy."""


def objection(evidence: Evidence, size: int) -> str | None:
    if evidence.margin < LEAST_MARGIN:
        return "it contradicts the validation labels"
    if evidence.echo > MOST_ECHO:
        return "it repeats recent global steps"
    if evidence.descent is None:
        return None
    if evidence.descent < LEAST_DESCENT:
        return "it points uphill on the validation loss"
    sigmas = math.hypot(evidence.descent, evidence.margin) * math.sqrt(size)
    if size >= LEAST_SIZE_FOR_NOISE and sigmas < NOISE_SIGMAS:
        return "it cannot be told from noise"
    return None


class Screen:
    def __init__(self, judge: Judge, model: GlobalModel) -> None:
        self._judge = judge
        self._model = model
        self._probes: deque[tuple[int, Array]] = deque(maxlen=VERSIONS_KEPT)
        self._directions = np.zeros((VERSIONS_KEPT, model.layout.size), np.float32)
        self._inverse_gram = np.zeros((VERSIONS_KEPT, VERSIONS_KEPT))

    def review(
        self, updates: Sequence[Contribution], accounts: Mapping[str, Account]
    ) -> dict[str, str]:
        """Moves each sender's reputation, and returns the reason for each update kept out."""
        self._follow_model()
        reasons = {}
        for update in updates:
            account, size = accounts[update.client], self._model.layout.size
            reason = objection(self._evidence(update), size) if update.norm else "it is empty"
            if update.norm:
                LOG.append(
                    (
                        update.client,
                        self._model.version,
                        update.staleness,
                        self._evidence(update),
                        reason,
                    )
                )
            mark = -1 if reason else 1
            account.reputation += (1 - REPUTATION_MEMORY) * (mark - account.reputation)
            if reason or not account.in_good_standing:
                reasons[update.client] = reason or "its sender is still in bad standing"
        return reasons

    def _follow_model(self) -> None:
        model = self._model
        if self._probes and self._probes[-1][0] == model.version:
            return
        self._probes.append((model.version, _unit(self._judge.probe(model.public))))
        # Row 0 is the weights, and the others are the latest steps, written round a ring.
        if len(self._probes) > 1:
            row = 1 + model.version % (VERSIONS_KEPT - 1)
            self._directions[row] = model.public.vector - self._directions[0]
        self._directions[0] = model.public.vector
        gram = (self._directions @ self._directions.T).astype(np.float64)
        lengths = np.outer(*[np.sqrt(gram.diagonal()) + 1e-30] * 2)
        self._inverse_gram = np.linalg.pinv(gram / lengths, 1e-4) / lengths

    def _evidence(self, update: Contribution) -> Evidence:
        own = dict(self._probes).get(self._model.version - update.staleness)
        descent, *margin = (
            update.delta.dot(self._probes[0][1] if own is None else own) / update.norm
        )
        along = update.delta.dot(self._directions) / update.norm
        return Evidence(
            None if own is None else float(descent),
            float(margin[0]) if margin else 0.0,
            float(along @ self._inverse_gram @ along),
        )


def _unit(rows: Array) -> Array:
    rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30
    return rows


LOG = []
