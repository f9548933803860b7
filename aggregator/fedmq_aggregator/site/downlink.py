"""Keeps a site's aggregator in step with the run above, and hands its devices' work up."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

from fedmq_aggregator.evaluation.federated import as_one_device
from fedmq_aggregator.server.final_model import Handover
from fedmq_aggregator.server.run import Run
from fedmq_aggregator.server.states import State
from fedmq_aggregator.site.accounts import Accounts
from fedmq_aggregator.site.tuner import SiteTuner
from fedmq_shared.handoffs import Ended, Fetched, Finishing, Idle, Paid, Scored
from fedmq_shared.protocol.events import Posted
from fedmq_shared.protocol.messages import EvalResult
from fedmq_shared.tensors.layout import Weights

log = logging.getLogger("fedmq")

PATIENCE = 3.0  # times the last wait for a model from above, before the site goes on alone


class Downlink:
    """Pauses the aggregator after each round, until a model comes from above or is overdue.

    It changes the run only during a pause. `on_ready` is called once there is something to tell
    the aggregator above.
    """

    def __init__(
        self,
        run: Run,
        accounts: Accounts,
        handover: Handover,
        post_up: Callable[[Posted], None],
        on_ready: Callable[[], None],
    ) -> None:
        assert isinstance(run.tuner, SiteTuner)
        self.awaits_end = False
        """Whether the run above has yet to finish, though the site's rounds are over."""
        self._run, self._tuner = run, run.tuner
        self._accounts = accounts
        self._handover = handover
        self._post_up = post_up
        self._on_ready: Callable[[], None] | None = on_ready
        self._paused_at: float | None = None
        self._patience = run.settings.decision_window
        self._rounds_alone = 0
        self._fetched: Fetched | None = None
        self._is_rebased = False
        self._paid: Paid | None = None
        self._ended: Ended | None = None
        self._owes_score = False
        self._had_devices, self._working_since = False, 0.0
        if accounts.base is None:
            accounts.base = run.model.master.vector.copy()
            run.amend()

    @property
    def has_ended(self) -> bool:
        """Whether the run above has closed its last round, so that the open one must close."""
        return self._ended is not None

    @property
    def wake_at(self) -> float:
        """When the pause has lasted long enough for the site to go on alone."""
        may_go_on = self._accounts.has_fetched and self._rounds_alone < (
            self._run.settings.rounds or 0
        )
        if self._paused_at is None or not may_go_on:
            return math.inf
        return self._paused_at + self._patience

    def receive(self, news: object, now: float) -> None:
        """Note what the site's other half has posted, to act on it in the next pause."""
        flight = self._accounts.in_flight
        match news:
            case Fetched():
                self._fetched, self._is_rebased, self._working_since = news, False, now
                if self._paused_at is not None and not self._rounds_alone:
                    usual = self._run.settings.decision_window
                    self._patience = max(usual, PATIENCE * (now - self._paused_at))
            case Paid() if flight and flight.announcement.round == news.round:
                self._paid = self._paid or news
            case Finishing() if flight and not self._paid:  # only `Ended` can settle that
                self._post_up(Posted(Scored(EvalResult(None, 0))))
            case Finishing(weights):
                self._owes_score = self.awaits_end = True
                self._ended = self._ended or Ended(None, weights)
            case Ended():
                self._owes_score = self.awaits_end = False
                self._ended = self._ended or news

    def lets_go_on(self, now: float) -> bool:
        """Act on what has come from above, during a pause. Returns whether the pause is over."""
        if self._paused_at is None:
            self._paused_at = now
        is_over = self._catch_up(now)
        if is_over:
            self._paused_at = None
        return is_over

    def note_devices(self, now: float, *, are_online: bool) -> None:
        """Keep an outage out of the time that the site's work seems to take."""
        if not self._had_devices:
            self._working_since = now
        self._had_devices = are_online

    def report(self, state: State) -> None:
        """Tell the site's other half what the aggregator's state now allows."""
        has_committed_work = state is not State.SETTLING and self._accounts.examples
        if self._on_ready and has_committed_work and not self._run.finished:
            on_ready, self._on_ready = self._on_ready, None
            on_ready()
        if self._owes_score and state is State.FINISHED:
            self._owes_score = False
            self._post_up(Posted(Scored(as_one_device(self._run.evaluation.results, 0))))

    def _catch_up(self, now: float) -> bool:
        if paid := self._paid:
            self._paid = None
            pay = paid.receipt.pay if paid.receipt else 0.0
            self._run.amend(self._accounts.settle(pay, self._run.state))
        if self._ended:
            self._finish(self._ended)
            return True
        if not self._accounts.examples:  # no device has trained yet
            return True
        if fetched := self._fetched:
            return self._serve(fetched, now)
        if now < self.wake_at:
            return False
        if not self._rounds_alone:
            log.warning("No model has come from above. Going on alone.")
        self._rounds_alone += 1
        return True

    def _serve(self, fetched: Fetched, now: float) -> bool:
        """Take the model from above. Send up what is unsent, or else go on to train on it."""
        run, accounts, has_had_round = self._run, self._accounts, self._is_rebased
        if not has_had_round:
            self._tuner.above, accounts.has_fetched = fetched.announcement, True
            self._is_rebased, self._rounds_alone = True, 0
            self._rebase(fetched.weights)
        if not (accounts.has_unsent or has_had_round):
            return True
        self._fetched = None
        if not accounts.has_unsent:
            self._post_up(Posted(Idle()))
            return False
        if accounts.in_flight:  # its round above was called off before it went up
            run.amend(accounts.settle(0.0, run.state))
        update = accounts.pool(fetched, run.model.master)
        run.amend()
        change = Weights(update.change.vector.copy(), update.change.buffers)
        score = as_one_device(run.evaluation.results, fetched.announcement.round)
        evaluation = score if score.examples else None
        update = replace(update, change=change, evaluation=evaluation)
        wants_final, seconds = self._handover.is_wanted, now - self._working_since
        self._post_up(Posted(replace(update, wants_final=wants_final, seconds=seconds)))
        return False

    def _rebase(self, weights: Weights) -> None:
        """Move the site's model to `weights`, plus whatever its devices have added unsent."""
        run, accounts, own = self._run, self._accounts, self._run.model.master
        above = weights.frozen if accounts.has_unsent else weights.frozen | weights.buffers
        held = own.frozen | own.buffers
        buffers = {name: values for name, values in above.items() if (values != held[name]).any()}
        change, accounts.base = weights.vector - accounts.base, weights.vector
        run.amend(step=run.model.advance(change, buffers, run.plan().density_down))

    def _finish(self, ended: Ended) -> None:
        run, accounts = self._run, self._accounts
        if accounts.in_flight:  # its receipt was missed
            owed = 0.0 if ended.total is None else ended.total - accounts.received
            run.amend(accounts.settle(owed, run.state))
        run.amend(accounts.write_off(run.state))
        if ended.weights:
            accounts.base = run.model.master.vector.copy()
            self._rebase(ended.weights)
        run.stop()
