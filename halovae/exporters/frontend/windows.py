"""Converts what slides a window over the frame: convolutions and their padding, pools, and resamplers.

All become a `Conv`, or a reshape if their windows do not overlap. Arguments are named as torch's are.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import product
from typing import NamedTuple

import sympy
import torch
from torch import Tensor
from torch.nn import functional

from halovae.bundle.traits import Padding
from halovae.exporters.frontend.arithmetic import add, affine, filled, zeros_of_size
from halovae.exporters.frontend.sizes import BATCH, Size, quotient
from halovae.exporters.frontend.statistics import amax, mean
from halovae.exporters.frontend.steps import FrameShape
from halovae.exporters.frontend.views import View, concatenated, copies, is_fixed
from halovae.models.nn.layers import NO_MARGINS, Conv, Margins, double_size
from halovae.models.nn.pointwise import frozen

_EDGES: dict[str, Padding] = {
    "constant": "zeros",
    "reflect": "reflect",
    "replicate": "replicate",
    "circular": "circular",
}
_MOST_PHASES = 16  # of a resampler along one axis
_PROBED_BLOCKS = 9  # so that the one in the middle is beyond the reach of the edges


class Padded(NamedTuple):
    """Frames with padding, which only a window can take."""

    view: View
    margins: Margins
    edge: Padding


def pad(x: View | Padded, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> View | Padded:
    if not any(pad):
        return x
    if not all(isinstance(lines, int) for lines in pad):
        raise NotImplementedError("its padding depends on the frame's size")
    view = x.view if isinstance(x, Padded) else x
    pairs = dict(zip(range(-1, -view.ndim - 1, -1), zip(pad[::2], pad[1::2], strict=False), strict=False))
    if isinstance(x, View) and mode == "constant":
        for index in [index for index in pairs if is_fixed(x.dimensions[index])]:
            x = with_constants(x, index, *pairs.pop(index), value or 0.0)
    if not any(map(any, pairs.values())):
        return x
    (left, right), (top, bottom) = pairs.pop(-1, (0, 0)), pairs.pop(-2, (0, 0))
    margins = Margins(top, left, bottom, right)
    if value or min(margins) < 0 or any(map(any, pairs.values())):
        raise NotImplementedError("it may only add lines around a frame: of zeros, or copies of its own")
    return _with_margins(x, margins, _EDGES[mode])


def with_constants(x: View, index: int, before: int, after: int, value: float) -> View:
    x = x.narrowed(index, max(-before, 0), x.shape[index] - max(-after, 0))
    if max(before, after) <= 0:
        return x
    one = filled(x.narrowed(index, 0, 1), value)
    leading, trailing = ([one.with_dimension(index, copies(count))] if count > 0 else [] for count in (before, after))
    return concatenated([*leading, x, *trailing], index)


def _with_margins(x: View | Padded, margins: Margins, edge: Padding = "zeros") -> Padded:
    if isinstance(x, View):
        return Padded(x, margins, edge)
    if margins == NO_MARGINS:
        return x
    if edge != x.edge or edge in ("reflect", "circular"):
        raise NotImplementedError(f"it pads with {x.edge} and then with {edge}")
    return Padded(x.view, Margins(*map(sum, zip(x.margins, margins, strict=True))), edge)


def _pair(value: Sequence[int] | int) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _same(what: str, value: Sequence[int] | int) -> int:
    rows, columns = _pair(value)
    if rows != columns:
        raise NotImplementedError(f"its {what} must be the same along rows and columns, found {rows} and {columns}")
    return rows


def _filtered(
    x: Padded, weight: Tensor, bias: Tensor | None = None, stride: int = 1, dilation: int = 1, groups: int = 1
) -> View:
    source = x.view.as_frames()
    outputs, _, *window = weight.shape
    top, left, bottom, right = x.margins
    if not x.view.has_lines and (window != [1, 1] or any(x.margins)):
        raise NotImplementedError("it slides a window over one pixel that stands for a whole frame")
    lines = []
    for size, side, margin in zip(source.shape[1:], window, (top + bottom, left + right), strict=True):
        lines.append(quotient(size, stride) if x.view.has_lines else 1)
        if lines[-1] is None or not 0 < dilation * (side - 1) + 1 - margin <= stride:
            raise NotImplementedError(
                f"its window of {window[0]}x{window[1]} with the padding {tuple(x.margins)} makes the frame larger or "
                "smaller by some lines, and only a size that stays in proportion to the input's divides into bands"
            )
    with torch.device("meta"):
        layer = Conv(
            source.shape.channels,
            outputs,
            (1, window[0], window[1]),
            (1, stride),
            space=x.edge,
            groups=groups,
            dilation=dilation,
            margins=x.margins,
        )
    layer.weight, layer.bias = frozen(weight.unsqueeze(2)), frozen(torch.zeros(outputs) if bias is None else bias)
    return View.of_frames(source.then(layer, shape=FrameShape(outputs, *lines)), BATCH)


def conv2d(
    x: View | Padded,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] | int = 1,
    padding: Sequence[int] | int | str = 0,
    dilation: Sequence[int] | int = 1,
    groups: int = 1,
) -> View:
    if not isinstance(weight, Tensor) or isinstance(bias, View):
        raise NotImplementedError("its filters depend on the input")
    reaches = [each * (side - 1) for each, side in zip(_pair(dilation), weight.shape[2:], strict=True)]
    if isinstance(padding, str):
        rows, columns = reaches if padding == "same" else (0, 0)
        margins = Margins(rows // 2, columns // 2, rows - rows // 2, columns - columns // 2)
    else:
        margins = Margins(*_pair(padding) * 2)
    dilations = [each for each, reach in zip(_pair(dilation), reaches, strict=True) if reach] or [1]
    stride, dilation = _same("stride", stride), _same("dilation", dilations)
    return _filtered(_with_margins(x, margins), weight, bias, stride, dilation, groups)


def conv_transpose2d(
    x: View,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] | int = 1,
    padding: Sequence[int] | int = 0,
    output_padding: Sequence[int] | int = 0,
    groups: int = 1,
    dilation: Sequence[int] | int = 1,
) -> View:
    """Becomes a plain convolution that makes a block of pixels of each, with none of the zeros between them."""
    factor = _same("stride", stride)
    by_axis = []
    for side, lost, added, step in zip(weight.shape[2:], *map(_pair, (padding, output_padding, dilation)), strict=True):
        if step * (side - 1) + 1 + added - 2 * lost != factor:
            raise NotImplementedError(
                f"its result must be {factor} times as large as its input, and not a few lines off"
            )
        # A tap takes input line i to output line factor * (i + shift) + phase.
        by_axis.append([divmod(tap * step - lost, factor) for tap in range(side)])
    (top, bottom), (left, right) = ((max(max(taps)[0], 0), max(-min(taps)[0], 0)) for taps in by_axis)
    filters = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)  # (outputs, inputs of a group, ...)
    blocks = filters.new_zeros(len(filters), factor, factor, filters.shape[1], top + 1 + bottom, left + 1 + right)
    for (row, (down, row_phase)), (column, (across, column_phase)) in product(*map(enumerate, by_axis)):
        blocks[:, row_phase, column_phase, :, top - down, left - across] = filters[:, :, row, column]
    biases = None if bias is None else bias.repeat_interleave(factor**2)
    padded = Padded(x, Margins(top, left, bottom, right), "zeros")
    return pixel_shuffle(_filtered(padded, blocks.flatten(0, 2), biases, groups=groups), factor)


def _each_channel(x: Padded, filters: Tensor, stride: int) -> View:
    """Applies all of `filters`, which are (count, rows, columns), to each channel."""
    count = x.view.as_frames().shape.channels
    return _filtered(x, filters.repeat(count, 1, 1).unsqueeze(1), stride=stride, groups=count)


# Blocks of pixels


def pixel_shuffle(x: View, upscale_factor: int) -> View:
    side = upscale_factor
    batch, count, rows, columns = x.shape
    blocks = x.reshaped((batch, count // side**2, side, side, rows, columns)).permuted((0, 1, 4, 2, 5, 3))
    return blocks.reshaped((batch, count // side**2, rows * side, columns * side))


def pixel_unshuffle(x: View, downscale_factor: int) -> View:
    blocks = _in_blocks(x, (downscale_factor, downscale_factor))
    batch, count, rows, _, columns, _ = blocks.shape
    return blocks.permuted((0, 1, 3, 5, 2, 4)).reshaped((batch, count * downscale_factor**2, rows, columns))


def _in_blocks(x: View, block: tuple[int, int]) -> View:
    """Returns (B, C, rows, rows of a block, columns, columns of a block)."""
    batch, count, *lines = x.shape
    rows, columns = map(quotient, lines, block)
    if rows is None or columns is None:
        raise NotImplementedError(f"its blocks of {block[0]}x{block[1]} do not divide {tuple(lines)}")
    return x.reshaped((batch, count, rows, block[0], columns, block[1]))


# Pools


def avg_pool2d(
    x: View | Padded,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> View:
    window, margins = _pair(kernel_size), Margins(*_pair(padding) * 2)
    divisor = divisor_override or math.prod(window)
    if isinstance(x, View) and _pair(stride or window) == window and not any(margins):
        return affine(mean(_in_blocks(x, window), (3, 5)), math.prod(window) / divisor)
    if any(margins) and not count_include_pad and not divisor_override:
        raise NotImplementedError("its windows at the frame's edge have another divisor; set count_include_pad")
    return _each_channel(
        _with_margins(x, margins), torch.full((1, *window), 1 / divisor), _same("stride", stride or window)
    )


def max_pool2d(
    x: View | Padded,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    ceil_mode: bool = False,
) -> View:
    window, margins = _pair(kernel_size), Margins(*_pair(padding) * 2)
    if _pair(dilation) != (1, 1):
        raise NotImplementedError("a pool cannot have a dilation")
    if isinstance(x, View) and _pair(stride or window) == window and not any(margins):
        return amax(_in_blocks(x, window), (3, 5))
    area = math.prod(window)
    padded = _with_margins(x, margins, "replicate")  # a copy of the edge changes no maximum
    taps = _each_channel(padded, torch.eye(area).view(area, *window), _same("stride", stride or window))
    batch, count, rows, columns = taps.shape
    return amax(taps.reshaped((batch, count // area, area, rows, columns)), 2)


def adaptive_avg_pool2d(x: View, output_size: Sequence[Size]) -> View:
    if tuple(output_size) == (1, 1):
        return mean(x, (-2, -1), keepdim=True)
    window = list(map(quotient, x.shape[-2:], output_size))
    if not all(isinstance(side, int) for side in window):
        raise NotImplementedError(f"its cells for a result of {tuple(output_size)} grow with the frame")
    return avg_pool2d(x, window)  # type: ignore[arg-type]


# Resamplers


def resampled(mode: str, x: View, shape: Sequence[Size], align_corners: bool | None = None) -> View:
    """Resizes (B, C, H, W) to `shape`, as `interpolate` does."""
    source = x.as_frames()
    if not x.has_lines:
        return add(zeros_of_size(source.builder, *shape[2:]), x)
    ratios = [sympy.cancel(sympy.sympify(new) / old) for new, old in zip(shape[2:], x.shape[2:], strict=True)]
    if not all(ratio.is_Rational and max(ratio.p, ratio.q) <= _MOST_PHASES for ratio in ratios):
        raise NotImplementedError(f"it resizes {x.shape[2:]} to {tuple(shape[2:])}, which is no simple ratio")
    if ratios == [1, 1]:
        return x
    if align_corners:
        raise NotImplementedError("with align_corners, its weights depend on the frame's size")
    if mode.startswith("nearest") and ratios == [2, 2]:
        return View.of_frames(source.then(double_size, shape=FrameShape(*shape[1:])), BATCH)
    if mode.startswith("nearest") and all(ratio.is_Integer for ratio in ratios):
        for index, ratio in zip((2, 3), ratios, strict=True):
            x = x.with_dimension(index, x.dimensions[index] + copies(int(ratio)))
        return x
    if ratios[0] != ratios[1]:
        raise NotImplementedError(f"it resizes rows by {ratios[0]} and columns by {ratios[1]}")
    ratio = Fraction(int(ratios[0].p), int(ratios[0].q))
    taps, before, after = _resampling_taps(mode, ratio)
    filters = torch.einsum("pr,qc->pqrc", taps, taps).flatten(0, 1)
    padded = Padded(x, Margins(before, before, after, after), "replicate")
    return pixel_shuffle(_each_channel(padded, filters, stride=ratio.denominator), ratio.numerator)


def _resampling_taps(mode: str, ratio: Fraction) -> tuple[Tensor, int, int]:
    """Returns the weights with which torch makes each line of a block, and the lines that they reach before and after.

    They are measured, on a frame in which each channel has one line of ones.
    """
    outputs, inputs = ratio.numerator, ratio.denominator
    impulses = torch.eye(inputs * _PROBED_BLOCKS, dtype=torch.float64)[None, :, :, None]
    responses = functional.interpolate(impulses, (outputs * _PROBED_BLOCKS, 1), mode=mode)[0, :, :, 0].T
    middle = _PROBED_BLOCKS // 2
    weights = responses[middle * outputs : (middle + 1) * outputs].float()
    read = weights.abs().amax(dim=0).gt(1e-9).nonzero()
    start, stop = min(int(read.min()), middle * inputs), max(int(read.max()) + 1, (middle + 1) * inputs)
    return weights[:, start:stop], middle * inputs - start, stop - (middle + 1) * inputs
