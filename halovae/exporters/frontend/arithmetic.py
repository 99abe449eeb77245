"""Converts arithmetic on single elements, and the activations. Arguments have the order and the names of torch's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor
from torch.nn import functional

from halovae.exporters.frontend.sizes import BATCH, COLUMNS, ROWS, Size
from halovae.exporters.frontend.steps import Builder, FrameShape
from halovae.exporters.frontend.views import (
    Axis,
    Dimension,
    View,
    axes_for,
    copies,
    is_fixed,
    require_same_outline,
    size_of,
)
from halovae.models.nn import ops, pointwise, whole_frames
from halovae.models.nn.pointwise import Affine, PReLU

Operand: TypeAlias = View | Tensor | float | Size

_LARGEST_POWER = 8


# Broadcasting


def broadcast(function: Callable[..., Tensor], a: View, b: View) -> View:
    """Applies a function of two tensors. Frames of one channel or of one pixel broadcast by themselves."""
    ndim = max(a.ndim, b.ndim)
    a, b = a.with_ndim(ndim), b.with_ndim(ndim)
    dimensions = []
    for of_a, of_b in zip(a.dimensions, b.dimensions, strict=True):
        if of_a and of_b:
            require_same_outline([of_a], [of_b])
        dimensions.append(of_a or of_b)
    symbolic = [digit.axis for dimension in dimensions for digit in dimension if not digit.is_fixed]
    if len(symbolic) != len(set(symbolic)):
        raise NotImplementedError("it combines each item, row or column with every other")
    first, second = (_with_channels_of(x, dimensions).arranged().step for x in (a, b))
    lines = first.shape if a.has_lines else second.shape
    shape = lines._replace(channels=max(first.shape.channels, second.shape.channels))
    return View.of(first.then(function, second, shape=shape), dimensions)


def _with_channels_of(x: View, dimensions: Sequence[Dimension]) -> View:
    if not any(Axis.CHANNELS in axes_for(dimension) for dimension in x.dimensions):
        return x
    repeated = [own or copies(_channel_count(other)) for own, other in zip(x.dimensions, dimensions, strict=True)]
    return replace(x, dimensions=tuple(repeated))


def _channel_count(dimension: Dimension) -> int:
    return int(
        size_of(each for each, axis in zip(dimension, axes_for(dimension), strict=True) if axis == Axis.CHANNELS)
    )


def affine(x: View, gain: Tensor | float = 1.0, shift: Tensor | float = 0.0) -> View:
    """Returns `x * gain + shift`, for constants that broadcast against `x`."""
    gains, shifts = torch.broadcast_tensors(*(torch.as_tensor(each, dtype=torch.float32) for each in (gain, shift)))
    x = x.with_ndim(gains.ndim)
    if gains.numel() > 1:
        sizes = (1,) * (x.ndim - gains.ndim) + tuple(gains.shape)
        if any(size > 1 and not is_fixed(each) for size, each in zip(sizes, x.dimensions, strict=True)):
            raise NotImplementedError("it has a constant that differs from pixel to pixel, or from item to item")
        dimensions = tuple(each or copies(size) for size, each in zip(sizes, x.dimensions, strict=True))
        x = replace(x, dimensions=dimensions).arranged()
        gains, shifts = (each.expand([*map(_channel_count, x.dimensions)]) for each in (gains, shifts))
    layer = Affine(gains.flatten(), shifts.flatten())
    return x.then(layer) if layer.has_gain or layer.has_shift else x


def filled(like: View, value: float) -> View:
    return affine(like.then(torch.zeros_like), shift=value)


def zeros_of_size(builder: Builder, rows: Size, columns: Size) -> View:
    """Returns (B, 1, rows, columns)."""
    source = builder.input
    ratios = (
        sympy.cancel(sympy.sympify(new) / old) for new, old in zip((rows, columns), source.shape[1:], strict=True)
    )
    scales = tuple(Fraction(str(ratio)) for ratio in ratios)
    return View.of_frames(source.then(pointwise.zeros, shape=FrameShape(1, rows, columns), scales=scales), BATCH)


def pixel_count(x: View, count: Size) -> View:
    """Returns a multiple of a frame's pixels, which no band knows by itself, with the dimensions of `x`."""
    factor = sympy.cancel(count / (ROWS * COLUMNS))
    if not factor.is_number:
        raise NotImplementedError(f"it computes with the size {count}; of sizes, only the number of pixels can be used")
    ones = affine(zeros_of_size(x.step.builder, ROWS, COLUMNS), shift=1.0).step
    total = ones.then(whole_frames.frame_sum, shape=FrameShape(1, 1, 1))
    batch = [tuple(digit for digit in dimension if digit.axis == Axis.BATCH) for dimension in x.dimensions]
    return affine(View(total, tuple(batch)), float(factor))


# Arithmetic


def _view_first(a: Operand, b: Operand) -> tuple[View, View | Tensor | float]:
    x, other = (a, b) if isinstance(a, View) else (b, a)
    if not isinstance(x, View):
        raise NotImplementedError("it computes a tensor from the frame's size")
    return x, pixel_count(x, other) if isinstance(other, sympy.Expr) else other


