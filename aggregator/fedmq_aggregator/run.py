"""One run's lasting state, and the commit that takes it from one round to the next."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from fedmq_aggregator.control import Change, Signals, changes_between
from fedmq_aggregator.global_model import GlobalModel
from fedmq_aggregator.open_round import OpenRound
from fedmq_aggregator.records import Choice, ClosedRound
from fedmq_aggregator.scales import cpu_seconds
from fedmq_aggregator.settlement import Settler
from fedmq_aggregator.store import Store
from fedmq_aggregator.summary import by_number
from fedmq_shared.messages import Join, Skip, Terms
from fedmq_shared.payoff import next_join_rate
from fedmq_shared.settings import Settings

if TYPE_CHECKING:
    from fedmq_aggregator.judge import Judge


class Run:
    def __init__(
        self,
        settings: Settings,
        model: GlobalModel,
        judge: Judge | None,
        store: Store,
        identity: Mapping[str, object],
        fresh_id: bytes,
    ) -> None:
        self.settings = settings
        self.model = model
        self.store = store
        self.id, self.books = store.open_run(model, identity, fresh_id)
        self.settler = Settler(model, self.books, judge)
        self.on_commit: list[Callable[[ClosedRound], None]] = []
        self._judge = judge
        self._retuned: list[Change] = []

    @property
    def finished(self) -> bool:
        return self.books.round >= self.settings.rounds

    @property
    def terms(self) -> Terms:
        return self.books.pressures.terms(self.settings)

    @property
    def learning_rate(self) -> float:
        return self.settings.learning_rate_in(self.books.round + 1)

    @property
    def density(self) -> float:
        return self.settler.density(self.settings.density_up)

    def begin(self) -> None:
        """Commit that the first round is open, and to whom, so that a restart need not gather."""
        self.books.begun = True
        with self.store.database.transaction():
            self.store.database.set_fact("books", self.books)

    def terms_of(self, closed_round: int) -> Terms:
        row = self.store.database.round(closed_round)
        return Terms(*(row[weight] for weight in Terms._fields))

    def retune(self, settings: Settings) -> None:
        """Between rounds: take new thresholds and steps."""
        before, self.settings = self.terms, settings
        self._retuned += changes_between(before, self.terms, "the settings were changed")

    def close(
        self, round_: OpenRound, seconds: float, sent: int, received: int, offline: list[str]
    ) -> ClosedRound:
        """Settle and commit. `seconds` and the bytes are those since the last close."""
        books = self.books
        self._note_choices(round_)
        arrivals = [round_.arrivals[client] for client in sorted(round_.arrivals, key=by_number)]
        entries, step = self.settler.settle(arrivals, round_.number, self.settings)
        books.round, books.version = round_.number, self.model.version
        books.seconds += seconds
        books.bytes_down += sent
        books.bytes_up += received
        if self._judge and (step or books.accuracy is None):
            books.accuracy, _, books.balanced_accuracy = self._judge.score(self.model.reported)
        signals = self._signals(round_, sent + received)
        changes = self._retuned + books.pressures.adjust(signals, self.settings)
        self._retuned = []
        choosers = sorted(round_.choices, key=by_number)
        row = {
            "round": round_.number,
            "seconds": books.seconds,
            "accuracy": books.accuracy,
            "bytes": sent + received,
            "joined": [name for name in choosers if isinstance(round_.choices[name], Join)],
            "skipped": [name for name in choosers if isinstance(round_.choices[name], Skip)],
            "uploads": [arrival.client for arrival in arrivals],
            **round_.terms._asdict(),
            "balanced_accuracy": books.balanced_accuracy,
            "budget": self.settings.budget,
            "cpu_seconds": sum(cpu_seconds(a.telemetry) for a in arrivals if a.telemetry),
            "declined": sorted(round_.declined, key=by_number),
            "offline": offline,
            "failures": round_.failures,
        }
        closed = ClosedRound(row, [_choice(name, round_) for name in choosers], changes, entries)
        self.store.commit(closed, books, self.model, step)
        for listener in self.on_commit:
            listener(closed)
        return closed

    def _note_choices(self, round_: OpenRound) -> None:
        for client, choice in round_.choices.items():
            account = self.books.accounts[client]
            if isinstance(choice, Join):
                account.rate_when_joined = account.join_rate
            elif choice.reason != "policy":
                continue  # its owner's limit spoke, not the client
            account.join_rate = next_join_rate(account.join_rate, isinstance(choice, Join))

    def _signals(self, round_: OpenRound, moved: int) -> Signals:
        free = [
            isinstance(choice, Join)
            for client, choice in round_.choices.items()
            if self.books.accounts[client].in_good_standing
            and (isinstance(choice, Join) or choice.reason == "policy")
        ]
        # From the median, so that no one client's report can move γ.
        reports = [cpu_seconds(a.telemetry) for a in round_.arrivals.values() if a.telemetry]
        compute = len(reports) * statistics.median_low(reports or [0.0])
        demand = moved + round_.declined_bytes
        return Signals(self.books.accuracy, demand, compute, sum(free), len(free))


def _choice(client: str, round_: OpenRound) -> Choice:
    choice = round_.choices[client]
    q_skip, q_join = choice.values or (None, None)
    if isinstance(choice, Skip):
        return Choice(client, "skipped", choice.reason, q_skip, q_join)
    action = "declined" if client in round_.declined else "joined"
    return Choice(client, action, "policy", q_skip, q_join)
