"""Reads the checkpoints of LTX, under the original names or diffusers'."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from halovae.errors import CheckpointError
from halovae.models.checkpoints.checkpoint import INNER_CONV_NAME, Checkpoint
from halovae.models.checkpoints.settings import ConfigKeys, Settings, configure, mirrored
from halovae.models.families.ltx.network import LTXConfig


def adapt(checkpoint: Checkpoint) -> tuple[Settings[LTXConfig], Checkpoint]:
    if checkpoint.has(_EARLY_LAYERS):
        raise CheckpointError(
            f"{checkpoint.name} looks like LTX-Video 0.9.0 or 0.9.1, whose layers differ; 0.9.5 and later are supported"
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
    """Renames keys by level. The original numbers all blocks in one list, and diffusers calls one its `mid_block`."""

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
