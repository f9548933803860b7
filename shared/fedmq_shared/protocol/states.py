"""A role's state, which changes only by the moves that its table lists."""

from collections.abc import Mapping
from enum import Enum
from typing import Generic, TypeVar

State = TypeVar("State", bound=Enum)
Trigger = TypeVar("Trigger", bound=Enum)


class States(Generic[State, Trigger]):
    """The current state, and for each state the triggers that lead out of it."""

    def __init__(self, start: State, moves: Mapping[State, Mapping[Trigger, State]]) -> None:
        self.current = start
        self._moves = moves

    def allows(self, trigger: Trigger) -> bool:
        return trigger in self._moves[self.current]

    def move(self, trigger: Trigger) -> None:
        """An unlisted move is our own fault: a peer's message must be checked with `allows`."""
        if not self.allows(trigger):
            raise RuntimeError(f"{trigger.name} cannot happen while {self.current.name}")
        self.current = self._moves[self.current][trigger]
