"""TAEHV's encoder, and the four forms of its decoder. Their layers have the original's numbers."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

from halovae.bundle.traits import Positive
from halovae.models.nn.layers import Causal, Chain, Conv, NearestUp, State
from halovae.models.nn.ops import rearrange
from halovae.models.nn.tiny import SoftClamp, TinyBlock, TinyStatistics

COLOURS = 3
LEVELS = 3
_BLOCKS = 3  # in each level
_SUPER_FILTER = 7
_SUPER_GROWTH = 4  # of the width, within a block

Form: TypeAlias = Literal["plain", "wide", "super", "deep"]  # FlashVSR's is the deep one

_conv = partial(Conv, filter_size=(1, 3))
_pointwise = partial(Conv, filter_size=(1, 1))
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"relu": nn.ReLU, "leaky_relu": partial(nn.LeakyReLU, 0.2)}


class TAEHVConfig(TinyStatistics, frozen=True):
    latent_channels: int
    patch_size: Positive
    time_stride: Literal[1, 2, 4, 8]  # time changes in the levels next to the pixels
    encoder_width: int = 64
    decoder_widths: tuple[int, int, int, int] = (256, 128, 64, 64)
    # LightTAE for HunyuanVideo 1.5 has the same keys, with "leaky_relu" and a network that works on signed pixels.
    act_fn: Literal["relu", "leaky_relu"] = "relu"
    signed_pixels: bool = False
    decoder_form: Form = "plain"
    decoder_groups: tuple[Positive, Positive, Positive] = (1, 1, 1)  # of the filters in each level of the wide form

    def rate(self, level: int) -> int:
        """Returns the factor by which a level changes time. Levels count from the pixels' end."""
        return 2 if 2**level < self.time_stride else 1

    @property
    def patch_channels(self) -> int:
        return COLOURS * self.patch_size**2


class JoinFrames(Causal):
    """Makes one frame of every `rate`."""

    def __init__(self, width: int, rate: int) -> None:
        super().__init__()
        self.rate = rate
        self.conv = _pointwise(rate * width, width, bias=False)

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        return self.conv(rearrange(x, "b c (t dt) h w -> b (dt c) t h w", dt=self.rate))


class MakeFrames(Causal):
    """Makes `rate` frames of each. Where pixels are repeated first in the original, this does the same for less."""

    def __init__(self, width: int, rate: int) -> None:
        super().__init__()
        self.rate = rate
        self.conv = _pointwise(width, rate * width, bias=False)

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, _ = self.conv(x)
        return rearrange(y, "b (dt c) t h w -> b c (t dt) h w", dt=self.rate), None


class WideBlock(Causal):
    """Twice mixes the channels and then filters them in groups. The first mix reads the previous frame too."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        first, second = (_conv(width, width, groups=groups) for _ in range(2))
        with_past = Conv(width, width, filter_size=(2, 1), time="zeros")
        self.conv = Chain(with_past, nn.ReLU(), first, nn.ReLU(), _pointwise(width, width), nn.ReLU(), second)

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, state = self.conv(x, past)
        return torch.relu(x + y), state


class SuperBlock(Causal):
    """Filters each channel of a frame and of the one before it alone, and then mixes them. The state is a frame."""

    def __init__(self, width: int) -> None:
        super().__init__()
        both, hidden = 2 * width, _SUPER_GROWTH * width
        depthwise = Conv(both, both, filter_size=(1, _SUPER_FILTER), groups=both, bias=False)
        self.conv = Chain(depthwise, _pointwise(both, hidden), nn.ReLU(), _pointwise(hidden, width, bias=False))

    def forward(self, x: Tensor, past: Tensor | None = None) -> tuple[Tensor, Tensor]:
        before = torch.zeros_like(x[:, :, :1]) if past is None else past
        previous = torch.cat([before, x[:, :, :-1]], dim=2)
        y, _ = self.conv(torch.cat([x, previous], dim=1))
        return x + y, x[:, :, -1:]


class PixelShuffle(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return rearrange(x, "b (c dy dx) t h w -> b c t (h dy) (w dx)", dy=2, dx=2)


def _blocks(config: TAEHVConfig, width: int) -> list[nn.Module]:
    return [TinyBlock(width, _ACTIVATIONS[config.act_fn], frames=2) for _ in range(_BLOCKS)]


def make_encoder(config: TAEHVConfig) -> Chain:
    width = config.encoder_width
    layers = [_conv(config.patch_channels, width), _ACTIVATIONS[config.act_fn]()]
    for level in range(LEVELS):
        downsampler = _conv(width, width, stride=(1, 2), bias=False, pad_all_sides=True)
        layers += [JoinFrames(width, config.rate(level)), downsampler, *_blocks(config, width)]
    return Chain(*layers, _conv(width, config.latent_channels))


def make_decoder(config: TAEHVConfig) -> Chain:
    """An upsampling and its convolution count as two layers, as in the original."""
    if config.decoder_form != "plain" and config.act_fn != "relu":
        raise ValueError(f"a decoder of the {config.decoder_form} form has only relu, found {config.act_fn}")
    if config.decoder_form == "super":
        return _super_decoder(config)
    widths = config.decoder_widths
    layers = [SoftClamp(), _conv(config.latent_channels, widths[0]), *_outer_activation(config, widths[0])]
    for level, width in enumerate(widths[:-1]):
        if config.decoder_form == "wide":
            layers += [WideBlock(width, config.decoder_groups[level]) for _ in range(_BLOCKS)]
        else:
            layers += _blocks(config, width)
        maker = MakeFrames(width, config.rate(LEVELS - 1 - level))
        layers += [nn.Identity(), maker, NearestUp(width, widths[level + 1], bias=False)]
    return Chain(*layers, *_outer_activation(config, widths[-1]), _conv(widths[-1], config.patch_channels))


def _outer_activation(config: TAEHVConfig, width: int) -> list[nn.Module]:
    """Returns an activation outside the blocks. The deep form has a convolution and a further one after each."""
    if config.decoder_form == "deep":
        return [nn.ReLU(), _conv(width, width, bias=False), nn.ReLU()]
    return [_ACTIVATIONS[config.act_fn]()]


def _super_decoder(config: TAEHVConfig) -> Chain:
    widths = config.decoder_widths
    layers: list[nn.Module] = [_pointwise(config.latent_channels, widths[0], bias=False)]
    for level, (width, next_width) in enumerate(pairwise(widths)):
        layers += [SuperBlock(width) for _ in range(_BLOCKS)]
        maker = MakeFrames(next_width, config.rate(LEVELS - 1 - level))
        layers += [_conv(width, 4 * next_width), nn.ReLU(), PixelShuffle(), maker]
    return Chain(*layers, _conv(widths[-1], config.patch_channels))
