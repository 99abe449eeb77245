"""What lets a tiny autoencoder's drop-in work in the pipelines of its full VAE."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_tiny import AutoencoderTinyOutput
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from torch import Tensor

from halovae.bundle.traits import FullVAE, Traits
from halovae.errors import InputError
from halovae.runtime.tensors import stated_space


class CertainLatents(DiagonalGaussianDistribution):
    """The posterior of an encoder that has no variance."""

    def __init__(self, latents: Tensor) -> None:
        super().__init__(torch.cat([latents, torch.full_like(latents, -torch.inf)], dim=1), deterministic=True)

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        """Draws nothing, so a pipeline's later noise is what it would be with diffusers' AutoencoderTiny."""
        return self.mean


@dataclass
class TinyOutput(AutoencoderTinyOutput):
    """Also serves the pipelines that take a posterior for granted."""

    @property
    def latent_dist(self) -> CertainLatents:
        return CertainLatents(self.latents)


@dataclass
class PreviewOutput(AutoencoderKLOutput):
    """A full VAE's output, which also has AutoencoderTiny's member."""

    @property
    def latents(self) -> Tensor:
        return self.latent_dist.mode()


def in_other_range(pixels: Tensor, source: Traits | FullVAE, target: Traits | FullVAE) -> Tensor:
    """Returns one VAE's pixels as another has them."""
    if (source.pixel_mean, source.pixel_std) == (target.pixel_mean, target.pixel_std):
        return pixels
    statistics = (source.pixel_mean, source.pixel_std, target.pixel_mean, target.pixel_std)
    mean, std, new_mean, new_std = (pixels.new_tensor(values) for values in statistics)
    return ((pixels.movedim(1, -1) * std + mean - new_mean) / new_std).movedim(-1, 1).contiguous()


def preview_config(traits: Traits) -> dict[str, Any]:
    """Returns the config keys that pipelines read of the full VAE, with the tiny one's own statistics.

    A pipeline then converts its latents just as `from_diffusion` would, which for most is not at all.
    """
    full, space = traits.full_vae, stated_space(traits)
    assert full is not None
    config: dict[str, Any] = {"scaling_factor": space.scale, "shift_factor": space.shift}
    if traits.time_stride is None:
        if full.pack > 1:  # such pipelines normalise the packed latents by a batch norm
            channels = traits.latent_channels * full.pack**2
            config["batch_norm_mean"] = [space.shift] * channels
            config["batch_norm_variance"] = [space.scale**-2] * channels
            config["batch_norm_eps"] = 0.0
        return config | {"latents_mean": None, "latents_std": None}

    if full.shares_vae_space and full.space is None:
        raise InputError(
            f"a pipeline needs the statistics of the full VAE whose own latents this {traits.title} takes; "
            "export it again with a --config (config= in Python) that gives full_vae"
        )
    channels = traits.latent_channels
    halves_time = [2**level >= 8 // traits.time_stride for level in range(3)]
    config |= {
        "z_dim": channels,
        "latents_mean": list(space.mean) * (channels // len(space.mean)),
        "latents_std": list(space.std) * (channels // len(space.std)),
        "scale_factor_spatial": traits.stride,
        "scale_factor_temporal": traits.time_stride,
        "spatial_compression_ratio": traits.stride,
        "temporal_compression_ratio": traits.time_stride,
        # Pipelines count these two to learn the strides.
        "temperal_downsample": halves_time,
        "block_out_channels": [channels] * (1 + int(math.log2(traits.stride))),
        "timestep_conditioning": False,
        "invert_scale_latents": False,
    }
    return config if traits.cycle is None else config | {"clip_length": traits.cycle.frames}
