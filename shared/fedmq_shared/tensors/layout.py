"""A model's state as the federation sees it: one trained vector, the buffers, the frozen rest."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import msgpack
import numpy as np

from fedmq_shared.errors import PeerError
from fedmq_shared.protocol.binary import Buffer, digest_of, split_header
from fedmq_shared.tensors.packing import MAX_TABLE, Array, Tensors, raw_bytes


@dataclass(frozen=True)
class Weights:
    """The values of all of a model's tensors."""

    vector: Array
    """Every trained parameter as float32, in the order of their names."""
    buffers: Tensors
    """They travel exactly, and only when they change."""
    frozen: Tensors = field(default_factory=dict)
    """Parameters that are not trained. All versions share them, and they travel at most once."""

    def digest(self) -> bytes:
        """The hash of one version. The frozen part has its own, `digest_of_frozen`."""
        return digest_of(self.vector, *_in_order(self.buffers))

    def copy(self) -> "Weights":
        return Weights(self.vector.copy(), dict(self.buffers), self.frozen)


def digest_of_frozen(frozen: Tensors) -> bytes:
    return digest_of(*_in_order(frozen)) if frozen else b""


def _in_order(tensors: Tensors) -> list[Buffer]:
    return [raw_bytes(tensors[name]) for name in sorted(tensors)]


class Slot(NamedTuple):
    """The description of one tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    part: str  # "trained", "frozen" or "buffer"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def __str__(self) -> str:
        return f"{self.part} {self.dtype} of shape {self.shape}"


class Layout:
    """The names, types and shapes of a model's tensors."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        self.slots = {slot.name: slot for slot in sorted(slots)}
        self.spans: dict[str, slice] = {}
        self.size = 0
        for slot in self.slots.values():
            if slot.part == "trained":
                start, self.size = self.size, self.size + math.prod(slot.shape)
                self.spans[slot.name] = slice(start, self.size)

    @cached_property
    def dense_bytes(self) -> int:
        return sum(slot.nbytes for slot in self.slots.values())

    @cached_property
    def frozen_bytes(self) -> int:
        return sum(self.slots[name].nbytes for name in self.names_in("frozen"))

    @property
    def max_message_size(self) -> int:
        """A size over what any honest model or update can take, whatever the codec."""
        return 2 * self.dense_bytes + 2**20

    @cached_property
    def digest(self) -> bytes:
        return digest_of(self.pack())

    def pack(self) -> bytes:
        return bytes(msgpack.packb(list(self.slots.values())))

    @classmethod
    def unpack(cls, payload: Buffer) -> "Layout":
        slots = []
        for row in split_header(payload, MAX_TABLE)[0]:
            match row:
                case [str(name), str(dtype), [*shape], str(part)] if all(
                    type(side) is int for side in shape
                ):
                    slots.append(Slot(name, dtype, tuple(shape), part))
                case _:
                    raise PeerError("a row of the layout is not [name, type, shape, part]")
        return cls(slots)

    def difference(self, other: "Layout", here: str, there: str) -> str | None:
        """The first tensor that differs, in words."""
        for name in sorted(self.slots.keys() | other.slots.keys()):
            ours, theirs = self.slots.get(name, "absent"), other.slots.get(name, "absent")
            if ours != theirs:
                return f"tensor {name!r} is {ours} {here}, but {theirs} {there}"
        return None

    def names_in(self, part: str) -> list[str]:
        return [slot.name for slot in self.slots.values() if slot.part == part]

    def tensors_in(self, layer: str) -> list[str]:
        """The names of a layer's tensors. `batchnorm` stands for every such layer."""
        ends = ".running_mean"
        norms = [name.removesuffix(ends) for name in self.slots if name.endswith(ends)]
        starts = tuple(f"{name}." for name in (norms if layer == "batchnorm" else [layer]))
        return [name for name in self.slots if f"{name}.".startswith(starts)]

    def split(self, vector: Array) -> Tensors:
        return {name: vector[at].reshape(self.slots[name].shape) for name, at in self.spans.items()}

    def tensors_of(self, weights: Weights) -> Tensors:
        return self.split(weights.vector) | weights.buffers | weights.frozen

    def weights_from(self, tensors: Mapping[str, Array]) -> Weights:
        """The weights in a peer's or a file's tensors, which must be the whole model."""
        if odd := tensors.keys() ^ self.slots.keys():
            raise PeerError(f"tensor {min(odd)!r} is missing or unknown")
        self.check(tensors, "trained", "buffer", "frozen")
        buffers = {name: tensors[name].copy() for name in self.names_in("buffer")}
        frozen = {
            name: np.require(tensors[name], requirements=["W", "A"])
            for name in self.names_in("frozen")
        }
        return Weights(self.join({name: tensors[name] for name in self.spans}), buffers, frozen)

    def join(self, tensors: Mapping[str, Array]) -> Array:
        """The vector made of a peer's tensors, matched by name."""
        if odd := tensors.keys() ^ self.spans.keys():
            raise PeerError(f"tensor {min(odd)!r} is missing or unknown")
        self.check(tensors, "trained")
        return np.concatenate([tensors[name].reshape(-1) for name in self.spans])

    def check(self, tensors: Mapping[str, Array], *parts: str) -> None:
        """Refuse a peer's tensors unless each fits a slot of one of these parts."""
        for name, tensor in tensors.items():
            slot = self.slots.get(name)
            if slot is None or slot.part not in parts:
                raise PeerError(f"tensor {name!r} does not belong here")
            if tensor.shape != slot.shape or tensor.dtype != slot.dtype:
                raise PeerError(
                    f"tensor {name!r} is {tensor.dtype} of shape {tensor.shape}, not {slot}"
                )
