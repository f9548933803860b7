"""The aggregator's state machine: opens rounds, admits clients to them, and closes them.

A receipt is sent only once the round that settles its update is committed. Settling is a `Work`:
run this machine inside `DeferDuringWork`.
"""

import logging
import math

from fedmq_aggregator.server.admission import Admission, budget_fault
from fedmq_aggregator.server.clients import ClientHandler
from fedmq_aggregator.server.pace import Pace
from fedmq_aggregator.server.recording import Traffic
from fedmq_aggregator.server.round import OpenRound
from fedmq_aggregator.server.run import Run
from fedmq_shared.protocol import signatures, wire
from fedmq_shared.protocol.events import (
    Action,
    Announce,
    Connected,
    Delivered,
    Disconnected,
    Event,
    Finished,
    Malformed,
    Meter,
    Received,
    Send,
    Work,
)
from fedmq_shared.protocol.messages import (
    Announcement,
    Bye,
    Hello,
    Phase,
    Receipt,
)

log = logging.getLogger("fedmq")

MAX_IDLE_SECONDS = 30.0
REJOIN_SECONDS = 120.0  # after a power cut, devices boot at their own pace
MAX_FAILURES = 3  # of every client, while no update has ever been accepted
MAX_LISTED_SITES = 50  # so many names fit in an announcement


