"""Lowers attention within frames. Its projections are 1x1 convolutions, so that nothing changes its layout."""

from typing import NamedTuple

from torch import Tensor, nn

from halovae.bundle import operators
from halovae.exporters.ir.fused import emit_fused
from halovae.exporters.ir.graph import Graph, Value
from halovae.exporters.lowerings.residuals import add_frames
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn.layers import FrameAttention


class Projection(NamedTuple):
    weight: Tensor  # float64 (outputs, inputs)
    bias: Tensor


def projection_of(layer: nn.Module) -> Projection:
    assert isinstance(layer, nn.Linear)
    return Projection(layer.weight.double(), layer.bias.double())


def query_projection(layer: FrameAttention) -> Projection:
    """Returns the projection of the queries, with attention's factor of 1 / sqrt(channels) in it."""
    weight, bias = projection_of(layer.to_q)
    scale = layer.to_q.out_features**-0.5
    return Projection(weight * scale, bias * scale)


def attend(
    graph: Graph, x: Value, *, keys: Value, values: Value | None, to_query: Projection, to_out: Projection
) -> Value:
    """Lets a band's pixels `x` attend to keys and values that cover all lines of the frames.

    All tensors are (frames, C, rows, columns). If `values` is None, the keys serve as the values too.
    """
    queries = _project(graph, x, to_query)
    mixed = emit_fused(graph, operators.FrameAttention(), queries=queries, keys=keys, values=values)["y"]
    return _project(graph, mixed, to_out)


def lower_frame_attention(tracer: Tracer, layer: FrameAttention, x: Traced) -> Traced:
    """Keeps the queries in their band, and gathers the rest. The stage is sliced, which bounds its score matrix."""
    graph = tracer.graph
    raw = tracer.apply_pending(x)
    normalised = tracer.apply_pending(layer.group_norm(tracer.as_frames(raw)))
    keys = tracer.gathered(_project(graph, normalised, projection_of(layer.to_k)))
    values = tracer.gathered(_project(graph, normalised, projection_of(layer.to_v)))
    to_query, to_out = query_projection(layer), projection_of(layer.to_out[0])
    with tracer.sliced_stage():
        mixed = attend(graph, normalised, keys=keys, values=values, to_query=to_query, to_out=to_out)
    return tracer.as_frames(add_frames(graph, raw, mixed))


def _project(graph: Graph, x: Value, projection: Projection) -> Value:
    return graph.conv(x, projection.weight[:, :, None, None], projection.bias)
