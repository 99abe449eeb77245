"""The rewrites that fold the weights of one linear step into those of the next: of upsamplers, and of attention.

In space, a 2x upsample and the 3x3 convolution after it become one 2x2 convolution at the low resolution. Input row i
becomes the upsampled rows 2i and 2i + 1. So two output rows read the same two input rows:

    output row    reads upsampled rows       which come from input rows
    2i - 1        2i - 2, 2i - 1, 2i         i - 1, i - 1, i
    2i            2i - 1, 2i,     2i + 1     i - 1, i,     i

Columns do likewise, which makes four "phases" of the output, each a 2x2 filter over the padded input. One convolution
with four times the output channels computes them all. Interleaved, they cover the output and one line around it, which
the Epilogue cuts off.

In time, ShuffleUp's 1x1 convolution, pixel shuffle and 3x3x3 convolution become filters on its own input frames.
The shuffle turns each input frame into `rate` upsampled frames, its time "phases". A clip's first frame keeps only
phase 0. Each output frame is the sum of three taps, on its own upsampled frame and on the two before it. Before the
clip come copies of the first frame. At rate 2, with a0 for phase 0 of the input frame a:

    input frames                 a       b        c
    upsampled frames    a0 a0    a0    b0 b1    c0 c1

    input frame    output frames    the three taps read
    a, the first   0                a0 a0 a0
    b, the second  1                a0 a0 b0
                   2                a0 b0 b1
    c, a later one 3                b0 b1 c0
                   4                b1 c0 c1

Each phase is a linear function of one input frame, so a tap and the phase that it reads fold into a filter on that
frame. Write W0, W1, W2 for the taps, and E0, E1 for what makes the phases. Then

    output 3 = W0 b0 + W1 b1 + W2 c0 = (W0 E0 + W1 E1) b + (W2 E0) c

So all output frames of an input frame come from one filter of two taps, on that frame and on the one before it, and the
cache is one input frame. The table has three patterns, so there are three such filters: for a clip's first frame, for
its second, and for all later ones.
"""

from dataclasses import replace
from enum import IntEnum
from itertools import groupby, product
from typing import NamedTuple

import torch
from torch import Tensor

from halovae.exporters.lowerings.attention import Projection, attend, projection_of, query_projection
from halovae.exporters.lowerings.elementwise import add_frames
from halovae.exporters.lowerings.filters import (
    Filter,
    OutputAndState,
    Site,
    bias_of,
    emit_products,
    lower_directly,
    lower_filter,
    sliding_product,
)
from halovae.exporters.lowerings.segments import as_store
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn.layers import CausalAttention, FrameAttention, NearestUp, PixelAttention, ShuffleUp, State
from halovae.models.nn.segment_layers import RepeatUp, SegmentAttention

_TAPS = 3
_ONES = 16  # one constant channel is needed; sixteen keep the width a multiple of what kernels like


class _Place(IntEnum):
    """Where an input frame is in its clip."""

    FIRST = 0
    SECOND = 1
    LATER = 2


class _Upsampled(NamedTuple):
    """An upsampled frame, such as b1 above."""

    frame: int  # the input frame that it comes from, among the one or two that a folded filter reads
    phase: int


def lower_shuffle_up(tracer: Tracer, layer: ShuffleUp, x: Traced, past: State = None) -> tuple[Traced, State]:
    # The 1x1's bias becomes a weight on a channel of ones, which padding zeroes as it would zero the 1x1's output.
    padded, pads = tracer.padded(x.then(ones=_ONES), margins=(1, 1), edge="zeros")
    expand = _expansion(layer)
    weight = layer.conv.weight.double()
    if layer.rate > 1:
        return _lower_with_time_phases(Filter(weight, bias_of(layer.conv), pads, shuffle=True), expand, padded, past)

    # At rate 1 time is left alone. Each tap folds by itself, and the result is an ordinary causal filter.
    folded = torch.stack([_fold_upsample(tap, expand[:, :, 0]) for tap in weight.unbind(2)], dim=2)
    filter = Filter(folded, bias_of(layer.conv), pads, shuffle=True)
    return lower_filter(Site(filter, padded, past, time_padding=(_TAPS - 1, 0), history_frames=_TAPS - 1))


