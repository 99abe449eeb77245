"""TAEHV, the tiny video autoencoder, in its forms for Wan, HunyuanVideo and LTX. It has no variance."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from halovae.bundle.traits import Hosts, Positive, Traits
from halovae.errors import CheckpointError
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.settings import ConfigKeys, Settings, configure
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.layers import Causal, Chain, Conv, NearestUp, State
from halovae.models.nn.ops import drop_frames, rearrange
from halovae.models.nn.tiny import SoftClamp, TinyBlock, TinyStatistics

_conv = partial(Conv, filter_size=(1, 3))
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"relu": nn.ReLU, "leaky_relu": partial(nn.LeakyReLU, 0.2)}
_KEYS = ConfigKeys()
_COLOURS = 3
_LEVELS = 3
_BLOCKS = 3  # in each level
# The numbers of the layers that join frames, and of those that make them. An upsampler follows each of the latter.
_JOINERS = (2, 7, 12)
_MAKERS = (7, 13, 19)
_H3_CHANNELS = 24
_HUNYUAN_CHANNELS = 32
_LTX_CHANNELS = 128


class TAEHVConfig(TinyStatistics, frozen=True):
    latent_channels: int
    patch_size: Positive
    time_stride: Literal[1, 2, 4, 8]  # time changes in the levels next to the pixels
    encoder_width: int = 64
    decoder_widths: tuple[int, int, int, int] = (256, 128, 64, 64)
    # LightTAE for HunyuanVideo 1.5 has the same keys, with "leaky_relu" and a network that works on signed pixels.
    act_fn: Literal["relu", "leaky_relu"] = "relu"
    signed_pixels: bool = False

    def rate(self, level: int) -> int:
        """Returns the factor by which a level changes time. Levels count from the pixels' end."""
        return 2 if 2**level < self.time_stride else 1


class JoinFrames(Causal):
    """Makes one frame of every `rate`."""

    def __init__(self, width: int, rate: int) -> None:
        super().__init__()
        self.rate = rate
        self.conv = Conv(rate * width, width, filter_size=(1, 1), bias=False)

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        return self.conv(rearrange(x, "b c (t dt) h w -> b (dt c) t h w", dt=self.rate))


class MakeFrames(Causal):
    """Makes `rate` frames of each. The original does so after repeating pixels, which gives the same for more work."""

    def __init__(self, width: int, rate: int) -> None:
        super().__init__()
        self.rate = rate
        self.conv = Conv(width, rate * width, filter_size=(1, 1), bias=False)

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, _ = self.conv(x)
        return rearrange(y, "b (dt c) t h w -> b c (t dt) h w", dt=self.rate), None


def _blocks(config: TAEHVConfig, width: int) -> list[nn.Module]:
    return [TinyBlock(width, _ACTIVATIONS[config.act_fn], frames=2) for _ in range(_BLOCKS)]


def _encoder(config: TAEHVConfig) -> Chain:
    width = config.encoder_width
    layers = [_conv(_COLOURS * config.patch_size**2, width), _ACTIVATIONS[config.act_fn]()]
    for level in range(_LEVELS):
        downsampler = _conv(width, width, stride=(1, 2), bias=False, pad_all_sides=True)
        layers += [JoinFrames(width, config.rate(level)), downsampler, *_blocks(config, width)]
    return Chain(*layers, _conv(width, config.latent_channels))


def _decoder(config: TAEHVConfig) -> Chain:
    """Its layers have the original's numbers, in which an upsampling and its convolution count as two."""
    widths, activation = config.decoder_widths, _ACTIVATIONS[config.act_fn]
    layers = [SoftClamp(), _conv(config.latent_channels, widths[0]), activation()]
    for level, width in enumerate(widths[:-1]):
        maker = MakeFrames(width, config.rate(_LEVELS - 1 - level))
        layers += [*_blocks(config, width), nn.Identity(), maker, NearestUp(width, widths[level + 1], bias=False)]
    return Chain(*layers, activation(), _conv(widths[-1], _COLOURS * config.patch_size**2))


