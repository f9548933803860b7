"""An update from the wire, checked and decoded."""

import logging
import math
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from fedmq_shared.compression.entropy import unpack_patch
from fedmq_shared.compression.patch import Factors, Patch
from fedmq_shared.errors import PeerError
from fedmq_shared.protocol.binary import Buffer
from fedmq_shared.protocol.messages import RewardTerms, Telemetry, Update, Verdict
from fedmq_shared.tensors.layout import Layout
from fedmq_shared.tensors.packing import Array, Tensors, blocks, unpack_tensors

log = logging.getLogger("fedmq")

MAX_NORM = 1e12  # far past any training step, and far from overflowing float32
MAX_FEDFA_BYTES = 2**18
SAMPLE_SIZE = 4096


@cache
def sample_of(size: int) -> Array:
    """The entries on which updates are compared with each other, where that must be cheap."""
    return np.sort(np.random.default_rng(0).choice(size, min(size, SAMPLE_SIZE), replace=False))


@dataclass(frozen=True)
class CompressedVector:
    """A vector as it was sent, in little memory. With no `indices`, `values` is all of it."""

    size: int
    values: Array
    indices: Array | None = None
    factors: tuple[Factors, ...] = ()

    @classmethod
    def of(cls, patch: Patch, size: int) -> "CompressedVector":
        return cls(size, patch.values, patch.indices, patch.factors)

    def dense(self) -> Array:
        vector = np.zeros(self.size, np.float32)
        self.add_to(vector, 1)
        return vector

    def entries(self) -> tuple[Array, Array | None]:
        """The values that were sent, and their indices unless they are the whole vector."""
        return (self.dense(), None) if self.factors else (self.values, self.indices)

    @cached_property
    def sample(self) -> Array:
        """The entries at `sample_of(size)`."""
        entries = sample_of(self.size)
        if self.indices is None:
            return self.values[entries].astype(float)
        sample = np.zeros(len(entries))
        if len(self.indices) < len(entries):  # the shorter list is looked up in the longer
            nearest = entries[:-1].searchsorted(self.indices)
            (found,) = (entries[nearest] == self.indices).nonzero()
            sample[nearest[found]] = self.values[found]
        else:
            nearest = self.indices[:-1].searchsorted(entries)
            sample += self.values[nearest] * (self.indices[nearest] == entries)
        for matrix in self.factors:
            inside = slice(*np.searchsorted(entries, [matrix.span.start, matrix.span.stop]))
            sample[inside] += matrix.values_at(entries[inside])
        return sample

    def norm(self) -> float:
        with np.errstate(all="ignore"):
            values, _ = self.entries()
            return math.sqrt(values @ values)

    def dot(self, vectors: Array) -> Array:
        """The dot product with one vector, or with each row of a matrix."""
        values, indices = self.entries()
        product: Array = vectors[..., slice(None) if indices is None else indices] @ values
        return product

    def add_to(self, vector: Array, factor: float) -> None:
        scale = np.float32(factor)
        for matrix in self.factors:
            vector[matrix.span] += scale * matrix.values
        if self.indices is not None:
            np.add.at(vector, self.indices, scale * self.values)
            return
        for block in blocks(len(vector)):
            vector[block] += scale * self.values[block]


@dataclass(frozen=True)
class ClientUpdate:
    """One client's change to the model, which has passed every check."""

    client: str
    examples: int
    """How many examples the client says that it has."""
    staleness: int
    """How many versions the model has moved on since the client fetched it."""
    compressed: CompressedVector = field(repr=False)
    norm: float
    """The Euclidean length of `delta`."""
    buffers: Tensors = field(repr=False)
    weight: float = 0.0
    """Its share of FedAvg's mean. They sum to 1 unless some are stale, clipped or short."""
    augmented: bool = False
    """Whether it was trained with FedFA."""
    work: float = 1.0
    """The share of a full round's steps that its sender says it took."""
    claimed_weight: float = 1.0
    """The factor of `weight` that rests on its sender's word: its examples and its work."""
    believed_examples: float = 0.0
    """The count of examples that its weight rests on."""
    plausible_examples: float = 0.0
    """The count that its norm bears out, which may be more."""
    mean_gradient: Array | None = field(default=None, repr=False)
    """Over its steps, without the correction. Only a client that was sent one reports it."""

    @property
    def delta(self) -> Array:
        """The change of every trained parameter, as one new float32 vector."""
        return self.compressed.dense()


@dataclass(frozen=True)
class Upload:
    """What a client sent for a round. Each gets a ledger entry, whether it is sound or not."""

    client: str
    joined: int
    terms: RewardTerms
    """Those of the round that it joined, however late it comes."""
    telemetry: Telemetry | None = None
    update: ClientUpdate | None = None
    fedfa_statistics: bytes = b""
    verdict: Verdict = "accepted"
    reason: str = ""
    counted_bytes: int = 0
    """Of its model and its update, as the aggregator counted them."""


def read_upload(
    client: str, message: Update, terms: RewardTerms, layout: Layout, version: int
) -> Upload:
    """Check an update against the model, now at `version`. One that fails is marked refused."""
    try:
        statistics = _checked_statistics(message.features)
        update = _checked_update(client, message, layout, version)
    except PeerError as error:
        return refused_upload(client, message.round, terms, str(error), message.telemetry)
    return Upload(client, message.round, terms, message.telemetry, update, statistics)


def refused_upload(
    client: str, joined: int, terms: RewardTerms, reason: str, telemetry: Telemetry | None = None
) -> Upload:
    log.warning("Refused the update of %s for round %d: %s.", client, joined, reason)
    return Upload(client, joined, terms, telemetry, verdict="refused", reason=reason)


def _checked_update(client: str, message: Update, layout: Layout, version: int) -> ClientUpdate:
    if message.version > version:
        raise PeerError(f"it builds on version {message.version}, which does not exist yet")
    if message.form == "dense":
        sent = CompressedVector(layout.size, layout.join(unpack_tensors(message.delta)))
    else:
        sent = CompressedVector.of(unpack_patch(message.delta, layout.size), layout.size)
    norm = sent.norm()
    buffers = {name: values.copy() for name, values in unpack_tensors(message.buffers).items()}
    layout.check(buffers, "buffer")
    if not norm <= MAX_NORM or not all(np.isfinite(values).all() for values in buffers.values()):
        raise PeerError("it holds NaN, infinite or absurdly large values")
    gradient = layout.join(unpack_tensors(message.mean_gradient)) if message.mean_gradient else None
    if gradient is not None and not np.abs(gradient).max() <= MAX_NORM:
        raise PeerError("its mean gradient holds NaN, infinite or absurdly large values")
    for name, values in buffers.items():
        if name.endswith("running_var") and (values < 0).any():
            raise PeerError(f"tensor {name!r} holds a negative variance")
    return ClientUpdate(
        client,
        message.examples,
        version - message.version,
        sent,
        norm,
        buffers,
        augmented=message.augmented,
        work=message.telemetry.work,
        mean_gradient=gradient,
    )


def _checked_statistics(payload: Buffer) -> bytes:
    if len(payload) > MAX_FEDFA_BYTES:
        raise PeerError(f"its FedFA statistics are over {MAX_FEDFA_BYTES} bytes")
    tensors = unpack_tensors(payload)
    for name, values in tensors.items():
        known = name in ("moments", "histogram") and values.dtype == np.float16
        if not known or not np.isfinite(values).all():
            raise PeerError("its FedFA statistics are malformed or not finite")
    return bytes(payload) if tensors else b""
