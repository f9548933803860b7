"""One run's model on a client: its copy of the global weights, and the encoding of its changes."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedmq_client.interfaces import TrainResult
from fedmq_client.session.replica import Replica
from fedmq_client.state_store import StateStore
from fedmq_shared.compression.codecs import codec_for
from fedmq_shared.compression.entropy import pack_patch
from fedmq_shared.compression.error_feedback import ErrorFeedback
from fedmq_shared.compression.snapshot import on_grid
from fedmq_shared.errors import FedmqError
from fedmq_shared.protocol.messages import Announcement, Welcome
from fedmq_shared.tensors.layout import Layout, Weights
from fedmq_shared.tensors.packing import pack_tensors

FEDFA_UPLOAD_JOINS = 5  # between uploads of FedFA's running means, which move slowly


class Diverged(FedmqError):
    """Training has left weights that are not finite."""


@dataclass(frozen=True)
class EncodedUpdate:
    """The bodies of an `Update` message."""

    form: Literal["patch", "dense"]
    delta: bytes
    buffers: bytes
    features: bytes
    energy_sent: float | None = None

    @property
    def size(self) -> int:
        return len(self.delta) + len(self.buffers) + len(self.features)


class LocalModel:
    """Holds the replica, and what compression has left out of earlier updates."""

    def __init__(
        self,
        layout: Layout,
        welcome: Welcome,
        store: StateStore,
        initial_weights: Callable[[int], Weights | None],
    ) -> None:
        self.replica = Replica(layout)
        self.cancelled = threading.Event()
        """Makes any training on it return early."""
        self._layout, self._run, self._config = layout, welcome.run, welcome.config
        self._codec = codec_for(self._config.codec, low_rank=self._config.low_rank)
        self.error_feedback = ErrorFeedback(self._codec, layout)
        self._store = store
        self._fedfa_jobs = 0
        # Version 0 can be rebuilt from the seed, for no bytes.
        if not self._codec.lossless and (initial := initial_weights(welcome.seed)):
            origin = on_grid(initial, layout)
            if origin.digest() == welcome.origin:
                self.replica.hold(0, origin, welcome.origin)
        self._restore()

    def estimated_bytes(self, announcement: Announcement) -> int:
        """The bytes of a first join: an update, and a snapshot unless we hold that version."""
        update = self._codec.estimated_size(self._layout, announcement.density)
        if self.replica.version == announcement.version:
            return update
        return update + self._codec.estimated_size(self._layout, 1)

    def encoded(self, result: TrainResult, density: float) -> EncodedUpdate:
        if not np.isfinite(result.delta @ result.delta):
            raise Diverged("training diverged; check the data for NaN, or lower --learning-rate")
        buffers, is_due = pack_tensors(result.buffers), self._fedfa_jobs % FEDFA_UPLOAD_JOINS == 0
        features = pack_tensors(result.features) if is_due else b""
        self._fedfa_jobs += bool(result.features)
        if (patch := self.error_feedback.compress(result.delta, density)) is None:
            delta = pack_tensors(self._layout.split(result.delta))
            return EncodedUpdate("dense", delta, buffers, features)
        energy_sent = self.error_feedback.energy_sent if self._config.low_rank else None
        return EncodedUpdate("patch", pack_patch(patch), buffers, features, energy_sent)

    def save(self) -> None:
        """Keep the replica, at a clean stop only: after a crash an old residual would be resent."""
        if (weights := self.replica.weights) is None:
            return
        arrays = {f"extra/{name}": values for name, values in weights.buffers.items()}
        arrays["run"] = np.frombuffer(self._run, np.uint8)
        arrays["version"] = np.array([self.replica.version])
        arrays["vector"] = weights.vector
        if self.error_feedback.residual is not None and not self.cancelled.is_set():
            arrays["remainder"] = self.error_feedback.residual
        self._store.save("replica", arrays)

    def _restore(self) -> None:
        saved = self._store.load("replica", once=True)
        if saved and saved["run"].tobytes() == self._run:
            buffers = {k.removeprefix("extra/"): v for k, v in saved.items() if "/" in k}
            weights = Weights(saved["vector"], buffers)
            self.replica.hold(int(saved["version"][0]), weights, weights.digest())
            self.error_feedback.residual = saved.get("remainder")
