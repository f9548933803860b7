"""The settings of rounds, of local training and of privacy."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from fedmq_shared.config import specs
from fedmq_shared.config.settings.fields import (
    Decay,
    Density,
    Duration,
    Group,
    Names,
    Positive,
    Share,
    Weight,
    about,
)
from fedmq_shared.protocol.messages import (
    Augment,
    CodecName,
    ImageAugment,
    OptimizerName,
    PrivacyBudget,
)

DEFAULT_ROUNDS = 30
LONG_ROUNDS = 100
SHORT_FINAL_RATE, LONG_FINAL_RATE = 0.3, 0.05


def default_final_rate(rounds: int) -> float:
    """The last learning rate over the first, which is lower for a longer run.

    A short run still needs its last steps, while a long one gains more by taking out noise.
    """
    share = min(max((rounds - DEFAULT_ROUNDS) / (LONG_ROUNDS - DEFAULT_ROUNDS), 0.0), 1.0)
    return (1 - share) * SHORT_FINAL_RATE + share * LONG_FINAL_RATE


class Rounds(Group):
    """When a round closes, how its updates become a new model, and how both are compressed."""

    title = "Rounds and aggregation"

    clients: Annotated[int, Field(gt=0, le=specs.MAX_CLIENTS)] | None = about(
        None,
        "How many clients to start (10 by default), or for an aggregator or a site to await (1).",
    )
    rounds: Positive | None = about(
        DEFAULT_ROUNDS,
        "How many rounds to run. With none, the run has no end, and rests while there is nothing"
        " to learn.",
    )
    select: Annotated[str, AfterValidator(specs.select)] = about(
        "all",
        "Whom a round invites: all, random:K, power-of-choice:K, oort:K or file.py:factory. An "
        "invited client may still skip.",
    )
    mode: Literal["async", "sync", "buffered"] = about(
        "async",
        "Under async, a slow client does less work, and a round does not wait long for it. sync "
        "waits for the full work of every client that joined. buffered waits for the full work of "
        "half of those at work, or of ten at most, whichever round they joined.",
    )
    quorum: Annotated[Share, Field(gt=0)] | None = about(
        None,
        "Close a round once this share of the clients that joined it have reported. By default, it "
        "waits for all but those that are far over its expected length.",
    )
    deadline: Duration = about(600.0, "The longest that a round stays open.")
    decision_window: Duration = about(
        5.0, "How long a round waits for a client to join or skip, or to reconnect."
    )
    max_staleness: Positive = about(
        100, "Discard an update that arrives more than this many rounds late.", le=1000
    )
    aggregate: Annotated[str, AfterValidator(specs.aggregate)] = about(
        "fedavg",
        "How updates are combined: fedavg, median, trimmed-mean, fedadam, fedbuff, scaffold or "
        "file.py:factory. fedadam:0.03 and the like set the server's learning rate.",
    )
    callback: tuple[Annotated[str, AfterValidator(specs.factory)], ...] = about(
        (), "A file.py:factory whose object sees each closed round, and may stop the run."
    )
    patience: Positive | None = about(
        None, "Stop early, once the accuracy has not improved for this many rounds."
    )
    keep_best: bool = about(
        True, "End with the best model in place of the last, if the last is clearly worse."
    )
    server_momentum: Decay | None = about(
        None,
        "Nesterov momentum on the aggregator's step. By default, it is chosen for each step by the "
        "validation loss, and the step includes skippers' last updates.",
    )
    weight_average: Decay = about(
        0.8, "Score and save a moving average (EMA) of the model, with this decay; 0 is off."
    )
    codec: CodecName = about(
        "auto",
        "How models travel: auto sends the main part of each change, int8 all of it in 8 bits, "
        "dense all of it uncompressed.",
    )
    low_rank: bool = about(
        True,
        "Let --codec auto send low-rank factors, at a density that follows need. Without, it sends "
        "the largest 2% of the entries (top-k).",
    )
    density_up: Density | None = about(
        None,
        "The size of an update under --codec auto, as the share of its entries that top-k would "
        "send in the same bytes. By default 0.75% to 12%; more for a small model, or muon.",
    )
    density_down: Density | None = about(
        None, "Like --density-up, for the changes to the global model that clients download."
    )


class Training(Group):
    """How each client trains. The aggregator sets these for all."""

    title = "Local training"

    local_epochs: float = about(
        1.0,
        "Passes over a client's data in a round. Unless this is set, devices with little data make "
        "up to 3 under --optimizer auto, and up to 5 under muon.",
        gt=0,
        le=1e6,
    )
    local_steps: Positive | None = about(None, "The most steps that a client takes in a round.")
    batch_size: Positive = about(32, "Examples in a step.")
    optimizer: Literal["auto", OptimizerName] = about(
        "auto",
        "sgd, adam, muon, or auto: muon for recurrent, attention, LoRA and deep plain models, and "
        "sgd for the rest. A --learning-rate or --momentum without it means sgd.",
    )
    learning_rate: float = about(
        0.03, "The first round's learning rate; 0.003 for adam.", ge=1e-12, le=1e6
    )
    final_rate: Share | None = about(
        None,
        "The last round's learning rate, as a share of the first's. It falls by cosine decay, by "
        "default to 0.3. Under auto or muon, runs of over 30 rounds end lower, down to 0.05.",
    )
    momentum: Decay = about(0.9, "The optimizer's momentum, which is β₁ for adam.")
    weight_decay: Weight = about(0.0, "Weight decay, which is added to the gradient.")
    proximal: Weight = about(0.0, "FedProx's μ: how strongly training is held to the global model.")
    logit_offset: bool = about(
        False, "Logit adjustment: correct for each client's uneven classes while it trains."
    )
    augment: Literal["auto", Augment] = about(
        "auto",
        "Feature augmentation: fedfa; fedfa+, which also aligns features across clients; align, "
        "which only aligns; fedfa-k1, which weighs all channels alike; none; or auto, under which "
        "each device's policy chooses, round by round.",
    )
    augment_layers: Names = about(
        (),
        "The layers whose outputs FedFA augments, as A,B. By default, the end of each "
        "convolutional stage.",
    )
    image_augment: ImageAugment = about(
        "none", "Shift training images at random, or flip them too."
    )
    local_layers: Names = about(
        (), "Layers, as A,B, of which each device keeps its own version. batchnorm is FedBN."
    )
    fine_tune: Weight = about(
        0.0, "Epochs for which each device trains the final model further, to make it its own."
    )

    @property
    def fixes_epochs(self) -> bool:
        """Whether the user, a preset or the task has set the epochs."""
        return "local_epochs" in self.model_fields_set


class Privacy(Group):
    """Differential privacy for each example, by DP-SGD. The stricter side's budget holds."""

    title = "Privacy"

    epsilon: Annotated[float, Field(ge=0.1, le=1000)] | None = about(
        None,
        "The privacy budget ε of each device, over all runs. A device keeps its own until it is"
        " given none. With PyTorch it needs the privacy extra.",
    )
    delta: float = about(1e-5, "The δ that goes with --epsilon.", ge=1e-12, le=0.01)

    @property
    def privacy_budget(self) -> PrivacyBudget | None:
        return PrivacyBudget(self.epsilon, self.delta) if self.epsilon else None
