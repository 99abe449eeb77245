"""Runs a model's own `forward` on stand-ins for tensors, which emit operators and note where bands must talk.

A tensor of five axes, (B, C, T, H, W), holds "frames". The graph stores it as (T * B, C, H, W), so that every
convolution is 2D. Any other tensor holds "tokens", and is stored as the model shapes it.

Steps on single pixels (a norm, an activation, a clamp) are not emitted where the model asks for them. They are
`pending` until a layer needs their result, and then become part of that layer's Prologue. So bands exchange raw rows in
the same round as their norm statistics, and only the raw tensor crosses from one stage to the next.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, partialmethod
from typing import Any

import torch
from msgspec import structs
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from halovae.bundle.manifest import NumberName, Period, is_thin_halo
from halovae.bundle.operators import Prologue
from halovae.bundle.traits import Padding
from halovae.errors import FAMILY_GUIDE
from halovae.exporters.ir.arithmetic import activated, identity
from halovae.exporters.ir.dims import COLUMNS, FRAMES_SO_FAR, FULL, ROWS, Dim, Shape, dim, resized
from halovae.exporters.ir.fused import emit_fused
from halovae.exporters.ir.graph import Graph, Node, Value
from halovae.models.nn import ops
from halovae.models.nn.layers import NO_MARGINS, Margins

# A stage that needs no exchange still ends once its weights pass this size, which bounds the memory of its build.
STAGE_WEIGHT_BYTES = 400 * 2**20

# These are axes of (T * B, C, H, W).
ROW_AXIS = 2
COLUMN_AXIS = 3

_MAY_GIVE_VIEWS = (Tensor.__getitem__, Tensor.to, ops.rearrange, ops.repeat, ops.average, ops.drop_frames, ops.widen)
_NO_STEPS = Prologue()
_STEP_ORDER = ("norm", "activation", "clamp", "ones")  # fields of a Prologue, in the order in which it applies them


@dataclass(frozen=True, eq=False)
class Traced:
    """Stands in for the tensor that `value` becomes after the steps that are `pending`."""

    tracer: "Tracer"
    value: Value
    shape: Shape  # as the model sees it
    pending: Prologue = _NO_STEPS
    pending_inputs: Mapping[str, Value] = field(default_factory=dict)  # what those steps read besides `value`

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return stand_ins(args)[0].tracer.watched_call(function, args, {} if kwargs is None else kwargs)

    def then(self, inputs: Mapping[str, Value] | None = None, **fields: Any) -> "Traced":
        """Returns this tensor with one more step pending, which is given as fields and inputs of a Prologue."""
        x = self
        if not self._can_take(fields):
            x = Traced(self.tracer, self.tracer.apply_pending(self), self.shape)
        pending_inputs = {**x.pending_inputs, **(inputs or {})}
        return replace(x, pending=structs.replace(x.pending, **fields), pending_inputs=pending_inputs)

    def _can_take(self, fields: Mapping[str, Any]) -> bool:
        """Returns whether a Prologue would apply the step in `fields` after all those that are pending."""
        for index, step in enumerate(_STEP_ORDER):
            if step in fields:
                same_or_later = _STEP_ORDER[index:]
                return all(getattr(self.pending, other) == getattr(_NO_STEPS, other) for other in same_or_later)
        return True

    @property
    def has_pending(self) -> bool:
        return self.pending != _NO_STEPS

    @property
    def holds_frames(self) -> bool:
        return len(self.shape) == 5

    @property
    def frame_count(self) -> int:
        return self.shape[2]

    @property
    def dtype(self) -> torch.dtype:
        if self.holds_frames and self.has_pending:  # a Prologue's result has the graph's type
            return self.tracer.graph.dtype
        return self.value.dtype

    def __getattr__(self, name: str) -> Any:
        """Offers each method of a tensor that has a lowering, such as `tanh`."""
        method = getattr(Tensor, name, None)
        if name.startswith("_") or method not in self.tracer.options.lowerings.functions:
            raise AttributeError(f"a tensor's `{name}` has no lowering")
        return partial(self._call, method)

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.watched_call(function, (self, *args), kwargs)

    def _call_reversed(self, function: Any, other: Any) -> Any:
        return self.tracer.watched_call(function, (other, self), {})

    def _call_in_place(self, function: Any, other: Any) -> Any:
        return self.tracer.watched_call(function, (self, other), {"inplace": True})

    __getitem__ = partialmethod(_call, Tensor.__getitem__)
    __neg__ = partialmethod(_call, torch.neg)
    __add__ = partialmethod(_call, torch.add)
    __sub__ = partialmethod(_call, torch.sub)
    __mul__ = partialmethod(_call, torch.mul)
    __truediv__ = partialmethod(_call, torch.div)
    __iadd__ = partialmethod(_call_in_place, torch.add)
    __isub__ = partialmethod(_call_in_place, torch.sub)
    __imul__ = partialmethod(_call_in_place, torch.mul)
    __itruediv__ = partialmethod(_call_in_place, torch.div)
    __radd__ = partialmethod(_call_reversed, torch.add)
    __rsub__ = partialmethod(_call_reversed, torch.sub)
    __rmul__ = partialmethod(_call_reversed, torch.mul)
    __rtruediv__ = partialmethod(_call_reversed, torch.div)


def stand_ins(args: Sequence[Any]) -> list[Traced]:
    """Returns the stand-ins among a call's arguments."""
    return [leaf for leaf in tree_leaves(args) if isinstance(leaf, Traced)]  # torch.cat takes its tensors in a list


