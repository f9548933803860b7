"""What is decided about a round before it opens."""

from dataclasses import dataclass

from fedmq_shared.protocol.messages import RewardTerms

MIN_TIME_LIMIT = 0.25  # seconds; shorter times say more of the scheduler than of the device


@dataclass(frozen=True)
class RoundPlan:
    """What a round offers, how its clients train and send, and how long it waits."""

    number: int
    terms: RewardTerms
    epochs: float
    learning_rate: float
    density_up: float  # the share of an update's entries that clients send
    density_down: float  # and of the model's step that they are sent
    fedfa_advantage: float | None  # in ΔQ; None unless devices choose whether to use FedFA
    evaluates: bool  # whether devices that skip score the model too
    time_limit: float | None  # that devices fit their work to; None for full work
    is_paced: bool  # whether that limit rests on measured times
    quorum: float | None  # the share of joiners that must report; with None, all but the late
    awaits_all: bool  # whether clients still at work on earlier rounds count among its joiners
    is_metered: bool  # whether a hard budget could bind
