"""The round in progress, and the rule that closes it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from fedmq_aggregator.server.sessions import Session
from fedmq_aggregator.tuning.plan import MIN_TIME_LIMIT, RoundPlan
from fedmq_aggregator.updates import Upload
from fedmq_shared.protocol.messages import Join, Skip, Telemetry

GRACE = 2.0  # a round waits for this many times its expected length
FIRST_GRACE = 64.0  # and while that is unknown, for this many times what half its clients took


@dataclass
class OpenRound:
    """Who has chosen what, who is awaited, and what has come in."""

    plan: RoundPlan
    opened_at: float
    deadline: float
    decide_by: float
    idle_until: float
    """When it may close with nothing in it, so that idle clients cannot use up the rounds."""
    invited: set[str] | None = None
    """None if all are."""
    undecided: set[str] = field(default_factory=set)
    awaited: set[str] = field(default_factory=set)
    """The clients that owe a report."""
    missing: dict[str, float] = field(default_factory=dict)
    """Awaited clients that went offline, and until when they may come back; soonest first."""
    reports: int = 0
    choices: dict[str, Join | Skip] = field(default_factory=dict)
    late_choices: dict[str, Join | Skip] = field(default_factory=dict)
    """Made for earlier rounds. They are recorded, and steer nothing."""
    applicants: dict[str, Join] = field(default_factory=dict)
    """Under a hard budget, the clients that chose to join and wait for a place."""
    declined: set[str] = field(default_factory=set)
    declined_bytes: int = 0
    uploads: dict[str, Upload] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    _patient_until: float = math.inf

    @property
    def number(self) -> int:
        return self.plan.number

    @property
    def costs(self) -> list[Telemetry]:
        """What the uploads cost, by their senders' reports."""
        return [upload.telemetry for upload in self.uploads.values() if upload.telemetry]

    @property
    def lacks_invitees(self) -> bool:
        """Whether it selects, and no invited client has answered or may still do so."""
        return self.invited is not None and not (self.choices or self.undecided & self.invited)

    def invites(self, client: str) -> bool:
        return self.invited is None or client in self.invited

    def should_close(self, now: float, stalled: frozenset[str]) -> bool:
        """Whether the deadline has passed, or all have chosen and a quorum has reported."""
        if now >= min(self.deadline, self._patient_until):
            return True
        if not self.all_decided(now):
            return False
        if not self._expected:
            return bool(self.uploads or stalled) or (bool(self.choices) and now >= self.idle_until)
        return self._done(stalled) >= (self.plan.quorum or 1) * self._expected - 1e-9

    def all_decided(self, now: float) -> bool:
        return not self.undecided or now >= self.decide_by

    def next_timeout(self, now: float) -> float:
        """The next time at which the mere passing of time can matter."""
        decide_by = self.decide_by if self.undecided else math.inf
        times = (self.deadline, self._patient_until, self.idle_until, decide_by, self._first_missed)
        return min((time for time in times if time > now), default=math.inf)

    def limit_waiting(self, now: float, stalled: frozenset[str]) -> None:
        """Give up on clients that stayed offline, and once half have reported, on stragglers."""
        while self._first_missed <= now:
            self.stop_waiting_for(next(iter(self.missing)))
        if self.plan.quorum == 1 or not 0 < self._expected <= 2 * self._done(stalled):
            return
        if self._patient_until == math.inf:
            halfway = max(now - self.opened_at, MIN_TIME_LIMIT)
            if self.plan.is_paced and self.plan.time_limit:
                patience = GRACE * max(halfway, self.plan.time_limit)
            else:
                patience = FIRST_GRACE * halfway
            self._patient_until = self.opened_at + patience

    def add_choice(self, client: str, choice: Join | Skip) -> None:
        self.undecided.discard(client)
        if isinstance(choice, Join) or client not in self.choices:
            self.choices[client] = choice

    def add_upload(self, upload: Upload) -> None:
        self.uploads[upload.client] = upload
        if upload.joined == self.number or self.plan.awaits_all:
            self.reports += 1
        self.stop_waiting_for(upload.client)

    def expect(self, client: str, session: Session) -> None:
        """Wait for what an online client owes this round: its report, its choice, or nothing."""
        self.stop_waiting_for(client)
        working_on = session.working_on
        has_answered = client in self.choices or client in self.uploads
        if working_on == self.number:
            self.choices.setdefault(client, Join(working_on, None))
        if working_on == self.number or (working_on and self.plan.awaits_all):
            if client not in self.applicants:
                self.awaited.add(client)
        elif self.invites(client) and not (working_on or has_answered):
            self.undecided.add(client)

    def stop_waiting_for(self, client: str) -> None:
        self.undecided.discard(client)
        self.awaited.discard(client)
        self.missing.pop(client, None)

    def await_return(self, client: str, until: float) -> None:
        """Give a client that went offline time to come back, so that a blip costs it nothing."""
        self.undecided.discard(client)
        if client in self.awaited:
            self.missing.setdefault(client, until)

    def await_hellos(self, clients: Iterable[str], until: float) -> None:
        """Wait a while to hear from these clients, and for no report until its sender is heard."""
        self.undecided, self.decide_by = set(clients), until
        self.awaited.clear()

    def _done(self, stalled: frozenset[str]) -> int:
        """The clients that have reported, or whose transfers a hard budget holds up till later."""
        return self.reports + len(self.awaited & stalled)

    @property
    def _expected(self) -> int:
        return len(self.awaited) + self.reports

    @property
    def _first_missed(self) -> float:
        return next(iter(self.missing.values()), math.inf)
