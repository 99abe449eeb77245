"""AutoencoderKL: the image VAE of Stable Diffusion 1.5, SDXL and 3, and of FLUX.1 and FLUX.2."""

import re
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from halovae.bundle.traits import LatentSpace, Traits
from halovae.models.checkpoints.checkpoint import LDM_LEVEL_NAMES, OLD_ATTENTION_NAMES, QUANT_CONV_NAMES, Checkpoint
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.blocks import Style, ldm_decoder, ldm_encoder
from halovae.models.nn.layers import Chain, Conv, GroupNorm, NearestUp

# A single file has no config. In a whole checkpoint, what lies beside the VAE tells which model it belongs to.
_BY_NEIGHBOUR: dict[tuple[int, str], dict[str, Any]] = {
    (4, "cond_stage_model."): {"scaling_factor": 0.18215, "sample_size": 512, "force_upcast": False},
    (4, "conditioner."): {"scaling_factor": 0.13025},
    (16, "joint_blocks."): {"scaling_factor": 1.5305, "shift_factor": 0.0609},
    (16, "double_blocks."): {"scaling_factor": 0.3611, "shift_factor": 0.1159},
}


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
    norm_num_groups: Annotated[int, Meta(gt=0)] = 32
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
            return LatentSpace(mean=self.batch_norm_mean, std=std, pack=round((len(std) / self.latent_channels) ** 0.5))
        if self.scaling_factor is None:
            return None
        mean, std = self.latents_mean or (0.0,), self.latents_std or (1.0,)
        return LatentSpace(self.scaling_factor, self.shift_factor or 0.0, mean, std)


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
        style = Style(partial(Conv, kernel=(1, 3)), partial(GroupNorm, config.norm_num_groups))
        depth, attention, latents = config.layers_per_block, config.mid_block_add_attention, config.latent_channels

        def down(level: int, width: int) -> Conv:
            return Conv(width, width, (1, 3), (1, 2))

        def up(level: int, width: int) -> NearestUp:
            return NearestUp(width, width)

        self.encoder = Chain(
            body=ldm_encoder(style, self.traits.channels("encoder"), config.block_out_channels, depth, down, attention),
            quant_conv=Conv(2 * latents, 2 * latents, (1, 1)) if config.use_quant_conv else None,
        )
        self.decoder = Chain(
            post_quant_conv=Conv(latents, latents, (1, 1)) if config.use_post_quant_conv else None,
            body=ldm_decoder(
                style, self.traits.channels("decoder"), config.decoder_block_out_channels, depth, up, attention
            ),
        )

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        first = checkpoint.tensors.get("decoder.conv_in.weight")
        return (
            first is not None
            and first.ndim == 4
            and checkpoint.has(r"decoder\.(mid_block\.resnets\.0|mid\.block_1)\.norm1\.bias")
        )

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[KLConfig, Checkpoint]:
        last = checkpoint.count("decoder.up") - 1

        def reverse(match: re.Match[str]) -> str:
            return f"decoder.up_blocks.{last - int(match[1])}."

        checkpoint = checkpoint.without(r"loss\.|model_ema\.").renamed(
            [(r"^decoder\.up\.(\d+)\.", reverse), *_LDM_NAMES, *OLD_ATTENTION_NAMES, *_OWN_NAMES]
        )
        latents = checkpoint.size("decoder.body.conv_in.weight", 1)
        defaults = next(
            (
                values
                for (channels, mark), values in _BY_NEIGHBOUR.items()
                if channels == latents and any(mark in key for key in checkpoint.neighbours)
            ),
            {"scaling_factor": 0.18215} if "_class_name" in checkpoint.config else {},  # diffusers' own default
        )
        running = {"batch_norm_mean": "bn.running_mean", "batch_norm_variance": "bn.running_var"}
        config = checkpoint.configure(
            KLConfig,
            defaults,
            in_channels=checkpoint.size("encoder.body.conv_in.weight", 1),
            out_channels=checkpoint.size("decoder.body.conv_out.weight"),
            latent_channels=latents,
            block_out_channels=checkpoint.widths("encoder.body.down_blocks"),
            decoder_block_out_channels=checkpoint.widths("decoder.body.up_blocks")[::-1],
            layers_per_block=checkpoint.count("encoder.body.down_blocks.0.resnets"),
            use_quant_conv=checkpoint.has(r"encoder\.quant_conv"),
            use_post_quant_conv=checkpoint.has(r"decoder\.post_quant_conv"),
            mid_block_add_attention=checkpoint.has(r"decoder\.body\.mid_block\.attentions"),
            **{name: checkpoint.tensors[key].tolist() for name, key in running.items() if key in checkpoint.tensors},
        )
        return config, checkpoint.without(r"bn\.")


_LDM_NAMES = (
    *LDM_LEVEL_NAMES,
    (r"\.mid\.block_(\d)\.", lambda match: f".mid_block.resnets.{int(match[1]) - 1}."),
    (r"\.attn_1\.([qkv])\.", r".attn_1.to_\1."),
    (r"\.attn_1\.proj_out\.", ".attn_1.to_out.0."),
    (r"\.attn_1\.norm\.", ".attn_1.group_norm."),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0."),
    (r"\.norm_out\.", ".conv_norm_out."),
)
# FLUX.2's original file already has its quant convs inside the encoder and the decoder.
_OWN_NAMES = (
    (r"^(\w+coder)\.(?!(post_)?quant_conv)", r"\1.body."),
    *QUANT_CONV_NAMES,
)
