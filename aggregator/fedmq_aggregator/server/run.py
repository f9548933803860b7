"""One run's lasting state, and the commit that takes it from one round to the next."""

import logging
import statistics
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from fedmq_aggregator.adaptation.density import DensityController
from fedmq_aggregator.adaptation.fedfa import FedFAEvidence
from fedmq_aggregator.adaptation.momentum import MomentumSearch
from fedmq_aggregator.adaptation.needed import NeededClients
from fedmq_aggregator.adaptation.progress import Progress
from fedmq_aggregator.aggregation.rules import FedAvg
from fedmq_aggregator.aggregation.weighting import Weighting
from fedmq_aggregator.evaluation.federated import EVALUATION_ROUNDS, FederatedEvaluation, pooled
from fedmq_aggregator.incentives.controller import RewardController, Signals
from fedmq_aggregator.incentives.units import Units
from fedmq_aggregator.interfaces import (
    AggregationRule,
    Callback,
    ModelEvaluator,
    RewardRule,
    Score,
    Valuation,
)
from fedmq_aggregator.model.global_model import GlobalModel, Step
from fedmq_aggregator.pipeline import RoundPipeline
from fedmq_aggregator.records import Change, ClosedRound, Entry, by_number
from fedmq_aggregator.screening.credibility import Credibility
from fedmq_aggregator.screening.scores import PeerScorer, Scorer, ValidationScorer
from fedmq_aggregator.screening.screen import Screen
from fedmq_aggregator.server.recording import (
    TERM_KEYS,
    Traffic,
    choices_in,
    cpu_reports,
    report_of,
    row_of,
)
from fedmq_aggregator.server.round import OpenRound
from fedmq_aggregator.storage import ledger
from fedmq_aggregator.storage.store import REWARD_RULE, Store
from fedmq_shared.compression.codecs import least_density
from fedmq_shared.config.settings import ServerSettings
from fedmq_shared.config.units import format_size
from fedmq_shared.errors import InputError
from fedmq_shared.protocol.messages import Announcement, Join, Receipt, RewardTerms
from fedmq_shared.state_dict import Stateful, has_state

log = logging.getLogger("fedmq")

TOP_K_DENSITY = 0.02
FAR_BEHIND = 5  # steps; a client this late adds too little to teach a class by itself
PRIVATE_DENSITY = 0.5  # noise hides which entries matter, so many are sent coarsely


@dataclass(frozen=True)
class Rules:
    """The replaceable rules of a run: built in, or a user's own."""

    aggregation: AggregationRule
    valuation: Valuation
    reward: RewardRule
    reward_name: str | None = None  # None for the standard rule
    callbacks: Mapping[str, Callback] = field(default_factory=dict)
    site: "SiteAccounts | None" = None


class SiteAccounts(Stateful, Protocol):
    """What a site keeps about its rounds, in the same commit as each."""

    def add(self, entries: Sequence[Entry]) -> None: ...


