"""Lowers the functions of whole frames. Each band does its own pixels' share, and an exchange combines the shares."""

from halovae.bundle.operators import FrameAttention
from halovae.exporters.ir.fused import emit_fused
from halovae.exporters.ir.graph import AxisRange, Value
from halovae.exporters.lowerings.elementwise import with_moments
from halovae.exporters.trace.tracer import Traced, Tracer


def lower_frame_mean(tracer: Tracer, x: Traced) -> Traced:
    """Takes the means of a group norm's moments, with a group for each channel."""
    graph = tracer.graph
    value = tracer.apply_pending(x)
    count, channels, _, _ = value.shape
    _, band_moments = with_moments(graph, value, groups=channels)
    moments = tracer.merged(band_moments)
    if tracer.options.banded:
        tracer.end_stage()
    means = graph.slice(moments, AxisRange(axis=0, start=0, stop=1))
    return tracer.as_frames(graph.reshape(means, (count, channels, 1, 1)))


def lower_frame_sum(tracer: Tracer, x: Traced) -> Traced:
    """Sums row by row, which rounds less than one long sum does."""
    graph = tracer.graph
    by_row = graph.reduce("ReduceSum", graph.cast(tracer.apply_pending(x), graph.wide), axes=[3])
    return tracer.as_frames(tracer.summed(graph.reduce("ReduceSum", by_row, axes=[2])))


def lower_outer_sum(tracer: Tracer, left: Traced, right: Traced, heads: int) -> Traced:
    graph = tracer.graph
    matrices = graph.matmul(_as_matrices(left, heads), graph.transpose(_as_matrices(right, heads), (0, 1, 3, 2)))
    count, _, rows, columns = matrices.shape
    return tracer.as_frames(tracer.summed(graph.reshape(matrices, (count, heads * rows * columns, 1, 1))))


def lower_times_matrix(tracer: Tracer, matrices: Traced, x: Traced, heads: int) -> Traced:
    graph = tracer.graph
    count, channels, rows, columns = x.value.shape
    wide = graph.cast(tracer.apply_pending(matrices), graph.wide)
    outputs = wide.shape[1] // channels  # of each head
    y = graph.matmul(graph.reshape(wide, (count, heads, outputs, channels // heads)), _as_matrices(x, heads))
    return tracer.as_frames(graph.reshape(y, (count, heads * outputs, rows, columns)))


def _as_matrices(x: Traced, heads: int) -> Value:
    """Returns (frames, heads, channels of a head, pixels), in the wide type."""
    graph = x.tracer.graph
    count, channels, rows, columns = x.value.shape
    wide = graph.cast(x.tracer.apply_pending(x), graph.wide)
    return graph.reshape(wide, (count, heads, channels // heads, rows * columns))


def lower_one_head(tracer: Tracer, queries: Traced, keys: Traced, values: Traced) -> Traced:
    """Keeps the queries in their band, and gathers the rest. The stage is sliced, which bounds its score matrix."""
    graph = tracer.graph
    own, own_keys, own_values = (graph.cast(tracer.apply_pending(x), graph.dtype) for x in (queries, keys, values))
    scaled = graph.binary("Mul", own, own.shape[1] ** -0.5)
    all_keys, all_values = tracer.gathered(own_keys), tracer.gathered(own_values)
    with tracer.sliced_stage():
        y = emit_fused(graph, FrameAttention(), queries=scaled, keys=all_keys, values=all_values)["y"]
    return tracer.as_frames(y)
