"""Layers for a model that is defined on segments: chunks of given lengths, all of whose frames its norms span."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from halovae.bundle.traits import Padding
from halovae.models.nn.layers import Causal, Conv, GroupNorm, PixelAttention, State, double_size
from halovae.models.nn.ops import average, rearrange, repeat, traceable


class SegmentNorm(GroupNorm):
    """Normalises the groups of all the chunk's frames together."""

    @traceable
    def forward(self, x: Tensor) -> Tensor:
        return functional.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class SegmentAttention(PixelAttention):
    """Lets each frame's pixels attend to those of that frame and of the chunk's earlier ones, and adds its input."""

    @traceable
    def forward(self, x: Tensor) -> Tensor:
        tokens = rearrange(self.group_norm(x), "b c t h w -> b t (h w) c")
        keys, values = self.to_k(tokens), self.to_v(tokens)
        mixed = []
        for count, queries in enumerate(self.to_q(tokens).unbind(1), start=1):
            visible = [tensor[:, :count].flatten(1, 2) for tensor in (keys, values)]
            mixed.append(functional.scaled_dot_product_attention(queries, *visible))
        return x + rearrange(self.to_out(torch.stack(mixed, dim=1)), "b t (h w) c -> b c t h w", h=x.shape[3])


class RepeatUp(Causal):
    """Doubles height, width and perhaps time by repeating, then convolves. A clip's first frame stays one frame."""

    def __init__(self, channels: int, doubles_time: bool, space: Padding = "zeros") -> None:
        super().__init__()
        if space == "reflect":
            raise ValueError("a RepeatUp pads with zeros or by replicating")
        self.doubles_time = doubles_time
        self.conv = Conv(channels, channels, space=space)

    @traceable
    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        if self.doubles_time:
            x = doubled_in_time(x, but_the_first=past is None)
        return self.conv(double_size(x), past)


def doubled_in_time(x: Tensor, but_the_first: bool) -> Tensor:
    """Repeats each frame."""
    if not but_the_first:
        return repeat(x, "b c t h w -> b c (t dt) h w", dt=2)
    if x.shape[2] == 1:
        return x
    return torch.cat([x[:, :, :1], doubled_in_time(x[:, :, 1:], but_the_first=False)], dim=2)


def halved_in_time(x: Tensor) -> Tensor:
    """Averages pairs of frames. Of an odd number, the first stays as it is."""
    if x.shape[2] % 2 == 0:
        return average(x, "b c (t dt) h w -> b c t h w", dt=2)
    if x.shape[2] == 1:
        return x
    return torch.cat([x[:, :, :1], halved_in_time(x[:, :, 1:])], dim=2)


class ModulatedNorm(nn.Module):
    """A SegmentNorm whose result is multiplied and shifted by 1x1 convolutions of the chunk's latents."""

    def __init__(self, groups: int, channels: int, latent_channels: int) -> None:
        super().__init__()
        self.norm_layer = SegmentNorm(groups, channels)
        self.conv_y = Conv(latent_channels, channels, filter_size=(1, 1))
        self.conv_b = Conv(latent_channels, channels, filter_size=(1, 1))

    def forward(self, x: Tensor, latents: Tensor) -> Tensor:
        (gain, _), (shift, _) = self.conv_y(latents), self.conv_b(latents)
        return modulate(self.norm_layer(x), gain, shift)


@traceable
def modulate(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """Returns `x * gain + shift`, where each pixel of those two serves a block of pixels and frames of `x`.

    If `x` has an odd number of frames, its first has theirs to itself.
    """
    if x.shape[2] % 2 == 1 and x.shape[2] > 1:
        first, others = zip(*((each[:, :, :1], each[:, :, 1:]) for each in (x, gain, shift)), strict=True)
        return torch.cat([modulate(*first), modulate(*others)], dim=2)
    size = x.shape[2:]
    return x * functional.interpolate(gain, size) + functional.interpolate(shift, size)
