"""Converts products of matrices: linear layers, attention in its several spellings, and the search of a codebook."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from halovae.exporters.frontend import windows
from halovae.exporters.frontend.arithmetic import affine
from halovae.exporters.frontend.sizes import BATCH, Size
from halovae.exporters.frontend.steps import FrameShape
from halovae.exporters.frontend.views import Axis, View, axes_for, channels, is_fixed, require_same_outline
from halovae.models.nn import whole_frames
from halovae.models.nn.pointwise import Codebook


def linear(x: View, weight: Tensor, bias: Tensor | None = None) -> View:
    """Becomes a 1x1 convolution, with a group for each position along any other dimensions of channels."""
    if not isinstance(weight, Tensor) or isinstance(bias, View):
        raise NotImplementedError("its weights depend on the input")
    width = x.require_fixed(-1, "has weights for")
    frames = x.arranged().step
    groups = frames.shape.channels // width
    filters, biases = weight.repeat(groups, 1)[:, :, None, None], None if bias is None else bias.repeat(groups)
    result = windows.conv2d(View.of_frames(frames, BATCH), filters, biases, groups=groups)
    return View.of(result.step, x.with_dimension(-1, channels(len(weight))).dimensions)


@dataclass(frozen=True)
class Scores:
    """The product of each pixel of `left` with each of `right`. Both are (..., pixels, width).

    It is never computed as it is, but waits for the product that makes attention of it.
    """

    left: View
    right: View
    scale: float = 1.0
    softmax_over: int | None = None  # -1 or -2

    @property
    def ndim(self) -> int:
        return self.left.ndim

    @property
    def shape(self) -> tuple[Size, ...]:
        return (*self.left.shape[:-1], self.right.shape[-2])

    def permuted(self, order: Sequence[int]) -> "Scores":
        *leading, first, second = (index % self.ndim for index in order)
        if {first, second} != {self.ndim - 2, self.ndim - 1}:
            raise NotImplementedError("it moves the pixels of attention's scores")
        left, right = (x.permuted([*leading, -2, -1]) for x in (self.left, self.right))
        if first < second:
            return replace(self, left=left, right=right)
        return Scores(right, left, self.scale, None if self.softmax_over is None else -3 - self.softmax_over)

    def transposed(self, first: int = -2, second: int = -1) -> "Scores":
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.permuted(order)

    def reshaped(self, shape: Sequence[Size]) -> "Scores":
        if tuple(shape[-2:]) != self.shape[-2:]:
            raise NotImplementedError("it reshapes the pixels of attention's scores")
        left, right = (x.reshaped((*shape[:-2], *x.shape[-2:])) for x in (self.left, self.right))
        return replace(self, left=left, right=right)

    def times(self, factor: object) -> "Scores":
        if isinstance(factor, Tensor) and factor.numel() == 1:
            factor = float(factor)
        if not isinstance(factor, int | float) or self.softmax_over is not None:
            raise NotImplementedError("attention's scores may only be scaled by a number, before their softmax")
        return replace(self, scale=self.scale * factor)

    def softmax(self, dim: int) -> "Scores":
        over = dim % self.ndim - self.ndim
        if over < -2 or self.softmax_over is not None:
            raise NotImplementedError("attention takes one softmax, over pixels")
        return replace(self, softmax_over=over)

    def weigh(self, values: View) -> View:
        """Returns `self @ values`."""
        if self.softmax_over is None:
            return affine(_product(self.left, _product(self.right.transposed(), values)), self.scale)
        if self.softmax_over != -1:
            raise NotImplementedError("its softmax is over the queries, and not over the keys")
        return attention(self.left, self.right, values, scale=self.scale)


def _holds_the_pixels(x: View, index: int) -> bool:
    return set(axes_for(x.dimensions[index])) == {Axis.ROWS, Axis.COLUMNS}


def matmul(a: View | Scores | Tensor, b: View | Scores | Tensor) -> View | Scores:
    if min(a.ndim, b.ndim) >= 2:
        match a, b:
            case View(), Tensor() if b.shape[:-2].numel() == 1:
                return linear(a, b.flatten(0, -2).T).with_ndim(b.ndim)
            case Tensor(), View() if a.shape[:-2].numel() == 1:
                return linear(b.transposed(), a.flatten(0, -2)).transposed().with_ndim(a.ndim)
            case Scores(), View():
                return a.weigh(b)
            case View(), Scores():
                return b.transposed().weigh(a.transposed()).transposed()
            case View(), View() if _holds_the_pixels(a, -2) and _holds_the_pixels(b, -1):
                require_same_outline(a.dimensions[:-2], b.dimensions[:-2])
                return Scores(a, b.transposed())
            case View(), View():
                return _product(a, b)
    raise NotImplementedError("it multiplies matrices in a way that is neither a linear layer nor attention")


def _product(a: View, b: View) -> View:
    """Returns a product that sums over all pixels, or that multiplies each pixel by a matrix of its frame."""
    require_same_outline([*a.dimensions[:-2], a.dimensions[-1]], b.dimensions[:-1])
    (*leading, rows, inner), columns = a.dimensions, b.dimensions[-1]
    sums_pixels = _holds_the_pixels(a, -1) and is_fixed(rows) and is_fixed(columns)
    if _holds_the_pixels(a, -2) and not b.has_lines:
        return _product(b.transposed(), a.transposed()).transposed()
    is_matrix = not a.has_lines and is_fixed(rows) and is_fixed(inner)
    if not sums_pixels and not (is_matrix and ((is_fixed(columns) and b.shape[-1] == 1) or _holds_the_pixels(b, -1))):
        raise NotImplementedError(f"it multiplies {a.shape} by {b.shape}, which is not a form of attention")
    first = a.arranged().step
    if sums_pixels:
        second, heads = b.transposed().arranged().step, first.shape.channels // a.shape[-2]
        shape = FrameShape(first.shape.channels * b.shape[-1], 1, 1)
        step = first.then(whole_frames.outer_sum, second, shape=shape, heads=heads)
    else:
        second, heads = b.arranged().step, first.shape.channels // (a.shape[-2] * a.shape[-1])
        shape = second.shape._replace(channels=heads * a.shape[-2])
        step = first.then(whole_frames.times_matrix, second, shape=shape, heads=heads)
    return View.of(step, [*leading, rows, columns])


def einsum(equation: str, tensors: Sequence[View | Scores | Tensor], path: object = None) -> View | Scores:
    """Converts one that is a product of two matrices, once their dimensions are in order."""
    operands, _, result = equation.replace(" ", "").partition("->")
    names = operands.split(",")
    is_plain = len(names) == 2 and result and "." not in equation and all(len({*each}) == len(each) for each in names)
    if not is_plain or not {*names[0]} ^ {*names[1]} <= {*result}:
        raise NotImplementedError(f"the equation {equation} is no product of two matrices")
    (left, right), (a, b) = names, tensors
    sizes = dict(zip(left + right, (*a.shape, *b.shape), strict=True))
    shared = [name for name in left if name in right]
    leading, inner = [name for name in shared if name in result], [name for name in shared if name not in result]
    rows, columns = ([name for name in each if name not in shared] for each in names)

    def as_matrices(x: Any, own: str, first: list[str], second: list[str]) -> Any:
        order = [own.index(name) for name in (*leading, *first, *second)]
        groups = [*([name] for name in leading), first, second]
        shape = [math.prod(sizes[name] for name in group) for group in groups]
        return x.permute(order).reshape(shape) if isinstance(x, Tensor) else x.permuted(order).reshaped(shape)

    found = [*leading, *rows, *columns]
    product = matmul(as_matrices(a, left, rows, inner), as_matrices(b, right, inner, columns))
    return product.reshaped([sizes[name] for name in found]).permuted([found.index(name) for name in result])


def baddbmm(start: object, a: View, b: View, beta: float = 1, alpha: float = 1) -> View | Scores:
    if beta != 0:
        raise NotImplementedError("it adds a mask or a bias to a product")
    result = matmul(a, b)
    return result.times(alpha) if isinstance(result, Scores) else affine(result, alpha)


def attention(
    query: View,
    key: View,
    value: View,
    attn_mask: object = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> View:
    """Converts attention on (..., pixels, width)."""
    if attn_mask is not None or is_causal or dropout_p:
        raise NotImplementedError("attention cannot have a mask or dropout")
    if not all(isinstance(x, View) and _holds_the_pixels(x, -2) for x in (query, key, value)):
        raise NotImplementedError("attention must be among all pixels of a frame")
    require_same_outline(query.dimensions[:-2], key.dimensions[:-2])
    require_same_outline(key.dimensions[:-1], value.dimensions[:-1])
    key_width, value_width = (x.require_fixed(-1, "attends with") for x in (key, value))
    width = max(key_width, value_width)  # the narrower ones get zeros
    gain = (key_width**-0.5 if scale is None else scale) * width**0.5
    query = affine(query, round(gain, 12))
    first, *others = (_widened(x, width).arranged().step for x in (query, key, value))
    step = first.then(whole_frames.attention, *others, heads=first.shape.channels // width)
    return View.of(step, query.with_dimension(-1, channels(width)).dimensions).narrowed(-1, 0, value_width)


def _widened(x: View, width: int) -> View:
    return windows.with_constants(x, -1, 0, width - x.shape[-1], 0.0)


# A codebook is searched by `cdist`, `argmin` and `embedding`, which together are one step.


class Distances(NamedTuple):
    x: View
    codes: Tensor


class NearestCodes(NamedTuple):
    x: View
    codes: Tensor


def cdist(x1: View, x2: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Distances:
    if not isinstance(x2, Tensor) or x2.ndim != 2 or p != 2:
        raise NotImplementedError("distances must be Euclidean, and to the rows of a codebook")
    return Distances(x1, x2)


def argmin(distances: Distances, dim: int | None = None) -> NearestCodes:
    if not isinstance(distances, Distances) or dim not in (-1, distances.x.ndim - 1):
        raise NotImplementedError("argmin is supported only for the nearest code that `torch.cdist` finds")
    return NearestCodes(*distances)


def embedding(weight: Tensor, indices: NearestCodes, *options: object) -> View:
    x = indices.x.arranged()
    if x.step.shape.channels != x.require_fixed(-1, "has codes for"):
        raise NotImplementedError("a code must stand for all channels of a pixel")
    width = weight.shape[1]
    step = x.step.then(Codebook(indices.codes, weight), shape=x.step.shape._replace(channels=width))
    return View.of(step, x.with_dimension(-1, channels(width)).dimensions)
