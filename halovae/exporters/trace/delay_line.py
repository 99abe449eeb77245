"""Traces a decoder that looks ahead in time, so that a whole-clip model runs in chunks and stays exact.

A centred convolution cannot make a frame until the next one has arrived. So it makes, from each chunk, the frames that
lie one earlier, and every tensor has a `Lag`. Where two tensors meet, the one that is ahead waits in a cache. Each
filter reads its input through a Delay, which keeps the last frames and puts in the padding at the clip's two ends.

All steps do the same work, and a long chunk does several. The first ones give no output, and the last frames come out
in a flush: more steps, whose input is ignored. A stage runs only in the `Period` in which it has frames of the clip.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from halovae.bundle.manifest import Period
from halovae.bundle.operators import Delay
from halovae.exporters.ir.dims import resized
from halovae.exporters.ir.fused import emit_fused
from halovae.exporters.ir.graph import Graph, Value
from halovae.exporters.trace.stages import TracedStage
from halovae.exporters.trace.tracer import Lag, Traced, TraceOptions, Tracer, stand_ins
from halovae.models.nn import ops
from halovae.models.nn.layers import Conv

_NEEDS_EARLIER_FRAMES = "it keeps frames for later chunks, which only a Conv can do in a decoder that looks ahead"


class _Window(NamedTuple):
    """A chunk's frames, after some of those before them."""

    value: Value
    stage: TracedStage  # that makes it


class DelayTracer(Tracer):
    def __init__(self, graph: Graph, options: TraceOptions, latent_frames: int) -> None:
        super().__init__(graph, options, latent_frames)
        self.caches_in: dict[str, Value] = {}
        self.caches_out: dict[str, Value] = {}
        self._windows: dict[tuple[Value, Lag | None, int], _Window] = {}  # by what each is made of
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
        """A chunk's tensors are each at another place in the clip, so validation compares only the output."""

    def _needs(self, stage: TracedStage, x: Traced) -> None:
        """Notes that a stage must run whenever `x` holds any of the clip's frames."""
        period = None if x.lag is None else Period(x.lag.first // self._rate(x), x.lag.last // self._rate(x))
        self._periods.setdefault(stage, []).append(period)

    def _rate(self, x: Traced) -> int:
        """Returns the frames that `x` has for each step."""
        return x.frame_count // self.latent_frames

    def _lower(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        lagging = [x for x in stand_ins(args) if x.lag is not None]
        if not lagging:  # such as the embedding of a timestep
            return super().call(function, args, kwargs)
        if function is ops.drop_frames:
            return _without_first_frames(*args, **kwargs)
        if function is Conv.forward and args[0].filter_size.time > 1:
            return self._lower_conv(args[0], args[1]), None

        latest = max(lagging, key=lambda x: _lag_of(x).last)
        result = super().call(function, self._in_step_with(latest, args), kwargs)
        y = result[0] if isinstance(result, tuple) else result
        if y.holds_frames:
            is_pattern = function in (ops.rearrange, ops.repeat)
            y = replace(y, lag=_spread(latest, y.frame_count, may_spread=is_pattern))
        return (y, result[1]) if isinstance(result, tuple) else y

    def _lower_conv(self, layer: Conv, x: Traced) -> Traced:
        if layer.time_mode != "replicate" or layer.stride.time != 1:
            raise NotImplementedError("in a decoder that looks ahead, time is padded by replication and has no stride")
        x = self._with_steps_for_any_frame(x)
        window = self._window(x, earlier_frames=layer.filter_size.time - 1)
        frames = replace(x, value=window.value, shape=self.as_frames(window.value).shape)
        y, _ = super().call(Conv.forward, (layer, frames), {})
        y = replace(y, lag=_later(x, frames=1 if layer.looks_ahead else 0))
        self._needs(window.stage, y)
        return y

    def _in_step_with(self, latest: Traced, argument: Any) -> Any:
        """Returns a call's argument, with each tensor in it delayed to the lag of `latest`."""
        if isinstance(argument, list | tuple):
            return type(argument)(self._in_step_with(latest, item) for item in argument)
        if not isinstance(argument, Traced) or argument.lag is None:
            return argument
        frames = _lag_of(latest).last - argument.lag.last
        if argument.frame_count != latest.frame_count or _later(argument, frames) != latest.lag:
            raise NotImplementedError("it combines tensors that differ in their number of frames")
        if frames == 0:
            return argument

        x = self._with_steps_for_any_frame(argument)
        window = self._window(x, frames)
        delayed = replace(x, value=self.graph.slice_frames(window.value, 0, x.frame_count), lag=latest.lag)
        self._needs(window.stage, delayed)
        return delayed

    def _with_steps_for_any_frame(self, x: Traced) -> Traced:
        """Applies a group norm, whose moments are those of particular frames. Other steps can stay pending."""
        if x.pending.norm != "group":
            return x
        return Traced(self, self.apply_pending(x), x.shape, lag=x.lag)

    def _window(self, x: Traced, earlier_frames: int) -> _Window:
        """Returns a window on the raw frames of `x`. A resnet's skip finds the one that its first filter has made."""
        key = (x.value, x.lag, earlier_frames)
        if key in self._windows:
            return self._windows[key]
        past = Value(x.value.dtype, resized(x.value.shape, 0, earlier_frames))
        first, last = _later(x, earlier_frames)
        last += x.frame_count - self._rate(x)  # `flush` is that of the chunk's last step
        numbers = {"step": self.number("step"), "flush": self.number("flush")}
        outputs = emit_fused(self.graph, Delay(first, last, self.latent_frames), x=x.value, past=past, **numbers)
        name = f"delay{len(self.caches_in)}"
        self.caches_in[name], self.caches_out[name] = past, outputs["history"]
        self._needs(self.stages[-1], x)
        self._windows[key] = _Window(outputs["y"], self.stages[-1])
        return self._windows[key]


def _lag_of(x: Traced) -> Lag:
    assert x.lag is not None
    return x.lag


def _later(x: Traced, frames: int) -> Lag:
    first, last = _lag_of(x)
    return Lag(first + frames, last + frames)


def _without_first_frames(x: Traced, count: int) -> Traced:
    """The frames stay where they are, and count as lying before the clip."""
    first, last = _lag_of(x)
    if first + count > last:
        raise NotImplementedError("it drops all that a clip's first latent frame stands for")
    return replace(x, lag=Lag(first + count, last))


def _spread(x: Traced, frames: int, may_spread: bool) -> Lag:
    """Returns the lag of a result that has `frames` frames for those of `x`."""
    factor, rest = divmod(frames, x.frame_count)
    if rest or factor == 0 or (factor > 1 and not may_spread):
        raise NotImplementedError(
            "in a decoder that looks ahead, frames can only be multiplied by a pattern, or dropped by `drop_frames`"
        )
    first, last = _lag_of(x)
    return Lag(first * factor, (last + 1) * factor - 1)
