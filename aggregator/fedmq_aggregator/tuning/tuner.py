"""Learns from each closed round, and plans the next."""

import logging
import math
import statistics
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fedmq_aggregator.evaluation.federated import EVALUATION_ROUNDS
from fedmq_aggregator.interfaces import Score
from fedmq_aggregator.mechanism.controller import PriceController, Prices, Signals, changes_between
from fedmq_aggregator.mechanism.pipeline import RoundPipeline
from fedmq_aggregator.mechanism.units import MAX_MEAN_GAIN, cpu_seconds
from fedmq_aggregator.records import Change, Entry
from fedmq_aggregator.state import ServerState
from fedmq_aggregator.tuning.density import DensityController
from fedmq_aggregator.tuning.epochs import local_work
from fedmq_aggregator.tuning.fedfa import FedFAEvidence
from fedmq_aggregator.tuning.plan import MIN_TIME_LIMIT, RoundPlan
from fedmq_aggregator.tuning.progress import Progress
from fedmq_shared.config.settings import ServerSettings
from fedmq_shared.config.units import format_size
from fedmq_shared.payoff import MAX_GAIN
from fedmq_shared.protocol.messages import CONTROL_BYTES, Join, RewardTerms, Skip, Telemetry

log = logging.getLogger("fedmq")

