"""HunyuanVideo 1.0: the latent-diffusion VAE with causal 3D convolutions, whose norms span all frames of a call.

So the result depends on how a clip is divided. This takes diffusers' default: 17 frames at a time, every 12.
"""

from functools import partial
from typing import Any

from halovae.bundle.traits import Hosts, Positive, Segments, Traits
from halovae.models.checkpoints.checkpoint import (
    INNER_CONV_NAME,
    QUANT_CONV_NAMES,
    Checkpoint,
)
from halovae.models.checkpoints.plain_weights import with_separate_projections
from halovae.models.checkpoints.settings import ConfigKeys, Settings, configure, mirrored
from halovae.models.nn.autoencoder import AboveZero, Autoencoder, Statistics
from halovae.models.nn.blocks import Style, ldm_decoder, ldm_encoder
from halovae.models.nn.layers import Chain, Conv
from halovae.models.nn.segment_layers import RepeatUp, SegmentAttention, SegmentNorm

_TIME_STRIDE = 4
_STEPS_IN_TIME = 2  # the last resamplers of each part change time too
_KEYS = ConfigKeys(
    aliases={"time_compression_ratio": "temporal_compression_ratio"},
    required={"act_fn": ("silu", "swish"), "temporal_compression_ratio": (_TIME_STRIDE,)},
    # The second name of each pair is that of the authors' config, as are the harmless keys.
    expected={
        "down_block_types": ("HunyuanVideoDownBlock3D", "DownEncoderBlockCausal3D"),
        "up_block_types": ("HunyuanVideoUpBlock3D", "UpDecoderBlockCausal3D"),
    },
    harmless=("force_upcast", "sample_size", "sample_tsize"),
)


class HunyuanVideoConfig(Statistics, frozen=True):
    """The names are diffusers'."""

    in_channels: int = 3
    out_channels: int = 3
    latent_channels: int = 16
    block_out_channels: tuple[int, ...] = (128, 256, 512, 512)
    layers_per_block: int = 2
    norm_num_groups: Positive = 32
    mid_block_add_attention: bool = True
    spatial_compression_ratio: int = 8
    temporal_compression_ratio: int = _TIME_STRIDE
    scaling_factor: AboveZero = 0.476986


class HunyuanVideo(Autoencoder):
    family = "hunyuan-video"
    released = {"HunyuanVideo 1.0": 16}

    def __init__(self, config: HunyuanVideoConfig) -> None:
        super().__init__(config)
        widths, latents = config.block_out_channels, config.latent_channels
        first_in_time = len(widths) - 1 - _STEPS_IN_TIME  # the level
        if first_in_time < 0:
            raise ValueError(f"block_out_channels must have at least {_STEPS_IN_TIME + 1} levels")
        self.traits = Traits(
            "HunyuanVideo 1.0",
            latents,
            stride=config.spatial_compression_ratio,
            time_stride=_TIME_STRIDE,
            half="float16",
            space=config.scaled_space(latents, config.scaling_factor, shift=None),
            pixel_channels=(config.in_channels, config.out_channels),
            pixel_mean=config.pixel_mean or (0.5,),
            pixel_std=config.pixel_std or (0.5,),
            segments=Segments(step=3, overlap=2),
            hosts=Hosts(diffusers_class="AutoencoderKLHunyuanVideo", comfy_divides_time_otherwise=True),
        )
        conv = partial(Conv, space="replicate")
        style = Style(conv, norm=partial(SegmentNorm, config.norm_num_groups), attention=SegmentAttention)

        def downsampler(level: int, width: int) -> Conv:
            return conv(width, width, stride=(2 if level >= first_in_time else 1, 2), pad_all_sides=True)

        def upsampler(level: int, width: int) -> RepeatUp:
            return RepeatUp(width, doubles_time=level >= first_in_time, space="replicate")

        shared: dict[str, Any] = {
            "widths": widths,
            "depth": config.layers_per_block,
            "attention": config.mid_block_add_attention,
        }
        self.encoder = Chain(
            body=ldm_encoder(style, inputs=config.in_channels, outputs=2 * latents, downsampler=downsampler, **shared),
            quant_conv=Conv(2 * latents, 2 * latents, filter_size=(1, 1)),
        )
        self.decoder = Chain(
            post_quant_conv=Conv(latents, latents, filter_size=(1, 1)),
            body=ldm_decoder(style, inputs=latents, outputs=config.out_channels, upsampler=upsampler, **shared),
        )

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        part = checkpoint.main_part
        has_group_norms = checkpoint.has(rf"{part}\.(mid_block\.resnets\.0|mid\.block_1)\.norm1\.bias")
        resampler = rf"{part}\.(down|up)(_blocks)?\.1\.(down|up)sample(rs\.0)?\.conv\.conv\.weight"
        return has_group_norms and checkpoint.has(resampler)

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Settings[HunyuanVideoConfig], Checkpoint]:
        checkpoint = _with_own_names(checkpoint)
        measured = _measure(checkpoint)
        placeholders = mirrored(measured, {"in_channels": "out_channels"})
        unused = [*placeholders, "temporal_compression_ratio"]
        settings = configure(
            checkpoint, HunyuanVideoConfig, _KEYS, measured=measured, defaults=placeholders, unused=unused
        )
        return settings, checkpoint


def _measure(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the fields that shapes settle."""
    measured = checkpoint.ldm_sizes("body.")
    measured["mid_block_add_attention"] = checkpoint.has(r"\w+\.body\.mid_block\.attentions")
    measured["spatial_compression_ratio"] = 2 ** (len(measured["block_out_channels"]) - 1)
    return measured


def _with_own_names(checkpoint: Checkpoint) -> Checkpoint:
    """Takes diffusers' names, which are also the authors', or ComfyUI's, which are the latent-diffusion code's."""
    rules = [INNER_CONV_NAME, (r"^(\w+coder)\.", r"\1.body."), *QUANT_CONV_NAMES]
    return with_separate_projections(checkpoint.without_ldm_names().renamed(rules))
