"""Wan 2.1 and Qwen-Image, which share a network, and Wan 2.2, which adds patches and shortcuts around each level."""

import re
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from msgspec import Struct
from torch import Tensor, nn

from halovae.bundle.traits import LatentSpace, Traits
from halovae.models.checkpoints.checkpoint import QUANT_CONV_NAMES, Checkpoint
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.blocks import Mid, Style, resnets
from halovae.models.nn.layers import Causal, Chain, Conv, NearestUp, PixelNorm, State
from halovae.models.nn.ops import average, rearrange, repeat

# The released VAEs' latent statistics, by channel count. Their single files do not hold them.
# fmt: off
_STATISTICS: dict[int, dict[str, tuple[float, ...]]] = {
    16: {
        "latents_mean": (-0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
                         0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921),
        "latents_std": (2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
                        3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160),
    },
    48: {
        "latents_mean": (
            -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
            0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
            -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
            -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667),
        "latents_std": (
            0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
            0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
            0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
            0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744),
    },
}
# fmt: on


class WanConfig(Struct, frozen=True):
    """Pipelines read most of these by name, so the names are diffusers'."""

    encoder_widths: tuple[int, ...]
    decoder_widths: tuple[int, ...]
    z_dim: int
    num_res_blocks: int
    temperal_downsample: tuple[bool, ...]
    in_channels: int
    out_channels: int
    is_residual: bool
    patch_size: int | None
    scale_factor_spatial: int
    scale_factor_temporal: int
    latents_mean: tuple[float, ...] = ()
    latents_std: tuple[float, ...] = ()


class TimeDown(Causal):
    """Halves the frames after the first, which passes through and starts the history."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = Conv(channels, channels, (3, 1), (2, 1))

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        if past is not None:
            return self.conv(x, past)
        first, rest = x[:, :, :1], x[:, :, 1:]
        if not rest.shape[2]:
            return first, first
        y, state = self.conv(rest, first)
        return torch.cat([first, y], dim=2), state


class TimeUp(Causal):
    """Doubles the frames after the first, which passes through and never enters the history."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = Conv(channels, 2 * channels, (3, 1), time="zeros")

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        skipped = int(past is None)
        if x.shape[2] == skipped:
            return x, {"conv": None}
        y, state = self.conv(x[:, :, skipped:], past and past["conv"])
        y = rearrange(y, "b (dt c) t h w -> b c (t dt) h w", dt=2)
        return torch.cat([x[:, :, :1], y], dim=2) if skipped else y, {"conv": state}


class DownLevel(Chain):
    """With Wan 2.2's shortcut: blocks of `factors` (time, space) move into channels, and runs of those are averaged."""

    def __init__(self, outputs: int, factors: tuple[int, int], **layers: nn.Module | None) -> None:
        super().__init__(**layers)
        self.outputs, self.factors = outputs, factors

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        rate, side = self.factors
        padded = torch.cat([torch.zeros_like(x[:, :, :1]), x], dim=2) if past is None and rate > 1 else x
        blocks = rearrange(padded, "b c (t dt) (h dy) (w dx) -> b (c dt dy dx) t h w", dt=rate, dy=side, dx=side)
        shortcut = average(blocks, "b (c run) t h w -> b c t h w", c=self.outputs)
        y, state = super().forward(x, past)
        return y + shortcut, state


