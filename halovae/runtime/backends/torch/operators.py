"""A stage's ONNX graph as a PyTorch module. It covers the operators that the exporter writes, as it writes them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx
from torch.nn import functional

from halovae.bundle.graphs import attributes_of
from halovae.errors import BackendError
from halovae.runtime.backends.torch.weights import read_tensor, torch_dtype


def cast(x: Tensor, to: torch.dtype) -> Tensor:
    return x.to(to)


def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


def identity(x: Tensor) -> Tensor:
    return x


def softmax(x: Tensor, axis: int) -> Tensor:
    return x.softmax(axis)


def transpose(x: Tensor, perm: Sequence[int]) -> Tensor:
    return x.permute(*perm)


def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    top, left, bottom, right = given["pads"]
    if (top, left) != (bottom, right):
        x, top, left = functional.pad(x, (left, right, top, bottom)), 0, 0
    return functional.conv2d(x, weight, bias, given["strides"], (top, left), groups=given["group"])


def depth_to_space(x: Tensor, blocksize: int) -> Tensor:
    count, channels, rows, columns = x.shape
    blocks = x.permute(0, 2, 3, 1).unflatten(3, (blocksize, blocksize, -1)).transpose(2, 3)
    return blocks.reshape(count, rows * blocksize, columns * blocksize, channels // blocksize**2).permute(0, 3, 1, 2)


def pad(x: Tensor, pads: Sequence[int], value: float = 0.0, *, mode: str) -> Tensor:
    pairs = [n for axis in reversed(range(x.ndim)) for n in (pads[axis], pads[x.ndim + axis])]
    if mode == "constant":
        return functional.pad(x, pairs, value=value)
    return functional.pad(x, pairs[:4], "replicate" if mode == "edge" else mode)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


def take(x: Tensor, starts: Sequence[int], stops: Sequence[int], axes: Sequence[int]) -> Tensor:
    index = [slice(None)] * x.ndim
    for start, stop, axis in zip(starts, stops, axes, strict=True):
        index[axis] = slice(start, stop)
    return x[tuple(index)]


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, tuple(shape)))


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.mean(list(axes), keepdim=True)


def resize(x: Tensor, _: None, scales: Sequence[float], **modes: str) -> Tensor:
    return functional.interpolate(x, scale_factor=tuple(scales[2:]))


def extent(x: Tensor, start: int, end: int) -> list[int]:
    return list(x.shape[start:end])


def join_sizes(*parts: Sequence[int]) -> list[int]:
    return [size for part in parts for size in part]


def combine_sizes(a: Sequence[int], b: Sequence[int], op: str) -> list[int]:
    return [a[0] + b[0] if op == "Add" else a[0] * b[0] if op == "Mul" else a[0] // b[0]]


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Max": torch.clamp_min,
    "MatMul": torch.matmul,
    "Clip": torch.clamp,
    "Cos": torch.cos,
    "Sin": torch.sin,
    "Sqrt": torch.sqrt,
    "Sigmoid": torch.sigmoid,
    "Reciprocal": torch.reciprocal,
    "Cast": cast,
    "Concat": concat,
    "Conv": conv,
    "DepthToSpace": depth_to_space,
    "Expand": expand,
    "Identity": identity,
    "Pad": pad,
    "ReduceMean": mean,
    "Reshape": reshape,
    "Resize": resize,  # in format 1
    "Shape": extent,
    "Slice": take,
    "Softmax": softmax,
    "Transpose": transpose,
}


def operator_for(node: ir.Node, on_sizes: bool) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function that computes a standard operator from its inputs, and its keyword arguments."""
    if on_sizes:
        return (join_sizes, {}) if node.op_type == "Concat" else (combine_sizes, {"op": node.op_type})
    if node.op_type not in _OPERATORS:
        raise BackendError(f"this halovae has no {node.op_type} operator; upgrade it")
    attributes = attributes_of(node)
    if node.op_type == "Cast":
        attributes = {"to": torch_dtype(ir.DataType(attributes["to"]))}
    return _OPERATORS[node.op_type], attributes


def is_python_value(constant: ir.TensorProtocol) -> bool:
    """Sizes become Python lists, and scalars become numbers."""
    return constant.dtype == ir.DataType.INT64 or not constant.shape


def translate(source: ir.Graph) -> tuple[fx.GraphModule, list[ir.TensorProtocol]]:
    """A module of (weights..., inputs...) that returns the outputs, and its weights.

    Stages that differ only in weights get the same code.
    """
    graph = fx.Graph()
    nodes = [node for node in source if node.op_type != "Constant"]
    values: dict[ir.Value | None, Any] = {None: None}
    sizes: set[ir.Value | None] = set()
    weights: list[ir.TensorProtocol] = []
    scales = {node.inputs[2] for node in nodes if node.op_type == "Resize"}
    for value in dict.fromkeys(value for node in nodes for value in node.inputs if value is not None):
        if (constant := ir.convenience.get_const_tensor(value)) is None:
            continue
        if constant.dtype == ir.DataType.INT64:
            sizes.add(value)
        if is_python_value(constant) or value in scales:
            values[value] = read_tensor(constant).tolist()
        else:
            values[value] = graph.placeholder(f"weight{len(weights)}")
            weights.append(constant)
    values |= {port: graph.placeholder(f"in{index}") for index, port in enumerate(source.inputs)}
    for node in nodes:
        on_sizes = node.inputs[0] in sizes
        if node.op_type == "Shape" or on_sizes:
            sizes.add(node.outputs[0])
        function, keywords = operator_for(node, on_sizes)
        values[node.outputs[0]] = graph.call_function(function, tuple(values[v] for v in node.inputs), keywords)
    graph.output([values[port] for port in source.outputs])
    return fx.GraphModule(torch.nn.Module(), graph), weights
