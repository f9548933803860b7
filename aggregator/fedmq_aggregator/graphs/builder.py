"""Builds an ONNX graph node by node, knowing which PyTorch tensor each value stands for."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from fedmq_aggregator.graphs.errors import ExportError
from fedmq_shared.graphs.bundle import DTYPES
from fedmq_shared.graphs.inspection import OPSET
from fedmq_shared.tensors.packing import Array

_IR_VERSION = 8

Operand = str | Tensor | list[int]
"""A value's name, a tensor, or a constant list such as a shape."""


class Node(NamedTuple):
    """One operator, applied to named values."""

    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


def element_type(dtype: torch.dtype) -> int:
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise ExportError(f"it computes in {name}")
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(name)))


class Builder:
    """A graph under construction. Nodes that repeat, or that no output needs, are left out."""

    def __init__(self) -> None:
        self._inputs: dict[str, Tensor] = {}
        self._constants: dict[str, Array] = {}
        self._producers: dict[str, Node] = {}
        self._known: dict[Hashable, tuple[str, ...]] = {}
        self._bound: dict[Hashable, tuple[str, Tensor]] = {}  # held, so no address is used twice
        self._variable: set[str] = set()
        self.shapes: dict[str, tuple[int, ...]] = {}

    def add_input(self, name: str, tensor: Tensor) -> None:
        self._inputs[name] = tensor
        self._variable.add(name)
        self.bind(tensor, name)

    def bind(self, tensor: Tensor, name: str) -> None:
        """Note that the value `name` stands for `tensor`."""
        if tensor.numel():
            self._bound[_place_of(tensor)] = name, tensor
            self.shapes[name] = tensor.shape

    def is_variable(self, tensor: Tensor) -> bool:
        """Whether `tensor` depends on the graph's inputs."""
        return self._bound.get(_place_of(tensor), ("",))[0] in self._variable

    def name_of(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if not isinstance(operand, Tensor):
            return self._constant(np.array(operand, np.int64))
        if bound := self._bound.get(_place_of(operand)):
            return bound[0]
        element_type(operand.dtype)
        values = operand.numpy(force=True)
        if values.size > 1 and (values == values.flat[0]).all():
            return self.add("Expand", self._constant(np.array(values.flat[0])), [*values.shape])
        return self._constant(values)

    def cast(self, value: Tensor | float, dtype: torch.dtype) -> str:
        if not isinstance(value, Tensor):
            return self.name_of(torch.tensor(value, dtype=dtype))
        if value.dtype == dtype or _place_of(value) not in self._bound:
            return self.name_of(value.to(dtype))
        return self.add("Cast", value, to=element_type(dtype))

    def source(self, operand: Operand, operator: str) -> Node | None:
        """The node that gives `operand`, if it is one of this operator."""
        node = self._producers.get(self.name_of(operand))
        return node if node and node.operator == operator else None

    def add(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        return self.add_many(1, operator, *operands, **attributes)[0]

    def add_many(
        self, count: int, operator: str, *operands: Operand, **attributes: Any
    ) -> tuple[str, ...]:
        """Add a node with `count` outputs."""
        inputs = tuple(map(self.name_of, operands))
        key = count, operator, inputs, repr(attributes)
        if key not in self._known:
            outputs = tuple(str(len(self._producers) + index) for index in range(count))
            self._producers |= dict.fromkeys(outputs, Node(operator, inputs, outputs, attributes))
            self._known[key] = outputs
            if not self._variable.isdisjoint(inputs):
                self._variable.update(outputs)
        return self._known[key]

    def serialise(self, outputs: Mapping[str, Tensor]) -> bytes:
        nodes = [Node("Identity", (self.name_of(t),), (name,), {}) for name, t in outputs.items()]
        needed = {node.inputs[0] for node in nodes}
        for name, node in reversed(self._producers.items()):
            if name in needed and node is not nodes[-1]:
                nodes.append(node)
                needed.update(node.inputs)
        graph = helper.make_graph(
            [
                helper.make_node(n.operator, n.inputs, n.outputs, **n.attributes)
                for n in nodes[::-1]
            ],
            "step",
            [_described(name, tensor) for name, tensor in self._inputs.items() if name in needed],
            [_described(name, tensor) for name, tensor in outputs.items()],
            [
                numpy_helper.from_array(v, name)
                for name, v in self._constants.items()
                if name in needed
            ],
        )
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())

    def _constant(self, values: Array) -> str:
        key = values.dtype, values.shape, values.tobytes()
        (name,) = self._known.setdefault(key, (f"c{len(self._constants)}",))
        self._constants.setdefault(name, values)
        return name


def _place_of(tensor: Tensor) -> Hashable:
    """Tensors that view the same memory in the same way are one value."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _described(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(tensor.dtype), tensor.shape)
