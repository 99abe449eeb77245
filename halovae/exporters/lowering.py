"""What each function that a model may call becomes in ONNX."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from halovae.exporters import attention, norms, tokens
from halovae.exporters.convolution import lower_conv
from halovae.exporters.dims import Dim, dim
from halovae.exporters.filters import zeros_like
from halovae.exporters.graph import ABSENT, Value, resized
from halovae.exporters.rearrange import lower_pattern
from halovae.exporters.rewrites import attention_fold, first_frame, narrow_output, upsample, winograd
from halovae.exporters.tracer import Traced, Tracer
from halovae.models import layers, ops

REWRITES = (
    first_frame.NAME,
    upsample.NEAREST,
    upsample.SHUFFLE,
    *winograd.NAMES.values(),
    narrow_output.NAME,
    attention_fold.NAME,
)


def _like(tracer: Tracer, x: Traced, value: Value) -> Traced:
    return tracer.clip(value) if len(x.shape) == 5 else tracer.tensor(value)


def _stored_axis(x: Traced, axis: int) -> int:
    axis %= len(x.shape)
    if len(x.shape) == 5 and axis == 0:
        raise NotImplementedError("a clip cannot be sliced or joined along its batch")
    return {1: 1, 2: 0, 3: 2, 4: 3}[axis] if len(x.shape) == 5 else axis


def _silu(tracer: Tracer, x: Traced, inplace: bool = False) -> Traced:
    return x.then(lambda pixels: tracer.graph.binary("Mul", pixels, tracer.graph.unary("Sigmoid", pixels)))


def _cast(tracer: Tracer, x: Traced, dtype: torch.dtype) -> Traced:
    return _like(tracer, x, tracer.graph.cast(tracer.settle(x), dtype))


def _unary(op: str, tracer: Tracer, x: Traced) -> Traced:
    return _like(tracer, x, tracer.graph.unary(op, tracer.settle(x)))


def _binary(op: str, tracer: Tracer, x: Traced, other: Traced | Tensor | float) -> Traced:
    y = tracer.graph.binary(op, tracer.settle(x), tracer.settle(other) if isinstance(other, Traced) else other)
    return _like(tracer, x, y)


def _concat(tracer: Tracer, parts: Sequence[Traced], dim: int = 0) -> Traced:
    values = [tracer.settle(part) for part in parts if 0 not in part.shape]
    return _like(tracer, parts[0], tracer.graph.concat(values, _stored_axis(parts[0], dim)))


def _slice(tracer: Tracer, x: Traced, index: Any) -> Traced:
    index = list(index) if isinstance(index, tuple) else [index]
    if index[0] is ...:
        index[:1] = [slice(None)] * (len(x.shape) - len(index) + 1)
    ranges, shape = [], x.shape
    for axis, part in enumerate(index):
        if not isinstance(part, slice) or part.step is not None:
            raise NotImplementedError(f"only slices without a step can be traced, got {part!r}")
        if part != slice(None):
            start, stop = _position(part.start, 0, shape[axis]), _position(part.stop, shape[axis], shape[axis])
            unit = tracer.options.batch if len(shape) == 5 and axis == 2 else 1
            ranges.append((_stored_axis(x, axis), start * unit, stop * unit))
            shape = resized(shape, axis, stop - start)
    return Traced(tracer, tracer.graph.slice(tracer.settle(x), *ranges), shape)


def _position(index: Dim | None, default: Dim, length: Dim) -> Dim:
    if not isinstance(index, int):
        return default if index is None else index
    return dim(length + index) if index < 0 else min(index, length) if isinstance(length, int) else index


def _double_size(tracer: Tracer, x: Traced) -> Traced:
    graph, value = tracer.graph, tracer.settle(x)
    inputs = [value, ABSENT, graph.constant(torch.tensor([1.0, 1.0, 2.0, 2.0]), torch.float32)]
    shape = (*value.shape[:2], 2 * value.shape[2], 2 * value.shape[3])
    modes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return tracer.clip(graph.emit("Resize", inputs, shape, None, **modes))


_PLAIN: dict[Any, Callable[..., Any]] = {
    layers.Conv.forward: lower_conv,
    layers.GroupNorm.forward: norms.lower_group_norm,
    layers.PixelNorm.forward: norms.lower_pixel_norm,
    layers.FrameAttention.forward: attention.lower_frame_attention,
    layers.double_size: _double_size,
    ops.rearrange: lower_pattern,
    ops.repeat: lower_pattern,
    ops.average: lower_pattern,
    ops.widen: lambda tracer, x: _cast(tracer, x, tracer.graph.wide),
    ops.append_rows: tokens.lower_append_rows,
    ops.centred_angles: tokens.lower_centred_angles,
    functional.linear: tokens.lower_linear,
    functional.layer_norm: partial(tokens.lower_norm, True),
    functional.rms_norm: partial(tokens.lower_norm, False),
    functional.scaled_dot_product_attention: tokens.lower_attention,
    functional.silu: _silu,
    torch.cos: partial(_unary, "Cos"),
    torch.sin: partial(_unary, "Sin"),
    Tensor.to: _cast,
    torch.add: partial(_binary, "Add"),
    torch.sub: partial(_binary, "Sub"),
    torch.mul: partial(_binary, "Mul"),
    torch.cat: _concat,
    torch.clamp: lambda tracer, x, low, high: replace(_like(tracer, x, tracer.settle(x)), clamped=(low, high)),
    torch.zeros_like: lambda tracer, x: _like(tracer, x, zeros_like(tracer, x.value)),
    Tensor.__getitem__: _slice,
}

# These rewrites take over a whole layer. The others are choices within the lowering of a convolution.
_REWRITTEN: dict[str, tuple[Any, Callable[..., Any]]] = {
    upsample.NEAREST: (layers.NearestUp.forward, upsample.lower_nearest),
    upsample.SHUFFLE: (layers.ShuffleUp.forward, upsample.lower_shuffle),
    attention_fold.NAME: (layers.FrameAttention.forward, attention_fold.lower),
}


def lowerings(rewrites: frozenset[str]) -> dict[Any, Callable[..., Any]]:
    return _PLAIN | dict(entry for name, entry in _REWRITTEN.items() if name in rewrites)
