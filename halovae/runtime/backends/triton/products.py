"""The matrix products, which cuBLAS writes straight into their outputs."""

import torch
from torch import Tensor

from halovae.bundle.operators import FrameAttention, Linear
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.common import Launch
from halovae.runtime.backends.triton.copy import dense


def linear(operator: Linear, launch: Launch) -> None:
    x, y = dense(launch.inputs["x"], channels_last=False), launch.outputs["y"]
    _multiply(y.view(-1, y.shape[-1]), x.view(-1, x.shape[-1]), launch.inputs["weight"], launch.inputs.get("bias"))


def pointwise_conv(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """With channels last, a 1x1 convolution is a product of the matrix of pixels."""
    _multiply(_pixels(y).flatten(0, 1), _pixels(dense(x)).flatten(0, 1), weight.flatten(1).T, bias)


def frame_attention(operator: FrameAttention, launch: Launch) -> None:
    """Heads this wide are beyond flash attention, so some rows of scores at a time go through memory."""
    inputs = {name: _pixels(dense(tensor)) for name, tensor in launch.inputs.items()}
    frames = (_pixels(launch.outputs["y"]), inputs["queries"], inputs["keys"], inputs.get("values", inputs["keys"]))
    for results, queries, keys, values in zip(*frames, strict=True):
        step = blocks.queries_at_once(len(keys))
        for some_results, some_queries in zip(results.split(step), queries.split(step), strict=True):
            torch.mm(torch.mm(some_queries, keys.T).softmax(-1), values, out=some_results)  # softmax sums in float32


def _pixels(frames: Tensor) -> Tensor:
    """A view of dense frames as (frames, pixels, channels)."""
    return frames.permute(0, 2, 3, 1).view(len(frames), -1, frames.shape[1])


def _multiply(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(x, weight, out=y)
    else:
        torch.addmm(bias, x, weight, out=y)  # cuBLASLt adds the bias as it writes
