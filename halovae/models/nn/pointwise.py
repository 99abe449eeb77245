"""Layers and functions on single pixels of (B, C, T, H, W), for models that are converted from a user's module.

Those that can overflow a half type, or that need its full precision, give their results in float32.
"""

from fractions import Fraction

import torch
from torch import Tensor, nn
from torch.nn import functional

from halovae.models.nn.layers import PixelRMSNorm
from halovae.models.nn.ops import traceable, widen


def frozen(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight.contiguous(), requires_grad=False)


class Affine(nn.Module):
    """Multiplies by a gain and adds a shift. Each has a value for every channel, or one for all."""

    def __init__(self, gain: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.gain, self.shift = frozen(gain), frozen(shift)
        self.has_gain, self.has_shift = bool((gain != 1).any()), bool(shift.any())

    def forward(self, x: Tensor) -> Tensor:
        if self.has_gain:
            x = x * self.gain.view(-1, 1, 1, 1)
        return x + self.shift.view(-1, 1, 1, 1) if self.has_shift else x


class ChannelNorm(nn.Module):
    """A PixelRMSNorm that has a gain and a shift of its own."""

    def __init__(self, channels: int, eps: float) -> None:
        super().__init__()
        self.norm = PixelRMSNorm(eps)
        self.weight, self.bias = frozen(torch.ones(channels)), frozen(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x, self.weight[None], self.bias[None])


class PReLU(nn.Module):
    def __init__(self, slopes: Tensor) -> None:
        super().__init__()
        self.slopes = frozen(slopes)

    @traceable
    def forward(self, x: Tensor) -> Tensor:
        return functional.prelu(x, self.slopes)


class Codebook(nn.Module):
    """Finds the row of `codes` that is nearest to each pixel, and gives that row of `entries`."""

    def __init__(self, codes: Tensor, entries: Tensor) -> None:
        super().__init__()
        self.codes, self.entries = frozen(codes), frozen(entries)

    @traceable
    def forward(self, x: Tensor) -> Tensor:
        nearest = torch.cdist(x.movedim(1, -1).flatten(0, -2), self.codes).argmin(dim=1)
        return self.entries[nearest].unflatten(0, (len(x), *x.shape[2:])).movedim(-1, 1)


@traceable
def channel_mean(x: Tensor, run: int) -> Tensor:
    """Returns the mean of each `run` channels in a row."""
    return widen(x).unflatten(1, (-1, run)).mean(dim=2)


@traceable
def channel_max(x: Tensor, run: int) -> Tensor:
    """Returns the greatest of each `run` channels in a row."""
    return x.unflatten(1, (-1, run)).amax(dim=2)


@traceable
def at_least(x: Tensor, low: float) -> Tensor:
    return x.clamp_min(low)


@traceable
def zeros(like: Tensor, scales: tuple[Fraction, Fraction]) -> Tensor:
    """Returns one channel of zeros, whose rows and columns are those of `like` times the `scales`."""
    batch, _, frames, rows, columns = like.shape
    return like.new_zeros(batch, 1, frames, int(rows * scales[0]), int(columns * scales[1]))


def square(x: Tensor) -> Tensor:
    wide = widen(x)
    return wide * wide


def root(x: Tensor) -> Tensor:
    return widen(x).sqrt()


def reciprocal(x: Tensor) -> Tensor:
    return widen(x).reciprocal()


def exponential(x: Tensor) -> Tensor:
    return widen(x).exp()


def logarithm(x: Tensor) -> Tensor:
    return widen(x).log()
