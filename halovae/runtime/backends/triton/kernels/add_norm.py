"""The AddNorm kernel. Each program adds and normalises some whole tokens in one pass."""

import triton
import triton.language as tl

from halovae._util.quantities import ceil_div, next_power_of_two
from halovae.bundle.operators import AddNorm
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.kernels.common import Launch, grown_if_interpreted, run_kernel
from halovae.runtime.backends.triton.kernels.copy import dense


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
    offset = token.to(tl.int64) * WIDTH + channel
    value = tl.load(x + offset, valid, 0.0).to(tl.float32)
    if branch is not None:
        value += tl.load(branch + offset, valid, 0.0).to(tl.float32) * tl.load(scale + channel, channel < WIDTH, 0.0)
        tl.store(total + offset, value, valid)
    if NORM != "none":
        if NORM == "layer":  # a layer norm is the RMS norm of the deviations from the mean
            value = tl.where(valid, value - tl.sum(value, 1)[:, None] / WIDTH, 0.0)
        value *= tl.rsqrt(tl.sum(value * value, 1)[:, None] / WIDTH + EPS)
        if gamma is not None:
            value *= tl.load(gamma + channel, channel < WIDTH, 0.0)
        if beta is not None:
            value += tl.load(beta + channel, channel < WIDTH, 0.0)
        tl.store(y + offset, value.to(y.dtype.element_ty), valid)


def add_norm(operator: AddNorm, launch: Launch) -> None:
    inputs = {name: dense(tensor, channels_last=False) for name, tensor in launch.inputs.items()}
    x = inputs["x"]
    width = x.shape[-1]
    tokens = x.numel() // width
    block_width = next_power_of_two(width)
    shape = launch.shapes["add_norm"]
    block_tokens = grown_if_interpreted(blocks.rows_per_block(shape, block_width, tensors=2), tokens)
    run_kernel(
        add_norm_kernel,
        (ceil_div(tokens, block_tokens),),
        x.device,
        shape,
        x=x,
        branch=inputs.get("branch"),
        scale=inputs.get("scale"),
        gamma=inputs.get("gamma"),
        beta=inputs.get("beta"),
        total=launch.outputs.get("total"),
        y=launch.outputs.get("y"),
        tokens=tokens,
        WIDTH=width,
        NORM=operator.norm,
        EPS=operator.eps,
        BLOCK_TOKENS=block_tokens,
        BLOCK_WIDTH=block_width,
    )
