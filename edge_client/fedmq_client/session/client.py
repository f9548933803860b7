"""The client's state machine.

It has at most one round in hand: join, fetch, train, send, and wait for the receipt. Whenever it
may have missed something it says Hello, and the Welcome tells it what to repeat.
"""

import logging
import math

import numpy as np

from fedmq_client.interfaces import OutOfMemory
from fedmq_client.policy.controller import ParticipationController
from fedmq_client.session.joined_round import JoinedRound
from fedmq_client.session.learner import Learner
from fedmq_client.session.local_update import EncodedUpdate, LocalUpdater
from fedmq_client.session.privacy import PrivacyAccount
from fedmq_client.state_store import StateStore, StoredReceipt
from fedmq_shared.errors import InputError, PeerError
from fedmq_shared.protocol.events import (
    Abandon,
    Action,
    Connected,
    Delivered,
    Event,
    Finished,
    Malformed,
    Meter,
    Received,
    Send,
)
from fedmq_shared.protocol.messages import (
    DP_SGD,
    PATCH,
    Announcement,
    Bye,
    Declined,
    EvalResult,
    Failure,
    Hello,
    Join,
    Message,
    Mismatch,
    Model,
    Receipt,
    Skip,
    Update,
    Welcome,
)
from fedmq_shared.protocol.topics import AGGREGATOR
from fedmq_shared.tensors.layout import Layout

log = logging.getLogger("fedmq.client")

CAPABILITIES = (PATCH,)
FIRST_TIMEOUT, MAX_TIMEOUT = 8.0, 60.0
MEMORY_RETRY_ROUNDS = 20
_CAUSES = {"privacy": "the privacy budget is spent", "memory": "a step does not fit its memory"}


