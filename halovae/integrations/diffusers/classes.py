"""`halovae.as_diffusers`. A drop-in gets the class of the VAE that it replaces, since pipelines branch on it."""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar, cast

import diffusers

from halovae.errors import InputError
from halovae.integrations.diffusers.drop_in import (
    H3VAE,
    LTX2VAE,
    LTXVAE,
    DiffusersVAE,
    HunyuanVAE,
    PlainAutoencoder,
    TinyVAE,
)
from halovae.integrations.hosted import HostedVAE
from halovae.runtime.facts import Info
from halovae.runtime.vae import VAE

Kind = TypeVar("Kind", bound=type)

# For the classes that have calls or members of their own.
_DROP_INS: dict[str | None, type[DiffusersVAE]] = {
    "AutoencoderKLHunyuanVideo15": HunyuanVAE,
    "AutoencoderKLLTXVideo": LTXVAE,
    "AutoencoderKLLTX2Video": LTXVAE,
    "AutoencoderKLMiniMaxH3": H3VAE,
    "AutoencoderTiny": TinyVAE,
}


def as_diffusers(vae: VAE) -> DiffusersVAE:
    """Returns a drop-in for `pipe.vae`."""
    hosted, config = HostedVAE(vae), vae.info.config
    drop_in = _DROP_INS.get(hosted.traits.hosts.diffusers_class, DiffusersVAE)
    if all(config.get(key) is None for key in drop_in.scale_keys):
        keys = "scaling_factor" if config.get("scaling_factor", 1) is None else "latents_mean and latents_std"
        raise InputError(
            f"a pipeline needs the latent scale, which the checkpoint of this {vae.info.title} did not state; export "
            f"it again with a --config (config= in Python) that gives {keys}, or use `halovae.accelerate(pipe)`"
        )
    return drop_in_for(hosted, original_class(vae.info), config)


def drop_in_for(hosted: HostedVAE, original: type, config: Mapping[str, Any]) -> DiffusersVAE:
    drop_in = _DROP_INS.get(hosted.traits.hosts.diffusers_class, DiffusersVAE)
    if any(
        kind.__name__ == "AutoencoderKLLTX2Video" for kind in original.__mro__
    ):  # either class can hold these weights
        drop_in = LTX2VAE
    return passing_for(drop_in, original)(hosted, config)


def original_class(info: Info) -> type:
    """Returns the class that diffusers has for a bundle's VAE, or a plain one if it has none."""
    for name in map(str, (info.config.get("_class_name"), info.traits.hosts.diffusers_class)):
        if name.startswith("Autoencoder") and hasattr(diffusers, name):
            return getattr(diffusers, name)
    return PlainAutoencoder


class _EqualsOriginal(type):
    """Makes a class equal to the original's, since `from_pipe` asks if `type(component) in expected_classes`."""

    def __eq__(cls, other: object) -> bool:
        _, original = cls.__bases__
        return other is cls or other is original

    __hash__ = type.__hash__  # so tables of classes, such as those of torch.compile, still tell the two apart


@cache
def passing_for(drop_in: Kind, original: type) -> Kind:
    """Returns a subclass of both that has the original's name, and in which the drop-in's members come first."""
    return cast(Kind, _EqualsOriginal(original.__name__, (drop_in, original), {"__module__": drop_in.__module__}))
