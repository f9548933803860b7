"""Turns a fetched model into an update: everything the client holds about one run's weights."""

import threading
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedmq_client.learner import Learner, Lesson, examples_per_round
from fedmq_client.memory import Memory
from fedmq_client.remainder import Remainder
from fedmq_client.replica import Replica
from fedmq_shared.codec import estimated_size, origin_of
from fedmq_shared.errors import FedmqError
from fedmq_shared.layout import Weights
from fedmq_shared.machine import Work
from fedmq_shared.messages import Announcement, Model, Welcome
from fedmq_shared.tensors import pack_tensors, unpack_tensors

FEATURES_EVERY = 5  # joins; FedFA's running means move slowly


@dataclass(frozen=True)
class Product:
    form: Literal["patch", "dense"]
    delta: bytes
    extras: bytes
    features: bytes

    @property
    def size(self) -> int:
        return len(self.delta) + len(self.extras) + len(self.features)


class Workshop:
    def __init__(self, learner: Learner, welcome: Welcome, rng: np.random.Generator) -> None:
        self.welcome = welcome
        self.replica = Replica(learner.layout)
        self.remainder = Remainder()
        self.cancelled = threading.Event()
        self._learner = learner
        self._rng = rng
        self._jobs = 0
        if welcome.recipe.codec != "dense":
            initial = learner.initial_weights(welcome.seed)
            origin = origin_of(initial, learner.layout)
            if origin.digest() == welcome.origin:
                self.replica.hold(0, origin, welcome.origin)

    def estimated_bytes(self, announcement: Announcement) -> int:
        """Of a first join: an update, and a snapshot unless we hold that version."""
        layout, codec = self._learner.layout, self.welcome.recipe.codec
        snapshot = estimated_size(layout, codec, 1) * (self.replica.version != announcement.version)
        return snapshot + estimated_size(layout, codec, announcement.density)

    def job(self, model: Model, announcement: Announcement) -> Work:
        recipe = self.welcome.recipe
        lesson = Lesson(
            self.replica.advance(model),
            recipe,
            announcement.learning_rate,
            unpack_tensors(model.features),
            self._rng,
            self.cancelled,
        )
        examples = examples_per_round(int(self._learner.class_counts.sum()), recipe)
        return Work(lambda: self._make(lesson, announcement.density), examples)

    def _make(self, lesson: Lesson, density: float) -> Product:
        learned = self._learner.train(lesson)
        if not np.isfinite(learned.delta @ learned.delta):
            raise FedmqError("training diverged; check the data for NaN, or lower --learning-rate")
        extras = pack_tensors(learned.extras)
        features = pack_tensors(learned.features) if self._jobs % FEATURES_EVERY == 0 else b""
        self._jobs += 1
        if lesson.recipe.codec == "dense":
            delta = pack_tensors(self._learner.layout.split(learned.delta))
            return Product("dense", delta, extras, features)
        delta = self.remainder.encode(learned.delta, lesson.recipe.codec, density)
        return Product("patch", delta, extras, features)

    def save(self, memory: Memory) -> None:
        """For a clean stop only: after a crash, an older remainder would be sent twice."""
        if (weights := self.replica.weights) is None:
            return
        arrays = {f"extra/{name}": values for name, values in weights.extras.items()}
        arrays["run"] = np.frombuffer(self.welcome.run, np.uint8)
        arrays["version"] = np.array([self.replica.version])
        arrays["vector"] = weights.vector
        if self.remainder.vector is not None and not self.cancelled.is_set():
            arrays["remainder"] = self.remainder.vector
        memory.save("replica", arrays)

    def restore(self, memory: Memory) -> None:
        saved = memory.load("replica", once=True)
        if saved and saved["run"].tobytes() == self.welcome.run:
            extras = {k.removeprefix("extra/"): v for k, v in saved.items() if "/" in k}
            weights = Weights(saved["vector"], extras)
            self.replica.hold(int(saved["version"][0]), weights, weights.digest())
            self.remainder.vector = saved.get("remainder")
