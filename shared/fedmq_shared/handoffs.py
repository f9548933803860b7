"""What a site's two state machines tell each other. They share nothing else."""

from dataclasses import dataclass

from fedmq_shared.protocol.messages import Announcement, EvalResult, Receipt
from fedmq_shared.tensors.layout import Weights


@dataclass(frozen=True)
class Fetched:
    """The site has joined a round above, and here is its model."""

    announcement: Announcement
    version: int
    weights: Weights


@dataclass(frozen=True)
class Paid:
    """The round above is settled. With no receipt, it took no update from the site."""

    round: int
    receipt: Receipt | None


@dataclass(frozen=True)
class Finishing:
    """The run above has closed its last round, and waits to hear how its model scores."""

    weights: Weights


@dataclass(frozen=True)
class Scored:
    """The answer to `Finishing`."""

    result: EvalResult


@dataclass(frozen=True)
class Ended:
    """The run above has finished, having paid the site `total`, if it says."""

    total: float | None
    weights: Weights | None


@dataclass(frozen=True)
class Pooled:
    """The devices' work for a round above. It is on disk, so it can be sent again."""

    announcement: Announcement
    version: int
    change: Weights
    """Of the trained weights, with the new values of the buffers that changed."""
    examples: int
    devices: int
    epsilon: float | None
    evaluation: EvalResult | None = None
    wants_final: bool = False
    seconds: float = 0.0
    """How long the work took, since the model came or the site's devices last returned."""


@dataclass(frozen=True)
class Idle:
    """No device has trained for the round above."""
