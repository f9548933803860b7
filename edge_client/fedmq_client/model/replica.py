"""The client's copy of the global model."""

from fedmq_shared.compression.entropy import unpack_catch_up
from fedmq_shared.compression.snapshot import unpack_snapshot
from fedmq_shared.errors import PeerError
from fedmq_shared.protocol.messages import Model
from fedmq_shared.tensors.layout import Layout, Weights, digest_of_frozen
from fedmq_shared.tensors.packing import Tensors, unpack_tensors


class Replica:
    """Holds a version of the model bit for bit, or nothing. The frozen tensors outlast versions."""

    def __init__(self, layout: Layout) -> None:
        self.frozen: Tensors = {}
        self.frozen_digest = b""
        self._layout = layout
        self.version: int | None = None
        self.weights: Weights | None = None

    def hold_frozen(self, frozen: Tensors) -> None:
        if frozen.keys() != set(self._layout.names_in("frozen")):
            raise PeerError("the frozen tensors are not those of this model")
        self._layout.check(frozen, "frozen")
        self.frozen, self.frozen_digest = frozen, digest_of_frozen(frozen)

    def hold(self, version: int, weights: Weights, digest: bytes) -> None:
        if weights.digest() != digest:
            raise PeerError(f"version {version} of the model does not match its hash")
        self.version, self.weights = version, weights

    def drop(self) -> None:
        self.version = self.weights = None

    def advance(self, model: Model) -> Weights:
        """Apply a download. On any error the copy is dropped, and the next fetch is a snapshot."""
        held = self.weights
        if held and model.version == self.version and model.digest == held.digest():
            return held  # it asked twice, and a catch-up must not be added twice
        self.drop()
        if self._layout.frozen_bytes and not self.frozen:
            raise PeerError("the model came without its frozen tensors")
        if model.form == "dense":
            vector = self._layout.join(unpack_tensors(model.vector))
        elif model.form == "snapshot":
            vector = unpack_snapshot(model.vector, self._layout)
        elif held is None:
            raise PeerError("a catch-up came with no model to apply it to")
        else:
            vector = held.vector
            for patch in unpack_catch_up(model.vector, self._layout.size):
                patch.add_to(vector)
        buffers = {name: values.copy() for name, values in unpack_tensors(model.buffers).items()}
        self._layout.check(buffers, "buffer")
        weights = Weights(vector, (held.buffers if held else {}) | buffers, self.frozen)
        self.hold(model.version, weights, model.digest)
        return weights
