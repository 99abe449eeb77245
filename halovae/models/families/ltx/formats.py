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
    has_diffusion_decoder = checkpoint.has(_DIFFUSION_DECODER)
    checkpoint = without_diffusion_decoder(checkpoint)
    if _is_early_version(checkpoint):
        raise CheckpointError(
            f"{checkpoint.name} looks like LTX-Video 0.9.0 or 0.9.1, whose layers differ; 0.9.5 and later are supported"
        )
    checkpoint = _with_own_names(_with_own_settings(checkpoint))
    stated = _KEYS.stated(checkpoint)
    patch_size = stated.get("patch_size") or 4
    measured = _measure(checkpoint, patch_size if isinstance(patch_size, int) else 1)
    measured["has_diffusion_decoder"] = has_diffusion_decoder
    placeholders = mirrored(measured, _COUNTERPARTS)
    # Weights show neither the skips nor the padding. The releases differ in their number of upsamplers.
    is_before_2_3 = (measured | placeholders)["decoder_factors"] == (8, 8, 8)
    defaults = {
        **placeholders,
        "upsample_residual": is_before_2_3,
        "decoder_spatial_padding_mode": "reflect" if is_before_2_3 else "zeros",
    }
    if has_diffusion_decoder:
        defaults["latent_log_var"] = "constant"
    if "decoder_causal" in stated:  # diffusers' class for 0.9.x has no setting for the padding, and takes zeros
        defaults["decoder_spatial_padding_mode"] = "zeros"
    unused = [*placeholders] if has_diffusion_decoder else [*placeholders, "latent_log_var"]
    settings = configure(checkpoint, LTXConfig, _KEYS, measured=measured, defaults=defaults, unused=unused)
    return settings, checkpoint


def without_diffusion_decoder(checkpoint: Checkpoint) -> Checkpoint:
    """Leaves the encoder of LTX-2.5's default file, whose decoder is a transformer that denoises pixels."""
    return checkpoint.without(r"decoder\.") if checkpoint.has(_DIFFUSION_DECODER) else checkpoint


def _is_early_version(checkpoint: Checkpoint) -> bool:
    """Returns whether it is 0.9.0 or 0.9.1. They add noise, or change width in a decoder of three upsamplers."""
    if checkpoint.has(r".*\.per_channel_scale\d|encoder\..*\.conv_shortcut\."):
        return True
    upsamplers = [key for key in checkpoint.tensors if re.fullmatch(_UPSAMPLER_WEIGHT, key)]
    return checkpoint.has(r"decoder\..*\.conv_shortcut\.") and len(upsamplers) == 3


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
        if checkpoint.has(r"decoder\..*\.conv_shortcut\."):
            measured["upsampler_widths"] = tuple(checkpoint.size(key, axis=1) for key in convs)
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
        "latent_log_var": ("uniform", "constant"),
    },
    harmless=(
        *("block_out_channels", "decoder_block_out_channels", "layers_per_block", "decoder_layers_per_block"),
        *("spatio_temporal_scaling", "decoder_spatio_temporal_scaling", "down_block_types", "resnet_norm_eps"),
        *("downsample_type", "upsample_type", "upsample_factor"),
        *("spatial_compression_ratio", "temporal_compression_ratio"),
    ),
)
_DIFFUSION_DECODER = r"decoder\.conv_in_x_t\."
_UPSAMPLER_WEIGHT = r"decoder\.up_blocks\.\d+\.(upsamplers\.0\.)?conv\.conv\.weight"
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
    if not isinstance(original, Mapping):
        return checkpoint
    if isinstance(encoder := original.get("encoder"), Mapping):  # beside a diffusion decoder, each part has a config
        config = {key: encoder[key] for key in _SHARED_KEYS if key in encoder}
        config["encoder_spatial_padding_mode"] = encoder.get("spatial_padding_mode", "zeros")
        return replace(checkpoint, config=config)
    if "decoder_blocks" not in original:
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
        part, blocks, number = match[1], match[2], int(match[3])
        runs = [n for n in checkpoint.numbers(f"{part}.{blocks}") if checkpoint.has(rf"{part}\.{blocks}\.{n}\.res_")]
        runs_before = sum(run < number for run in runs)
        if number in runs:
            return f"{part}.levels.{runs_before}."
        if part == "encoder":
            return f"encoder.levels.{runs_before - 1}.downsamplers.0."
        is_resnet = checkpoint.has(rf"decoder\.{blocks}\.{number}\.conv1\.")
        return f"decoder.levels.{runs_before}.upsamplers.{'conv_in' if is_resnet else 0}."

    if checkpoint.has(r".*\.res_blocks\."):
        rules: list[tuple[str, Any]] = [
            (r"^(\w+coder)\.((?:down|up)_blocks)\.(\d+)\.", original_level),
            (r"\.norm3\.norm\.", ".norm3."),
            (r"\.res_blocks\.", ".resnets."),
            (r"^decoder\.last_", "decoder."),
        ]
    else:
        rules = [
            (r"^encoder\.mid_block\.", f"encoder.levels.{checkpoint.count('encoder.down_blocks')}."),
            (r"^encoder\.down_blocks\.", "encoder.levels."),
            (r"^decoder\.mid_block\.", "decoder.levels.0."),
            (r"^decoder\.up_blocks\.(\d+)\.", lambda match: f"decoder.levels.{int(match[1]) + 1}."),
            (r"^(decoder\.levels\.\d+)\.conv_in\.", r"\1.upsamplers.conv_in."),
        ]
    return checkpoint.renamed([*rules, INNER_CONV_NAME, (r"\.timestep_embedder\.", ".")])
