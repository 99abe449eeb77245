"""Reads the checkpoints of Mochi, under diffusers' names or the original ones, which are ComfyUI's too."""

import re
from dataclasses import replace
from typing import Any

import einops

from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.plain_weights import with_separate_projections
from halovae.models.checkpoints.settings import ConfigKeys, Settings, configure, mirrored
from halovae.models.families.mochi.network import FEATURES, MochiConfig

_KEYS = ConfigKeys(required={"spatial_expansions": (2,), "act_fn": ("silu", "swish")})
_RELEASED_STATISTICS = {
    "latents_mean": (
        *(-0.06730895953510081, -0.038011381506090416, -0.07477820912866141, -0.05565264470995561),
        *(0.012767231469026969, -0.04703542746246419, 0.043896967884726704, -0.09346305707025976),
        *(-0.09918314763016893, -0.008729793427399178, -0.011931556316503654, -0.0321993391887285),
    ),
    "latents_std": (
        *(0.9263795028493863, 0.9248894543193766, 0.9393059390890617, 0.959253732819592),
        *(0.8244560132752793, 0.917259975397747, 0.9294154431013696, 1.3720942357788521),
        *(0.881393668867029, 0.9168315692124348, 0.9185249279345552, 0.9274757570805041),
    ),
}


def has_diffusers_names(checkpoint: Checkpoint) -> bool:
    return checkpoint.has(rf"{checkpoint.main_part}\.block_in\.resnets\.0\.norm1\.norm_layer\.")


def has_original_names(checkpoint: Checkpoint) -> bool:
    return checkpoint.has(r"(encoder\.layers|decoder\.blocks\.0)\.1\.stack\.")


def adapt(checkpoint: Checkpoint) -> tuple[Settings[MochiConfig], Checkpoint]:
    is_original = has_original_names(checkpoint)
    rules = _rules_for_original_names(checkpoint) if is_original else _rules_for_diffusers_names(checkpoint)
    checkpoint = with_separate_projections(checkpoint.renamed(rules))
    measured = _measure(checkpoint)
    placeholders = mirrored(measured, {"encoder_block_out_channels": "decoder_block_out_channels"})
    if "encoder" not in checkpoint.parts:
        placeholders["in_channels"] = FEATURES * measured["out_channels"]
        placeholders["add_attention_block"] = (False,) * len(measured["layers_per_block"])
    if "decoder" not in checkpoint.parts:
        placeholders["out_channels"] = measured["in_channels"] // FEATURES
    defaults = {**placeholders, "drop_frames_at": "upsamplers" if is_original else "output"}
    if measured["latent_channels"] == len(_RELEASED_STATISTICS["latents_mean"]):
        defaults |= _RELEASED_STATISTICS
    unused = [*placeholders, "max_latent_frames"]
    if "decoder" not in checkpoint.parts or "act_fn" in _KEYS.stated(checkpoint):  # diffusers' config is for its class
        unused.append("drop_frames_at")
    settings = configure(checkpoint, MochiConfig, _KEYS, measured=measured, defaults=defaults, unused=unused)
    return settings, _with_channels_fastest(checkpoint, settings.config)


