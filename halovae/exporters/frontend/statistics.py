"""Converts reductions over channels or over whole frames, and the norms. Arguments are named as torch's are."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from halovae.exporters.frontend.arithmetic import absolute, affine, div, mul, neg, pixel_count, power, sub
from halovae.exporters.frontend.sizes import BATCH
from halovae.exporters.frontend.steps import FrameShape
from halovae.exporters.frontend.views import Axis, Digit, View, size_of
from halovae.models.nn import ops, pointwise, whole_frames
from halovae.models.nn.layers import GroupNorm
from halovae.models.nn.pointwise import frozen

Dims: TypeAlias = Sequence[int] | int | None
_Kind: TypeAlias = Literal["mean", "sum", "maximum"]


def _indices(x: View, dim: Dims) -> set[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return {index % x.ndim for index in dims}


def _reduced(kind: _Kind, x: View, dim: Dims, keepdim: bool) -> View:
    indices = _indices(x, dim)
    kept = [() if index in indices else dimension for index, dimension in enumerate(x.dimensions)]
    digits = sorted((digit for index in indices for digit in x.dimensions[index]), key=lambda digit: -digit.stride)
    whole_axes = {digit.axis for digit in digits if not digit.is_fixed}
    if Axis.BATCH in whole_axes:
        raise NotImplementedError(f"it takes a {kind} over the batch, whose items are computed apart")
    if whole_axes and (len(whole_axes) == 1 or kind == "maximum"):
        raise NotImplementedError(
            f"it takes a {kind} along rows or columns; of such, only a mean or a sum over the whole frame is supported"
        )

    # What is reduced within a pixel becomes the fastest of the channels.
    in_pixel = tuple(digit for digit in digits if digit.axis not in whole_axes)
    lines = [tuple(digit for digit in digits if digit.axis == axis) for axis in whole_axes]
    step = View(x.step, (*kept, in_pixel, *lines)).arranged().step
    run = size_of(in_pixel)
    shape = step.shape._replace(channels=step.shape.channels // run)
    if run > 1 and kind == "mean" and shape.channels > 1:  # as in a shortcut, which a kernel can do on the side
        step = step.then(ops.average, shape=shape, pattern="b (c run) t h w -> b c t h w", run=run)
    elif run > 1:
        step = step.then(pointwise.channel_max if kind == "maximum" else pointwise.channel_mean, shape=shape, run=run)
    if whole_axes:
        function = whole_frames.frame_sum if kind == "sum" else whole_frames.frame_mean
        step = step.then(function, shape=FrameShape(shape.channels, 1, 1))
    result = View.of(step, [each for index, each in enumerate(kept) if keepdim or index not in indices])
    return affine(result, run) if kind == "sum" else result


def mean(x: View, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> View:
    return _reduced("mean", x, dim, keepdim)


def total(x: View, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> View:
    return _reduced("sum", x, dim, keepdim)


def amax(x: View, dim: Dims = None, keepdim: bool = False) -> View:
    return _reduced("maximum", x, dim, keepdim)


def amin(x: View, dim: Dims = None, keepdim: bool = False) -> View:
    return neg(amax(neg(x), dim, keepdim))


def var_mean(
    x: View, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: float | None = None
) -> tuple[View, View]:
    correction = int(unbiased) if correction is None else correction
    squares = sub(x, mean(x, dim, keepdim=True)).then(pointwise.square)
    count = size_of(digit for index in _indices(x, dim) for digit in x.dimensions[index])
    if isinstance(count, int) or correction == 0:
        variance = affine(mean(squares, dim, keepdim), count / (count - correction) if correction else 1.0)
    else:
        sums = total(squares, dim, keepdim)
        variance = div(sums, affine(pixel_count(sums, count), shift=-correction))
    return variance, mean(x, dim, keepdim)


def var(*arguments: Any, **options: Any) -> View:
    variance, _ = var_mean(*arguments, **options)
    return variance


def vector_norm(
    x: View, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> View:
    if ord not in (1, 2):
        raise NotImplementedError(f"a vector's norm must be of order 1 or 2, found {ord}")
    return total(absolute(x), dim, keepdim) if ord == 1 else power(total(power(x, 2), dim, keepdim), 0.5)


def softmax(x: View, dim: int) -> View:
    x.require_fixed(dim, "takes a softmax, outside of attention, over")
    weights = sub(x, amax(x, dim, keepdim=True)).then(pointwise.exponential)
    return div(weights, total(weights, dim, keepdim=True))


# Norms


def _scaled(x: View, weight: Tensor | None, bias: Tensor | None) -> View:
    return affine(x, 1.0 if weight is None else weight, 0.0 if bias is None else bias)


def rms_norm(x: View, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> View:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    mean_square = mean(power(x, 2), range(-len(normalized_shape), 0), keepdim=True)
    return _scaled(mul(x, power(affine(mean_square, shift=eps), -0.5)), weight, None)


def layer_norm(
    x: View,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> View:
    centred = sub(x, mean(x, range(-len(normalized_shape), 0), keepdim=True))
    return _scaled(rms_norm(centred, normalized_shape, eps=eps), weight, bias)


def group_norm(
    x: View,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> View:
    if x.dimensions[0] != (Digit(BATCH, Axis.BATCH),):
        raise NotImplementedError(f"a group norm needs the batch alone in its first dimension, found {x.shape}")
    count = x.require_fixed(1, "has groups of")
    x = x.arranged()
    layer = GroupNorm(num_groups, x.step.shape.channels, eps)
    each = layer.num_channels // count  # further dimensions may hold channels too
    layer.weight = frozen((torch.ones(count) if weight is None else weight).repeat_interleave(each))
    layer.bias = frozen((torch.zeros(count) if bias is None else bias).repeat_interleave(each))
    return x.then(layer)


def instance_norm(
    x: View,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> View:
    if use_input_stats:
        return group_norm(x, x.require_fixed(1, "has groups of"), weight, bias, eps)
    return batch_norm(x, weight, bias, running_mean, running_var, eps)


def batch_norm(
    x: View, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor, running_var: Tensor, eps: float
) -> View:
    gain = torch.rsqrt(running_var + eps) * (1.0 if weight is None else weight)
    shift = (0.0 if bias is None else bias) - running_mean * gain
    shape = (-1, *[1] * (x.ndim - 2))
    return affine(x, gain.view(shape), shift.view(shape))