class Aggregator:
    """Turns clients' messages and the passing of time into rounds."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.meter = Meter()
        self.done = False
        self.wake_at = math.inf
        self.clients = ClientHandler(run, self.meter)
        self.sessions = self.clients.sessions
        self._admission = Admission(self.meter)
        self._pace: Pace | None = None
        self._connected = False
        self._rejoin_until = -math.inf
        self._start_by = math.inf
        self._last_close = Traffic(0.0, 0, 0)  # the clock and the meter, when a round last closed
        self._empty_rounds = 0
        self._must_close = False
        self._has_given_up = False

    def handle(self, event: Event, now: float) -> list[Action]:
        match event:
            case Connected():
                self._on_connect(now)
            case Disconnected():  # no round may close unheard and unannounced
                self._connected, self.wake_at = False, math.inf
                self.sessions.online.clear()
            case Received(client, Hello() as hello):
                self.clients.on_hello(client, hello)
                if self.sessions.online and self.run.settings.clients is None:
                    self._start_by = min(self._start_by, now + self.run.settings.decision_window)
            case Received(client, Bye(instance)):
                self.clients.on_bye(client, instance, now)
            case Received(client, message, size):
                self.clients.on_message(client, message, size)
            case Delivered(client, size) if session := self.sessions.by_client.get(client):
                session.fetching = False
                session.expected_bytes = max(0, session.expected_bytes - size)
            case Malformed(client, reason):
                self.clients.on_malformed(client, reason)
            case Finished(Exception() as error):
                raise error
            case Finished(receipts):
                self._on_settled(receipts, now)
        if self._connected and not self.done:
            self._advance(now)
        actions, self.clients.actions = self.clients.actions, []
        return actions

    def close_now(self) -> None:
        """Make the open round close at the next event, whoever is online."""
        self._must_close = True

    def _on_connect(self, now: float) -> None:
        run = self.run
        self.clients.epoch, self._connected = run.store.next_epoch(), True
        if run.finished:  # a crash may have come between the last commit and its receipts
            self.clients.actions += [
                Send(*receipt) for receipt in run.receipts(round=run.state.round)
            ]
        if self.clients.round or run.finished or not run.state.begun:
            self._announce(now)
        else:  # resumed: clients that are still at work report at once
            self._begin(now)
            self._rejoin_until = now + min(REJOIN_SECONDS, run.settings.deadline)
        if (
            self.clients.round
        ):  # any of them may have gone unseen, and the rest will say Hello again
            self.clients.round.await_hellos(run.state.clients, now + run.settings.decision_window)
            self.sessions.online.clear()

    def _advance(self, now: float) -> None:
        """Move on as far as the time and the clients' messages allow."""
        settings, online = self.run.settings, len(self.sessions.online)
        if self.clients.round is None and (
            online >= (settings.clients or math.inf) or now >= self._start_by
        ):
            self._begin(now)
        if (round_ := self.clients.round) is None:
            self.wake_at = self._start_by
            return
        if self._must_close:
            self._close(round_, now)
            return
        if now < self._rejoin_until:  # or the first client back would use up the resumed run
            round_.decide_by = now + settings.decision_window
            if online < (settings.clients or 0):
                self.wake_at = self._rejoin_until
                return
            self._rejoin_until = -math.inf
        if now >= round_.deadline and not (online or round_.uploads):
            round_.deadline = now + settings.deadline  # no round is spent on nobody
        if now < round_.deadline and round_.all_decided(now):
            self._admit(round_)
            round_.limit_waiting(now)
        if round_.should_close(now, budget_spent=self.meter.starved):
            self._close(round_, now)
        elif round_.all_decided(now) and round_.undecided and not round_.choices:
            round_.decide_by = now + settings.decision_window
            self._announce(now)  # the announcement may have been lost
        self.wake_at = round_.next_timeout(now)

    def _begin(self, now: float) -> None:
        if fault := budget_fault(self.run.settings, len(self.sessions.by_client)):
            log.warning("%s Until then, the run keeps as near to it as it can.", fault)
        self.run.begin()
        self._last_close = Traffic(now, 0, 0)
        self._open(now)

    def _open(self, now: float) -> None:
        run, settings, sessions = self.run, self.run.settings, self.sessions
        last = run.is_last(run.state.round + 1)
        idle_seconds = min(2.0 ** min(self._empty_rounds - 2, 10), MAX_IDLE_SECONDS)
        self.clients.round = OpenRound(
            number=run.state.round + 1,
            terms=run.terms,
            quorum=settings.quorum if settings.mode == "async" and not last else 1.0,
            pace=self._pace,
            opened_at=now,
            deadline=now + settings.deadline,
            decide_by=now + settings.decision_window,
            idle_until=now + idle_seconds * bool(self._empty_rounds),
            # The last round, so that nobody works unpaid; a metered one, to leave no room unused.
            awaits_all=last or settings.hard_budget,
            needed=run.needed,
        )
        for client in sorted(sessions.online):
            self.clients.round.expect(client, sessions.by_client[client])
        bytes_before = self._last_close.sent + self._last_close.received
        self._admission.open_round(settings, len(sessions.by_client), bytes_before)
        self._announce(now)

    def _admit(self, round_: OpenRound) -> None:
        """Under a hard budget, give places to the applicants that have waited longest."""
        if not round_.applicants:
            return
        applicants, round_.applicants = round_.applicants, {}
        records, sessions = self.run.state.clients, self.sessions
        queue = sorted(applicants, key=lambda client: (records[client].admitted, client))
        costs = {client: self.clients.bytes_to_join(client, applicants[client]) for client in queue}
        most_owed = sum(sessions.by_client[client].expected_bytes for client in sessions.online)
        places = self._admission.admit(costs, most_owed)
        for client in queue:
            if client in places:
                self.clients.serve(client, applicants[client], round_)
            else:
                self.clients.decline(client, applicants[client])
                round_.stop_waiting_for(client)
                round_.declined.add(client)
                round_.declined_bytes += costs[client]

    def _close(self, round_: OpenRound, now: float) -> None:
        run, meter = self.run, self.meter
        since, sent, received = self._last_close
        self._last_close = Traffic(now, meter.sent, meter.received)
        traffic = Traffic(now - since, meter.sent - sent, meter.received - received)
        self._pace = round_.pace
        offline = sorted(run.state.clients.keys() - self.sessions.online)
        self._empty_rounds = 0 if round_.uploads or meter.starved else self._empty_rounds + 1
        self.clients.actions.append(Work(lambda: run.close(round_, traffic, offline), 0))

    def _on_settled(self, receipts: list[tuple[str, Receipt]], now: float) -> None:
        assert self.clients.round
        applicants, self.clients.round = self.clients.round.applicants, None
        self.clients.actions += [Send(client, receipt) for client, receipt in receipts]
        for client, join in applicants.items():
            self.clients.decline(client, join)
        self._has_given_up = self._is_hopeless()
        if self.run.finished or self._has_given_up:
            self.meter.ceiling = math.inf  # the final model is no part of any round
            self._announce(now)
        else:
            self._open(now)

    def _is_hopeless(self) -> bool:
        """Whether no update was ever accepted, and the rounds are used up or all clients fail."""
        run, sessions = self.run, self.sessions.by_client.values()
        all_fail = min((session.failures for session in sessions), default=0) >= MAX_FAILURES
        return not run.model.version and (all_fail or run.state.round >= run.settings.rounds)

    def _announce(self, now: float) -> None:
        run, round_ = self.run, self.clients.round
        self.done = run.finished or self._has_given_up
        phase: Phase = "finished" if self.done else "open" if round_ else "gathering"
        records = run.state.clients.items() if run.finished else ()
        sites = [(name, record.paid) for name, record in records if record.devices]
        announcement = Announcement(
            run.id,
            self.clients.epoch,
            phase,
            run.state.round + 1,
            run.model.version,
            run.model.digest,
            max(0.0, round_.deadline - now) if round_ else 0.0,
            run.state.accuracy or 0.0,
            round_.terms if round_ else run.terms,
            run.learning_rate,
            run.density,
            run.fedfa_advantage,
            run.is_evaluation_round,
            site_pay=tuple(sites[:MAX_LISTED_SITES]),
        )
        self.clients.announcement_size = len(wire.encode(announcement)) + signatures.OVERHEAD
        self.clients.actions.append(Announce(announcement, len(self.sessions.online)))
