"""Traces a decoder that looks ahead in time, so that a whole-clip model runs in chunks and stays exact.

A centred convolution cannot make a frame until the next one has arrived. So it makes, from each chunk, the frames that
lie one earlier, and every tensor has a lag. Where two tensors meet, the one that is ahead waits in a cache. Each
filter reads its input through a Delay, which keeps the last frames and puts in the padding at the clip's two ends.

All steps do the same work, and a long chunk does several. The first ones give no output, and the last frames come out
in a flush: more steps, whose input is ignored. A stage runs only in the `Period` in which it has frames of the clip.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from torch.utils._pytree import tree_map_only

from halovae.bundle.manifest import Period
from halovae.bundle.operators import Delay
from halovae.bundle.traits import PartName
from halovae.exporters.ir.dims import resized
from halovae.exporters.ir.fused import emit_fused
from halovae.exporters.ir.graph import Graph, Value
from halovae.exporters.lowerings.filters import conv_site, lower_filter
from halovae.exporters.trace.chunks import (
    TracedChunk,
    TracedChunks,
    UnsupportedLayerError,
    graph_for_chunk,
    trace_chunk,
    trace_chunks,
)
from halovae.exporters.trace.tracer import Traced, TracedStage, TraceOptions, Tracer, stand_ins
from halovae.models.nn import ops
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.layers import Conv

_NEEDS_EARLIER_FRAMES = "it keeps frames for later chunks, which only a Conv can do in a decoder that looks ahead"


def needs_delay_line(model: Autoencoder, part: PartName) -> bool:
    return part == "decoder" and model.traits.is_causal(part) and model.looks_ahead(part)


def trace_delay_line(model: Autoencoder, part: PartName, blank: Graph, options: TraceOptions) -> TracedChunks:
    """Traces the one steady chunk, its long forms, and a clip of one latent frame, which needs no delay."""

    def trace(steps: int) -> TracedChunk:
        tracer = _DelayTracer(graph_for_chunk(model.traits, part, blank, steps), options, latent_frames=steps)
        chunk, _ = trace_chunk(model, part, tracer, past=None)
        y = chunk.result
        if chunk.caches_out or not isinstance(y, _Lagging) or y.lag.first != y.lag.last:
            raise UnsupportedLayerError(
                part, "it looks ahead, so it may keep no state of its own, and must make one frame of a clip's first"
            )
        tracer.set_periods()
        return replace(chunk, caches_in=tracer.caches_in, caches_out=tracer.caches_out, delay=y.lag.first)

    steady, long = trace(1), {f"steady-{steps}": trace(steps) for steps in options.long_chunks}
    still = None
    if not options.uncut:
        (still,) = trace_chunks(model, part, blank, replace(options, chunked=False)).in_order.values()
    return TracedChunks({"steady": steady}, long, still)


class _Lag(NamedTuple):
    """How far a tensor is behind. Both count its frames, from the start of the first chunk."""

    first: int  # where the clip's first frame is
    last: int  # where the last frame that the first latent frame stands for is

    def later(self, frames: int) -> "_Lag":
        return _Lag(self.first + frames, self.last + frames)


@dataclass(frozen=True, eq=False)
class _Lagging(Traced):
    """Stands in for frames of the clip. Other tensors, such as the embedding of a timestep, have no lag."""

    lag: _Lag = field(kw_only=True)


def _lagging(x: Traced, lag: _Lag) -> _Lagging:
    return _Lagging(x.tracer, x.value, x.shape, x.pending, x.pending_inputs, lag=lag)


class _Window(NamedTuple):
    """A chunk's frames, after some of those before them."""

    value: Value
    stage: TracedStage  # that makes it


