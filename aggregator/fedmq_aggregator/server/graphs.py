"""Offers the model as ONNX graphs, to clients that have neither its code nor PyTorch."""

import logging
from collections.abc import Callable

from fedmq_aggregator.server.states import Job
from fedmq_shared.config.specs import MAX_CLIENTS
from fedmq_shared.errors import FedmqError
from fedmq_shared.protocol.events import Action, Send, Work
from fedmq_shared.protocol.messages import Graphs

log = logging.getLogger("fedmq")


class GraphServer:
    """Exports the model when a client first asks for it."""

    def __init__(self, run: bytes, export: Callable[[], bytes]) -> None:
        self._run = run
        self._export = export
        self._graphs: Graphs | None = None
        self._waiting: set[str] = set()

    def on_request(self, client: str) -> list[Action]:
        if self._graphs:
            return [Send(client, self._graphs)]
        is_first = not self._waiting
        if len(self._waiting) < MAX_CLIENTS:
            self._waiting.add(client)
        return [Work(lambda: self._exported(client), 0, Job.EXPORT)] if is_first else []

    def on_exported(self, graphs: Graphs) -> list[Action]:
        self._graphs = graphs
        return [Send(client, graphs) for client in sorted(self._waiting)]

    def _exported(self, client: str) -> Graphs:
        log.info("Exporting the model for %s, which does not have it.", client)
        try:
            return Graphs(self._run, "", self._export())
        except FedmqError as error:
            log.warning("Only clients that have this model's code can take part: %s.", error)
            return Graphs(self._run, str(error)[:500], b"")
