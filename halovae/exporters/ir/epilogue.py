"""The body of Epilogue."""

from collections.abc import Mapping, Sequence

import torch

from halovae.bundle.operators import Epilogue, Matrix
from halovae.exporters.ir.arithmetic import identity, mean_square, weighted_sum
from halovae.exporters.ir.dims import volume
from halovae.exporters.ir.graph import AxisRange, Graph, Value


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
        outputs["moments"] = _moments(graph, y, operator.groups, _first_axes(graph, operator))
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

    parts = [part for product in products for part in _parts(graph, product, part_channels)]
    if graph.dtype == graph.wide:
        return graph.concat([biased(weighted_sum(graph, row, parts)) for row in mix], axis=0)
    return _mixed_widely(graph, mix, parts, bias)


def _mixed_widely(graph: Graph, mix: Matrix, parts: Sequence[Value], bias: Value | None) -> Value:
    """Mixes 16-bit parts in float32, and rounds each frame once.

    The transposes move nothing in channels-last memory. Without them, TensorRT pulls each cast and some of the sums
    into the convolution before it, and so keeps whole frames in float32.
    """
    wide_parts = [graph.cast(graph.channels_to_last(part), graph.wide) for part in parts]
    frames = [weighted_sum(graph, row, wide_parts) for row in mix]
    if bias is not None:
        bias = graph.reshape(bias, bias.shape[:1])
        frames = [graph.binary("Add", frame, bias) for frame in frames]
    rounded = [graph.cast(frame, graph.dtype) for frame in frames]
    return graph.channels_from_last(graph.concat(rounded, axis=0))


def _parts(graph: Graph, product: Value, part_channels: int) -> list[Value]:
    """Returns the parts of a product's first frame, then those of its second, and so on."""
    frames, count = list(graph.each_frame(product)), product.shape[1] // part_channels
    return [part for frame in frames for part in graph.split(frame, axis=1, count=count)]


def _parts_as_frames(graph: Graph, product: Value, part_channels: int) -> Value:
    count, channels, rows, columns = product.shape
    if graph.planar or channels == part_channels:
        return graph.reshape(product, (count * (channels // part_channels), part_channels, rows, columns))
    return graph.concat(_parts(graph, product, part_channels), axis=0)


def _shuffled(graph: Graph, phases: Value, channels: int) -> Value:
    """Spreads the four quarters of the channels over blocks of 2x2 pixels, and cuts off the outermost lines."""
    count, _, rows, columns = phases.shape
    if phases.dtype != torch.bfloat16:
        y = graph.emit("DepthToSpace", [phases], (count, channels, 2 * rows, 2 * columns), blocksize=2)
    else:  # ONNX Runtime's CUDA provider has no DepthToSpace in bfloat16
        blocks = graph.reshape(phases, (count, 2, 2, channels, rows, columns))
        blocks = graph.transpose(blocks, (0, 4, 1, 5, 2, 3))  # (count, rows, 2, columns, 2, channels)
        # The reshape copies, and with the channels last it leaves the result in the bundle's layout.
        y = graph.channels_from_last(graph.reshape(blocks, (count, 2 * rows, 2 * columns, channels)))
    return graph.slice(y, *(AxisRange(axis, start=1, stop=y.shape[axis] - 1) for axis in (2, 3)))


def _first_axes(graph: Graph, operator: Epilogue) -> list[int]:
    """Returns the axes of `y` that the first reduction of its moments covers.

    TensorRT takes both moments of a row in one kernel, whereas for a whole channel it may store `y` in float32. After a
    shuffle it is the rows that take more scratch. A float32 graph needs rows for their precision: ONNX Runtime sums
    in order, and on a whole channel of 512x512 that puts SDXL's encoder off by 1e-4.
    """
    if operator.shuffle and graph.dtype != graph.wide:
        return [2, 3]
    return [3]


def _moments(graph: Graph, y: Value, groups: int, first_axes: Sequence[int]) -> Value:
    """Returns the mean and the variance of each frame's groups, as (2, frames, groups).

    They are first taken along `first_axes`, for pieces of single channels, which needs no change of layout. The
    variance comes from squared deviations, because E[x^2] - E[x]^2 would cancel.
    """
    wide = graph.cast(y, graph.wide)
    piece_mean = graph.mean(wide, first_axes)
    piece_variance = mean_square(graph, graph.binary("Sub", wide, piece_mean), first_axes)

    count, channels, pieces_per_channel, _ = piece_mean.shape
    grouped = (count, groups, channels // groups * pieces_per_channel)
    piece_variance = graph.reshape(piece_variance, grouped)
    piece_mean = graph.reshape(piece_mean, grouped)

    mean = graph.mean(piece_mean, axes=[2])
    offset = graph.binary("Sub", piece_mean, mean)
    about_mean = graph.binary("Add", piece_variance, graph.binary("Mul", offset, offset))
    variance = graph.mean(about_mean, axes=[2])
    return graph.reshape(_stacked(graph, mean, variance), (2, count, groups))


def _stacked(graph: Graph, first: Value, second: Value) -> Value:
    """Stacks two small tensors by a sum, which TensorRT fuses with the reductions before it. A Concat it would not."""
    places = torch.eye(2).view(2, 2, *[1] * len(first.shape))
    return graph.binary("Add", graph.binary("Mul", first, places[0]), graph.binary("Mul", second, places[1]))
