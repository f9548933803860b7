"""One round's work on a device: bring the model up to date, train it, and compress the change."""

import threading
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedmq_client.interfaces import PrivateSteps, TrainRequest, TrainResult, examples_per_round
from fedmq_client.session.learner import Learner
from fedmq_client.session.personal import LocalLayers
from fedmq_client.session.privacy import PrivacyAccount
from fedmq_client.session.replica import Replica
from fedmq_client.state_store import StateStore
from fedmq_shared.compression.codecs import codec_for
from fedmq_shared.compression.entropy import pack_patch
from fedmq_shared.compression.error_feedback import ErrorFeedback
from fedmq_shared.compression.snapshot import on_grid
from fedmq_shared.errors import FedmqError
from fedmq_shared.protocol.events import Work
from fedmq_shared.protocol.messages import Announcement, EvalResult, Model, Welcome
from fedmq_shared.tensors.layout import Weights
from fedmq_shared.tensors.packing import pack_tensors, unpack_tensors

FEDFA_UPLOAD_JOINS = 5  # between uploads of FedFA's running means, which move slowly


@dataclass(frozen=True)
class EncodedUpdate:
    """The bodies of an `Update` message, and what else a round's work found."""

    form: Literal["patch", "dense"]
    delta: bytes
    buffers: bytes
    features: bytes
    energy_sent: float | None = None
    evaluation: EvalResult | None = None  # of the model that it began with

    @property
    def size(self) -> int:
        return len(self.delta) + len(self.buffers) + len(self.features)


class LocalUpdater:
    """Makes one client's updates for one run."""

    def __init__(
        self,
        learner: Learner,
        privacy: PrivacyAccount,
        store: StateStore,
        welcome: Welcome,
        rng: np.random.Generator,
    ) -> None:
        trainer, config = learner.trainer, welcome.config
        self.welcome = welcome
        self.replica = Replica(trainer.layout)
        self.local_layers = LocalLayers(trainer.layout, config.local_layers, store, welcome.run)
        self._codec = codec_for(config.codec, low_rank=config.low_rank)
        self.error_feedback = ErrorFeedback(self._codec, trainer.layout)
        self.cancelled = threading.Event()
        self._learner, self._trainer = learner, trainer
        self._privacy = privacy
        self._store = store
        self._rng = rng
        self._fedfa_jobs = 0
        # Version 0 can be rebuilt from the seed, for no bytes.
        if not self._codec.lossless and (initial := trainer.initial_weights(welcome.seed)):
            origin = on_grid(initial, trainer.layout)
            if origin.digest() == welcome.origin:
                self.replica.hold(0, origin, welcome.origin)
        self._restore()

    @property
    def reports_scores(self) -> bool:
        return self._learner.held_out is not None and self._privacy.budget is None

    @property
    def can_augment(self) -> bool:
        return self._privacy.budget is None and self._trainer.can_augment

    def privacy_left(self, announcement: Announcement) -> float:
        """The share of the remaining rounds that the privacy budget pays for; 1 without one."""
        return self._privacy.share_left(self._plan(announcement), self._rounds_left(announcement))

    def estimated_bytes(self, announcement: Announcement) -> int:
        """The bytes of a first join: an update, and a snapshot unless we hold that version."""
        layout, codec = self._trainer.layout, self._codec
        snapshot = codec.estimated_size(layout, 1) * (self.replica.version != announcement.version)
        return snapshot + codec.estimated_size(layout, announcement.density)

    def job(self, model: Model, announcement: Announcement, *, augmented: bool) -> Work:
        config, rate = self._privacy.recipe(self.welcome, announcement.learning_rate)
        chose_fedfa = augmented and config.augment == "none"
        request = TrainRequest(
            self.replica.advance(model),
            config._replace(augment="fedfa") if chose_fedfa else config,
            rate,
            unpack_tensors(model.features),
            self._rng,
            self.cancelled,
            within_classes=chose_fedfa,
            private=self._plan(announcement),
            seeds_noise=self._privacy.seeds_noise,
        )
        if request.private:
            self._privacy.charge(request.private)
        examples = examples_per_round(int(self._trainer.class_counts.sum()), config)
        return Work(lambda: self._train(request, announcement), examples)

    def scoring_job(self, model: Model) -> Work:
        weights = self.replica.advance(model)

        def score() -> EvalResult:
            with self._learner.in_use:
                return self._learner.score(weights, model.round)

        return Work(score, 0)

    def encoded(self, result: TrainResult, density: float) -> EncodedUpdate:
        if not np.isfinite(result.delta @ result.delta):
            raise FedmqError("training diverged; check the data for NaN, or lower --learning-rate")
        buffers, is_due = pack_tensors(result.buffers), self._fedfa_jobs % FEDFA_UPLOAD_JOINS == 0
        features = pack_tensors(result.features) if is_due else b""
        self._fedfa_jobs += bool(result.features)
        if (patch := self.error_feedback.compress(result.delta, density)) is None:
            delta = pack_tensors(self._trainer.layout.split(result.delta))
            return EncodedUpdate("dense", delta, buffers, features)
        energy_sent = self.error_feedback.energy_sent if self.welcome.config.low_rank else None
        return EncodedUpdate("patch", pack_patch(patch), buffers, features, energy_sent)

    def _train(self, request: TrainRequest, announcement: Announcement) -> EncodedUpdate:
        with self._learner.in_use:
            self._learner.refresh()
            evaluation = None
            if self.reports_scores:
                evaluation = self._learner.score(request.weights, announcement.round)
            start = self.local_layers.applied_to(request.weights)
            result = self._trainer.train(replace(request, weights=start))
        self.local_layers.keep(start, result)
        return replace(self.encoded(result, announcement.density), evaluation=evaluation)

    def _plan(self, announcement: Announcement) -> PrivateSteps | None:
        config, _ = self._privacy.recipe(self.welcome, announcement.learning_rate)
        examples = int(self._trainer.class_counts.sum())
        return self._privacy.plan(examples, config, self._rounds_left(announcement))

    def _rounds_left(self, announcement: Announcement) -> int:
        return max(1, self.welcome.rounds - announcement.round + 1)

    def save(self) -> None:
        """Keep the replica, at a clean stop only: after a crash an old residual would be resent."""
        if (weights := self.replica.weights) is None:
            return
        arrays = {f"extra/{name}": values for name, values in weights.buffers.items()}
        arrays["run"] = np.frombuffer(self.welcome.run, np.uint8)
        arrays["version"] = np.array([self.replica.version])
        arrays["vector"] = weights.vector
        if self.error_feedback.residual is not None and not self.cancelled.is_set():
            arrays["remainder"] = self.error_feedback.residual
        self._store.save("replica", arrays)

    def _restore(self) -> None:
        saved = self._store.load("replica", once=True)
        if saved and saved["run"].tobytes() == self.welcome.run:
            buffers = {k.removeprefix("extra/"): v for k, v in saved.items() if "/" in k}
            weights = Weights(saved["vector"], buffers)
            self.replica.hold(int(saved["version"][0]), weights, weights.digest())
            self.error_feedback.residual = saved.get("remainder")
