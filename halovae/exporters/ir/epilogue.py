"""The body of Epilogue."""

from collections.abc import Mapping, Sequence

import torch

from halovae.bundle.operators import Epilogue, Matrix
from halovae.exporters.ir.arithmetic import identity, mean_square, weighted_sum
from halovae.exporters.ir.dims import volume
from halovae.exporters.ir.graph import Graph, Value


def define(graph: Graph, operator: Epilogue, inputs: Mapping[str, Value]) -> dict[str, Value]:
    products = [inputs[f"product{index}"] for index in range(len(operator.frames))]
    phases = 4 if operator.shuffle else 1
    bias = graph.concat([inputs["bias"]] * phases, 0) if "bias" in inputs else None
    y = _mixed(graph, operator.mix, products, operator.channels * phases, bias)
    if operator.shuffle:
        count, _, rows, columns = y.shape
        y = graph.emit("DepthToSpace", [y], (count, operator.channels, 2 * rows, 2 * columns), blocksize=2)
        y = graph.slice(y, (2, 1, 2 * rows - 1), (3, 1, 2 * columns - 1))
    if "residual" in inputs:
        y = graph.binary("Add", inputs["residual"], y)
    return {"y": y, "moments": _moments(graph, y, operator.groups)} if operator.groups else {"y": y}


def _mixed(graph: Graph, mix: Matrix, products: Sequence[Value], width: int, bias: Value | None) -> Value:
    """The frames that `mix` makes of the products' parts, each `width` channels wide, with the bias added."""

    def biased(x: Value) -> Value:
        return x if bias is None else graph.binary("Add", x, bias)

    matrix, size = torch.tensor(mix, dtype=torch.float64), products[0].shape[2:]
    if mix == identity(len(mix)):
        return biased(graph.concat([_parts_as_frames(graph, product, width) for product in products], 0))
    if graph.planar and len(products) == 1:
        flat = graph.reshape(products[0], (matrix.shape[1], volume((width, *size))))
        return biased(graph.reshape(graph.matmul(graph.constant(matrix), flat), (len(matrix), width, *size)))
    parts = [graph.cast(part, graph.wide) for product in products for part in _parts(graph, product, width)]
    return graph.concat([graph.cast(biased(weighted_sum(graph, row, parts)), graph.dtype) for row in mix], 0)


def _parts(graph: Graph, product: Value, width: int) -> list[Value]:
    frames = [graph.frames(product, index, index + 1) for index in range(graph.count(product))]
    return [part for frame in frames for part in graph.split(frame, 1, product.shape[1] // width)]


def _parts_as_frames(graph: Graph, product: Value, width: int) -> Value:
    count, channels, rows, columns = product.shape
    if graph.planar or channels == width:
        return graph.reshape(product, (count * (channels // width), width, rows, columns))
    return graph.concat(_parts(graph, product, width), 0)


def _moments(graph: Graph, y: Value, groups: int) -> Value:
    """Per channel first, which needs no change of layout; and from deviations, which cannot cancel."""
    count, channels = y.shape[:2]
    grouped = (count, groups, channels // groups)
    wide = graph.cast(y, graph.wide)
    channel_mean = graph.mean(wide, 2, 3)
    channel_variance = graph.reshape(mean_square(graph, graph.binary("Sub", wide, channel_mean), 2, 3), grouped)
    channel_mean = graph.reshape(channel_mean, grouped)
    mean = graph.mean(channel_mean, 2)
    between_channels = mean_square(graph, graph.binary("Sub", channel_mean, mean), 2)
    variance = graph.binary("Add", graph.mean(channel_variance, 2), between_channels)
    return graph.reshape(graph.concat([mean, variance], 0), (2, count, groups))
