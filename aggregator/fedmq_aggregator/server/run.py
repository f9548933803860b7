"""One run's lasting state, and the commit that takes it from one round to the next."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from fedmq_aggregator.evaluation.federated import FederatedEvaluation, pooled
from fedmq_aggregator.interfaces import Callback, Score
from fedmq_aggregator.mechanism.pipeline import Settlement
from fedmq_aggregator.model.global_model import Step
from fedmq_aggregator.records import ClosedRound, Entry, by_number
from fedmq_aggregator.selection.invitations import Invitations
from fedmq_aggregator.server.drift import FleetDrift
from fedmq_aggregator.server.recording import Traffic, choices_in, report_of, row_of
from fedmq_aggregator.server.round import OpenRound
from fedmq_aggregator.storage import ledger
from fedmq_aggregator.storage.drift_log import add_finding
from fedmq_aggregator.storage.store import REWARD_RULE, Store
from fedmq_aggregator.tuning.plan import RoundPlan
from fedmq_aggregator.tuning.rest import Rest
from fedmq_aggregator.tuning.tuner import RoundOutcome, Tuner
from fedmq_shared.config.settings import ServerSettings
from fedmq_shared.errors import InputError
from fedmq_shared.protocol.messages import Finding, Receipt
from fedmq_shared.state_dict import Stateful, has_state

log = logging.getLogger("fedmq")

CATCH_UP = 4  # the step before a rest takes so many rounds' entries, as no later one makes it good


class Tally(Stateful, Protocol):
    """A total that each settled round adds to, in the round's own commit."""

    def add(self, settlement: Settlement) -> None: ...


