"""The events that the aggregator has yet to take, as between two rounds."""

from fedmq_shared.protocol.events import Delivered, Event, Malformed, Received


class Backlog:
    """A queue that keeps only the latest event of each kind from each client, which bounds it."""

    def __init__(self) -> None:
        self._events: dict[object, Event] = {}

    def __bool__(self) -> bool:
        return bool(self._events)

    def add(self, event: Event) -> None:
        self._events.pop(_kind(event), None)
        self._events[_kind(event)] = event

    def pop_oldest(self) -> Event:
        return self._events.pop(next(iter(self._events)))


def _kind(event: Event) -> object:
    match event:
        case Received(client, message):
            return client, type(message)
        case Delivered(client) | Malformed(client):
            return client, type(event)
    return type(event)