@dataclass(frozen=True)
class Lowerings:
    """What a model's calls become, under one choice of rewrites."""

    functions: Mapping[Any, Callable[..., Any]]  # for each function, one that takes the tracer and the same arguments
    filter: Callable[..., Any]  # lowers a filter over frames, given as a `Site`


@dataclass(frozen=True)
class TraceOptions:
    lowerings: Lowerings
    band_axis: int = ROW_AXIS
    banded: bool = True  # a frame may be divided into bands
    uncut: bool = False  # everything goes into one stage
    chunked: bool = True  # a clip comes a few frames at a time
    batched_stills: bool = False  # the first chunk takes a batch, even if the later ones do not
    long_chunks: tuple[int, ...] = ()  # further steady chunks are traced, of this many latent frames each


@dataclass(frozen=True)
class Exchanged:
    """In an exchange, each band offers its `source`, and receives `target` for its next stage."""

    source: Value
    target: Value


@dataclass(frozen=True)
class ExchangedHalo(Exchanged):
    before: int  # the halo's lines before the band
    after: int
    edge: Padding  # what stands in for a line outside the frame


@dataclass(eq=False)
class TracedStage:
    """The operators of one stage, and the exchange that follows them."""

    nodes: list[Node]
    sliced: bool = False  # its lines are independent, so a band may go through it in slices
    halos: list[ExchangedHalo] = field(default_factory=list)
    moments: list[Exchanged] = field(default_factory=list)
    sums: list[Exchanged] = field(default_factory=list)
    gathers: list[Exchanged] = field(default_factory=list)
    appends: list[Exchanged] = field(default_factory=list)  # each source is the target of one of `gathers`
    period: Period | None = None  # in a delay line, the chunks that need the stage

    @property
    def exchanged(self) -> list[Exchanged]:
        return [*self.halos, *self.moments, *self.sums, *self.gathers]

    def reads(self, value: Value) -> bool:
        return any(value in node.inputs for node in self.nodes)

    def makes(self, value: Value) -> bool:
        return any(value in node.outputs for node in self.nodes)


