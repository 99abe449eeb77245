"""Lowers attention along time. A pixel reads only its own past, so each band has stores of its own, and sends nothing.

Between the projections, a tensor is (frames, pixels * heads, head width).
"""

import torch
from torch import nn

from halovae.bundle.operators import Linear, Rearrange
from halovae.exporters.ir.arithmetic import mean_square
from halovae.exporters.ir.dims import FRAMES_SO_FAR, as_size, quotient, resized
from halovae.exporters.ir.fused import emit_fused
from halovae.exporters.ir.graph import AxisRange, Graph, Value
from halovae.exporters.lowerings.elementwise import add_frames
from halovae.exporters.trace.tracer import Exchanged, Traced, Tracer
from halovae.models.nn.layers import State
from halovae.models.nn.time_attention import TimeAttention

_HIDDEN = -1e4  # added to a score, which is below 1. It leaves a weight of exactly 0, and is finite in every type.


def lower_time_attention(tracer: Tracer, layer: TimeAttention, x: Traced, past: State = None) -> tuple[Traced, State]:
    """The runtime keeps the stores, so the model's own state only tells that the clip has begun."""
    graph = tracer.graph
    _check(tracer, expected_frames=1 if past is None else layer.rate * tracer.latent_frames, x=x)
    raw = tracer.apply_pending(x)
    normalised = tracer.apply_pending(layer.group_norm(tracer.as_frames(raw)))
    tokens = emit_fused(graph, _between_layouts(raw, makes_frames=False), x=normalised)["y"]
    frames, pixels, channels = tokens.shape

    def heads(projection: nn.Module) -> Value:
        shape = (frames, pixels * quotient(channels, layer.head_width), layer.head_width)
        return graph.reshape(_linear(graph, tokens, projection), shape)

    queries = _with_length(graph, heads(layer.to_q), layer.head_width**-0.5, layer.min_length)
    keys = _stored(tracer, "keys", _with_length(graph, heads(layer.to_k), 1.0, layer.min_length), layer.rate)
    values = _stored(tracer, "values", heads(layer.to_v), layer.rate)
    tracer.end_stage()

    mixed = _linear(graph, graph.reshape(_attend(graph, queries, keys, values), tokens.shape), layer.to_out[0])
    result = emit_fused(graph, _between_layouts(raw, makes_frames=True), x=mixed, like=raw)["y"]
    return tracer.as_frames(add_frames(graph, raw, result)), {}


def _check(tracer: Tracer, expected_frames: int, x: Traced) -> None:
    if not tracer.options.banded or not tracer.options.chunked:
        raise NotImplementedError("its keys grow with the clip, which needs a bundle without --whole or --standalone")
    if tracer.graph.batch != 1:
        raise NotImplementedError("it keeps every frame, so the model's traits must state `max_latent_frames`")
    if x.frame_count != expected_frames:
        raise ValueError(f"by its `rate`, it must get {expected_frames} frames in this chunk, found {x.frame_count}")


def _between_layouts(frames: Value, makes_frames: bool) -> Rearrange:
    """Returns the operator that turns such frames into (frames, pixels, channels), or back."""
    sizes = {axis: size for axis, size in zip("tchw", frames.shape, strict=True) if size != 1}
    time = "t" if "t" in sizes else ""
    as_frames, as_tokens = (time, "c", "h", "w"), (time, "h w", "c")
    return Rearrange(
        axes=tuple(sizes),
        sizes=tuple(str(as_size(size)) for size in sizes.values()),
        source=as_tokens if makes_frames else as_frames,
        target=as_frames if makes_frames else as_tokens,
        makes_frames=makes_frames,
    )


def _linear(graph: Graph, tokens: Value, layer: nn.Module) -> Value:
    assert isinstance(layer, nn.Linear)
    bias = None if layer.bias is None else graph.constant(layer.bias)
    return emit_fused(graph, Linear(), x=tokens, weight=graph.constant(layer.weight.T), bias=bias)["y"]


def _with_length(graph: Graph, heads: Value, length: float, min_length: float) -> Value:
    """Scales each head to `length`. One that is shorter than `min_length` counts as that long."""
    wide, width = graph.cast(heads, graph.wide), heads.shape[-1]
    own_length = graph.unary("Sqrt", graph.binary("Mul", mean_square(graph, wide, axes=[-1]), width))
    divisor = graph.binary("Mul", graph.binary("Max", own_length, min_length), 1 / length)
    return graph.cast(graph.binary("Div", wide, divisor), heads.dtype)


def _stored(tracer: Tracer, name: str, x: Value, rate: int) -> Value:
    """Returns the band's frames of the clip so far, given this chunk's. They can be used once this stage has ended."""
    store = Value(x.dtype, resized(x.shape, 0, 1 + rate * (FRAMES_SO_FAR - 1)))
    tracer.stores[f"{tracer.graph.layer}.{name}"] = store
    tracer.stages[-1].appends.append(Exchanged(x, store))
    return store


def _attend(graph: Graph, queries: Value, keys: Value, values: Value) -> Value:
    """Attends to stores that end with the queries' own frames. The products read them through strides where they can.

    What grows with the clip is never cast or joined: the triton backend has a kernel for those, of one fixed width.
    The scores are small, so they need no wider type.
    """
    frames, frames_so_far = queries.shape[0], keys.shape[0]
    scores = graph.matmul(graph.transpose(queries, (1, 0, 2)), graph.transpose(keys, (1, 2, 0)))
    if frames > 1:
        # The mask is made too long and then cut, since an engine is also built for stores that are shorter than this.
        among_own = graph.constant(torch.full((frames, frames), _HIDDEN).triu(1))
        mask = graph.pad(among_own, {1: (frames_so_far, 0)}, "constant")
        scores = graph.binary("Add", scores, graph.slice(mask, AxisRange(axis=1, start=frames, stop=mask.shape[1])))
    mixed = graph.matmul(graph.unary("Softmax", scores, axis=-1), graph.transpose(values, (1, 0, 2)))
    return graph.unary("Identity", graph.transpose(mixed, (1, 0, 2)))  # a copy that a backend's footprint can count
