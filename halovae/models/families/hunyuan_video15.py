"""HunyuanVideo 1.5: a causal VAE whose resamplers shuffle channels, and whose attention reads all earlier frames."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from halovae.bundle.traits import Hosts, Positive, Traits
from halovae.models.checkpoints.checkpoint import INNER_CONV_NAME, LDM_LEVEL_NAMES, LDM_MID_NAMES, Checkpoint
from halovae.models.checkpoints.settings import ConfigKeys, Settings, configure, mirrored
from halovae.models.nn.autoencoder import AboveZero, Autoencoder, Statistics
from halovae.models.nn.blocks import Resnet, Style, resnets
from halovae.models.nn.layers import Causal, CausalAttention, Chain, Conv, PixelNorm, Skip, State
from halovae.models.nn.ops import average, rearrange, repeat

_STYLE = Style(conv=partial(Conv, space="replicate"), norm=PixelNorm)
_KEYS = ConfigKeys(required={"downsample_match_channel": (True,), "upsample_match_channel": (True,)})


class HunyuanVideo15Config(Statistics, frozen=True):
    """All names but the last are diffusers'."""

    in_channels: int = 3
    out_channels: int = 3
    latent_channels: int = 32
    block_out_channels: tuple[int, ...] = (128, 256, 512, 1024, 1024)
    layers_per_block: int = 2
    spatial_compression_ratio: int = 16
    temporal_compression_ratio: int = 4
    scaling_factor: AboveZero = 1.03682
    max_latent_frames: Positive = 256  # attention keeps every frame, and a stream needs room for this many


