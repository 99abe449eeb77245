"""A graph of ONNX operators under construction, with a symbolic shape on every value."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halovae.bundle.dtypes import dtype_name
from halovae.bundle.graphs import DATA_TYPES
from halovae.bundle.manifest import TensorSpec
from halovae.bundle.operators import Operator
from halovae.exporters.ir.dims import Dim, Shape, as_size, at_most, dim, quotient, resized, terms, volume
from halovae.exporters.ir.weights import InlineStore, Weight, WeightStore
from halovae.models.nn.layers import NO_MARGINS, Margins

# These numbers have special meanings in ONNX's Slice and Reshape.
_TO_THE_END = 2**31 - 1
_COPY_SIZE = 0
_INFER_SIZE = -1


@dataclass(eq=False)
class Value:
    dtype: torch.dtype
    shape: Shape
    weight: Weight | None = None  # if it is a constant
    layer: str | None = None  # the eager layer that takes this value as its input

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(dtype_name(self.dtype), tuple(as_size(size) for size in self.shape))


@dataclass(eq=False)
class Node:
    """A standard operator, which has one output; or a fused one, which has an `operator` and a `body`."""

    op: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    attributes: dict[str, Any]
    layer: str  # the eager layer that it computes part of
    operator: Operator | None = None
    body: "Body | None" = None

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def named_inputs(self) -> dict[str, Value]:
        return {} if self.body is None else dict(zip(self.body.inputs, self.inputs, strict=True))

    @property
    def named_outputs(self) -> dict[str, Value]:
        return {} if self.body is None else dict(zip(self.body.outputs, self.outputs, strict=True))


@dataclass(frozen=True, eq=False)
class Body:
    """The definition of a fused operator in standard ones."""

    inputs: dict[str, Value]
    nodes: list[Node]
    outputs: dict[str, Value]


class AxisRange(NamedTuple):
    """The positions from `start` up to, but not including, `stop` along an axis."""

    axis: int
    start: Dim
    stop: Dim

    @property
    def length(self) -> Dim:
        return dim(self.stop - self.start)


@dataclass
class Graph:
    """Builds a list of nodes. Most methods append standard operators to `nodes`, and return their result."""

    store: WeightStore | InlineStore
    dtype: torch.dtype
    batch: Dim = 1
    planar: bool = False  # the target holds frames channel by channel, and there is no batch between them
    nodes: list[Node] = field(default_factory=list)
    layer: str = ""  # the eager layer that is being lowered
    source: Value | None = None  # the graph's input, from whose shape any size can be read at run time

    @property
    def wide(self) -> torch.dtype:
        """The type of statistics and of sums."""
        return torch.promote_types(self.dtype, torch.float32)

    def emit(
        self,
        op: str,
        inputs: Sequence[Value],
        shape: Sequence[Dim],
        dtype: torch.dtype | None = None,
        **attributes: Any,
    ) -> Value:
        """Appends an operator whose result has this shape, and by default the type of its first input."""
        output = Value(dtype or inputs[0].dtype, tuple(dim(size) for size in shape))
        self.nodes.append(Node(op, inputs, [output], attributes, self.layer))
        return output

    def producer(self, x: Value) -> Node | None:
        """Returns the node that makes `x`, if that node is in the current stage."""
        return next((node for node in reversed(self.nodes) if x in node.outputs), None)

    def constant(self, data: Tensor | float, dtype: torch.dtype | None = None) -> Value:
        tensor = data if isinstance(data, Tensor) else torch.tensor(data, dtype=torch.float64)
        dtype = dtype or self.dtype
        return Value(dtype, tuple(tensor.shape), self.store.add(tensor, dtype, self.layer))

    def ints(self, sizes: Sequence[Dim]) -> Value:
        """Returns a vector of sizes. The symbolic ones are computed at run time."""
        sizes = [dim(size) for size in sizes]
        if all(isinstance(size, int) for size in sizes):
            return self.constant(torch.tensor(sizes), torch.int64)
        return self.concat([self._size(size) for size in sizes], axis=0)

    def _size(self, size: Dim) -> Value:
        """Returns a vector that holds one size: read from a tensor that has it, or else computed from its symbols."""
        if isinstance(size, int):
            return self.ints([size])
        assert self.source is not None
        # A value that this stage reads anyway is better than the source, which would become one more input of it.
        recent = [value for node in reversed(self.nodes) for value in node.inputs]
        for value in (*recent, self.source):
            if size in value.shape:
                return self._extent(value, value.shape.index(size))
        if size.is_Symbol:
            return self._symbol(size, self.source)
        operands = [size.base] * size.exp if size.is_Pow else size.args
        op = "Add" if size.is_Add else "Mul"
        result = self._size(dim(operands[0]))
        for operand in operands[1:]:
            result = self.binary(op, result, self._size(dim(operand)))
        return result

    def _symbol(self, symbol: Dim, source: Value) -> Value:
        """Returns a symbol's value, solved from the axis of `source` whose length is `factor * symbol + offset`."""
        axis = next(axis for axis, length in enumerate(source.shape) if symbol in terms(length))
        coefficients = terms(source.shape[axis])
        factor, offset = coefficients[symbol], coefficients.get(1, 0)
        extent = self._extent(source, axis)
        if offset != 0:
            extent = self.binary("Add", extent, self.ints([-offset]))
        return self.binary("Div", extent, self.ints([factor]))

    def _extent(self, x: Value, axis: int) -> Value:
        return self.emit("Shape", [x], shape=[1], dtype=torch.int64, start=axis, end=axis + 1)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype == dtype:
            return x
        return self.emit("Cast", [x], x.shape, dtype, to=int(DATA_TYPES[dtype_name(dtype)]))

    def zeros(self, shape: Shape, dtype: torch.dtype) -> Value:
        return self.emit("Expand", [self.constant(torch.zeros(1), dtype), self.ints(shape)], shape)

    def clamp(self, x: Value, low: float, high: float) -> Value:
        return self.emit("Clip", [x, self.constant(low, x.dtype), self.constant(high, x.dtype)], x.shape)

    def unary(self, op: str, x: Value, **attributes: Any) -> Value:
        return self.emit(op, [x], x.shape, **attributes)

    def binary(self, op: str, a: Value, b: Value | Tensor | float) -> Value:
        """Applies `op` with broadcasting, in the wider of the two types. A tensor or a number takes the type of `a`."""
        if not isinstance(b, Value):
            b = self.constant(b, a.dtype)
        dtype = torch.promote_types(a.dtype, b.dtype)
        return self.emit(op, [self.cast(a, dtype), self.cast(b, dtype)], _broadcast(a.shape, b.shape))

    def mean(self, x: Value, axes: Sequence[int]) -> Value:
        return self.reduce("ReduceMean", x, axes)

    def reduce(self, op: str, x: Value, axes: Sequence[int]) -> Value:
        """Reduces `axes`, which stay in the shape with length 1."""
        axes = [axis % len(x.shape) for axis in axes]
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return self.emit(op, [x, self.ints(axes)], shape)

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        shape = tuple(dim(size) for size in shape)
        if volume(shape) != volume(x.shape):
            raise ValueError(f"a tensor of shape {x.shape} cannot take the shape {shape}, which has another size")
        if shape == x.shape:
            return x
        # A symbolic size needs no operators of its own if Reshape can copy it from the input, or infer it.
        target = list(shape)
        for axis, (old, new) in enumerate(zip(x.shape, shape, strict=False)):
            if old == new and not isinstance(new, int):
                target[axis] = _COPY_SIZE
        not_copied = [axis for axis, size in enumerate(target) if not isinstance(size, int)]
        if not_copied:
            target[self._axis_to_infer(shape, not_copied)] = _INFER_SIZE
        return self.emit("Reshape", [x, self.ints(target)], shape)

    def _axis_to_infer(self, shape: Shape, candidates: Sequence[int]) -> int:
        """Chooses the one size that Reshape infers: if possible, one that no tensor at hand has."""
        if len(candidates) > 1:
            readable = {size for node in self.nodes for value in node.inputs for size in value.shape}
            for axis in candidates:
                if shape[axis] not in readable:
                    return axis
        return candidates[0]

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        return self.emit("Transpose", [x], [x.shape[axis] for axis in order], perm=tuple(order))

    def channels_to_last(self, frames: Value) -> Value:
        """Turns (count, C, H, W) into (count, H, W, C)."""
        return self.transpose(frames, (0, 2, 3, 1))

    def channels_from_last(self, pixels: Value) -> Value:
        """Turns (count, H, W, C) into (count, C, H, W)."""
        return self.transpose(pixels, (0, 3, 1, 2))

    def expand(self, x: Value, shape: Sequence[Dim]) -> Value:
        # Expand broadcasts, so a 1 keeps a size as it is, and saves computing it.
        target = [1 if old == new else new for old, new in zip(x.shape, shape, strict=True)]
        if all(size == 1 for size in target):
            return x
        return self.emit("Expand", [x, self.ints(target)], shape)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        length = sum(part.shape[axis] for part in parts)
        return self.emit("Concat", parts, resized(parts[0].shape, axis, length), axis=axis)

    def slice(self, x: Value, *ranges: AxisRange) -> Value:
        narrowing = [wanted for wanted in ranges if wanted.length != x.shape[wanted.axis]]
        if not narrowing:
            return x
        if len(ranges) == 1 and (shortcut := self._slice_before_concat(x, ranges[0])) is not None:
            return shortcut
        shape = x.shape
        for wanted in narrowing:
            shape = resized(shape, wanted.axis, wanted.length)
        starts = self.ints([_slice_bound(wanted.start, x.shape[wanted.axis]) for wanted in narrowing])
        stops = self.ints([_slice_bound(wanted.stop, x.shape[wanted.axis]) for wanted in narrowing])
        axes = self.ints([wanted.axis % len(shape) for wanted in narrowing])
        return self.emit("Slice", [x, starts, stops, axes], shape)

    def _slice_before_concat(self, x: Value, wanted: AxisRange) -> Value | None:
        """Takes a slice from the parts that this stage has joined into `x`, so that the join may be dropped.

        Returns None unless the range lies within one part, or covers some parts exactly.
        """
        axis, start, stop = wanted
        join = self.producer(x)
        if join is None or join.op != "Concat" or join.attributes["axis"] != axis:
            return None
        covered = []
        for part in join.inputs:  # `start` and `stop` count from the start of this part
            length = part.shape[axis]
            if at_most(0, start) and at_most(stop, length):
                return self.slice(part, AxisRange(axis, start, stop))
            is_covered = at_most(start, 0) and at_most(length, stop)
            is_outside = at_most(length, start) or at_most(stop, 0)
            if is_covered:
                covered.append(part)
            elif not is_outside:
                return None
            start, stop = start - length, stop - length
        return self.concat(covered, axis)

    def frame_count(self, x: Value) -> int:
        """Returns the number of frames in (frames * batch, C, H, W)."""
        return quotient(x.shape[0], self.batch)

    def slice_frames(self, x: Value, start: int, stop: int) -> Value:
        return self.slice(x, AxisRange(axis=0, start=start * self.batch, stop=stop * self.batch))

    def each_frame(self, x: Value) -> Iterator[Value]:
        for index in range(self.frame_count(x)):
            yield self.slice_frames(x, index, index + 1)

    def split(self, x: Value, axis: int, count: int) -> list[Value]:
        """Divides `x` into `count` equal parts."""
        length = quotient(x.shape[axis], count)
        return [self.slice(x, AxisRange(axis, index * length, (index + 1) * length)) for index in range(count)]

    def pad(self, x: Value, margins: Mapping[int, tuple[int, int]], mode: str, fill: float = 0.0) -> Value:
        """Pads in one of ONNX's modes. `margins` maps an axis to the lines that are added before and after."""
        rank = len(x.shape)
        befores, afters, shape = [0] * rank, [0] * rank, list(x.shape)
        for axis, (before, after) in margins.items():
            befores[axis], afters[axis] = before, after
            shape[axis] += before + after
        inputs = [x, self.ints(befores + afters)]
        if mode == "constant":
            inputs.append(self.constant(fill, x.dtype))
        return self.emit("Pad", inputs, shape, mode=mode)

    def matmul(self, a: Value, b: Value) -> Value:
        return self.emit("MatMul", [a, b], [*a.shape[:-1], b.shape[-1]])

    def conv(
        self,
        x: Value,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        stride: int = 1,
        pads: Margins = NO_MARGINS,
        groups: int = 1,
        dilation: int = 1,
    ) -> Value:
        """Applies a 2D convolution, in the type of `x`."""
        frames, _, rows, columns = x.shape
        channels, _, filter_rows, filter_columns = weight.shape
        rows = _positions(pads.top + rows + pads.bottom, dilation * (filter_rows - 1) + 1, stride)
        columns = _positions(pads.left + columns + pads.right, dilation * (filter_columns - 1) + 1, stride)
        inputs = [x, self.constant(weight, x.dtype)]
        if bias is not None:
            inputs.append(self.constant(bias, x.dtype))
        window = {"kernel_shape": (filter_rows, filter_columns), "strides": (stride, stride), "pads": tuple(pads)}
        if dilation != 1:
            window["dilations"] = (dilation, dilation)
        return self.emit("Conv", inputs, [frames, channels, rows, columns], x.dtype, **window, group=groups)


def needed_nodes(nodes: Sequence[Node], wanted: Iterable[Value]) -> list[Node]:
    """Returns those of `nodes` that the wanted values depend on, in their order."""
    needed = set(wanted)
    kept = []
    for node in reversed(nodes):
        if any(value in needed for value in node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def _positions(length: Dim, size: int, stride: int) -> Dim:
    """Returns how many places a filter has along an axis. With a stride, it may never reach the last line."""
    room = dim(length - size)
    unread = terms(room).get(1, 0) % stride
    return quotient(dim(room - unread), stride) + 1


def _broadcast(a: Shape, b: Shape) -> Shape:
    pairs_from_the_end = zip_longest(reversed(a), reversed(b), fillvalue=1)
    sizes = [size_b if size_a == 1 else size_a for size_a, size_b in pairs_from_the_end]
    return tuple(reversed(sizes))


def _slice_bound(position: Dim, length: Dim) -> Dim:
    """Returns a position as a constant if it can be one, counted from the start or from the end of its axis."""
    position = dim(position)
    from_end = dim(position - length)
    if isinstance(position, int) or not isinstance(from_end, int):
        return position
    return _TO_THE_END if from_end == 0 else from_end
