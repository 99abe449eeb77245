"""The plain way to run a filter over frames as 2D convolutions, which the rewrites improve on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from halovae.exporters.graph import Value
from halovae.exporters.tracer import Traced, Tracer


@dataclass(frozen=True)
class Filter:
    weight: Tensor  # float64 (outputs, inputs, taps, rows, columns)
    bias: Tensor | None
    pads: Sequence[int]  # zeros at the top, left, bottom and right
    stride: tuple[int, int] = (1, 1)  # time, space
    zero_history: bool = False  # before a clip come zeros, not copies of its first frame

    @property
    def taps(self) -> int:
        return self.weight.shape[2]


def window(tracer: Tracer, x: Value, past: Traced | None, padding: tuple[int, int], zeros: bool) -> Value:
    """The frames of `x` after their history, or between `padding` frames at the start of a clip."""
    graph, count = tracer.graph, tracer.count(x)
    if past is not None:
        return graph.concat([tracer.settle(past), x], 0)
    ends = [tracer.frames(x, 0, 1), tracer.frames(x, count - 1, count)]
    if zeros:
        ends = [zeros_like(tracer, ends[0])] * 2
    return graph.concat([ends[0]] * padding[0] + [x] + [ends[1]] * padding[1], 0)


def zeros_like(tracer: Tracer, x: Value) -> Value:
    zero = tracer.graph.constant(torch.zeros(1), x.dtype)
    return tracer.graph.emit("Expand", [zero, tracer.graph.ints(x.shape)], x.shape)


def last_frames(tracer: Tracer, x: Value, frames: Value, count: int) -> Traced | None:
    """The next chunk's history: the end of the window `frames`, taken from its last part `x` where that is enough."""
    source = x if tracer.count(x) >= count else frames
    total = tracer.count(source)
    return tracer.clip(tracer.frames(source, total - count, total)) if count else None


def direct(tracer: Tracer, frames: Value, kernel: Filter) -> Value:
    """One convolution, with the frames that each output reads side by side in its channels."""
    graph, step = tracer.graph, kernel.stride[0]
    outputs = (tracer.count(frames) - kernel.taps) // step + 1
    if outputs == 1 and tracer.options.batch == 1 and graph.dtype == graph.wide:
        # In planar memory this is free; the half types run channels last, where it is not.
        stacked = graph.reshape(
            tracer.frames(frames, 0, kernel.taps), (1, kernel.taps * frames.shape[1], *frames.shape[2:])
        )
    elif step == 1:
        stacked = graph.concat([tracer.frames(frames, tap, tap + outputs) for tap in range(kernel.taps)], 1)
    else:
        reads = [[tracer.frames(frames, i * step + tap, i * step + tap + 1) for tap in range(kernel.taps)]
                 for i in range(outputs)]  # fmt: skip
        stacked = graph.concat([graph.concat(taps, 1) for taps in reads], 0)
    weight = kernel.weight.transpose(1, 2).flatten(1, 2)
    return graph.conv(stacked, weight, kernel.bias, kernel.stride[1], kernel.pads)
