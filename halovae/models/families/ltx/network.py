"""The config and the layers of LTX."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from halovae.bundle.traits import Padding, Positive
from halovae.models.nn.autoencoder import AboveZero, Statistics
from halovae.models.nn.layers import Causal, Chain, Conv, PixelRMSNorm, State, TimeSpace, state_of
from halovae.models.nn.ops import average, drop_frames, rearrange, repeat, widen

_MakeConv: TypeAlias = Callable[[int, int], Conv]  # takes the input and the output channels

_EPS = 1e-8
_LAYER_NORM_EPS = 1e-6
_SINUSOIDS = 256  # in the embedding of a timestep
_LONGEST_PERIOD = 10000
# What a resampler does to time and space, by the channels that it trades for one.
_STRIDES = {2: TimeSpace(time=2, space=1), 4: TimeSpace(time=1, space=2), 8: TimeSpace(time=2, space=2)}


class LTXConfig(Statistics, frozen=True):
    """Widths and depths have an entry for each level, in the order of the data. A resampler lies between two levels.

    The other names are diffusers'.
    """

    in_channels: int
    out_channels: int
    latent_channels: int
    encoder_widths: tuple[int, ...]
    encoder_depths: tuple[int, ...]
    encoder_factors: tuple[int, ...]  # the keys of _STRIDES
    decoder_widths: tuple[int, ...]
    decoder_depths: tuple[int, ...]
    decoder_factors: tuple[int, ...]
    upsample_residual: bool | tuple[bool, ...]  # whether each upsampler has a skip, from the pixels' end
    decoder_spatial_padding_mode: Padding
    timestep_conditioning: bool = False
    encoder_spatial_padding_mode: Padding = "zeros"
    decoder_causal: bool = False
    patch_size: Positive = 4
    scaling_factor: AboveZero = 1.0
    # Of a pruned decoder: the width that each upsampler reads. A resnet leads to it, where it is not the level's.
    upsampler_widths: tuple[int, ...] | None = None
    latent_log_var: Literal["uniform", "constant"] = "uniform"  # as the authors name it; "constant" is no variance
    has_diffusion_decoder: bool = False  # the checkpoint has, so the model is its encoder alone


class Modulation(NamedTuple):
    """What a timestep makes of the channels after a norm. Each is (1, channels)."""

    gain: Tensor | None = None
    shift: Tensor | None = None


_NO_MODULATION = Modulation()


def _modulations(embedding: Tensor, table: Tensor) -> list[Modulation]:
    """The embedding's channels, like the table's rows, are a shift and then a scale for each norm."""
    values = widen(embedding) + table.flatten()
    channels = table.shape[1]
    rows = [values[:, start : start + channels] for start in range(0, table.numel(), channels)]
    return [Modulation(gain=1 + scale, shift=shift) for shift, scale in zip(rows[::2], rows[1::2], strict=True)]


class TimeEmbedder(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.linear_1 = nn.Linear(_SINUSOIDS, channels)
        self.linear_2 = nn.Linear(channels, channels)

    def forward(self, timestep: Tensor) -> Tensor:
        weight, count = self.linear_1.weight, _SINUSOIDS // 2
        exponents = -math.log(_LONGEST_PERIOD) * torch.arange(count, dtype=torch.float32, device=weight.device) / count
        angles = timestep * torch.exp(exponents)
        sinusoids = torch.cat([torch.cos(angles), torch.sin(angles)], dim=1).to(weight.dtype)
        return self.linear_2(functional.silu(self.linear_1(sinusoids)))


class Resnet(Causal):
    def __init__(self, conv: _MakeConv, width: int, is_modulated: bool) -> None:
        super().__init__()
        self.norm = PixelRMSNorm(_EPS)
        self.conv1 = conv(width, width)
        self.conv2 = conv(width, width)
        if is_modulated:
            self.scale_shift_table = nn.Parameter(torch.zeros(4, width))

    def forward(
        self, x: Tensor, past: State = None, first: Modulation = _NO_MODULATION, second: Modulation = _NO_MODULATION
    ) -> tuple[Tensor, State]:
        state = {}
        y, state["conv1"] = self.conv1(functional.silu(self.norm(x, *first)), state_of(past, "conv1"))
        y, state["conv2"] = self.conv2(functional.silu(self.norm(y, *second)), state_of(past, "conv2"))
        return x + y, state


class LayerNorm(nn.Module):
    """Gives each pixel's channels a mean of zero and a variance of one, and then a gain and a shift."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.rms = PixelRMSNorm(_LAYER_NORM_EPS)
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        centred = x - average(x, "b (c run) t h w -> b c t h w", c=1)
        return self.rms(centred, self.weight[None], self.bias[None])


