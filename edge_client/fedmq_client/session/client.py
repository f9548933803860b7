"""The client's state machine. `states` has its table of moves.

It has at most one round in hand: join, fetch, train, send, and wait for the receipt. Whenever it
may have missed something it says Hello, and the Welcome tells it what to repeat.
"""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np

from fedmq_client.jobs import Job
from fedmq_client.joining.schema import check_layout, check_run
from fedmq_client.model.local_model import LocalModel
from fedmq_client.model.replica import Replica
from fedmq_client.policy.controller import ParticipationController
from fedmq_client.policy.costs import Workload
from fedmq_client.session.choices import Choices
from fedmq_client.session.contact import Contact
from fedmq_client.session.follower import Follower
from fedmq_client.session.joined_round import JoinedRound
from fedmq_client.session.states import MOVES, State, Trigger
from fedmq_client.sources.interfaces import Assignment, UpdateSource
from fedmq_client.state_store import StateStore
from fedmq_shared.errors import OutOfMemory, PeerError
from fedmq_shared.protocol.events import (
    Abandon,
    Action,
    Connected,
    Delivered,
    Event,
    Finished,
    Malformed,
    Meter,
    Posted,
    Received,
    Send,
    Work,
)
from fedmq_shared.protocol.messages import (
    PATCH,
    Ack,
    Announcement,
    Bye,
    Collect,
    Declined,
    EvalResult,
    Failure,
    Final,
    Hello,
    Join,
    Message,
    Mismatch,
    Model,
    Receipt,
    Skip,
    Welcome,
)
from fedmq_shared.protocol.states import States
from fedmq_shared.protocol.topics import AGGREGATOR
from fedmq_shared.tensors.packing import unpack_tensors

log = logging.getLogger("fedmq.client")


