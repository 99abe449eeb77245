"""What each function that a model may call becomes in ONNX."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from halovae.exporters.ir.dims import Dim, dim
from halovae.exporters.ir.graph import Value, resized
from halovae.exporters.lowerings import attention, norms, tokens
from halovae.exporters.lowerings.convolution import lower_conv
from halovae.exporters.lowerings.rearrange import lower_pattern
from halovae.exporters.lowerings.residuals import add_clips
from halovae.exporters.rewrites import attention_fold, first_frame, narrow_output, upsample, winograd
from halovae.exporters.rewrites.base import FilterRewrite, LayerRewrite
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn import layers, ops, rotary

_REWRITES: tuple[FilterRewrite | LayerRewrite, ...] = (
    first_frame.REWRITE,
    upsample.NEAREST,
    upsample.SHUFFLE,
    winograd.FOUR_FRAMES,
    winograd.TWO_FRAMES,
    narrow_output.REWRITE,
    attention_fold.REWRITE,
)
REWRITES = tuple(rewrite.name for rewrite in _REWRITES)


def _like(tracer: Tracer, x: Traced, value: Value) -> Traced:
    return tracer.clip(value) if x.is_clip else tracer.tensor(value)


def _stored_axis(x: Traced, axis: int) -> int:
    axis %= len(x.shape)
    if x.is_clip and axis == 0:
        raise NotImplementedError("a clip cannot be sliced or joined along its batch")
    return {1: 1, 2: 0, 3: 2, 4: 3}[axis] if x.is_clip else axis


def _silu(tracer: Tracer, x: Traced, inplace: bool = False) -> Traced:
    return x.then(activation="silu")


def _clamp(tracer: Tracer, x: Traced, min: float | None = None, max: float | None = None) -> Traced:
    if not isinstance(min, int | float) or not isinstance(max, int | float):
        raise NotImplementedError("a clamp needs both of its bounds, as numbers")
    return x.then(clamp=(float(min), float(max)))


def _cast(tracer: Tracer, x: Traced, dtype: torch.dtype) -> Traced:
    return _like(tracer, x, tracer.graph.cast(tracer.settle(x), dtype))


def _unary(op: str, tracer: Tracer, x: Traced) -> Traced:
    return _like(tracer, x, tracer.graph.unary(op, tracer.settle(x)))


def _binary(op: str, tracer: Tracer, x: Traced, other: Traced | Tensor | float) -> Traced:
    graph = tracer.graph
    if not isinstance(other, Traced):
        constant = _per_channel(other) if x.is_clip and isinstance(other, Tensor) else other
        return _like(tracer, x, graph.binary(op, tracer.settle(x), constant))
    if x.is_clip != other.is_clip:
        raise NotImplementedError("a clip can be combined only with a clip or a constant")
    if x.is_clip and x.shape[2] != other.shape[2] and graph.batch != 1:
        raise NotImplementedError("in a batch of tiles, one frame cannot be broadcast over several")
    if op == "Mul" and not x.is_clip and (product := tokens.gated(tracer, x, other)):
        return tracer.tensor(product)
    a, b = tracer.settle(x), tracer.settle(other)
    if op == "Add" and x.is_clip and (a.shape, a.dtype) == (b.shape, b.dtype):
        return tracer.clip(add_clips(graph, a, b))
    if op == "Add" and not x.is_clip and (total := tokens.add_scaled(graph, a, b)):
        return tracer.tensor(total)
    return _like(tracer, x, graph.binary(op, a, b))


def _per_channel(constant: Tensor) -> Tensor:
    """A constant that broadcasts against (B, C, T, H, W), shaped for the (T * B, C, H, W) that the graph holds."""
    batch, _, *others = (1,) * (5 - constant.ndim) + constant.shape
    if {batch, *others} != {1}:
        raise NotImplementedError(
            f"a constant may differ only from channel to channel of (B, C, T, H, W), found {tuple(constant.shape)}"
        )
    return constant.reshape(-1, 1, 1)


def _concat(tracer: Tracer, parts: Sequence[Traced], dim: int = 0) -> Traced:
    for part in parts:
        tracer.check_local(part.shape[dim], "joins tensors along their")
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
            tracer.check_local(shape[axis], "slices")
            start, stop = _position(part.start, 0, shape[axis]), _position(part.stop, shape[axis], shape[axis])
            unit = tracer.graph.batch if x.is_clip and axis == 2 else 1
            ranges.append((_stored_axis(x, axis), start * unit, stop * unit))
            shape = resized(shape, axis, stop - start)
    return Traced(tracer, tracer.graph.slice(tracer.settle(x), *ranges), shape)


def _position(index: Dim | None, default: Dim, length: Dim) -> Dim:
    if not isinstance(index, int):
        return default if index is None else index
    position = dim(length + index) if index < 0 else index
    return min(max(position, 0), length) if isinstance(length, int) else position


_PLAIN: dict[Any, Callable[..., Any]] = {
    layers.Conv.forward: lower_conv,
    layers.GroupNorm.forward: norms.lower_group_norm,
    layers.PixelNorm.forward: norms.lower_pixel_norm,
    layers.FrameAttention.forward: attention.lower_frame_attention,
    layers.double_size: partial(lower_pattern, pattern="b c t h w -> b c t (h dy) (w dx)", dy=2, dx=2),
    ops.rearrange: lower_pattern,
    ops.repeat: lower_pattern,
    ops.average: lower_pattern,
    ops.widen: lambda tracer, x: _cast(tracer, x, tracer.graph.wide),
    ops.append_rows: tokens.lower_append_rows,
    ops.centred_angles: tokens.lower_centred_angles,
    rotary.turn_pairs: tokens.lower_rotary,
    functional.linear: tokens.lower_linear,
    functional.layer_norm: partial(tokens.lower_norm, "layer"),
    functional.rms_norm: partial(tokens.lower_norm, "rms"),
    functional.scaled_dot_product_attention: tokens.lower_attention,
    functional.silu: _silu,
    torch.cos: partial(_unary, "Cos"),
    torch.sin: partial(_unary, "Sin"),
    Tensor.to: _cast,
    torch.add: partial(_binary, "Add"),
    torch.sub: partial(_binary, "Sub"),
    torch.mul: partial(_binary, "Mul"),
    torch.cat: _concat,
    torch.clamp: _clamp,
    torch.zeros_like: lambda tracer, x: _like(tracer, x, tracer.graph.zeros(x.value.shape, x.dtype)),
    Tensor.__getitem__: _slice,
}


def lowerings(rewrites: frozenset[str]) -> dict[Any, Callable[..., Any]]:
    chosen = (rewrite for rewrite in _REWRITES if isinstance(rewrite, LayerRewrite) and rewrite.name in rewrites)
    return _PLAIN | {rewrite.forward: rewrite.lower for rewrite in chosen}
