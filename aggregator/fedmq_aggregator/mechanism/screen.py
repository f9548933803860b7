"""Keeps harmful and worthless updates out of the model.

Each test asks for a score that is bad in itself and far worse than the other clients'. So an odd
model or data set, on which honest updates all look bad, cannot get everyone screened.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fedmq_aggregator.mechanism.scores import NOISE_SIGMAS, Scorer, UpdateScores
from fedmq_aggregator.updates import ClientUpdate
from fedmq_shared.averages import ema

MIN_REPUTATION = -0.45  # two rejections take a newcomer under it, and four a veteran
REPUTATION_DECAY = 0.7
SCORE_DECAY = 0.75
MARGIN_SLACK, DESCENT_SLACK, REPLAY_SLACK = 0.15, 0.06, 0.3
USUAL_DESCENT = 0.04
MAX_REPLAY, USUAL_REPLAY = 0.9, 0.5
EXACT_REPLAY, USUAL_TINY_REPLAY = 1 - 1e-9, 0.999
SUSPECT_NOVELTY = 1 / 30  # of the share of a usual update that recent steps do not explain
REPUTATION_SLACK = 0.2  # the most that a reputation moves a threshold
LARGE_MODEL = 10_000  # parameters; among fewer, chance alone gives larger cosines
TINY_MODEL = 1_000  # among fewer, recent steps explain much of an honest update too


@dataclass
class Standing:
    """What screening remembers of one client."""

    reputation: float = 0.0  # a moving average of +1 for a pass and −1 for a rejection
    # One honest update often points a little uphill, or nowhere, so these two are averaged.
    descent: float = 0.0
    signal: float | None = None
    latest: UpdateScores | None = None

    @property
    def is_good(self) -> bool:
        return self.reputation > MIN_REPUTATION

    def add(self, scores: UpdateScores) -> None:
        self.latest = scores
        if scores.descent is not None:
            self.descent = ema(self.descent, scores.descent, SCORE_DECAY)
        if (signal := scores.signal) is not None:
            self.signal = signal if self.signal is None else ema(self.signal, signal, SCORE_DECAY)


class Thresholds(NamedTuple):
    """The scores past which an update is rejected in this round."""

    min_margin: float
    min_descent: float
    descent_to_return: float  # from bad standing
    min_signal: float
    max_replay: float
    max_suspect_replay: float  # for a sender with a bad record


class Screen:
    """Rejects updates by their scores and their senders' standing. With no scorer, all pass."""

    def __init__(self, scorer: Scorer | None, *, is_private: bool) -> None:
        self._is_private = is_private  # the run, whose updates are then mostly noise by design
        self._scorer = scorer
        self._standings: dict[str, Standing] = {}

    def standing(self, client: str) -> Standing:
        return self._standings.get(client) or Standing()

    def review(self, updates: Sequence[ClientUpdate], clients: Iterable[str]) -> dict[str, str]:
        """Update each sender's standing, and return the reason for each update that is rejected."""
        if self._scorer is None or not updates:
            return {}
        for update in updates:
            self._standings.setdefault(update.client, Standing())
        if filled := [update for update in updates if update.norm]:
            for update, scores in zip(filled, self._scorer.scores(filled), strict=True):
                scores = scores._replace(signal=None) if self._is_private else scores
                self._standings[update.client].add(scores)
        standings = [self.standing(client) for client in clients]
        limits = thresholds(standings, updates[0].compressed.size, self._scorer.size)
        reasons = {}
        for update in updates:
            standing = self._standings[update.client]
            reason = rejection_reason(standing.latest if update.norm else None, standing, limits)
            if reason or not standing.is_good:
                reasons[update.client] = reason or "its sender is still in bad standing"
            standing.reputation = ema(standing.reputation, -1 if reason else 1, REPUTATION_DECAY)
        return reasons

    def state_dict(self) -> dict[str, Any]:
        return {
            client: {
                "reputation": standing.reputation,
                "descent": standing.descent,
                "signal": standing.signal,
                "latest": standing.latest,
            }
            for client, standing in self._standings.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for client, saved in state.items():
            latest = UpdateScores(*saved["latest"]) if saved["latest"] else None
            self._standings[client] = Standing(
                saved["reputation"], saved["descent"], saved["signal"], latest
            )


def thresholds(standings: Sequence[Standing], size: int, scored: int) -> Thresholds:
    """Set the thresholds by how all clients are doing. `scored` of `size` parameters are scored."""
    latest = [s.latest for s in standings if s.latest] or [UpdateScores(None, 0, 0)]
    chance = max(1.0, (LARGE_MODEL / size) ** 0.25)
    usual_signal = statistics.median([s.signal for s in standings if s.signal is not None] or [0])
    descents = [standing.descent for standing in standings]
    still_learning = _quartiles(descents)[2] > USUAL_DESCENT  # later, honest ones go uphill too
    return Thresholds(
        _far_below((scores.margin for scores in latest), chance * MARGIN_SLACK),
        # Skewed data can point a little uphill, however well the rest do.
        _far_below(descents, chance * DESCENT_SLACK, 0.0) if still_learning else -math.inf,
        min(0.0, statistics.median(descents)) - chance * DESCENT_SLACK / 6,
        min(NOISE_SIGMAS / math.sqrt(scored), usual_signal / 3),
        *_max_replays([scores.replay for scores in latest], size),
    )


def _max_replays(replays: Sequence[float], size: int) -> tuple[float, float]:
    """For any sender, and for a suspect, since compression can blur an echo."""
    usual = _quartiles(replays)[0]
    if size < TINY_MODEL:
        blurred = 1 - SUSPECT_NOVELTY * (1 - usual)
        return (EXACT_REPLAY, blurred) if usual < USUAL_TINY_REPLAY else (math.inf, math.inf)
    far_above = -_far_below((-replay for replay in replays), REPLAY_SLACK)
    blurred = min(MAX_REPLAY - REPUTATION_SLACK, far_above)
    return (MAX_REPLAY, blurred) if usual < USUAL_REPLAY else (math.inf,) * 2


def _far_below(values: Iterable[float], slack: float, most: float = math.inf) -> float:
    """A value well under both zero and the median, of which `most` counts.

    The spread is measured on the upper half of the values, which cheats do not widen.
    """
    ranked = sorted(values)
    median, upper = (ranked[math.ceil(share * (len(ranked) - 1))] for share in (0.5, 0.75))
    return min(min(0.0, median) - slack, min(most, median) - 3 * (upper - median))


def _quartiles(values: Iterable[float]) -> list[float]:
    found = list(values)
    return statistics.quantiles(found, method="inclusive") if found[1:] else found * 3


def rejection_reason(
    scores: UpdateScores | None, standing: Standing, limits: Thresholds
) -> str | None:
    if scores is None:
        return "it is empty"
    # Late in a run, honest updates look harmful now and then, so a good record earns some slack.
    slack = REPUTATION_SLACK * max(0.0, standing.reputation)
    # Teaching a class that the model has missed costs the others margin, but gains more in loss.
    if scores.margin < min(limits.min_margin - slack, -(scores.descent or 0.0)):
        return "it contradicts the validation labels"
    if scores.replay > (
        limits.max_suspect_replay if standing.reputation < 0 else limits.max_replay
    ):
        return "it repeats recent global steps"
    if standing.descent < (
        limits.min_descent - slack if standing.is_good else limits.descent_to_return
    ):
        return "its sender's updates point uphill on the validation loss"
    if standing.signal is not None and standing.signal < limits.min_signal:
        return "its sender's updates cannot be told from noise"
    return None
