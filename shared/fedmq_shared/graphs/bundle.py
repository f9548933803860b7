"""The bundle that a device is sent: a model's graphs, and all that it must know to run them.

Every graph takes each tensor of the layout as `tensor/NAME`, a batch as `inputs` and `labels`, and
its random numbers as `noise/N`. An input that a graph does not use is left out.

- `training` also takes the logit `offset`. It gives the `gradient` as one vector, and
  `buffer/NAME` for each buffer that a step changes.
- `fedfa` is `training` with FedFA. For stage N it takes `redraw/N`, `means/N` and `divisor/N`, and
  gives `moments/N`. With alignment it takes `target` and `aligned`, and gives `histogram`.
- `per_example` is `training` for a batch of one, with no offset. DP-SGD uses only its `gradient`.
- `evaluation` gives `outputs` and the mean `loss`.
"""

import math
from typing import Annotated, Literal

import msgspec
import numpy as np
import zstandard
from msgspec import Meta, Struct

from fedmq_shared.errors import PeerError
from fedmq_shared.graphs.inspection import inspect_graph
from fedmq_shared.scores import ScoreRule
from fedmq_shared.tensors.layout import Layout, Slot
from fedmq_shared.tensors.packing import MAX_DIMENSIONS, Array

FORMAT = 2
MAX_BYTES = 4 * 2**20
MAX_UNPACKED_BYTES = 16 * 2**20

Size = Annotated[int, Meta(ge=1, le=2**31)]
Shape = Annotated[tuple[Size, ...], Meta(max_length=MAX_DIMENSIONS)]
Distribution = Literal["uniform", "normal"]
DTYPES = ("bool", "uint8", "int32", "int64", "float32", "float64")


class Noise(Struct, frozen=True):
    """Random numbers that a graph takes in each step, as for dropout."""

    distribution: Distribution
    shape: Shape

    def draw(self, rng: np.random.Generator) -> Array:
        sample = rng.random if self.distribution == "uniform" else rng.standard_normal
        return sample(self.shape, np.float32)


class Graph(Struct, frozen=True):
    """An ONNX model, and the random numbers that it takes."""

    onnx: bytes
    noise: tuple[Noise, ...]


class Example(Struct, frozen=True):
    """The type and shape of one example's inputs, label or outputs."""

    dtype: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


class FeatureShape(Struct, frozen=True):
    """The feature maps of a batch, where FedFA acts on them."""

    rows: Size  # the batch size, unless the model folds frames or views into that axis
    channels: Size


class Bundle(Struct, frozen=True, kw_only=True):
    """A model's graphs for one batch size."""

    format: int = FORMAT
    layout: bytes
    batch_size: Size
    inputs: Example
    labels: Example
    outputs: Example
    classes: Size | None  # if the labels are class numbers
    takes_offset: bool
    score: ScoreRule | None  # None if only the task's own metric, which is Python, gives it
    training: Graph
    evaluation: Graph
    fedfa: Graph | None
    stages: tuple[FeatureShape, ...]
    aligns: bool
    per_example: Graph | str  # or why there is none

    @property
    def graphs(self) -> list[Graph]:
        fields = self.training, self.evaluation, self.fedfa, self.per_example
        return [graph for graph in fields if isinstance(graph, Graph)]

    def feed_bytes(self, graph: Graph) -> int:
        """About how much a step's batch and random numbers take."""
        example = sum(math.prod(part.shape) for part in (self.inputs, self.labels))
        noise = sum(math.prod(noise.shape) for noise in graph.noise)
        fedfa = sum(stage.rows * (stage.rows + 2 * stage.channels) for stage in self.stages)
        return 16 * self.batch_size * example + 8 * (noise + fedfa + (self.classes or 0))

    def pack(self) -> bytes:
        return zstandard.compress(msgspec.msgpack.encode(self), 9)


class _Format(Struct):
    """The one field that every release's bundle has."""

    format: int


def unpack_bundle(payload: bytes) -> tuple[Bundle, Layout]:
    """Read a peer's bundle, and refuse it unless all of it is within the limits."""
    packed = _decompressed(payload)
    try:
        if (found := msgspec.msgpack.decode(packed, type=_Format).format) != FORMAT:
            raise PeerError(f"the graphs are in format {found}, not {FORMAT}; upgrade this device")
        bundle = msgspec.msgpack.decode(packed, type=Bundle)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise PeerError(f"the graphs cannot be read: {error!s:.200}") from None
    layout = Layout.unpack(bundle.layout)
    examples: list[Example | Slot] = [bundle.inputs, bundle.labels, bundle.outputs]
    for part in [*examples, *layout.slots.values()]:
        if part.dtype not in DTYPES or min(part.shape, default=0) < 0:
            raise PeerError(f"the graphs take {part!s:.200}, which a device does not")
    if (bundle.fedfa and not bundle.stages) or (bundle.takes_offset and not bundle.classes):
        raise PeerError("the graphs do not list their FedFA stages, or their classes")
    for graph in bundle.graphs:
        inspect_graph(graph.onnx)
    return bundle, layout


def _decompressed(payload: bytes) -> bytes:
    if len(payload) > MAX_BYTES:
        raise PeerError(f"the graphs take over {MAX_BYTES // 2**20} MiB")
    try:
        if not 0 < zstandard.frame_content_size(payload) <= MAX_UNPACKED_BYTES:
            raise PeerError(f"the graphs unpack to over {MAX_UNPACKED_BYTES // 2**20} MiB")
        return zstandard.decompress(payload)
    except zstandard.ZstdError:
        raise PeerError("the graphs cannot be decompressed") from None
