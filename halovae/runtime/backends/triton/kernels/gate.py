"""The Gate kernel. Its inputs are usually the two halves of one projection, so it takes strides and needs no copy."""

import triton
import triton.language as tl

from halovae._util.quantities import ceil_div, next_power_of_two
from halovae.bundle.operators import Gate
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.kernels.common import Launch, grown_if_interpreted, run_kernel, silu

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
    gate_value = tl.load(gate + token * GATE_STRIDES[0] + channel * GATE_STRIDES[1], valid, 0.0).to(tl.float32)
    tl.store(y + token * WIDTH + channel, (value * silu(gate_value)).to(y.dtype.element_ty), valid)


def gate(operator: Gate, launch: Launch) -> None:
    width = launch.inputs["x"].shape[-1]
    x = launch.inputs["x"].reshape(-1, width)
    gates = launch.inputs["gate"].reshape(-1, width)
    tokens = len(x)
    block_width = min(next_power_of_two(width), _WIDEST_BLOCK)
    shape = launch.shapes["gate"]
    block_tokens = grown_if_interpreted(blocks.rows_per_block(shape, block_width, tensors=2), tokens)
    run_kernel(
        gate_kernel,
        (ceil_div(tokens, block_tokens), ceil_div(width, block_width)),
        x.device,
        shape,
        x=x,
        gate=gates,
        y=launch.outputs["y"],
        tokens=tokens,
        WIDTH=width,
        X_STRIDES=x.stride(),
        GATE_STRIDES=gates.stride(),
        BLOCK_TOKENS=block_tokens,
        BLOCK_WIDTH=block_width,
    )