class Run:
    """Opens a run or resumes one, and commits the model and every rule's state with each round.

    The state of each callback and each tally is stored under its key.
    """

    def __init__(
        self,
        tuner: Tuner,
        callbacks: Mapping[str, Callback],
        tallies: Mapping[str, Tally],
        store: Store,
        identity: Mapping[str, object],
        fresh_id: bytes,
        invitations: Invitations | None = None,
    ) -> None:
        self.invitations = invitations
        self.joules_in: Callable[[OpenRound], float | None] = lambda _: None
        """The devices' energy since the last round closed, if it is known."""
        self.tuner = tuner
        self.pipeline = tuner.pipeline
        self.model = self.pipeline.model
        self.store = store
        self.evaluation = FederatedEvaluation()
        self.rest, self.drift = Rest(), FleetDrift()
        self.score: Score | None = None
        """Of the reported model on the validation data, once this process has stepped it."""
        self.on_commit: list[Callable[[ClosedRound], None]] = []
        self._callbacks = callbacks
        self._tallies = tallies
        self._closing = threading.Lock()
        self._is_committed = True
        identity = {**identity, REWARD_RULE: self.pipeline.reward_name or "standard"}
        self.id, self.state = store.open_run(self.model, self._stateful(), identity, fresh_id)
        if self.state.stopped_early and store.database.fact("stopped under") != self._stop_terms:
            self.state.stopped_early = False
            store.save(self.state, {})
        if self.drift.is_shared:
            self._set_validation_aside()

    @property
    def settings(self) -> ServerSettings:
        return self.tuner.settings

    @property
    def finished(self) -> bool:
        return self.state.stopped_early or self.tuner.is_last(self.state.round)

    @property
    def may_rest(self) -> bool:
        """Whether it has no end, and nothing to learn."""
        return self.settings.rounds is None and self.rest.is_due and self.model.version > 0

    @property
    def holdout(self) -> float:
        return self.settings.holdout_share(has_validation=self.pipeline.evaluator is not None)

    def plan(self) -> RoundPlan:
        """The plan of the round after the last one committed."""
        devices_score = bool(self.holdout or self.evaluation.results)
        return self.tuner.plan(self.state, devices_score=devices_score)

    # The commit of a round.

    def close(
        self, round_: OpenRound, traffic: Traffic, offline: list[str]
    ) -> list[tuple[str, Receipt]]:
        """Settle a round, commit it and tell the listeners. Returns each client's receipt."""
        with self._closing:
            self._is_committed = False
            closed, rows, step = self._settle(round_, traffic, offline)
            self.store.commit(closed, rows, self.state, self._stateful(), self.model, step)
            if self.may_rest:  # devices keep the model that it rests on, so it must be the best
                step = self.model.step_to_average(min(1.0, CATCH_UP * round_.plan.density_down))
                self.state.version = self.model.version
                self.store.commit(None, [], self.state, {}, self.model, step)
            self._is_committed = True
            for listener in self.on_commit:
                listener(closed)
            self._call_back(closed)
        return [(row["client"], ledger.receipt_of(row)) for row in rows]

    def _settle(
        self, round_: OpenRound, traffic: Traffic, offline: list[str]
    ) -> tuple[ClosedRound, list[ledger.Row], Step | None]:
        """Take the model, the totals and every rule past a round, in memory."""
        state = self.state
        uploads = [round_.uploads[client] for client in sorted(round_.uploads, key=by_number)]
        settlement = self.pipeline.settle(
            round_.number,
            round_.choices,
            uploads,
            state.example_counts,
            round_.plan.density_down,
            self.tuner.purse_left(state),
        )
        rows = ledger.append(state, settlement.entries)
        for tally in self._tallies.values():
            tally.add(settlement)
        if self.invitations:
            self.invitations.observe(uploads)

        state.round, state.version = round_.number, self.model.version
        state.seconds += traffic.seconds
        state.bytes_down += traffic.sent
        state.bytes_up += traffic.received
        score = self._new_score(has_stepped=settlement.step is not None)
        if score:
            state.accuracy, state.balanced_accuracy = score.accuracy, score.balanced

        if self.settings.rounds is None:
            self.rest.observe(score)

        demand = traffic.bytes + round_.declined_bytes
        outcome = RoundOutcome(round_.choices, round_.costs, settlement.entries, demand, score)
        changes = self.tuner.observe(state, outcome)

        devices = pooled(self.evaluation.results)
        row = row_of(round_, traffic, offline, state, self.settings.budget, devices)
        if (joules := self.joules_in(round_)) is not None:
            row["joules"], state.joules = joules, (state.joules or 0.0) + joules
        closed = ClosedRound(row, choices_in(round_), changes, settlement.entries)
        return closed, rows, settlement.step

    def _new_score(self, *, has_stepped: bool) -> Score | None:
        """From the validation data, or with none from the devices. None if nothing has changed."""
        evaluator = self.pipeline.evaluator
        if evaluator is None:
            return pooled(self.evaluation.results) if self.evaluation.take_news() else None
        if has_stepped or self.state.accuracy is None:
            self.score = evaluator.score(self.model.reported)
            return self.score
        return None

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

    def abort(self) -> None:
        """Undo whatever an interrupted `close` did to the model, so that it can be saved."""
        with self._closing:
            if not self._is_committed:
                self.store.roll_back(self.model)

    # Commits between rounds.

    def begin(self) -> None:
        """Commit that the first round is open, and to whom, so that a restart need not gather."""
        self.state.begun = True
        self.store.save(self.state, {})

    def save_evaluation(self) -> None:
        """Commit the scores that devices have sent since the last round."""
        self.store.save(None, {"evaluation": self.evaluation})

    def add_finding(self, client: str, finding: Finding) -> None:
        """Commit what a device has found in its data, and learn on if that calls for it."""
        if not self.drift.add(client, finding):
            return
        if finding.kind == "new":
            self.rest.put_off(is_large=2 * finding.examples > finding.seen)
        else:
            event = add_finding(self.store.database, self.state.round, client, finding)
            log.info("%s at %s: %s.", event.kind.capitalize(), client, event.reason)
        if finding.kind in ("shared", "lasted"):
            self.rest.put_off(is_large=True)
            self.tuner.forget_progress()
            self.state.drifted = self.state.round
            if self.drift.has_most_drifted(self.state.clients):
                self.drift.is_shared = True
                self._set_validation_aside()
        progress = self.tuner.rules()["progress"]
        rules = {"rest": self.rest, "drift": self.drift, "progress": progress}
        self.store.save(self.state, _those_with_state(rules))

    def _set_validation_aside(self) -> None:
        if self.pipeline.evaluator:
            log.warning(
                "Most devices have drifted from the validation data. From now on it only screens "
                "updates, and scores come from the devices."
            )
            self.pipeline.set_validation_aside()
            self.score = None

    def amend(self, entries: Sequence[Entry] = (), step: Step | None = None) -> None:
        """Commit the tallies, with ledger entries or a step of the model that no round made."""
        with self._closing:
            self.state.version = self.model.version
            rows = ledger.append(self.state, entries)
            self.store.commit(None, rows, self.state, self._stateful(), self.model, step)

    def stop(self) -> None:
        """End the run after the round that has just closed."""
        self.state.stopped_early = True
        with self.store.database.transaction():
            self.store.database.set_fact("stopped under", self._stop_terms)
            self.store.database.set_state(self.state)

    @property
    def _stop_terms(self) -> list[object]:
        """A run that a callback stopped stays stopped, until one of these changes."""
        return [self.settings.rounds, *self._callbacks]

    def _stateful(self) -> dict[str, Stateful]:
        """All that has state, by the name that the state is stored under."""
        rules = {**self.pipeline.rules(), **self.tuner.rules(), "evaluation": self.evaluation}
        if self.invitations:
            selector = self.invitations.selector
            rules |= {"invitations": self.invitations, "selector": selector}
        rules |= {"rest": self.rest, "drift": self.drift}
        return _those_with_state({**rules, **self._tallies, **self._callbacks})


def _those_with_state(rules: Mapping[str, object]) -> dict[str, Stateful]:
    return {name: rule for name, rule in rules.items() if has_state(rule)}
