"""The conventions of ComfyUI's .latent, which is a safetensors file that holds what its VAE nodes exchange."""

from halovae.errors import InputError
from halovae.io.latents.formats import Space
from halovae.runtime.vae import Info

SUFFIX = ".latent"
LATENTS_KEY = "latent_tensor"
MARKER_KEY = "latent_format_version_0"  # an empty tensor
SCALE_WITHOUT_MARKER = 0.18215  # the files from before the marker hold their values times this


def space_of(info: Info) -> Space:
    """Returns the space of a VAE's latents in ComfyUI. Some of its VAEs normalise them, and the others do not."""
    traits = info.traits
    hosts = traits.hosts if traits.full_vae is None else traits.full_vae.hosts
    return "diffusion" if hosts.comfy_normalises or traits.stored_pack > 1 else "vae"


def require_known_scale(info: Info, other_remedy: str = "") -> None:
    """Raises InputError if ComfyUI exchanges a full VAE's latents, and this tiny one was not told their scale."""
    full = info.traits.full_vae
    can_convert = full is not None and (full.space is not None or space_of(info) == "diffusion")
    if not info.traits.hosts.comfy_scale_is_known and not can_convert:
        raise InputError(
            f"ComfyUI's latents are the full VAE's, and this {info.title} was exported without their scale; export it "
            f"with a --config that gives full_vae or vae_scale{other_remedy}"
        )


def unfolded_shape(info: Info, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns a shape of (B, C * T, H, W) as (B, C, T, H, W), if ComfyUI folds this VAE's latents so."""
    if not info.traits.hosts.comfy_folds_time or len(shape) != 4 or shape[1] % info.latent_channels != 0:
        return shape
    batch, folded, height, width = shape
    return batch, info.latent_channels, folded // info.latent_channels, height, width
