"""Makes a stored graph into an ONNX model that stands alone, for batches of any size."""

from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper

from fedmq.models.exporting.stored_graph import StoredGraph
from fedmq_shared.schema import Schema
from fedmq_shared.tensors.packing import Array

_INNER = "model/"


class _Nodes:
    """The nodes and constants around the stored graph."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, operator: str, *operands: str | list[int] | Array, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        inputs = [each if isinstance(each, str) else self._constant(each) for each in operands]
        output = f"{operator}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def _constant(self, values: list[int] | Array) -> str:
        array = np.array(values, np.int64) if isinstance(values, list) else values
        self.constants.append(numpy_helper.from_array(array, f"constant/{len(self.constants)}"))
        return self.constants[-1].name


def standalone(stored: StoredGraph, schema: Schema) -> onnx.ModelProto:
    """What `Deployed` computes, with the weights and the scaling built in."""
    outer = _Nodes()
    mean, std = schema.scaling()
    scaled = outer.add("Div", outer.add("Sub", "inputs", mean), std)
    for sources in schema.fill_steps():
        neighbours = outer.add("Gather", scaled, sources.tolist(), axis=-1)
        scaled = outer.add("Where", outer.add("IsNaN", scaled), neighbours, scaled)
    scaled = outer.add("Where", outer.add("IsNaN", scaled), _number(0), scaled)
    outputs = _in_batches(outer, stored, scaled, schema.shape)
    answers = _answers(outer, schema, scaled, outputs)
    outer.nodes.append(helper.make_node("Identity", [answers], ["outputs"]))
    weights = [numpy_helper.from_array(v, _INNER + name) for name, v in stored.feed.items()]
    graph = helper.make_graph(
        outer.nodes,
        "model",
        [_batch_of("inputs", *schema.shape)],
        [_batch_of("outputs", len(schema.classes) or 1)],
        outer.constants + weights,
    )
    versions = stored.proto.opset_import
    return helper.make_model(graph, opset_imports=versions, ir_version=stored.proto.ir_version)


def _in_batches(outer: _Nodes, stored: StoredGraph, inputs: str, shape: tuple[int, ...]) -> str:
    """Run the graph on one batch of its size after another. Gives a flat row for each example."""
    body = compose.add_prefix_graph(stored.proto.graph, _INNER, rename_nodes=False)
    (batch,) = (value for value in body.input if value.name == f"{_INNER}inputs")
    body = helper.make_graph(body.node, "batch", [batch], body.output, body.initializer)
    size, width = stored.batch_size, stored.outputs_per_example
    count = outer.add("Shape", inputs, end=1)
    lacking = outer.add("Mod", outer.add("Neg", count), [size])
    pads = outer.add("Concat", [0], lacking, axis=0)
    padded = outer.add("Pad", inputs, pads, _number(0), [0])
    batches = outer.add("Reshape", padded, [-1, size, *shape])
    outputs = outer.add("Scan", batches, body=body, num_scan_inputs=1)
    return outer.add("Slice", outer.add("Reshape", outputs, [-1, width]), [0], count)


def _answers(outer: _Nodes, schema: Schema, scaled: str, outputs: str) -> str:
    if schema.task == "anomaly":
        errors = outer.add("Sub", outputs, outer.add("Flatten", scaled))
        return outer.add("ReduceMean", outer.add("Mul", errors, errors), [1])
    if schema.classes:
        return outer.add("Slice", outputs, [0], [len(schema.classes)], [1])
    spread = outer.add("Mul", outputs, _number(schema.label_spread or 1.0))
    return outer.add("Add", spread, _number(schema.label_mean))


def _number(value: float) -> Array:
    return np.array(value, np.float32)


def _batch_of(name: str, *shape: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])
