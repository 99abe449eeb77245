"""Reads the checkpoints of MiniMax H3: the original, ComfyUI's and diffusers'."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from halovae.errors import CheckpointError
from halovae.models.checkpoints.checkpoint import LDM_LEVEL_NAMES, QUANT_CONV_NAMES, Checkpoint
from halovae.models.checkpoints.plain_weights import with_separate_projections
from halovae.models.checkpoints.settings import ConfigKeys, Settings, configure
from halovae.models.families.minimax_h3.network import H3Config

log = logging.getLogger("halovae")

# fmt: off
_STATISTICS = {  # of the released VAE, rounded; a checkpoint's own config comes first
    "latents_mean": (
        0.858090, -0.960659, 1.066164, -0.509033, -0.272758, -1.367541, -0.255325, -0.269076,
        -0.537684, -0.046410, 0.665737, 0.196901, -0.546061, -0.403534, -0.236830, 0.259285,
        -0.301339, 0.211342, -1.120685, 0.358193, -0.042251, 0.260483, 0.228641, 0.705603),
    "latents_std": (
        1.222377, 1.276726, 1.683177, 1.754946, 1.563622, 2.194144, 0.965314, 1.056989,
        0.841949, 0.772995, 1.895594, 0.946842, 0.799681, 0.449889, 0.719740, 0.693629,
        2.961095, 2.769420, 3.049618, 2.108805, 3.276226, 3.162736, 2.281681, 2.612784),
}
# fmt: on


def adapt(checkpoint: Checkpoint) -> tuple[Settings[H3Config], Checkpoint]:
    is_original = checkpoint.has(r"decoder\.x_embedder")
    _refuse_other_decoders(checkpoint)
    if checkpoint.has(_DETAIL_BRANCH):
        log.warning("%s has a branch that takes detail from a source image, which is left out", checkpoint.name)
    checkpoint = checkpoint.without(r"decoder\.mask_token").without(_DETAIL_BRANCH).renamed(_NAMES)
    checkpoint = replace(checkpoint, config={**_comfy_config(checkpoint), **checkpoint.config})
    settings = _settings(checkpoint)
    if is_original:
        return settings, _with_own_projections(checkpoint, settings.config.decoder_attention_head_dim)
    return settings, with_separate_projections(checkpoint)


# The aliases, and the keys with a dot, are those of the original configs.
_KEYS = ConfigKeys(
    aliases={
        "embed_dim": "latent_channels",
        "out_ch": "out_channels",
        "num_res_blocks": "layers_per_block",
        "space_down": "spatial_downsample_factors",
        "time_down": "temporal_downsample_factors",
        "padding_mode": "spatial_padding_mode",
        "vae_clip_length": "clip_length",
        "vae_token_drop": "token_drop",
        "vae_tile_size": "tile_size",
        "vae_tile_overlap_min": "tile_overlap",
        "vit_decoder_kwargs.num_layers": "decoder_num_layers",
        "vit_decoder_kwargs.heads": "decoder_num_attention_heads",
        "vit_decoder_kwargs.dim_head": "decoder_attention_head_dim",
        "vit_decoder_kwargs.rope_theta": "decoder_rope_theta",
        "vit_decoder_kwargs.rope_dim_ratio": "decoder_rope_dim_ratio",
    },
    expected={
        "causal_decoder": (False,),
        "causal_encoder": (True,),
        "pixel_norm_type": ("imagenet",),
        "scaling_factor": (1,),
        "shift_factor": (0,),
        "use_vit_decoder": (True,),
        "use_3d_conv": (True,),
        "use_t_isolated_gn": (True,),
        "vae_encoder_tiling": (True,),
        "vae_decoder_tiling": (True,),
        "vit_decoder_2d": (False,),
        "vit_decoder_kwargs.ffn_activation_fn": ("silu",),
        "vit_decoder_kwargs.ffn_use_gated": (True,),
        "vit_decoder_kwargs.norm_affine": (True,),
        "vit_decoder_kwargs.norm_type": ("rms_norm",),
        "vit_decoder_kwargs.qk_norm_affine": (False,),
        "vit_decoder_kwargs.qk_norm_type": ("rms_norm",),
    },
    harmless=(
        *("ch", "ch_mult", "z_channels", "vae_ratio", "vae_ratio_t", "decoder_ffn_mult", "decoder_num_attention_heads"),
        *("vae_chunk_dim", "vae_parallel_tiling", "vae_encoder_parallel", "vae_decoder_parallel"),
        *("source_path", "source_class_name", "source_safetensors_path", "mode", "space_up"),
    ),
    trained=(
        *("tile_size", "tile_overlap", "clip_length", "token_drop", "norm_eps", "spatial_padding_mode"),
        *("decoder_rope_theta", "decoder_rope_dim_ratio", "decoder_norm_eps"),
    ),
)
_RELEASED_SPACE_FACTORS = (2, 2, 2, 2, 1, 1)
_RELEASED_TIME_LEVELS = (1, 2)  # the levels that halve time, which shapes cannot tell
_DETAIL_BRANCH = r"detail_b32\."  # of the X2 fine-tune; decoding does not use it


def _refuse_other_decoders(checkpoint: Checkpoint) -> None:
    """Refuses the fine-tunes whose weights resemble H3's, but must be run in another way."""
    if checkpoint.has(r"decoder\.blocks\."):
        variant = "decodes a whole clip without tiles"
    elif checkpoint.metadata.get("h3_t1_direct") == "true":
        variant = "decodes a single latent frame without its window"
    else:
        return
    raise CheckpointError(
        f"{checkpoint.name} is a variant of MiniMax H3 that {variant}, which is not supported; use the video VAE"
    )


