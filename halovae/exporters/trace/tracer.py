"""Runs a model's own `forward` on stand-ins for tensors, which write operators and note where bands must talk.

A clip (B, C, T, H, W) is held with its frames on the batch axis, as (T * B, C, H, W). Steps on single pixels (a norm,
an activation, a clamp) are not emitted where the model asks for them. They are `pending` until a layer needs their
result, and then become part of that layer's Prologue. So bands exchange raw rows in the same round as their norm
statistics, and only the raw tensor crosses a stage border.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from msgspec import structs
from torch import Tensor, nn

from halovae.bundle.operators import Prologue
from halovae.bundle.traits import Padding
from halovae.exporters.ir.arithmetic import identity, silu
from halovae.exporters.ir.dims import COLUMNS, FULL, ROWS, Dim, Shape, dim, quotient
from halovae.exporters.ir.fused import emit_fused
from halovae.exporters.ir.graph import Graph, Node, Value, resized

# A stage that needs no exchange is still cut at this size, which bounds the memory of an engine's build.
STAGE_WEIGHT_BYTES = 400 * 2**20

NOTHING = Prologue()
_STEPS = ("norm", "activation", "clamp", "ones")  # in the order in which a Prologue takes them


@dataclass(frozen=True, eq=False)
class Traced:
    """Stands in for a tensor: `value`, after the steps that are `pending`."""

    tracer: "Tracer"
    value: Value
    shape: Shape
    pending: Prologue = NOTHING
    pending_inputs: Mapping[str, Value] = field(default_factory=dict)  # what those steps read besides `value`

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        flat = [item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg])]
        return next(arg for arg in flat if isinstance(arg, cls)).tracer.call(function, args, kwargs or {})

    def then(self, inputs: Mapping[str, Value] | None = None, **fields: Any) -> "Traced":
        """This tensor after one more step, given as fields of a Prologue. Steps that it may not pass are run first."""
        earliest = next((index for index, step in enumerate(_STEPS) if step in fields), len(_STEPS))
        in_the_way = any(getattr(self.pending, step) != getattr(NOTHING, step) for step in _STEPS[earliest:])
        x = Traced(self.tracer, self.tracer.settle(self), self.shape) if in_the_way else self
        return replace(
            x, pending=structs.replace(x.pending, **fields), pending_inputs={**x.pending_inputs, **(inputs or {})}
        )

    @property
    def is_clip(self) -> bool:
        return len(self.shape) == 5

    @property
    def dtype(self) -> torch.dtype:
        return self.tracer.graph.dtype if self.is_clip and self.pending != NOTHING else self.value.dtype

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
    chunked: bool = True  # a clip comes a few frames at a time


class Tracer:
    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph, self.options = graph, options
        self.segments = [Segment(graph.nodes)]
        self.mask = Value(graph.wide, resized((1, 1, 1, 1), options.axis, 2))

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if isinstance(args[0], nn.Module) and args[1].pending == NOTHING and args[1].value.layer is None:
            args[1].value.layer = self.graph.layer
        if function in self.options.lowerings:
            return self.options.lowerings[function](self, *args, **kwargs)
        if hasattr(function, "__wrapped__"):  # a traceable layer that is made of other layers
            return function.__wrapped__(*args, **kwargs)
        raise NotImplementedError(f"{function.__name__} has no lowering; add one to halovae.exporters.lowerings.table")

    def clip(self, value: Value) -> Traced:
        """The clip that (T * B, C, H, W) holds."""
        batch = self.graph.batch
        return Traced(self, value, (batch, value.shape[1], quotient(value.shape[0], batch), *value.shape[2:]))

    def tensor(self, value: Value) -> Traced:
        return Traced(self, value, value.shape)

    def check_local(self, extent: Dim, action: str) -> None:
        """Refuse an action that needs all of an axis, if `extent` counts only the lines of one band."""
        if self.options.banded and self._band_lines in getattr(extent, "free_symbols", ()):
            lines = "rows" if self.options.axis == 2 else "columns"
            raise NotImplementedError(
                f"it {action} {lines}, and a band holds only some of them; export with --whole, or with another --axis"
            )

    @property
    def _band_lines(self) -> Dim:
        return ROWS if self.options.axis == 2 else COLUMNS

    def settle(self, x: Traced) -> Value:
        """The value of `x`, with its pending steps applied."""
        if x.pending == NOTHING:
            return x.value
        if x.is_clip:
            count = self.graph.count(x.value)
            return self.prologue(x, operands=((count, 1),), mix=identity(count))["operand0"]
        value = self.graph.cast(x.value, self.graph.wide)
        if x.pending.activation == "silu":
            value = silu(self.graph, value)
        if x.pending.clamp:
            value = self.graph.clamp(value, *x.pending.clamp)
        return self.graph.cast(value, x.value.dtype)

    def prologue(self, x: Traced, past: Value | None = None, **fields: Any) -> dict[str, Value]:
        """Emit the pending steps of a clip, as a Prologue with these further fields."""
        if any(merged is x.pending_inputs.get("moments") for _, merged in self.segments[-1].moments):
            self.cut()
        operator = structs.replace(x.pending, frames=self.graph.count(x.value), **fields)
        return emit_fused(self.graph, operator, x=x.value, **x.pending_inputs, past=past)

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
            self.cut_if_heavy()
            return moments
        self.segments[-1].moments.append((moments, Value(moments.dtype, moments.shape)))
        return self.segments[-1].moments[-1][1]

    def gathered(self, x: Value) -> Value:
        """The whole frames of `x`. Usable after the next cut."""
        if not self.options.banded:
            return x
        axis = self.options.axis
        lines = dim(x.shape[axis].subs(self._band_lines, FULL))
        self.segments[-1].gathers.append((x, Value(x.dtype, resized(x.shape, axis, lines))))
        return self.segments[-1].gathers[-1][1]

    def padded(self, x: Traced, margins: tuple[int, int], edge: Padding) -> tuple[Traced, list[int]]:
        """`x` with its neighbours' lines and its padding pending, and the zeros that are left to Conv's `pads`."""
        if margins == (0, 0):
            return x, [0, 0, 0, 0]
        before, after = margins
        axis = self.options.axis if self.options.banded else 0
        # cuDNN pads only with zeros, and only with as many on both sides.
        left_to_conv = [edge == "zeros" and before == after and other != axis for other in (2, 3)]
        pads = [margin if by_conv else 0 for margin in margins for by_conv in left_to_conv]
        own = tuple(0 if by_conv else margin for margin in margins for by_conv in left_to_conv)
        inputs = {}
        if axis:
            inputs["halo"] = Value(x.value.dtype, resized(x.value.shape, axis, before + after))
            self.segments[-1].halos.append((x.value, inputs["halo"], bool(before), edge))
            self.cut()
            if x.pending != NOTHING and edge == "zeros":  # the zeros outside the frame come after the pending steps
                inputs["mask"] = self.mask
        return x.then(inputs, margins=own, halo_axis=axis, edge=edge), pads
