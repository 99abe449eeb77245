"""The conventions of ComfyUI's .latent, which is a safetensors file that holds what its VAE nodes exchange."""

from halovae.errors import InputError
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


def require_known_scale(info: Info, other_remedy: str = "") -> None:
    """Raises InputError for a tiny autoencoder that was not told how its latents relate to the full VAE's.

    ComfyUI exchanges the full VAE's. Weights cannot tell which VAE that is: TAESD's and TAESDXL's have the same shapes.
    """
    config = info.config
    is_known = config.get("has_vae_scale") or config.get("vae_scale") != 1  # bundles of format 2 have only the latter
    if not is_known:
        raise InputError(
            f"ComfyUI's latents are the full VAE's, and this {info.title} was exported without their scale; export it "
            'with a --config such as {"vae_scale": 0.18215}, which is SD 1.5\'s' + other_remedy
        )


def unfolded_shape(info: Info, shape: tuple[int, ...]) -> tuple[int, ...]:
    """SeedVR2's latents may be stored as (B, C * T, H, W). Returns that as (B, C, T, H, W), and others as they are."""
    if info.family != "seedvr2" or len(shape) != 4 or shape[1] % info.latent_channels != 0:
        return shape
    batch, folded, height, width = shape
    return batch, info.latent_channels, folded // info.latent_channels, height, width
