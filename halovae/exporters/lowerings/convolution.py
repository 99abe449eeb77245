"""Lowers the layer `Conv`."""

from halovae.exporters.lowerings.filters import Filter, OutputAndState, Site, lower_filter
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn.layers import Conv


def lower_conv(tracer: Tracer, layer: Conv, x: Traced, past: Traced | None = None) -> OutputAndState:
    if not layer.causal and layer.filter_size.time > 1 and tracer.options.chunked:
        raise NotImplementedError("it is centred in time, so its model cannot be run in chunks")
    padded, pads = tracer.padded(x, layer.margins, layer.space_mode)
    filter = Filter(
        layer.weight.double(), layer.bias.double(), pads, stride=layer.stride, zero_history=layer.time_mode == "zeros"
    )
    time_padding = layer.time_padding(x.frame_count)
    return lower_filter(Site(filter, padded, past, time_padding=time_padding, history_frames=layer.history_frames))
