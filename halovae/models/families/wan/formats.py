"""Reads the checkpoints of Wan and Qwen-Image, under the original names or diffusers'."""

import re
from dataclasses import replace
from typing import Any

from torch.nn import functional

from halovae.errors import CheckpointError
from halovae.models.checkpoints.checkpoint import QUANT_CONV_NAMES, Checkpoint
from halovae.models.checkpoints.plain_weights import with_separate_projections
from halovae.models.checkpoints.settings import ConfigKeys, Settings, configure, mirrored
from halovae.models.families.wan.network import WanConfig

# The released VAEs' latent statistics, by channel count. Their single files do not hold them.
# fmt: off
STATISTICS: dict[int, dict[str, tuple[float, ...]]] = {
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
    64: {
        "latents_mean": (
            0.5126, 0.7721, -0.0631, 1.3506, -0.7855, -2.1025, -0.3458, 1.3722, 1.8873, -1.7177, -0.6510,
            0.2732, 0.7562, -0.6163, -1.0277, 3.8363, 2.0210, 0.0472, 0.9320, 2.0087, 2.4954, -0.1391,
            -1.4249, 1.8464, -0.5236, 1.2826, 3.7046, -1.3035, 2.7286, -1.4518, -1.9036, -1.9955, -0.0342,
            -1.0265, -0.7636, 3.0555, 0.0746, -3.0751, -0.1076, 1.7376, -1.0914, -1.9435, -0.2784, -1.3680,
            0.4809, -0.4433, 0.3764, 0.5729, -2.0595, 1.0960, -1.3260, -2.0211, -5.0179, 0.5275, 4.0162,
            1.8505, 0.3026, 1.9373, 1.4937, 0.2632, 0.5547, -1.7121, -0.1562, 0.0304),
        "latents_std": (
            3.2001, 3.2936, 3.4321, 3.0091, 3.1061, 4.0379, 4.0705, 3.7910, 3.0785, 3.6500, 3.9308,
            3.0904, 2.8778, 3.7675, 3.7320, 5.0756, 3.2864, 4.0397, 3.1317, 4.0443, 2.9249, 3.9454,
            3.0988, 4.2489, 3.4896, 3.8513, 3.9323, 3.4719, 3.7498, 4.2830, 3.5694, 4.2467, 3.9037,
            3.2947, 5.0770, 3.5075, 3.2700, 3.4767, 2.8063, 5.1125, 3.5327, 4.7833, 3.1286, 4.1819,
            3.8527, 3.8312, 3.5605, 4.3875, 3.9624, 4.0168, 3.5643, 4.0550, 5.5614, 4.2963, 4.4080,
            3.4959, 3.8747, 3.7608, 3.5735, 3.1490, 3.7662, 3.6746, 3.4563, 3.8161),
    },
}
# fmt: on

RELEASED = {"Wan 2.1": 16, "Qwen-Image": 16, "Wan 2.2": 48, "Qwen-Image 2.1": 64}  # with their latent channels
_KEYS = ConfigKeys(
    aliases={"input_channels": "in_channels"},  # Qwen-Image's name
    # Attention in a level would show in the weights. diffusers clamps the pixels whatever `clip_output` says.
    harmless=("attn_scales", "clip_output", "base_dim", "decoder_base_dim", "dim_mult"),
)


def adapt(checkpoint: Checkpoint) -> tuple[Settings[WanConfig], Checkpoint]:
    if checkpoint.has(r"\w+\.(down|up)(samples|_blocks)\..*to_qkv"):
        raise CheckpointError(f"{checkpoint.name} has attention in its levels (attn_scales), which is not supported")
    is_residual = checkpoint.has(_RESIDUAL_LEVELS[checkpoint.main_part])
    checkpoint = _with_own_names(checkpoint)
    first_filter = f"{checkpoint.main_part}.conv_in.weight"
    has_no_time = checkpoint.has_tensor(first_filter, ndim=4) or checkpoint.size(first_filter, axis=2) == 1
    is_image = is_residual and has_no_time
    measured = _measure(checkpoint)
    measured |= {"is_residual": is_residual, "is_image": is_image}
    stated = {**checkpoint.config, **checkpoint.overrides}  # the released config is older than `input_channels`
    measured["is_qwen_image"] = (
        has_no_time or bool(stated.get("input_channels")) or stated.get("_class_name") == "AutoencoderKLQwenImage"
    )
    # An image model's file has the layers that change time, which never see a clip's first frame.
    checkpoint = checkpoint.without(r".*\.time_conv\.") if is_image else _with_time_axis(checkpoint)
    placeholders = mirrored(measured, {"in_channels": "out_channels", "encoder_widths": "decoder_widths"})
    defaults = dict(placeholders)
    release = "Wan 2.2" if is_residual else "Wan 2.1"
    if measured["z_dim"] == RELEASED["Qwen-Image 2.1" if is_image else release]:
        defaults |= STATISTICS[measured["z_dim"]]

    # Shapes cannot tell 12 colours from 3 in patches of 2x2; the released Wan 2.2 has the latter.
    in_channels = (measured | placeholders)["in_channels"]
    looks_patched = is_residual and in_channels % 4 == 0 and in_channels > 4
    patch_size = _KEYS.stated(checkpoint).get("patch_size", 2 if looks_patched else None)
    defaults["patch_size"] = patch_size
    halves_time = measured["temperal_downsample"]
    measured["scale_factor_temporal"] = 2 ** halves_time.count(True)
    measured["scale_factor_spatial"] = 2 ** len(halves_time)
    if isinstance(patch_size, int):
        measured["scale_factor_spatial"] *= patch_size

    settings = configure(checkpoint, WanConfig, _KEYS, measured=measured, defaults=defaults, unused=placeholders)
    return settings, checkpoint


