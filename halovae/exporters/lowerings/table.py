"""Lists each function that a model may call, with its lowering."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from halovae.exporters.lowerings import attention, axes, elementwise, filters, segments, tokens, totals
from halovae.exporters.lowerings.time_attention import lower_time_attention
from halovae.models.nn import layers, ops, pointwise, rotary, segment_layers, whole_frames
from halovae.models.nn.time_attention import TimeAttention


def _function_and_method(name: str, lowering: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
    """Returns the entries for both `torch.name(x)` and `x.name()`."""
    return {getattr(torch, name): lowering, getattr(Tensor, name): lowering}


# A lowering takes the tracer and then the function's own arguments, with stand-ins for its tensors.
PLAIN_LOWERINGS: dict[Any, Callable[..., Any]] = {
    layers.Conv.forward: filters.lower_conv,
    layers.GroupNorm.forward: elementwise.lower_group_norm,
    layers.PixelNorm.forward: elementwise.lower_pixel_norm,
    layers.PixelRMSNorm.forward: elementwise.lower_pixel_rms_norm,
    layers.FrameAttention.forward: attention.lower_frame_attention,
    layers.CausalAttention.forward: attention.lower_causal_attention,
    TimeAttention.forward: lower_time_attention,
    segment_layers.SegmentNorm.forward: segments.lower_segment_norm,
    segment_layers.SegmentAttention.forward: segments.lower_segment_attention,
    segment_layers.modulate: segments.lower_modulation,
    layers.double_size: partial(axes.lower_pattern, pattern="b c t h w -> b c t (h dy) (w dx)", dy=2, dx=2),
    pointwise.PReLU.forward: elementwise.lower_prelu,
    pointwise.Codebook.forward: elementwise.lower_codebook,
    pointwise.zeros: elementwise.lower_zeros,
    pointwise.at_least: elementwise.lower_at_least,
    pointwise.channel_mean: elementwise.lower_channel_mean,
    pointwise.channel_max: elementwise.lower_channel_max,
    whole_frames.frame_mean: totals.lower_frame_mean,
    whole_frames.frame_sum: totals.lower_frame_sum,
    whole_frames.outer_sum: totals.lower_outer_sum,
    whole_frames.times_matrix: totals.lower_times_matrix,
    whole_frames.one_head: totals.lower_one_head,
    ops.rearrange: axes.lower_pattern,
    ops.repeat: axes.lower_pattern,
    ops.average: axes.lower_pattern,
    ops.drop_frames: axes.lower_drop_frames,
    ops.widen: elementwise.lower_widen,
    ops.append_rows: tokens.lower_append_rows,
    ops.centred_angles: tokens.lower_centred_angles,
    rotary.turn_pairs: tokens.lower_rotary,
    functional.linear: tokens.lower_linear,
    functional.layer_norm: partial(tokens.lower_norm, "layer"),
    functional.rms_norm: partial(tokens.lower_norm, "rms"),
    functional.scaled_dot_product_attention: tokens.lower_attention,
    functional.silu: partial(elementwise.lower_activation, "silu"),
    functional.mish: partial(elementwise.lower_activation, "mish"),
    functional.relu: partial(elementwise.lower_activation, "relu"),
    functional.leaky_relu: elementwise.lower_leaky_relu,
    functional.gelu: elementwise.lower_gelu,
    **_function_and_method("relu", partial(elementwise.lower_activation, "relu")),
    **_function_and_method("tanh", partial(elementwise.lower_activation, "tanh")),
    **_function_and_method("sigmoid", partial(elementwise.lower_activation, "sigmoid")),
    **_function_and_method("cos", partial(elementwise.lower_unary, "Cos")),
    **_function_and_method("sin", partial(elementwise.lower_unary, "Sin")),
    **_function_and_method("exp", partial(elementwise.lower_unary, "Exp")),
    **_function_and_method("log", partial(elementwise.lower_unary, "Log")),
    **_function_and_method("sqrt", partial(elementwise.lower_unary, "Sqrt")),
    **_function_and_method("reciprocal", partial(elementwise.lower_unary, "Reciprocal")),
    **_function_and_method("maximum", partial(elementwise.lower_binary, "Max")),
    **_function_and_method("neg", elementwise.lower_negation),
    **_function_and_method("add", partial(elementwise.lower_binary, "Add")),
    **_function_and_method("sub", partial(elementwise.lower_binary, "Sub")),
    **_function_and_method("mul", partial(elementwise.lower_binary, "Mul")),
    **_function_and_method("div", partial(elementwise.lower_binary, "Div")),
    **_function_and_method("clamp", elementwise.lower_clamp),
    Tensor.to: elementwise.lower_cast,
    torch.zeros_like: elementwise.lower_zeros_like,
    torch.cat: axes.lower_concat,
    Tensor.__getitem__: axes.lower_slice,
}
