"""The Rotary kernel. A row is one head of one token, and each program turns some whole rows in one pass."""

import triton
import triton.language as tl

from halovae._util.quantities import ceil_div, next_power_of_two
from halovae.bundle.operators import Rotary
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.kernels.common import Launch, grown_if_interpreted, run_kernel
from halovae.runtime.backends.triton.kernels.copy import dense


@triton.jit(do_not_specialize=["rows", "tokens", "table_batch", "table_tokens"])
def rotary_kernel(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    y: tl.tensor,
    rows: tl.int32,  # batch * tokens * heads
    tokens: tl.int32,
    table_batch: tl.int32,  # of `cos` and `sin`, whose batch, tokens and heads are each that of `x`, or 1
    table_tokens: tl.int32,
    TABLE_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channel = tl.arange(0, BLOCK_WIDTH)[None, :]
    valid = (row < rows) & (channel < WIDTH)
    turns = valid & (channel < 2 * PAIRS)
    # A channel turns together with its partner. `leads` marks the first of the two, and `pair` numbers the angle.
    if INTERLEAVED:
        leads = channel % 2 == 0
        partner, pair = channel ^ 1, channel // 2
    else:
        leads = channel < PAIRS
        partner, pair = channel + tl.where(leads, PAIRS, -PAIRS), channel - tl.where(leads, 0, PAIRS)
        if PAIRS % 8 == 0:  # then both come in aligned runs of eight, which the compiler cannot see by itself
            partner = tl.max_contiguous(tl.multiple_of(partner, (1, 8)), (1, 8))
            pair = tl.max_contiguous(tl.multiple_of(pair, (1, 8)), (1, 8))

    row_start = row.to(tl.int64) * WIDTH
    value = tl.load(x + row_start + channel, valid, 0.0).to(tl.float32)
    other = tl.load(x + row_start + partner, turns, 0.0).to(tl.float32)
    item, token = row // HEADS // tokens, row // HEADS % tokens
    table_row = (item % table_batch * table_tokens + token % table_tokens) * TABLE_HEADS + row % TABLE_HEADS
    at = table_row.to(tl.int64) * PAIRS + pair  # the offset in `cos` and `sin`
    turned = value * tl.load(cos + at, turns, 1.0) + tl.where(leads, -other, other) * tl.load(sin + at, turns, 0.0)
    if NORM:  # a turn is linear, so the norm's factor can come after it
        turned *= tl.rsqrt(tl.sum(value * value, 1)[:, None] / WIDTH + EPS)
    tl.store(y + row_start + channel, turned.to(y.dtype.element_ty), valid)


def rotary(operator: Rotary, launch: Launch) -> None:
    x = dense(launch.inputs["x"], channels_last=False)
    cos = dense(launch.inputs["cos"], channels_last=False)
    sin = dense(launch.inputs["sin"], channels_last=False)
    batch, tokens, heads, width = x.shape
    table_batch, table_tokens, table_heads, pairs = cos.shape
    rows = batch * tokens * heads
    block_width = next_power_of_two(width)
    shape = launch.shapes["rotary"]
    block_rows = grown_if_interpreted(blocks.rows_per_block(shape, block_width, tensors=4), rows)
    run_kernel(
        rotary_kernel,
        (ceil_div(rows, block_rows),),
        x.device,
        shape,
        x=x,
        cos=cos,
        sin=sin,
        y=launch.outputs["y"],
        rows=rows,
        tokens=tokens,
        table_batch=table_batch,
        table_tokens=table_tokens,
        TABLE_HEADS=table_heads,
        HEADS=heads,
        WIDTH=width,
        PAIRS=pairs,
        INTERLEAVED=operator.interleaved,
        NORM=operator.norm,
        EPS=operator.eps,
        BLOCK_ROWS=block_rows,
        BLOCK_WIDTH=block_width,
    )