class TAEHV(Autoencoder):
    family = "taehv"
    released = {
        "TAEHV for Wan 2.1 or HunyuanVideo": 16,
        "TAEHV for HunyuanVideo 1.5": _HUNYUAN_CHANNELS,
        "TAEHV for Wan 2.2": 48,
        "TAEHV for LTX": _LTX_CHANNELS,
    }

    def __init__(self, config: TAEHVConfig) -> None:
        super().__init__(config)
        self.traits = Traits(
            "TAEHV",
            config.latent_channels,
            stride=2**_LEVELS * config.patch_size,
            time_stride=config.time_stride,
            half="float16",
            space=config.space,
            pixel_mean=config.pixel_mean or (0.5,),
            pixel_std=config.pixel_std or (0.5,),
            has_variance=False,
            encoder_lookahead=config.time_stride - 1,
            hosts=Hosts(comfy_scale_is_known=config.knows_vae_scale),
        )
        self.encoder = _encoder(config)
        self.decoder = _decoder(config)

    def encode_chunk(self, pixels: Tensor, past: State = None) -> tuple[Tensor, State]:
        """Frames are taken in groups from the first on. Copies of the last frame fill the last group."""
        side, missing = self.config.patch_size, -pixels.shape[2] % self.config.time_stride
        if missing:
            pixels = torch.cat([pixels] + [pixels[:, :, -1:]] * missing, dim=2)
        if not self.config.signed_pixels:
            pixels = (pixels + 1) / 2
        patches = rearrange(pixels, "b c t (h dy) (w dx) -> b (c dy dx) t h w", dy=side, dx=side)
        latents, state = super().encode_chunk(patches, past)
        return self.config.from_network(latents), state

    def decode_chunk(self, latents: Tensor, past: State = None) -> tuple[Tensor, State]:
        patches, state = super().decode_chunk(self.config.for_network(latents), past)
        if past is None:  # a clip's first latent frame stands for one frame
            patches = drop_frames(patches, self.config.time_stride - 1)
        side = self.config.patch_size
        pixels = rearrange(patches, "b (c dy dx) t h w -> b c t (h dy) (w dx)", dy=side, dx=side)
        if not self.config.signed_pixels:
            pixels = 2 * pixels - 1
        return torch.clamp(pixels, -1.0, 1.0), state

    @classmethod
    def comfy_config(cls, module: Any) -> dict[str, Any]:
        if not hasattr(module, "frames_to_trim"):  # which ComfyUI's own module has
            return {}
        is_light_tae = any(isinstance(layer, nn.LeakyReLU) for layer in module.modules())
        return {
            "act_fn": "leaky_relu" if is_light_tae else "relu",
            "signed_pixels": is_light_tae,
            "vae_scale": 1.0 if module.latent_format is None else module.latent_format().scale_factor,
        }

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        first_block = "decoder.3" if checkpoint.main_part == "decoder" else "encoder.4"
        weight = checkpoint.tensors.get(f"{first_block}.conv.0.weight")
        return weight is not None and weight.ndim == 4 and weight.shape[1] == 2 * weight.shape[0]

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Settings[TAEHVConfig], Checkpoint]:
        measured = _measure(checkpoint)
        if measured["latent_channels"] == _H3_CHANNELS:
            raise CheckpointError(
                f"{checkpoint.name} looks like taeh3, which follows MiniMax H3's windows, and is not supported"
            )
        scaling = TinyStatistics.defaults(_KEYS.stated(checkpoint))
        defaults = {**scaling, "time_stride": 4}
        if measured["latent_channels"] == _LTX_CHANNELS:  # ComfyUI has LTX's latents as this network takes them
            defaults |= {"time_stride": 8, "has_vae_scale": True}
        unused = (*scaling, "encoder_width", "decoder_widths")
        settings = configure(checkpoint, TAEHVConfig, _KEYS, measured=measured, defaults=defaults, unused=unused)
        if measured["latent_channels"] == _HUNYUAN_CHANNELS and "act_fn" in settings.assumed:
            settings = settings.with_doubt(
                f"{checkpoint.name} may be TAEHV or LightTAE for HunyuanVideo 1.5, which have the same keys; give a "
                '--config of {"act_fn": "relu"} for TAEHV, or for LightTAE of '
                '{"act_fn": "leaky_relu", "signed_pixels": true, "vae_scale": 1.03682}'
            )
        upsamplers = "|".join(str(number + 1) for number in _MAKERS)
        checkpoint = _with_own_filters(checkpoint, settings.config)
        return settings, checkpoint.renamed([(rf"^decoder\.({upsamplers})\.weight$", r"decoder.\1.conv.weight")])


def _measure(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the fields that shapes settle. The decoder's do not tell its time stride."""
    measured: dict[str, Any] = {}
    if "encoder" in checkpoint.parts:
        width = checkpoint.size("encoder.0.weight")
        rates = [checkpoint.size(f"encoder.{number}.conv.weight", axis=1) // width for number in _JOINERS]
        measured |= {
            "latent_channels": checkpoint.size("encoder.17.weight"),
            "patch_size": math.isqrt(checkpoint.size("encoder.0.weight", axis=1) // _COLOURS),
            "time_stride": math.prod(rates),
            "encoder_width": width,
        }
    if "decoder" in checkpoint.parts:
        measured |= {
            "latent_channels": checkpoint.size("decoder.1.weight", axis=1),
            "patch_size": math.isqrt(checkpoint.size("decoder.22.weight") // _COLOURS),
            "decoder_widths": [checkpoint.size(f"decoder.{number + 1}.weight") for number in (0, *_MAKERS)],
        }
    return measured


def _with_own_filters(checkpoint: Checkpoint, config: TAEHVConfig) -> Checkpoint:
    tensors = dict(checkpoint.tensors)
    for key, tensor in checkpoint.tensors.items():
        if re.fullmatch(r"\w+\.\d+\.conv\.0\.weight", key) and tensor.ndim == 4 and tensor.shape[1] % 2 == 0:
            current, previous = tensor.chunk(2, dim=1)  # the original joins the two frames along channels
            tensors[key] = torch.stack([previous, current], dim=2)
    for level, number in enumerate(_MAKERS):
        key, rows = f"decoder.{number}.conv.weight", config.rate(_LEVELS - 1 - level) * config.decoder_widths[level]
        if key in tensors:
            tensors[key] = tensors[key][-rows:]  # a file may have rows for more frames, and the last ones count
    return replace(checkpoint, tensors=tensors)
