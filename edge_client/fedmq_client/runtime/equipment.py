"""What a client trains with: its trainer and data, and what becomes of the final model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedmq_client.interfaces import Trainer
from fedmq_client.misbehaviour import Misbehaving, corrupt_labels
from fedmq_client.own_model.final_model import Keep
from fedmq_client.own_model.learner import BLOCKS, Learner
from fedmq_client.runtime.profiles import ClientProfile
from fedmq_shared.config.settings import Settings
from fedmq_shared.dataset import Dataset
from fedmq_shared.schema import Schema

if TYPE_CHECKING:
    from fedmq_client.onnx.trainer import OnnxTrainer
    from fedmq_client.torch.trainer import TorchTrainer


@dataclass(frozen=True)
class Equipment:
    """A learner, with what readies it for a privacy budget."""

    learner: Learner
    prepare_privacy: Callable[[], None] = lambda: None
    keep: Keep = lambda *_: None
    engine: str = "PyTorch"


def equip(
    trainer: TorchTrainer | OnnxTrainer,
    data: Dataset,
    profile: ClientProfile,
    settings: Settings,
    *,
    holdout: float | None,
    keep: Keep,
    grown: Callable[[], Dataset | None] = lambda: None,
    schema: Schema | None = None,
) -> Equipment:
    """With no `holdout` of its own, the client takes the run's."""
    learner = Learner(
        trainer
        if profile.kind == "honest"
        else _misbehaving(trainer, data, profile, settings.seed),
        data,
        share=holdout,
        overlap=settings.window_overlap,
        blocks=1 if settings.horizon else BLOCKS,  # a forecast must not train on the future
        grown=grown,
        schema=schema,
    )

    def prepare_privacy() -> None:
        learner.avoid_repeats()  # the accountant takes each row to be in one example
        trainer.check_private()

    return Equipment(learner, prepare_privacy, keep, trainer.engine)


def _misbehaving(
    trainer: TorchTrainer | OnnxTrainer, data: Dataset, profile: ClientProfile, seed: int
) -> Trainer:
    part, parts = profile.part

    def corrupt(whole: Dataset) -> Dataset:
        rng = np.random.default_rng([seed, *profile.name.encode(), 0])
        own = whole.subset(np.arange(part % len(whole), len(whole), parts)) if parts > 1 else whole
        return corrupt_labels(profile.kind, own, trainer.count_classes, rng)

    misbehaving = Misbehaving(trainer, profile.kind, corrupt, parts, profile.claim)
    misbehaving.use(data)
    return misbehaving
