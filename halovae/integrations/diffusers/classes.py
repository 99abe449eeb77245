"""`halovae.as_diffusers`. A drop-in gets the class of the VAE that it replaces, since pipelines branch on it."""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar, cast

import diffusers

from halovae.errors import InputError
from halovae.integrations.diffusers.drop_in import LTX2VAE, LTXVAE, DiffusersVAE, HunyuanVAE, PlainAutoencoder, TinyVAE
from halovae.integrations.hosted import HostedVAE
from halovae.runtime.facts import Info
from halovae.runtime.vae import VAE

Kind = TypeVar("Kind", bound=type)

# For a bundle that does not name its class. The first entry whose key has a value in the config counts.
_CLASS_NAMES = {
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
# For the families whose classes have calls of their own.
_DROP_INS: dict[str, type[DiffusersVAE]] = {"ltx": LTXVAE, "taesd": TinyVAE, "hunyuan-video-1.5": HunyuanVAE}
_SCALE_KEYS = ("scaling_factor", "latents_std", "batch_norm_variance")  # a pipeline reads one of them


def as_diffusers(vae: VAE) -> DiffusersVAE:
    """Returns a drop-in for `pipe.vae`."""
    hosted, config = HostedVAE(vae), vae.info.config
    scale_keys = ("latents_std",) if vae.info.family == "ltx" else _SCALE_KEYS  # LTX's scaling_factor is always 1
    if all(config.get(key) is None for key in scale_keys):
        keys = "scaling_factor" if config.get("scaling_factor", 1) is None else "latents_mean and latents_std"
        raise InputError(
            f"a pipeline needs the latent scale, which the checkpoint of this {vae.info.title} did not state; export "
            f"it again with a --config (config= in Python) that gives {keys}, or use `halovae.accelerate(pipe)`"
        )
    return drop_in_for(hosted, original_class(vae.info), config)


def drop_in_for(hosted: HostedVAE, original: type, config: Mapping[str, Any]) -> DiffusersVAE:
    drop_in = _DROP_INS.get(hosted.vae.info.family, DiffusersVAE)
    if any(kind.__name__ == "AutoencoderKLLTX2Video" for kind in original.__mro__):
        drop_in = LTX2VAE
    return passing_for(drop_in, original)(hosted, config)


def original_class(info: Info) -> type:
    """Returns the class that diffusers has for a bundle's VAE, or a plain one if it has none."""
    by_key = _CLASS_NAMES.get(info.family, {})
    names = [str(info.config.get("_class_name")), *(name for key, name in by_key.items() if info.config.get(key))]
    for name in names:
        if name.startswith("Autoencoder") and hasattr(diffusers, name):
            return getattr(diffusers, name)
    return PlainAutoencoder


class _EqualsOriginal(type):
    """`from_pipe` takes a component only if `type(component) in expected_classes`, which a plain subclass fails."""

    def __eq__(cls, other: object) -> bool:
        _, original = cls.__bases__
        return other is cls or other is original

    __hash__ = type.__hash__  # so tables of classes, such as those of torch.compile, still tell the two apart


@cache
def passing_for(drop_in: Kind, original: type) -> Kind:
    """Returns a subclass of both that has the original's name, and in which the drop-in's members come first."""
    return cast(Kind, _EqualsOriginal(original.__name__, (drop_in, original), {"__module__": drop_in.__module__}))
