"""Runs a model's own `forward` on stand-ins for tensors, which write ONNX operators and note where bands must talk.

A clip (B, C, T, H, W) is held with its frames on the batch axis, as (T * B, C, H, W). Per-pixel work (norms and
activations) is not emitted where the model asks for it but carried along, `pending`, until a layer needs the result.
So bands exchange raw rows in the same round as their norm statistics, and only the raw tensor crosses a stage border.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from halovae.exporters.dims import COLUMNS, FULL, ROWS, Dim, Shape, dim, quotient
from halovae.exporters.graph import Graph, Node, Value, resized
from halovae.traits import Padding

# A stage that needs no exchange is still cut at this size, which bounds the memory of an engine's build.
STAGE_WEIGHT_BYTES = 400 * 2**20

_ONNX_PADDING = {"zeros": "constant", "reflect": "reflect", "replicate": "edge"}


@dataclass(frozen=True, eq=False)
class Traced:
    """Stands in for a tensor."""

    tracer: "Tracer"
    value: Value
    shape: Shape
    pending: tuple[Callable[[Value], Value], ...] = ()  # per-pixel steps, in the graph's wide type
    normalised: bool = False
    clamped: tuple[float, float] | None = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        flat = [item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg])]
        return next(arg for arg in flat if isinstance(arg, cls)).tracer.call(function, args, kwargs or {})

    def then(self, step: Callable[[Value], Value], **changes: Any) -> "Traced":
        return replace(self, pending=(*self.pending, step), **changes)

    @property
    def dtype(self) -> torch.dtype:
        return self.tracer.graph.dtype if self.pending else self.value.dtype

    def to(self, dtype: torch.dtype) -> Any:
        return self.tracer.call(Tensor.to, (self, dtype), {})

    def __getitem__(self, index: Any) -> Any:
        return self.tracer.call(Tensor.__getitem__, (self, index), {})

    def __add__(self, other: Any) -> Any:
        return self.tracer.call(torch.add, (self, other), {})

    def __sub__(self, other: Any) -> Any:
        return self.tracer.call(torch.sub, (self, other), {})

    def __mul__(self, other: Any) -> Any:
        return self.tracer.call(torch.mul, (self, other), {})


@dataclass
class Segment:
    """The operators of one stage, and the exchange that follows them."""

    nodes: list[Node]
    sliced: bool = False
    halos: list[tuple[Value, Value, bool, Padding]] = field(default_factory=list)
    moments: list[tuple[Value, Value]] = field(default_factory=list)
    gathers: list[tuple[Value, Value]] = field(default_factory=list)


@dataclass(frozen=True)
class Options:
    rewrites: frozenset[str]
    lowerings: Mapping[Any, Callable[..., Any]]
    axis: int = 2  # of (T * B, C, H, W), the one that bands divide
    banded: bool = True
    whole: bool = False  # never cut
    batch: Dim = 1
    streamed: bool = True


class Tracer:
    def __init__(self, model: nn.Module, graph: Graph, options: Options) -> None:
        self.graph, self.options = graph, options
        self.segments = [Segment(graph.nodes)]
        self.mask = Value(graph.wide, resized((1, 1, 1, 1), options.axis, 2))
        self._names = {module: name for name, module in model.named_modules()}

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        outer = self.graph.layer
        if isinstance(args[0], nn.Module):
            self.graph.layer = self._names[args[0]]
            if not args[1].pending and args[1].value.layer is None:
                args[1].value.layer = self.graph.layer
        if function in self.options.lowerings:
            result = self.options.lowerings[function](self, *args, **kwargs)
        elif hasattr(function, "__wrapped__"):  # a traceable layer that is made of other layers
            result = function.__wrapped__(*args, **kwargs)
        else:
            raise NotImplementedError(f"{function} has no lowering; add one to halovae.exporters.lowering")
        self.graph.layer = outer
        return result

    def clip(self, value: Value) -> Traced:
        """The clip that (T * B, C, H, W) holds."""
        batch = self.options.batch
        return Traced(self, value, (batch, value.shape[1], quotient(value.shape[0], batch), *value.shape[2:]))

    def tensor(self, value: Value) -> Traced:
        return Traced(self, value, value.shape)

    def frames(self, x: Value, start: int, stop: int) -> Value:
        return self.graph.slice(x, (0, start * self.options.batch, stop * self.options.batch))

    def count(self, x: Value) -> int:
        return quotient(x.shape[0], self.options.batch)

    def settle(self, x: Traced) -> Value:
        """The value of `x`, with its pending steps applied."""
        if x.pending and self.segments[-1].moments:
            self.cut()
        value = self.apply(x, x.value)
        if x.clamped is None:
            return value
        return self.graph.emit("Clip", [value, *(self.graph.constant(n, value.dtype) for n in x.clamped)], value.shape)

    def apply(self, x: Traced, pixels: Value) -> Value:
        """Run the pending steps of `x` on any of its raw pixels."""
        if not x.pending:
            return pixels
        pixels = self.graph.cast(pixels, self.graph.wide)
        for step in x.pending:
            pixels = step(pixels)
        return self.graph.cast(pixels, self.graph.dtype)

    def cut(self, sliced: bool = False) -> None:
        """End the stage; what has been asked of other bands arrives before the next one."""
        self.graph.nodes = []
        self.segments.append(Segment(self.graph.nodes, sliced))

    @contextmanager
    def sliced(self) -> Iterator[None]:
        """A stage of its own, for work whose output lines are independent of each other."""
        if self.options.banded:
            self.cut(sliced=True)
        yield
        if self.options.banded:
            self.cut()

    def cut_if_heavy(self) -> None:
        held = sum(value.weight.nbytes for node in self.graph.nodes for value in node.inputs if value.weight)
        if held > STAGE_WEIGHT_BYTES and not self.options.whole:
            self.cut()

    def merged(self, moments: Value) -> Value:
        """The frame's moments from the band's. Usable after the next cut."""
        if not self.options.banded:
            return moments
        self.segments[-1].moments.append((moments, Value(moments.dtype, moments.shape)))
        return self.segments[-1].moments[-1][1]

    def gathered(self, x: Value) -> Value:
        """The whole frames of `x`. Usable after the next cut."""
        if not self.options.banded:
            return x
        axis = self.options.axis
        lines = dim(x.shape[axis].subs((ROWS, COLUMNS)[axis - 2], FULL))
        self.segments[-1].gathers.append((x, Value(x.dtype, resized(x.shape, axis, lines))))
        return self.segments[-1].gathers[-1][1]

    def padded(self, x: Traced, margins: tuple[int, int], edge: Padding) -> tuple[Value, list[int]]:
        """`x` with its neighbours' lines and its padding, but for the zeros that are left to Conv's `pads`."""
        if margins == (0, 0):
            return self.settle(x), [0, 0, 0, 0]
        local = {2: margins, 3: margins}
        if self.options.banded:
            del local[self.options.axis]
            value = self._with_halo(x, bool(margins[0]), edge)
        else:
            value = self.settle(x)
        if edge != "zeros":
            return self.graph.pad(value, local, _ONNX_PADDING[edge]), [0, 0, 0, 0]
        return value, [local.get(axis, (0, 0))[side] for side in (0, 1) for axis in (2, 3)]

    def _with_halo(self, x: Traced, before: bool, edge: Padding) -> Value:
        graph, axis = self.graph, self.options.axis
        raw = Value(x.value.dtype, resized(x.value.shape, axis, 1 + before))
        self.segments[-1].halos.append((x.value, raw, before, edge))
        self.cut()
        body, halo = self.apply(x, x.value), self.apply(x, raw)
        if x.pending and edge == "zeros":  # the zeros outside the frame come after the norm, not before it
            halo = graph.binary("Mul", halo, graph.cast(graph.slice(self.mask, (axis, 1 - before, 2)), halo.dtype))
        *above, below = graph.split(halo, axis, 1 + before)
        return graph.concat([*above, body, below], axis)