def _measure(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the fields that shapes settle. Both parts have a level more than they have widths."""
    measured: dict[str, Any] = {}
    if "encoder" in checkpoint.parts:
        widths = checkpoint.widths("encoder.levels")
        filters = [f"encoder.levels.{level}.down.conv.weight" for level in range(1, len(widths) - 1)]
        measured |= {
            "in_channels": checkpoint.size("encoder.stem.conv.weight", axis=1),
            "latent_channels": checkpoint.size("encoder.proj_out.weight") // 2,
            "encoder_block_out_channels": widths[:-1],
            "layers_per_block": checkpoint.depths("encoder.levels"),
            "add_attention_block": tuple(
                checkpoint.has(rf"encoder\.levels\.{level}\.resnets\.attention_") for level in range(len(widths))
            ),
            "temporal_expansions": tuple(checkpoint.size(key, axis=2) for key in filters),
        }
    if "decoder" in checkpoint.parts:
        widths = checkpoint.widths("decoder.levels")
        rates = [
            checkpoint.size(f"decoder.levels.{level}.up.conv.weight") // (4 * widths[level + 1])
            for level in range(1, len(widths) - 1)
        ]
        measured |= {
            "out_channels": checkpoint.size("decoder.proj_out.weight"),
            "latent_channels": checkpoint.size("decoder.conv_in.weight", axis=1),
            "decoder_block_out_channels": widths[1:][::-1],
            "layers_per_block": checkpoint.depths("decoder.levels")[::-1],
            "temporal_expansions": tuple(reversed(rates)),
        }
    if not measured["temporal_expansions"]:
        raise ValueError("it has no resampler")
    return measured


def _with_channels_fastest(checkpoint: Checkpoint, config: MochiConfig) -> Checkpoint:
    """Reorders the resamplers' weights, so that a pixel's channels stay together as they move to or from a block."""
    tensors = dict(checkpoint.tensors)
    for key, tensor in checkpoint.tensors.items():
        if key.endswith(".down.conv.weight") and tensor.ndim == 5:
            tensors[key] = einops.rearrange(tensor, "outputs c dt dy dx -> outputs (dt dy dx c)")
        elif match := re.match(r"decoder\.levels\.(\d+)\.up\.", key):
            block = 4 * config.temporal_expansions[-int(match[1]) % len(config.temporal_expansions)]
            if tensor.ndim > 0 and len(tensor) % block == 0:  # any other shape is refused later
                tensors[key] = einops.rearrange(tensor, "(c block) ... -> (block c) ...", block=block)
    return replace(checkpoint, tensors=tensors)


def _rules_for_diffusers_names(checkpoint: Checkpoint) -> list[tuple[str, Any]]:
    last_level = checkpoint.count("decoder.up_blocks" if "decoder" in checkpoint.parts else "encoder.down_blocks") + 1
    return [
        (r"\.block_in\.", ".levels.0."),
        (r"\.block_out\.", f".levels.{last_level}."),
        (r"\.(?:down|up)_blocks\.(\d+)\.", lambda match: f".levels.{int(match[1]) + 1}."),
        (r"(\.levels\.\d+)\.conv_in\.", r"\1.down."),
        (r"\.proj\.", ".up.conv."),
        (r"\.proj_in\.", ".stem.conv."),
        (r"\.norms\.(\d+)\.", r".resnets.attention_\1.group_norm."),
        (r"\.attentions\.(\d+)\.", r".resnets.attention_\1."),
        (r"\.norm_layer\.", "."),
        (r"(\.conv[12])\.conv\.", r"\1."),
    ]


def _rules_for_original_names(checkpoint: Checkpoint) -> list[tuple[str, Any]]:
    """The encoder is one list: a projection, some resnets, a list for each downsampler's level, and more resnets."""
    downs = [n for n in checkpoint.numbers("encoder.layers") if checkpoint.has(rf"encoder\.layers\.{n}\.layers\.")]

    def encoder_layer(match: re.Match[str]) -> str:
        number = int(match[1])
        if number == 0:
            return "encoder.stem.conv."
        if number in downs:
            return f"encoder.levels.{downs.index(number) + 1}."
        if downs and number > downs[-1]:
            return f"encoder.levels.{len(downs) + 1}.resnets.{number - downs[-1] - 1}."
        return f"encoder.levels.0.resnets.{number - 1}."

    return [
        (r"^encoder\.layers\.(\d+)\.", encoder_layer),
        (r"\.layers\.0\.", ".down.conv."),
        (r"\.layers\.(\d+)\.", lambda match: f".resnets.{int(match[1]) - 1}."),
        (r"^decoder\.blocks\.0\.0\.", "decoder.conv_in."),
        (r"^decoder\.blocks\.0\.(\d+)\.", lambda match: f"decoder.levels.0.resnets.{int(match[1]) - 1}."),
        (r"^decoder\.blocks\.(\d+)\.(?:blocks\.)?(\d+)\.", r"decoder.levels.\1.resnets.\2."),
        (r"^decoder\.blocks\.(\d+)\.proj\.", r"decoder.levels.\1.up.conv."),
        (r"\.stack\.0\.", ".norm1."),
        (r"\.stack\.2\.", ".conv1."),
        (r"\.stack\.3\.", ".norm2."),
        (r"\.stack\.5\.", ".conv2."),
        (r"\.(\d+)\.attn_block\.norm\.", r".attention_\1.group_norm."),
        (r"\.(\d+)\.attn_block\.attn\.qkv\.", r".attention_\1.to_qkv."),
        (r"\.(\d+)\.attn_block\.attn\.out\.", r".attention_\1.to_out.0."),
        (r"\.output_norm\.", ".norm_out."),
        (r"\.output_proj\.", ".proj_out."),
    ]
