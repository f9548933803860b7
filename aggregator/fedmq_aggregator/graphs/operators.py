"""PyTorch's operators that have a counterpart in ONNX.

A rule gets the graph, the operator's result and its arguments, and returns the result's name.
Every shape is fixed, so a rule reads shapes from the tensors and never computes them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedmq_aggregator.graphs.builder import Builder, Operand

Rule = Callable[..., str | Sequence[str]]
RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def for_each_axis(values: Sequence[int], x: Tensor) -> list[int]:
    """A stride, padding or the like for each axis of space, where one may stand for all."""
    return list(values) * (x.ndim - 2) if len(values) == 1 else list(values)


# Element by element


def _broadcast(graph: Builder, out: Tensor, dtype: torch.dtype, *values: Any) -> list[str]:
    """The operands in one type, without any Expand that broadcasting makes needless."""
    names = [graph.cast(value, dtype) for value in values]
    sources = [graph.source(name, "Expand") for name in names]
    pairs = zip(values, sources, strict=True)
    if any(getattr(value, "shape", ()) == out.shape and not source for value, source in pairs):
        return [s.inputs[0] if s else name for name, s in zip(names, sources, strict=True)]
    return names


def _elementwise(operator: str, graph: Builder, out: Tensor, *values: Any) -> str:
    if out.dtype == torch.bool:
        operator = {"Add": "Or", "Max": "Or", "Mul": "And", "Min": "And"}.get(operator, operator)
    return graph.add(operator, *_broadcast(graph, out, out.dtype, *values))


def _comparison(operator: str, graph: Builder, out: Tensor, x: Tensor, y: Any) -> str:
    return graph.add(operator, *_broadcast(graph, out, torch.result_type(x, y), x, y))


def _sum_or_difference(
    operator: str, graph: Builder, out: Tensor, x: Any, y: Any, alpha: float = 1
) -> str:
    if alpha == 1:
        return _elementwise(operator, graph, out, x, y)
    x, y, scale = (graph.cast(value, out.dtype) for value in (x, y, alpha))
    return graph.add(operator, x, graph.add("Mul", y, scale))


_SAME_NAME = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor log mul neg reciprocal relu
    round sigmoid sign sin sinh sqrt tan tanh
"""
_ELEMENTWISE = {name: name.title() for name in _SAME_NAME.split()} | {
    "maximum": "Max",
    "minimum": "Min",
    "sgn": "Sign",
    **{
        f"{kind}_{name}": name.title()
        for kind in ("logical", "bitwise")
        for name in ("and", "or", "xor", "not")
    },
}
_COMPARISONS = {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}
RULES |= {name: partial(_elementwise, operator) for name, operator in _ELEMENTWISE.items()}
RULES |= {name: partial(_comparison, operator) for name, operator in _COMPARISONS.items()}
RULES |= {name: partial(_sum_or_difference, name.title()) for name in ("add", "sub")}
RULES["isnan"] = lambda graph, _, x: graph.add("IsNaN", graph.cast(x, torch.float32))
RULES["ne"] = lambda graph, *args: graph.add("Not", _comparison("Equal", graph, *args))


@_rule("div")
def _div(graph: Builder, out: Tensor, x: Any, y: Any, rounding_mode: str | None = None) -> str:
    if rounding_mode:
        raise NotImplementedError
    is_scaling = isinstance(x, Tensor) and x.dtype == out.dtype and not isinstance(y, Tensor)
    if is_scaling and (expanded := graph.source(x, "Expand")):  # as in the gradient of a mean
        quotient = graph.add("Div", expanded.inputs[0], graph.cast(y, out.dtype))
        return graph.add("Expand", quotient, expanded.inputs[1])
    return _elementwise("Div", graph, out, x, y)


@_rule("pow")
def _pow(graph: Builder, out: Tensor, x: Any, y: Any) -> str:
    if not isinstance(y, Tensor) and y in (1, 2):
        return _elementwise("Mul", graph, out, x, x) if y == 2 else graph.cast(x, out.dtype)
    return _elementwise("Pow", graph, out, x, y)


@_rule("clamp")
def _clamp(graph: Builder, out: Tensor, x: Tensor, min: Any = None, max: Any = None) -> str:
    name = graph.cast(x, out.dtype)
    for operator, bound in ("Max", min), ("Min", max):
        if bound is not None:
            name = graph.add(operator, name, graph.cast(bound, out.dtype))
    return name


