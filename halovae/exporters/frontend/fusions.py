"""Finds halovae's own layers in steps that spell them out, so that the rewrites and the fused kernels apply."""

from collections import Counter
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from halovae.exporters.frontend.steps import Step, reader_counts, settled
from halovae.models.nn import pointwise, whole_frames
from halovae.models.nn.layers import Conv, FrameAttention, GroupNorm, Margins, NearestUp, double_size
from halovae.models.nn.pointwise import Affine, ChannelNorm, PReLU, frozen

# The tracer leaves these pending, and computes them as part of whatever reads them.
_PENDING = (
    *(GroupNorm, ChannelNorm, PReLU),
    *(torch.relu, torch.tanh, torch.sigmoid, torch.clamp),
    *(functional.silu, functional.mish, functional.gelu, functional.leaky_relu),
)


def fused(result: Step) -> list[Step]:
    """Returns the steps that make `result`, after it has changed them in place."""
    for fusions in _ROUNDS:
        steps = result.builder.needed_for(result)
        readers = reader_counts(steps)
        for step, fuse in product(steps, fusions):
            while fuse(step, readers):
                readers = reader_counts(result.builder.needed_for(result))
    return _with_shared_results_settled(result.builder.needed_for(result))


def _calls(step: Step, function: Any) -> bool:
    """Whether a step calls this function, or a layer of this class."""
    return step.function is function or type(step.function) is function


def _through(step: Step, *functions: Any) -> Step | None:
    """Returns what `step` is made of, if the last call is to the first of these functions, and so on backwards."""
    for function in functions:
        if not _calls(step, function):
            return None
        (step,) = step.inputs
    return step


def _fold_affine(step: Step, readers: Counter[Step]) -> bool:
    """Moves a gain and a shift into the layer before them."""
    source = _through(step, Affine)
    if source is None:
        return False
    gain, shift, layer = step.function.gain, step.function.shift, source.function
    if isinstance(layer, Affine):
        step.become(Affine(layer.gain * gain, layer.shift * gain + shift), *source.inputs)
        return True
    if not isinstance(layer, Conv | GroupNorm | ChannelNorm) or readers[source] > 1:
        return False
    layer.weight = frozen(layer.weight * gain.view(-1, *[1] * (layer.weight.ndim - 1)))
    layer.bias = frozen(layer.bias * gain + shift)
    step.become(layer, *source.inputs)
    step.layer = source.layer
    return True


def _fuse_silu(step: Step, readers: Counter[Step]) -> bool:
    for x, gate in _both_orders(step, torch.mul):
        if _through(gate, torch.sigmoid) is x:
            step.become(functional.silu, x)
            return True
    return False


def _fuse_rms_norm(step: Step, readers: Counter[Step]) -> bool:
    """Finds `x / sqrt(mean(x * x) * gain + eps)`."""
    for x, factor in _both_orders(step, torch.mul):
        under_root = _through(factor, pointwise.reciprocal, pointwise.root)
        if under_root is None or under_root.shape.channels != 1:
            continue
        if _through(under_root, Affine, pointwise.channel_mean, pointwise.square) is x:
            gain, eps = float(under_root.function.gain), float(under_root.function.shift)
            if gain > 0 and eps >= 0:
                layer = ChannelNorm(x.shape.channels, eps / gain)
                layer.weight = frozen(layer.weight * gain**-0.5)
                step.become(layer, x)
                return True
    return False


def _fuse_upsampler(step: Step, readers: Counter[Step]) -> bool:
    small = _through(step, Conv, double_size)
    if small is None or not _is_plain(step.function, side=3):
        return False
    with torch.device("meta"):
        layer = NearestUp(small.shape.channels, step.shape.channels)
    layer.conv = step.function
    step.become(layer, small)
    return True


def _fuse_attention(step: Step, readers: Counter[Step]) -> bool:
    """Finds the block of the latent-diffusion code: a norm, one head between its projections, and the residual."""
    for x, branch in _both_orders(step, torch.add):
        mixed = _through(branch, Conv)
        if mixed is None or not _calls(mixed, whole_frames.attention) or mixed.options["heads"] != 1:
            continue
        projections = [*mixed.inputs, branch]
        if any(_through(each, Conv, GroupNorm) is not x for each in mixed.inputs):
            continue
        (norm, *other_norms) = {each.inputs[0] for each in mixed.inputs}
        are_plain = all(_is_plain(each.function, side=1) and each.shape == x.shape for each in projections)
        if (
            other_norms
            or not are_plain
            or readers[norm] != 3
            or any(readers[each] > 1 for each in [mixed, *projections])
        ):
            continue
        with torch.device("meta"):
            layer = FrameAttention(x.shape.channels, norm.function)
        linears: list[nn.Module] = [layer.to_q, layer.to_k, layer.to_v, layer.to_out[0]]
        for linear, projection in zip(linears, projections, strict=True):
            linear.weight, linear.bias = frozen(projection.function.weight.flatten(1)), projection.function.bias
        step.become(layer, x)
        return True
    return False


def _both_orders(step: Step, function: Callable[..., Any]) -> list[tuple[Step, ...]]:
    return [step.inputs, step.inputs[::-1]] if step.function is function else []


def _is_plain(layer: Conv, side: int) -> bool:
    """Whether it is a dense square filter that pads with zeros and keeps the size."""
    is_centred = layer.margins == Margins(*[side // 2] * 4) and layer.space_mode == "zeros"
    is_dense = (layer.stride.space, layer.groups, layer.dilation) == (1, 1, 1)
    return is_centred and is_dense and layer.weight.shape[-2:] == (side, side)


# The second round takes in convolutions, once the first has folded all that it can into them.
_ROUNDS = ((_fold_affine, _fuse_silu, _fuse_rms_norm), (_fuse_upsampler, _fuse_attention))


def _with_shared_results_settled(steps: list[Step]) -> list[Step]:
    """Has a pending result computed once if several steps need it. A wide filter needs it padded, so it has its own."""
    needs = reader_counts([step for step in steps if not (_calls(step, Conv) and any(step.function.margins))])
    in_order = []
    for step in steps:
        if needs[step] > 1 and any(_calls(step, function) for function in _PENDING):
            in_order.append(Step(step.builder, step.function, step.inputs, step.options, step.shape, step.layer))
            step.become(settled, in_order[-1])
        in_order.append(step)
    return in_order
