"""One-head attention needs two projections, not four, and its keys and values are the input itself.

The key projection moves to the queries; its bias adds the same to a whole row of scores, which the softmax ignores.
The value projection moves to the output, because each row of weights sums to one. Bands then gather one raw tensor,
in the same round as its norm statistics.
"""

from dataclasses import replace

from halovae.exporters.lowerings.attention import affine, attend
from halovae.exporters.lowerings.residuals import add_clips
from halovae.exporters.rewrites.base import LayerRewrite
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn.layers import FrameAttention


def _lower(tracer: Tracer, layer: FrameAttention, x: Traced) -> Traced:
    (query, query_bias), (key, _) = affine(layer.to_q, x.shape[1] ** -0.5), affine(layer.to_k)
    (value, value_bias), (out, out_bias) = affine(layer.to_v), affine(layer.to_out[0])
    to_query, to_out = (key.T @ query, key.T @ query_bias), (out @ value, out @ value_bias + out_bias)
    raw = tracer.settle(x)
    normal = layer.group_norm(tracer.clip(raw))
    whole = tracer.gathered(raw)
    with tracer.sliced():
        own = tracer.settle(normal)
        frames = own if whole is raw else tracer.settle(replace(normal, value=whole))
        mixed = attend(tracer.graph, own, frames, None, to_query, to_out)
    return tracer.clip(add_clips(tracer.graph, raw, mixed))


REWRITE = LayerRewrite("attention-fold", FrameAttention.forward, _lower)