@_rule("where")
def _where(graph: Builder, out: Tensor, condition: Tensor, x: Any, y: Any) -> str:
    dtype = torch.uint8 if out.dtype == torch.bool else out.dtype  # Where takes no booleans
    chosen = graph.add("Where", condition, graph.cast(x, dtype), graph.cast(y, dtype))
    return chosen if dtype == out.dtype else graph.add("Greater", chosen, graph.cast(0, dtype))


@_rule("_to_copy alias clone convert_element_type detach lift_fresh lift_fresh_copy view_of")
def _same_values(graph: Builder, out: Tensor, x: Tensor, *_: Any, **__: Any) -> str:
    return graph.cast(x, out.dtype)


# Shapes


def _reshaped(graph: Builder, x: Operand, shape: Sequence[int]) -> str:
    earlier = graph.source(x, "Reshape")
    name = earlier.inputs[0] if earlier else graph.name_of(x)
    return name if graph.shapes.get(name) == tuple(shape) else graph.add("Reshape", name, [*shape])


@_rule("_reshape_alias _unsafe_view squeeze unsqueeze view")
def _view(graph: Builder, out: Tensor, x: Tensor, *_: Any) -> str:
    if x.dtype != out.dtype:
        raise NotImplementedError
    return graph.name_of(x) if x.shape == out.shape else _reshaped(graph, x, out.shape)


@_rule("expand")
def _expand(graph: Builder, out: Tensor, x: Tensor, *_: Any, **__: Any) -> str:
    name = graph.cast(x, out.dtype)
    return name if x.shape == out.shape else graph.add("Expand", name, [*out.shape])


RULES["copy"] = RULES["copy_"] = lambda graph, out, _, source, *__: _expand(graph, out, source)


@_rule("permute")
def _permute(graph: Builder, out: Tensor, x: Tensor, dims: Sequence[int]) -> str:
    name, order = graph.name_of(x), [dim % x.ndim for dim in dims]
    if earlier := graph.source(x, "Transpose"):
        name, order = earlier.inputs[0], [earlier.attributes["perm"][dim] for dim in order]
    return name if order == sorted(order) else graph.add("Transpose", name, perm=order)


