"""The body of Prologue."""

from collections.abc import Mapping

import torch

from halovae.bundle.operators import Matrix, Prologue
from halovae.exporters.ir.arithmetic import activated, mean_square, needs_arithmetic, sqrt_with_eps, weighted_sum
from halovae.exporters.ir.dims import volume
from halovae.exporters.ir.graph import AxisRange, Graph, Value

_ONNX_PADDING = {"zeros": "constant", "reflect": "reflect", "replicate": "edge"}


def define(graph: Graph, operator: Prologue, inputs: Mapping[str, Value]) -> dict[str, Value]:
    sources = _bordered(graph, operator, inputs)
    if "past" in inputs:
        sources = graph.concat([inputs["past"], sources], axis=0)
    mixer = _Mixer(graph, sources)
    # The history is computed first, so that a backend that fuses nothing can free the sources sooner.
    history = mixer.frames(operator.history, graph.dtype) if operator.history else None
    operands = _operands(mixer, operator)
    outputs = {f"operand{index}": operand for index, operand in enumerate(operands)}
    if history is not None:
        outputs["history"] = history
    return outputs


def _operands(mixer: "_Mixer", operator: Prologue) -> list[Value]:
    """Returns the operands, which it computes from the last to the first.

    In that order, TensorRT lets one more of the convolutions write where a spent operand was.
    """
    dtype = torch.float16 if operator.float16_operands else mixer.graph.dtype
    backwards = []
    stop = len(operator.mix)
    for frames, taps in reversed(operator.operands):
        start = stop - frames * taps
        backwards.append(mixer.side_by_side(operator.mix[start:stop], taps, dtype))
        stop = start
    return backwards[::-1]


def _bordered(graph: Graph, operator: Prologue, inputs: Mapping[str, Value]) -> Value:
    """Returns the chunk's frames after the steps on pixels, with their halo and their padding."""
    steps = _PixelSteps(graph, operator, inputs)
    frames = steps.apply(inputs["x"])
    top, left, bottom, right = operator.margins
    margins = {2: (top, bottom), 3: (left, right)}
    if operator.halo_axis != 0:
        lines_before, _ = margins.pop(operator.halo_axis)
        halo = steps.apply(inputs["halo"])
        frames = _with_halo(graph, frames, halo, inputs.get("mask"), operator.halo_axis, lines_before)
    if operator.edge == "circular":  # not every backend has ONNX's mode for it
        for axis, (before, after) in margins.items():
            length = frames.shape[axis]
            ends = [AxisRange(axis, length - before, length), AxisRange(axis, 0, length), AxisRange(axis, 0, after)]
            frames = graph.concat([graph.slice(frames, end) for end in ends if end.length != 0], axis)
    elif any(margin != (0, 0) for margin in margins.values()):
        frames = graph.pad(frames, margins, _ONNX_PADDING[operator.edge])
    return frames


def _with_halo(graph: Graph, band: Value, halo: Value, mask: Value | None, axis: int, before: int) -> Value:
    """Joins a band with its halo, which holds `before` lines that come before the band, and then those after it."""
    if mask is not None:
        if before == 0:  # the mask always has an entry for both lines
            mask = graph.slice(mask, AxisRange(axis, start=1, stop=2))
        halo = graph.binary("Mul", halo, graph.cast(mask, halo.dtype))
    ends = (AxisRange(axis, 0, before), AxisRange(axis, before, halo.shape[axis]))
    leading, trailing = ([graph.slice(halo, end)] if end.length else [] for end in ends)
    return graph.concat([*leading, band, *trailing], axis)


