"""The aggregator's state machine: opens rounds, and closes them. `states.py` lists its moves.

A receipt is sent only once the round that settles its update is committed.
"""

import logging
import math
from collections.abc import Callable
from typing import Protocol

from fedmq_aggregator.server.admission import budget_fault
from fedmq_aggregator.server.backlog import Backlog
from fedmq_aggregator.server.clients import ClientHandler
from fedmq_aggregator.server.final_model import Handover
from fedmq_aggregator.server.graphs import GraphServer
from fedmq_aggregator.server.recording import Traffic
from fedmq_aggregator.server.round import OpenRound
from fedmq_aggregator.server.run import Run
from fedmq_aggregator.server.schema import SchemaResponder
from fedmq_aggregator.server.states import BETWEEN_ROUNDS, MOVES, Job, Move, State
from fedmq_aggregator.storage.presence import NO_BROKER, ModelInUse, Status
from fedmq_shared.protocol import signatures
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
    Posted,
    Received,
    Send,
    Work,
)
from fedmq_shared.protocol.invitations import pack_invited
from fedmq_shared.protocol.messages import (
    Announcement,
    AskGraphs,
    AskRecipe,
    Bye,
    Described,
    Drifted,
    Failure,
    Finding,
    Join,
    Phase,
    Receipt,
    Update,
)
from fedmq_shared.protocol.states import States

log = logging.getLogger("fedmq")

MAX_IDLE_SECONDS = 30.0
REJOIN_SECONDS = 120.0  # after a power cut, devices boot at their own pace
MAX_FAILURES = 3  # of every client, while no update has ever been accepted
MAX_LISTED_SITES = 50  # so many names fit in an announcement


class Site(Protocol):
    """What paces a site's aggregator by the run above. `site/downlink.py` explains each member."""

    awaits_end: bool

    @property
    def has_ended(self) -> bool: ...

    @property
    def wake_at(self) -> float: ...

    def receive(self, news: object, now: float) -> None: ...

    def lets_go_on(self, now: float) -> bool: ...

    def note_devices(self, now: float, *, are_online: bool) -> None: ...

    def report(self, state: State) -> None: ...