class Tracer:
    """Turns the calls that are made on its stand-ins into the stages of one chunk, of `latent_frames` latent frames.

    It does not care who makes them: each reaches `watched_call`, which looks up its lowering.
    """

    def __init__(self, graph: Graph, options: TraceOptions, latent_frames: int = 1) -> None:
        self.graph = graph
        self.options = options
        self.latent_frames = latent_frames
        self.numbers: dict[NumberName, Value] = {}
        self.stores: dict[str, Value] = {}
        self.stages = [TracedStage(graph.nodes)]
        self._band_lines = ROWS if options.band_axis == ROW_AXIS else COLUMNS
        # An input with an entry for the line before a band and for the one after it: 1 inside the frame, 0 outside.
        self.mask = Value(graph.wide, resized((1, 1, 1, 1), options.band_axis, 2))
        self._bases: dict[Traced, Traced] = {}  # of each view: the tensor whose memory it would share
        self._overwritten: set[Traced] = set()  # the bases whose memory has been changed in place

    def watched_call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Makes a model's call, and keeps track of which of its tensors would share memory."""
        for x in stand_ins([*args, *kwargs.values()]):
            self.check_unchanged(x)
        result = self.call(function, args, {name: value for name, value in kwargs.items() if name != "inplace"})
        if function not in self.options.lowerings.functions:  # it is made of calls that were watched themselves
            return result
        if isinstance(result, tuple):  # a convolution's state may be the stand-in for its input, but is a copy
            return tuple(replace(item) if isinstance(item, Traced) else item for item in result)
        result = replace(result)
        if kwargs.get("inplace"):  # from now on, only `result` shows what that memory holds
            self._overwritten.add(self._bases.get(args[0], args[0]))
        elif function in _MAY_GIVE_VIEWS:
            self._bases[result] = self._bases.get(args[0], args[0])
        return result

    def check_unchanged(self, x: Traced) -> None:
        """Refuses to read a tensor that has been changed in place since it was made. A graph's values never change."""
        if self._bases.get(x, x) in self._overwritten:
            raise NotImplementedError(
                "it reads a tensor that was changed in place, as by `inplace=True` or `+=`; "
                "write that step so that it makes a new tensor"
            )

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if isinstance(args[0], nn.Module):  # `function` is a layer's `forward`
            self._note_layer_input(args[1])
        lowering = self.options.lowerings.functions.get(function)
        if lowering is not None:
            return lowering(self, *args, **kwargs)
        if hasattr(function, "__wrapped__"):  # a traceable layer that is made of other layers
            return function.__wrapped__(*args, **kwargs)
        raise NotImplementedError(f"{function.__name__} has no lowering; {FAMILY_GUIDE} lists what a model may use")

    def _note_layer_input(self, x: Traced) -> None:
        """Records the first layer that takes a value as it is, so that validation can compare the two."""
        if not x.has_pending and x.value.layer is None:
            x.value.layer = self.graph.layer

    def number(self, name: NumberName) -> Value:
        """Returns the input that holds one of the numbers which the runtime gives to each chunk."""
        return self.numbers.setdefault(name, Value(self.graph.wide, (1, 1)))

    def as_frames(self, value: Value) -> Traced:
        """Returns a stand-in for the (B, C, T, H, W) that `value` stores as (T * B, C, H, W)."""
        _, channels, rows, columns = value.shape
        return Traced(self, value, (self.graph.batch, channels, self.graph.frame_count(value), rows, columns))

    def as_input(self, value: Value) -> Traced:
        """Returns the stand-in for the frames that the model is called on."""
        return self.as_frames(value)

    def as_tokens(self, value: Value) -> Traced:
        return Traced(self, value, value.shape)

    def as_kind_of(self, x: Traced, value: Value) -> Traced:
        """Returns a stand-in for `value` that holds frames if `x` does, and tokens otherwise."""
        return self.as_frames(value) if x.holds_frames else self.as_tokens(value)

    def check_local(self, extent: Dim, action: str) -> None:
        """Refuses an action that needs all of an axis, if that axis's `extent` counts only the lines of one band."""
        if self.options.banded and self._band_lines in getattr(extent, "free_symbols", ()):
            lines = "rows" if self.options.band_axis == ROW_AXIS else "columns"
            raise NotImplementedError(
                f"it {action} {lines}, and a band holds only some of them; export with --whole, or with another --axis"
            )

    def apply_pending(self, x: Traced) -> Value:
        """Emits the pending steps of `x`, and returns their result."""
        if not x.has_pending:
            return x.value
        if x.holds_frames:
            count = self.graph.frame_count(x.value)
            one_tap_per_frame = (count, 1)
            return self.prologue(x, operands=(one_tap_per_frame,), mix=identity(count))["operand0"]
        value = self.graph.cast(x.value, self.graph.wide)
        value = activated(self.graph, value, x.pending.activation, x.pending.slope)
        if x.pending.clamp:
            value = self.graph.clamp(value, *x.pending.clamp)
        return self.graph.cast(value, x.value.dtype)

    def prologue(self, x: Traced, past: Value | None = None, **fields: Any) -> dict[str, Value]:
        """Emits the pending steps of some frames as a Prologue with these further fields, and returns its outputs."""
        moments = x.pending_inputs.get("moments")
        awaits_moments = any(item.target is moments for item in self.stages[-1].moments)
        if awaits_moments:
            self.end_stage()
        operator = structs.replace(x.pending, frames=self.graph.frame_count(x.value), **fields)
        return emit_fused(self.graph, operator, x=x.value, **x.pending_inputs, past=past)

    def end_stage(self) -> None:
        """Ends the stage and starts another. What was asked of other bands arrives between the two."""
        self.graph.nodes = []
        self.stages.append(TracedStage(self.graph.nodes))

    def end_stage_if_heavy(self) -> None:
        weights = [value.weight for node in self.graph.nodes for value in node.inputs if value.weight is not None]
        if not self.options.uncut and sum(weight.nbytes for weight in weights) > STAGE_WEIGHT_BYTES:
            self.end_stage()

    @contextmanager
    def sliced_stage(self) -> Iterator[None]:
        """Gives a stage of its own to work whose output lines are independent of each other."""
        if self.options.banded:
            self.end_stage()
            self.stages[-1].sliced = True
        yield
        if self.options.banded:
            self.end_stage()

    def merged(self, moments: Value) -> Value:
        """Returns the frame's moments, given the band's. They can be used once this stage has ended."""
        if not self.options.banded:
            self.end_stage_if_heavy()
            return moments
        merged = Value(moments.dtype, moments.shape)
        self.stages[-1].moments.append(Exchanged(moments, merged))
        return merged

    def summed(self, x: Value) -> Value:
        """Returns the sum of `x` over all bands, and ends the stage so that it can be used."""
        if not self.options.banded:
            return x
        total = Value(x.dtype, x.shape)
        self.stages[-1].sums.append(Exchanged(x, total))
        self.end_stage()
        return total

    def gathered(self, x: Value) -> Value:
        """Returns all lines of the frames of `x`, given the band's. They can be used once this stage has ended."""
        if not self.options.banded:
            return x
        axis = self.options.band_axis
        lines = dim(x.shape[axis].subs(self._band_lines, FULL))
        gathered = Value(x.dtype, resized(x.shape, axis, lines))
        self.stages[-1].gathers.append(Exchanged(x, gathered))
        return gathered

    def stored(self, name: str, x: Value) -> Value:
        """Returns all of the clip's frames so far, as (frames, pixels, channels), given the band's of this chunk.

        They can be used once this stage has ended.
        """
        if not self.options.banded:
            raise NotImplementedError(
                "its keys grow with the clip, which needs a bundle without --whole or --standalone"
            )
        if self.graph.frame_count(x) != self.latent_frames:
            raise NotImplementedError("it keeps every frame, which it can only do at the rate of the latents")
        gathered = self.gathered(x)
        _, channels, rows, columns = gathered.shape
        store = Value(x.dtype, (FRAMES_SO_FAR, dim(rows * columns), channels))
        self.stores[f"{self.graph.layer}.{name}"] = store
        self.stages[-1].appends.append(Exchanged(gathered, store))
        return store

    def padded(
        self, x: Traced, margins: tuple[int, int], edge: Padding, column_margins: tuple[int, int] | None = None
    ) -> tuple[Traced, Margins]:
        """Prepares `x` for a convolution that reads `margins` lines before and after it, by default along both axes.

        Returns `x` with its halo and its padding pending, and the zeros that the convolution can add by itself.
        """
        by_axis = {ROW_AXIS: margins, COLUMN_AXIS: column_margins or margins}
        if set(by_axis.values()) == {(0, 0)}:
            return x, NO_MARGINS
        has_halo = self.options.banded and by_axis[self.options.band_axis] != (0, 0)
        halo_axis = self.options.band_axis if has_halo else 0  # to a Prologue, 0 means no halo

        # cuDNN pads only with zeros, and only with as many on both sides. The Prologue adds all other lines.
        conv_rows, conv_columns = (
            before if edge == "zeros" and before == after and axis != halo_axis else 0
            for axis, (before, after) in by_axis.items()
        )
        conv_pads = Margins(top=conv_rows, left=conv_columns, bottom=conv_rows, right=conv_columns)
        (top, bottom), (left, right) = by_axis.values()
        prologue_margins = (top - conv_rows, left - conv_columns, bottom - conv_rows, right - conv_columns)

        inputs = {}
        if has_halo:
            before, after = by_axis[halo_axis]
            if edge == "zeros" and not is_thin_halo(before, after):  # the mask cannot tell which of its lines are zeros
                x = self.as_frames(self.apply_pending(x))
            inputs["halo"] = Value(x.value.dtype, resized(x.value.shape, halo_axis, before + after))
            self.stages[-1].halos.append(ExchangedHalo(x.value, inputs["halo"], before, after, edge))
            self.end_stage()
            if x.has_pending and edge == "zeros":  # the zeros outside the frame come after the pending steps
                inputs["mask"] = self.mask
        return x.then(inputs, margins=prologue_margins, halo_axis=halo_axis, edge=edge), conv_pads