class _PixelSteps:
    """Applies the norm, the activation, the clamp and the channels of ones, to a band's pixels and to its halo's."""

    def __init__(self, graph: Graph, operator: Prologue, inputs: Mapping[str, Value]) -> None:
        self.graph = graph
        self.operator = operator
        self.inputs = inputs
        if operator.norm == "group":
            self.scale, self.shift = self._group_scale_and_shift()

    def _group_scale_and_shift(self) -> tuple[Value, Value]:
        """Returns the group norm as `x * scale + shift`, each of shape (frames, channels, 1, 1)."""
        graph, inputs = self.graph, self.inputs
        _, frames, groups = inputs["moments"].shape
        mean, variance = graph.split(inputs["moments"], axis=0, count=2)
        mean = graph.reshape(mean, (frames, groups, 1))
        variance = graph.reshape(variance, (frames, groups, 1))
        # gamma and beta are (groups, channels of a group)
        scale = graph.binary("Div", inputs["gamma"], sqrt_with_eps(graph, variance, self.operator.eps))
        shift = graph.binary("Sub", inputs["beta"], graph.binary("Mul", mean, scale))
        per_channel = (*inputs["x"].shape[:2], 1, 1)
        return graph.reshape(scale, per_channel), graph.reshape(shift, per_channel)

    def apply(self, raw: Value) -> Value:
        graph, operator = self.graph, self.operator
        pixels = raw
        if operator.norm != "none" or operator.activation != "none" or operator.clamp:
            pixels = graph.cast(pixels, graph.wide)
        if operator.norm == "group":
            pixels = graph.binary("Add", graph.binary("Mul", pixels, self.scale), self.shift)
        if operator.norm == "pixel":
            size = graph.unary("Sqrt", self._mean_square_of_channels(raw))
            factor = graph.unary("Reciprocal", graph.binary("Max", size, operator.eps))
            pixels = graph.binary("Mul", graph.binary("Mul", pixels, factor), self.inputs["gamma"])
        if operator.norm == "rms":
            size = sqrt_with_eps(graph, self._mean_square_of_channels(raw), operator.eps)
            pixels = graph.binary("Mul", pixels, graph.unary("Reciprocal", size))
            for op, name in (("Mul", "gamma"), ("Add", "beta")):
                if name in self.inputs:
                    pixels = graph.binary(op, pixels, graph.reshape(self.inputs[name], (raw.shape[1], 1, 1)))
        pixels = activated(graph, pixels, operator.activation, self.inputs.get("slopes", operator.slope))
        if operator.clamp:
            pixels = graph.clamp(pixels, *operator.clamp)
        pixels = graph.cast(pixels, graph.dtype)
        if operator.ones:
            pixels = graph.pad(pixels, {1: (0, operator.ones)}, "constant", fill=1.0)
        return pixels

    def _mean_square_of_channels(self, raw: Value) -> Value:
        graph = self.graph
        if raw.dtype == graph.wide:
            return mean_square(graph, raw, axes=[1])
        # The reduction widens a view of its own. If it shared the other steps' cast, TensorRT would store that cast.
        wide = graph.cast(graph.channels_to_last(raw), graph.wide)
        return graph.channels_from_last(mean_square(graph, wide, axes=[3]))


class _Mixer:
    """Makes new frames as weighted sums of the source frames. A row of a matrix holds the weights of one new frame."""

    def __init__(self, graph: Graph, sources: Value) -> None:
        self.graph = graph
        self.sources = sources
        self.wide_frames = [graph.cast(frame, graph.wide) for frame in graph.each_frame(sources)]

    def side_by_side(self, rows: Matrix, taps: int, dtype: torch.dtype) -> Value:
        """Returns the frames of `rows`, with each run of `taps` frames joined into the channels of one."""
        graph = self.graph
        if not graph.planar:
            return graph.concat([self.frames(rows[tap::taps], dtype) for tap in range(taps)], axis=1)
        # In planar memory a reshape is free, and any mix of frames is one matrix product.
        _, channels, height, width = self.sources.shape
        if any(needs_arithmetic(row) for row in rows):
            flat = graph.reshape(self.sources, (len(self.wide_frames), volume((channels, height, width))))
            mixed = graph.matmul(graph.constant(torch.tensor(rows, dtype=torch.float64)), flat)
        else:
            mixed = self.frames(rows, dtype)
        return graph.reshape(mixed, (len(rows) // taps, taps * channels, height, width))

    def frames(self, rows: Matrix, dtype: torch.dtype) -> Value:
        """Returns a frame for each row."""
        graph = self.graph
        pieces: list[Value | range] = []  # a range stands for copies of consecutive sources, which take one slice
        for row in rows:
            if needs_arithmetic(row):
                pieces.append(graph.cast(weighted_sum(graph, row, self.wide_frames), dtype))
            elif not any(row):
                pieces.append(graph.zeros((graph.batch, *self.sources.shape[1:]), dtype))
            else:
                source = row.index(1)
                previous = pieces[-1] if pieces else None
                if isinstance(previous, range) and previous.stop == source:
                    pieces[-1] = range(previous.start, source + 1)
                else:
                    pieces.append(range(source, source + 1))
        values = [
            graph.slice_frames(self.sources, piece.start, piece.stop) if isinstance(piece, range) else piece
            for piece in pieces
        ]
        return graph.concat([graph.cast(value, dtype) for value in values], axis=0)