class UpLevel(Chain):
    """With Wan 2.2's shortcut: channels are repeated, and spread over blocks of `rate` x 2 x 2."""

    def __init__(self, rate: int, **layers: nn.Module | None) -> None:
        super().__init__(**layers)
        self.rate = rate

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, state = super().forward(x, past)
        copies = repeat(x, "b c t h w -> b (c n) t h w", n=y.shape[1] * self.rate * 4 // x.shape[1])
        shortcut = rearrange(copies, "b (c dt dy dx) t h w -> b c (t dt) (h dy) (w dx)", dt=self.rate, dy=2, dx=2)
        return y + (shortcut[:, :, self.rate - 1 :] if past is None else shortcut), state


_STYLE = Style(partial(Conv, time="zeros"), PixelNorm)


def _encoder(config: WanConfig) -> Chain:
    widths, levels = config.encoder_widths, []
    for level, (before, width) in enumerate(pairwise([widths[0], *widths])):
        last = level == len(widths) - 1
        temporal = not last and config.temperal_downsample[level]
        down = Chain(resample=Conv(width, width, (1, 3), (1, 2)), time_conv=TimeDown(width) if temporal else None)
        kind = partial(DownLevel, width, (1 + temporal, 2 - last)) if config.is_residual else Chain
        levels.append(
            kind(resnets=resnets(_STYLE, before, width, config.num_res_blocks), downsampler=None if last else down)
        )
    return Chain(
        conv_in=_STYLE.conv(config.in_channels, widths[0]),
        down_blocks=Chain(*levels),
        mid_block=Mid(_STYLE, widths[-1]),
        norm_out=PixelNorm(widths[-1]),
        activation=nn.SiLU(),
        conv_out=_STYLE.conv(widths[-1], 2 * config.z_dim),
        quant_conv=Conv(2 * config.z_dim, 2 * config.z_dim, (1, 1)),
    )


def _decoder(config: WanConfig) -> Chain:
    widths, levels = config.decoder_widths, []
    before = widths[0]
    for width, temporal in zip(widths, (*reversed(config.temperal_downsample), None), strict=True):
        blocks = resnets(_STYLE, before, width, config.num_res_blocks + 1)
        if temporal is None:
            levels.append(Chain(resnets=blocks))
            break
        before = width if config.is_residual else width // 2
        up = Chain(time_conv=TimeUp(width) if temporal else None, resample=NearestUp(width, before))
        levels.append((partial(UpLevel, 1 + temporal) if config.is_residual else Chain)(resnets=blocks, upsampler=up))
    return Chain(
        post_quant_conv=Conv(config.z_dim, config.z_dim, (1, 1)),
        conv_in=_STYLE.conv(config.z_dim, widths[0]),
        mid_block=Mid(_STYLE, widths[0]),
        up_blocks=Chain(*levels),
        norm_out=PixelNorm(widths[-1]),
        activation=nn.SiLU(),
        conv_out=_STYLE.conv(widths[-1], config.out_channels),
    )


class Wan(Autoencoder):
    family = "wan"
    released = {"Wan 2.1": 16, "Qwen-Image": 16, "Wan 2.2": 48}

    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.config, self.patch = config, config.patch_size or 1
        stated = len(config.latents_mean) == len(config.latents_std) == config.z_dim
        self.traits = Traits(
            "Wan 2.2" if config.is_residual else "Wan 2.1 or Qwen-Image",
            config.z_dim,
            stride=config.scale_factor_spatial,
            time_stride=config.scale_factor_temporal,
            half="float16",
            space=LatentSpace(mean=config.latents_mean, std=config.latents_std) if stated else None,
            pixel_channels=(config.in_channels // self.patch**2, config.out_channels // self.patch**2),
        )
        self.encoder, self.decoder = _encoder(config), _decoder(config)

    def encode_chunk(self, pixels: Tensor, past: State = None) -> tuple[Tensor, State]:
        patches = rearrange(pixels, "b c t (h dy) (w dx) -> b (c dx dy) t h w", dy=self.patch, dx=self.patch)
        return self.encoder(patches, past)

    def decode_chunk(self, latents: Tensor, past: State = None) -> tuple[Tensor, State]:
        patches, state = self.decoder(latents, past)
        pixels = rearrange(patches, "b (c dx dy) t h w -> b c t (h dy) (w dx)", dy=self.patch, dx=self.patch)
        return torch.clamp(pixels, -1.0, 1.0), state

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        first = [checkpoint.tensors.get(f"decoder.{name}.weight") for name in ("conv_in", "conv1")]
        causal = any(weight is not None and weight.ndim == 5 for weight in first)
        return causal and checkpoint.has(r"decoder\.(mid_block\.attentions\.0|middle\.1)\.to_qkv\.")

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[WanConfig, Checkpoint]:
        residual = checkpoint.has(r"decoder\.(upsamples\.0\.upsamples|up_blocks\.0\.upsampler)\.")
        checkpoint = _own_names(checkpoint)
        widths, latents = checkpoint.widths("encoder.down_blocks"), checkpoint.size("decoder.conv_in.weight", 1)
        temporal = [
            checkpoint.has(rf"encoder\.down_blocks\.{i}\.downsampler\.time_conv") for i in range(len(widths) - 1)
        ]
        inputs = checkpoint.size("encoder.conv_in.weight", 1)
        # Shapes cannot tell 12 colours from 3 in patches of 2x2; the released Wan 2.2 has the latter.
        patch = checkpoint.config.get("patch_size", 2 if residual and inputs % 4 == 0 and inputs > 4 else None)
        config = checkpoint.configure(
            WanConfig,
            _STATISTICS.get(latents),
            encoder_widths=widths,
            decoder_widths=checkpoint.widths("decoder.up_blocks"),
            z_dim=latents,
            num_res_blocks=checkpoint.count("encoder.down_blocks.0.resnets"),
            temperal_downsample=temporal,
            in_channels=inputs,
            out_channels=checkpoint.size("decoder.conv_out.weight"),
            is_residual=residual,
            patch_size=patch,
            scale_factor_spatial=2 ** len(temporal) * (patch if isinstance(patch, int) else 1),
            scale_factor_temporal=2 ** sum(temporal),
        )
        return config, checkpoint


_ORIGINAL_NAMES = (
    (r"^conv1\.", "quant_conv."),
    (r"^conv2\.", "post_quant_conv."),
    (r"^(\w+coder)\.conv1\.", r"\1.conv_in."),
    (r"\.head\.0\.", ".norm_out."),
    (r"\.head\.2\.", ".conv_out."),
    (r"\.middle\.1\.", ".mid_block.attentions.0."),
    (r"\.middle\.([02])\.", lambda match: f".mid_block.resnets.{int(match[1]) // 2}."),
    (
        r"\.residual\.([0236])\.",
        lambda match: "." + {"0": "norm1", "2": "conv1", "3": "norm2", "6": "conv2"}[match[1]] + ".",
    ),
    (r"\.shortcut\.", ".conv_shortcut."),
    (r"\.(down|up)samples\.(\d+)\.\1samples\.", r".\1_blocks.\2.resnets."),  # Wan 2.2 nests its levels
    (r"\.(down|up)samples\.", r".\1_blocks."),
)
_DIFFUSERS_NAMES = (
    (r"\.(down|up)_blocks\.(\d+)\.(resnets\.\d+|upsamplers\.0)\.(?=resample|time_conv)", r".\1_blocks.\2.\1sampler."),
    (r"downsampler\.resample\.1\.", "downsampler.resample."),
    (r"upsampler\.resample\.1\.", "upsampler.resample.conv."),
    (r"\.time_conv\.", ".time_conv.conv."),
    (r"attentions\.0\.norm\.", "attentions.0.group_norm."),
    (r"attentions\.0\.proj\.", "attentions.0.to_out.0."),
    *QUANT_CONV_NAMES,
)


def _own_names(checkpoint: Checkpoint) -> Checkpoint:
    checkpoint = checkpoint.renamed(_ORIGINAL_NAMES)
    for blocks in (r"encoder\.down_blocks", r"decoder\.up_blocks"):
        # Wan 2.1 numbers resnets and resamplers in one flat list, each level ending in its resampler.
        ends = [int(match[1]) for key in checkpoint.tensors if (match := re.match(blocks + r"\.(\d+)\.resample", key))]
        if ends:

            def nest(match: re.Match[str], period: int = min(ends) + 1) -> str:
                return "{}.{}.resnets.{}.".format(match[1], *divmod(int(match[2]), period))

            checkpoint = checkpoint.renamed([(rf"^({blocks})\.(\d+)\.", nest)])
    tensors: dict[str, Tensor] = {}
    for key, tensor in checkpoint.renamed(_DIFFUSERS_NAMES).tensors.items():
        names = [key.replace("to_qkv", f"to_{part}") for part in "qkv"] if "to_qkv" in key else [key]
        tensors |= dict(zip(names, tensor.chunk(3) if len(names) == 3 else [tensor], strict=True))
    return replace(checkpoint, tensors=tensors)
