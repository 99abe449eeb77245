"""The conventions of ComfyUI's .latent, which is a safetensors file that holds what its VAE nodes exchange."""

from halovae.io.latents.formats import Space
from halovae.runtime.facts import Info

SUFFIX = ".latent"
LATENTS_KEY = "latent_tensor"
MARKER_KEY = "latent_format_version_0"  # an empty tensor
SCALE_WITHOUT_MARKER = 0.18215  # the files from before the marker hold their values times this

_NORMALISING_FAMILIES = ("seedvr2", "minimax-h3", "ltx")


def space_of(info: Info) -> Space:
    """Returns the space of a VAE's latents in ComfyUI. Some of its VAEs normalise them, and the others do not."""
    is_flux2 = info.traits.pack > 1
    return "diffusion" if is_flux2 or info.family in _NORMALISING_FAMILIES else "vae"


def unfolded_shape(info: Info, shape: tuple[int, ...]) -> tuple[int, ...]:
    """SeedVR2's latents may be stored as (B, C * T, H, W). Returns that as (B, C, T, H, W), and others as they are."""
    if info.family != "seedvr2" or len(shape) != 4 or shape[1] % info.latent_channels != 0:
        return shape
    batch, folded, height, width = shape
    return batch, info.latent_channels, folded // info.latent_channels, height, width
