"""Gate in one pass. Its inputs are usually the two halves of one projection, and are read where they lie."""

import triton
import triton.language as tl

from halovae._util.arithmetic import ceil_div
from halovae.bundle.operators import Gate
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.common import Launch, grown, silu, start

_WIDEST_BLOCK = 1024


@triton.jit(do_not_specialize=["tokens"])
def gate_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    y: tl.tensor,
    tokens: tl.int32,
    WIDTH: tl.constexpr,
    X_STRIDES: tl.constexpr,  # from token to token, and from channel to channel
    GATE_STRIDES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]).to(tl.int64)
    channel = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    valid = (token < tokens) & (channel < WIDTH)
    value = tl.load(x + token * X_STRIDES[0] + channel * X_STRIDES[1], valid, 0.0).to(tl.float32)
    opening = tl.load(gate + token * GATE_STRIDES[0] + channel * GATE_STRIDES[1], valid, 0.0).to(tl.float32)
    tl.store(y + token * WIDTH + channel, (value * silu(opening)).to(y.dtype.element_ty), valid)


def gate(operator: Gate, launch: Launch) -> None:
    width = launch.inputs["x"].shape[-1]
    x, gates = (launch.inputs[name].reshape(-1, width) for name in ("x", "gate"))
    block_width = min(blocks.power_of_two(width), _WIDEST_BLOCK)
    block_tokens = grown(blocks.rows_per_block(block_width, tensors=2))
    start(
        gate_kernel,
        (ceil_div(len(x), block_tokens), ceil_div(width, block_width)),
        x.device,
        x,
        gates,
        launch.outputs["y"],
        len(x),
        WIDTH=width,
        X_STRIDES=x.stride(),
        GATE_STRIDES=gates.stride(),
        BLOCK_TOKENS=block_tokens,
        BLOCK_WIDTH=block_width,
    )
