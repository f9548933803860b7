"""After the last round: gives the final model to the clients that asked, and hears their scores.

The notice that the run has finished waits for them, since it makes every client exit.
"""

import math
from collections.abc import Callable

from fedmq_aggregator.server.run import Run
from fedmq_shared.protocol.events import (
    Action,
    Announce,
    Event,
    Middleware,
    Received,
    Send,
    StateMachine,
)
from fedmq_shared.protocol.messages import Bye, Collect, EvalResult, Final, Hello
from fedmq_shared.tensors.layout import Weights
from fedmq_shared.tensors.packing import pack_tensors


class FinalModelServer(Middleware):
    """Holds back the notice that the run has finished until the final model is handed over.

    `origin` is version 0, for a run whose devices compare their models with training alone.
    """

    def __init__(
        self, inner: StateMachine, run: Run, final: Callable[[], Weights], origin: Weights | None
    ) -> None:
        super().__init__(inner)
        self._final_weights = final
        self._origin = origin
        self._run = run
        self._owed: set[str] = set(run.store.database.fact("owed") or ())
        self._away = set() if run.finished else self._owed.copy()  # until they say Hello
        self._final: Final | None = None
        self._notice: Announce | None = None
        self._closes_at = math.inf
        self._last_left_at = -math.inf

    @property
    def wake_at(self) -> float:
        if self._notice is None:
            return self.inner.wake_at
        if self._owed - self._away:
            return self._closes_at
        return min(self._closes_at, self._last_left_at + self._run.settings.decision_window)

    @property
    def is_wanted(self) -> bool:
        return bool(self._owed)

    @property
    def done(self) -> bool:
        return self.inner.done and self._notice is None

    def handle(self, event: Event, now: float) -> list[Action]:
        actions = []
        for action in self.inner.handle(event, now):
            if isinstance(action, Announce) and action.message.phase == "finished" and self._owed:
                self._notice = action
                self._closes_at = min(self._closes_at, now + self._run.settings.deadline)
                actions += [self._send_model(client) for client in sorted(self._owed - self._away)]
            else:
                actions.append(action)
        if isinstance(event, Received) and event.sender in self._run.state.clients:
            actions += self._receive(event, now)
        if self._notice and (not self._owed or now >= self.wake_at):
            actions.append(self._notice)
            self._notice = None
            self._run.save_evaluation()
            self._owe(set())
        return actions

    def _owe(self, clients: set[str]) -> None:
        """Store who still waits for the model, so that a restart leaves none of them without it."""
        self._owed, database = clients, self._run.store.database
        with database.transaction():
            database.set_fact("owed", sorted(clients))

    def _receive(self, event: Received, now: float) -> list[Action]:
        client = event.sender
        match event.message:
            case Hello():
                self._away.discard(client)
            case Bye() if client in self._owed:
                self._away.add(client)
                self._last_left_at = now
            case Collect(run) if run == self._run.id:
                if client not in self._owed:
                    self._owe(self._owed | {client})
                self._away.discard(client)
                return [self._send_model(client)] if self._notice else []
            case EvalResult(round=0) as result if self._notice and client in self._owed:
                self._owed.remove(client)
                self._run.evaluation.add(client, result._replace(round=self._run.state.round + 1))
        return []

    def _send_model(self, client: str) -> Action:
        if self._final is None:
            tensors_of = self._run.model.layout.tensors_of
            models = filter(None, [self._final_weights(), self._origin])
            self._final = Final(*(pack_tensors(tensors_of(each)) for each in models))
        return Send(client, self._final)
