"""One run's model on a client: its copy of the global weights, and the encoding of its changes."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedmq_client.interfaces import TrainResult
from fedmq_client.model.replica import Replica
from fedmq_client.state_store import StateStore
from fedmq_shared.compression.codecs import codec_for
from fedmq_shared.compression.entropy import pack_patch
from fedmq_shared.compression.error_feedback import ErrorFeedback
from fedmq_shared.compression.snapshot import on_grid
from fedmq_shared.errors import FedmqError, PeerError
from fedmq_shared.protocol.binary import Buffer
from fedmq_shared.protocol.messages import Announcement, Final, Welcome
from fedmq_shared.tensors.layout import Layout, Weights, digest_of_frozen
from fedmq_shared.tensors.packing import pack_tensors, unpack_tensors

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
    mean_gradient: bytes = b""

    @property
    def size(self) -> int:
        return len(self.delta) + len(self.buffers) + len(self.features) + len(self.mean_gradient)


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
        self._buffer_bytes = 0
        # The frozen tensors, and version 0, can often be had for no bytes.
        is_needed = welcome.frozen or not self._codec.lossless
        initial = initial_weights(welcome.seed) if is_needed else None
        if welcome.frozen:
            self._find_frozen(welcome.frozen, initial)
        if initial and not self._codec.lossless:
            origin = on_grid(initial, layout)
            if origin.digest() == welcome.origin:
                self.replica.hold(0, Weights(origin.vector, origin.buffers), welcome.origin)
        self._restore()

    def final_weights(self, final: Final) -> tuple[Weights, Weights | None]:
        """The final model, and version 0 if it came too."""
        self.take_frozen(final.frozen)

        def whole(table: Buffer) -> Weights:
            return self._layout.weights_from(unpack_tensors(table) | self.replica.frozen)

        return whole(final.weights), whole(final.origin) if final.origin else None

    def _find_frozen(self, digest: bytes, initial: Weights | None) -> None:
        """Take the frozen tensors from the device's own model, or from an earlier download."""
        if initial and digest_of_frozen(initial.frozen) == digest:
            self.replica.hold_frozen(initial.frozen)
            return
        stored = self._store.load("frozen")
        if digest_of_frozen(stored) == digest:
            with suppress(PeerError):  # the same values, under another model's names
                self.replica.hold_frozen(stored)

    def take_frozen(self, table: Buffer) -> None:
        """Keep the frozen tensors of a download, if it has them."""
        if table:
            self.replica.hold_frozen({name: t.copy() for name, t in unpack_tensors(table).items()})
            self._store.save("frozen", self.replica.frozen)

    def estimated_bytes(self, announcement: Announcement) -> int:
        """The bytes of a join: an update, and whatever we lack of the model."""
        step = self._codec.estimated_size(self._layout, announcement.density)
        return step + self._buffer_bytes + self.download_bytes(announcement)

    def download_bytes(self, announcement: Announcement) -> int:
        step = self._codec.estimated_size(self._layout, announcement.density)
        download = self._codec.estimated_size(self._layout, 1)
        if self.replica.version is not None:
            download = min(download, step * max(0, announcement.version - self.replica.version))
        if not self.replica.frozen:
            download += self._layout.frozen_bytes
        return download + self._buffer_bytes

    def encoded(self, result: TrainResult, density: float) -> EncodedUpdate:
        if not np.isfinite(result.delta @ result.delta):
            raise Diverged("training diverged; check the data for NaN, or lower --learning-rate")
        buffers, is_due = pack_tensors(result.buffers), self._fedfa_jobs % FEDFA_UPLOAD_JOINS == 0
        features = pack_tensors(result.features) if is_due else b""
        self._buffer_bytes = len(buffers)
        if result.features:
            self._fedfa_jobs += 1
        mean = result.mean_gradient
        gradient = b"" if mean is None else pack_tensors(self._layout.split(mean))
        self._buffer_bytes += len(gradient)
        if (patch := self.error_feedback.compress(result.delta, density)) is None:
            delta = pack_tensors(self._layout.split(result.delta))
            return EncodedUpdate("dense", delta, buffers, features, None, gradient)
        energy_sent = self.error_feedback.energy_sent if self._config.low_rank else None
        return EncodedUpdate("patch", pack_patch(patch), buffers, features, energy_sent, gradient)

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
            buffers = {name: saved[f"extra/{name}"] for name in self._layout.names_in("buffer")}
            weights = Weights(saved["vector"], buffers)
            self.replica.hold(int(saved["version"][0]), weights, weights.digest())
            self.error_feedback.residual = saved.get("remainder")
