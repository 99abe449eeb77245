"""The kernel that merges the moments of an epilogue's blocks into the mean and variance of the band.

It merges them in a fixed order, so every run gives the same result.
"""

import triton
import triton.language as tl
from torch import Tensor

from halovae._util.arithmetic import ceil_div
from halovae.runtime.backends.triton.common import grown_if_interpreted, run_kernel

_BLOCKS_AT_ONCE = 2048


@triton.jit(do_not_specialize=["pairs", "block_count", "pixels", "block_pixels", "group_width"])
def moments_kernel(
    partials: tl.tensor,  # (pairs, block_count, 2): a mean, and the sum of squared deviations from it
    moments: tl.tensor,  # (2, pairs): the means, and then the variances
    pairs: tl.int32,  # frames * groups; each pair of a frame and a group has moments of its own
    block_count: tl.int32,
    pixels: tl.int32,  # of one frame
    block_pixels: tl.int32,
    group_width: tl.int32,  # in channels
    PAIRS: tl.constexpr,  # of one program
    LANES: tl.constexpr,
) -> None:
    """Each lane merges every LANES-th block by Chan's formula, and then the lanes are merged."""
    pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    first_block = (partials + pair.to(tl.int64) * block_count * 2)[:, None]
    seen = tl.full((1, LANES), 0.0, tl.float32)  # the pixels that each lane has merged
    mean = tl.full((PAIRS, LANES), 0.0, tl.float32)
    squares = tl.full((PAIRS, LANES), 0.0, tl.float32)
    done = block_count * 0  # 0, with the type of `block_count`
    while done < block_count:
        block = done + tl.arange(0, LANES)[None, :]
        valid = (pair < pairs)[:, None] & (block < block_count)
        # The pixels of each lane's block. The last block may not be full.
        added = tl.where(block < block_count, tl.minimum(pixels - block * block_pixels, block_pixels), 0).to(tl.float32)
        share = added / tl.maximum(seen + added, 1.0)
        delta = tl.load(first_block + block * 2, valid, 0.0) - mean
        squares += tl.load(first_block + block * 2 + 1, valid, 0.0) / group_width + delta * delta * seen * share
        mean += delta * share
        seen += added
        done += LANES
    band_mean = tl.sum(mean * seen, 1) / pixels
    deviation = mean - band_mean[:, None]
    tl.store(moments + pair, band_mean, pair < pairs)
    tl.store(moments + pairs + pair, tl.sum(squares + seen * deviation * deviation, 1) / pixels, pair < pairs)


def merge_moments(moments: Tensor, partials: Tensor, pixels: int, block_pixels: int, group_width: int) -> None:
    frames, groups, block_count, _ = partials.shape
    pairs_per_program = grown_if_interpreted(1)
    run_kernel(
        moments_kernel,
        (ceil_div(frames * groups, pairs_per_program),),
        moments.device,
        partials,
        moments,
        frames * groups,
        block_count,
        pixels,
        block_pixels,
        group_width,
        PAIRS=pairs_per_program,
        LANES=_BLOCKS_AT_ONCE,
    )
