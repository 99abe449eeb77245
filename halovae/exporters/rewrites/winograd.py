"""Winograd's F(m, 3) along time: m frames from m + 2 two-dimensional convolutions, not 3m.

Legal for three taps and time stride 1. The transforms are sums of whole frames, so they never touch a halo.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from halovae.exporters.filters import Filter
from halovae.exporters.graph import Value
from halovae.exporters.tracer import Tracer

NAMES = {4: "winograd-4", 2: "winograd-2"}

# Point 1 comes first: its product enters every output with factor 1, so it carries the bias. The points for m = 4
# amplify rounding 2.5 times on unrelated frames, where the customary 0, 1, -1, 2, -2 amplify it 3.3 times.
_POINTS = {2: (1.0, 0.0, -1.0), 4: (1.0, 0.0, -0.75, 0.5, -2.0)}
_MIN_CHANNELS = 8  # on fewer inputs, the output transform costs more than the multiplications saved


@cache
def matrices(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The transforms of inputs, taps and products: y = products @ ((taps @ w) * (inputs @ x))."""

    def powers(count: int) -> Tensor:
        rows = [[point**power for power in range(count)] for point in _POINTS[size]]
        return torch.tensor([*rows, [0.0] * (count - 1) + [1.0]], dtype=torch.float64)

    inputs = torch.linalg.inv(powers(size + 2)).T
    inputs[inputs.abs() < 1e-12] = 0
    gain = inputs.abs().sum(1, keepdim=True)  # moved to the taps, so that no input grows
    return inputs / gain, powers(3) * gain, powers(size).T


def block_size(tracer: Tracer, frames: Value, kernel: Filter, normalised: bool) -> int | None:
    """The m to use, if any. Products can outgrow the result, so float16 needs an input that a norm has bounded."""
    if kernel.taps != 3 or kernel.stride[0] != 1 or kernel.weight.shape[1] < _MIN_CHANNELS:
        return None
    if tracer.graph.dtype == torch.float16 and not normalised:
        return None
    outputs = tracer.count(frames) - 2
    return next((m for m, name in NAMES.items() if name in tracer.options.rewrites and outputs % m == 0), None)


def convolve(tracer: Tracer, frames: Value, kernel: Filter, size: int) -> Value:
    taps = torch.einsum("pt,oitrc->poirc", matrices(size)[1].to(kernel.weight.device), kernel.weight)
    planar = tracer.graph.dtype == tracer.graph.wide and tracer.options.batch == 1
    results = []
    for start in range(0, tracer.count(frames) - 2, size):
        if planar:
            results.append(_planar(tracer, tracer.frames(frames, start, start + size + 2), taps, kernel))
        else:
            block = [tracer.frames(frames, index, index + 1) for index in range(start, start + size + 2)]
            results += _framewise(tracer, block, taps, kernel)
    return tracer.graph.concat(results, 0)


def _planar(tracer: Tracer, frames: Value, taps: Tensor, kernel: Filter) -> Value:
    """For planar memory, as on a CPU: each transform is one matrix product, around one grouped convolution."""
    graph, points = tracer.graph, len(taps)
    inputs, _, products = matrices(points - 2)
    _, channels, rows, columns = frames.shape
    mixed = graph.matmul(graph.constant(inputs), graph.reshape(frames, (points, channels * rows * columns)))
    bias = (
        None if kernel.bias is None else torch.cat([kernel.bias, kernel.bias.new_zeros((points - 1) * taps.shape[1])])
    )
    mixed = graph.reshape(mixed, (1, points * channels, rows, columns))
    y = graph.conv(mixed, taps.flatten(0, 1), bias, kernel.stride[1], kernel.pads, groups=points)
    frame = (taps.shape[1], *y.shape[2:])
    y = graph.matmul(graph.constant(products), graph.reshape(y, (points, frame[0] * frame[1] * frame[2])))
    return graph.reshape(y, (points - 2, *frame))


def _framewise(tracer: Tracer, frames: Sequence[Value], taps: Tensor, kernel: Filter) -> list[Value]:
    """For any layout: elementwise sums, which a GPU compiler fuses with their neighbours."""
    graph = tracer.graph
    inputs, _, products = matrices(len(taps) - 2)
    mixed = _sums(tracer, inputs, frames)
    results = [
        graph.conv(frame, weight, None if point else kernel.bias, kernel.stride[1], kernel.pads)
        for point, (frame, weight) in enumerate(zip(mixed, taps, strict=True))
    ]
    return _sums(tracer, products, results)


def _sums(tracer: Tracer, matrix: Tensor, frames: Sequence[Value]) -> list[Value]:
    graph = tracer.graph
    wide = [graph.cast(frame, graph.wide) for frame in frames]
    results = []
    for row in matrix.tolist():
        total = None
        for factor, frame in zip(row, wide, strict=True):
            if factor:
                term = frame if factor == 1 else graph.binary("Mul", frame, factor)
                total = term if total is None else graph.binary("Add", total, term)
        assert total is not None
        results.append(graph.cast(total, graph.dtype))
    return results
