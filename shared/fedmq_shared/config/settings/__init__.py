"""Every setting, with its default, its limits and its line of help.

The command line, settings files, the Python API and docs/settings.md are all made from this.
"""

import math
from collections.abc import Mapping
from typing import Any, Self

from pydantic import PrivateAttr

from fedmq_shared.config.settings.data import Data
from fedmq_shared.config.settings.fields import Group
from fedmq_shared.config.settings.incentives import DEFAULT_HOLDOUT, Behaviour, Control, Incentives
from fedmq_shared.config.settings.learning import (
    DEFAULT_ROUNDS,
    Privacy,
    Rounds,
    Training,
    default_final_rate,
)
from fedmq_shared.config.settings.process import (
    Conditions,
    General,
    Identity,
    Sites,
    Spreading,
    Transport,
    Watching,
)
from fedmq_shared.protocol.messages import TrainConfig

__all__ = [
    "DEFAULT_HOLDOUT",
    "DEFAULT_ROUNDS",
    "GROUPS",
    "PLUGIN_SETTINGS",
    "REPEATABLE",
    "TUNABLE",
    "Behaviour",
    "Conditions",
    "Control",
    "Data",
    "General",
    "Group",
    "Identity",
    "Incentives",
    "Privacy",
    "Rounds",
    "ServerSettings",
    "Settings",
    "Sites",
    "Spreading",
    "Training",
    "Transport",
    "Watching",
]

PLUGIN_SETTINGS = ("policy", "select", "aggregate", "valuation", "reward", "callback")
REPEATABLE = ("bad", "callback", "missing")
# Not hard_budget, which clients learn only when they are welcomed.
TUNABLE = [key for key in Control.model_fields if key != "hard_budget"]
GROUPS = (
    General,
    Data,
    Rounds,
    Training,
    Privacy,
    Incentives,
    Control,
    Behaviour,
    Transport,
    Spreading,
    Watching,
    Identity,
    Conditions,
    Sites,
)


class ServerSettings(Behaviour, Control, Incentives, Privacy, Training, Rounds, General):
    """The settings by which an aggregator runs its rounds."""

    def learning_rate_in(self, round_: int) -> float:
        """The learning rate of a round, counted from 1, under cosine decay to a fixed level."""
        rounds = self.rounds or DEFAULT_ROUNDS  # with no end, it must stay able to follow a drift
        cosine = (1 + math.cos(math.pi * (min(round_, rounds) - 1) / max(1, rounds - 1))) / 2
        final = default_final_rate(rounds) if self.final_rate is None else self.final_rate
        return self.learning_rate * (final + (1 - final) * cosine)

    def holdout_share(self, *, has_validation: bool) -> float:
        """The share of its data that a device is asked to set aside, to score the model on."""
        if self.holdout is not None:
            return self.holdout
        is_needed = not (has_validation and self.rounds) or self.local_layers or self.fine_tune
        return DEFAULT_HOLDOUT if is_needed and not self.epsilon else 0.0

    @property
    def config(self) -> TrainConfig:
        """The training settings that the aggregator sends to its clients."""
        return TrainConfig(
            self.local_epochs,
            self.local_steps,
            self.batch_size,
            self.momentum,
            self.weight_decay,
            self.proximal,
            self.logit_offset,
            "none" if self.augment == "auto" else self.augment,
            self.codec,
            self.augment_layers,
            self.image_augment,
            self.low_rank and self.codec == "auto",
            self.local_layers,
            self.fine_tune,
            "sgd" if self.optimizer == "auto" else self.optimizer,
        )


class Settings(Sites, Conditions, Identity, Watching, Spreading, Transport, Data, ServerSettings):
    """All settings of a process. `loading` makes them, and makes changed copies."""

    _chosen: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def chosen(self) -> Mapping[str, Any]:
        """What the user gave, without what follows from it or was revised later."""
        return self._chosen

    def with_chosen(self, chosen: Mapping[str, Any]) -> Self:
        copy = self.model_copy()
        copy._chosen = dict(chosen)
        return copy
