"""AutoencoderKL: the image VAE of Stable Diffusion 1.5, SDXL and 3, and of FLUX.1 and FLUX.2."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

from halovae.bundle.traits import Hosts, LatentSpace, Positive, Traits
from halovae.models.checkpoints.checkpoint import (
    OLD_ATTENTION_NAMES,
    QUANT_CONV_NAMES,
    Checkpoint,
)
from halovae.models.checkpoints.plain_weights import with_separate_projections
from halovae.models.checkpoints.settings import ConfigKeys, Settings, configure, mirrored
from halovae.models.nn.autoencoder import AboveZero, Autoencoder, Epsilon, Statistics
from halovae.models.nn.blocks import Style, ldm_decoder, ldm_encoder
from halovae.models.nn.layers import Chain, Conv, GroupNorm, NearestUp


class _Pipeline(NamedTuple):
    """A released pipeline, as it shows in a single file that holds all its models and no config."""

    latent_channels: int
    markers: tuple[str, ...]  # each is a part of some key of the pipeline's other models
    config: dict[str, Any]


_SD = {"scaling_factor": 0.18215, "sample_size": 512, "force_upcast": False}
_SDXL = {"scaling_factor": 0.13025}
_SD3 = {"scaling_factor": 1.5305, "shift_factor": 0.0609}
_FLUX = {"scaling_factor": 0.3611, "shift_factor": 0.1159}
_PIPELINES = (
    _Pipeline(4, ("cond_stage_model.transformer.", ".self_attn.q_proj."), _SD),  # SD 1, by its CLIP
    _Pipeline(4, ("cond_stage_model.model.transformer.resblocks.",), _SD),  # SD 2, by its OpenCLIP
    _Pipeline(4, ("conditioner.embedders.1.model.transformer.resblocks.",), _SDXL),
    # SDXL's refiner. SD Turbo has its text encoder in the same place and another scale, but embeds no labels.
    _Pipeline(4, ("conditioner.embedders.0.model.transformer.resblocks.", "diffusion_model.label_emb."), _SDXL),
    _Pipeline(16, ("joint_blocks.0.context_block.", "joint_blocks.0.x_block."), _SD3),
    _Pipeline(16, ("double_blocks.0.img_attn.", "img_in.weight", "txt_in.weight", "vector_in."), _FLUX),
)
_LEVELS_OF_THE_PIPELINES = 4  # the x4 upscaler has SD 2's text encoder, but a VAE of three levels with another scale

_KEYS = ConfigKeys(harmless=("batch_norm_momentum", "patch_size"))
_COUNTERPARTS = {
    "in_channels": "out_channels",
    "block_out_channels": "decoder_block_out_channels",
    "use_quant_conv": "use_post_quant_conv",
}
_QUANT_CONV_KEYS = {"encoder": "use_quant_conv", "decoder": "use_post_quant_conv"}


class KLConfig(Statistics, frozen=True):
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
    down_block_types: tuple[str, ...] = ()  # a level has attention if its type starts with "Attn"
    up_block_types: tuple[str, ...] = ()
    norm_num_groups: Positive = 32
    act_fn: Literal["silu", "swish"] = "silu"
    sample_size: Positive | Annotated[tuple[Positive, ...], Meta(min_length=1)] = 1024
    force_upcast: bool = True
    scaling_factor: AboveZero | None = None
    shift_factor: float | None = None
    # FLUX.2 normalises packed latents by a batch norm's running statistics.
    batch_norm_mean: tuple[float, ...] | None = None
    batch_norm_variance: tuple[Epsilon, ...] | None = None
    batch_norm_eps: AboveZero = 1e-4

    @property
    def space(self) -> LatentSpace | None:
        if self.batch_norm_mean and self.batch_norm_variance:
            std = tuple((variance + self.batch_norm_eps) ** 0.5 for variance in self.batch_norm_variance)
            pack = math.isqrt(len(std) // self.latent_channels)
            if not len(self.batch_norm_mean) == len(std) == self.latent_channels * pack**2:
                raise ValueError(f"the batch norm must have {self.latent_channels} channels times a square number")
            return LatentSpace(mean=self.batch_norm_mean, std=std, pack=pack)
        return self.scaled_space(self.latent_channels, self.scaling_factor, self.shift_factor)


def _style(config: KLConfig) -> Style:
    return Style(conv=partial(Conv, filter_size=(1, 3)), norm=partial(GroupNorm, config.norm_num_groups))


def _attention_levels(block_types: Sequence[str]) -> list[int]:
    return [level for level, block_type in enumerate(block_types) if block_type.startswith("Attn")]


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
        attention_levels=_attention_levels(config.down_block_types),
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
        attention_levels=_attention_levels(config.up_block_types),
    )
    return Chain(post_quant_conv=post_quant_conv, body=body)


class AutoencoderKL(Autoencoder):
    family = "autoencoder-kl"
    released = {"SD 1.5": 4, "SDXL": 4, "SD3": 16, "FLUX.1": 16, "FLUX.2": 32}

    def __init__(self, config: KLConfig) -> None:
        super().__init__(config)
        if len(config.block_out_channels) != len(config.decoder_block_out_channels):
            raise ValueError("block_out_channels and decoder_block_out_channels must have the same number of levels")
        self.traits = Traits(
            "AutoencoderKL",
            config.latent_channels,
            stride=2 ** (len(config.block_out_channels) - 1),
            time_stride=None,
            half="float16",
            space=config.space,
            pixel_channels=(config.in_channels, config.out_channels),
            pixel_mean=config.pixel_mean or (0.5,),
            pixel_std=config.pixel_std or (0.5,),
            sample_size=config.sample_size if isinstance(config.sample_size, int) else config.sample_size[0],
            hosts=Hosts(diffusers_class="AutoencoderKLFlux2" if config.batch_norm_mean else "AutoencoderKL"),
        )
        self.encoder = _encoder(config)
        self.decoder = _decoder(config)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        part = checkpoint.main_part
        is_2d = checkpoint.has_tensor(f"{part}.conv_in.weight", ndim=4)
        return is_2d and checkpoint.has(rf"{part}\.(mid_block\.resnets\.0|mid\.block_1)\.norm1\.bias")

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Settings[KLConfig], Checkpoint]:
        checkpoint = _with_own_names(checkpoint)
        measured = _measure(checkpoint) | _batch_norm_statistics(checkpoint)
        placeholders = mirrored(measured, _COUNTERPARTS)
        levels = len((measured | placeholders)["block_out_channels"])
        defaults = {**placeholders, **_pipeline_config(checkpoint, measured["latent_channels"], levels)}
        quant_key = _QUANT_CONV_KEYS[checkpoint.main_part]
        if len(checkpoint.parts) == 1 and not measured[quant_key]:  # it may have been left out with the other part
            del measured[quant_key]
            # diffusers leaves the key out of a config only if there is the layer.
            defaults[quant_key] = "_class_name" in _KEYS.stated(checkpoint)
        unused = [*placeholders, "act_fn", "down_block_types", "up_block_types"]
        if "batch_norm_mean" not in measured:
            unused.append("batch_norm_eps")
        settings = configure(checkpoint, KLConfig, _KEYS, measured=measured, defaults=defaults, unused=unused)
        if settings.assumed.get(quant_key) is False and measured["latent_channels"] != 16:
            settings = settings.with_doubt(
                f"{checkpoint.name} has no {quant_key.removeprefix('use_')}, which only the released VAEs of 16 latent "
                f"channels do without; if it was left out when the {checkpoint.main_part} was saved, save it too; "
                f"if the VAE has none, set {quant_key} to false with --config"
            )
        return settings, checkpoint.without(r"bn\.")


def _measure(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the fields that shapes settle."""
    measured: dict[str, Any] = {}
    if "encoder" in checkpoint.parts:
        measured |= {
            "in_channels": checkpoint.size("encoder.body.conv_in.weight", axis=1),
            "latent_channels": checkpoint.size("encoder.body.conv_out.weight") // 2,
            "block_out_channels": checkpoint.widths("encoder.body.down_blocks"),
            "layers_per_block": checkpoint.count("encoder.body.down_blocks.0.resnets"),
            "down_block_types": _block_types(checkpoint, "encoder.body.down_blocks", "DownEncoderBlock2D"),
            "use_quant_conv": checkpoint.has(r"encoder\.quant_conv"),
        }
    if "decoder" in checkpoint.parts:
        measured |= {
            "out_channels": checkpoint.size("decoder.body.conv_out.weight"),
            "latent_channels": checkpoint.size("decoder.body.conv_in.weight", axis=1),
            "decoder_block_out_channels": checkpoint.widths("decoder.body.up_blocks")[::-1],
            "layers_per_block": checkpoint.count("decoder.body.up_blocks.0.resnets") - 1,
            "up_block_types": _block_types(checkpoint, "decoder.body.up_blocks", "UpDecoderBlock2D"),
            "use_post_quant_conv": checkpoint.has(r"decoder\.post_quant_conv"),
        }
    measured["mid_block_add_attention"] = checkpoint.has(r"\w+\.body\.mid_block\.attentions")
    return measured


