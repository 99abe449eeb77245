"""A stage's ONNX graph as a PyTorch module. It covers the operators that the exporter writes, as it writes them."""

import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import TensorProto
from torch import Tensor, fx
from torch.nn import functional

from halovae.errors import BackendError

_DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.INT64: torch.int64,
}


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


def join_sizes(*parts: Sequence[int], axis: int) -> list[int]:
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
    "Conv": conv,
    "DepthToSpace": depth_to_space,
    "Expand": expand,
    "Pad": pad,
    "ReduceMean": mean,
    "Reshape": reshape,
    "Resize": resize,
    "Shape": extent,
    "Slice": take,
}


def translate(path: Path) -> tuple[fx.GraphModule, list[Tensor]]:
    """A module of (weights..., inputs...) that returns the outputs, and its weights.

    Sizes become Python lists and scalars become numbers. Stages that differ only in weights get the same code.
    """
    source = onnx.load(path, load_external_data=False).graph
    graph = fx.Graph()
    values: dict[str, Any] = {"": None}
    sizes: set[str] = set()
    weights: list[Tensor] = []
    scales = {node.input[2] for node in source.node if node.op_type == "Resize"}
    for initializer in source.initializer:
        tensor = _read(initializer, path.parent)
        if tensor.dtype == torch.int64 or initializer.name in scales or tensor.ndim == 0:
            values[initializer.name] = tensor.tolist()
            sizes.update([initializer.name] * (tensor.dtype == torch.int64))
        else:
            values[initializer.name] = graph.placeholder(f"weight{len(weights)}")
            weights.append(tensor)
    values |= {port.name: graph.placeholder(port.name) for port in source.input}
    for node in source.node:
        on_sizes = node.input[0] in sizes
        if node.op_type == "Shape" or on_sizes:
            sizes.add(node.output[0])
        values[node.output[0]] = _emit(graph, node, [values[name] for name in node.input], on_sizes)
    graph.output([values[port.name] for port in source.output])
    return fx.GraphModule(torch.nn.Module(), graph), weights


def _emit(graph: fx.Graph, node: onnx.NodeProto, args: list[Any], on_sizes: bool) -> Any:
    given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    given = {name: value.decode() if isinstance(value, bytes) else value for name, value in given.items()}
    match node.op_type:
        case "Concat" if on_sizes:
            return graph.call_function(join_sizes, tuple(args), given)
        case op if on_sizes:
            return graph.call_function(combine_sizes, (*args, op))
        case "Identity":
            return args[0]
        case "Cast":
            return graph.call_method("to", (args[0], _DTYPES[given["to"]]))
        case "Concat":
            return graph.call_function(torch.cat, (args, given["axis"]))
        case "Transpose":
            return graph.call_method("permute", (args[0], given["perm"]))
        case "Softmax":
            return graph.call_method("softmax", (args[0], given["axis"]))
        case op if op in _OPERATORS:
            return graph.call_function(_OPERATORS[op], tuple(args), given)
    raise BackendError(f"the torch backend has no {node.op_type} operator; upgrade halovae")


def _read(initializer: TensorProto, folder: Path) -> Tensor:
    dtype, shape = _DTYPES[initializer.data_type], tuple(initializer.dims)
    if initializer.data_location != TensorProto.EXTERNAL:
        return torch.frombuffer(bytearray(initializer.raw_data), dtype=dtype).view(shape)
    location = next(entry.value for entry in initializer.external_data if entry.key == "location")
    return torch.from_file(str(folder / location), size=torch.Size(shape).numel(), dtype=dtype).view(shape)