class NarrowingResnet(Causal):
    """Changes the width in a pruned decoder. Its skip has a norm and a projection."""

    def __init__(self, conv: _MakeConv, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm = PixelRMSNorm(_EPS)
        self.conv1 = conv(inputs, outputs)
        self.conv2 = conv(outputs, outputs)
        self.norm3 = LayerNorm(inputs)
        self.conv_shortcut = Conv(inputs, outputs, filter_size=(1, 1))

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        state = {}
        y, state["conv1"] = self.conv1(functional.silu(self.norm(x)), state_of(past, "conv1"))
        skip, _ = self.conv_shortcut(self.norm3(x))
        y, state["conv2"] = self.conv2(functional.silu(self.norm(y)), state_of(past, "conv2"))
        return skip + y, state


class Down(Causal):
    """Convolves, moves blocks into channels, and adds the input's blocks, averaged over runs of channels."""

    def __init__(self, conv: _MakeConv, inputs: int, outputs: int, factor: int) -> None:
        super().__init__()
        self.stride = _STRIDES[factor]
        self.conv = conv(inputs, outputs // factor)

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, state = self.conv(x, past)
        y, skip = self._in_blocks(y, starts_clip=past is None), self._in_blocks(x, starts_clip=past is None)
        return y + average(skip, "b (c run) t h w -> b c t h w", c=y.shape[1]), state

    def _in_blocks(self, x: Tensor, starts_clip: bool) -> Tensor:
        rate, side = self.stride
        if starts_clip and rate > 1:  # a clip's first frame makes a block with itself
            x = torch.cat([x[:, :, :1], x], dim=2)
        return rearrange(x, "b c (t dt) (h dy) (w dx) -> b (c dt dy dx) t h w", dt=rate, dy=side, dx=side)


class Up(Causal):
    """Convolves, and spreads channels over blocks. The skip is the input's blocks, side by side as often as fit."""

    def __init__(self, conv: _MakeConv, inputs: int, outputs: int, factor: int, has_skip: bool) -> None:
        super().__init__()
        self.stride, self.has_skip = _STRIDES[factor], has_skip
        self.conv = conv(inputs, outputs * factor)

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, state = self.conv(x, past)
        if self.has_skip:
            y = y + repeat(x, "b c t h w -> b (n c) t h w", n=y.shape[1] // x.shape[1])
        rate, side = self.stride
        y = rearrange(y, "b (c dt dy dx) t h w -> b c (t dt) (h dy) (w dx)", dt=rate, dy=side, dx=side)
        if past is None:  # a clip's first frame stays one frame
            y = drop_frames(y, rate - 1)
        return y, state


class DecoderLevel(Causal):
    """Some resnets, after an upsampler unless the level is the first."""

    def __init__(self, conv: _MakeConv, upsamplers: Chain, width: int, depth: int, is_modulated: bool) -> None:
        super().__init__()
        self.upsamplers = upsamplers
        self.resnets = nn.ModuleList(Resnet(conv, width, is_modulated) for _ in range(depth))
        self.time_embedder = TimeEmbedder(4 * width) if is_modulated else None

    def modulations(self, timestep: Tensor | None) -> list[list[Modulation]]:
        """Returns those of each resnet."""
        if self.time_embedder is None:
            return [[] for _ in self.resnets]
        embedding = self.time_embedder(timestep)
        return [_modulations(embedding, resnet.get_parameter("scale_shift_table")) for resnet in self.resnets]

    def forward(self, x: Tensor, past: State, modulations: list[list[Modulation]]) -> tuple[Tensor, State]:
        state = {}
        x, state["upsamplers"] = self.upsamplers(x, state_of(past, "upsamplers"))
        for (name, resnet), its_modulations in zip(self.resnets.named_children(), modulations, strict=True):
            x, state[name] = resnet(x, state_of(past, name), *its_modulations)
        return x, state


class Decoder(Causal):
    def __init__(self, config: LTXConfig) -> None:
        super().__init__()
        conv = partial(Conv, space=config.decoder_spatial_padding_mode, causal=config.decoder_causal)
        widths, is_modulated = config.decoder_widths, config.timestep_conditioning
        upsamplers = [Chain()]
        for level, (factor, has_skip) in enumerate(zip(config.decoder_factors, _skips(config), strict=True)):
            inputs = (config.upsampler_widths or widths)[level]
            upsampler = Up(conv, inputs, widths[level + 1], factor, has_skip)
            layers: dict[str, nn.Module] = {"0": upsampler}
            if inputs != widths[level]:
                layers = {"conv_in": NarrowingResnet(conv, widths[level], inputs), **layers}
            upsamplers.append(Chain(**layers))

        self.patch = config.patch_size
        self.conv_in = conv(config.latent_channels, widths[0])
        self.levels = nn.ModuleList()
        for resampling, width, depth in zip(upsamplers, widths, config.decoder_depths, strict=True):
            self.levels.append(DecoderLevel(conv, resampling, width, depth, is_modulated))
        self.norm_out = PixelRMSNorm(_EPS)
        self.conv_out = conv(widths[-1], config.out_channels * self.patch**2)
        if is_modulated:
            self.timestep_scale_multiplier = nn.Parameter(torch.tensor(1000.0))
            self.time_embedder = TimeEmbedder(2 * widths[-1])
            self.scale_shift_table = nn.Parameter(torch.zeros(2, widths[-1]))

    def forward(self, x: Tensor, past: State = None, timestep: Tensor | None = None) -> tuple[Tensor, State]:
        # All modulations come first. In a delay line, a stage that makes one has to run for every chunk.
        last_modulation = _NO_MODULATION
        if timestep is not None:
            timestep = timestep * self.timestep_scale_multiplier
            (last_modulation,) = _modulations(self.time_embedder(timestep), self.scale_shift_table)
        levels: list[Any] = list(self.levels)
        modulations = [level.modulations(timestep) for level in levels]

        state = {}
        x, state["conv_in"] = self.conv_in(x, state_of(past, "conv_in"))
        for index, level in enumerate(levels):
            x, state[str(index)] = level(x, state_of(past, str(index)), modulations[index])
        x = functional.silu(self.norm_out(x, *last_modulation))
        x, state["conv_out"] = self.conv_out(x, state_of(past, "conv_out"))
        return rearrange(x, "b (c dx dy) t h w -> b c t (h dy) (w dx)", dy=self.patch, dx=self.patch), state


def _skips(config: LTXConfig) -> list[bool]:
    """Returns whether each upsampler has a skip, from the latents' end."""
    count, skips = len(config.decoder_factors), config.upsample_residual
    if isinstance(skips, bool):
        return [skips] * count
    if len(skips) < count:
        raise ValueError(f"upsample_residual must have a value for each of {count} upsamplers, found {len(skips)}")
    return list(reversed(skips))[:count]


def make_encoder(config: LTXConfig) -> Chain:
    conv = partial(Conv, space=config.encoder_spatial_padding_mode)
    widths, levels = config.encoder_widths, []
    for level, (width, depth) in enumerate(zip(widths, config.encoder_depths, strict=True)):
        resnets = Chain(*(Resnet(conv, width, is_modulated=False) for _ in range(depth)))
        is_last = level == len(widths) - 1
        downsamplers = None if is_last else Chain(Down(conv, width, widths[level + 1], config.encoder_factors[level]))
        levels.append(Chain(resnets=resnets, downsamplers=downsamplers))
    return Chain(
        conv_in=conv(config.in_channels * config.patch_size**2, widths[0]),
        levels=Chain(*levels),
        norm_out=PixelRMSNorm(_EPS),
        activation=nn.SiLU(),
        conv_out=conv(widths[-1], config.latent_channels + 1),  # all channels share one log-variance
    )


def total_stride(factors: tuple[int, ...]) -> TimeSpace:
    if not set(factors) <= _STRIDES.keys():
        raise ValueError(f"each resampler must trade 2, 4 or 8 channels for one, found {factors}")
    strides = [_STRIDES[factor] for factor in factors]
    return TimeSpace(math.prod(stride.time for stride in strides), math.prod(stride.space for stride in strides))