def _block_types(checkpoint: Checkpoint, levels: str, plain_type: str) -> list[str]:
    """Returns diffusers' name for the class of each level under the prefix `levels`."""
    block_types = []
    for level in range(checkpoint.count(levels)):
        has_attention = checkpoint.has(re.escape(f"{levels}.{level}.resnets.attention_"))
        block_types.append(f"Attn{plain_type}" if has_attention else plain_type)
    return block_types


def _pipeline_config(checkpoint: Checkpoint, latent_channels: int, levels: int) -> Mapping[str, Any]:
    """Returns what the checkpoint's origin implies, if it is one released pipeline."""
    has_own_statistics = "latents_mean" in checkpoint.constants  # as Playground has, which is otherwise SDXL
    if levels != _LEVELS_OF_THE_PIPELINES or has_own_statistics:
        return {}
    for pipeline in _PIPELINES:
        has_markers = all(any(marker in key for key in checkpoint.neighbours) for marker in pipeline.markers)
        if has_markers and pipeline.latent_channels == latent_channels:
            return pipeline.config
    # diffusers has written the scale into every config since before SDXL, and takes SD's where there is none.
    if _KEYS.stated(checkpoint).get("_class_name") == "AutoencoderKL" and latent_channels == 4:
        return {"scaling_factor": _SD["scaling_factor"]}
    return {}


def _batch_norm_statistics(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns FLUX.2's running statistics as fields of the config. Other checkpoints have none."""
    keys = {"batch_norm_mean": "bn.running_mean", "batch_norm_variance": "bn.running_var"}
    return {field: checkpoint.tensors[key].tolist() for field, key in keys.items() if key in checkpoint.tensors}


# From diffusers' names to the model's. All of a part moves into its `body`, except the quant convs, which FLUX.2's
# original file already has inside the encoder and the decoder.
_DIFFUSERS_NAMES = (
    (r"^(\w+coder)\.(?!(post_)?quant_conv)", r"\1.body."),
    (r"(_blocks\.\d+)\.attentions\.", r"\1.resnets.attention_"),
    *QUANT_CONV_NAMES,
)


def _with_own_names(checkpoint: Checkpoint) -> Checkpoint:
    return with_separate_projections(checkpoint.without_ldm_names().renamed([*OLD_ATTENTION_NAMES, *_DIFFUSERS_NAMES]))