def _comfy_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the two original configs, which ComfyUI's file holds in its metadata, one inside the other."""
    try:
        outer = dict(json.loads(checkpoint.metadata.get("minimax_h3_video_vae", "{}")))
        inner = dict(outer.pop("source_config", {}))
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"the config in the metadata of {checkpoint.name} is damaged; fetch it again") from error
    return outer | inner


def _settings(checkpoint: Checkpoint) -> Settings[H3Config]:
    stated = {key: value for key, value in _KEYS.stated(checkpoint).items() if value is not None}
    measured = _measure(checkpoint)
    known = stated | measured
    space_factors = _factors(known, "spatial_downsample_factors", _RELEASED_SPACE_FACTORS)
    time_factors = [factor if level in _RELEASED_TIME_LEVELS else 1 for level, factor in enumerate(space_factors)]
    defaults: dict[str, Any] = {
        "spatial_downsample_factors": space_factors,
        "temporal_downsample_factors": time_factors,
    }
    if measured["latent_channels"] == len(_STATISTICS["latents_mean"]):
        defaults |= _STATISTICS

    # A part that the checkpoint lacks gets the smallest sizes that make a valid config.
    unused: list[str] = []
    if "encoder" not in checkpoint.parts:
        width = stated.get("norm_num_groups", 32)
        defaults |= {"in_channels": 3, "block_out_channels": [width] * len(space_factors), "layers_per_block": 1}
        unused = ["in_channels", "block_out_channels", "layers_per_block"]
        unused += ["norm_num_groups", "norm_eps", "spatial_padding_mode"]
    if "decoder" not in checkpoint.parts:
        sizes = ["decoder_num_layers", "decoder_width", "decoder_ffn_width", "decoder_num_register_tokens"]
        defaults |= dict.fromkeys(sizes, 1) | {"out_channels": measured["in_channels"]}
        unused = ["out_channels", *(key for key in H3Config.__struct_fields__ if key.startswith("decoder_"))]
    else:
        measured |= _head_width(stated, measured["decoder_width"])
        block = math.prod(_factors(known, "temporal_downsample_factors", time_factors)) * math.prod(space_factors) ** 2
        likely_channels = (3, 12, measured.get("in_channels"), stated.get("out_channels"))
        measured["out_channels"] = _out_channels(checkpoint, block, likely_channels)

    settings = configure(checkpoint, H3Config, _KEYS, measured=measured, defaults=defaults, unused=unused)
    config = settings.config
    if "decoder" in checkpoint.parts and config.decoder_width % config.decoder_attention_head_dim:
        raise ValueError(f"decoder_attention_head_dim must divide the decoder's width, {config.decoder_width}")
    return settings


