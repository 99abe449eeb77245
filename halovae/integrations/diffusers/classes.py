"""Gives a drop-in the class of the VAE that it replaces, since pipelines branch on that class."""

from functools import cache
from typing import TypeVar, cast

import diffusers
from diffusers import ModelMixin

from halovae.runtime.facts import Info

Kind = TypeVar("Kind", bound=type)

# For a bundle that does not name its class. The first entry whose key has a value in the config counts.
_CLASS_NAMES = {
    "autoencoder-kl": {"batch_norm_mean": "AutoencoderKLFlux2", "latent_channels": "AutoencoderKL"},
    "wan": {"input_channels": "AutoencoderKLQwenImage", "z_dim": "AutoencoderKLWan"},
    "minimax-h3": {"latent_channels": "AutoencoderKLMiniMaxH3"},
}


def original_class(info: Info) -> type:
    """Returns the class that diffusers has for a bundle's VAE, or the base of its models if it has none."""
    by_key = _CLASS_NAMES.get(info.family, {})
    names = [str(info.config.get("_class_name")), *(name for key, name in by_key.items() if info.config.get(key))]
    for name in names:
        if name.startswith("Autoencoder") and hasattr(diffusers, name):
            return getattr(diffusers, name)
    return ModelMixin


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
