"""The body of Epilogue."""

from collections.abc import Mapping, Sequence

import torch

from halovae.bundle.operators import Epilogue, Matrix
from halovae.exporters.ir.arithmetic import identity, mean_square, weighted_sum
from halovae.exporters.ir.dims import volume
from halovae.exporters.ir.graph import Graph, Span, Value


def define(graph: Graph, operator: Epilogue, inputs: Mapping[str, Value]) -> dict[str, Value]:
    products = [inputs[f"product{index}"] for index in range(len(operator.frames))]
    phases = 4 if operator.shuffle else 1
    bias = graph.concat([inputs["bias"]] * phases, axis=0) if "bias" in inputs else None
    y = _mixed(graph, operator.mix, products, bias, part_channels=operator.channels * phases)
    if operator.shuffle:
        y = _shuffled(graph, y, operator.channels)
    if "residual" in inputs:
        y = graph.binary("Add", inputs["residual"], y)
    outputs = {"y": y}
    if operator.groups:
        outputs["moments"] = _moments(graph, y, operator.groups)
    return outputs


def _mixed(graph: Graph, mix: Matrix, products: Sequence[Value], bias: Value | None, part_channels: int) -> Value:
    """Returns the frames that `mix` makes of the products' parts, with the bias added."""

    def biased(x: Value) -> Value:
        return x if bias is None else graph.binary("Add", x, bias)

    if mix == identity(len(mix)):
        return biased(graph.concat([_parts_as_frames(graph, product, part_channels) for product in products], axis=0))

    if graph.planar and len(products) == 1:  # the parts lie end to end, so the mix is one matrix product
        matrix = torch.tensor(mix, dtype=torch.float64)
        frame_count, part_count = matrix.shape
        part_shape = (part_channels, *products[0].shape[2:])
        flat = graph.reshape(products[0], (part_count, volume(part_shape)))
        return biased(graph.reshape(graph.matmul(graph.constant(matrix), flat), (frame_count, *part_shape)))

    parts = []
    for product in products:
        parts += [graph.cast(part, graph.wide) for part in _parts(graph, product, part_channels)]
    frames = [graph.cast(biased(weighted_sum(graph, row, parts)), graph.dtype) for row in mix]
    return graph.concat(frames, axis=0)


def _parts(graph: Graph, product: Value, part_channels: int) -> list[Value]:
    """Returns the parts of a product's first frame, then those of its second, and so on."""
    frames = list(graph.each_frame(product))
    parts = []
    for frame in frames:
        parts += graph.split(frame, axis=1, count=product.shape[1] // part_channels)
    return parts


def _parts_as_frames(graph: Graph, product: Value, part_channels: int) -> Value:
    count, channels, rows, columns = product.shape
    if graph.planar or channels == part_channels:
        return graph.reshape(product, (count * (channels // part_channels), part_channels, rows, columns))
    return graph.concat(_parts(graph, product, part_channels), axis=0)


def _shuffled(graph: Graph, phases: Value, channels: int) -> Value:
    """Spreads the four quarters of the channels over blocks of 2x2 pixels, and cuts off the outermost lines."""
    count, _, rows, columns = phases.shape
    if graph.planar:
        y = graph.emit("DepthToSpace", [phases], (count, channels, 2 * rows, 2 * columns), blocksize=2)
    else:  # ONNX Runtime's CUDA provider has no DepthToSpace in bfloat16
        blocks = graph.reshape(phases, (count, 2, 2, channels, rows, columns))
        blocks = graph.transpose(blocks, (0, 4, 1, 5, 2, 3))  # (count, rows, 2, columns, 2, channels)
        # The reshape copies, and with the channels last it leaves the result in the bundle's layout.
        pixels = graph.reshape(blocks, (count, 2 * rows, 2 * columns, channels))
        y = graph.transpose(pixels, (0, 3, 1, 2))
    return graph.slice(y, Span(axis=2, start=1, stop=2 * rows - 1), Span(axis=3, start=1, stop=2 * columns - 1))


def _moments(graph: Graph, y: Value, groups: int) -> Value:
    """Returns the mean and the variance of each frame's groups, as (2, frames, groups).

    They are taken per channel first, which needs no change of layout. The variance comes from squared deviations,
    because E[x^2] - E[x]^2 would cancel.
    """
    count, channels = y.shape[:2]
    grouped = (count, groups, channels // groups)
    wide = graph.cast(y, graph.wide)
    channel_mean = graph.mean(wide, axes=[2, 3])
    channel_variance = mean_square(graph, graph.binary("Sub", wide, channel_mean), axes=[2, 3])
    channel_variance = graph.reshape(channel_variance, grouped)
    channel_mean = graph.reshape(channel_mean, grouped)

    mean = graph.mean(channel_mean, axes=[2])
    between_channels = mean_square(graph, graph.binary("Sub", channel_mean, mean), axes=[2])
    within_channels = graph.mean(channel_variance, axes=[2])
    variance = graph.binary("Add", within_channels, between_channels)
    return graph.reshape(graph.concat([mean, variance], axis=0), (2, count, groups))
