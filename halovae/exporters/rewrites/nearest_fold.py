"""Repeating pixels and then convolving 3x3 is one 2x2 convolution at the low resolution, as `upsample` explains."""

from halovae.exporters.lowerings.convolution import bias_of
from halovae.exporters.lowerings.filters import Filter, OutputAndState, Site, lower_directly
from halovae.exporters.rewrites.base import LayerRewrite
from halovae.exporters.rewrites.upsample import fold_upsample
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn.layers import NearestUp


def _lower(tracer: Tracer, layer: NearestUp, x: Traced, past: None = None) -> OutputAndState:
    padded, pads = tracer.padded(x, margins=(1, 1), edge="zeros")
    only_tap = layer.conv.weight.double().squeeze(2)
    folded = fold_upsample(only_tap).unsqueeze(2)
    return lower_directly(Site(Filter(folded, bias_of(layer.conv), pads, shuffle=True), padded))


REWRITE = LayerRewrite("nearest-fold", NearestUp.forward, _lower)