def add(a: Operand, b: Operand, alpha: float = 1) -> View:
    x, other = _view_first(a, mul(b, alpha) if isinstance(b, View) else b * alpha)
    return broadcast(torch.add, x, other) if isinstance(other, View) else affine(x, shift=other)


def sub(a: Operand, b: Operand, alpha: float = 1) -> View:
    if isinstance(a, View) and isinstance(b, View):
        return broadcast(torch.sub, a, affine(b, alpha))
    return add(a, b, -alpha)


def rsub(a: Operand, b: Operand, alpha: float = 1) -> View:
    return sub(b, a, alpha)


def mul(a: Operand, b: Operand) -> View:
    x, other = _view_first(a, b)
    if x is other:
        return x.then(pointwise.square)
    return broadcast(torch.mul, x, other) if isinstance(other, View) else affine(x, other)


def div(a: Operand, b: Operand, rounding_mode: str | None = None) -> View:
    if rounding_mode is not None:
        raise NotImplementedError("it rounds a quotient")
    if isinstance(b, sympy.Expr):
        _, b = _view_first(a, b)
    return mul(a, reciprocal(b) if isinstance(b, View) else 1 / b)


def addcmul(x: Operand, a: Operand, b: Operand, value: float = 1) -> View:
    return add(x, mul(a, b) if isinstance(a, View) or isinstance(b, View) else a * b, value)


def lerp(start: View, end: View, weight: Operand) -> View:
    return add(start, mul(sub(end, start), weight))


def neg(x: View) -> View:
    return affine(x, -1.0)


def reciprocal(x: View) -> View:
    return x.then(pointwise.reciprocal)


def power(x: View, exponent: float) -> View:
    is_known = isinstance(x, View) and isinstance(exponent, int | float) and abs(exponent) <= _LARGEST_POWER
    if not is_known or exponent == 0 or exponent % 0.5 != 0:
        raise NotImplementedError(f"a power must be a small multiple of one half, found {exponent}")
    if exponent < 0:
        return reciprocal(power(x, -exponent))
    if exponent % 1:
        return power(x.then(pointwise.root), 2 * exponent)
    if exponent == 1:
        return x
    return mul(x, power(x, exponent - 1)) if exponent % 2 else power(x, exponent / 2).then(pointwise.square)


def maximum(a: Operand, b: Operand) -> View:
    x, other = _view_first(a, b)
    if isinstance(other, View):
        return broadcast(torch.maximum, x, other)
    if isinstance(other, Tensor) and other.numel() > 1:
        return add(sub(x, other).then(torch.relu), other)
    if other == 0:
        return x.then(torch.relu)
    return x.then(ops.widen).then(pointwise.at_least, low=float(other))


def minimum(a: Operand, b: Operand) -> View:
    return neg(maximum(*(neg(each) if isinstance(each, View) else -each for each in (a, b))))


def absolute(x: View) -> View:
    return maximum(x, neg(x))


def clamp(x: View, min: Any = None, max: Any = None) -> View:
    if all(isinstance(bound, int | float) and math.isfinite(bound) for bound in (min, max)) and min <= max:
        return x.then(torch.clamp, min=min, max=max)
    x = x if min is None or min == -math.inf else maximum(x, min)
    return x if max is None or max == math.inf else minimum(x, max)


# Activations


def hardtanh(x: View, min_val: float = -1.0, max_val: float = 1.0) -> View:
    return clamp(x, min_val, max_val)


def hardsigmoid(x: View) -> View:
    return clamp(affine(x, 1 / 6, 0.5), 0.0, 1.0)


def leaky_relu(x: View, negative_slope: float = 0.01) -> View:
    return x.then(functional.leaky_relu, negative_slope=negative_slope)


def gelu(x: View, approximate: str = "none") -> View:
    return x.then(functional.gelu, approximate=approximate)


def prelu(x: View, weight: Tensor) -> View:
    if weight.numel() == 1:
        return leaky_relu(x, float(weight))
    x = x.arranged(first=1)
    each = x.step.shape.channels // x.require_fixed(1, "has slopes for")
    return x.then(PReLU(weight.repeat_interleave(each)))


def elu(x: View, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> View:
    below_zero = affine(neg(x).then(torch.relu), -input_scale).then(pointwise.exponential)
    return affine(add(x.then(torch.relu), affine(below_zero, alpha, -alpha)), scale)


def celu(x: View, alpha: float = 1.0) -> View:
    return elu(x, alpha, input_scale=1 / alpha)


def selu(x: View) -> View:
    return elu(x, alpha=1.6732632423543772, scale=1.0507009873554805)


def softplus(x: View, beta: float = 1.0, threshold: float = 20.0) -> View:
    """Beyond the threshold torch gives `x` itself, which from the default on is the same in float32."""
    if threshold < 20:
        raise NotImplementedError("a softplus needs a threshold of 20 or more")
    scaled = affine(x, beta)
    tail = affine(neg(absolute(scaled)).then(pointwise.exponential), shift=1.0).then(pointwise.logarithm)
    return affine(add(scaled.then(torch.relu), tail), 1 / beta)


def glu(x: View, dim: int = -1) -> View:
    half = x.require_fixed(dim, "halves") // 2
    return mul(x.narrowed(dim, 0, half), x.narrowed(dim, half, 2 * half).then(torch.sigmoid))
