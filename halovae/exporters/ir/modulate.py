"""The body of Modulate. It folds the norm into the two small maps, so that the frames take one product and one sum."""

from collections.abc import Mapping

from halovae.bundle.operators import Modulate
from halovae.exporters.ir.arithmetic import sqrt_with_eps
from halovae.exporters.ir.graph import Graph, Value


def define(graph: Graph, operator: Modulate, inputs: Mapping[str, Value]) -> dict[str, Value]:
    x, side = inputs["x"], operator.side
    map_frames, channels, rows, columns = inputs["gain"].shape
    _, frames, groups = inputs["moments"].shape

    # The norm is `x * scale + offset`. gamma and beta are (groups, channels of a group).
    mean, variance = (graph.reshape(each, (frames, groups, 1)) for each in graph.split(inputs["moments"], 0, count=2))
    scale = graph.binary("Div", inputs["gamma"], sqrt_with_eps(graph, variance, operator.eps))
    offset = graph.binary("Sub", inputs["beta"], graph.binary("Mul", mean, scale))

    scale, offset = (graph.reshape(each, (map_frames, operator.frames, channels, 1, 1)) for each in (scale, offset))
    gain, shift = (graph.reshape(inputs[name], (map_frames, 1, channels, rows, columns)) for name in ("gain", "shift"))
    factors = graph.binary("Mul", gain, scale)
    terms = graph.binary("Add", graph.binary("Mul", gain, offset), shift)

    def as_whole_rows(small: Value) -> Value:
        """Repeats only the columns. A broadcast along the last axis would be slow on a CPU."""
        small = graph.reshape(small, (frames, channels, rows, columns, 1))
        wide = graph.expand(small, (frames, channels, rows, columns, side))
        return graph.reshape(wide, (frames, channels, rows, 1, columns * side))

    blocks = graph.reshape(x, (frames, channels, rows, side, columns * side))
    y = graph.binary("Add", graph.binary("Mul", blocks, as_whole_rows(factors)), as_whole_rows(terms))
    return {"y": graph.reshape(graph.cast(y, graph.dtype), x.shape)}
