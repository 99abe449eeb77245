"""One-head attention needs two projections, not four, and its keys and values are the input itself.

The key projection moves to the queries; its bias adds the same to every score of a row, which the softmax ignores.
The value projection moves to the output, because each row of weights sums to one. Bands then gather one raw tensor,
in the same round as its norm statistics.
"""

from dataclasses import replace

from halovae.exporters.lowerings.attention import Projection, attend, projection_of, query_projection
from halovae.exporters.lowerings.elementwise import add_frames
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn.layers import CausalAttention, FrameAttention, PixelAttention


def _folded_projections(layer: PixelAttention) -> tuple[Projection, Projection]:
    """Returns the projections of the queries and of the output."""
    query, key = query_projection(layer), projection_of(layer.to_k)
    value, out = projection_of(layer.to_v), projection_of(layer.to_out[0])
    to_query = Projection(weight=key.weight.T @ query.weight, bias=key.weight.T @ query.bias)
    to_out = Projection(weight=out.weight @ value.weight, bias=out.weight @ value.bias + out.bias)
    return to_query, to_out


def lower_frame_attention(tracer: Tracer, layer: FrameAttention, x: Traced) -> Traced:
    to_query, to_out = _folded_projections(layer)
    raw_band = tracer.apply_pending(x)
    norm_pending = layer.group_norm(tracer.as_frames(raw_band))
    raw_frames = tracer.gathered(raw_band)
    with tracer.sliced_stage():
        band = tracer.apply_pending(norm_pending)
        # The same norm applies to the gathered lines. Without bands, those are the lines at hand.
        frames = tracer.apply_pending(replace(norm_pending, value=raw_frames)) if tracer.options.banded else band
        mixed = attend(tracer.graph, band, keys=frames, values=None, to_query=to_query, to_out=to_out)
    return tracer.as_frames(add_frames(tracer.graph, raw_band, mixed))


def lower_causal_attention(tracer: Tracer, layer: CausalAttention, x: Traced, past: None = None) -> tuple[Traced, None]:
    """Stores normalised frames, so that each is normalised once. That is half the size of keys and values."""
    to_query, to_out = _folded_projections(layer)
    raw = tracer.apply_pending(x)
    normalised = tracer.apply_pending(layer.group_norm(tracer.as_frames(raw)))
    keys = tracer.stored("keys", normalised)
    with tracer.sliced_stage():
        mixed = attend(tracer.graph, normalised, keys=keys, values=None, to_query=to_query, to_out=to_out)
    return tracer.as_frames(add_frames(tracer.graph, raw, mixed)), None
