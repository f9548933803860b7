"""A site's side towards its devices: the aggregator, kept in step with the run above."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

from fedmq.runtime.server_app import ServerApp
from fedmq.site.accounts import Accounts
from fedmq_aggregator.evaluation.federated import as_one_device
from fedmq_shared import payoff
from fedmq_shared.handoffs import Ended, Fetched, Finishing, Idle, Paid, Scored
from fedmq_shared.protocol.events import Action, Event, Finished, Middleware, Posted, Tick
from fedmq_shared.protocol.messages import EvalResult, Receipt
from fedmq_shared.tensors.layout import Weights

log = logging.getLogger("fedmq")

PATIENCE = 3.0  # times the last wait for a model from above, before the site goes on alone


class Downlink(Middleware):
    """Holds the aggregator between two rounds until a model comes from above, or is overdue.

    It does so by holding back the `Finished` that closes a round, so the run is at rest meanwhile.
    `on_ready` is called once there is something to tell the aggregator above.
    """

    def __init__(
        self,
        server: ServerApp,
        accounts: Accounts,
        post_up: Callable[[Posted], None],
        on_ready: Callable[[], None],
    ) -> None:
        super().__init__(server.node.role)
        self._server, self._run = server, server.run
        self._accounts = accounts
        self._post_up = post_up
        self._on_ready: Callable[[], None] | None = on_ready
        self._held: Finished | None = None
        self._held_at = 0.0
        self._patience = self._run.settings.decision_window
        self._rounds_alone = 0
        self._fetched: Fetched | None = None
        self._is_rebased = False
        self._paid: Paid | None = None
        self._ended: Ended | None = None
        self._owes_score = self._awaits_end = False
        if accounts.base is None:
            accounts.base = self._run.model.master.vector.copy()
            self._run.amend()

    @property
    def done(self) -> bool:
        return self.inner.done and not self._awaits_end

    @property
    def wake_at(self) -> float:
        if self.inner.done:
            return math.inf
        if self._held is None:
            return self.inner.wake_at
        may_go_on = self._accounts.has_fetched and self._rounds_alone < self._run.settings.rounds
        return self._held_at + self._patience if may_go_on else math.inf

    def handle(self, event: Event, now: float) -> list[Action]:
        actions = []
        match event:
            case Finished(list()):
                self._held, self._held_at = event, now
            case Posted(Fetched() as fetched):
                self._fetched, self._is_rebased = fetched, False
                if self._held and not self._rounds_alone:
                    usual = self._run.settings.decision_window
                    self._patience = max(usual, PATIENCE * (now - self._held_at))
            case Posted(Paid() as paid):
                flight = self._accounts.in_flight
                if flight and flight.announcement.round == paid.round:
                    self._paid = self._paid or paid
            case Posted(Finishing()) if self._accounts.in_flight and not self._paid:
                self._post_up(Posted(Scored(EvalResult(None, 0))))  # only `Ended` can settle that
            case Posted(Finishing(weights)):
                self._owes_score = self._awaits_end = True
                actions = self._end(Ended(None, weights), now)
            case Posted(Ended() as ended):
                self._owes_score = self._awaits_end = False
                actions = self._end(ended, now)
            case _ if not self.inner.done:
                actions = self.inner.handle(event, now)
        if self._on_ready and self._accounts.examples and not self._run.finished:
            on_ready, self._on_ready = self._on_ready, None
            on_ready()
        if self._held and self._between_rounds(now):
            held, self._held = self._held, None
            actions += self.inner.handle(held, now)
        if self._owes_score and self.inner.done:
            self._owes_score = False
            self._post_up(Posted(Scored(as_one_device(self._run.evaluation.results, 0))))
        return actions

    def _end(self, ended: Ended, now: float) -> list[Action]:
        if self._ended:
            return []
        self._ended = ended
        self._server.aggregator.close_now()
        return self.inner.handle(Tick(), now)

    def _between_rounds(self, now: float) -> bool:
        """Deal with what has come from above. Returns whether the aggregator may go on."""
        if paid := self._paid:
            self._paid = None
            self._run.amend(self._accounts.settle(self._pay(paid.receipt), self._run.state))
        if self._ended:
            self._finish(self._ended)
            return True
        if not self._accounts.examples:  # no device has trained yet
            return True
        if fetched := self._fetched:
            return self._serve(fetched)
        if now < self.wake_at:
            return False
        if not self._rounds_alone:
            log.warning("No model has come from above. Going on alone.")
        self._rounds_alone += 1
        return True

    def _serve(self, fetched: Fetched) -> bool:
        run, accounts, has_had_round = self._run, self._accounts, self._is_rebased
        if not has_had_round:
            run.upstream, accounts.has_fetched = fetched.announcement, True
            self._is_rebased, self._rounds_alone = True, 0
            self._rebase(fetched.weights)
        if not (accounts.has_unsent or has_had_round):
            return True
        self._fetched = None
        if not accounts.has_unsent:
            self._post_up(Posted(Idle()))
            return False
        update = accounts.pool(fetched, run.model.master, run.model.layout)
        run.amend()
        change = Weights(update.change.vector.copy(), update.change.buffers)
        score = as_one_device(run.evaluation.results, fetched.announcement.round)
        evaluation = score if score.examples else None
        wants_final = self._server.final.is_wanted
        self._post_up(
            Posted(replace(update, change=change, evaluation=evaluation, wants_final=wants_final))
        )
        return False

    def _rebase(self, weights: Weights) -> None:
        """Move the site's model to `weights`, plus whatever its devices have added unsent."""
        run, accounts, slots = self._run, self._accounts, self._run.model.layout.slots
        buffers = {
            name: values
            for name, values in weights.buffers.items()
            if (values != run.model.master.buffers[name]).any()
            and not (accounts.has_unsent and slots[name].part == "buffer")
        }
        change, accounts.base = weights.vector - accounts.base, weights.vector
        run.amend(step=run.model.advance(change, buffers, run.density_down))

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

    def _pay(self, receipt: Receipt | None) -> float:
        assert self._accounts.in_flight
        if receipt is None or receipt.pay is not None:
            return (receipt and receipt.pay) or 0.0
        alpha = self._accounts.in_flight.announcement.terms.alpha
        return payoff.pay(alpha, receipt.gain, receipt.bonus)
