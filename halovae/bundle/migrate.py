"""Brings the JSON of older bundles up to date as it is read, so that no other code looks at a format's number.

A key that later formats only added needs no step here, if its field's default says what older bundles do.
"""

from typing import Any

import msgspec

from halovae.bundle.manifest import DTypeName, Manifest, layout_for

# The class that diffusers has for each family. The first entry whose key has a value in the config counts.
_DIFFUSERS_CLASSES = {
    "autoencoder-kl": {"batch_norm_mean": "AutoencoderKLFlux2", "latent_channels": "AutoencoderKL"},
    "wan": {
        "is_image": "AutoencoderKLQwenImage21",
        "input_channels": "AutoencoderKLQwenImage",
        "z_dim": "AutoencoderKLWan",
    },
    "ltx": {"timestep_conditioning": "AutoencoderKLLTXVideo", "latent_channels": "AutoencoderKLLTX2Video"},
    "hunyuan-video-1.5": {"latent_channels": "AutoencoderKLHunyuanVideo15"},
    "taesd": {"latent_channels": "AutoencoderTiny"},
    "minimax-h3": {"latent_channels": "AutoencoderKLMiniMaxH3"},
}


def migrate_manifest(content: dict[str, Any]) -> None:
    """Updates a manifest in place. Its `format` stays as it was stored, for `halovae inspect` to show."""
    if content.get("format") == 1:
        _from_format_1(content)
    _add_hosts(content)
    _add_is_for_stills(content)
    if content.get("format") in (1, 2):
        _count_halo_lines(content)


def migrate_build(content: dict[str, Any], manifest: Manifest) -> None:
    """Updates a build's record in place. One of format 1 states no axis, and is taken to have its bundle's."""
    content.setdefault("axis", manifest.axis)


def _from_format_1(content: dict[str, Any]) -> None:
    """Format 1 has only standard operators, states no layout, and keeps a model's tiles among its windows."""
    content["is_fused"] = False
    content["layout"] = layout_for(msgspec.convert(content.get("dtype"), DTypeName))
    match content:
        case {"traits": {"windows": {"tile": side, "overlap": overlap}}}:
            content["traits"]["tiling"] = {"side": side, "overlap": overlap}


def _count_halo_lines(content: object) -> None:
    """Formats 1 and 2 say only whether a halo has a line before its band, which is now a number of lines."""
    match content:
        case {"before": bool(has_line), "edge": _} if isinstance(content, dict):
            content["before"] = int(has_line)
        case dict() | list():
            for inner in content.values() if isinstance(content, dict) else content:
                _count_halo_lines(inner)


def _add_hosts(content: dict[str, Any]) -> None:
    """Fills in `traits.hosts`, which older bundles lack, from the family's name and config."""
    match content:
        case {"family": str(family), "config": dict(config), "traits": dict(traits)} if "hosts" not in traits:
            classes = [name for key, name in _DIFFUSERS_CLASSES.get(family, {}).items() if config.get(key)]
            traits["hosts"] = {
                "diffusers_class": classes[0] if classes else None,
                "comfy_normalises": family in ("seedvr2", "minimax-h3", "ltx"),
                "comfy_scale_is_known": bool(config.get("has_vae_scale")) or config.get("vae_scale") != 1,
                "comfy_folds_time": family == "seedvr2",
                "comfy_lacks_causal_mask": family == "hunyuan-video-1.5",
                "comfy_stills_differ": family == "minimax-h3",
                "seedvr": family == "seedvr2",
            }


def _add_is_for_stills(content: dict[str, Any]) -> None:
    """Fills in `traits.is_for_stills`. Only the config that a bundle keeps tells Qwen-Image from Wan 2.1."""
    match content:
        case {"family": "wan", "config": dict(config), "traits": dict(traits)}:
            is_qwen_image = bool(config.get("input_channels")) or config.get("_class_name") == "AutoencoderKLQwenImage"
            traits.setdefault("is_for_stills", is_qwen_image and traits.get("time_stride") is not None)
