"""AutoencoderKL: the image VAE of Stable Diffusion 1.5, SDXL and 3, and of FLUX.1 and FLUX.2."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from halovae.bundle.traits import LatentSpace, Positive, Traits
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.key_names import LDM_LEVEL_NAMES, OLD_ATTENTION_NAMES, QUANT_CONV_NAMES
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.blocks import Style, ldm_decoder, ldm_encoder
from halovae.models.nn.layers import Chain, Conv, GroupNorm, NearestUp


class _Pipeline(NamedTuple):
    """A released pipeline, as it shows in a single file that holds all its models and no config."""

    latent_channels: int
    marker: str  # a part of the keys of the pipeline's other models
    config: dict[str, Any]


_PIPELINES = (
    _Pipeline(4, "cond_stage_model.", {"scaling_factor": 0.18215, "sample_size": 512, "force_upcast": False}),  # SD 1.5
    _Pipeline(4, "conditioner.", {"scaling_factor": 0.13025}),  # SDXL
    _Pipeline(16, "joint_blocks.", {"scaling_factor": 1.5305, "shift_factor": 0.0609}),  # SD3
    _Pipeline(16, "double_blocks.", {"scaling_factor": 0.3611, "shift_factor": 0.1159}),  # FLUX.1
)


class KLConfig(Struct, frozen=True):
    """Pipelines read most of these by name, so the names are diffusers'."""

    in_channels: int
    out_channels: int
    latent_channels: int
    block_out_channels: tuple[int, ...]
    decoder_block_out_channels: tuple[int, ...]
    layers_per_block: int
    use_quant_conv: bool
    use_post_quant_conv: bool
    mid_block_add_attention: bool
    norm_num_groups: Positive = 32
    act_fn: Literal["silu", "swish"] = "silu"
    sample_size: int | tuple[int, ...] = 1024
    force_upcast: bool = True
    scaling_factor: float | None = None
    shift_factor: float | None = None
    latents_mean: tuple[float, ...] | None = None
    latents_std: tuple[float, ...] | None = None
    # FLUX.2 normalises packed latents by a batch norm's running statistics.
    batch_norm_mean: tuple[float, ...] | None = None
    batch_norm_variance: tuple[float, ...] | None = None
    batch_norm_eps: float = 1e-4

    @property
    def space(self) -> LatentSpace | None:
        if self.batch_norm_mean and self.batch_norm_variance:
            std = tuple((variance + self.batch_norm_eps) ** 0.5 for variance in self.batch_norm_variance)
            pixels_per_pack = len(std) / self.latent_channels
            return LatentSpace(mean=self.batch_norm_mean, std=std, pack=round(pixels_per_pack**0.5))
        if self.scaling_factor is None:
            return None
        return LatentSpace(
            scale=self.scaling_factor,
            shift=self.shift_factor if self.shift_factor else 0.0,
            mean=self.latents_mean if self.latents_mean else (0.0,),
            std=self.latents_std if self.latents_std else (1.0,),
        )


def _style(config: KLConfig) -> Style:
    return Style(conv=partial(Conv, filter_size=(1, 3)), norm=partial(GroupNorm, config.norm_num_groups))


def _encoder(config: KLConfig) -> Chain:
    moments = 2 * config.latent_channels  # a mean and a log-variance for each
    body = ldm_encoder(
        _style(config),
        inputs=config.in_channels,
        outputs=moments,
        widths=config.block_out_channels,
        depth=config.layers_per_block,
        downsampler=lambda level, width: Conv(width, width, filter_size=(1, 3), stride=(1, 2)),
        attention=config.mid_block_add_attention,
    )
    quant_conv = Conv(moments, moments, filter_size=(1, 1)) if config.use_quant_conv else None
    return Chain(body=body, quant_conv=quant_conv)


def _decoder(config: KLConfig) -> Chain:
    latents = config.latent_channels
    post_quant_conv = Conv(latents, latents, filter_size=(1, 1)) if config.use_post_quant_conv else None
    body = ldm_decoder(
        _style(config),
        inputs=latents,
        outputs=config.out_channels,
        widths=config.decoder_block_out_channels,
        depth=config.layers_per_block,
        upsampler=lambda level, width: NearestUp(width, width),
        attention=config.mid_block_add_attention,
    )
    return Chain(post_quant_conv=post_quant_conv, body=body)