def _measure(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the fields that shapes settle."""
    measured: dict[str, Any] = {}
    if "encoder" in checkpoint.parts:
        widths = checkpoint.widths("encoder.down_blocks")
        halves = [checkpoint.has(rf"encoder\.down_blocks\.{level}\.downsamplers") for level in range(len(widths))]
        measured |= {
            "in_channels": checkpoint.size("encoder.conv_in.weight", axis=1),
            "latent_channels": checkpoint.size("encoder.conv_out.weight") // 2,
            "block_out_channels": widths,
            "layers_per_block": checkpoint.count("encoder.down_blocks.0.resnets"),
            "spatial_downsample_factors": [2 if halves_space else 1 for halves_space in halves],
        }
    if "decoder" in checkpoint.parts:
        measured |= {
            "latent_channels": checkpoint.size("decoder.proj_in.weight", axis=1),
            "decoder_num_layers": checkpoint.count("decoder.transformer_blocks"),
            "decoder_width": checkpoint.size("decoder.proj_in.weight"),
            "decoder_ffn_width": checkpoint.size("decoder.transformer_blocks.0.ff_out.weight", axis=1),
            "decoder_num_register_tokens": checkpoint.size("decoder.register_tokens", axis=-2),
        }
    return measured


def _factors(known: Mapping[str, Any], key: str, default: Sequence[int]) -> Sequence[int]:
    """Returns a list of factors that is needed before the config as a whole has been checked."""
    factors = known.get(key, default)
    if not isinstance(factors, list | tuple) or not all(isinstance(factor, int) and factor > 0 for factor in factors):
        raise ValueError(f"{key} must be a list with a stride for each level, found {factors!r}")
    return factors


def _head_width(stated: Mapping[str, Any], width: int) -> dict[str, int]:
    """Returns what the decoder's width makes of the width of its heads or of their number, whichever is stated."""
    head_width = stated.get("decoder_attention_head_dim")
    heads = stated.get("decoder_num_attention_heads")
    if isinstance(head_width, int) and head_width > 0:
        return {"decoder_num_attention_heads": width // head_width}
    if head_width is not None or heads is None:
        return {}
    if not isinstance(heads, int) or heads < 1 or width % heads:
        raise ValueError(f"decoder_num_attention_heads must divide the decoder's width, {width}, found {heads!r}")
    return {"decoder_attention_head_dim": width // heads}


def _out_channels(checkpoint: Checkpoint, block: int, likely_channels: Sequence[int | None]) -> int:
    """Returns the channels of the head, which has a row for each channel of a latent voxel's `block` pixels.

    A head that upscales has 12: RGB in patches of 2x2. An unlikely count could as well mean that the strides are not
    the assumed ones, so it is refused.
    """
    rows = checkpoint.size("decoder.proj_out.weight")
    channels, rest = divmod(rows, block)
    if rest or channels not in likely_channels:
        raise ValueError(
            f"decoder.proj_out has {rows} rows, where RGB takes {3 * block}. H3's image decoders are not supported, "
            "and a video fine-tune must state its out_channels and temporal_downsample_factors"
        )
    return channels


# From the original names, and from diffusers', to the model's.
_NAMES = (
    *LDM_LEVEL_NAMES,
    (r"\.x_embedder\.", ".proj_in."),
    (r"\.attn\.to_out\.(0\.)?", ".to_out."),
    (r"\.attn\.", "."),
    (r"\.ff\.(w1|net\.0\.proj)\.", ".ff_in."),
    (r"\.ff\.(w2|net\.2)\.", ".ff_out."),
    *QUANT_CONV_NAMES,
)


def _with_own_projections(checkpoint: Checkpoint, head_width: int) -> Checkpoint:
    """Converts the original file's projections, which interleave q, k and v head by head, and have the gate first."""
    tensors: dict[str, Tensor] = {}
    for key, tensor in checkpoint.tensors.items():
        if ".to_qkv." in key and len(tensor) % (3 * head_width) == 0:
            by_head = tensor.unflatten(0, (-1, 3, head_width))  # (heads, q k v, head_width, ...)
            for index, name in enumerate("qkv"):
                tensors[key.replace("qkv", name)] = by_head[:, index].flatten(0, 1)
        elif ".ff_in." in key:
            tensors[key] = tensor.roll(len(tensor) // 2, dims=0)  # swaps the two halves
        else:
            tensors[key] = tensor
    return replace(checkpoint, tensors=tensors)
