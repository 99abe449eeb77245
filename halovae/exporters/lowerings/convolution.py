"""Lowers the layer `Conv`."""

from torch import Tensor

from halovae.exporters.lowerings.filters import Filter, OutputAndState, Site, lower_filter
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn.layers import Conv


def lower_conv(tracer: Tracer, layer: Conv, x: Traced, past: Traced | None = None) -> OutputAndState:
    options = tracer.options
    if layer.looks_ahead and options.chunked and not options.delayed:
        raise NotImplementedError("it is centred in time, which only a decoder can be when it runs in chunks")
    padded, pads = tracer.padded(x, layer.margins, layer.space_mode)
    filter = Filter(
        layer.weight.double(), bias_of(layer), pads, stride=layer.stride, zero_history=layer.time_mode == "zeros"
    )
    if options.delayed:  # `x` already has the frames around the chunk's own
        return lower_filter(Site(filter, padded))
    time_padding = layer.time_padding(x.frame_count)
    return lower_filter(Site(filter, padded, past, time_padding=time_padding, history_frames=layer.history_frames))


def bias_of(layer: Conv) -> Tensor:
    """Returns the bias in float64, or zeros if the layer has none."""
    bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
    return bias.double()
