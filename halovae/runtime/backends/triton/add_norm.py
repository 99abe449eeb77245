"""AddNorm in one pass. A program takes some whole tokens."""

import triton
import triton.language as tl

from halovae._util.arithmetic import ceil_div
from halovae.bundle.operators import AddNorm
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.common import Launch, grown, start
from halovae.runtime.backends.triton.copy import dense


@triton.jit(do_not_specialize=["tokens"])
def add_norm_kernel(
    x: tl.tensor,
    branch: tl.tensor,
    scale: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    total: tl.tensor,
    y: tl.tensor,
    tokens: tl.int32,
    WIDTH: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    channel = tl.arange(0, BLOCK_WIDTH)[None, :]
    valid = (token < tokens) & (channel < WIDTH)
    at = token.to(tl.int64) * WIDTH + channel
    value = tl.load(x + at, valid, 0.0).to(tl.float32)
    if branch is not None:
        value += tl.load(branch + at, valid, 0.0).to(tl.float32) * tl.load(scale + channel, channel < WIDTH, 0.0)
        tl.store(total + at, value, valid)
    if NORM != "none":
        if NORM == "layer":
            value = tl.where(valid, value - tl.sum(value, 1)[:, None] / WIDTH, 0.0)
        value *= tl.rsqrt(tl.sum(value * value, 1)[:, None] / WIDTH + EPS)
        if gamma is not None:
            value *= tl.load(gamma + channel, channel < WIDTH, 0.0)
        if beta is not None:
            value += tl.load(beta + channel, channel < WIDTH, 0.0)
        tl.store(y + at, value.to(y.dtype.element_ty), valid)


def add_norm(operator: AddNorm, launch: Launch) -> None:
    inputs = {name: dense(tensor, channels_last=False) for name, tensor in launch.inputs.items()}
    width = inputs["x"].shape[-1]
    tokens, block_width = inputs["x"].numel() // width, blocks.power_of_two(width)
    block_tokens = grown(blocks.rows_per_block(block_width, tensors=2))
    start(
        add_norm_kernel,
        (ceil_div(tokens, block_tokens),),
        inputs["x"].device,
        *map(inputs.get, ("x", "branch", "scale", "gamma", "beta")),
        launch.outputs.get("total"),
        launch.outputs.get("y"),
        tokens,
        WIDTH=width,
        NORM=operator.norm,
        EPS=operator.eps,
        BLOCK_TOKENS=block_tokens,
        BLOCK_WIDTH=block_width,
    )
