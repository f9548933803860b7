"""The states of a client, and every move between them."""

from enum import Enum, auto


class State(Enum):
    """How far a client is with the one round that it may have in hand."""

    IDLE = auto()
    SCORING = auto()  # the model of a round that it skipped
    FETCHING = auto()
    TRAINING = auto()
    ABANDONING = auto()  # its round was called off, and its training has yet to return
    UPLOADING = auto()
    AWAITING_RECEIPT = auto()


class Trigger(Enum):
    """What moves a client on."""

    JOINED = auto()
    RESUMED = auto()  # a round that an earlier process joined
    GOT_MODEL = auto()
    WORK_ENDED = auto()
    DELIVERED = auto()
    UPDATE_LOST = auto()
    RELEASED = auto()  # by a receipt, a refusal, its own failure or a new run


MOVES = {
    State.IDLE: {
        Trigger.JOINED: State.FETCHING,
        Trigger.RESUMED: State.TRAINING,
        Trigger.GOT_MODEL: State.SCORING,
    },
    State.SCORING: {Trigger.WORK_ENDED: State.IDLE},
    State.FETCHING: {Trigger.GOT_MODEL: State.TRAINING, Trigger.RELEASED: State.IDLE},
    State.TRAINING: {Trigger.WORK_ENDED: State.UPLOADING, Trigger.RELEASED: State.ABANDONING},
    State.ABANDONING: {Trigger.WORK_ENDED: State.IDLE},
    State.UPLOADING: {Trigger.DELIVERED: State.AWAITING_RECEIPT, Trigger.RELEASED: State.IDLE},
    State.AWAITING_RECEIPT: {Trigger.UPDATE_LOST: State.UPLOADING, Trigger.RELEASED: State.IDLE},
}
