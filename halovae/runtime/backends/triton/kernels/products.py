"""The matrix products, which cuBLAS writes straight into their outputs."""

import torch
from torch import Tensor

from halovae.bundle.operators import FrameAttention, Linear
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.kernels.copy import dense
from halovae.runtime.backends.triton.kernels.launching import Launch

_MOST_ELEMENTS = 2**31 - 1  # of a matrix that cuBLAS gets


def linear(operator: Linear, launch: Launch) -> None:
    x = dense(launch.inputs["x"], channels_last=False)
    y = launch.outputs["y"]
    _multiply(y.view(-1, y.shape[-1]), x.view(-1, x.shape[-1]), launch.inputs["weight"], launch.inputs.get("bias"))


def pointwise_conv(y: Tensor, x: Tensor, filters: Tensor, bias: Tensor | None = None) -> None:
    """Computes a 1x1 convolution. With channels last, that is a matrix product with a row for each pixel."""
    x_rows = _as_pixels(dense(x)).flatten(0, 1)
    y_rows = _as_pixels(y).flatten(0, 1)
    count = _MOST_ELEMENTS // max(x.shape[1], y.shape[1]) // 8 * 8  # rows; a multiple of 8 keeps each piece aligned
    for some_y, some_x in zip(y_rows.split(count), x_rows.split(count), strict=True):
        _multiply(some_y, some_x, filters.flatten(1).T, bias)


def frame_attention(operator: FrameAttention, launch: Launch) -> None:
    """Computes attention with its scores in memory, some queries at a time. Flash attention takes no head this wide."""
    as_tokens = _store_as_tokens if operator.across_frames else _frames_as_tokens
    queries, keys = _frames_as_tokens(launch.inputs["queries"]), as_tokens(launch.inputs["keys"])
    values = as_tokens(launch.inputs["values"]) if "values" in launch.inputs else keys
    y = _as_pixels(launch.outputs["y"])
    count = blocks.queries_at_once(keys.shape[1])
    for some_y, some_queries in zip(y.split(count, dim=1), queries.split(count, dim=1), strict=True):
        # The scores have no name, so they are freed before the next ones are made. Softmax sums in float32.
        torch.bmm(torch.bmm(some_queries, keys.mT).softmax(-1), values, out=some_y)


def _frames_as_tokens(frames: Tensor) -> Tensor:
    return _as_pixels(dense(frames))


def _store_as_tokens(store: Tensor) -> Tensor:
    return store.view(1, -1, store.shape[-1])


def _as_pixels(frames: Tensor) -> Tensor:
    """Returns a view of dense frames as (frames, pixels, channels)."""
    return frames.permute(0, 2, 3, 1).view(len(frames), -1, frames.shape[1])


def _multiply(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Writes `x @ weight + bias` into `y`."""
    if bias is None:
        torch.mm(x, weight, out=y)
    else:
        torch.addmm(bias, x, weight, out=y)  # cuBLASLt adds the bias as it writes
