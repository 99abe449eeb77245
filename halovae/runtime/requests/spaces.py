"""Converts between the VAE's own latents and the normalised ones that its diffusion model works on."""

import torch
from torch import Tensor

from halovae.bundle.traits import LatentSpace, Traits
from halovae.errors import InputError
from halovae.runtime.requests.inputs import checked_floats


def to_diffusion(traits: Traits, latents: Tensor) -> Tensor:
    space = _stated_space(traits)
    latents = _checked(traits, latents, traits.latent_channels)
    if any(side % space.pack for side in latents.shape[-2:]):
        raise InputError(f"{traits.title} packs latents in blocks of {space.pack}, found {tuple(latents.shape[-2:])}")
    mean, std = _statistics(space, latents)
    packed = _packed(latents.movedim(1, -3), space.pack)
    normalised = ((packed - mean) / std - space.shift) * space.scale
    return normalised.movedim(-3, 1).to(latents.dtype)


def from_diffusion(traits: Traits, latents: Tensor) -> Tensor:
    space = _stated_space(traits)
    latents = _checked(traits, latents, traits.diffusion_channels)
    mean, std = _statistics(space, latents)
    normalised = latents.movedim(1, -3).to(mean.dtype)
    packed = (normalised / space.scale + space.shift) * std + mean
    return _unpacked(packed, space.pack).movedim(-3, 1).to(latents.dtype)


def _packed(x: Tensor, side: int) -> Tensor:
    """Moves the blocks of (..., C, H, W) into channels, as `pixel_unshuffle` does for only some strides."""
    blocks = x.unflatten(-1, (-1, side)).unflatten(-3, (-1, side))  # (..., C, H, dy, W, dx)
    return blocks.movedim((-3, -1), (-4, -3)).flatten(-5, -3)


def _unpacked(x: Tensor, side: int) -> Tensor:
    blocks = x.unflatten(-3, (-1, side, side)).movedim((-4, -3), (-3, -1))  # (..., C, H, dy, W, dx)
    return blocks.flatten(-2).flatten(-3, -2)


def _stated_space(traits: Traits) -> LatentSpace:
    if traits.space is None:
        raise InputError(
            f"the checkpoint of this {traits.title} did not state its latent scale; "
            "export it again from a folder that has its config.json, or with a --config that gives the scale"
        )
    return traits.space


def _checked(traits: Traits, latents: Tensor, channels: int) -> Tensor:
    latents = checked_floats("latents", latents)
    if latents.ndim not in (4, 5) or latents.shape[1] != channels or 0 in latents.shape[-2:]:
        raise InputError(f"latents must be (B, {channels}, [T,] H, W) for {traits.title}, found {tuple(latents.shape)}")
    return latents


def _statistics(space: LatentSpace, like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean and the deviation as (C, 1, 1), in at least float32."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    mean = like.new_tensor(space.mean, dtype=dtype).view(-1, 1, 1)
    std = like.new_tensor(space.std, dtype=dtype).view(-1, 1, 1)
    return mean, std
