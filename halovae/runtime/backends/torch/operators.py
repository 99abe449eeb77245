"""Translates a stage's ONNX graph into a PyTorch module.

It covers the operators that the exporter writes, and only in the forms that it writes them. Each function here takes
an ONNX operator's inputs by position and its attributes by keyword, under ONNX's names but for `_KEYWORDS`.
"""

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


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def concat(*parts: Tensor, dim: int) -> Tensor:
    return torch.cat(parts, dim)


def identity(x: Tensor) -> Tensor:
    return x


def gather(x: Tensor, indices: Tensor, dim: int) -> Tensor:
    return x.index_select(dim, indices)


def conv(x: Tensor, filters: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    top, left, bottom, right = attributes["pads"]
    padding = (top, left)
    if padding != (bottom, right):  # conv2d pads only symmetrically
        x = functional.pad(x, (left, right, top, bottom))
        padding = (0, 0)
    dilation = attributes.get("dilations", 1)
    return functional.conv2d(x, filters, bias, attributes["strides"], padding, dilation, attributes["group"])


def depth_to_space(x: Tensor, blocksize: int) -> Tensor:
    count, channels, rows, columns = x.shape
    blocks = x.permute(0, 2, 3, 1).unflatten(3, (blocksize, blocksize, -1))  # (count, rows, columns, dy, dx, channels)
    blocks = blocks.transpose(2, 3)  # (count, rows, dy, columns, dx, channels)
    pixels = blocks.reshape(count, rows * blocksize, columns * blocksize, channels // blocksize**2)
    return pixels.permute(0, 3, 1, 2)


def pad(x: Tensor, pads: Sequence[int], value: float = 0.0, *, mode: str) -> Tensor:
    # ONNX lists the padding before each axis, and then after each. torch takes pairs, from the last axis backwards.
    before, after = pads[: x.ndim], pads[x.ndim :]
    pairs: list[int] = []
    for axis in reversed(range(x.ndim)):
        pairs += [before[axis], after[axis]]
    if mode == "constant":
        return functional.pad(x, pairs, value=value)
    columns_and_rows = pairs[:4]
    return functional.pad(x, columns_and_rows, "replicate" if mode == "edge" else mode)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshapes as ONNX does, where a size of 0 means that the axis keeps its size."""
    return x.reshape([x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)])


def take_slice(x: Tensor, starts: Sequence[int], stops: Sequence[int], axes: Sequence[int]) -> Tensor:
    index = [slice(None)] * x.ndim
    for start, stop, axis in zip(starts, stops, axes, strict=True):
        index[axis] = slice(start, stop)
    return x[tuple(index)]


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, tuple(shape)))


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.mean(list(axes), keepdim=True)


def total(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.sum(list(axes), keepdim=True)


def greatest(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.amax(list(axes), keepdim=True)


def place_of_greatest(x: Tensor, dim: int, keepdims: int) -> Tensor:
    return x.argmax(dim, bool(keepdims))


def resize(x: Tensor, region: None, scales: Sequence[float], **modes: str) -> Tensor:
    """Repeats the nearest pixel, which is the only mode that bundles use."""
    return functional.interpolate(x, scale_factor=tuple(scales[2:]))


def shape_of(x: Tensor, start: int, end: int) -> list[int]:
    return list(x.shape[start:end])


def join_sizes(*parts: Sequence[int]) -> list[int]:
    return [size for part in parts for size in part]


def combine_sizes(a: Sequence[int], b: Sequence[int], op: str) -> list[int]:
    """Computes Add, Mul or Div on two lists that each hold one size."""
    if op == "Add":
        return [a[0] + b[0]]
    if op == "Mul":
        return [a[0] * b[0]]
    return [a[0] // b[0]]


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Max": torch.clamp_min,
    "Min": torch.clamp_max,
    "MatMul": torch.matmul,
    "Clip": torch.clamp,
    "Cos": torch.cos,
    "Sin": torch.sin,
    "Sqrt": torch.sqrt,
    "Exp": torch.exp,
    "Log": torch.log,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "Relu": torch.relu,
    "LeakyRelu": functional.leaky_relu,
    "Gelu": functional.gelu,
    "Reciprocal": torch.reciprocal,
    "ArgMax": place_of_greatest,
    "Cast": cast,
    "Concat": concat,
    "Conv": conv,
    "DepthToSpace": depth_to_space,
    "Expand": expand,
    "Gather": gather,
    "Identity": identity,
    "Pad": pad,
    "ReduceMax": greatest,
    "ReduceMean": mean,
    "ReduceSum": total,
    "Reshape": reshape,
    "Resize": resize,  # only format 1 has it
    "Shape": shape_of,
    "Slice": take_slice,
    "Softmax": torch.softmax,
    "Transpose": torch.permute,
}
_KEYWORDS = {"alpha": "negative_slope", "axis": "dim", "perm": "dims"}  # torch's names for some of ONNX's attributes


def operator_for(node: ir.Node, on_sizes: bool) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Returns the function that computes a standard operator from its inputs, and its keyword arguments.

    `on_sizes` says that the inputs are sizes, which are Python lists and not tensors.
    """
    if on_sizes and node.op_type == "Concat":
        return join_sizes, {}
    if on_sizes:
        return combine_sizes, {"op": node.op_type}
    if node.op_type not in _OPERATORS:
        raise BackendError(f"this halovae has no {node.op_type} operator; upgrade it")
    attributes = {_KEYWORDS.get(name, name): value for name, value in attributes_of(node).items()}
    if node.op_type == "Cast":
        attributes = {"dtype": torch_dtype(ir.DataType(attributes["to"]))}
    return _OPERATORS[node.op_type], attributes


def is_python_value(constant: ir.TensorProtocol) -> bool:
    """Whether a constant is sizes, which become a Python list, or a scalar, which becomes a number."""
    return constant.dtype == ir.DataType.INT64 or not constant.shape


def translate(source: ir.Graph) -> tuple[fx.Graph, list[ir.TensorProtocol]]:
    """Returns a graph that takes (weights..., inputs...) and returns the outputs, and the weights to call it with.

    Since weights are arguments, stages that differ only in their weights get the same code.
    """
    graph = fx.Graph()
    nodes = [node for node in source if node.op_type != "Constant"]
    # Each ONNX value as an fx node or a Python value. An optional input that is left out is None on both sides.
    translated: dict[ir.Value | None, Any] = {None: None}
    size_values: set[ir.Value | None] = set()
    weights: list[ir.TensorProtocol] = []

    resize_scales = {node.inputs[2] for node in nodes if node.op_type == "Resize"}  # torch wants them as numbers
    for value in dict.fromkeys(value for node in nodes for value in node.inputs if value is not None):
        constant = ir.convenience.get_const_tensor(value)
        if constant is None:
            continue
        if constant.dtype == ir.DataType.INT64:
            size_values.add(value)
        if is_python_value(constant) or value in resize_scales:
            translated[value] = read_tensor(constant).tolist()
        else:
            translated[value] = graph.placeholder(f"weight{len(weights)}")
            weights.append(constant)
    for index, value in enumerate(source.inputs):
        translated[value] = graph.placeholder(f"in{index}")

    for node in nodes:
        output = node.outputs[0]
        on_sizes = node.inputs[0] in size_values
        if on_sizes or node.op_type == "Shape":
            size_values.add(output)
        function, keywords = operator_for(node, on_sizes)
        arguments = tuple(translated[value] for value in node.inputs)
        translated[output] = graph.call_function(function, arguments, keywords)
    graph.output([translated[value] for value in source.outputs])
    return graph, weights


def fuse(graph: fx.Graph) -> None:
    """Turns `x * sigmoid(x)` into SiLU, and `a + x * factor` into one multiply-add.

    Without a compiler, each operator is a pass over memory.
    """
    for node in graph.nodes:
        match node.target, node.args:
            case operator.mul, (x, gate) if _is_single_use(gate, torch.sigmoid) and gate.args[0] is x:
                node.target = functional.silu
                node.args = (x,)
            case operator.add, (fx.Node() as left, fx.Node() as right):
                if _is_single_use(right, operator.mul):
                    _make_multiply_add(node, product=right, addend=left)
                elif _is_single_use(left, operator.mul):
                    _make_multiply_add(node, product=left, addend=right)
    graph.eliminate_dead_code()


def _is_single_use(value: Any, function: Any) -> bool:
    """Whether `value` is the result of `function` and has one reader, so that it can merge into that reader."""
    return isinstance(value, fx.Node) and value.target is function and len(value.users) == 1


def _make_multiply_add(total: fx.Node, product: fx.Node, addend: fx.Node) -> None:
    # The addend has the sum's type, so torch widens the factors as it reads them, and they need no cast.
    x, factor = [_before_widening(argument) for argument in product.args]
    if isinstance(factor, fx.Node):
        total.target = torch.addcmul
        total.args = (addend, x, factor)
    else:  # a number
        total.target = torch.add
        total.args = (addend, x)
        total.kwargs = {"alpha": factor}


def _before_widening(value: Any) -> Any:
    """Returns the input of a cast to float32, and any other value as it is."""
    is_widened = isinstance(value, fx.Node) and value.target is cast and value.kwargs["dtype"] is torch.float32
    return value.args[0] if is_widened else value