class Run:
    """Holds the model, the rules and the store together. It starts a run, or resumes one."""

    def __init__(
        self,
        settings: ServerSettings,
        model: GlobalModel,
        evaluator: ModelEvaluator | None,
        rules: Rules,
        store: Store,
        identity: Mapping[str, object],
        fresh_id: bytes,
    ) -> None:
        self.settings = settings
        self.is_site = rules.site is not None
        self.upstream: Announcement | None = None
        """For a site, the latest round that it joined above."""
        self.evaluation = FederatedEvaluation()
        self.score: Score | None = None
        """Of the reported model on the validation data, once this process has stepped it."""
        self.model = model
        self.store = store
        self.on_commit: list[Callable[[ClosedRound], None]] = []
        self.controller = RewardController(settings.alpha, settings.beta, settings.gamma, settings)
        scorer: Scorer | None = None
        if history := model.history:
            scorer = ValidationScorer(evaluator, history) if evaluator else PeerScorer(history)
        self.pipeline = RoundPipeline(
            model,
            evaluator,
            Screen(scorer),
            Credibility(settings.config) if settings.screening else None,
            Weighting(settings.count_cap, clip=settings.screening),
            rules.valuation,
            Units(relative=settings.units == "relative"),
            rules.reward,
            rules.reward_name,
            rules.aggregation,
            MomentumSearch(model, evaluator)
            if evaluator and settings.server_momentum is None
            else None,
        )
        self._needed = NeededClients()
        self._progress = Progress()
        self._densities = DensityController()
        self._fedfa_evidence = FedFAEvidence()
        self._site = rules.site
        self._callbacks = rules.callbacks
        self._overloaded_at: int | None = None  # the budget that was last found to be out of reach
        self._has_warned_of_slow = False
        self._retuned: list[Change] = []
        self._closing = threading.Lock()
        self._is_committed = True
        identity = {**identity, REWARD_RULE: rules.reward_name or "standard"}
        self.id, self.state = store.open_run(model, self._stateful_rules(), identity, fresh_id)
        if self.state.stopped_early and store.database.fact("stopped under") != self._stop_terms:
            self.state.stopped_early = False
            store.save(self.state, {})

    @property
    def finished(self) -> bool:
        return self.state.stopped_early or self.is_last(self.state.round)

    def is_last(self, round_: int) -> bool:
        """A site has no last round of its own: it ends with the run above it."""
        return round_ >= self.settings.rounds and not self.is_site

    @property
    def terms(self) -> RewardTerms:
        """A site is paid as one client, so it offers each device its part of the usual terms."""
        terms, devices = self.controller.terms, len(self.state.clients) or 1
        if not self.is_site:
            return terms
        return RewardTerms._make([*(term / devices for term in terms[:-1]), terms.seldom_rate])

    @property
    def learning_rate(self) -> float:
        if self.upstream:
            return self.upstream.learning_rate
        return self.settings.learning_rate_in(min(self.state.round + 1, self.settings.rounds))

    @property
    def holdout(self) -> float:
        return self.settings.holdout_share(has_validation=self.pipeline.evaluator is not None)

    @property
    def is_evaluation_round(self) -> bool:
        is_due = (self.state.round + 1) % EVALUATION_ROUNDS == 0 and not self.settings.hard_budget
        return is_due and bool(self.holdout or self.evaluation.results)

    @property
    def density(self) -> float:
        """The share of an update's entries that clients should send."""
        if self.settings.density_up is None and not isinstance(self.pipeline.aggregation, FedAvg):
            return 1.0  # the median of sparse updates is 0 nearly everywhere
        return self._density(self.settings.density_up)

    @property
    def density_down(self) -> float:
        return self._density(self.settings.density_down)

    @property
    def fedfa_advantage(self) -> float | None:
        """Under `auto`, what FedFA should add to ΔQ; None for a model with no convolution."""
        axes = max(len(slot.shape) for slot in self.model.layout.slots.values())
        if self.settings.augment != "auto" or axes < 3:
            return None
        if self.upstream and not self.pipeline.evaluator:
            return self.upstream.fedfa_advantage
        # The level of a signal often is its class, so there overfitting is no reason for FedFA.
        return self._fedfa_evidence.advantage(overfits=self._progress.has_overfitted and axes > 3)

    @property
    def needed(self) -> frozenset[str]:
        """The slow clients that rounds wait for."""
        return self._needed.names if self._can_find_needed else frozenset()

    @property
    def example_counts(self) -> dict[str, int]:
        return {client: record.examples for client, record in self.state.clients.items()}

    def terms_of(self, closed_round: int) -> RewardTerms:
        database = self.store.database
        with database.decoding(f"round {closed_round}"):
            row = database.round(closed_round)
            return RewardTerms(*(float(row[key]) for key in TERM_KEYS))

    def receipts(self, **entry: object) -> list[tuple[str, Receipt]]:
        """The client and the receipt of each ledger entry that has these values."""
        rows = self.store.database.ledger_rows(**entry)
        return [(r["client"], ledger.receipt_of(r)) for r in rows if r["verdict"] != "settled"]

    def begin(self) -> None:
        """Commit that the first round is open, and to whom, so that a restart need not gather."""
        self.state.begun = True
        self.store.save(self.state, {})

    def save_evaluation(self) -> None:
        """Commit the scores that devices have sent since the last round."""
        self.store.save(None, {"evaluation": self.evaluation})

    def retune(self, settings: ServerSettings) -> None:
        """Take new thresholds and steps, between rounds."""
        self.settings = settings
        self._retuned += self.controller.retune(settings)

    def amend(self, entries: Sequence[Entry] = (), step: Step | None = None) -> None:
        """Commit, between a site's rounds, what the aggregator above has paid or changed."""
        with self._closing:
            self.state.version = self.model.version
            rows = ledger.append(self.state, entries)
            self.store.commit(None, rows, self.state, self._stateful_rules(), self.model, step)

    def stop(self) -> None:
        """End the run after the round that has just closed."""
        self.state.stopped_early = True
        with self.store.database.transaction():
            self.store.database.set_fact("stopped under", self._stop_terms)
            self.store.database.set_state(self.state)

    def forget(self, client: str) -> None:
        """Drop a client that has no ledger entry."""
        del self.state.clients[client]
        self.pipeline.join_rates.forget(client)

    def close(
        self, round_: OpenRound, traffic: Traffic, offline: list[str]
    ) -> list[tuple[str, Receipt]]:
        """Settle a round, commit it and tell the listeners. Returns each client's receipt."""
        with self._closing:
            self._is_committed = False
            closed, rows = self._commit(round_, traffic, offline)
            self._is_committed = True
            for listener in self.on_commit:
                listener(closed)
            self._call_back(closed)
        return [(row["client"], ledger.receipt_of(row)) for row in rows]

    def abort(self) -> None:
        """Undo whatever an interrupted `close` did to the model, so that it can be saved."""
        with self._closing:
            if not self._is_committed:
                self.store.roll_back(self.model)

    def _commit(
        self, round_: OpenRound, traffic: Traffic, offline: list[str]
    ) -> tuple[ClosedRound, list[ledger.Row]]:
        state, pipeline = self.state, self.pipeline
        pipeline.join_rates.observe(round_.choices)
        uploads = [round_.uploads[client] for client in sorted(round_.uploads, key=by_number)]
        entries, step = pipeline.settle(
            round_.number, uploads, self.example_counts, self.density_down
        )
        state.round, state.version = round_.number, self.model.version
        state.seconds += traffic.seconds
        state.bytes_down += traffic.sent
        state.bytes_up += traffic.received
        self._rescore(has_stepped=step is not None)
        self._fedfa_evidence.observe(entries)
        if self._site:
            self._site.add(entries)
        changes = self._retuned + self.controller.adjust(self._signals(round_, traffic))
        if state.accuracy is not None:  # with no score, nothing shows that more bytes buy anything
            reports = [upload.telemetry for upload in uploads if upload.telemetry]
            headroom = self.controller.headroom if self._progress.is_learning else 0.0
            self._densities.observe(round_.number, reports, headroom)
        self._retuned = []
        self._warn_of_overload()
        if self._can_find_needed:
            self._needed.observe(entries, self.settings.deadline)
        self._warn_of_slow(entries)
        devices = pooled(self.evaluation.results)
        row = row_of(round_, traffic, offline, state, self.settings.budget, devices)
        closed = ClosedRound(row, choices_in(round_), changes, entries)
        rows = ledger.append(state, entries)
        self.store.commit(closed, rows, state, self._stateful_rules(), self.model, step)
        return closed, rows

    def _rescore(self, *, has_stepped: bool) -> None:
        """Take the run's accuracy from the validation data, or with none from the devices."""
        state, evaluator, score = self.state, self.pipeline.evaluator, None
        if evaluator and (has_stepped or state.accuracy is None):
            score = self.score = evaluator.score(self.model.reported)
        elif not evaluator and self.evaluation.take_news():
            score = pooled(self.evaluation.results)
        if score:
            state.accuracy, state.balanced_accuracy = score.accuracy, score.balanced
            self._progress.observe(score)

    def _warn_of_overload(self) -> None:
        if self.controller.is_overloaded and self._overloaded_at != self.settings.budget:
            self._overloaded_at = self.settings.budget
            log.warning(
                "The load stays over the budget of %s, though β is at its bound. The run goes on "
                "as near to it as it can. Raise --budget, or add --hard-budget.",
                format_size(self.settings.budget or 0),
            )

    def _warn_of_slow(self, entries: Sequence[Entry]) -> None:
        behind = (entry for entry in entries if entry.staleness >= FAR_BEHIND)
        late = next((entry for entry in behind if entry.client not in self.needed), None)
        if late and self.settings.mode == "async" and not self._has_warned_of_slow:
            self._has_warned_of_slow = True
            log.warning(
                "An update from %s came %d rounds late, as rounds are not waiting for it. "
                "If a class that only it holds is not being learned, use --mode sync, with a "
                "--deadline that it can meet.",
                late.client,
                late.staleness,
            )

    def _call_back(self, closed: ClosedRound) -> None:
        if not self._callbacks:
            return
        report, failures = report_of(closed), {}
        for name, callback in self._callbacks.items():
            try:
                if callback.on_round_end(report) and not self.finished:
                    self.stop()
            except InputError as error:  # the others must still see the round
                failures[name] = error
        sound = {name: each for name, each in self._callbacks.items() if name not in failures}
        self.store.save(None, _those_with_state(sound))
        if failures:
            raise next(iter(failures.values()))

    @property
    def _can_find_needed(self) -> bool:
        """Whether the wait is ours to choose, and ΔQ shows what a client's data is worth."""
        settings = self.settings
        has_gains = settings.valuation != "off" and settings.units == "relative"
        is_free = settings.mode == "async" and settings.quorum is None
        return is_free and has_gains and self.pipeline.evaluator is not None

    @property
    def _stop_terms(self) -> list[object]:
        """A run that a callback stopped stays stopped, until one of these changes."""
        return [self.settings.rounds, *self._callbacks]

    def _stateful_rules(self) -> dict[str, Stateful]:
        """Every rule that has state, by the name that the state is stored under."""
        pipeline = self.pipeline
        rules = {
            "screen": pipeline.screen,
            "credibility": pipeline.credibility,
            "weighting": pipeline.weighting,
            "valuation": pipeline.valuation,
            "units": pipeline.units,
            "reward": pipeline.reward,
            "join rates": pipeline.join_rates,
            "aggregation": pipeline.aggregation,
            "fedfa": pipeline.fedfa,
            "controller": self.controller,
            "momentum": pipeline.momentum_search,
            "progress": self._progress,
            "needed": self._needed,
            "density": self._densities,
            "fedfa evidence": self._fedfa_evidence,
            "evaluation": self.evaluation,
            "site": self._site,
        }
        return _those_with_state({**rules, **self._callbacks})

    def _density(self, setting: float | None) -> float:
        usual = self._densities.density if self.settings.low_rank else TOP_K_DENSITY
        usual = PRIVATE_DENSITY if self.settings.epsilon else usual
        default = max(usual, least_density(self.model.layout))
        return (setting or default) / self.controller.compression_factor

    def _signals(self, round_: OpenRound, traffic: Traffic) -> Signals:
        free_choices = [
            isinstance(choice, Join)
            for client, choice in round_.choices.items()
            if self.pipeline.screen.standing(client).is_good
            and (isinstance(choice, Join) or choice.reason == "policy")
        ]
        # From the median, so that no one client's report can move γ.
        reports = cpu_reports(round_)
        compute = len(reports) * statistics.median_low(reports or [0.0])
        demand = traffic.sent + traffic.received + round_.declined_bytes
        target = self.settings.participation
        target = self._progress.participation if target is None else target
        joined, asked = sum(free_choices), len(free_choices)
        return Signals(self.state.accuracy, demand, compute, joined, asked, target)


def _those_with_state(rules: Mapping[str, object]) -> dict[str, Stateful]:
    return {name: rule for name, rule in rules.items() if has_state(rule)}