class Client:
    """Turns the aggregator's messages and the passing of time into joins, skips and updates.

    It leaves when it hears that `last_run`, or a run that has welcomed it since, has finished. With
    `only_run`, the run that its schema or model came from, any other raises `SchemaOutdated`.
    """

    def __init__(
        self,
        source: UpdateSource,
        controller: ParticipationController,
        store: StateStore,
        instance: int,
        last_run: bytes,
        only_run: bytes | None = None,
    ) -> None:
        self.meter = Meter()
        self.done = False
        self.controller = controller
        self.last_will = Bye(instance)
        self.source = source
        self.follower: Follower | None = None
        self._store = store
        self._only_run = only_run
        self._state = States(State.IDLE, MOVES)
        self._actions: list[Action] = []
        self._contact = Contact()
        self._choices = Choices(source, controller, self._contact, self.meter)
        self._run = last_run
        self._model: LocalModel | None = None
        self._collect: Collect | None = None  # as last sent
        self._joined: JoinedRound | None = None
        self._upload_speed: float | None = None

    @property
    def wake_at(self) -> float:
        return self._contact.wake_at

    def handle(self, event: Event, now: float) -> list[Action]:
        match event:
            case Connected():
                self._greet(now)
            case Received(_, message, size):
                self._receive(message, size, now)
            case Posted(value):
                self._start(self.source.take(value))
            case Finished(job=Job.TRAIN):
                self._on_trained(event)
            case Finished(result, seconds, cpu_share, Job.SCORE):
                self._choices.scoring_seconds += seconds * cpu_share
                self._state.move(Trigger.WORK_ENDED)
                if isinstance(result, EvalResult):
                    self._send(result)
            case Finished(result, job=Job.FINISH):
                self._send(result)
            case Delivered(_, size, seconds) if self._state.allows(Trigger.DELIVERED):
                self._on_delivered(size, seconds, now)
            case Malformed(_, reason):
                log.warning("Ignored a message from the aggregator: %s.", reason)
        if now >= self.wake_at:
            self._contact.repeated_hello(now)
            self._send(self._hello())
        if self._state.current is State.IDLE:
            self._choose(now)
        if self.follower and self._contact.is_welcomed:
            for message in self.follower.messages(
                self.idle_in, self._choices.last, self.meter.total
            ):
                self._send(message)
        actions, self._actions = self._actions, []
        return actions

    @property
    def activity(self) -> str:
        """What it is doing, in a word or two."""
        if not self._contact.is_welcomed or self._choices.last is None:
            return "waiting for a run"
        if self._joined:
            doing = "reported on" if self._joined.update else "training in"
            return f"{doing} round {self._joined.round}"
        if isinstance(self._choices.last, Skip):
            return f"skipped round {self._choices.last.round} ({self._choices.last.reason})"
        return "between rounds"

    @property
    def idle_in(self) -> tuple[Announcement, Replica] | None:
        """While it has no work in a run: the latest announcement, and its copy of the model."""
        if self._state.current is State.IDLE and self._contact.is_welcomed:
            assert self._contact.announcement and self._model
            return self._contact.announcement, self._model.replica
        return None

    def workload(self, news: Announcement) -> Workload:
        """What it would do if it joined this round."""
        assert self._model
        return self._choices.workload(news, self._model)

    def interrupt(self) -> None:
        """Make any training return early."""
        if self._model and self._state.current in (State.TRAINING, State.ABANDONING):
            self._model.cancelled.set()

    def save(self) -> None:
        """Save the client's state at a clean stop, once no work is running."""
        self.controller.save()
        if self._model and not self.done:
            self._model.save()

    def _receive(self, message: Message, size: int, now: float) -> None:
        match message:
            case Announcement():
                self._on_announcement(message, now)
            case Welcome() if message.instance == self.last_will.instance:
                self._on_welcome(message, now)
            case Mismatch():
                check_layout(self.source.layout, message)
            case Model() if self._model:
                self._on_model(message, self._model, size, now)
            case Ack():
                self._choices.note_ack(now)
            case Receipt():
                self._on_receipt(message)
            case Declined(0, reason) if reason:
                log.warning("The run cannot take this client yet: %s.", reason)
                self._contact.back_off()
            case Declined(round_):
                self.source.settle(round_, None)
                if self._joined and self._joined.round == round_:
                    self._leave_round()
            case Final() if self._model:
                self._on_final(message, self._model)

    # Finding the run.

    def _greet(self, now: float) -> None:
        self._send(self._hello())
        self._contact.said_hello(now)

    def _hello(self) -> Hello:
        source = self.source
        return Hello(
            self.last_will.instance,
            source.layout.digest,
            source.examples,
            self._run,
            self._joined.round if self._joined else 0,
            (PATCH, *source.capabilities),
            source.spent_epsilon,
        )

    def _on_announcement(self, news: Announcement, now: float) -> None:
        check_run(news.run, self._only_run)
        last = self._contact.announcement
        if not self._contact.take_announcement(news):
            return
        if news.run == self._run:
            self.source.hear(news)
        if news.phase == "finished":
            self._on_run_finished(news)
        elif not self._contact.is_welcomed:
            is_new_epoch = last is None or (last.run, last.epoch) != (news.run, news.epoch)
            if is_new_epoch or not self._contact.is_hello_unanswered:
                self._greet(now)
        elif self._state.current is State.AWAITING_RECEIPT:  # which is then overdue
            self._contact.expect_overdue_answer(now)
        elif isinstance(self._choices.last, Skip) and self._choices.last.round == news.round:
            self._send(self._choices.last)

    def _on_run_finished(self, notice: Announcement) -> None:
        if notice.run == self._run:  # or else it is retained from a run that we had no part in
            log.info("The run has finished.")
            self._store.save("run", {})
            self.done = True

    def _on_welcome(self, welcome: Welcome, now: float) -> None:
        check_run(welcome.run, self._only_run)
        last = self._contact.welcome
        if not self._contact.take_welcome(welcome, now):
            return
        if last is None or last.run != welcome.run:
            self._enter_run(welcome, now)
        self.controller.follow(welcome.policy)
        self._collect = None
        if self.follower:
            self.follower.start_over()
        self._ask_for_final_model()
        if self._joined is None:
            self._contact.clear_timeout()
            if isinstance(self._choices.last, Skip):
                self._send(self._choices.last)
        elif self._state.current is State.FETCHING:
            self._ask_for_model(self._joined, now)
        elif self._state.allows(Trigger.UPDATE_LOST) and welcome.holding != self._joined.round:
            self._state.move(Trigger.UPDATE_LOST)
            self._upload(self._joined)

    def _enter_run(self, welcome: Welcome, now: float) -> None:
        source = self.source
        self.interrupt()
        self._leave_round()
        self._choices.enter_run()
        self._run = welcome.run
        self.controller.enter_run(welcome.run)
        self._store.save("run", {"id": np.frombuffer(welcome.run, np.uint8)})
        self._model = LocalModel(source.layout, welcome, self._store, source.initial_weights)
        unsent = source.enter(welcome, self._model)
        if source.is_private:
            self.controller.hide_classes()
        log.info("Joined the federation with %d examples.", source.examples)
        news = self._contact.announcement
        if news and news.run == welcome.run:
            source.hear(news)
        if unsent:
            announcement, version, work = unsent
            self._state.move(Trigger.RESUMED)
            join = self._choices.resume(announcement.round)
            self._joined = JoinedRound(announcement, join, now, version)
            self._start(work)

    def _ask_for_final_model(self) -> None:
        """Ask once, and again when the frozen tensors have come, so that they do not come twice."""
        assert self._model
        collect = Collect(self._run, self._model.replica.frozen_digest)
        if self.source.wants_final_model and collect != self._collect:
            self._collect = collect
            self._send(collect)

    def _on_final(self, final: Final, model: LocalModel) -> None:
        self.interrupt()
        try:
            self._start(self.source.finish(*model.final_weights(final)))
        except PeerError as error:
            log.warning("Ignored the final model: %s.", error)
            self._send(EvalResult(None, 0))

    # One round, in the order of its steps.

    def _choose(self, now: float) -> None:
        news = self._contact.announcement
        if not (news and self._contact.is_welcomed and self._choices.is_due(news)):
            return
        assert self._model
        choice, workload = self._choices.choose(news, self._model, now)
        if isinstance(choice, Join):
            self._state.move(Trigger.JOINED)
            self._joined = JoinedRound(news, choice, now, workload=workload)
            self._contact.expect_answer(now)
        self._send(choice)

    def _ask_for_model(self, joined: JoinedRound, now: float) -> None:
        assert self._model
        replica = self._model.replica
        self._send(joined.join._replace(have=replica.version, frozen=replica.frozen_digest))
        self._contact.expect_answer(now)

    def _on_model(self, model: Model, local: LocalModel, size: int, now: float) -> None:
        try:
            local.take_frozen(model.frozen)  # even if its round is over, since it is large
        except PeerError as error:
            log.warning("Ignored the frozen tensors: %s.", error)
        if self._state.current is State.FETCHING:
            self._on_model_to_train(model, size, now)
        elif self._state.current is State.IDLE:
            self._choices.scoring_seconds += self.controller.costs.transfer_seconds(size)
            self._on_model_to_score(model)
        self._ask_for_final_model()

    def _on_model_to_train(self, model: Model, size: int, now: float) -> None:
        joined = self._joined
        assert joined and self._model
        if model.round != joined.round:
            return
        try:
            weights, features = self._model.replica.advance(model), unpack_tensors(model.features)
            table = unpack_tensors(model.correction)
            correction = self.source.layout.join(table) if table else None
        except PeerError as error:
            log.warning("Fetching the model afresh: %s.", error)
            if model.form == "catch-up":
                self._ask_for_model(joined, now)
            return
        news = joined.announcement
        augmented = joined.join.augmented
        assignment = Assignment(
            news, model.version, weights, augmented, features, joined.workload, correction
        )
        self._state.move(Trigger.GOT_MODEL)
        self._model.cancelled.clear()
        self._start(self.source.train(assignment, self._contact.rounds_left(news)))
        joined.version, joined.bytes_down = model.version, size
        joined.fetch_seconds = now - max(joined.joined_at, self._contact.unbroken_since(now))
        self._contact.clear_timeout()

    def _on_model_to_score(self, model: Model) -> None:
        """Take a model that it asked for: to score it in a round that it skips, or to follow."""
        skip, news, follower = self._choices.last, self._contact.announcement, self.follower
        if isinstance(skip, Skip) and skip.evaluates and skip.round == model.round:
            self._choices.last = skip._replace(evaluates=False, have=None)
            use: Callable[..., object] = partial(self.source.score, round_=model.round)
        elif follower and news and not model.round:
            use = partial(follower.source.adopt, round_=news.round - 1)
        else:
            return
        assert self._model
        try:
            weights = self._model.replica.advance(model)
        except PeerError as error:
            log.warning("Could not take the model: %s.", error)
            return
        self._state.move(Trigger.GOT_MODEL)
        self._start(Work(partial(use, weights), 0, Job.SCORE))

    def _on_trained(self, work: Finished) -> None:
        self._state.move(Trigger.WORK_ENDED)
        joined = self._joined
        if joined is None:  # its round was called off
            return
        if isinstance(work.result, Exception):
            self._on_failure(joined, work.result)
            return
        if work.result.evaluation:
            self._send(work.result.evaluation)
        self._ask_for_final_model()
        status = self.controller.sensors()
        joined.update = joined.report(self._run, work, self._upload_speed, status)
        self.controller.costs.observe(joined.update.telemetry, joined.workload)
        self._upload(joined)

    def _on_failure(self, joined: JoinedRound, error: Exception) -> None:
        cause = type(error).__name__
        log.error("Round %d: training failed with %s: %s", joined.round, cause, error)
        if isinstance(error, OutOfMemory):
            self._choices.note_out_of_memory(joined.round)
        # An error's text may quote the data, and under privacy even its type may tell of it.
        self._send(Failure(joined.round, "an error" if self.source.is_private else cause[:500]))
        self._leave_round()

    def _upload(self, joined: JoinedRound) -> None:
        assert joined.update
        news = self._contact.announcement or joined.announcement
        self._actions.append(Send(AGGREGATOR, joined.update, news.metered))

    def _on_delivered(self, size: int, seconds: float, now: float) -> None:
        self._state.move(Trigger.DELIVERED)
        if seconds > now - self._contact.unbroken_since(now):  # it spans an outage
            return
        self._upload_speed = size / max(seconds, 1e-6)
        if joined := self._joined:
            both_ways = joined.bytes_down + size, joined.fetch_seconds + seconds
            self.controller.costs.observe_transfer(*both_ways)

    def _on_receipt(self, receipt: Receipt) -> None:
        joined = self._joined
        self.source.settle(receipt.round, receipt)
        if joined is None or joined.round != receipt.round:  # an earlier process sent that update
            self._store.keep_receipt(self._run, receipt)
            return
        outcome = joined.outcome(receipt)
        self._store.keep_receipt(self._run, receipt)
        if joined.update and self._model:
            self._model.error_feedback.settle(receipt.verdict)
            if receipt.verdict != "expired":
                self.controller.learn(outcome, joined.update.telemetry.work)
        self._choices.note_closed(receipt.closed)
        verdict = receipt.verdict + (f" ({receipt.reason})" if receipt.reason else "")
        log.info("Round %d: update %s, paid %.3f.", receipt.round, verdict, outcome.pay)
        self._leave_round()

    def _leave_round(self) -> None:
        if self._joined:
            self._state.move(Trigger.RELEASED)
        self._joined = None
        self._actions.append(Abandon(AGGREGATOR))
        self._contact.clear_timeout()

    def _start(self, work: Work | None) -> None:
        if work:
            self._actions.append(work)

    def _send(self, message: Message) -> None:
        self._actions.append(Send(AGGREGATOR, message))
