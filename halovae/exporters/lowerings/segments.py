"""Lowers the layers of a model that is defined on segments: norms and attention that span a chunk's frames."""

from collections.abc import Sequence
from dataclasses import dataclass

from halovae.bundle.operators import Modulate, Prologue
from halovae.exporters.ir.dims import quotient
from halovae.exporters.ir.fused import emit_fused
from halovae.exporters.ir.graph import Graph, Value
from halovae.exporters.lowerings.attention import attend, projection_of, query_projection
from halovae.exporters.lowerings.elementwise import add_frames, with_moments
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn.segment_layers import SegmentAttention, SegmentNorm


@dataclass(frozen=True, eq=False)
class Normalised(Traced):
    """Stands in for frames that a norm has bounded, though that norm is no longer pending."""


def lower_segment_norm(tracer: Tracer, layer: SegmentNorm, x: Traced) -> Traced:
    """Is reached only without the tracer of segments, which knows where all of a chunk's frames are."""
    raise NotImplementedError("its norm spans the frames of a chunk, so the model's traits must state `segments`")


def normalise_together(tracer: Tracer, layer: SegmentNorm, pieces: Sequence[Traced]) -> list[Traced]:
    """Lowers the norm of a chunk whose frames lie in these pieces.

    Each frame gets the moments of the band's whole chunk in place of its own. From there on it is a group norm.
    """
    graph, groups = tracer.graph, layer.num_groups
    raw, moments = zip(*(with_moments(graph, tracer.apply_pending(x), groups) for x in pieces), strict=True)
    pooled = _pooled(graph, graph.concat(moments, axis=1))
    # An exchange needs a value of its own for each piece, which an Expand to the same shape would not make.
    spread = [graph.binary("Add", pooled, graph.zeros(each.shape, each.dtype)) for each in moments]
    weights = {
        "gamma": graph.constant(layer.weight.view(groups, -1), graph.wide),
        "beta": graph.constant(layer.bias.view(groups, -1), graph.wide),
    }
    return [
        tracer.as_frames(value).then({"moments": tracer.merged(each), **weights}, norm="group", eps=layer.eps)
        for value, each in zip(raw, spread, strict=True)
    ]


def _pooled(graph: Graph, moments: Value) -> Value:
    """Turns the means and variances of single frames, (2, frames, groups), into those of all: (2, 1, groups)."""
    if moments.shape[1] == 1:
        return moments
    means, variances = graph.split(moments, axis=0, count=2)
    mean = graph.mean(means, axes=[1])
    offsets = graph.binary("Sub", means, mean)
    variance = graph.mean(graph.binary("Add", variances, graph.binary("Mul", offsets, offsets)), axes=[1])
    return graph.concat([mean, variance], axis=0)


def lower_modulation(tracer: Tracer, x: Traced, gain: Traced, shift: Traced) -> Traced:
    if x.pending != Prologue(norm="group", eps=x.pending.eps):
        raise NotImplementedError("it modulates something other than the result of a group norm")
    maps = {"gain": tracer.apply_pending(gain), "shift": tracer.apply_pending(shift)}
    if any(item.target is x.pending_inputs["moments"] for item in tracer.stages[-1].moments):
        tracer.end_stage()
    _, _, frames, side, _ = (quotient(*sizes) for sizes in zip(x.shape, gain.shape, strict=True))
    outputs = emit_fused(tracer.graph, Modulate(x.pending.eps, frames, side), x=x.value, **x.pending_inputs, **maps)
    return Normalised(tracer, outputs["y"], x.shape)


def as_store(graph: Graph, frames: Value) -> Value:
    """Returns keys or values as (frames, pixels, channels), in which form each frame serves the later ones too."""
    count, channels, rows, columns = frames.shape
    return graph.reshape(graph.channels_to_last(frames), (count, rows * columns, channels))


def lower_segment_attention(tracer: Tracer, layer: SegmentAttention, x: Traced) -> Traced:
    graph = tracer.graph
    raw = tracer.apply_pending(x)
    normalised = tracer.apply_pending(layer.group_norm(tracer.as_frames(raw)))
    keys, values = (
        tracer.gathered(graph.conv(normalised, weight[:, :, None, None], bias))
        for weight, bias in (projection_of(layer.to_k), projection_of(layer.to_v))
    )
    to_query, to_out = query_projection(layer), projection_of(layer.to_out[0])
    with tracer.sliced_stage():
        keys, values = as_store(graph, keys), as_store(graph, values)
        mixed = attend(graph, normalised, keys=keys, values=values, to_query=to_query, to_out=to_out)
    return tracer.as_frames(add_frames(graph, raw, mixed))
