"""A graph of ONNX operators under construction, with a symbolic shape on every value."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from halovae.bundle.graphs import DATA_TYPES
from halovae.bundle.manifest import TensorSpec
from halovae.bundle.operators import Operator
from halovae.exporters.ir.dims import Dim, Shape, as_size, at_most, dim, quotient, terms, volume
from halovae.exporters.ir.weights import Weight, WeightStore

_END = 2**31 - 1  # "to the end" in a Slice


@dataclass(eq=False)
class Value:
    dtype: torch.dtype
    shape: Shape
    weight: Weight | None = None
    layer: str | None = None  # the eager layer that takes this value as its input

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(str(self.dtype).removeprefix("torch."), tuple(map(as_size, self.shape)))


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


@dataclass
class Graph:
    """Each method appends standard operators to `nodes`, and returns their result."""

    store: WeightStore
    dtype: torch.dtype
    batch: Dim = 1
    planar: bool = False  # the target holds frames channel by channel, and there is no batch between them
    nodes: list[Node] = field(default_factory=list)
    layer: str = ""
    source: Value | None = None  # the graph's input, where any size can be read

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
        output = Value(dtype or inputs[0].dtype, tuple(map(dim, shape)))
        self.nodes.append(Node(op, inputs, [output], attributes, self.layer))
        return output

    def producer(self, x: Value) -> Node | None:
        """The node that makes `x`, if it is in the stage at hand."""
        return next((node for node in reversed(self.nodes) if x in node.outputs), None)

    def constant(self, data: Tensor | float, dtype: torch.dtype | None = None) -> Value:
        tensor = data if isinstance(data, Tensor) else torch.tensor(data, dtype=torch.float64)
        dtype = dtype or self.dtype
        return Value(dtype, tuple(tensor.shape), self.store.add(tensor, dtype, self.layer))

    def ints(self, sizes: Sequence[Dim]) -> Value:
        """A vector of sizes, read at run time where they are symbolic."""
        if all(isinstance(dim(size), int) for size in sizes):
            return self.constant(torch.tensor([dim(size) for size in sizes]), torch.int64)
        return self.concat([self._size(dim(size)) for size in sizes], 0)

    def _size(self, size: Dim) -> Value:
        if isinstance(size, int):
            return self.ints([size])
        assert self.source is not None
        nearby = [value for node in reversed(self.nodes) for value in node.inputs]
        for value in (*nearby, self.source):
            if size in value.shape:
                return self._extent(value, value.shape.index(size))
        if size.is_Symbol:
            axis = next(i for i, extent in enumerate(self.source.shape) if size in terms(extent))
            factors, extent = terms(self.source.shape[axis]), self._extent(self.source, axis)
            if offset := factors.get(1):
                extent = self.binary("Add", extent, self.ints([-offset]))
            return self.binary("Div", extent, self.ints([factors[size]]))
        first, *rest = (size.base,) * size.exp if size.is_Pow else size.args
        result = self._size(dim(first))
        for operand in rest:
            result = self.binary("Add" if size.is_Add else "Mul", result, self._size(dim(operand)))
        return result

    def _extent(self, x: Value, axis: int) -> Value:
        return self.emit("Shape", [x], [1], torch.int64, start=axis, end=axis + 1)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype == dtype:
            return x
        return self.emit("Cast", [x], x.shape, dtype, to=int(DATA_TYPES[str(dtype).removeprefix("torch.")]))

    def zeros(self, shape: Shape, dtype: torch.dtype) -> Value:
        return self.emit("Expand", [self.constant(torch.zeros(1), dtype), self.ints(shape)], shape)

    def clamp(self, x: Value, low: float, high: float) -> Value:
        return self.emit("Clip", [x, self.constant(low, x.dtype), self.constant(high, x.dtype)], x.shape)

    def unary(self, op: str, x: Value, **attributes: Any) -> Value:
        return self.emit(op, [x], x.shape, **attributes)

    def binary(self, op: str, a: Value, b: Value | Tensor | float) -> Value:
        """With broadcasting, in the wider of the two types. A tensor or a number takes the type of `a`."""
        b = b if isinstance(b, Value) else self.constant(b, a.dtype)
        dtype = torch.promote_types(a.dtype, b.dtype)
        shape = [y if x == 1 else x for x, y in zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1)]
        return self.emit(op, [self.cast(a, dtype), self.cast(b, dtype)], shape[::-1])

    def mean(self, x: Value, *axes: int) -> Value:
        axes = tuple(axis % len(x.shape) for axis in axes)
        return self.emit("ReduceMean", [x, self.ints(axes)], [1 if i in axes else n for i, n in enumerate(x.shape)])

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        shape = tuple(map(dim, shape))
        assert volume(shape) == volume(x.shape), (x.shape, shape)
        if shape == x.shape:
            return x
        # 0 copies the input's size, and -1 takes the remainder: neither needs a Shape operator.
        target = [0 if not isinstance(n, int) and x.shape[i : i + 1] == (n,) else n for i, n in enumerate(shape)]
        symbolic = [i for i, n in enumerate(target) if not isinstance(n, int)]
        known = {n for node in self.nodes for value in node.inputs for n in value.shape} if len(symbolic) > 1 else ()
        if symbolic:
            target[min(symbolic, key=lambda i: target[i] in known)] = -1
        return self.emit("Reshape", [x, self.ints(target)], shape)

    def transpose(self, x: Value, *order: int) -> Value:
        if order == tuple(range(len(order))):
            return x
        return self.emit("Transpose", [x], [x.shape[i] for i in order], perm=order)

    def expand(self, x: Value, shape: Sequence[Dim]) -> Value:
        target = [1 if old == new else new for old, new in zip(x.shape, shape, strict=True)]
        return x if set(target) == {1} else self.emit("Expand", [x, self.ints(target)], shape)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        return self.emit("Concat", parts, resized(parts[0].shape, axis, sum(p.shape[axis] for p in parts)), axis=axis)

    def slice(self, x: Value, *ranges: tuple[int, Dim, Dim]) -> Value:
        """Keep [start, stop) of each (axis, start, stop)."""
        if len(ranges) == 1 and (inner := self._within_concat(x, *ranges[0])) is not None:
            return inner
        shape, bounds = x.shape, []
        for axis, start, stop in ranges:
            if dim(stop - start) != x.shape[axis]:
                shape = resized(shape, axis, stop - start)
                bounds.append((_bound(start, x.shape[axis]), _bound(stop, x.shape[axis]), axis % len(shape)))
        return self.emit("Slice", [x, *map(self.ints, zip(*bounds, strict=True))], shape) if bounds else x

    def _within_concat(self, x: Value, axis: int, start: Dim, stop: Dim) -> Value | None:
        """The slice made from the operands that this stage has just joined into `x`. That join may then be dead."""
        join = self.producer(x)
        if join is None or join.op != "Concat" or join.attributes["axis"] != axis or dim(stop - start) == x.shape[axis]:
            return None
        whole = []
        for part in join.inputs:
            length = part.shape[axis]
            if at_most(0, start) and at_most(stop, length):
                return self.slice(part, (axis, start, stop))
            if at_most(start, 0) and at_most(length, stop):
                whole.append(part)
            elif not (at_most(length, start) or at_most(stop, 0)):
                return None
            start, stop = start - length, stop - length
        return self.concat(whole, axis)

    def count(self, x: Value) -> int:
        """The frames in (frames * batch, C, H, W)."""
        return quotient(x.shape[0], self.batch)

    def frames(self, x: Value, start: int, stop: int) -> Value:
        return self.slice(x, (0, start * self.batch, stop * self.batch))

    def split(self, x: Value, axis: int, count: int) -> list[Value]:
        step = quotient(x.shape[axis], count)
        return [self.slice(x, (axis, i * step, (i + 1) * step)) for i in range(count)]

    def pad(self, x: Value, margins: dict[int, tuple[int, int]], mode: str, value: float = 0.0) -> Value:
        pairs = [margins.get(axis, (0, 0)) for axis in range(len(x.shape))]
        inputs = [x, self.ints([pair[side] for side in (0, 1) for pair in pairs])]
        inputs += [self.constant(value, x.dtype)] if mode == "constant" else []
        return self.emit("Pad", inputs, [n + sum(pair) for n, pair in zip(x.shape, pairs, strict=True)], mode=mode)

    def matmul(self, a: Value, b: Value) -> Value:
        return self.emit("MatMul", [a, b], [*a.shape[:-1], b.shape[-1]])

    def conv(
        self, x: Value, weight: Tensor, bias: Tensor | None, stride: int, pads: Sequence[int], groups: int = 1
    ) -> Value:
        """A 2D convolution. `pads` is zeros at the (top, left, bottom, right)."""
        size = [quotient(x.shape[2 + i] + pads[i] + pads[2 + i] - weight.shape[2 + i], stride) + 1 for i in (0, 1)]
        inputs = [x, self.constant(weight), *([] if bias is None else [self.constant(bias)])]
        attributes: dict[str, Any] = {
            "kernel_shape": tuple(weight.shape[2:]),
            "strides": (stride, stride),
            "pads": pads,
            "group": groups,
        }
        return self.emit("Conv", inputs, [x.shape[0], weight.shape[0], *size], **attributes)


def needed_nodes(nodes: Sequence[Node], wanted: Iterable[Value]) -> list[Node]:
    """Those of `nodes` that the wanted values depend on."""
    needed, kept = set(wanted), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def resized(shape: Shape, axis: int, size: Dim) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], dim(size), *shape[axis + 1 :])


def _bound(position: Dim, length: Dim) -> Dim:
    """A position as a constant where it can be one, counted from the start or from the end."""
    position, from_end = dim(position), dim(position - length)
    if isinstance(position, int) or not isinstance(from_end, int):
        return position
    return from_end or _END