def _measure(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the fields that shapes settle, and what they make of the widths that diffusers states."""
    measured: dict[str, Any] = {}
    if "encoder" in checkpoint.parts:
        widths = checkpoint.widths("encoder.down_blocks")
        levels = range(len(widths) - 1)
        measured |= {
            "in_channels": checkpoint.size("encoder.conv_in.weight", axis=1),
            "z_dim": checkpoint.size("encoder.conv_out.weight") // 2,
            "encoder_widths": widths,
            "base_dim": widths[0],
            "dim_mult": [width // widths[0] for width in widths],
            "num_res_blocks": checkpoint.count("encoder.down_blocks.0.resnets"),
            "temperal_downsample": [
                checkpoint.has(rf"encoder\.down_blocks\.{level}\.downsampler\.time_conv") for level in levels
            ],
        }
    if "decoder" in checkpoint.parts:
        widths = checkpoint.widths("decoder.up_blocks")
        levels = range(len(widths) - 1)
        measured |= {
            "out_channels": checkpoint.size("decoder.conv_out.weight"),
            "z_dim": checkpoint.size("decoder.conv_in.weight", axis=1),
            "decoder_widths": widths,
            "decoder_base_dim": widths[-1],
            "num_res_blocks": checkpoint.count("decoder.up_blocks.0.resnets") - 1,
            "temperal_downsample": [
                checkpoint.has(rf"decoder\.up_blocks\.{level}\.upsampler\.time_conv") for level in reversed(levels)
            ],
        }
    return measured


# What only Wan 2.2's levels have, under the original names or diffusers'.
_RESIDUAL_LEVELS = {
    "encoder": r"encoder\.(downsamples\.0\.downsamples|down_blocks\.0\.downsampler)\.",
    "decoder": r"decoder\.(upsamples\.0\.upsamples|up_blocks\.0\.upsampler)\.",
}
# From the original code's names to diffusers'.
_ORIGINAL_NAMES = (
    (r"^conv1\.", "quant_conv."),
    (r"^conv2\.", "post_quant_conv."),
    (r"^(\w+coder)\.conv1\.", r"\1.conv_in."),
    (r"\.head\.0\.", ".norm_out."),
    (r"\.head\.2\.", ".conv_out."),
    (r"\.middle\.0\.", ".mid_block.resnets.0."),
    (r"\.middle\.1\.", ".mid_block.attentions.0."),
    (r"\.middle\.2\.", ".mid_block.resnets.1."),
    (r"\.residual\.0\.", ".norm1."),
    (r"\.residual\.2\.", ".conv1."),
    (r"\.residual\.3\.", ".norm2."),
    (r"\.residual\.6\.", ".conv2."),
    (r"\.shortcut\.", ".conv_shortcut."),
    (r"\.(down|up)samples\.(\d+)\.\1samples\.", r".\1_blocks.\2.resnets."),  # Wan 2.2 nests its levels
    (r"\.(down|up)samples\.", r".\1_blocks."),
)
# From diffusers' names to the model's.
_DIFFUSERS_NAMES = (
    (r"\.(down|up)_blocks\.(\d+)\.(resnets\.\d+|upsamplers\.0)\.(?=resample|time_conv)", r".\1_blocks.\2.\1sampler."),
    (r"downsampler\.resample\.1\.", "downsampler.resample."),
    (r"upsampler\.resample\.1\.", "upsampler.resample.conv."),
    (r"\.time_conv\.", ".time_conv.conv."),
    (r"attentions\.0\.norm\.", "attentions.0.group_norm."),
    (r"attentions\.0\.proj\.", "attentions.0.to_out.0."),
    *QUANT_CONV_NAMES,
)


def _with_own_names(checkpoint: Checkpoint) -> Checkpoint:
    checkpoint = checkpoint.renamed(_ORIGINAL_NAMES)
    checkpoint = _with_nested_levels(checkpoint, "encoder.down_blocks")
    checkpoint = _with_nested_levels(checkpoint, "decoder.up_blocks")
    return with_separate_projections(checkpoint.renamed(_DIFFUSERS_NAMES))


def _with_time_axis(checkpoint: Checkpoint) -> Checkpoint:
    """Gives the filters of a 2D copy, such as Qwen2D, weights of zero for the two frames before the current one."""
    tensors = dict(checkpoint.tensors)
    for key, tensor in checkpoint.tensors.items():
        if tensor.ndim == 4 and re.search(r"\.(conv_in|conv_out|conv1|conv2)\.weight$", key):
            tensors[key] = functional.pad(tensor.unsqueeze(2), (0, 0, 0, 0, 2, 0))
    return replace(checkpoint, tensors=tensors)


def _with_nested_levels(checkpoint: Checkpoint, prefix: str) -> Checkpoint:
    """Groups into levels the layers that Wan 2.1 numbers in one flat list, where each level ends in its resampler."""
    numbered_layer = rf"^{re.escape(prefix)}\.(\d+)\."
    matches = [re.match(numbered_layer + "resample", key) for key in checkpoint.tensors]
    resampler_numbers = [int(match[1]) for match in matches if match]
    if not resampler_numbers:  # the levels are nested already
        return checkpoint
    layers_per_level = min(resampler_numbers) + 1

    def nest(match: re.Match[str]) -> str:
        level, index = divmod(int(match[1]), layers_per_level)
        return f"{prefix}.{level}.resnets.{index}."  # _DIFFUSERS_NAMES then takes the resamplers out of `resnets`

    return checkpoint.renamed([(numbered_layer, nest)])
