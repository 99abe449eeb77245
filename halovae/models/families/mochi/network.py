"""The config and the layers of Mochi."""

import math
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from halovae.bundle.traits import Positive
from halovae.models.nn.autoencoder import AboveZero, Statistics
from halovae.models.nn.blocks import Resnet, Style
from halovae.models.nn.layers import Causal, Chain, Conv, GroupNorm, State
from halovae.models.nn.ops import drop_frames, rearrange, repeat, widen
from halovae.models.nn.time_attention import TimeAttention

_STYLE = Style(conv=partial(Conv, space="replicate"), norm=partial(GroupNorm, 32, eps=1e-5))
_HEAD_WIDTH = 32
_FREQUENCIES = (64, 128)  # in turns for each unit of a pixel's value
FEATURES = 1 + 2 * len(_FREQUENCIES)  # of each colour: its value, and a sine and a cosine at each frequency


class MochiConfig(Statistics, frozen=True):
    """All names but the last two are diffusers'. Every tuple starts at the pixels' end."""

    in_channels: int = 15  # the colours' features
    out_channels: int = 3
    latent_channels: int = 12
    encoder_block_out_channels: tuple[int, ...] = (64, 128, 256, 384)
    decoder_block_out_channels: tuple[int, ...] = (128, 256, 512, 768)
    layers_per_block: tuple[int, ...] = (3, 3, 4, 6, 3)  # a run of resnets at each size, and two at the latents'
    add_attention_block: tuple[bool, ...] = (False, True, True, True, True)  # for those runs, in the encoder
    temporal_expansions: tuple[Positive, ...] = (1, 2, 3)
    scaling_factor: AboveZero = 1.0
    # A clip's first latent frame stands for one frame. The authors drop its others in each upsampler, and diffusers at
    # the output, after they have served as the past of the frames that stay. The two give different pixels.
    drop_frames_at: Literal["upsamplers", "output"] = "upsamplers"
    max_latent_frames: Positive = 32  # the encoder keeps every frame, and a stream needs room for this many


def _pointwise(inputs: int, outputs: int, bias: bool = True) -> Conv:
    return Conv(inputs, outputs, filter_size=(1, 1), bias=bias)


class Stem(Causal):
    """Projects the colours, with their sines and cosines. The angles reach 800, and so need float32."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.conv = _pointwise(features, width)

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        turns = torch.tensor(_FREQUENCIES * x.shape[1], dtype=torch.float32, device=self.conv.weight.device)
        values = repeat(widen(x), "b c t h w -> b (c n) t h w", n=len(_FREQUENCIES))
        angles = values * (2 * math.pi * turns)[:, None, None, None]
        return self.conv(torch.cat([x, torch.sin(angles).to(x.dtype), torch.cos(angles).to(x.dtype)], dim=1))


class Down(Causal):
    """Projects each block of `rate` frames and 2x2 pixels. That is a convolution whose size is its stride."""

    def __init__(self, inputs: int, outputs: int, rate: int) -> None:
        super().__init__()
        self.rate = rate
        self.conv = _pointwise(4 * rate * inputs, outputs)

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        if past is None:  # a clip's first frame makes a block with itself
            x = torch.cat([x[:, :, :1]] * (self.rate - 1) + [x], dim=2)
        y, _ = self.conv(rearrange(x, "b c (t dt) (h dy) (w dx) -> b (dt dy dx c) t h w", dt=self.rate, dy=2, dx=2))
        return y, {}


class Up(Causal):
    """Projects each pixel to a block of `rate` frames and 2x2 pixels."""

    def __init__(self, inputs: int, outputs: int, rate: int) -> None:
        super().__init__()
        self.rate = rate
        self.conv = _pointwise(inputs, 4 * rate * outputs)

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, _ = self.conv(x)
        return rearrange(y, "b (dt dy dx c) t h w -> b c (t dt) (h dy) (w dx)", dt=self.rate, dy=2, dx=2), None


class DropFirstFrames(Causal):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        return drop_frames(x, self.count) if past is None else x, {}


def _resnets(width: int, depth: int, attention_rate: int | None = None) -> Chain:
    """Returns a run of resnets. With a rate, attention follows each."""
    layers: dict[str, nn.Module] = {}
    for index in range(depth):
        layers[str(index)] = Resnet(_STYLE, width, width)
        if attention_rate is not None:
            layers[f"attention_{index}"] = TimeAttention(width, _STYLE.norm(width), _HEAD_WIDTH, attention_rate)
    return Chain(**layers)


def make_encoder(config: MochiConfig) -> Chain:
    """A downsampler starts each level but the first and the last."""
    widths, rates = config.encoder_block_out_channels, config.temporal_expansions
    runs = zip((*widths, widths[-1]), config.layers_per_block, config.add_attention_block, strict=True)
    levels = []
    for level, (width, depth, has_attention) in enumerate(runs):
        down = Down(widths[level - 1], width, rates[level - 1]) if 0 < level < len(widths) else None
        frames_per_latent = math.prod(rates[level:])
        levels.append(Chain(down=down, resnets=_resnets(width, depth, frames_per_latent if has_attention else None)))
    return Chain(
        stem=Stem(config.in_channels, widths[0]),
        levels=Chain(*levels),
        norm_out=_STYLE.norm(widths[-1]),
        activation=nn.SiLU(),
        proj_out=_pointwise(widths[-1], 2 * config.latent_channels, bias=False),
    )


def make_decoder(config: MochiConfig) -> Chain:
    """An upsampler ends each level but the first and the last."""
    widths, rates = config.decoder_block_out_channels[::-1], config.temporal_expansions[::-1]
    drops_early = config.drop_frames_at == "upsamplers"
    levels = []
    for level, (width, depth) in enumerate(zip((widths[0], *widths), config.layers_per_block[::-1], strict=True)):
        up = Up(width, widths[level], rates[level - 1]) if 0 < level < len(widths) else None
        drop = DropFirstFrames(up.rate - 1) if up is not None and drops_early else None
        levels.append(Chain(resnets=_resnets(width, depth), up=up, drop=drop))
    return Chain(
        conv_in=_pointwise(config.latent_channels, widths[0]),
        levels=Chain(*levels),
        drop=None if drops_early else DropFirstFrames(math.prod(rates) - 1),
        activation=nn.SiLU(),
        proj_out=_pointwise(widths[-1], config.out_channels),
    )
