"""Lowers attention among pixels. Its projections are 1x1 convolutions, so that nothing changes its layout."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from halovae.bundle import operators
from halovae.exporters.ir.fused import emit_fused
from halovae.exporters.ir.graph import AxisRange, Graph, Value
from halovae.exporters.lowerings.elementwise import add_frames
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn.layers import CausalAttention, FrameAttention, PixelAttention


class Projection(NamedTuple):
    weight: Tensor  # float64 (outputs, inputs)
    bias: Tensor


def projection_of(layer: nn.Module) -> Projection:
    assert isinstance(layer, nn.Linear)
    return Projection(layer.weight.double(), layer.bias.double())


def query_projection(layer: PixelAttention) -> Projection:
    """Returns the projection of the queries, with attention's factor of 1 / sqrt(channels) in it."""
    weight, bias = projection_of(layer.to_q)
    scale = layer.to_q.out_features**-0.5
    return Projection(weight * scale, bias * scale)


def attend(
    graph: Graph, x: Value, *, keys: Value, values: Value | None, to_query: Projection, to_out: Projection
) -> Value:
    """Lets a band's pixels `x` attend to keys and values that cover all lines of the frames.

    Keys of (frames, C, rows, columns) serve a frame each. Those of a store serve their own frame and all later ones.
    If `values` is None, the keys serve as the values too.
    """
    queries = _project(graph, x, to_query)
    is_store = len(keys.shape) == 3
    if is_store:
        mixed = _attend_to_the_past(graph, queries, keys, values)
    else:
        mixed = emit_fused(graph, operators.FrameAttention(), queries=queries, keys=keys, values=values)["y"]
    return _project(graph, mixed, to_out)


def _attend_to_the_past(graph: Graph, queries: Value, keys: Value, values: Value | None) -> Value:
    """Lets each frame attend to the stores up to itself. They end with all of the chunk's own frames."""
    frames = list(graph.each_frame(queries))
    mixed = []
    for index, frame in enumerate(frames):
        later_frames = len(frames) - 1 - index
        visible = AxisRange(axis=0, start=0, stop=keys.shape[0] - later_frames)
        stores = {"keys": keys, "values": values}
        inputs = {name: graph.slice(store, visible) for name, store in stores.items() if store is not None}
        mixed.append(emit_fused(graph, operators.FrameAttention(across_frames=True), queries=frame, **inputs)["y"])
    return graph.concat(mixed, axis=0)


def lower_frame_attention(tracer: Tracer, layer: FrameAttention, x: Traced) -> Traced:
    return _lower(tracer, layer, x, share=lambda name, band: tracer.gathered(band))


def lower_causal_attention(tracer: Tracer, layer: CausalAttention, x: Traced, past: None = None) -> tuple[Traced, None]:
    """Lowers attention to all frames so far. The runtime keeps the stores, so the model's own state stays empty."""
    return _lower(tracer, layer, x, share=tracer.stored), None


def _lower(tracer: Tracer, layer: PixelAttention, x: Traced, share: Callable[[str, Value], Value]) -> Traced:
    """Keeps the queries in their band, and shares the rest. The stage is sliced, which bounds its score matrix."""
    graph = tracer.graph
    raw = tracer.apply_pending(x)
    normalised = tracer.apply_pending(layer.group_norm(tracer.as_frames(raw)))
    keys = share("keys", _project(graph, normalised, projection_of(layer.to_k)))
    values = share("values", _project(graph, normalised, projection_of(layer.to_v)))
    to_query, to_out = query_projection(layer), projection_of(layer.to_out[0])
    with tracer.sliced_stage():
        mixed = attend(graph, normalised, keys=keys, values=values, to_query=to_query, to_out=to_out)
    return tracer.as_frames(add_frames(graph, raw, mixed))


def _project(graph: Graph, x: Value, projection: Projection) -> Value:
    return graph.conv(x, projection.weight[:, :, None, None], projection.bias)
