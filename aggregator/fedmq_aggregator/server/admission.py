"""A hard budget: how many clients it can carry, and which of them get a place in a round."""

import math
from collections.abc import Mapping

from fedmq_shared.config.settings import Control, ServerSettings
from fedmq_shared.protocol.events import Meter
from fedmq_shared.protocol.invitations import HASH_BYTES
from fedmq_shared.protocol.messages import CONTROL_BYTES

RESERVE_BYTES = 270  # the control bytes that may still come once transfers have used their room
IDLE_BYTES = 170  # an announcement and a skip
MIN_ROOM = 1000


def least_hard_budget(clients: int) -> int:
    return clients * CONTROL_BYTES + MIN_ROOM


def budget_fault(control: ServerSettings, clients: int) -> str | None:
    """Why this budget cannot be met for so many clients, however few of them join."""
    least = least_hard_budget(clients) if control.hard_budget else clients * IDLE_BYTES
    if control.select != "all":  # every client is sent the list of invitees, perhaps twice
        count = control.select.rpartition(":")[2]
        least += (
            2 * clients * HASH_BYTES * min(clients, int(count) if count.isdecimal() else clients)
        )
    if control.budget is None or control.budget >= least:
        return None
    return (
        f"A budget of {control.budget} bytes cannot carry the control messages of "
        f"{clients} clients. The least that would do is --budget {least}."
    )


def max_clients(control: Control) -> float:
    """The most clients whose control messages fit in a hard budget."""
    if control.hard_budget and control.budget:
        return (control.budget - MIN_ROOM) // CONTROL_BYTES
    return math.inf


class Admission:
    """Shares out the bytes of a round, through the meter that the transport obeys."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._granted = 0  # the meter's payload bytes once all who were admitted are done

    def open_round(self, control: Control, clients: int, bytes_before: int) -> None:
        """Set the meter's ceiling for a round that began when it read `bytes_before`."""
        self._meter.ceiling, self._meter.stalled = math.inf, frozenset()
        if control.hard_budget and control.budget:
            budget = max(control.budget, least_hard_budget(clients))  # or nothing could move
            self._meter.ceiling = bytes_before + budget - (clients + 1) * RESERVE_BYTES
            self._meter.reserve = clients * RESERVE_BYTES  # the exchange that passes it still fits

    def admit(self, costs: Mapping[str, int], most_owed: int) -> set[str]:
        """Give places in the order of `costs`, until the room is taken.

        The last one admitted may spill into later rounds. `most_owed` bounds the bytes that
        clients admitted earlier may still move.
        """
        owed = max(0, min(self._granted - self._meter.payload_bytes, most_owed))
        places = set()
        for client, cost in costs.items():
            if owed >= self._meter.room:
                break
            places.add(client)
            owed += cost
        self._granted = self._meter.payload_bytes + owed
        return places
