"""Lowers a causal convolution, choosing among the rewrites that apply to it."""

from halovae.exporters.filters import Filter, direct, last_frames, window
from halovae.exporters.graph import Value
from halovae.exporters.rewrites import first_frame, narrow_output, winograd
from halovae.exporters.tracer import Traced, Tracer
from halovae.models.layers import Conv


def lower_conv(tracer: Tracer, layer: Conv, x: Traced, past: Traced | None = None) -> tuple[Traced, Traced | None]:
    if not layer.causal and layer.kernel[0] > 1 and tracer.options.streamed:
        raise NotImplementedError(f"{tracer.graph.layer} is centred in time, so its model cannot be run in chunks")
    padded, pads = tracer.padded(x, layer.margins, layer.space)
    kernel = Filter(layer.weight.double(), layer.bias.double(), pads, layer.stride, layer.time == "zeros")
    if layer.causal and narrow_output.applies(tracer, kernel):
        y, state = narrow_output.convolve(tracer, padded, kernel, past)
    else:
        y, state = convolve(tracer, padded, kernel, past, layer.time_padding(x.shape[2]), layer.memory, x.normalised)
    return tracer.clip(y), state


def convolve(
    tracer: Tracer,
    x: Value,
    kernel: Filter,
    past: Traced | None,
    padding: tuple[int, int],
    memory: int,
    normalised: bool,
) -> tuple[Value, Traced | None]:
    """Filter `x`, which has its halo, and keep `memory` frames of it, halo and all, for the next chunk."""
    frames = window(tracer, x, past, padding, kernel.zero_history)
    if past is None and tracer.count(x) == 1 and first_frame.NAME in tracer.options.rewrites:
        y = direct(tracer, x, first_frame.fold(kernel))
    elif size := winograd.block_size(tracer, frames, kernel, normalised):
        y = winograd.convolve(tracer, frames, kernel, size)
    else:
        y = direct(tracer, frames, kernel)
    return y, last_frames(tracer, x, frames, memory)
