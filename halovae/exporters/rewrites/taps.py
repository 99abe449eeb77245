"""The rewrites that apply a filter's taps along time in another way: Winograd, `first-frame` and `narrow-output`."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from halovae._util.winograd import TAPS, transforms
from halovae.exporters.lowerings.filters import (
    OutputAndState,
    Product,
    Site,
    emit_epilogue,
    emit_products,
    emit_prologue,
    sliding_product,
)
from halovae.exporters.lowerings.segments import Normalised

# Winograd's finite points for each m. Those for m = 4 amplify rounding 2.5 times on unrelated frames, where the
# customary 0, 1, -1, 2, -2 amplify it 3.3 times.
POINTS = {2: (1.0, 0.0, -1.0), 4: (1.0, 0.0, -0.75, 0.5, -2.0)}
_MIN_CHANNELS = 8  # on fewer inputs, the output transform costs more than the multiplications saved
_MAX_SHARE_CHANNELS = 48  # of a narrow output
_HEADROOM = 4  # one tap's response to a frame may be this many times the largest float16
_SCALE_STEP = 256  # coarse, since each scale gives the Epilogue another matrix, and so another kernel


def suits_winograd(block_frames: int, site: Site) -> bool:
    filter = site.filter
    if filter.taps != TAPS or filter.stride.time != 1 or filter.inputs < _MIN_CHANNELS:
        return False
    if not _follows_norm(site) and not _takes_raw_input(site):
        return False
    output_frames = len(site.padded_rows) - TAPS + 1
    return output_frames % block_frames == 0


def _follows_norm(site: Site) -> bool:
    return site.x.pending.norm != "none" or isinstance(site.x, Normalised)


def _takes_raw_input(site: Site) -> bool:
    if site.graph.dtype == torch.float16:
        return site.filter.shuffle  # the small weights of `_scales_for_any_input` are worth it only in an upsampler
    # A raw input may be beyond float16, and operands in bfloat16 would make a model less exact than it is in eager.
    return site.graph.dtype != torch.bfloat16


def lower_winograd(block_frames: int, site: Site) -> OutputAndState:
    """Makes each block of m frames with m + 2 two-dimensional convolutions, not 3m, by Winograd's F(m, 3).

    Each point takes one convolution. The transforms only add frames pixel by pixel, so they never need a halo.
    """
    graph, weight = site.graph, site.filter.weight
    transform = transforms(POINTS[block_frames])

    # The output transform amplifies rounding, and float16 has three more bits than bfloat16.
    to_float16 = graph.dtype == torch.bfloat16 and not graph.planar
    scales = torch.ones(len(transform.taps), dtype=torch.float64)  # each point's weights are divided by its scale
    if to_float16:
        scales *= _scale_into_float16(weight)
    elif graph.dtype == torch.float16 and not _follows_norm(site):
        scales = _scales_for_any_input(transform.taps)

    # (points, taps) and (outputs, inputs, taps, rows, columns) give (points, outputs, inputs, rows, columns).
    point_weights = torch.einsum("pt,oitrc->poirc", (transform.taps / scales[:, None]).to(weight.device), weight)
    block_rows = site.padded_rows.unfold(0, block_frames + 2, block_frames).transpose(1, 2)  # (blocks, m + 2, sources)
    reads = transform.inputs @ block_rows
    blocks, points, _ = reads.shape
    mix = torch.block_diag(*[transform.outputs * scales] * blocks)  # (output frames, blocks * points)

    if graph.planar:  # as on a CPU, where one grouped convolution is the faster
        return emit_products(site, [Product(reads, point_weights.flatten(0, 1), groups=points)], mix)

    # With channels last each point is a convolution of its own, so the Epilogue gets its parts point by point.
    products = [Product(reads[:, point, None], point_weights[point]) for point in range(points)]
    mix_by_point = mix.unflatten(1, (blocks, points)).transpose(1, 2).flatten(1)  # (output frames, points * blocks)
    return emit_products(site, products, mix_by_point, float16_operands=to_float16)


def _scales_for_any_input(tap_transform: Tensor) -> Tensor:
    """Returns scales with which a product overflows only if a single tap's response is far beyond float16.

    An operand is a mix of frames whose weights' magnitudes sum to 1. Once a point's taps are such a mix too, its
    product is no larger than the largest response of one tap to one frame.
    """
    return tap_transform.abs().sum(dim=1) * _HEADROOM


def _scale_into_float16(weight: Tensor) -> float:
    """Returns the scale that brings the filter's gain near 1, so that a normalised input has products in range.

    A model that needs bfloat16 may owe that to the size of its weights.
    """
    gain = 0.0 if weight.is_meta else float(weight.flatten(1).norm(dim=1).max())
    if gain == 0:
        return 1.0
    return float(_SCALE_STEP ** round(math.log(gain, _SCALE_STEP)))


def is_first_frame(site: Site) -> bool:
    return site.past is None and site.x.frame_count == 1


def lower_first_frame(site: Site) -> OutputAndState:
    """Lowers a filter on a clip's first frame as a 2D one, since that frame has only itself, or zeros, for history."""
    weight = site.filter.weight
    # After zeros, only the last tap sees the frame. After copies of it, every tap does.
    one_tap = weight[:, :, -1:] if site.filter.zero_history else weight.sum(dim=2, keepdim=True)
    return emit_products(site, [sliding_product(one_tap, site.source_rows)])


def has_narrow_output(site: Site) -> bool:
    filter = site.filter
    is_causal = filter.taps > 1 and site.history_frames == filter.taps - 1
    share_channels = filter.taps * filter.outputs
    is_narrow = share_channels <= min(filter.inputs, _MAX_SHARE_CHANNELS)
    return is_causal and is_narrow and filter.stride.time == 1 and not filter.shuffle


def lower_narrow_output(site: Site) -> OutputAndState:
    """Lowers a filter to very few channels by applying all its taps to each frame at once, and caching the results.

    What one tap makes of one frame is that tap's "share" of an output frame. Output frame t is the sum, over the taps,
    of each tap's share from the padded frame t + tap. So `site.past` holds the shares of earlier frames.

    The multiplications are the same. But each frame is read once, kernels waste less on padding the output channels,
    and the cache shrinks from the input's width to three times the output's.
    """
    filter, tracer = site.filter, site.tracer

    # One convolution makes all shares of each new frame.
    new_frames = replace(site, past=None, history_frames=0)
    each_frame_alone = new_frames.source_rows[:, None]  # (frames, one tap, sources)
    (operand,), _ = emit_prologue(new_frames, [each_frame_alone])
    taps_as_outputs = filter.weight.movedim(2, 0).flatten(0, 1)  # (taps * outputs, inputs, rows, columns)
    shares = site.graph.conv(operand, taps_as_outputs, stride=filter.stride.space, pads=filter.pads)

    # A Prologue with no operands keeps the last frames' shares for the next chunk.
    _, state = emit_prologue(replace(site, x=tracer.as_frames(shares)), operand_reads=[])

    mix = site.padded_rows.unfold(0, filter.taps, 1).flatten(1)  # (output frames, sources * taps)
    all_shares = [shares] if site.past is None else [tracer.apply_pending(site.past), shares]
    return emit_epilogue(site, all_shares, mix), state
