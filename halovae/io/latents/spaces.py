"""Tells which space a file's latents are in, and converts between that and what the VAE at hand takes and gives.

For most VAEs these are its own two spaces. A tiny autoencoder also takes the files of its full VAE, in either of that
one's spaces.
"""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace
from torch import Tensor

from halovae.bundle.traits import FullVAE, LatentSpace, Traits
from halovae.errors import InputError
from halovae.io.latents import comfy
from halovae.io.latents.formats import Provenance, Space
from halovae.io.latents.reader import LatentFile
from halovae.runtime.tensors import from_diffusion, stated_space, to_diffusion
from halovae.runtime.vae import Info

log = logging.getLogger("halovae")

_SAME_SCALE = 1e-2  # relative; a scale may have been saved in bfloat16
_MOST_PADDING = 2  # in latent lines, which `encode` adds to a frame


@dataclass(frozen=True)
class Conversion:
    """The way from stored latents to a VAE's own. Each field that is not None is a step, and they go in this order."""

    traits: Traits
    normalise: LatentSpace | None = None  # from a full VAE's own latents to the diffusion model's
    unpack: LatentSpace | None = None  # which changes no value
    restore: LatentSpace | None = None  # from the diffusion model's latents to this VAE's own

    @property
    def pack(self) -> int:
        """The side of the blocks that the stored latents have in their channels."""
        if self.normalise is not None:
            return 1
        return math.prod(space.pack for space in (self.unpack, self.restore) if space is not None)

    @property
    def block(self) -> int:
        """The number of which the VAE's latent rows and columns must be a multiple."""
        return self.pack if self.normalise is None else self.normalise.pack

    def to_vae(self, stored: Tensor) -> Tensor:
        latents = stored if self.normalise is None else to_diffusion(self._with(self.normalise), stored)
        for space in filter(None, (self.unpack, self.restore)):
            latents = from_diffusion(self._with(space), latents)
        return latents

    def from_vae(self, latents: Tensor) -> Tensor:
        for space in filter(None, (self.restore, self.unpack)):
            latents = to_diffusion(self._with(space), latents)
        return latents if self.normalise is None else from_diffusion(self._with(self.normalise), latents)

    def _with(self, space: LatentSpace) -> Traits:
        return replace(self.traits, space=space)


def own_conversion(traits: Traits, space: Space) -> Conversion:
    """Returns the conversion for latents in one of the VAE's own two spaces."""
    return Conversion(traits, restore=stated_space(traits) if space == "diffusion" else None)


def conversion_for(
    info: Info, space: Space, is_packed: bool = False, recorded: LatentSpace | None = None
) -> Conversion:
    """Returns the conversion for latents that another program or a full VAE exchanges, in that one's `space`.

    `is_packed` and the `recorded` statistics matter only to a tiny autoencoder. The latter go before those that it has.
    """
    traits, full = info.traits, info.traits.full_vae
    if full is None:
        return own_conversion(traits, space)
    if space == "diffusion" and not full.shares_vae_space:
        return Conversion(traits, unpack=LatentSpace(pack=full.pack if is_packed else 1), restore=traits.space)
    if space == "vae" and full.shares_vae_space:
        return Conversion(traits)

    statistics = recorded or full.space
    if statistics is None:
        raise InputError(_unknown_statistics(info, full, space))
    if space == "diffusion":
        return Conversion(traits, restore=statistics)
    return Conversion(traits, normalise=statistics, unpack=LatentSpace(pack=statistics.pack), restore=traits.space)


def comfy_conversion(info: Info) -> Conversion:
    """Returns the conversion for the latents that ComfyUI's nodes exchange."""
    comfy.require_known_scale(info)
    return conversion_for(info, comfy.space_of(info), is_packed=True)


def _unknown_statistics(info: Info, full: FullVAE, space: Space) -> str:
    problem = f"this {info.title} needs its full VAE's statistics to convert latents in {space} space"
    if full.title is None:
        remedy = "its checkpoint did not tell which VAE that is; export it with a --config that gives full_vae"
    else:
        remedy = f"only the checkpoint of {full.title} has them; export it with their latents_mean and latents_std in "
        remedy += "--config"
    other_space = "vae" if space == "diffusion" else "diffusion"
    return f"{problem}, and {remedy}. Latents in {other_space} space need none"


