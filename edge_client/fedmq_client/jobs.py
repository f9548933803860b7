"""The kinds of work that a client does off its event loop."""

from enum import Enum, auto


class Job(Enum):
    """Marks a `Work`, so that its result finds its handler."""

    TRAIN = auto()
    SCORE = auto()
    LOOK = auto()  # at new data, in a run with no end
    FINISH = auto()  # with the final model, in any state
