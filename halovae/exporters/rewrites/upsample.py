"""An upsample and the 3x3 convolution after it, as one 2x2 convolution at the low resolution.

Output rows 2i - 1 and 2i both read only input rows i - 1 and i. So one 2x2 convolution over the padded input, with
four times the output channels, gives all four phases; interleaved, they cover the output and one line around it.
"""

from collections import defaultdict
from itertools import groupby, product

import torch
from torch import Tensor

from halovae.exporters.convolution import convolve
from halovae.exporters.filters import Filter, direct
from halovae.exporters.graph import Value
from halovae.exporters.tracer import Traced, Tracer
from halovae.models.layers import NearestUp, ShuffleUp, State

NEAREST = "nearest-fold"
SHUFFLE = "shuffle-fold"

_ONES = 16  # one constant channel is needed; sixteen keep the width a multiple of what kernels like


def fold(weight: Tensor, expand: Tensor | None = None) -> Tensor:
    """(O, C, 3, 3) after `expand` (dy, dx, C, I), or after repeating pixels, as (4 * O, I, 2, 2)."""
    inputs = weight.shape[1] if expand is None else expand.shape[-1]
    folded = weight.new_zeros(2, 2, len(weight), inputs, 2, 2)
    for down, right, row, column in product(range(2), range(2), range(3), range(3)):
        (y, dy), (x, dx) = divmod(down + row, 2), divmod(right + column, 2)
        tap = weight[:, :, row, column]
        folded[down, right, :, :, y, x] += tap if expand is None else tap @ expand[dy, dx]
    return folded.flatten(0, 2)


def interleave(tracer: Tracer, phases: Value) -> Traced:
    count, channels, rows, columns = phases.shape
    y = tracer.graph.emit("DepthToSpace", [phases], (count, channels // 4, 2 * rows, 2 * columns), blocksize=2)
    return tracer.clip(tracer.graph.slice(y, (2, 1, 2 * rows - 1), (3, 1, 2 * columns - 1)))


def lower_nearest(tracer: Tracer, layer: NearestUp, x: Traced, past: None = None) -> tuple[Traced, None]:
    padded, pads = tracer.padded(x, (1, 1), "zeros")
    weight, bias = fold(layer.conv.weight.double()[:, :, 0]), layer.conv.bias.repeat(4)
    return interleave(tracer, tracer.graph.conv(padded, weight, bias, 1, pads)), None


def lower_shuffle(tracer: Tracer, layer: ShuffleUp, x: Traced, past: State = None) -> tuple[Traced, State]:
    """The 1x1's bias rides on a channel of ones, which padding zeroes as it would zero the 1x1's output."""
    channels = x.shape[1]
    with_ones = x.then(lambda pixels: tracer.graph.pad(pixels, {1: (0, _ONES)}, "constant", 1.0))
    padded, pads = tracer.padded(with_ones, (1, 1), "zeros")
    expand = layer.upscale_conv.weight.double().flatten(1)
    expand = torch.cat([expand, layer.upscale_conv.bias.double()[:, None], expand.new_zeros(len(expand), _ONES - 1)], 1)
    expand = expand.view(2, 2, layer.rate, channels, -1)
    if layer.rate == 1:
        taps = [fold(tap, expand[:, :, 0]) for tap in layer.conv.weight.double().unbind(2)]
        kernel = Filter(torch.stack(taps, 2), layer.conv.bias.double().repeat(4), pads)
        phases, state = convolve(tracer, padded, kernel, past, (2, 0), 2, normalised=False)
    else:
        phases, state = _double_frames(tracer, layer, expand, padded, pads, past)
    return interleave(tracer, phases), state


def _double_frames(
    tracer: Tracer, layer: ShuffleUp, expand: Tensor, x: Value, pads: list[int], past: State
) -> tuple[Value, State]:
    """Each pair of output frames reads an input frame and the one before it.

    A clip's first frame yields only its phase 0, so the frame after it needs weights of its own. The state's key says
    whether the frame that it holds was the first; that gives the second chunk its own variant of this stage.
    """
    graph, count = tracer.graph, tracer.count(x)
    if past is None:
        frames, kinds = x, ["first", *["second"][: count - 1], *["later"] * (count - 2)]
    else:
        ((age, previous),) = past.items()
        frames = graph.concat([previous.value, x], 0)
        kinds = ["second" if age == "first" else "later", *["later"] * (count - 1)]
    # The upsampled frames that the convolution reads, as (input frame, time phase).
    reads = {
        "first": [(0, 0)] * 3,
        "second": [(0, 0), (0, 0), (1, 0), (1, 1)],
        "later": [(0, 0), (0, 1), (1, 0), (1, 1)],
    }
    results, start = [], 0
    for kind, run in groupby(kinds):
        length, first = len(list(run)), kind == "first"
        weight = _time_taps(layer.conv.weight.double(), expand, reads[kind])
        kernel = Filter(weight, layer.conv.bias.double().repeat(4 if first else 8), pads)
        y = direct(tracer, tracer.frames(frames, start, start + length + (not first)), kernel)
        if not first:
            pairs = [tracer.frames(y, index, index + 1) for index in range(length)]
            y = graph.concat([half for pair in pairs for half in graph.split(pair, 1, 2)], 0)
            start += length
        results.append(y)
    state = {"first" if kinds[-1] == "first" else "later": tracer.clip(tracer.frames(x, count - 1, count))}
    return graph.concat(results, 0), state


def _time_taps(weight: Tensor, expand: Tensor, reads: list[tuple[int, int]]) -> Tensor:
    """The folded filter (output frames * 4 * O, I, input frames, 2, 2) of three taps sliding over `reads`."""
    outputs = []
    for start in range(len(reads) - 2):
        sums: dict[tuple[int, int], Tensor] = defaultdict(lambda: torch.zeros_like(weight[:, :, 0]))
        for tap, read in enumerate(reads[start : start + 3]):
            sums[read] += weight[:, :, tap]
        taps = weight.new_zeros(4 * len(weight), expand.shape[-1], reads[-1][0] + 1, 2, 2)
        for (frame, phase), tap_sum in sums.items():
            taps[:, :, frame] += fold(tap_sum, expand[:, :, phase])
        outputs.append(taps)
    return torch.cat(outputs)
