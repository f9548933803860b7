"""What a client's state machine asks of a source of updates, and what it gets back."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fedmq_client.model.local_model import EncodedUpdate, LocalModel
from fedmq_client.policy.costs import Workload
from fedmq_shared.protocol.events import Work
from fedmq_shared.protocol.messages import Announcement, EvalResult, Receipt, Welcome
from fedmq_shared.tensors.layout import Layout, Weights
from fedmq_shared.tensors.packing import Array, Tensors


class Prospects(NamedTuple):
    """What a source could do in a round."""

    privacy_left: float = 1.0  # the share of the remaining rounds that its budget pays for
    can_augment: bool = False
    can_score: bool = False


class Assignment(NamedTuple):
    """A round that the client has joined, with its model."""

    announcement: Announcement
    version: int
    weights: Weights
    augmented: bool
    features: Tensors  # the federation's FedFA statistics
    workload: Workload
    correction: Array | None = None  # to add to each gradient


@dataclass(frozen=True)
class LocalUpdate:
    """The result of a `Job.TRAIN`."""

    encoded: EncodedUpdate
    examples: int
    evaluation: EvalResult | None  # of the model that it began with
    epsilon: float | None  # the privacy spent so far, if it was trained privately
    devices: int = 1
    work: float = 1.0  # the share of a full round's steps
    loss: float | None = None  # of the model that it began with, for the run's selector
    waited_seconds: float = 0.0  # for others to do its work, as a site does


class UpdateSource(Protocol):
    """What a client's state machine asks for updates, and tells what became of them."""

    @property
    def layout(self) -> Layout: ...

    @property
    def examples(self) -> int: ...

    @property
    def capabilities(self) -> tuple[str, ...]: ...

    @property
    def spent_epsilon(self) -> float | None: ...

    @property
    def is_private(self) -> bool: ...

    @property
    def least_work(self) -> float:
        """The smallest share of a round's steps that it can take."""

    @property
    def wants_final_model(self) -> bool: ...

    def initial_weights(self, seed: int) -> Weights | None:
        """Version 0, if it can be had without a download."""

    def enter(self, welcome: Welcome, model: LocalModel) -> tuple[Announcement, int, Work] | None:
        """Begin a run. Returns the round, version and work of an update that is left to send."""

    def hear(self, announcement: Announcement) -> None: ...

    def prospects(self, announcement: Announcement, rounds_left: int) -> Prospects: ...

    def train(self, assignment: Assignment, rounds_left: int) -> Work | None:
        """Start on an update. With None, others work on it, and `take` gets what they post."""

    def score(self, weights: Weights, round_: int) -> EvalResult: ...

    def finish(self, weights: Weights, origin: Weights | None) -> Work | None:
        """Start on the final model, and on version 0 if it came. With None, likewise."""

    def take(self, posted: object) -> Work: ...

    def settle(self, round_: int, receipt: Receipt | None) -> None:
        """Hear what became of a round. With no receipt, it took no update."""
