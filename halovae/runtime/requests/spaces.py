"""Between the VAE's own latents and the normalised ones that its diffusion model works on."""

import torch
from torch import Tensor
from torch.nn import functional

from halovae.bundle.traits import LatentSpace, Traits
from halovae.errors import InputError


def to_diffusion(traits: Traits, latents: Tensor) -> Tensor:
    space = _space(traits, latents, packed=False)
    if any(side % space.pack for side in latents.shape[-2:]):
        raise InputError(f"{traits.title} packs latents in blocks of {space.pack}, found {tuple(latents.shape[-2:])}")
    packed = functional.pixel_unshuffle(latents.movedim(1, -3), space.pack)
    mean, std = _statistics(space, latents)
    return (((packed - mean) / std - space.shift) * space.scale).movedim(-3, 1).to(latents.dtype)


def from_diffusion(traits: Traits, latents: Tensor) -> Tensor:
    space = _space(traits, latents, packed=True)
    mean, std = _statistics(space, latents)
    packed = (latents.movedim(1, -3).to(mean.dtype) / space.scale + space.shift) * std + mean
    return functional.pixel_shuffle(packed, space.pack).movedim(-3, 1).to(latents.dtype)


def _space(traits: Traits, latents: Tensor, packed: bool) -> LatentSpace:
    if traits.space is None:
        raise InputError(
            f"the checkpoint of this {traits.title} did not state its latent scale; "
            "export it again with --config, or from a folder that has its config.json"
        )
    channels = traits.latent_channels * (traits.space.pack**2 if packed else 1)
    if latents.ndim not in (4, 5) or latents.shape[1] != channels:
        raise InputError(f"latents must be (B, {channels}, [T,] H, W) for {traits.title}, found {tuple(latents.shape)}")
    return traits.space


def _statistics(space: LatentSpace, like: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(like.dtype, torch.float32)
    mean, std = (like.new_tensor(values, dtype=dtype).view(-1, 1, 1) for values in (space.mean, space.std))
    return mean, std
