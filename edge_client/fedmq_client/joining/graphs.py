"""Fetches the run's model as ONNX graphs, for a client that does not have its code."""

import math

from fedmq_client.joining.schema import check_run
from fedmq_shared.errors import InputError
from fedmq_shared.protocol.events import Action, Connected, Event, Meter, Received, Send
from fedmq_shared.protocol.messages import Announcement, AskGraphs, Graphs
from fedmq_shared.protocol.topics import AGGREGATOR

TIMEOUT = 60.0  # an export takes a while, and asking again would restart the transfer


class GraphClient:
    """Asks until the aggregator sends the graphs, or says why it has none."""

    def __init__(self, run: bytes) -> None:
        self.meter = Meter()
        self.wake_at = math.inf
        self.done = False
        self.bundle = b""
        self._run = run

    def handle(self, event: Event, now: float) -> list[Action]:
        match event:
            case Received(_, Announcement(run) | Graphs(run)) if run != self._run:
                check_run(run, self._run)
            case Received(_, Graphs(reason=reason)) if reason:
                raise InputError(
                    f"The aggregator cannot send its model: {reason}. "
                    "Use `fedmq client --model`, or fedmq.run_client, on this device."
                )
            case Received(_, Graphs(bundle=bundle)):
                self.bundle, self.done = bytes(bundle), True
            case _ if isinstance(event, Connected) or now >= self.wake_at:
                self.wake_at = now + TIMEOUT
                return [Send(AGGREGATOR, AskGraphs(self._run))]
        return []
