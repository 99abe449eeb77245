"""LTX-2 and LTX-Video 0.9.5 and later. The encoder is causal, and the released decoders look ahead in time."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from halovae.bundle.traits import Hosts, LatentSpace, Padding, Positive, Traits
from halovae.errors import CheckpointError
from halovae.models.checkpoints.checkpoint import INNER_CONV_NAME, Checkpoint
from halovae.models.checkpoints.settings import ConfigKeys, Settings, configure, mirrored
from halovae.models.nn.autoencoder import AboveZero, Autoencoder, Statistics
from halovae.models.nn.layers import Causal, Chain, Conv, PixelRMSNorm, State, TimeSpace, state_of
from halovae.models.nn.ops import average, drop_frames, rearrange, repeat, widen

_MakeConv: TypeAlias = Callable[[int, int], Conv]  # takes the input and the output channels

_EPS = 1e-8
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

    def __init__(self, conv: _MakeConv, upsampler: Up | None, width: int, depth: int, is_modulated: bool) -> None:
        super().__init__()
        self.upsamplers = Chain() if upsampler is None else Chain(upsampler)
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
        upsamplers: list[Up | None] = [None]
        for level, (factor, has_skip) in enumerate(zip(config.decoder_factors, _skips(config), strict=True)):
            upsamplers.append(Up(conv, widths[level], widths[level + 1], factor, has_skip))

        self.patch = config.patch_size
        self.conv_in = conv(config.latent_channels, widths[0])
        self.levels = nn.ModuleList()
        for upsampler, width, depth in zip(upsamplers, widths, config.decoder_depths, strict=True):
            self.levels.append(DecoderLevel(conv, upsampler, width, depth, is_modulated))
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


def _encoder(config: LTXConfig) -> Chain:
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


def _total_stride(factors: tuple[int, ...]) -> TimeSpace:
    if not set(factors) <= _STRIDES.keys():
        raise ValueError(f"each resampler must trade 2, 4 or 8 channels for one, found {factors}")
    strides = [_STRIDES[factor] for factor in factors]
    return TimeSpace(math.prod(stride.time for stride in strides), math.prod(stride.space for stride in strides))


_HOSTS_OF_LTX_2 = Hosts(diffusers_class="AutoencoderKLLTX2Video", comfy_normalises=True)
_HOSTS_OF_LTX_VIDEO = Hosts(
    diffusers_class="AutoencoderKLLTXVideo", comfy_normalises=True, comfy_timestep=0.05, comfy_noise=0.025
)


class LTX(Autoencoder):
    family = "ltx"
    released = {"LTX-2": 128, "LTX-Video 0.9.5 and later": 128}

    def __init__(self, config: LTXConfig) -> None:
        super().__init__(config)
        stride = _total_stride(config.decoder_factors)
        if stride != _total_stride(config.encoder_factors):
            raise ValueError("the decoder must undo the encoder's strides")
        space: LatentSpace | None = None
        if config.latents_mean and config.latents_std:
            space = config.scaled_space(config.latent_channels, config.scaling_factor, shift=None)
        self.traits = Traits(
            "LTX",
            config.latent_channels,
            stride=stride.space * config.patch_size,
            time_stride=stride.time,
            half="float16",
            space=space,
            pixel_channels=(config.in_channels, config.out_channels),
            pixel_mean=config.pixel_mean or (0.5,),
            pixel_std=config.pixel_std or (0.5,),
            takes_timestep=config.timestep_conditioning,
            hosts=_HOSTS_OF_LTX_VIDEO if config.timestep_conditioning else _HOSTS_OF_LTX_2,
        )
        self.encoder = _encoder(config)
        self.decoder = Decoder(config)

    def encode_chunk(self, pixels: Tensor, past: State = None) -> tuple[Tensor, State]:
        side, channels = self.config.patch_size, self.config.latent_channels
        patches = rearrange(pixels, "b c t (h dy) (w dx) -> b (c dx dy) t h w", dy=side, dx=side)
        y, state = super().encode_chunk(patches, past)
        log_variance = repeat(y[:, channels:], "b c t h w -> b (c n) t h w", n=channels)
        return torch.cat([y[:, :channels], log_variance], dim=1), state

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        part = checkpoint.main_part
        first_resnet = rf"{part}\.(mid_block\.resnets|(down|up)_blocks\.0\.res_blocks)\.0\."
        has_weightless_norms = checkpoint.has(first_resnet + r"conv1\.") and not checkpoint.has(first_resnet + "norm1")
        return checkpoint.has_tensor(f"{part}.conv_in.conv.weight", ndim=5) and has_weightless_norms

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Settings[LTXConfig], Checkpoint]:
        if checkpoint.has(_EARLY_LAYERS):
            raise CheckpointError(
                f"{checkpoint.name} looks like LTX-Video 0.9.0 or 0.9.1, whose layers differ; "
                "0.9.5 and later are supported"
            )
        checkpoint = _with_own_names(_with_own_settings(checkpoint))
        stated = _KEYS.stated(checkpoint)
        patch_size = stated.get("patch_size") or 4
        measured = _measure(checkpoint, patch_size if isinstance(patch_size, int) else 1)
        placeholders = mirrored(measured, _COUNTERPARTS)
        # Weights show neither the skips nor the padding. The releases differ in their number of upsamplers.
        is_before_2_3 = (measured | placeholders)["decoder_factors"] == (8, 8, 8)
        defaults = {
            **placeholders,
            "upsample_residual": is_before_2_3,
            "decoder_spatial_padding_mode": "reflect" if is_before_2_3 else "zeros",
        }
        if "decoder_causal" in stated:  # diffusers' class for 0.9.x has no setting for the padding, and takes zeros
            defaults["decoder_spatial_padding_mode"] = "zeros"
        settings = configure(checkpoint, LTXConfig, _KEYS, measured=measured, defaults=defaults, unused=placeholders)
        return settings, checkpoint


def _measure(checkpoint: Checkpoint, patch_size: int) -> dict[str, Any]:
    """Returns the fields that shapes settle."""
    measured: dict[str, Any] = {}
    if "encoder" in checkpoint.parts:
        widths = checkpoint.widths("encoder.levels")
        convs = [f"encoder.levels.{level}.downsamplers.0.conv.weight" for level in range(len(widths) - 1)]
        measured |= {
            "in_channels": checkpoint.size("encoder.conv_in.weight", axis=1) // patch_size**2,
            "latent_channels": checkpoint.size("encoder.conv_out.weight") - 1,
            "encoder_widths": widths,
            "encoder_depths": checkpoint.depths("encoder.levels"),
            "encoder_factors": tuple(
                width // checkpoint.size(key) for key, width in zip(convs, widths[1:], strict=True)
            ),
        }
    if "decoder" in checkpoint.parts:
        widths = checkpoint.widths("decoder.levels")
        convs = [f"decoder.levels.{level}.upsamplers.0.conv.weight" for level in range(1, len(widths))]
        measured |= {
            "out_channels": checkpoint.size("decoder.conv_out.weight") // patch_size**2,
            "latent_channels": checkpoint.size("decoder.conv_in.weight", axis=1),
            "decoder_widths": widths,
            "decoder_depths": checkpoint.depths("decoder.levels"),
            "decoder_factors": tuple(
                checkpoint.size(key) // width for key, width in zip(convs, widths[1:], strict=True)
            ),
            "timestep_conditioning": checkpoint.has(r"decoder\.time_embedder\."),
        }
    return measured


_COUNTERPARTS = {
    "in_channels": "out_channels",
    "encoder_widths": "decoder_widths",
    "encoder_depths": "decoder_depths",
    "encoder_factors": "decoder_factors",
}
_KEYS = ConfigKeys(
    required={
        "patch_size_t": (1,),
        "encoder_causal": (True,),
        "decoder_inject_noise": (False,),
        "norm_layer": ("pixel_norm",),
        "latent_log_var": ("uniform",),
    },
    harmless=(
        *("block_out_channels", "decoder_block_out_channels", "layers_per_block", "decoder_layers_per_block"),
        *("spatio_temporal_scaling", "decoder_spatio_temporal_scaling", "down_block_types", "resnet_norm_eps"),
        *("downsample_type", "upsample_type", "upsample_factor"),
        *("spatial_compression_ratio", "temporal_compression_ratio"),
    ),
)
# Only 0.9.0 and 0.9.1 have resnets that change the width, or that add noise.
_EARLY_LAYERS = r".*\.(conv_shortcut\.|per_channel_scale\d)"
_STATISTICS = {
    "latents_mean": "per_channel_statistics.mean-of-means",
    "latents_std": "per_channel_statistics.std-of-means",
}
# The keys of the original config that mean the same in ours. Its others say what shapes show.
_SHARED_KEYS = ("patch_size", "scaling_factor", "norm_layer", "latent_log_var")


def _with_own_settings(checkpoint: Checkpoint) -> Checkpoint:
    """Takes the statistics out of the original file's tensors, and translates its config, which may be a pipeline's."""
    constants = {
        name: checkpoint.tensors[key].tolist() for name, key in _STATISTICS.items() if key in checkpoint.tensors
    }
    checkpoint = replace(checkpoint, constants={**checkpoint.constants, **constants}).without("per_channel_statistics")
    original = checkpoint.config.get("vae", checkpoint.config)
    if not isinstance(original, Mapping) or "decoder_blocks" not in original:
        return checkpoint
    config = {key: original[key] for key in _SHARED_KEYS if key in original}
    try:
        upsamplers = [options for kind, options in original["decoder_blocks"] if kind.startswith("compress")]
        config["upsample_residual"] = [options.get("residual", False) for options in upsamplers]
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError("decoder_blocks must list a kind and its options for each block") from error
    config["decoder_causal"] = original.get("causal_decoder", False)
    config["encoder_spatial_padding_mode"] = original.get("spatial_padding_mode", "zeros")
    config["decoder_spatial_padding_mode"] = original.get("spatial_padding_mode", "reflect")
    return replace(checkpoint, config=config)


def _with_own_names(checkpoint: Checkpoint) -> Checkpoint:
    """The original numbers runs of resnets and resamplers in one list. diffusers calls one run its `mid_block`."""

    def original_level(match: re.Match[str]) -> str:
        part, number = match[1], int(match[2])
        if number % 2 == 0:
            return f"{part}.levels.{number // 2}."
        if part == "encoder":
            return f"encoder.levels.{number // 2}.downsamplers.0."
        return f"decoder.levels.{number // 2 + 1}.upsamplers.0."

    if checkpoint.has(r".*\.res_blocks\."):
        rules: list[tuple[str, Any]] = [
            (r"^(\w+coder)\.(?:down|up)_blocks\.(\d+)\.", original_level),
            (r"\.res_blocks\.", ".resnets."),
            (r"^decoder\.last_", "decoder."),
        ]
    else:
        rules = [
            (r"^encoder\.mid_block\.", f"encoder.levels.{checkpoint.count('encoder.down_blocks')}."),
            (r"^encoder\.down_blocks\.", "encoder.levels."),
            (r"^decoder\.mid_block\.", "decoder.levels.0."),
            (r"^decoder\.up_blocks\.(\d+)\.", lambda match: f"decoder.levels.{int(match[1]) + 1}."),
        ]
    return checkpoint.renamed([*rules, INNER_CONV_NAME, (r"\.timestep_embedder\.", ".")])