@_rule("slice")
def _slice(
    graph: Builder,
    out: Tensor,
    x: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> str:
    if x.shape == out.shape:
        return graph.name_of(x)
    start, end, _ = slice(start, end).indices(x.shape[dim])
    return graph.add("Slice", x, [start], [end], [dim], [step])


@_rule("select")
def _select(graph: Builder, out: Tensor, x: Tensor, dim: int, index: int) -> str:
    return graph.add("Gather", x, graph.cast(index, torch.int64), axis=dim)


@_rule("flip")
def _flip(graph: Builder, out: Tensor, x: Tensor, dims: list[int]) -> str:
    ends, last = [-x.shape[dim] - 1 for dim in dims], [-1] * len(dims)
    return graph.add("Slice", x, last, ends, dims, last)


@_rule("cat")
def _cat(graph: Builder, out: Tensor, tensors: list[Tensor], dim: int = 0) -> str:
    return graph.add("Concat", *(graph.cast(x, out.dtype) for x in tensors if x.numel()), axis=dim)


@_rule("constant_pad_nd")
def _pad(graph: Builder, out: Tensor, x: Tensor, pad: list[int], value: float = 0) -> str:
    if not any(pad):
        return graph.name_of(x)
    pad = [*pad, *[0] * (2 * x.ndim - len(pad))]
    return graph.add("Pad", x, pad[-2::-2] + pad[::-2], graph.cast(value, out.dtype))


@_rule("index_select")
def _index_select(graph: Builder, out: Tensor, x: Tensor, dim: int, index: Tensor) -> str:
    return graph.add("Gather", x, _reshaped(graph, index, [-1]), axis=dim)


@_rule("gather")
def _gather(graph: Builder, out: Tensor, x: Tensor, dim: int, index: Tensor, **_: Any) -> str:
    return graph.add("GatherElements", x, index, axis=dim)


@_rule("scatter")
def _scatter(
    graph: Builder,
    out: Tensor,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Any,
    reduce: str = "none",
) -> str:
    if not isinstance(source, Tensor):
        source = torch.full(index.shape, source, dtype=out.dtype)
    return graph.add("ScatterElements", x, index, source, axis=dim, reduction=reduce)


RULES["scatter_add"] = partial(_scatter, reduce="add")


# Reductions


def _reduction(
    operator: str,
    graph: Builder,
    out: Tensor,
    x: Tensor,
    dim: Sequence[int] | None = None,
    *_: Any,
    **__: Any,
) -> str:
    name = graph.cast(x, out.dtype)
    if x.numel() != out.numel():
        axes = sorted(axis % x.ndim for axis in dim or range(x.ndim))
        return graph.add(operator, name, axes, keepdims=int(out.ndim == x.ndim))
    return _reshaped(graph, name, out.shape)


def _position(
    operator: str, graph: Builder, out: Tensor, x: Tensor, dim: int | None = None, *_: Any
) -> str:
    name = _reshaped(graph, x, [-1]) if dim is None else x
    return _reshaped(graph, graph.add(operator, name, axis=dim or 0), out.shape)


_REDUCTIONS = {"amax": "ReduceMax", "amin": "ReduceMin", "mean": "ReduceMean", "sum": "ReduceSum"}
RULES |= {name: partial(_reduction, operator) for name, operator in _REDUCTIONS.items()}
RULES |= {"argmax": partial(_position, "ArgMax"), "argmin": partial(_position, "ArgMin")}
RULES["_softmax"] = lambda graph, _, x, dim, __: graph.add("Softmax", x, axis=dim)
RULES["_log_softmax"] = lambda graph, _, x, dim, __: graph.add("LogSoftmax", x, axis=dim)


@_rule("cumsum")
def _cumsum(graph: Builder, out: Tensor, x: Tensor, dim: int, **_: Any) -> str:
    return graph.add("CumSum", graph.cast(x, out.dtype), graph.cast(dim, torch.int64))


# Layers

RULES["bmm"] = lambda graph, _, x, y: graph.add("MatMul", x, y)


@_rule("mm")
def _mm(graph: Builder, out: Tensor, x: Tensor, y: Tensor) -> str:
    left, right = graph.source(x, "Transpose"), graph.source(y, "Transpose")
    operands = left.inputs[0] if left else x, right.inputs[0] if right else y
    return graph.add("Gemm", *operands, transA=int(bool(left)), transB=int(bool(right)))


@_rule("convolution")
def _convolution(
    graph: Builder, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any
) -> str:
    stride, padding, dilation, transposed, output_padding, groups = settings
    return graph.add(
        "ConvTranspose" if transposed else "Conv",
        x,
        weight,
        *([] if bias is None else [bias]),
        strides=for_each_axis(stride, x),
        pads=2 * for_each_axis(padding, x),
        dilations=for_each_axis(dilation, x),
        group=groups,
        **({"output_padding": for_each_axis(output_padding, x)} if transposed else {}),
    )


@_rule("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    graph: Builder,
    out: tuple[Tensor, Tensor],
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    *_: bool,
) -> tuple[str, str]:
    if x.ndim != 2 + max(2, len(kernel)):
        raise NotImplementedError
    settings = (for_each_axis(v, x) for v in (kernel, stride or kernel, padding, dilation))
    kernel, stride, padding, dilation = settings
    # Releases of ONNX disagree on ceil_mode, so the ends are padded to fit where that is allowed.
    axes = zip(out[0].shape[2:], x.shape[2:], kernel, stride, padding, dilation, strict=True)
    ends = [max(0, (n - 1) * s + d * (k - 1) + 1 - side - p) for n, side, k, s, p, d in axes]
    is_allowed = all(end < k for end, k in zip(ends, kernel, strict=True))
    window = {
        "kernel_shape": kernel,
        "strides": stride,
        "pads": padding + (ends if is_allowed else padding),
        "dilations": dilation,
        "ceil_mode": int(not is_allowed),
    }
    # Finding the places is ten times slower, so it has a node of its own, which may go unused.
    values = graph.add("MaxPool", x, **window)
    places = graph.add_many(2, "MaxPool", x, **window)[1]
    # ONNX counts places from the start of the batch, and PyTorch from the start of each map.
    starts = torch.arange(0, x.numel(), x.shape[2:].numel())
    return values, graph.add("Sub", places, starts.view(*x.shape[:2], *[1] * (x.ndim - 2)))
