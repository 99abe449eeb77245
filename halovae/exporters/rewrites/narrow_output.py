"""A convolution to very few channels applies all its time taps to each frame at once, and caches the results.

The multiplications are the same. But each frame is read once, kernels waste less on padding the output channels, and
the cache shrinks from the input's width to three times the output's. Legal for time stride 1.
"""

from halovae.exporters.filters import Filter, last_frames, window
from halovae.exporters.graph import Value
from halovae.exporters.tracer import Traced, Tracer

NAME = "narrow-output"


def applies(tracer: Tracer, kernel: Filter) -> bool:
    outputs, inputs = kernel.weight.shape[:2]
    narrow = kernel.taps > 1 and kernel.stride[0] == 1 and kernel.taps * outputs <= min(inputs, 48)
    return narrow and NAME in tracer.options.rewrites


def convolve(tracer: Tracer, x: Value, kernel: Filter, past: Traced | None) -> tuple[Value, Traced | None]:
    graph, count, outputs = tracer.graph, tracer.count(x), kernel.weight.shape[0]
    shares = graph.conv(x, kernel.weight.movedim(2, 0).flatten(0, 1), None, kernel.stride[1], kernel.pads)
    frames = window(tracer, shares, past, (kernel.taps - 1, 0), kernel.zero_history)
    assert kernel.bias is not None
    total = graph.constant(kernel.bias.view(-1, 1, 1), graph.wide)
    for tap in range(kernel.taps):
        share = graph.slice(tracer.frames(frames, tap, tap + count), (1, tap * outputs, (tap + 1) * outputs))
        total = graph.binary("Add", share, total)
    return graph.cast(total, graph.dtype), last_frames(tracer, shares, frames, kernel.taps - 1)
