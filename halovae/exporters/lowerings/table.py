"""Lists each function that a model may call, with its lowering."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from halovae.exporters.lowerings import attention, convolution, elementwise, norms, slicing, tokens
from halovae.exporters.lowerings.rearrange import lower_pattern
from halovae.models.nn import layers, ops, rotary

# A lowering takes the tracer and then the function's own arguments, with stand-ins for its tensors.
PLAIN_LOWERINGS: dict[Any, Callable[..., Any]] = {
    layers.Conv.forward: convolution.lower_conv,
    layers.GroupNorm.forward: norms.lower_group_norm,
    layers.PixelNorm.forward: norms.lower_pixel_norm,
    layers.FrameAttention.forward: attention.lower_frame_attention,
    layers.double_size: partial(lower_pattern, pattern="b c t h w -> b c t (h dy) (w dx)", dy=2, dx=2),
    ops.rearrange: lower_pattern,
    ops.repeat: lower_pattern,
    ops.average: lower_pattern,
    ops.widen: elementwise.lower_widen,
    ops.append_rows: tokens.lower_append_rows,
    ops.centred_angles: tokens.lower_centred_angles,
    rotary.turn_pairs: tokens.lower_rotary,
    functional.linear: tokens.lower_linear,
    functional.layer_norm: partial(tokens.lower_norm, "layer"),
    functional.rms_norm: partial(tokens.lower_norm, "rms"),
    functional.scaled_dot_product_attention: tokens.lower_attention,
    functional.silu: elementwise.lower_silu,
    torch.cos: partial(elementwise.lower_unary, "Cos"),
    torch.sin: partial(elementwise.lower_unary, "Sin"),
    Tensor.to: elementwise.lower_cast,
    torch.add: partial(elementwise.lower_binary, "Add"),
    torch.sub: partial(elementwise.lower_binary, "Sub"),
    torch.mul: partial(elementwise.lower_binary, "Mul"),
    torch.clamp: elementwise.lower_clamp,
    torch.zeros_like: elementwise.lower_zeros_like,
    torch.cat: slicing.lower_concat,
    Tensor.__getitem__: slicing.lower_slice,
}
