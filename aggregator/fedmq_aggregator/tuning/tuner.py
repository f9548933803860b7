"""Learns from each closed round, and plans the next."""

import logging
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fedmq_aggregator.aggregation.rules import FedAvg
from fedmq_aggregator.evaluation.federated import EVALUATION_ROUNDS
from fedmq_aggregator.interfaces import Score
from fedmq_aggregator.mechanism.controller import RewardController, Signals
from fedmq_aggregator.mechanism.needed import NeededClients, can_find_needed
from fedmq_aggregator.mechanism.pipeline import RoundPipeline
from fedmq_aggregator.mechanism.units import cpu_seconds
from fedmq_aggregator.records import Change, Entry
from fedmq_aggregator.state import ServerState
from fedmq_aggregator.tuning.density import DensityController
from fedmq_aggregator.tuning.fedfa import FedFAEvidence
from fedmq_aggregator.tuning.plan import RoundPlan
from fedmq_aggregator.tuning.progress import Progress
from fedmq_shared.config.settings import ServerSettings
from fedmq_shared.config.units import format_size
from fedmq_shared.protocol.messages import Join, Skip, Telemetry

log = logging.getLogger("fedmq")


class RoundOutcome(NamedTuple):
    """What the tuner is told of a closed round."""

    choices: Mapping[str, Join | Skip]
    reports: Sequence[Telemetry]
    entries: Sequence[Entry]
    demand: int  # bytes moved, and those that declined clients would have moved
    score: Score | None  # None unless the model was scored anew


class Tuner:
    """Holds the settings, and the rules that adjust them from round to round."""

    def __init__(self, settings: ServerSettings, pipeline: RoundPipeline) -> None:
        self.settings = settings
        self.pipeline = pipeline
        self._controller = RewardController(settings.alpha, settings.beta, settings.gamma, settings)
        self._progress = Progress()
        self._density = DensityController()
        self._fedfa_evidence = FedFAEvidence()
        self._needed = NeededClients()
        self._finds_needed = can_find_needed(settings) and pipeline.evaluator is not None
        self._retuned: list[Change] = []
        self._overloaded_at: int | None = None  # the budget that was last found to be out of reach

    def plan(self, state: ServerState, *, devices_score: bool) -> RoundPlan:
        """Plan the round after `state`. `devices_score` says whether any holds data out."""
        settings, number = self.settings, state.round + 1
        is_last = self.is_last(number)
        density_up, density_down = self._density.choose(
            settings,
            self.pipeline.model.layout,
            self._controller.congestion,
            takes_mean=isinstance(self.pipeline.aggregation, FedAvg),
        )
        is_evaluation_due = number % EVALUATION_ROUNDS == 0 and not settings.hard_budget
        return RoundPlan(
            number=number,
            terms=self._controller.terms,
            learning_rate=settings.learning_rate_in(min(number, settings.rounds)),
            density_up=density_up,
            density_down=density_down,
            fedfa_advantage=self._fedfa_advantage(),
            evaluates=is_evaluation_due and devices_score,
            quorum=settings.quorum if settings.mode == "async" and not is_last else 1.0,
            # The last round, so that nobody works unpaid; a metered one, to leave no room unused.
            awaits_all=is_last or settings.hard_budget,
            needed=self._waited_for(),
        )

    def observe(self, state: ServerState, outcome: RoundOutcome) -> list[Change]:
        """Learn from the round that led to `state`. Returns the changes that the terms took."""
        if outcome.score:
            self._progress.observe(outcome.score)
        self._fedfa_evidence.observe(outcome.entries)
        changes = self._retuned + self._controller.adjust(self._signals(state.accuracy, outcome))
        self._retuned = []
        self._warn_of_overload()
        if state.accuracy is not None:  # with no score, nothing shows that more bytes buy anything
            headroom = self._controller.headroom if self._progress.is_learning else 0.0
            self._density.observe(state.round, outcome.reports, headroom)
        if self._finds_needed:
            self._needed.observe(outcome.entries, self.settings.deadline)
        if self.settings.mode == "async":
            self._needed.warn_of_late(outcome.entries, self._waited_for())
        return changes

    def is_last(self, round_: int) -> bool:
        return round_ >= self.settings.rounds

    def retune(self, settings: ServerSettings) -> None:
        """Take new thresholds and steps, between rounds."""
        self.settings = settings
        self._retuned += self._controller.retune(settings)

    def rules(self) -> dict[str, object]:
        """Its rules, by the name that each one's state is stored under."""
        return {
            "controller": self._controller,
            "progress": self._progress,
            "needed": self._needed,
            "density": self._density,
            "fedfa evidence": self._fedfa_evidence,
        }

    def _waited_for(self) -> frozenset[str]:
        return self._needed.names if self._finds_needed else frozenset()

    def _fedfa_advantage(self) -> float | None:
        """Under `auto`, what FedFA should add to ΔQ; None for a model with no convolution."""
        axes = max(len(slot.shape) for slot in self.pipeline.model.layout.slots.values())
        if self.settings.augment != "auto" or axes < 3:
            return None
        # The level of a signal often is its class, so there overfitting is no reason for FedFA.
        return self._fedfa_evidence.advantage(overfits=self._progress.has_overfitted and axes > 3)

    def _signals(self, accuracy: float | None, outcome: RoundOutcome) -> Signals:
        free_choices = [
            isinstance(choice, Join)
            for client, choice in outcome.choices.items()
            if self.pipeline.screen.standing(client).is_good
            and (isinstance(choice, Join) or choice.reason == "policy")
        ]
        # From the median, so that no one client's report can move γ.
        seconds = [cpu_seconds(report) for report in outcome.reports]
        compute = len(seconds) * statistics.median_low(seconds or [0.0])
        target = self.settings.participation
        if target is None:
            target = self._progress.participation
        joined, asked = sum(free_choices), len(free_choices)
        return Signals(accuracy, outcome.demand, compute, joined, asked, target)

    def _warn_of_overload(self) -> None:
        if self._controller.is_overloaded and self._overloaded_at != self.settings.budget:
            self._overloaded_at = self.settings.budget
            log.warning(
                "The load stays over the budget of %s, though β is at its bound. The run goes on "
                "as near to it as it can. Raise --budget, or add --hard-budget.",
                format_size(self.settings.budget or 0),
            )
