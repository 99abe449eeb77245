"""Lists each of torch's operators that a module may use, with its conversion."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from halovae.exporters.frontend import arithmetic, layout, products, statistics, windows
from halovae.exporters.frontend.products import Scores
from halovae.exporters.frontend.sizes import Size
from halovae.exporters.frontend.views import View
from halovae.models.nn import pointwise


def _on_each_element(function: Callable[..., Any]) -> Callable[[View], View]:
    return lambda x: x.then(function)


def _unchanged(x: Any, *options: Any, dtype: torch.dtype | None = None, **named_options: Any) -> Any:
    """A module is converted as it computes in float32, so a cast to another type of floats changes nothing."""
    for each in (dtype, *(option.dtype if isinstance(option, Tensor) else option for option in options)):
        if isinstance(each, torch.dtype) and not each.is_floating_point:
            raise NotImplementedError(f"it rounds to {each}")
    return x


def _mul(a: Any, b: Any) -> View | Scores:
    if isinstance(a, Scores) or isinstance(b, Scores):
        return a.times(b) if isinstance(a, Scores) else b.times(a)
    return arithmetic.mul(a, b)


def _div(a: Any, b: Any, rounding_mode: str | None = None) -> View | Scores:
    return a.times(1 / b) if isinstance(a, Scores) and not rounding_mode else arithmetic.div(a, b, rounding_mode)


def _softmax(x: View | Scores, dim: int, *options: Any, **named_options: Any) -> View | Scores:
    return x.softmax(dim) if isinstance(x, Scores) else statistics.softmax(x, dim)


def _extreme(
    reduce: Callable[..., View], of_two: Callable[..., View], x: Any, other: Any, keepdim: bool = False
) -> Any:
    """Converts `max` or `min`. Along a dimension they also give indices, which no operator takes."""
    return (reduce(x, other, keepdim), None) if isinstance(other, int) else of_two(x, other)


def _training(*arguments: Any) -> Any:
    raise NotImplementedError("it is in training mode, or keeps no running statistics; call `eval()` on the module")


def _batch_norm(x: View, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float) -> tuple[View]:
    return (statistics.batch_norm(x, weight, bias, mean, variance, eps),)


def _resampler(mode: str) -> Callable[..., View]:
    def convert(shape: Sequence[Size], x: View, output_size: Any, *options: Any) -> View:
        return windows.resampled(mode, x, shape, align_corners=any(option is True for option in options))

    return convert


# By the operator's name, for all its overloads. A conversion takes the operator's arguments.
CONVERSIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["clone", "detach", "alias", "contiguous", "to", "_to_copy", "type_as"], _unchanged),
    **dict.fromkeys(["dropout", "feature_dropout"], lambda x, p, train: _training() if train and p else x),
    "movedim": layout.movedim,
    "chunk": layout.chunk,
    "permute": lambda x, dims: x.permuted(dims),
    "transpose": lambda x, first, second: x.transposed(first, second),
    "t": lambda x: x.transposed(),
    "repeat": layout.repeat,
    "repeat_interleave": layout.repeat_interleave,
    "split": layout.split,
    "split_with_sizes": layout.split,
    "unbind": layout.unbind,
    **dict.fromkeys(["cat", "concat", "concatenate"], layout.cat),
    "stack": layout.stack,
    "index": layout.indexed,
    "index_select": layout.picked,
    "flip": layout.flip,
    "channel_shuffle": layout.channel_shuffle,
    "slice_scatter": layout.slice_scatter,
    "select_scatter": layout.select_scatter,
    # Arithmetic
    "add": arithmetic.add,
    **dict.fromkeys(["sub", "subtract"], arithmetic.sub),
    "rsub": arithmetic.rsub,
    **dict.fromkeys(["mul", "multiply"], _mul),
    **dict.fromkeys(["div", "divide", "true_divide"], _div),
    "addcmul": arithmetic.addcmul,
    "lerp": arithmetic.lerp,
    "neg": arithmetic.neg,
    "abs": arithmetic.absolute,
    "reciprocal": arithmetic.reciprocal,
    "pow": arithmetic.power,
    "square": partial(arithmetic.power, exponent=2),
    "sqrt": partial(arithmetic.power, exponent=0.5),
    "rsqrt": partial(arithmetic.power, exponent=-0.5),
    "exp": _on_each_element(pointwise.exponential),
    "log": _on_each_element(pointwise.logarithm),
    "log1p": lambda x: arithmetic.affine(x, shift=1.0).then(pointwise.logarithm),
    "sin": _on_each_element(torch.sin),
    "cos": _on_each_element(torch.cos),
    **dict.fromkeys(["maximum", "clamp_min"], arithmetic.maximum),
    **dict.fromkeys(["minimum", "clamp_max"], arithmetic.minimum),
    **dict.fromkeys(["clamp", "clip"], arithmetic.clamp),
    "zeros_like": lambda x, **options: arithmetic.filled(x, 0.0),
    "ones_like": lambda x, **options: arithmetic.filled(x, 1.0),
    **dict.fromkeys(["full_like", "fill"], lambda x, value, **options: arithmetic.filled(x, value)),
    # Activations
    "relu": _on_each_element(torch.relu),
    "silu": _on_each_element(functional.silu),
    "mish": _on_each_element(functional.mish),
    "tanh": _on_each_element(torch.tanh),
    "sigmoid": _on_each_element(torch.sigmoid),
    "leaky_relu": arithmetic.leaky_relu,
    "prelu": arithmetic.prelu,
    "gelu": arithmetic.gelu,
    "elu": arithmetic.elu,
    "celu": arithmetic.celu,
    "selu": arithmetic.selu,
    "softplus": arithmetic.softplus,
    "log_sigmoid": lambda x: arithmetic.neg(arithmetic.softplus(arithmetic.neg(x))),
    "glu": arithmetic.glu,
    "hardtanh": arithmetic.hardtanh,
    "relu6": partial(arithmetic.clamp, min=0.0, max=6.0),
    "hardsigmoid": arithmetic.hardsigmoid,
    "hardswish": lambda x: arithmetic.mul(x, arithmetic.hardsigmoid(x)),
    # Statistics
    "mean": statistics.mean,
    "sum": statistics.total,
    "amax": statistics.amax,
    "amin": statistics.amin,
    "max": partial(_extreme, statistics.amax, arithmetic.maximum),
    "min": partial(_extreme, statistics.amin, arithmetic.minimum),
    "var": statistics.var,
    "std": lambda *arguments, **options: arithmetic.power(statistics.var(*arguments, **options), 0.5),
    "var_mean": statistics.var_mean,
    "linalg_vector_norm": statistics.vector_norm,
    **dict.fromkeys(["softmax", "_softmax"], _softmax),
    "layer_norm": statistics.layer_norm,
    "rms_norm": statistics.rms_norm,
    "instance_norm": statistics.instance_norm,
    "group_norm": statistics.group_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    **dict.fromkeys(["_native_batch_norm_legit", "_native_batch_norm_legit_functional", "native_dropout"], _training),
    # Windows
    "pad": windows.pad,
    "constant_pad_nd": lambda x, pad, value=0.0: windows.pad(x, pad, value=value),
    "conv2d": windows.conv2d,
    "conv_transpose2d": windows.conv_transpose2d,
    "pixel_shuffle": windows.pixel_shuffle,
    "pixel_unshuffle": windows.pixel_unshuffle,
    "avg_pool2d": windows.avg_pool2d,
    "max_pool2d": windows.max_pool2d,
    "adaptive_avg_pool2d": windows.adaptive_avg_pool2d,
    # Products
    "linear": products.linear,
    **dict.fromkeys(["matmul", "bmm", "mm"], products.matmul),
    "baddbmm": products.baddbmm,
    "einsum": products.einsum,
    "scaled_dot_product_attention": products.attention,
    "cdist": products.cdist,
    "argmin": products.argmin,
    "embedding": products.embedding,
}

# These take the shape of the result first.
CONVERSIONS_BY_SHAPE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "flatten", "unflatten"], layout.view),
    "expand": layout.expand,
    "slice": layout.part,
    "select": layout.select,
    "copy": layout.copy,
    "upsample_nearest2d": _resampler("nearest"),
    "_upsample_nearest_exact2d": _resampler("nearest-exact"),
    "upsample_bilinear2d": _resampler("bilinear"),
    "upsample_bicubic2d": _resampler("bicubic"),
}

# These make a tensor of one value, which each function finds among the arguments.
FILLED_WITH: dict[str, Callable[[Sequence[Any]], float]] = {
    **dict.fromkeys(["zeros", "new_zeros"], lambda arguments: 0.0),
    **dict.fromkeys(["ones", "new_ones"], lambda arguments: 1.0),
    **dict.fromkeys(["full", "new_full"], lambda arguments: arguments[-1]),
}
