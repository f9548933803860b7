"""Makes the graph that a folder stores, and puts a stored one in the place of its model."""

import math
import warnings

import onnx
import torch
from torch import Tensor, nn

from fedmq_aggregator.graphs import ExportError
from fedmq_aggregator.graphs.tracing import Named, trace, with_tied_names
from fedmq_shared.graphs.inspection import inspect_graph
from fedmq_shared.graphs.stored import TENSOR, GraphModel
from fedmq_shared.tensors.packing import Tensors
from fedmq_shared.torch.nested import main_output
from fedmq_shared.torch.state import distinct_state

BATCH_SIZE = 4  # more would predict a file faster, and a single example slower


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
    """A graph with its weights, as a module."""

    def __init__(self, content: bytes, tensors: Tensors) -> None:
        super().__init__()
        inspect_graph(content)
        self.proto = onnx.load_model_from_string(content)
        graph = self.proto.graph
        self.tensors = tensors | _tied_weights(graph, tensors)
        _prune(graph)
        self._model = GraphModel(self.proto.SerializeToString(), tensors)
        self.batch_size, self.feed = self._model.batch_size, self._model.feed
        (outputs,) = graph.output
        sides = (side.dim_value for side in outputs.type.tensor_type.shape.dim)
        self.outputs_per_example = math.prod(sides) // self.batch_size

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.from_numpy(self._model.forward(inputs.numpy()))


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