class AutoencoderKL(Autoencoder):
    family = "autoencoder-kl"
    released = {"SD 1.5": 4, "SDXL": 4, "SD3": 16, "FLUX.1": 16, "FLUX.2": 32}

    def __init__(self, config: KLConfig) -> None:
        super().__init__()
        self.config = config
        self.traits = Traits(
            "AutoencoderKL",
            config.latent_channels,
            stride=2 ** (len(config.block_out_channels) - 1),
            time_stride=None,
            half="bfloat16" if config.force_upcast else "float16",
            space=config.space,
            pixel_channels=(config.in_channels, config.out_channels),
            sample_size=config.sample_size if isinstance(config.sample_size, int) else config.sample_size[0],
        )
        self.encoder = _encoder(config)
        self.decoder = _decoder(config)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        is_2d = checkpoint.has_tensor("decoder.conv_in.weight", ndim=4)
        return is_2d and checkpoint.has(r"decoder\.(mid_block\.resnets\.0|mid\.block_1)\.norm1\.bias")

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[KLConfig, Checkpoint]:
        checkpoint = _with_own_names(checkpoint)
        latent_channels = checkpoint.size("decoder.body.conv_in.weight", axis=1)
        config = checkpoint.configure(
            KLConfig,
            defaults=_defaults(checkpoint, latent_channels),
            in_channels=checkpoint.size("encoder.body.conv_in.weight", axis=1),
            out_channels=checkpoint.size("decoder.body.conv_out.weight"),
            latent_channels=latent_channels,
            block_out_channels=checkpoint.widths("encoder.body.down_blocks"),
            decoder_block_out_channels=checkpoint.widths("decoder.body.up_blocks")[::-1],
            layers_per_block=checkpoint.count("encoder.body.down_blocks.0.resnets"),
            use_quant_conv=checkpoint.has(r"encoder\.quant_conv"),
            use_post_quant_conv=checkpoint.has(r"decoder\.post_quant_conv"),
            mid_block_add_attention=checkpoint.has(r"decoder\.body\.mid_block\.attentions"),
            **_batch_norm_statistics(checkpoint),
        )
        return config, checkpoint.without(r"bn\.")


def _defaults(checkpoint: Checkpoint, latent_channels: int) -> Mapping[str, Any]:
    """Returns what the checkpoint's origin implies for the fields that its config leaves out."""
    for pipeline in _PIPELINES:
        has_marker = any(pipeline.marker in key for key in checkpoint.neighbours)
        if has_marker and pipeline.latent_channels == latent_channels:
            return pipeline.config
    if "_class_name" in checkpoint.config:  # diffusers wrote this config, so its own default applies
        return {"scaling_factor": 0.18215}
    return {}


def _batch_norm_statistics(checkpoint: Checkpoint) -> dict[str, list[float]]:
    """Returns FLUX.2's running statistics as fields of the config. Other checkpoints have none."""
    keys = {"batch_norm_mean": "bn.running_mean", "batch_norm_variance": "bn.running_var"}
    return {field: checkpoint.tensors[key].tolist() for field, key in keys.items() if key in checkpoint.tensors}


# From the latent-diffusion code's names to diffusers'.
_LDM_NAMES = (
    *LDM_LEVEL_NAMES,
    (r"\.mid\.block_(\d)\.", lambda match: f".mid_block.resnets.{int(match[1]) - 1}."),
    (r"\.attn_1\.([qkv])\.", r".attn_1.to_\1."),
    (r"\.attn_1\.proj_out\.", ".attn_1.to_out.0."),
    (r"\.attn_1\.norm\.", ".attn_1.group_norm."),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0."),
    (r"\.norm_out\.", ".conv_norm_out."),
)
# From diffusers' names to the model's. All of a part moves into its `body`, except the quant convs, which FLUX.2's
# original file already has inside the encoder and the decoder.
_DIFFUSERS_NAMES = (
    (r"^(\w+coder)\.(?!(post_)?quant_conv)", r"\1.body."),
    *QUANT_CONV_NAMES,
)


def _with_own_names(checkpoint: Checkpoint) -> Checkpoint:
    last_level = checkpoint.count("decoder.up") - 1

    def reverse_level(match: re.Match[str]) -> str:
        """The latent-diffusion code numbers the decoder's levels from its output, and diffusers from its input."""
        return f"decoder.up_blocks.{last_level - int(match[1])}."

    rules = [(r"^decoder\.up\.(\d+)\.", reverse_level), *_LDM_NAMES, *OLD_ATTENTION_NAMES, *_DIFFUSERS_NAMES]
    return checkpoint.without(r"loss\.|model_ema\.").renamed(rules)
