"""After the last round: gives the final model to the clients that asked, and hears their scores.

The notice that the run has finished waits for them, since it makes every client exit.
"""

import math
from collections.abc import Callable

from fedmq_aggregator.server.run import Run
from fedmq_shared.protocol.events import Action, Send
from fedmq_shared.protocol.messages import Bye, Collect, EvalResult, Final, Hello, Message
from fedmq_shared.tensors.layout import Weights
from fedmq_shared.tensors.packing import pack_tensors


class Handover:
    """Keeps track of who is owed the final model, and sends it once the run has ended.

    `origin` is version 0, for a run whose devices compare their models with training alone.
    """

    def __init__(self, run: Run, final: Callable[[], Weights], origin: Weights | None) -> None:
        self._final_weights = final
        self._origin = origin
        self._run = run
        self._owed: set[str] = set(run.store.database.fact("owed") or ())
        self._away = set() if run.finished else self._owed.copy()  # until they say Hello
        self._finals: dict[bool, Final] = {}  # with the frozen tensors, and without
        self._frozen_held: dict[str, bytes] = {}
        self._deadline = math.inf  # until the handover begins
        self._last_left_at = -math.inf

    @property
    def is_wanted(self) -> bool:
        return bool(self._owed)

    @property
    def ends_at(self) -> float:
        """When to stop waiting: at once if nobody is owed, and soon if all who are have left."""
        if not self._owed:
            return -math.inf
        if self._owed - self._away:
            return self._deadline
        return min(self._deadline, self._last_left_at + self._run.settings.decision_window)

    def begin(self, now: float) -> list[Action]:
        """Send the model to all who are owed it. A repeat does not put the deadline off."""
        self._deadline = min(self._deadline, now + self._run.settings.deadline)
        return [self._send_model(client) for client in sorted(self._owed - self._away)]

    def end(self) -> None:
        self._run.save_evaluation()
        self._owe(set())

    def on_message(self, client: str, message: Message, now: float) -> list[Action]:
        has_begun = self._deadline < math.inf
        match message:
            case Hello():
                self._away.discard(client)
            case Bye() if client in self._owed:
                self._away.add(client)
                self._last_left_at = now
            case Collect(run, frozen) if run == self._run.id:
                self._frozen_held[client] = frozen
                if client not in self._owed:
                    self._owe(self._owed | {client})
                self._away.discard(client)
                return [self._send_model(client)] if has_begun else []
            case EvalResult(round=0) if has_begun and client in self._owed:
                self._owed.remove(client)
                self._run.evaluation.add(client, message._replace(round=self._run.state.round + 1))
        return []

    def _owe(self, clients: set[str]) -> None:
        """Store who still waits for the model, so that a restart leaves none of them without it."""
        self._owed, database = clients, self._run.store.database
        with database.transaction():
            database.set_fact("owed", sorted(clients))

    def _send_model(self, client: str) -> Action:
        model = self._run.model
        frozen = model.distributor.frozen_for(self._frozen_held.get(client, b""))
        if bool(frozen) not in self._finals:
            weights, origin = self._packed(self._final_weights()), self._packed(self._origin)
            self._finals[bool(frozen)] = Final(weights, origin, frozen)
        return Send(client, self._finals[bool(frozen)])

    def _packed(self, weights: Weights | None) -> bytes:
        if weights is None:
            return b""
        return pack_tensors(self._run.model.layout.split(weights.vector) | weights.buffers)