def conversion_of_file(info: Info, source: Path, file: LatentFile, stated: Space | None) -> Conversion:
    """Returns the conversion for a file's latents. `stated` is the space of one that does not record its own."""
    recorded, is_packed = file.stored.provenance, file.shape[1] != info.latent_channels
    if recorded is None:
        return conversion_for(info, stated or _unrecorded_space(info, source, file), is_packed)
    if stated not in (None, recorded.space):
        raise InputError(f"{source} records that its latents are in {recorded.space} space; leave out --latent-space")
    if recorded.family != info.family:
        _check_is_of_the_full_vae(info, source, file, recorded)
        return conversion_for(info, recorded.space, is_packed, recorded.statistics)

    _warn_of_another_checkpoint(info, source, recorded)
    traits = info.traits
    if traits.full_vae is None or (recorded.statistics in (None, traits.space) and not is_packed):
        return own_conversion(traits, recorded.space)
    if recorded.statistics == LatentSpace():  # of a tiny autoencoder that gives the diffusion model's latents
        return conversion_for(info, "diffusion", is_packed)
    return conversion_for(info, recorded.space, is_packed, recorded.statistics)


def _unrecorded_space(info: Info, source: Path, file: LatentFile) -> Space:
    """Returns the space of a file that another program wrote."""
    traits = info.traits
    if traits.stored_pack > 1 and file.shape[1] == traits.latent_channels * traits.stored_pack**2:
        return "diffusion"
    if traits.pack > 1:  # its diffusion model's latents are always packed
        return "vae"
    if file.stored.is_comfy:
        own_space = "vae" if traits.full_vae is None else "diffusion"
        comfy.require_known_scale(
            info, f"; or, if the file is as the network takes it, give --latent-space {own_space}"
        )
        return comfy.space_of(info)
    if traits.full_vae is None and traits.space == LatentSpace():  # the two are the same
        return "vae"
    makers = "a diffusion model or a pipeline"
    encoder = "an encoder"
    if traits.full_vae is not None and not traits.full_vae.shares_vae_space:
        makers, encoder = "a diffusion model, a pipeline or a tiny autoencoder", "the full VAE's encoder"
    raise InputError(
        f"{source} does not say which space its latents are in; give --latent-space diffusion if {makers} made them, "
        f"or --latent-space vae if they come straight from {encoder}"
    )


def _warn_of_another_checkpoint(info: Info, source: Path, recorded: Provenance) -> None:
    if recorded.checkpoint not in (None, info.checkpoint):
        log.warning(
            "%s was encoded by another checkpoint (%.12s) than this bundle's (%.12s). The result is right only if "
            "the two share a latent space, as a VAE does with its fine-tuned decoder or its half-precision copy",
            source,
            recorded.checkpoint,
            info.checkpoint,
        )


def _check_is_of_the_full_vae(info: Info, source: Path, file: LatentFile, recorded: Provenance) -> None:
    """Refuses another family's file, unless its VAE may be the full one of this tiny autoencoder."""
    full = info.traits.full_vae
    found = f"{source} was encoded by a VAE of the {recorded.family} family"
    if full is None:
        raise InputError(f"{found}, and this is {info.title}")
    this = f"this is {info.title}" + ("" if full.title is None else f" for {full.title}")
    if recorded.family not in full.families:
        raise InputError(f"{found}, and {this}")

    _, channels, _, rows, columns = file.shape
    pack = full.pack if recorded.space == "diffusion" else 1
    sides = [lines * pack * info.stride for lines in (rows, columns)]
    padding = (sides[0] - recorded.height, sides[1] - recorded.width)
    fits = all(0 <= pixels < _MOST_PADDING * info.stride for pixels in padding)
    if channels != info.latent_channels * pack**2 or not fits:
        raise InputError(f"{found} with other channels or another stride, and {this}")

    # Of the image VAEs, several have the same shapes and other latents. Their scales tell them apart.
    theirs, ours = recorded.statistics, full.space
    has_siblings = info.time_stride is None and full.pack == 1
    if has_siblings and theirs is not None and ours is not None:
        if not math.isclose(theirs.scale, ours.scale, rel_tol=_SAME_SCALE):
            raise InputError(f"{found} with a latent scale of {theirs.scale:g}, and {this} with {ours.scale:g}")
    elif full.title is None:
        log.warning(
            "%s. This %s does not know its full VAE, so the result is right only if it was trained for that one; "
            "to have that checked, export it with a --config that gives full_vae",
            found,
            info.title,
        )
    elif has_siblings:
        log.warning("%s, and records no scale. The result is right only if that was %s", found, full.title)
