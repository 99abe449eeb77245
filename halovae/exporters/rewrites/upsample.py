"""An upsample and the 3x3 convolution after it, as one 2x2 convolution at the low resolution.

Output rows 2i - 1 and 2i both read only input rows i - 1 and i. So one 2x2 convolution over the padded input, with
four times the output channels, gives all four phases; interleaved, they cover the output and one line around it.
"""

from collections import defaultdict
from itertools import groupby, product

import torch
from torch import Tensor

from halovae.exporters.lowerings.convolution import convolve
from halovae.exporters.lowerings.filters import Filter, Site, direct, run_products, sliding
from halovae.exporters.rewrites.base import LayerRewrite
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn.layers import NearestUp, ShuffleUp, State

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


def _lower_nearest(tracer: Tracer, layer: NearestUp, x: Traced, past: None = None) -> tuple[Traced, State]:
    padded, pads = tracer.padded(x, (1, 1), "zeros")
    weight = fold(layer.conv.weight.double()[:, :, 0])
    return direct(Site(Filter(weight[:, :, None], layer.conv.bias, pads, shuffle=True), padded))


def _lower_shuffle(tracer: Tracer, layer: ShuffleUp, x: Traced, past: State = None) -> tuple[Traced, State]:
    """The 1x1's bias rides on a channel of ones, which padding zeroes as it would zero the 1x1's output."""
    padded, pads = tracer.padded(x.then(ones=_ONES), (1, 1), "zeros")
    expand = layer.upscale_conv.weight.double().flatten(1)
    expand = torch.cat([expand, layer.upscale_conv.bias.double()[:, None], expand.new_zeros(len(expand), _ONES - 1)], 1)
    expand = expand.view(2, 2, layer.rate, x.shape[1], -1)
    weight = layer.conv.weight.double()
    if layer.rate > 1:
        return _multiply_frames(Filter(weight, layer.conv.bias, pads, shuffle=True), expand, padded, past)
    folded = torch.stack([fold(tap, expand[:, :, 0]) for tap in weight.unbind(2)], 2)
    return convolve(Site(Filter(folded, layer.conv.bias, pads, shuffle=True), padded, past, (2, 0), memory=2))


def _multiply_frames(filter: Filter, expand: Tensor, x: Traced, past: State) -> tuple[Traced, State]:
    """The output frames that an input frame yields read that frame and the one before it.

    A clip's first frame yields only its phase 0, so the frame after it needs weights of its own. The state's key says
    whether the frame that it holds was the first; that gives the second chunk its own variant of this stage.
    """
    rate, count = expand.shape[2], x.shape[2]
    if past is None:
        previous, leading = None, ["first", "second"]
    elif "first" in past:
        previous, leading = past["first"], ["second"]
    else:
        previous, leading = past["later"], []
    kinds = (leading + ["later"] * count)[:count]  # of each frame of `x`

    # The upsampled frames that the convolution reads, as (input frame, time phase).
    own_phases = [(1, phase) for phase in range(rate)]
    reads = {
        "first": [(0, 0)] * 3,
        "second": [(0, 0), (0, 0), *own_phases],
        "later": [(0, rate - 2), (0, rate - 1), *own_phases],
    }
    site = Site(filter, x, previous, memory=1)
    products, position = [], len(site.sources) - count
    for kind, run in groupby(kinds):
        start = position if kind == "first" else position - 1
        position += len(list(run))
        products.append(sliding(_time_taps(filter.weight, expand, reads[kind]), site.sources[start:position]))
    y, last_frame = run_products(site, products)
    return y, {"first" if kinds[-1] == "first" else "later": last_frame}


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


NEAREST = LayerRewrite("nearest-fold", NearestUp.forward, _lower_nearest)
SHUFFLE = LayerRewrite("shuffle-fold", ShuffleUp.forward, _lower_shuffle)
