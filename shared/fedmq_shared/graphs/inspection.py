"""Checks an ONNX graph against lists of what a device will run, before onnxruntime sees it.

It walks the protobuf itself and refuses every field that is not listed. So a graph has no
subgraphs, functions or external data, nor anything that a later ONNX may add.
"""

from collections.abc import Iterator

from fedmq_shared.errors import PeerError

OPSET = 18
MAX_NODES = 20_000
_OPERATORS = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh Cast Ceil Concat Conv ConvTranspose
    Cos Cosh CumSum Div Equal Erf Exp Expand Floor Gather GatherElements Gemm Greater GreaterOrEqual
    Identity IsNaN Less LessOrEqual Log LogSoftmax MatMul Max MaxPool Min Mul Neg Not Or Pad Pow
    Reciprocal ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Round ScatterElements Sigmoid
    Sign Sin Sinh Slice Softmax Sqrt Sub Tan Tanh Transpose Where Xor
"""
OPERATORS = frozenset(_OPERATORS.split())
# The inputs whose values set the shape of an operator's result.
_SHAPE_INPUTS = {
    **dict.fromkeys((b"Expand", b"Reshape"), (1,)),
    **dict.fromkeys((b"ReduceMax", b"ReduceMean", b"ReduceMin", b"ReduceSum"), (1,)),
    b"Pad": (1, 3),
    b"Slice": (1, 2, 3, 4),
}
_ELEMENT_TYPES = (1, 2, 6, 7, 9, 11)  # float32, uint8, int32, int64, bool and float64

# For each message of onnx.proto, the fields that are allowed: their numbers, and what they hold.
_FIELDS = {
    "model": {1: "number", 7: "graph", 8: "opset"},
    "opset": {1: "domain", 2: "version"},
    "graph": {1: "node", 2: "bytes", 5: "tensor", 11: "value", 12: "value"},
    "node": {1: "bytes", 2: "bytes", 4: "operator", 5: "attribute"},
    "attribute": {1: "bytes", 3: "number", 4: "bytes", 8: "number", 20: "number"},
    "tensor": {1: "number", 2: "element type", 8: "bytes", 9: "bytes"},
    "value": {1: "bytes", 2: "type"},
    "type": {1: "tensor type"},
    "tensor type": {1: "element type", 2: "shape"},
    "shape": {1: "side"},
    "side": {1: "number"},
}
_NUMBERS = ("number", "version", "element type")
_REFUSED_BY_NAME = {
    ("model", 25): "functions",
    ("node", 7): "an operator of another domain",
    ("attribute", 6): "a subgraph",
    ("attribute", 11): "a subgraph",
    ("tensor", 13): "external data",
    ("tensor", 14): "external data",
}


def inspect_graph(model: bytes) -> int:
    """Refuse the graph unless all of it is allowed. Returns its number of nodes."""
    return _inspect("model", memoryview(model))


def check_fixed_shapes(model: bytes) -> None:
    """Refuse a graph whose shapes, and so whose memory, can depend on the values that it is fed."""
    graph = memoryview(b"".join(_all(memoryview(model), 7)))  # protobuf merges repeats thus
    constants = {name for tensor in _all(graph, 5) for name in _all(tensor, 8)[-1:]}
    constants -= {name for fed in _all(graph, 11) for name in _all(fed, 1)}
    constants -= {name for node in _all(graph, 1) for name in _all(node, 2)}
    for node in _all(graph, 1):
        places = {at for operator in _all(node, 4) for at in _SHAPE_INPUTS.get(operator, ())}
        for at, name in enumerate(_all(node, 1)):
            if name and at in places and name not in constants:
                raise _refusal("a shape that depends on its inputs")


def _all(message: bytes | memoryview, field: int) -> list[bytes]:
    """Every run of bytes that a message holds in this field."""
    found = (value for number, value in _fields(memoryview(message)) if number == field)
    return [bytes(value) for value in found if not isinstance(value, int)]


def _inspect(kind: str, message: memoryview) -> int:
    nodes = int(kind == "node")
    seen: dict[int, object] = {}
    for number, value in _fields(message):
        holds = _FIELDS[kind].get(number)
        if holds is None or isinstance(value, int) != (holds in _NUMBERS):
            what = _REFUSED_BY_NAME.get((kind, number), f"field {number} of ONNX's {kind}")
            raise _refusal(what)
        seen[number] = value
        if isinstance(value, int):
            _check_number(holds, value)
        elif holds in _FIELDS:
            nodes += _inspect(holds, value)
        elif holds == "operator" and (name := str(value, "ascii", "replace")) not in OPERATORS:
            raise _refusal(f"the operator {name!r:.40}")
        elif holds == "domain" and value:
            raise _refusal("an operator of another domain")
        if nodes > MAX_NODES:
            raise _refusal(f"over {MAX_NODES:,} nodes")
    if kind == "attribute" and seen.get(1) == b"to":  # text would be allocated outside the limit
        _check_number("element type", seen.get(3))
    return nodes


def _check_number(holds: str, value: object) -> None:
    if holds == "version" and value != OPSET:
        raise _refusal(f"operator set {value}")
    if holds == "element type" and value not in _ELEMENT_TYPES:
        raise _refusal(f"element type {value}")


def _refusal(what: str) -> PeerError:
    return PeerError(f"the graph has {what}, which a device does not accept")


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """The number and value of each field. Only whole numbers and runs of bytes are read."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        value, at = _varint(message, at)
        if key & 7 == 0:
            yield key >> 3, value
        elif key & 7 == 2 and at + value <= len(message):
            yield key >> 3, message[at : at + value]
            at += value
        else:
            raise _refusal("a field that is cut short or of an unknown type")


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise _refusal("a number that is cut short")