class _DelayTracer(Tracer):
    def __init__(self, graph: Graph, options: TraceOptions, latent_frames: int) -> None:
        super().__init__(graph, options, latent_frames)
        self.caches_in: dict[str, Value] = {}
        self.caches_out: dict[str, Value] = {}
        self._windows: dict[tuple[Value, _Lag, int], _Window] = {}  # by what each is made of
        self._periods: dict[TracedStage, list[Period | None]] = {}  # of all that each makes; None is every step
        self._is_lowering = False

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        has_no_lowering = function not in self.options.lowerings.functions  # it may be made of calls that have one
        if self._is_lowering or has_no_lowering:
            return super().call(function, args, kwargs)
        first_stage = len(self.stages) - 1
        self._is_lowering = True
        result = self._lower(function, args, kwargs)
        self._is_lowering = False

        y, state = result if isinstance(result, tuple) else (result, None)
        if state is not None:
            raise NotImplementedError(_NEEDS_EARLIER_FRAMES)
        for stage in self.stages[first_stage:]:
            self._needs(stage, y)
        return result

    def as_input(self, value: Value) -> Traced:
        return _lagging(self.as_frames(value), _Lag(0, 0))

    def stored(self, name: str, x: Value) -> Value:
        raise NotImplementedError(_NEEDS_EARLIER_FRAMES)

    def set_periods(self) -> None:
        """Gives each stage the period that covers all of its work."""
        for stage, periods in self._periods.items():
            limited = [period for period in periods if period is not None]
            if len(limited) == len(periods):
                first_step = min(period.first_step for period in limited)
                stage.period = Period(first_step, last_flush=max(period.last_flush for period in limited))

    def _note_layer_input(self, x: Traced) -> None:
        """Records nothing. A chunk's tensors are each at another place in the clip, so only the output is compared."""

    def _needs(self, stage: TracedStage, x: Traced) -> None:
        """Notes that a stage must run whenever `x` holds any of the clip's frames."""
        period = Period(*(frames // self._rate(x) for frames in x.lag)) if isinstance(x, _Lagging) else None
        self._periods.setdefault(stage, []).append(period)

    def _rate(self, x: Traced) -> int:
        """Returns the frames that `x` has for each step."""
        return x.frame_count // self.latent_frames

    def _lower(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        lagging = [x for x in stand_ins(args) if isinstance(x, _Lagging)]
        if not lagging:
            return super().call(function, args, kwargs)
        if function is ops.drop_frames:
            return _without_first_frames(*args, **kwargs)
        if function is Conv.forward and args[0].filter_size.time > 1:
            return self._lower_conv(args[0], args[1]), None

        latest = max(lagging, key=lambda x: x.lag.last)
        result = super().call(function, tree_map_only(_Lagging, partial(self._in_step_with, latest), args), kwargs)
        y = result[0] if isinstance(result, tuple) else result
        if y.holds_frames:
            is_pattern = function in (ops.rearrange, ops.repeat)
            y = _lagging(y, _spread(latest, y.frame_count, may_spread=is_pattern))
        return (y, result[1]) if isinstance(result, tuple) else y

    def _lower_conv(self, layer: Conv, x: _Lagging) -> Traced:
        if layer.time_mode != "replicate" or layer.stride.time != 1:
            raise NotImplementedError("in a decoder that looks ahead, time is padded by replication and has no stride")
        x = self._with_steps_for_any_frame(x)
        window = self._window(x, earlier_frames=layer.filter_size.time - 1)
        frames = replace(x, value=window.value, shape=self.as_frames(window.value).shape)
        y, _ = lower_filter(conv_site(layer, frames))
        y = _lagging(y, x.lag.later(1 if layer.looks_ahead else 0))
        self._needs(window.stage, y)
        return y

    def _in_step_with(self, latest: _Lagging, argument: _Lagging) -> _Lagging:
        """Returns an argument of a call, delayed to the lag of `latest`."""
        frames = latest.lag.last - argument.lag.last
        if argument.frame_count != latest.frame_count or argument.lag.later(frames) != latest.lag:
            raise NotImplementedError("it combines tensors that differ in their number of frames")
        if frames == 0:
            return argument

        x = self._with_steps_for_any_frame(argument)
        window = self._window(x, frames)
        delayed = replace(x, value=self.graph.slice_frames(window.value, 0, x.frame_count), lag=latest.lag)
        self._needs(window.stage, delayed)
        return delayed

    def _with_steps_for_any_frame(self, x: _Lagging) -> _Lagging:
        """Applies a group norm, whose moments are those of particular frames. Other steps can stay pending."""
        if x.pending.norm != "group":
            return x
        return _Lagging(self, self.apply_pending(x), x.shape, lag=x.lag)

    def _window(self, x: _Lagging, earlier_frames: int) -> _Window:
        """Returns a window on the raw frames of `x`. A resnet's skip finds the one that its first filter has made."""
        key = (x.value, x.lag, earlier_frames)
        if key in self._windows:
            return self._windows[key]
        past = Value(x.value.dtype, resized(x.value.shape, 0, earlier_frames))
        first, last = x.lag.later(earlier_frames)
        last += x.frame_count - self._rate(x)  # `flush` is that of the chunk's last step
        numbers = {"step": self.number("step"), "flush": self.number("flush")}
        outputs = emit_fused(self.graph, Delay(first, last, self.latent_frames), x=x.value, past=past, **numbers)
        name = f"delay{len(self.caches_in)}"
        self.caches_in[name], self.caches_out[name] = past, outputs["history"]
        self._needs(self.stages[-1], x)
        self._windows[key] = _Window(outputs["y"], self.stages[-1])
        return self._windows[key]


def _without_first_frames(x: _Lagging, count: int) -> Traced:
    """Drops frames by counting them as lying before the clip. They stay where they are."""
    first, last = x.lag
    if first + count > last:
        raise NotImplementedError("it drops all that a clip's first latent frame stands for")
    return replace(x, lag=_Lag(first + count, last))


def _spread(x: _Lagging, frames: int, may_spread: bool) -> _Lag:
    """Returns the lag of a result that has `frames` frames for those of `x`."""
    factor, rest = divmod(frames, x.frame_count)
    if rest or factor == 0 or (factor > 1 and not may_spread):
        raise NotImplementedError(
            "in a decoder that looks ahead, frames can only be multiplied by a pattern, or dropped by `drop_frames`"
        )
    first, last = x.lag
    return _Lag(first * factor, (last + 1) * factor - 1)
