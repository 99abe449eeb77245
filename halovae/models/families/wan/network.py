"""The config and the layers of Wan and Qwen-Image."""

from functools import partial

import torch
from torch import Tensor, nn

from halovae.bundle.traits import Positive
from halovae.models.nn.autoencoder import Statistics
from halovae.models.nn.blocks import Mid, Style, resnets
from halovae.models.nn.layers import Causal, Chain, Conv, NearestUp, PixelNorm, State, TimeSpace, state_of
from halovae.models.nn.ops import average, rearrange, repeat


class WanConfig(Statistics, frozen=True):
    """Pipelines read most of these by name, so the names are diffusers'."""

    encoder_widths: tuple[int, ...]
    decoder_widths: tuple[int, ...]
    z_dim: int
    num_res_blocks: int
    temperal_downsample: tuple[bool, ...]  # whether each level but the last halves time; diffusers' spelling
    in_channels: int
    out_channels: int
    is_residual: bool  # whether levels have Wan 2.2's shortcuts
    patch_size: Positive | None
    scale_factor_spatial: int
    scale_factor_temporal: int
    is_image: bool = False  # Qwen-Image 2.1
    is_qwen_image: bool = False  # the first Qwen-Image, which only its config or 2D filters tell from Wan 2.1

    @property
    def style(self) -> Style:
        return Style(conv=partial(Conv, filter_size=(1 if self.is_image else 3, 3), time="zeros"), norm=PixelNorm)

    @property
    def title(self) -> str:
        if self.is_image:
            return "Qwen-Image 2.1"
        return "Wan 2.2" if self.is_residual else "Wan 2.1 or Qwen-Image"

    @property
    def diffusers_class(self) -> str:
        if self.is_image:
            return "AutoencoderKLQwenImage21"
        return "AutoencoderKLQwenImage" if self.is_qwen_image else "AutoencoderKLWan"


class TimeDown(Causal):
    """Halves the number of frames after a clip's first, which passes through and starts the history."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = Conv(channels, channels, filter_size=(3, 1), stride=(2, 1))

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        if past is not None:
            return self.conv(x, past)
        first, rest = x[:, :, :1], x[:, :, 1:]
        if rest.shape[2] == 0:
            return first, first
        y, state = self.conv(rest, first)
        return torch.cat([first, y], dim=2), state


class TimeUp(Causal):
    """Doubles the number of frames after a clip's first, which passes through and never enters the history."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = Conv(channels, 2 * channels, filter_size=(3, 1), time="zeros")

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        starts_clip = past is None
        skipped = 1 if starts_clip else 0
        if x.shape[2] == skipped:
            # The history is the convolution's padding. With that, the second chunk is like all later ones.
            return x, {"conv": torch.zeros_like(torch.cat([x] * self.conv.history_frames, dim=2))}
        y, state = self.conv(x[:, :, skipped:], state_of(past, "conv"))
        y = rearrange(y, "b (dt c) t h w -> b c (t dt) h w", dt=2)
        if starts_clip:
            y = torch.cat([x[:, :, :1], y], dim=2)
        return y, {"conv": state}


class DownLevel(Chain):
    """An encoder's level with Wan 2.2's shortcut.

    The shortcut moves blocks of the size `stride` into channels, and averages runs of those down to `outputs`.
    """

    def __init__(self, outputs: int, stride: TimeSpace, **layers: nn.Module | None) -> None:
        super().__init__(**layers)
        self.outputs = outputs
        self.stride = stride

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, state = super().forward(x, past)
        rate, side = self.stride
        padded = x
        if past is None and rate > 1:  # a clip's first frame makes a block with a frame of zeros
            padded = torch.cat([torch.zeros_like(x[:, :, :1]), x], dim=2)
        blocks = rearrange(padded, "b c (t dt) (h dy) (w dx) -> b (c dt dy dx) t h w", dt=rate, dy=side, dx=side)
        return y + average(blocks, "b (c run) t h w -> b c t h w", c=self.outputs), state


class UpLevel(Chain):
    """A decoder's level with Wan 2.2's shortcut, which repeats channels and spreads them over `rate` x 2 x 2 blocks."""

    def __init__(self, rate: int, **layers: nn.Module | None) -> None:
        super().__init__(**layers)
        self.rate = rate

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, state = super().forward(x, past)
        block_channels = y.shape[1] * self.rate * 2 * 2
        copies = repeat(x, "b c t h w -> b (c n) t h w", n=block_channels // x.shape[1])
        shortcut = rearrange(copies, "b (c dt dy dx) t h w -> b c (t dt) (h dy) (w dx)", dt=self.rate, dy=2, dx=2)
        if past is None:  # a clip's first frame stays one frame
            shortcut = shortcut[:, :, self.rate - 1 :]
        return y + shortcut, state


def _encoder_level(config: WanConfig, level: int) -> Chain:
    inputs, width = config.encoder_widths[max(level - 1, 0)], config.encoder_widths[level]
    blocks = resnets(config.style, inputs, width, config.num_res_blocks)
    if level == len(config.encoder_widths) - 1:
        stride = TimeSpace(time=1, space=1)
        downsampler = None
    else:
        halves_time = config.temperal_downsample[level]
        stride = TimeSpace(time=2 if halves_time else 1, space=2)
        downsampler = Chain(
            resample=Conv(width, width, filter_size=(1, 3), stride=(1, 2)),
            time_conv=TimeDown(width) if halves_time and not config.is_image else None,
        )
    if config.is_residual:
        return DownLevel(width, stride, resnets=blocks, downsampler=downsampler)
    return Chain(resnets=blocks, downsampler=downsampler)


def make_encoder(config: WanConfig) -> Chain:
    widths = config.encoder_widths
    levels = [_encoder_level(config, level) for level in range(len(widths))]
    return Chain(
        conv_in=config.style.conv(config.in_channels, widths[0]),
        down_blocks=Chain(*levels),
        mid_block=Mid(config.style, widths[-1]),
        norm_out=PixelNorm(widths[-1]),
        activation=nn.SiLU(),
        conv_out=config.style.conv(widths[-1], 2 * config.z_dim),
        quant_conv=Conv(2 * config.z_dim, 2 * config.z_dim, filter_size=(1, 1)),
    )


def make_decoder(config: WanConfig) -> Chain:
    widths = config.decoder_widths
    depth = config.num_res_blocks + 1
    levels: list[Chain] = []
    inputs = widths[0]
    for width, doubles_time in zip(widths[:-1], reversed(config.temperal_downsample), strict=True):
        blocks = resnets(config.style, inputs, width, depth)
        outputs = width if config.is_residual else width // 2
        time_conv = TimeUp(width) if doubles_time and not config.is_image else None
        upsampler = Chain(time_conv=time_conv, resample=NearestUp(width, outputs))
        if config.is_residual:
            levels.append(UpLevel(rate=2 if doubles_time else 1, resnets=blocks, upsampler=upsampler))
        else:
            levels.append(Chain(resnets=blocks, upsampler=upsampler))
        inputs = outputs
    levels.append(Chain(resnets=resnets(config.style, inputs, widths[-1], depth)))
    return Chain(
        post_quant_conv=Conv(config.z_dim, config.z_dim, filter_size=(1, 1)),
        conv_in=config.style.conv(config.z_dim, widths[0]),
        mid_block=Mid(config.style, widths[0]),
        up_blocks=Chain(*levels),
        norm_out=PixelNorm(widths[-1]),
        activation=nn.SiLU(),
        conv_out=config.style.conv(widths[-1], config.out_channels),
    )
