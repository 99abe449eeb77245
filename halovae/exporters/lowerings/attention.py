"""Lowers attention within frames. Its projections are 1x1 convolutions, so that nothing changes its layout."""

from typing import TypeAlias

from torch import Tensor, nn

from halovae.bundle import operators
from halovae.exporters.ir.fused import emit_fused
from halovae.exporters.ir.graph import Graph, Value
from halovae.exporters.lowerings.residuals import add_clips
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn.layers import FrameAttention

Affine: TypeAlias = tuple[Tensor, Tensor]  # a weight and a bias


def affine(layer: nn.Module, scale: float = 1.0) -> Affine:
    assert isinstance(layer, nn.Linear)
    return layer.weight.double() * scale, layer.bias.double() * scale


def attend(graph: Graph, x: Value, keys: Value, values: Value | None, to_query: Affine, to_out: Affine) -> Value:
    """Attention of a band's pixels `x` on whole frames of keys and values, all (frames, C, rows, columns)."""
    queries = _project(graph, x, to_query)
    mixed = emit_fused(graph, operators.FrameAttention(), queries=queries, keys=keys, values=values)["y"]
    return _project(graph, mixed, to_out)


def lower_frame_attention(tracer: Tracer, layer: FrameAttention, x: Traced) -> Traced:
    """Queries stay in their band. The stage is sliced, which bounds its score matrix."""
    graph, raw = tracer.graph, tracer.settle(x)
    normal = tracer.settle(layer.group_norm(tracer.clip(raw)))
    keys, values = (tracer.gathered(_project(graph, normal, affine(to))) for to in (layer.to_k, layer.to_v))
    with tracer.sliced():
        mixed = attend(graph, normal, keys, values, affine(layer.to_q, x.shape[1] ** -0.5), affine(layer.to_out[0]))
    return tracer.clip(add_clips(graph, raw, mixed))


def _project(graph: Graph, x: Value, projection: Affine) -> Value:
    weight, bias = projection
    return graph.conv(x, weight[:, :, None, None], bias, 1, [0, 0, 0, 0])
