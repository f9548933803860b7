"""A model without its code: the ONNX graph in a run's or a client's folder.

The graph holds no weights, so it fits whichever lie beside it. As in a device's bundle, it takes
each tensor as `tensor/NAME` and a batch of a fixed size as `inputs`, and gives `outputs`.
"""

import math
import warnings

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from fedmq_aggregator.graphs import ExportError
from fedmq_aggregator.graphs.tracing import Named, trace, with_tied_names
from fedmq_shared.graphs.bundle import Graph
from fedmq_shared.graphs.inspection import inspect_graph
from fedmq_shared.graphs.session import Session
from fedmq_shared.tensors.packing import Array, Tensors
from fedmq_shared.torch.nested import main_output
from fedmq_shared.torch.state import distinct_state

BATCH_SIZE = 4  # more would predict a file faster, and a single example slower
TENSOR = "tensor/"


def graph_of(model: nn.Module, shape: tuple[int, ...]) -> bytes:
    """The graph of a model that takes inputs of this shape."""
    tensors = distinct_state(model)

    def evaluate(given: Named) -> Named:
        replaced = {name: given[TENSOR + name] for name in tensors}
        outputs = torch.func.functional_call(model, replaced, (given["inputs"],))
        return {"outputs": main_output(outputs)}

    inputs = {TENSOR + name: tensor.detach().clone() for name, tensor in tensors.items()}
    inputs["inputs"] = torch.randn(BATCH_SIZE, *shape)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        graph = trace(evaluate, inputs)
    if graph.noise:
        raise ExportError("it draws random numbers when it predicts")
    return with_tied_names(graph, model).onnx


class StoredGraph(nn.Module):
    """A graph with its weights, which stands in for the model.

    It may come from anyone, so it runs as a peer's graph does: with listed operators only, no
    external data, and a limit on memory.
    """

    def __init__(self, content: bytes, tensors: Tensors) -> None:
        super().__init__()
        inspect_graph(content)
        self.proto = onnx.load_model_from_string(content)
        graph = self.proto.graph
        self.tensors = tensors | _tied_weights(graph, tensors)
        _prune(graph)
        types = {value.name: value.type.tensor_type for value in graph.input}
        self.batch_size: int = types.pop("inputs").shape.dim[0].dim_value
        (outputs,) = graph.output
        sides = (side.dim_value for side in outputs.type.tensor_type.shape.dim)
        self.outputs_per_example = math.prod(sides) // self.batch_size
        self.feed = {
            name: tensors[name.removeprefix(TENSOR)].astype(
                helper.tensor_dtype_to_np_dtype(kind.elem_type), copy=False
            )
            for name, kind in types.items()
        }
        self._session = Session(Graph(self.proto.SerializeToString(), ()), threads=None)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = [self._run(part.numpy()) for part in inputs.split(self.batch_size)]
        return torch.from_numpy(np.concatenate(outputs))

    def _run(self, inputs: Array) -> Array:
        filled = np.resize(inputs, (self.batch_size, *inputs.shape[1:]))
        outputs = self._session.run(self.feed | {"inputs": filled})["outputs"]
        rows = outputs.reshape(self.batch_size, *outputs.shape[1:])
        return rows[: len(inputs)].copy()  # or it would stay in onnxruntime's arena


def _tied_weights(graph: onnx.GraphProto, tensors: Tensors) -> Tensors:
    return {
        node.output[0].removeprefix(TENSOR): tensors[node.input[0].removeprefix(TENSOR)]
        for node in graph.node
        if node.output[0].startswith(TENSOR)
    }


def _prune(graph: onnx.GraphProto) -> None:
    """Leave only what `outputs` needs. The graph of a device also takes labels and gives a loss."""
    needed = {"outputs"}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(graph.node[index].input)
    for values in (graph.input, graph.output, graph.initializer):
        for index in reversed(range(len(values))):
            if values[index].name not in needed:
                del values[index]