class Aggregator:
    """Turns clients' messages and the passing of time into rounds."""

    def __init__(
        self, run: Run, schema: SchemaResponder, graphs: GraphServer, handover: Handover
    ) -> None:
        self.run = run
        self.meter = Meter()
        self.wake_at = math.inf
        self.clients = ClientHandler(run, self.meter)
        self.sessions = self.clients.sessions
        self.handover = handover
        self.site: Site | None = None
        self.on_rest: Callable[[], None] = lambda: None
        self._schema = schema
        self._graphs = graphs
        self._states = States(State.GATHERING, MOVES)
        self._backlog = Backlog()
        self._actions = self.clients.actions
        self._was_finished = run.finished and not handover.is_wanted
        self._is_connected = False
        self._start_by = math.inf
        self._rejoin_until = -math.inf
        self._last_close = Traffic(0.0, 0, 0)  # the clock and the meter, when a round last closed
        self._empty_rounds = 0
        self._receipts: list[tuple[str, Receipt]] = []  # of the round that was last settled

    @property
    def state(self) -> State:
        return self._states.current

    @property
    def done(self) -> bool:
        return self.state is State.FINISHED and not (self.site and self.site.awaits_end)

    def status(self) -> Status:
        """What presence.json tells. Safe from any thread."""
        state, round_ = self.state, self.run.state.round
        if not (self._is_connected or state is State.FINISHED):
            return Status(NO_BROKER, round_)
        is_learning = state in (State.OPEN, State.SETTLING, State.PAUSED, State.SETTLED)
        activity = "learning" if is_learning else state.name.lower().replace("_", " ")
        in_use = {name: ModelInUse(*each) for name, each in self.sessions.in_use().items()}
        return Status(activity, round_, self.sessions.working(), in_use)

    def handle(self, event: Event, now: float) -> list[Action]:
        self._take_at_once(event, now)
        self._backlog.add(event)
        if self.state in BETWEEN_ROUNDS:
            self._advance(now)
        while self._backlog and self.state not in (*BETWEEN_ROUNDS, State.FINISHED):
            self._take_in_turn(self._backlog.pop_oldest(), now)
            self._advance(now)
        if self.site:
            self.site.note_devices(now, are_online=bool(self.sessions.online))
            self.site.report(self.state)
        self.wake_at = self._next_timeout(now)
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def count_other_bytes(self) -> None:
        """Store what has moved since the last round closed, after the run's end or a rest."""
        if self._was_finished:  # opening it again changes nothing
            return
        since, sent, received = self._last_close
        self._last_close = Traffic(since, self.meter.sent, self.meter.received)
        self.run.store.add_other_bytes(self.meter.sent - sent, self.meter.received - received)

    # Events.

    def _take_at_once(self, event: Event, now: float) -> None:
        """Take what must be known even between rounds. None of this touches the run."""
        match event:
            case Connected() | Disconnected():
                self._is_connected = isinstance(event, Connected)
            case Finished(Exception() as error):
                raise error
            case Finished(receipts, job=Job.SETTLE):
                self._receipts = receipts
                self._states.move(Move.PAUSE if self.site else Move.GO_ON)
            case Finished(graphs, job=Job.EXPORT):
                self._actions += self._graphs.on_exported(graphs)
            case Posted(news) if self.site:
                self.site.receive(news, now)

    def _take_in_turn(self, event: Event, now: float) -> None:
        match event:
            case Connected():
                self._on_connect(now)
            case Disconnected():
                self.sessions.online.clear()
            case Received(client, AskRecipe() | Described() as question):
                self._actions.append(Send(client, self._schema.answer(client, question)))
            case Received(client, AskGraphs()):
                self._actions += self._graphs.on_request(client)
            case Received(client, Finding() as finding):
                self._on_finding(client, finding)
            case Received(client, message, size):
                is_late = isinstance(message, Join | Update | Failure)
                if is_late and self.state is State.RESTING and client in self.sessions.by_client:
                    self._wake(now)  # only a round can settle it
                self.clients.on_message(client, message, size, now)
                is_earlier_will = isinstance(message, Bye) and client in self.sessions.online
                if client in self.run.state.clients and not is_earlier_will:
                    self._actions += self.handover.on_message(client, message, now)
            case Delivered(client, size):
                self.clients.on_delivered(client, size)
            case Malformed(client, reason):
                self.clients.on_malformed(client, reason)

    def _on_finding(self, client: str, finding: Finding) -> None:
        run, fleet = self.run, self.sessions.online
        if finding.run == run.id and client in fleet and run.settings.rounds is None:
            self.sessions.newcomers.pop(client, None)
            run.add_finding(client, finding)
            for name, shared in run.drift.sharing(fleet).items():
                if name in fleet:
                    self._actions.append(Send(name, Drifted(run.id, shared.seen)))

    def _on_connect(self, now: float) -> None:
        """Repeat whatever may have been lost, or take up a stored run where it stopped."""
        run = self.run
        self.clients.epoch = run.store.next_epoch()
        if self.state is State.GATHERING and run.finished:
            self._states.move(Move.END)
        if self.state is State.HANDING_OVER:  # a crash may have come before the last receipts
            self._actions += [Send(*each) for each in run.store.receipts(round=run.state.round)]
            self._actions += self.handover.begin(now)
        elif self.state is State.GATHERING and run.may_rest:
            self._last_close = Traffic(now, 0, 0)
            self._rest(now)
        elif self.state is State.GATHERING and run.state.begun:
            self._begin(Move.REOPEN, now)  # at once, as clients that are still at work will report
            self._rejoin_until = now + min(REJOIN_SECONDS, run.settings.deadline)
        else:
            self._announce(now)
        if self.clients.round:  # any client may have gone unseen; the rest will say Hello again
            self.clients.round.await_hellos(run.state.clients, now + run.settings.decision_window)
            self.sessions.online.clear()

    # Moves.

    def _advance(self, now: float) -> None:
        """Move on as far as the time and the clients' messages allow."""
        if self.state is State.PAUSED and self.site and self.site.lets_go_on(now):
            self._states.move(Move.GO_ON)
        if self._is_connected:  # no round may open unannounced, or close unheard
            if self.state is State.SETTLED:
                self._publish(now)
            if self.state is State.GATHERING:
                self._gather(now)
            if self.state is State.RESTING and not self.run.may_rest:
                self._wake(now)
            if self.state is State.REJOINING:
                self._await_returns(now)
            if self.state is State.OPEN:
                self._close_if_due(now)
        if self.state is State.HANDING_OVER and now >= self.handover.ends_at:
            self.handover.end()
            self._states.move(Move.LEAVE)
            self._announce(now)

    def _next_timeout(self, now: float) -> float:
        match self.state:
            case State.GATHERING if self._is_connected:
                return self._start_by
            case State.REJOINING if self._is_connected:
                return self._rejoin_until
            case State.OPEN if self._is_connected:
                return self._round.next_timeout(now)
            case State.PAUSED if self.site:
                return self.site.wake_at
            case State.HANDING_OVER:
                return self.handover.ends_at
        return math.inf

    def _gather(self, now: float) -> None:
        """Begin once `clients` are online, or with no such number, soon after the first."""
        settings, online = self.run.settings, len(self.sessions.online)
        if online and settings.clients is None:
            self._start_by = min(self._start_by, now + settings.decision_window)
        if online >= (settings.clients or math.inf) or now >= self._start_by:
            self._begin(Move.OPEN, now)

    def _await_returns(self, now: float) -> None:
        """Hold the round after a restart, or the first client back would use up the run."""
        settings = self.run.settings
        if now < self._rejoin_until:
            self._round.decide_by = now + settings.decision_window
        all_are_back = len(self.sessions.online) >= (settings.clients or 0)
        if all_are_back or now >= self._rejoin_until or self._has_ended_above:
            self._states.move(Move.GO_ON)

    def _begin(self, move: Move, now: float) -> None:
        if fault := budget_fault(self.run.settings, len(self.sessions.by_client)):
            log.warning("%s Until then, the run keeps as near to it as it can.", fault)
        self.run.begin()
        self._last_close = Traffic(now, 0, 0)
        self._open(move, now)

    def _rest(self, now: float) -> None:
        self._states.move(Move.REST)
        self.meter.ceiling, self._empty_rounds = math.inf, 0
        log.info("Resting after round %d, until a device has new data.", self.run.state.round)
        self._announce(now)
        self.on_rest()

    def _wake(self, now: float) -> None:
        self.count_other_bytes()
        self._open(Move.OPEN, now)

    # A round: open it, close it, and publish its outcome.

    def _open(self, move: Move, now: float) -> None:
        self._states.move(move)
        settings, idle_seconds = self.run.settings, 0.0
        if self._empty_rounds:
            idle_seconds = min(2.0 ** min(self._empty_rounds - 2, 10), MAX_IDLE_SECONDS)
        round_ = OpenRound(
            plan=self.run.plan(),
            opened_at=now,
            deadline=now + settings.deadline,
            decide_by=now + settings.decision_window,
            idle_until=now + idle_seconds,
            invited=set() if self.run.invitations else None,
        )
        self.clients.open_round(round_, self._last_close.bytes)
        self.clients.invite(round_)
        self._announce(now)

    def _close_if_due(self, now: float) -> None:
        round_, settings = self._round, self.run.settings
        if self._has_ended_above:
            self._close(round_, now)
            return
        if self.clients.invite(round_):
            round_.decide_by = now + settings.decision_window
            self._announce(now)
        if now >= round_.deadline and not (self.sessions.online or round_.uploads):
            round_.deadline = now + settings.deadline  # no round is spent on nobody
        if now < round_.deadline and round_.all_decided(now):
            self.clients.admit(round_)
            round_.limit_waiting(now, self.meter.stalled)
        is_spent = self.meter.is_exhausted and round_.all_decided(now)
        if is_spent or round_.should_close(now, self.meter.stalled):
            self._close(round_, now)
        elif round_.all_decided(now) and round_.undecided and not round_.choices:
            round_.decide_by = now + settings.decision_window
            self._announce(now)  # the announcement may have been lost

    def _close(self, round_: OpenRound, now: float) -> None:
        self._states.move(Move.CLOSE)
        run, meter = self.run, self.meter
        since, sent, received = self._last_close
        self._last_close = Traffic(now, meter.sent, meter.received)
        traffic = Traffic(now - since, meter.sent - sent, meter.received - received)
        offline = sorted(run.state.clients.keys() - self.sessions.online)
        self._empty_rounds = 0 if round_.uploads or meter.stalled else self._empty_rounds + 1
        self._actions.append(Work(lambda: run.close(round_, traffic, offline), 0, Job.SETTLE))

    def _publish(self, now: float) -> None:
        """Send the settled round's receipts, and open the next round, rest or end the run."""
        self._actions += [Send(client, receipt) for client, receipt in self._receipts]
        self.clients.end_round(self._round)
        if self.run.finished or self._is_hopeless:
            self._states.move(Move.END)
            self.meter.ceiling = math.inf  # the final model is no part of any round
            self._actions += self.handover.begin(now)
        elif self.run.may_rest:
            self._rest(now)
        else:
            self._open(Move.OPEN, now)

    def _announce(self, now: float) -> None:
        run, round_ = self.run, self.clients.round
        plan = round_.plan if round_ else run.plan()
        phase: Phase = "open" if round_ else "gathering"
        sites = []
        if self.state is State.RESTING:
            phase = "resting"
        elif self.state is State.FINISHED:
            phase = "finished"
            sites = [(name, each.paid) for name, each in run.state.clients.items() if each.devices]
        announcement = Announcement(
            run.id,
            self.clients.epoch,
            phase,
            plan.number,
            run.model.version,
            run.model.digest,
            max(0.0, round_.deadline - now) if round_ else 0.0,
            run.state.accuracy or 0.0,
            plan.terms,
            plan.learning_rate,
            plan.density_up,
            plan.fedfa_advantage,
            plan.evaluates,
            plan.time_limit,
            plan.is_metered,
            site_pay=tuple(sites[:MAX_LISTED_SITES]),
            selects=run.invitations is not None,
            invited=pack_invited((round_ and round_.invited) or ()),
            epochs=None if plan.epochs == run.settings.local_epochs else plan.epochs,
        )
        self.clients.announcement_size = signatures.signed_size(announcement)
        self._actions.append(Announce(announcement, len(self.sessions.online)))

    @property
    def _round(self) -> OpenRound:
        assert self.clients.round
        return self.clients.round

    @property
    def _has_ended_above(self) -> bool:
        return self.site is not None and self.site.has_ended

    @property
    def _is_hopeless(self) -> bool:
        """Whether no update was ever accepted, and the rounds are used up or all clients fail."""
        run, sessions = self.run, self.sessions.by_client.values()
        all_fail = min((session.failures for session in sessions), default=0) >= MAX_FAILURES
        return not run.model.version and (
            all_fail or run.state.round >= (run.settings.rounds or math.inf)
        )
