"""The kernel that merges the moments of an epilogue's blocks into the mean and variance of the band.

It merges them in a fixed order, so every run gives the same result.
"""

import triton
import triton.language as tl
from torch import Tensor

from halovae._util.arithmetic import ceil_div
from halovae.runtime.backends.triton.kernels.launching import grown_if_interpreted, run_kernel

_BLOCKS_AT_ONCE = 2048


@triton.jit(do_not_specialize=["pairs", "block_count", "rows", "columns", "block_rows", "block_columns", "group_width"])
def moments_kernel(
    partials: tl.tensor,  # (pairs, block_count, 2): a mean, and the sum of squared deviations from it
    moments: tl.tensor,  # (2, pairs): the means, and then the variances
    pairs: tl.int32,  # frames * groups; each pair of a frame and a group has moments of its own
    block_count: tl.int32,
    rows: tl.int32,  # of one frame, which the blocks cover row by row
    columns: tl.int32,
    block_rows: tl.int32,
    block_columns: tl.int32,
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
    blocks_across = (columns + block_columns - 1) // block_columns
    done = block_count * 0  # 0, with the type of `block_count`
    while done < block_count:
        block = done + tl.arange(0, LANES)[None, :]
        valid = (pair < pairs)[:, None] & (block < block_count)
        # The pixels of each lane's block. Those at the frame's bottom and right may not be full.
        own_rows = tl.minimum(rows - block // blocks_across * block_rows, block_rows)
        own_columns = tl.minimum(columns - block % blocks_across * block_columns, block_columns)
        added = tl.where(block < block_count, own_rows * own_columns, 0).to(tl.float32)
        share = added / tl.maximum(seen + added, 1.0)
        delta = tl.load(first_block + block * 2, valid, 0.0) - mean
        squares += tl.load(first_block + block * 2 + 1, valid, 0.0) / group_width + delta * delta * seen * share
        mean += delta * share
        seen += added
        done += LANES
    pixels = rows * columns
    band_mean = tl.sum(mean * seen, 1) / pixels
    deviation = mean - band_mean[:, None]
    tl.store(moments + pair, band_mean, pair < pairs)
    tl.store(moments + pairs + pair, tl.sum(squares + seen * deviation * deviation, 1) / pixels, pair < pairs)


def merge_moments(
    moments: Tensor, partials: Tensor, frame: tuple[int, int], block: tuple[int, int], group_width: int
) -> None:
    """`frame` and `block` are rows and columns."""
    frames, groups, block_count, _ = partials.shape
    pairs_per_program = grown_if_interpreted(1, frames * groups)
    run_kernel(
        moments_kernel,
        (ceil_div(frames * groups, pairs_per_program),),
        moments.device,
        partials=partials,
        moments=moments,
        pairs=frames * groups,
        block_count=block_count,
        rows=frame[0],
        columns=frame[1],
        block_rows=block[0],
        block_columns=block[1],
        group_width=group_width,
        PAIRS=pairs_per_program,
        LANES=_BLOCKS_AT_ONCE,
    )
