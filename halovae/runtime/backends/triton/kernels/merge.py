"""The kernel that merges the moments of several bands or ranks, where they lie, into those of their union."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from halovae._util.quantities import ceil_div
from halovae.runtime.backends.triton.kernels.common import on_device, run_kernel

_BLOCK_PAIRS = 256


@triton.jit(do_not_specialize=["count", "pairs"])
def merge_kernel(
    merged: tl.tensor,  # (2, pairs): the means, and then the variances, as each source is
    table: tl.tensor,  # for each source: its distance from `merged` in elements, and its lines
    count: tl.int32,  # of the sources
    pairs: tl.int32,  # frames * groups
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """Merges one source after another by Chan's formula. Every rank takes them in one order, and gets one result."""
    pair = tl.program_id(0) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    seen = tl.full((BLOCK_PAIRS,), 0.0, tl.float32)  # lines
    mean = tl.full((BLOCK_PAIRS,), 0.0, tl.float32)
    squares = tl.full((BLOCK_PAIRS,), 0.0, tl.float32)
    index = count * 0  # 0, with the type of `count`
    while index < count:
        source = merged + tl.load(table + 2 * index) + pair
        lines = tl.load(table + 2 * index + 1).to(tl.float32)
        share = lines / (seen + lines)
        delta = tl.load(source, pair < pairs, 0.0) - mean
        squares += tl.load(source + pairs, pair < pairs, 0.0) * lines + delta * delta * seen * share
        mean += delta * share
        seen += lines
        index += 1
    tl.store(merged + pair, mean, pair < pairs)
    tl.store(merged + pairs + pair, squares / seen, pair < pairs)


def merger(target: Tensor, sources: Sequence[Tensor], lengths: Sequence[int]) -> Callable[[], None]:
    """Does what `Backend.merger` does, in one launch."""
    distances = [int(source.storage_offset() - target.storage_offset()) for source in sources]
    table = on_device(tuple(zip(distances, lengths, strict=True)), torch.int64, target.device)
    pairs = target[0].numel()
    grid = (ceil_div(pairs, _BLOCK_PAIRS),)
    return partial(
        run_kernel,
        merge_kernel,
        grid,
        target.device,
        merged=target,
        table=table,
        count=len(sources),
        pairs=pairs,
        BLOCK_PAIRS=_BLOCK_PAIRS,
    )