def _repeat_channels(x: Tensor, channels: int) -> Tensor:
    """Repeats each channel in place until there are `channels`."""
    return repeat(x, "b c t h w -> b (c n) t h w", n=channels // x.shape[1])


def _average_channels(x: Tensor, channels: int) -> Tensor:
    return average(x, "b (c run) t h w -> b c t h w", c=channels)


class Resampler(Causal):
    """Convolves, and changes the size by trading channels for blocks of 2x2 pixels and `rate` frames."""

    def __init__(self, conv: Conv, outputs: int, rate: int) -> None:
        super().__init__()
        self.conv, self.outputs, self.rate = conv, outputs, rate

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, state = self.conv(x, past)
        if past is not None or self.rate == 1:
            return self.resampled(x, y), state
        pieces = [self.first_frame(x[:, :, :1], y[:, :, :1])]
        if x.shape[2] > 1:
            pieces.append(self.resampled(x[:, :, 1:], y[:, :, 1:]))
        return torch.cat(pieces, dim=2), state

    def resampled(self, x: Tensor, y: Tensor) -> Tensor:
        """Returns the result, given the input `x` for its skip, and the convolution's output `y`."""
        raise NotImplementedError

    def first_frame(self, x: Tensor, y: Tensor) -> Tensor:
        """Does the same for a clip's first frame, which stays one frame, in a resampler that changes time."""
        raise NotImplementedError


class Down(Resampler):
    def __init__(self, inputs: int, outputs: int, rate: int) -> None:
        super().__init__(_STYLE.conv(inputs, outputs // (4 * rate)), outputs, rate)

    def resampled(self, x: Tensor, y: Tensor) -> Tensor:
        return _into_channels(y, self.rate) + _average_channels(_into_channels(x, self.rate), self.outputs)

    def first_frame(self, x: Tensor, y: Tensor) -> Tensor:
        twice = repeat(_into_channels(y, rate=1), "b c t h w -> b (n c) t h w", n=2)
        return twice + _average_channels(_into_channels(x, rate=1), self.outputs)


class Up(Resampler):
    def __init__(self, inputs: int, outputs: int, rate: int) -> None:
        super().__init__(_STYLE.conv(inputs, outputs * 4 * rate), outputs, rate)

    def resampled(self, x: Tensor, y: Tensor) -> Tensor:
        if self.rate == 1:
            return _into_blocks(y + _repeat_channels(x, y.shape[1]), rate=1)
        return _into_blocks(y, self.rate) + _repeat_channels(_into_blocks(x, self.rate), self.outputs)

    def first_frame(self, x: Tensor, y: Tensor) -> Tensor:
        first_half = _into_blocks(y, rate=1)[:, : self.outputs]
        return first_half + _repeat_channels(_into_blocks(x, rate=1), self.outputs)


def _into_channels(x: Tensor, rate: int) -> Tensor:
    return rearrange(x, "b c (t dt) (h dy) (w dx) -> b (dt dy dx c) t h w", dt=rate, dy=2, dx=2)


def _into_blocks(x: Tensor, rate: int) -> Tensor:
    return rearrange(x, "b (dt dy dx c) t h w -> b c (t dt) (h dy) (w dx)", dt=rate, dy=2, dx=2)


class EncoderHead(Causal):
    """The last convolution, plus the features before its norm, averaged over runs of channels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm_out = PixelNorm(inputs)
        self.conv_out = _STYLE.conv(inputs, outputs)
        self.skip = Skip()

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, state = self.conv_out(functional.silu(self.norm_out(x)), past)
        return y + self.skip(_average_channels(x, y.shape[1])), state


class DecoderStem(Causal):
    """The first convolution, plus the latents with each channel repeated."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv_in = _STYLE.conv(inputs, outputs)
        self.skip = Skip()

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, state = self.conv_in(x, past)
        return y + _repeat_channels(self.skip(x), y.shape[1]), state


def _mid_block(width: int) -> Chain:
    attention = CausalAttention(width, PixelNorm(width))
    return Chain(first=Resnet(_STYLE, width, width), attention=attention, second=Resnet(_STYLE, width, width))


def _levels(kind: type[Down | Up], widths: tuple[int, ...], depth: int, rates: list[int]) -> Chain:
    """A resampler ends each level but the last, and changes the width to the next level's."""
    levels = []
    for level, width in enumerate(widths):
        resampler = kind(width, widths[level + 1], rates[level]) if level < len(rates) else None
        levels.append(Chain(resnets=resnets(_STYLE, width, width, depth), resampler=resampler))
    return Chain(*levels)


class HunyuanVideo15(Autoencoder):
    family = "hunyuan-video-1.5"
    released = {"HunyuanVideo 1.5": 32}

    def __init__(self, config: HunyuanVideo15Config) -> None:
        super().__init__(config)
        self.traits = Traits(
            "HunyuanVideo 1.5",
            config.latent_channels,
            stride=config.spatial_compression_ratio,
            time_stride=config.temporal_compression_ratio,
            half="float16",
            space=config.scaled_space(config.latent_channels, config.scaling_factor, shift=None),
            pixel_channels=(config.in_channels, config.out_channels),
            pixel_mean=config.pixel_mean or (0.5,),
            pixel_std=config.pixel_std or (0.5,),
            max_latent_frames=config.max_latent_frames,
            hosts=Hosts(diffusers_class="AutoencoderKLHunyuanVideo15", comfy_lacks_causal_mask=True),
        )
        widths, depth = config.block_out_channels, config.layers_per_block
        # From the latents' end, where time changes.
        rates = [2 if 2**level < config.temporal_compression_ratio else 1 for level in range(len(widths) - 1)]
        self.encoder = Chain(
            conv_in=_STYLE.conv(config.in_channels, widths[0]),
            down_blocks=_levels(Down, widths, depth, rates[::-1]),
            mid_block=_mid_block(widths[-1]),
            head=EncoderHead(widths[-1], 2 * config.latent_channels),
        )
        self.decoder = Chain(
            stem=DecoderStem(config.latent_channels, widths[-1]),
            mid_block=_mid_block(widths[-1]),
            up_blocks=_levels(Up, widths[::-1], depth + 1, rates),
            norm_out=PixelNorm(widths[0]),
            activation=nn.SiLU(),
            conv_out=_STYLE.conv(widths[0], config.out_channels),
        )

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        part = checkpoint.main_part
        has_attention = checkpoint.has(rf"{part}\.(mid_block\.attentions\.0|mid\.attn_1)\.norm\.gamma")
        return checkpoint.has_tensor(f"{part}.conv_in.conv.weight", ndim=5) and has_attention

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Settings[HunyuanVideo15Config], Checkpoint]:
        checkpoint = checkpoint.without(r".*\.temb_proj\.").renamed(_NAMES)  # ComfyUI's model has these, unused
        measured = _measure(checkpoint)
        placeholders = mirrored(measured, {"in_channels": "out_channels"})
        unused = [*placeholders, "max_latent_frames"]
        settings = configure(
            checkpoint, HunyuanVideo15Config, _KEYS, measured=measured, defaults=placeholders, unused=unused
        )
        return settings, checkpoint


def _resampler_outputs(checkpoint: Checkpoint, levels: str) -> list[int]:
    """Returns the output channels of each resampler's convolution. The last level has none."""
    return [checkpoint.size(f"{levels}.{level}.resampler.conv.weight") for level in range(checkpoint.count(levels) - 1)]


def _measure(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the fields that shapes settle."""
    measured: dict[str, Any] = {}
    if "encoder" in checkpoint.parts:
        widths = checkpoint.widths("encoder.down_blocks")
        outputs = _resampler_outputs(checkpoint, "encoder.down_blocks")
        factors = [width // channels for width, channels in zip(widths[1:], outputs, strict=True)]
        measured |= {
            "in_channels": checkpoint.size("encoder.conv_in.weight", axis=1),
            "latent_channels": checkpoint.size("encoder.head.conv_out.weight") // 2,
            "block_out_channels": widths,
            "layers_per_block": checkpoint.count("encoder.down_blocks.0.resnets"),
        }
    if "decoder" in checkpoint.parts:
        widths = checkpoint.widths("decoder.up_blocks")
        outputs = _resampler_outputs(checkpoint, "decoder.up_blocks")
        factors = [channels // width for width, channels in zip(widths[1:], outputs, strict=True)]
        measured |= {
            "out_channels": checkpoint.size("decoder.conv_out.weight"),
            "latent_channels": checkpoint.size("decoder.stem.conv_in.weight", axis=1),
            "block_out_channels": widths[::-1],
            "layers_per_block": checkpoint.count("decoder.up_blocks.0.resnets") - 1,
        }
    # A resampler trades 4 channels for one, or 8 if it changes time too.
    measured["spatial_compression_ratio"] = 2 ** len(factors)
    measured["temporal_compression_ratio"] = 2 ** factors.count(8)
    return measured


_NAMES = (
    # From the original names to diffusers'. Unlike the latent-diffusion code, it numbers levels in the data's order.
    (r"^decoder\.up\.", "decoder.up_blocks."),
    *LDM_LEVEL_NAMES,
    *LDM_MID_NAMES,
    # From those to the model's.
    INNER_CONV_NAME,
    (r"\.(down|up)samplers\.0\.", ".resampler."),
    (r"\.mid_block\.resnets\.0\.", ".mid_block.first."),
    (r"\.mid_block\.resnets\.1\.", ".mid_block.second."),
    (r"\.mid_block\.attentions\.0\.", ".mid_block.attention."),
    (r"^encoder\.(norm_out|conv_out)\.", r"encoder.head.\1."),
    (r"^decoder\.conv_in\.", "decoder.stem.conv_in."),
)
