"""Lowers a causal convolution, by the first of the rewrites that applies to it."""

from halovae.exporters.lowerings.filters import Filter, Site, direct
from halovae.exporters.rewrites import first_frame, narrow_output, winograd
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn.layers import Conv

_BEST_FIRST = (narrow_output.REWRITE, first_frame.REWRITE, winograd.FOUR_FRAMES, winograd.TWO_FRAMES)


def lower_conv(tracer: Tracer, layer: Conv, x: Traced, past: Traced | None = None) -> tuple[Traced, Traced | None]:
    if not layer.causal and layer.filter_size.time > 1 and tracer.options.chunked:
        raise NotImplementedError("it is centred in time, so its model cannot be run in chunks")
    padded, pads = tracer.padded(x, layer.margins, layer.space_mode)
    filter = Filter(layer.weight.double(), layer.bias.double(), pads, layer.stride, layer.time_mode == "zeros")
    return convolve(Site(filter, padded, past, layer.time_padding(x.shape[2]), layer.history_frames))


def convolve(site: Site) -> tuple[Traced, Traced | None]:
    """The filter's result, and the frames that the next chunk needs, halo and all."""
    for rewrite in _BEST_FIRST:
        if rewrite.name in site.x.tracer.options.rewrites and rewrite.applies(site):
            return rewrite.lower(site)
    return direct(site)
