"""Norms, as per-pixel steps that wait for the layer that needs them. Statistics are always taken in the wide type."""

from functools import cache

from halovae.exporters.graph import Graph, Value
from halovae.exporters.tracer import Traced, Tracer
from halovae.models.layers import GroupNorm, PixelNorm


def mean_square(graph: Graph, x: Value, *axes: int) -> Value:
    return graph.mean(graph.binary("Mul", x, x), *axes)


def root(graph: Graph, x: Value, eps: float) -> Value:
    return graph.unary("Sqrt", graph.binary("Add", x, eps))


def lower_group_norm(tracer: Tracer, layer: GroupNorm, x: Traced) -> Traced:
    graph, raw = tracer.graph, tracer.settle(x)
    tracer.cut_if_heavy()
    count, channels = raw.shape[:2]
    grouped = (count, layer.num_groups, channels // layer.num_groups)

    # Per channel first, which needs no change of layout; deviations from the mean, which cannot cancel.
    wide = graph.cast(raw, graph.wide)
    channel_mean = graph.mean(wide, 2, 3)
    channel_variance = graph.reshape(mean_square(graph, graph.binary("Sub", wide, channel_mean), 2, 3), grouped)
    channel_mean = graph.reshape(channel_mean, grouped)
    mean = graph.mean(channel_mean, 2)
    variance = graph.binary(
        "Add", graph.mean(channel_variance, 2), mean_square(graph, graph.binary("Sub", channel_mean, mean), 2)
    )
    moments = tracer.merged(graph.reshape(graph.concat([mean, variance], 0), (2, *grouped[:2])))

    @cache
    def scale_and_shift() -> tuple[Value, Value]:
        mean, variance = (graph.reshape(part, (*grouped[:2], 1)) for part in graph.split(moments, 0, 2))
        weight, bias = (graph.constant(p.view(grouped[1:]), graph.wide) for p in (layer.weight, layer.bias))
        scale = graph.binary("Div", weight, root(graph, variance, layer.eps))
        shift = graph.binary("Sub", bias, graph.binary("Mul", mean, scale))
        return graph.reshape(scale, (count, channels, 1, 1)), graph.reshape(shift, (count, channels, 1, 1))

    def normalise(pixels: Value) -> Value:
        scale, shift = scale_and_shift()
        return graph.binary("Add", graph.binary("Mul", pixels, scale), shift)

    return tracer.clip(raw).then(normalise, normalised=True)


def lower_pixel_norm(tracer: Tracer, layer: PixelNorm, x: Traced) -> Traced:
    graph = tracer.graph

    def normalise(pixels: Value) -> Value:
        size = graph.unary("Sqrt", mean_square(graph, pixels, 1))
        factor = graph.unary("Reciprocal", graph.binary("Max", size, layer.floor * x.shape[1] ** -0.5))
        return graph.binary("Mul", graph.binary("Mul", pixels, factor), layer.gamma.view(-1, 1, 1))

    return x.then(normalise, normalised=True)