SHORT_WORK = 0.4  # of a round's steps; a dear device gains more for each second that way
PURSE_ROUNDS = 10  # at its dearest, a round takes the purse's share for this many
BUFFER_SIZE = 10  # FedBuff's K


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
        self._controller = PriceController(settings)
        self._progress = Progress()
        self._density = DensityController()
        self._fedfa_evidence = FedFAEvidence()
        self._overloaded_at: int | None = None  # the budget that was last found to be out of reach

    def plan(self, state: ServerState, *, devices_score: bool) -> RoundPlan:
        """Plan the round after `state`. `devices_score` says whether any holds data out."""
        settings, number = self.settings, state.round + 1
        is_last = self.is_last(number)
        density_up, density_down = self._density.choose(
            settings,
            self.pipeline.model.layout,
            self._controller.congestion,
            len(state.clients),
            takes_mean=self.pipeline.takes_mean,
        )
        is_metered = self._can_bind(len(state.clients))
        is_evaluation_due = number % EVALUATION_ROUNDS == 0 and not is_metered
        round_seconds = self.pipeline.units.round_seconds
        time_limit = min(max(round_seconds or math.inf, MIN_TIME_LIMIT), settings.deadline)
        work = local_work(settings, state.clients.values(), self._progress.pace)
        return RoundPlan(
            number=number,
            terms=self._terms(state, density_up),
            epochs=work.epochs,
            learning_rate=work.rate_factor * settings.learning_rate_in(number - state.drifted),
            density_up=density_up,
            density_down=density_down,
            fedfa_advantage=self._fedfa_advantage(),
            evaluates=is_evaluation_due and devices_score,
            time_limit=time_limit if settings.mode == "async" else None,
            is_paced=round_seconds is not None,
            quorum=1.0 if is_last else self._quorum(len(state.clients)),
            # The last round, so that nobody works unpaid; a metered one, to leave no room unused.
            awaits_all=is_last or is_metered or settings.mode == "buffered",
            is_metered=is_metered,
        )

    def observe(self, state: ServerState, outcome: RoundOutcome) -> list[Change]:
        """Learn from the round that led to `state`. Returns the changes that the terms took."""
        if outcome.score:
            self._progress.observe(outcome.score)
        else:
            self._progress.slow_down()
        self._fedfa_evidence.observe(outcome.entries)
        changes = self._controller.adjust(self._signals(state, outcome))
        reason = "the purse could not pay every client at that price"
        changes += changes_between(self._controller.prices, self._affordable(state), reason)
        self._warn_of_overload()
        if state.accuracy is not None:  # with no score, nothing shows that more bytes buy anything
            headroom = self._controller.headroom if self._progress.is_learning else 0.0
            self._density.observe(self._progress, outcome.reports, headroom)
        return changes

    def is_last(self, round_: int) -> bool:
        return round_ >= (self.settings.rounds or math.inf)

    def forget_progress(self) -> None:
        """After a drift, the best scores so far are of other data."""
        self._progress = Progress()

    def retune(self, settings: ServerSettings) -> None:
        """Take new prices, thresholds and steps, between rounds."""
        self.settings = settings
        self._controller.retune(settings)

    def reset_alpha(self, request: str | None) -> list[Change]:
        return self._controller.reset_alpha(request)

    def purse_left(self, state: ServerState) -> float:
        if self.settings.purse is None:
            return math.inf
        return max(0.0, self.settings.purse * (1 - 1e-9) - state.paid)  # however a sum rounds

    def rules(self) -> dict[str, object]:
        """Its rules, by the name that each one's state is stored under."""
        return {
            "controller": self._controller,
            "progress": self._progress,
            "density": self._density,
            "fedfa evidence": self._fedfa_evidence,
        }

    def _rounds_left(self, state: ServerState) -> int:
        return max(1, (self.settings.rounds or sys.maxsize) - state.round)

    def _quorum(self, clients: int) -> float | None:
        if self.settings.mode == "buffered":
            return self.settings.quorum or min(0.5, BUFFER_SIZE / max(1, clients))
        return self.settings.quorum if self.settings.mode == "async" else 1.0

    def _terms(self, state: ServerState, density: float) -> RewardTerms:
        settings, model, prices = self.settings, self.pipeline.model, self._affordable(state)
        # For a usual join's bytes, a rise of 1 in β is charged the most that a gain can earn.
        usual_bytes = 2 * max(1, model.codec.estimated_size(model.layout, density))
        rise = max(0.0, prices.beta - settings.beta)
        byte_price = rise * prices.alpha * MAX_GAIN / usual_bytes
        unit = self.pipeline.units.cost_unit
        bonus = settings.seldom_bonus, settings.seldom_rate
        # A short join takes the same bytes, which is a waste where only their price rations them.
        short_work = 1.0 if byte_price and not settings.hard_budget else self._short_work
        return RewardTerms(*prices, *bonus, byte_price, unit, short_work)

    def _affordable(self, state: ServerState) -> Prices:
        """The prices, with α no higher than the purse can pay if every client joins."""
        settings, prices = self.settings, self._controller.prices
        most_gain = MAX_MEAN_GAIN * max(1, len(state.clients))
        least_rate = min(map(self.pipeline.join_rates.rate, state.clients), default=0.0)
        most_pay = most_gain * (
            1 + settings.seldom_bonus * max(0, settings.seldom_rate - least_rate)
        )
        at_hand = self.purse_left(state) * min(1.0, PURSE_ROUNDS / self._rounds_left(state))
        return prices._replace(alpha=min(prices.alpha, at_hand / most_pay))

    def _can_bind(self, clients: int) -> bool:
        """Whether there is a hard budget that twice these clients could pass, with dense models."""
        most = 2 * clients * (2 * self.pipeline.model.layout.dense_bytes + CONTROL_BYTES)
        return self.settings.hard_budget and (self.settings.budget or math.inf) < most

    def _fedfa_advantage(self) -> float | None:
        """Under `auto`, what FedFA should add to ΔQ; None for a model with no convolution."""
        axes = max(len(slot.shape) for slot in self.pipeline.model.layout.slots.values())
        if self.settings.augment != "auto" or axes < 3:
            return None
        # The level of a signal often is its class, so there overfitting is no reason for FedFA.
        return self._fedfa_evidence.advantage(overfits=self._progress.has_overfitted and axes > 3)

    def _signals(self, state: ServerState, outcome: RoundOutcome) -> Signals:
        # From the median, so that no one client's report can move γ.
        seconds = [cpu_seconds(report) for report in outcome.reports]
        compute = len(seconds) * statistics.median_low(seconds or [0.0])
        rounds_left = self._rounds_left(state)
        return Signals(
            state.accuracy,
            outcome.demand,
            compute,
            *self._supply(outcome.choices, rounds_left),
            paid=sum(entry.pay for entry in outcome.entries),
            allowance=self.purse_left(state) / rounds_left,
        )

    def _supply(
        self, choices: Mapping[str, Join | Skip], rounds_left: int
    ) -> tuple[float | None, float]:
        """The share of the work on offer that was taken on, and the share to aim for.

        `--participation` counts clients. The default counts the examples that they can train on.
        """
        pipeline, target = self.pipeline, self.settings.participation
        offered = done = 0.0
        for client, choice in choices.items():
            is_free = isinstance(choice, Join) or choice.reason == "policy"
            if is_free and pipeline.screen.standing(client).is_good:
                size = pipeline.units.capacity(client) if target is None else 1.0
                offered += size
                if isinstance(choice, Join):
                    done += size * self._short_work if choice.is_short else size
        if target is None:
            is_second_half = 2 * rounds_left <= (self.settings.rounds or 0)
            # With no memory of skippers' updates, every round needs what the last one does.
            is_late = is_second_half or not pipeline.remembers
            target = self._progress.work_needed(max(1, len(choices)), is_late=is_late)
        return done / offered if offered else None, target

    @property
    def _short_work(self) -> float:
        """A user who asks for a share of the clients, or for a published method, gets full work."""
        settings = self.settings
        is_open = settings.mode == "async" and settings.participation is None
        return SHORT_WORK if is_open and self.pipeline.remembers else 1.0

    def _warn_of_overload(self) -> None:
        if self._controller.is_overloaded and self._overloaded_at != self.settings.budget:
            self._overloaded_at = self.settings.budget
            log.warning(
                "The load stays over the budget of %s, though β is at its bound. The run goes on "
                "as near to it as it can. Raise --budget, or add --hard-budget.",
                format_size(self.settings.budget or 0),
            )
