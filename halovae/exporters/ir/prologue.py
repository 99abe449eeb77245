"""The body of Prologue."""

from collections.abc import Mapping

import torch

from halovae.bundle.operators import Matrix, Prologue
from halovae.exporters.ir.arithmetic import mean_square, root, selects, silu, weighted_sum
from halovae.exporters.ir.dims import volume
from halovae.exporters.ir.graph import Graph, Value

_ONNX_PADDING = {"zeros": "constant", "reflect": "reflect", "replicate": "edge"}


def define(graph: Graph, operator: Prologue, inputs: Mapping[str, Value]) -> dict[str, Value]:
    current = _bordered(graph, operator, inputs)
    window = graph.concat([inputs["past"], current], 0) if "past" in inputs else current
    mixer = _Mixer(graph, window)
    # The history comes first, so that a backend that fuses nothing can free the window sooner.
    history = {"history": mixer.frames(operator.history)} if operator.history else {}
    outputs, start = {}, 0
    for index, (frames, taps) in enumerate(operator.operands):
        outputs[f"operand{index}"] = mixer.side_by_side(operator.mix[start : start + frames * taps], taps)
        start += frames * taps
    return outputs | history


def _bordered(graph: Graph, operator: Prologue, inputs: Mapping[str, Value]) -> Value:
    """The chunk's frames after the steps on pixels, with their halo and their padding."""
    steps = _PixelSteps(graph, operator, inputs)
    frames = steps.apply(inputs["x"])
    top, left, bottom, right = operator.margins
    margins = {2: (top, bottom), 3: (left, right)}
    if axis := operator.halo_axis:
        before, _ = margins.pop(axis)
        halo = steps.apply(inputs["halo"])
        if "mask" in inputs:
            halo = graph.binary("Mul", halo, graph.cast(graph.slice(inputs["mask"], (axis, 1 - before, 2)), halo.dtype))
        *above, below = graph.split(halo, axis, 1 + before)
        frames = graph.concat([*above, frames, below], axis)
    if any(sum(pair) for pair in margins.values()):
        frames = graph.pad(frames, margins, _ONNX_PADDING[operator.edge])
    return frames


class _PixelSteps:
    """The norm, the activation, the clamp and the channels of ones, for the band's pixels and for its halo's."""

    def __init__(self, graph: Graph, operator: Prologue, inputs: Mapping[str, Value]) -> None:
        self.graph, self.operator, self.inputs = graph, operator, inputs
        if operator.norm == "group":
            count, channels = inputs["x"].shape[:2]
            moments = graph.split(inputs["moments"], 0, 2)
            mean, variance = (graph.reshape(part, (*part.shape[1:], 1)) for part in moments)
            scale = graph.binary("Div", inputs["gamma"], root(graph, variance, operator.eps))
            shift = graph.binary("Sub", inputs["beta"], graph.binary("Mul", mean, scale))
            self.scale, self.shift = (graph.reshape(part, (count, channels, 1, 1)) for part in (scale, shift))

    def apply(self, pixels: Value) -> Value:
        graph, operator = self.graph, self.operator
        if operator.norm != "none" or operator.activation != "none" or operator.clamp:
            pixels = graph.cast(pixels, graph.wide)
        if operator.norm == "group":
            pixels = graph.binary("Add", graph.binary("Mul", pixels, self.scale), self.shift)
        if operator.norm == "pixel":
            size = graph.unary("Sqrt", mean_square(graph, pixels, 1))
            factor = graph.unary("Reciprocal", graph.binary("Max", size, operator.eps))
            pixels = graph.binary("Mul", graph.binary("Mul", pixels, factor), self.inputs["gamma"])
        if operator.activation == "silu":
            pixels = silu(graph, pixels)
        if operator.clamp:
            pixels = graph.clamp(pixels, *operator.clamp)
        pixels = graph.cast(pixels, graph.dtype)
        if operator.ones:
            pixels = graph.pad(pixels, {1: (0, operator.ones)}, "constant", 1.0)
        return pixels


class _Mixer:
    """Makes frames from those of a window, each by a row of a matrix."""

    def __init__(self, graph: Graph, window: Value) -> None:
        self.graph, self.window = graph, window
        self.wide = [graph.cast(graph.frames(window, i, i + 1), graph.wide) for i in range(graph.count(window))]

    def side_by_side(self, rows: Matrix, taps: int) -> Value:
        """Each run of `taps` frames becomes the channels of one frame."""
        graph, (_, channels, *size) = self.graph, self.window.shape
        if not graph.planar:
            return graph.concat([self.frames(rows[tap::taps]) for tap in range(taps)], 1)
        # In planar memory a reshape is free, and any mix of whole frames is one matrix product.
        if all(map(selects, rows)):
            mixed = self.frames(rows)
        else:
            flat = graph.reshape(self.window, (len(self.wide), volume((channels, *size))))
            mixed = graph.matmul(graph.constant(torch.tensor(rows, dtype=torch.float64)), flat)
        return graph.reshape(mixed, (len(rows) // taps, taps * channels, *size))

    def frames(self, rows: Matrix) -> Value:
        graph = self.graph
        pieces: list[Value | range] = []  # copies of consecutive frames stay one slice
        for row in rows:
            if not selects(row):
                pieces.append(graph.cast(weighted_sum(graph, row, self.wide), graph.dtype))
            elif not any(row):
                pieces.append(graph.zeros((graph.batch, *self.window.shape[1:]), graph.dtype))
            elif pieces and isinstance(pieces[-1], range) and pieces[-1].stop == row.index(1):
                pieces[-1] = range(pieces[-1].start, pieces[-1].stop + 1)
            else:
                pieces.append(range(row.index(1), row.index(1) + 1))
        values = [graph.frames(self.window, p.start, p.stop) if isinstance(p, range) else p for p in pieces]
        return graph.concat(values, 0)