def _expansion(layer: ShuffleUp) -> Tensor:
    """Returns the 1x1 convolution as (row in block, column in block, phase, channels, inputs and ones)."""
    weight = layer.upscale_conv.weight.double().flatten(1)
    on_first_one = bias_of(layer.upscale_conv)[:, None]
    on_other_ones = weight.new_zeros(len(weight), _ONES - 1)
    channels = weight.shape[1]
    return torch.cat([weight, on_first_one, on_other_ones], dim=1).view(2, 2, layer.rate, channels, channels + _ONES)


def _lower_with_time_phases(filter: Filter, expand: Tensor, x: Traced, past: State) -> tuple[Traced, State]:
    """Lowers a chunk as one product for each place in the clip that its frames have.

    The state is the chunk's last frame, under the key "first" if that is the clip's first frame, and "later" if not.
    A change of key makes the exporter trace one more chunk, which is how the second chunk gets its own weights.
    """
    if past is None:
        previous_frame, chunk_start = None, _Place.FIRST
    elif "first" in past:
        previous_frame, chunk_start = past["first"], _Place.SECOND
    else:
        previous_frame, chunk_start = past["later"], _Place.LATER
    places = [_Place(min(chunk_start + index, _Place.LATER)) for index in range(x.frame_count)]

    site = Site(filter, x, previous_frame, history_frames=1)
    products = []
    start = site.past_frames  # of the frames at the next place, among the sources
    for place, frames in groupby(places):
        stop = start + len(list(frames))
        first_read = start if place == _Place.FIRST else start - 1
        weight = _folded_filter(filter.weight, expand, place)
        products.append(sliding_product(weight, site.source_rows[first_read:stop]))
        start = stop

    y, last_frame = emit_products(site, products)
    key = "first" if places[-1] == _Place.FIRST else "later"
    return y, {key: last_frame}


def _upsampled_frames(place: _Place, rate: int) -> list[_Upsampled]:
    """Returns what the taps slide over for one input frame: two earlier upsampled frames, and then its own."""
    clip_start = _Upsampled(frame=0, phase=0)
    if place == _Place.FIRST:
        return [clip_start, clip_start, clip_start]  # a0 a0 a0
    own = [_Upsampled(frame=1, phase=phase) for phase in range(rate)]
    if place == _Place.SECOND:
        return [clip_start, clip_start, *own]  # a0 a0 b0 b1
    return [_Upsampled(frame=0, phase=rate - 2), _Upsampled(frame=0, phase=rate - 1), *own]  # b0 b1 c0 c1


def _folded_filter(weight: Tensor, expand: Tensor, place: _Place) -> Tensor:
    """Returns the filter for an input frame at `place`: (output frames * 4 * outputs, inputs, input frames, 2, 2)."""
    outputs = weight.shape[0]
    _, _, rate, _, inputs = expand.shape
    input_frames = 1 if place == _Place.FIRST else 2
    upsampled = _upsampled_frames(place, rate)

    filters = []
    for output_frame in range(len(upsampled) - _TAPS + 1):
        # Taps that read the same upsampled frame are added first, which saves folding each.
        taps_by_read: dict[_Upsampled, Tensor] = {}
        for tap in range(_TAPS):
            read = upsampled[output_frame + tap]
            taps_by_read[read] = taps_by_read.get(read, 0) + weight[:, :, tap]
        folded = weight.new_zeros(4 * outputs, inputs, input_frames, 2, 2)
        for read, taps in taps_by_read.items():
            folded[:, :, read.frame] += _fold_upsample(taps, expand[:, :, read.phase])
        filters.append(folded)
    return torch.cat(filters)


def lower_nearest_up(tracer: Tracer, layer: NearestUp, x: Traced, past: None = None) -> OutputAndState:
    padded, pads = tracer.padded(x, margins=(1, 1), edge="zeros")
    only_tap = layer.conv.weight.double().squeeze(2)
    folded = _fold_upsample(only_tap).unsqueeze(2)
    return lower_directly(Site(Filter(folded, bias_of(layer.conv), pads, shuffle=True), padded))


def lower_repeat_up(tracer: Tracer, layer: RepeatUp, x: Traced, past: Traced | None = None) -> OutputAndState:
    """Folds as for a ShuffleUp whose phases are all the same. So the second frame needs no filter of its own."""
    padded, pads = tracer.padded(x, margins=(1, 1), edge=layer.conv.space_mode)
    taps = [_fold_upsample(tap) for tap in layer.conv.weight.double().unbind(2)]
    filter = Filter(torch.stack(taps, dim=2), bias_of(layer.conv), pads, shuffle=True)
    if not layer.doubles_time:
        return lower_filter(Site(filter, padded, past, time_padding=(_TAPS - 1, 0), history_frames=_TAPS - 1))

    # With b before it, the input frame c gives the two output frames whose taps read b b c, and b c c.
    site, products = Site(filter, padded, past, history_frames=1), []
    if past is None:
        products.append(sliding_product(filter.weight.sum(dim=2, keepdim=True), site.source_rows[:1]))
    if len(site.source_rows) > 1:
        on_b, on_c = torch.cat([taps[0] + taps[1], taps[0]]), torch.cat([taps[2], taps[1] + taps[2]])
        products.append(sliding_product(torch.stack([on_b, on_c], dim=2), site.source_rows))
    return emit_products(site, products)


