"""A client's choice in each round: what rules a join out, and otherwise what its policy says."""

import logging

from fedmq_client.model.local_model import LocalModel
from fedmq_client.policy.controller import ParticipationController
from fedmq_client.policy.costs import Workload
from fedmq_client.session.contact import Contact
from fedmq_client.sources.interfaces import UpdateSource
from fedmq_shared.protocol.events import Meter
from fedmq_shared.protocol.invitations import is_invited
from fedmq_shared.protocol.messages import Announcement, Join, Skip

log = logging.getLogger("fedmq.client")

MEMORY_RETRY_ROUNDS = 20
_CAUSES = {"privacy": "the privacy budget is spent", "memory": "a step does not fit its memory"}


class Choices:
    """Makes one Join or Skip for each round. Each also reports the time spent between rounds."""

    def __init__(
        self,
        source: UpdateSource,
        controller: ParticipationController,
        contact: Contact,
        meter: Meter,
    ) -> None:
        self.last: Join | Skip | None = None
        self.scoring_seconds = 0.0  # not yet reported
        self._source, self._controller = source, controller
        self._contact, self._meter = contact, meter
        self._decided_up_to = 0  # the last round that it chose in, or knows to be closed
        self._lacks_memory_until = 0  # a round
        self._chose_at: float | None = None  # until the aggregator has answered
        self._counted_bytes = 0  # of control messages, whose time has been reported

    def enter_run(self) -> None:
        self.last, self._decided_up_to, self._lacks_memory_until = None, 0, 0

    def is_due(self, news: Announcement) -> bool:
        """Whether this round is open, invites the client and still lacks its choice."""
        is_new = news.phase == "open" and news.round > self._decided_up_to
        return is_new and is_invited(self._controller.name, news)

    def choose(
        self, news: Announcement, model: LocalModel, now: float
    ) -> tuple[Join | Skip, Workload]:
        """The choice in a round that `is_due`, and the work that a join takes on."""
        self._decided_up_to = news.round
        workload = self.workload(news, model)
        choice = self._choice_in(news, model, workload)._replace(seconds=self._unreported_seconds())
        self.last, self._chose_at = choice, now
        if isinstance(choice, Skip):
            cause = _CAUSES.get(choice.reason, choice.reason)
            log.info("Round %d: skipped (%s).", news.round, cause)
        elif choice.is_short:
            workload = workload.shortened(news.terms.short_work)
        return choice, workload

    def resume(self, round_: int) -> Join:
        """The choice in a round that an earlier process joined."""
        self.last = join = Join(round_, None)
        self._decided_up_to = round_
        return join

    def workload(self, news: Announcement, model: LocalModel) -> Workload:
        """What the client would do if it joined this round."""
        rounds_left, load = self._contact.rounds_left(news), self._controller.sensors().load
        return self._controller.costs.workload(
            model.estimated_bytes(news), load, news.time_limit, self._source.least_work, rounds_left
        )

    def note_ack(self, now: float) -> None:
        if self._chose_at is not None and self._chose_at >= self._contact.unbroken_since(now):
            self._controller.costs.round_trip = now - self._chose_at
        self._chose_at = None

    def note_closed(self, round_: int) -> None:
        self._decided_up_to = max(self._decided_up_to, round_)

    def note_out_of_memory(self, round_: int) -> None:
        self._lacks_memory_until = round_ + MEMORY_RETRY_ROUNDS

    def _choice_in(self, news: Announcement, model: LocalModel, workload: Workload) -> Join | Skip:
        welcome = self._contact.welcome
        assert welcome
        if news.round < self._lacks_memory_until:
            return Skip(news.round, "memory")
        prospects = self._source.prospects(news, self._contact.rounds_left(news))
        if not prospects.privacy_left:
            return Skip(news.round, "privacy")
        if not prospects.can_augment:
            news = news._replace(fedfa_advantage=None)
        have, frozen = model.replica.version, model.replica.frozen_digest
        choice = self._controller.choose(
            news, have, self._meter.total, workload, prospects.privacy_left
        )
        if isinstance(choice, Join):
            is_required = welcome.config.augment != "none" and prospects.can_augment
            return choice._replace(augmented=choice.augmented or is_required, frozen=frozen)
        if news.evaluate and prospects.can_score and choice.reason == "policy":
            return choice._replace(evaluates=True, have=have, frozen=frozen)
        return choice

    def _unreported_seconds(self) -> float:
        """The time since the last choice that went on control messages, and on scoring."""
        control_bytes = self._meter.total - self._meter.payload_bytes
        transfer = self._controller.costs.transfer_seconds(control_bytes - self._counted_bytes)
        seconds = transfer + self.scoring_seconds
        self._counted_bytes, self.scoring_seconds = control_bytes, 0.0
        return seconds
