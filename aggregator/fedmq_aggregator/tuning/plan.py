"""What is decided about a round before it opens."""

from dataclasses import dataclass

from fedmq_shared.protocol.messages import RewardTerms


@dataclass(frozen=True)
class RoundPlan:
    """What a round offers, how its clients train and send, and whom it waits for."""

    number: int
    terms: RewardTerms
    learning_rate: float
    density_up: float  # the share of an update's entries that clients send
    density_down: float  # and of the model's step that they are sent
    fedfa_advantage: float | None  # in ΔQ; None unless devices choose whether to use FedFA
    evaluates: bool  # whether devices that skip score the model too
    quorum: float | None  # the share of joiners that must report; with None, all but the slow
    awaits_all: bool  # whether clients still at work on earlier rounds count among its joiners
    needed: frozenset[str]  # slow clients that are waited for all the same, up to the deadline