class Client:
    """Turns the aggregator's messages and the passing of time into joins, skips and updates."""

    def __init__(
        self,
        learner: Learner,
        controller: ParticipationController,
        privacy: PrivacyAccount,
        store: StateStore,
        rng: np.random.Generator,
        instance: int,
    ) -> None:
        self.meter = Meter()
        self.done = False
        self.wake_at = math.inf
        self.controller = controller
        self.last_will = Bye(instance)
        self.learner = learner
        self.privacy = privacy
        self._trainer = learner.trainer
        self._store = store
        self._rng = rng
        self._run = store.run_id()
        self.updater: LocalUpdater | None = None
        self._announcement: Announcement | None = None
        self._joined: JoinedRound | None = None
        self._last_choice: Join | Skip | None = None
        self._decided_up_to = 0  # the last round that it chose in, or knows to be closed
        self._training: JoinedRound | None = None  # outlives a round that is called off
        self._is_scoring = False
        self._lacks_memory_until = 0  # a round
        self._awaits_welcome = False
        self._timeout = FIRST_TIMEOUT
        self._upload_speed: float | None = None
        self._bytes_last_join = 0
        self._last_receipt = b""
        self._actions: list[Action] = []

    def handle(self, event: Event, now: float) -> list[Action]:
        match event:
            case Connected():
                self._timeout = FIRST_TIMEOUT
                self._greet(now)
            case Received(_, message, size):
                self._receive(message, size, now)
            case Finished(result) if self._is_scoring:
                self._is_scoring = False
                if isinstance(result, EvalResult):
                    self._send(result)
            case Finished():
                self._on_trained(event)
            case Delivered(_, size, seconds) if self._joined and self._joined.update:
                self._joined.delivered = True
                self._upload_speed = size / max(seconds, 1e-6)
            case Malformed(_, reason):
                log.warning("Ignored a message from the aggregator: %s.", reason)
        if now >= self.wake_at:
            self._on_timeout(now)
        self._choose(now)
        actions, self._actions = self._actions, []
        return actions

    @property
    def activity(self) -> str:
        """What it is doing, in a word or two."""
        if not self._is_welcomed() or not (self._joined or self._last_choice):
            return "waiting for a run"
        if self._joined:
            doing = "reported on" if self._joined.update else "training in"
            return f"{doing} round {self._joined.round}"
        if isinstance(choice := self._last_choice, Skip):
            return f"skipped round {choice.round} ({choice.reason})"
        return "between rounds"

    @property
    def joined(self) -> JoinedRound | None:
        return self._joined

    def resume(self, announcement: Announcement, version: int, now: float) -> None:
        """Take up a round that an earlier process joined. Its `Finished` must follow."""
        self._last_choice = join = Join(announcement.round, None)
        self._joined = self._training = JoinedRound(announcement, join, now, version)
        self._decided_up_to = announcement.round

    def interrupt(self) -> None:
        """Make any training return early."""
        if self.updater and self._training:
            self.updater.cancelled.set()

    def save(self) -> None:
        """Save the client's state at a clean stop, once no work is running."""
        self.controller.save()
        if self.updater and not self.done:
            self.updater.save()

    def _receive(self, message: Message, size: int, now: float) -> None:
        joined = self._joined
        match message:
            case Announcement():
                self._on_announcement(message, now)
            case Welcome() if message.instance == self.last_will.instance:
                self._on_welcome(message, now)
            case Mismatch():
                self._on_mismatch(message)
            case Model() if joined and message.round == joined.round:
                self._on_model(joined, message, size, now)
            case Model() if isinstance(skip := self._last_choice, Skip) and skip.evaluates:
                if message.round == skip.round:
                    self._on_model_to_score(message, skip)
            case Receipt() if joined and message.round == joined.round:
                self._on_receipt(joined, message)
            case Declined() if joined and message.round == joined.round:
                self._leave_round()
            case Receipt():  # for an update that an earlier process sent
                self._keep(message, message.pay)
            case Declined(0, reason) if reason:
                log.warning("The run cannot take this client yet: %s.", reason)
                self._timeout = MAX_TIMEOUT

    def _greet(self, now: float) -> None:
        working_on = self._joined.round if self._joined else 0
        layout, examples = self._trainer.layout.digest, self._trainer.examples
        instance, can = (
            self.last_will.instance,
            CAPABILITIES + (DP_SGD,) * self.privacy.is_available,
        )
        self._send(
            Hello(instance, layout, examples, self._run, working_on, can, self.privacy.spent)
        )
        self._awaits_welcome = True
        self.wake_at = now + self._timeout

    def _on_timeout(self, now: float) -> None:
        if self._awaits_welcome and self._timeout == FIRST_TIMEOUT:
            log.warning(
                "Waiting for the aggregator. If it is running, check that both sides use the "
                "same --federation, and that the broker's ACL lets this name use its topics."
            )
        self._timeout = min(2 * self._timeout, MAX_TIMEOUT)
        self._greet(now)

    def _on_announcement(self, announcement: Announcement, now: float) -> None:
        last = self._announcement
        is_new_epoch = last is None or (last.run, last.epoch) != (
            announcement.run,
            announcement.epoch,
        )
        if last and not is_new_epoch and announcement.round < last.round:
            return
        self._announcement = announcement
        if announcement.phase == "finished":
            # A retained notice of a run that we had no part in is not for us.
            if announcement.run == self._run:
                log.info("The run has finished.")
                self._store.save("run", {})
                self.done = True
        elif not self._is_welcomed():
            if is_new_epoch or not self._awaits_welcome:
                self._timeout = FIRST_TIMEOUT
                self._greet(now)
        elif self._joined and self._joined.delivered:
            self.wake_at = min(self.wake_at, now + self._timeout)  # its receipt is overdue
        elif isinstance(self._last_choice, Skip) and self._last_choice.round == announcement.round:
            self._send(self._last_choice)

    def _is_welcomed(self) -> bool:
        """Whether the aggregator that made the latest announcement has welcomed us."""
        if not (self._announcement and self.updater):
            return False
        welcome = self.updater.welcome
        return (welcome.run, welcome.epoch) == (self._announcement.run, self._announcement.epoch)

    def _on_welcome(self, welcome: Welcome, now: float) -> None:
        self._awaits_welcome, self.wake_at = False, math.inf
        if self.updater is None or self.updater.welcome.run != welcome.run:
            self.updater = self._enter_run(welcome)
        self.updater.welcome = welcome
        self.controller.follow(welcome.policy)
        joined = self._joined
        if joined is None:
            self._timeout = FIRST_TIMEOUT
            if isinstance(self._last_choice, Skip):
                self._send(self._last_choice)
        elif joined.version is None:
            self._ask_for_model(joined, now)
        elif joined.update and joined.delivered and welcome.holding != joined.round:
            self._upload(joined, joined.update)

    def _enter_run(self, welcome: Welcome) -> LocalUpdater:
        self.interrupt()
        self._leave_round()
        self._last_choice, self._decided_up_to, self._lacks_memory_until = None, 0, 0
        self._run = welcome.run
        self._store.save("run", {"id": np.frombuffer(welcome.run, np.uint8)})
        self.privacy.enter(welcome)
        if self.privacy.budget:
            self.controller.hide_classes()
        else:
            self.learner.hold_out(welcome.holdout)
        rng = self._rng.spawn(1)[0]
        updater = LocalUpdater(self.learner, self.privacy, self._store, welcome, rng)
        log.info("Joined the federation with %d examples.", self._trainer.class_counts.sum())
        return updater

    def _on_mismatch(self, mismatch: Mismatch) -> None:
        try:
            theirs = Layout.unpack(mismatch.layout)
        except PeerError:
            return
        if difference := self._trainer.layout.difference(theirs, "here", "at the aggregator"):
            raise InputError(
                f"This client's model is not the federation's: {difference}. "
                "Give both sides the same model and the same kind of data."
            )

    def _choose(self, now: float) -> None:
        announcement, updater = self._announcement, self.updater
        is_busy = self._joined or self._training or self._is_scoring
        if is_busy or not (announcement and updater and self._is_welcomed()):
            return
        if announcement.phase != "open" or announcement.round <= self._decided_up_to:
            return
        self._decided_up_to = announcement.round
        self._last_choice = choice = self._choice_in(announcement, updater)
        if isinstance(choice, Join):
            self._joined = JoinedRound(announcement, choice, now)
            self.wake_at = now + self._timeout
        else:
            log.info(
                "Round %d: skipped (%s).",
                announcement.round,
                _CAUSES.get(choice.reason, choice.reason),
            )
        self._send(choice)

    def _choice_in(self, announcement: Announcement, updater: LocalUpdater) -> Join | Skip:
        round_, have = announcement.round, updater.replica.version
        if round_ < self._lacks_memory_until:
            return Skip(round_, "memory")
        if not (privacy_left := updater.privacy_left(announcement)):
            return Skip(round_, "privacy")
        if announcement.fedfa_advantage is not None and not updater.can_augment:
            announcement = announcement._replace(fedfa_advantage=None)
        expected = self._bytes_last_join or updater.estimated_bytes(announcement)
        choice = self.controller.choose(
            announcement, have, self.meter.total, expected, privacy_left
        )
        if isinstance(choice, Join):
            is_required = updater.welcome.config.augment != "none" and updater.can_augment
            return choice._replace(augmented=choice.augmented or is_required)
        if announcement.evaluate and updater.reports_scores and choice.reason == "policy":
            return choice._replace(evaluates=True, have=have)
        return choice

    def _ask_for_model(self, joined: JoinedRound, now: float) -> None:
        assert self.updater
        self._send(joined.join._replace(have=self.updater.replica.version))
        self.wake_at = now + self._timeout

    def _on_model_to_score(self, model: Model, skip: Skip) -> None:
        assert self.updater
        self._last_choice = skip._replace(evaluates=False, have=None)
        try:
            self._actions.append(self.updater.scoring_job(model))
            self._is_scoring = True
        except PeerError as error:
            log.warning("Could not score the model: %s.", error)

    def _on_model(self, joined: JoinedRound, model: Model, size: int, now: float) -> None:
        if joined.version is not None or self.updater is None:
            return
        try:
            work = self.updater.job(model, joined.announcement, augmented=joined.join.augmented)
        except PeerError as error:
            log.warning("Fetching the model afresh: %s.", error)
            if model.form == "catch-up":
                self._ask_for_model(joined, now)
            return
        self._actions.append(work)
        joined.version, joined.bytes_down = model.version, size
        joined.fetch_seconds = now - joined.joined_at
        self._training = joined
        self._clear_timeout()

    def _on_trained(self, work: Finished) -> None:
        joined, self._training = self._training, None
        if joined is None or joined is not self._joined:
            return
        if not isinstance(encoded := work.result, EncodedUpdate):
            self._on_failure(joined, encoded)
            return
        assert joined.version is not None
        if encoded.evaluation:
            self._send(encoded.evaluation)
        telemetry = joined.telemetry(work, self._upload_speed, self.controller.sensors())
        if self.privacy.budget:
            telemetry = telemetry._replace(epsilon=self.privacy.spent)
        joined.update = Update(
            self._run,
            joined.round,
            joined.version,
            self._trainer.examples,
            telemetry,
            encoded.form,
            encoded.delta,
            encoded.buffers,
            encoded.features,
            joined.join.augmented,
        )
        self._bytes_last_join = joined.bytes_down + encoded.size
        self.controller.link_speed = self._bytes_last_join / max(telemetry.transfer_seconds, 1e-6)
        self._upload(joined, joined.update)

    def _on_failure(self, joined: JoinedRound, error: object) -> None:
        cause = type(error).__name__
        log.error("Round %d: training failed with %s: %s", joined.round, cause, error)
        if isinstance(error, OutOfMemory):
            self._lacks_memory_until = joined.round + MEMORY_RETRY_ROUNDS
        # An error's text may quote the data, and under privacy even its type may tell of it.
        self._send(Failure(joined.round, "an error" if self.privacy.budget else cause[:500]))
        self._leave_round()

    def _upload(self, joined: JoinedRound, update: Update) -> None:
        assert self.updater
        joined.delivered = False
        self._actions.append(Send(AGGREGATOR, update, self.updater.welcome.metered))

    def _on_receipt(self, joined: JoinedRound, receipt: Receipt) -> None:
        outcome = joined.outcome(receipt)
        self._keep(receipt, outcome.pay)
        if joined.update and self.updater:
            self.updater.error_feedback.settle(receipt.verdict)
            if receipt.verdict != "expired":
                self.controller.learn(outcome)
        self._decided_up_to = max(self._decided_up_to, receipt.closed)
        verdict = receipt.verdict + (f" ({receipt.reason})" if receipt.reason else "")
        log.info("Round %d: update %s, paid %.3f.", receipt.round, verdict, outcome.pay)
        self._leave_round()

    def _keep(self, receipt: Receipt, pay: float | None) -> None:
        if receipt.hash and receipt.hash != self._last_receipt:
            self._last_receipt = receipt.hash
            self._store.add_receipt(
                StoredReceipt(
                    self._run.hex(), receipt.round, receipt.verdict, pay, receipt.hash.hex()
                )
            )

    def _leave_round(self) -> None:
        self._joined = None
        self._actions.append(Abandon(AGGREGATOR))
        self._clear_timeout()

    def _clear_timeout(self) -> None:
        if not self._awaits_welcome:
            self._timeout, self.wake_at = FIRST_TIMEOUT, math.inf

    def _send(self, message: Message) -> None:
        self._actions.append(Send(AGGREGATOR, message))