def _fold_upsample(weight: Tensor, expand: Tensor | None = None) -> Tensor:
    """Turns a filter (outputs, channels, 3, 3) on the upsampled frame into (4 * outputs, inputs, 2, 2) on the input.

    `expand` is (2, 2, channels, inputs): the matrix that makes each pixel of a 2x2 block from the input's pixel. If it
    is None, the four pixels are copies of that one.
    """
    outputs = weight.shape[0]
    inputs = weight.shape[1] if expand is None else expand.shape[-1]
    folded = weight.new_zeros(2, 2, outputs, inputs, 2, 2)
    for row_phase, column_phase in product(range(2), range(2)):
        for filter_row, filter_column in product(range(3), range(3)):
            input_row, row_in_block = divmod(row_phase + filter_row, 2)
            input_column, column_in_block = divmod(column_phase + filter_column, 2)
            matrix = weight[:, :, filter_row, filter_column]
            if expand is not None:
                matrix = matrix @ expand[row_in_block, column_in_block]
            folded[row_phase, column_phase, :, :, input_row, input_column] += matrix
    return folded.flatten(0, 2)


def _folded_projections(layer: PixelAttention) -> tuple[Projection, Projection]:
    """Returns the two projections that one head of attention needs, in place of four: the queries' and the output's.

    The key projection moves to the queries; its bias adds the same to every score of a row, which the softmax ignores.
    The value projection moves to the output, because each row of weights sums to one.
    """
    query, key = query_projection(layer), projection_of(layer.to_k)
    value, out = projection_of(layer.to_v), projection_of(layer.to_out[0])
    to_query = Projection(weight=key.weight.T @ query.weight, bias=key.weight.T @ query.bias)
    to_out = Projection(weight=out.weight @ value.weight, bias=out.weight @ value.bias + out.bias)
    return to_query, to_out


def lower_frame_attention(tracer: Tracer, layer: FrameAttention, x: Traced) -> Traced:
    """Attends with the input as its keys and values. Bands gather one raw tensor, in the same round as its moments."""
    return _attend_to_the_input(tracer, layer, x, across_frames=False)


def lower_segment_attention(tracer: Tracer, layer: SegmentAttention, x: Traced) -> Traced:
    return _attend_to_the_input(tracer, layer, x, across_frames=True)


def _attend_to_the_input(tracer: Tracer, layer: PixelAttention, x: Traced, across_frames: bool) -> Traced:
    to_query, to_out = _folded_projections(layer)
    raw_band = tracer.apply_pending(x)
    norm_pending = layer.group_norm(tracer.as_frames(raw_band))
    raw_frames = tracer.gathered(raw_band)
    with tracer.sliced_stage():
        band = tracer.apply_pending(norm_pending)
        # The same norm applies to the gathered lines. Without bands, those are the lines at hand.
        frames = tracer.apply_pending(replace(norm_pending, value=raw_frames)) if tracer.options.banded else band
        keys = as_store(tracer.graph, frames) if across_frames else frames
        mixed = attend(tracer.graph, band, keys=keys, values=None, to_query=to_query, to_out=to_out)
    return tracer.as_frames(add_frames(tracer.graph, raw_band, mixed))


def lower_causal_attention(tracer: Tracer, layer: CausalAttention, x: Traced, past: None = None) -> tuple[Traced, None]:
    """Stores normalised frames, so that each is normalised once. That is half the size of keys and values."""
    to_query, to_out = _folded_projections(layer)
    raw = tracer.apply_pending(x)
    normalised = tracer.apply_pending(layer.group_norm(tracer.as_frames(raw)))
    keys = tracer.stored("keys", normalised)
    with tracer.sliced_stage():
        mixed = attend(tracer.graph, normalised, keys=keys, values=None, to_query=to_query, to_out=to_out)
    return tracer.as_frames(add_frames(tracer.graph, raw, mixed)), None
