"""The models that each trainer knows, and what it stores of their latents."""

import hashlib
import math
import os
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from halovae.bundle.traits import LatentSpace, Traits
from halovae.errors import InputError
from halovae.runtime.tensors import Posterior, to_diffusion


class _Vae(NamedTuple):
    title: str
    diffusers_classes: tuple[str, ...]
    latent_channels: int
    stride: int
    space: LatentSpace | None = None  # where only that tells it from another VAE

    def could_be(self, traits: Traits) -> bool:
        shape = (traits.latent_channels, traits.stride, traits.input_channels("encoder"))
        if traits.hosts.diffusers_class not in self.diffusers_classes or shape != (
            self.latent_channels,
            self.stride,
            3,
        ):
            return False
        if self.space is None or traits.space is None:
            return True
        return math.isclose(self.space.scale, traits.space.scale, rel_tol=1e-3)


_SD = _Vae("SD 1.5", ("AutoencoderKL",), 4, 8, LatentSpace(0.18215))
_SDXL = _Vae("SDXL", ("AutoencoderKL",), 4, 8, LatentSpace(0.13025))
_SD3 = _Vae("SD3", ("AutoencoderKL",), 16, 8, LatentSpace(1.5305, 0.0609))
_FLUX = _Vae("FLUX.1", ("AutoencoderKL",), 16, 8, LatentSpace(0.3611, 0.1159))
_FLUX2 = _Vae("FLUX.2", ("AutoencoderKLFlux2",), 32, 8)
_WAN = _Vae("Wan 2.1", ("AutoencoderKLWan",), 16, 8)
_QWEN = _Vae("Qwen-Image", ("AutoencoderKLQwenImage", "AutoencoderKLWan"), 16, 8)  # with no config, it looks like Wan
_HUNYUAN = _Vae("HunyuanVideo 1.5", ("AutoencoderKLHunyuanVideo15",), 32, 16)


class Architecture(NamedTuple):
    name: str  # the trainer's own, which ends its files' names
    vae: _Vae
    is_normalised: bool
    is_sample: bool = False  # and not the mean
    long_name: str = ""  # in musubi's metadata
    has_time_axis: bool = False
    takes_clips: bool = False
    key_has_size: bool = True  # in an .npz of sd-scripts, which can then hold several resolutions
    key_has_frames: bool = True  # in musubi's key
    least_step: int = 16  # the trainer refuses a step between buckets that is no multiple of this

    def latents(self, traits: Traits, moments: Tensor, name: str) -> Tensor:
        """Returns what the trainer stores. A sample is seeded by the item's name, so every run gives the same."""
        posterior = Posterior(moments.float())
        seed = int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:7])
        latents = posterior.sample(torch.Generator().manual_seed(seed)) if self.is_sample else posterior.mean
        if not self.is_normalised:
            return latents
        return to_diffusion(replace(traits, space=self.vae.space or traits.space), latents)


# Of those that share a VAE, the first is the default.
ARCHITECTURES = {
    "musubi": (
        Architecture("wan", _WAN, is_normalised=True, long_name="wan", has_time_axis=True, takes_clips=True),
        Architecture("qi", _QWEN, is_normalised=True, long_name="qwen_image", has_time_axis=True),
        Architecture("kr2", _QWEN, is_normalised=True, long_name="krea2", has_time_axis=True),
        Architecture(
            "hv15", _HUNYUAN, is_normalised=False, long_name="hunyuan_video_1_5", has_time_axis=True, takes_clips=True
        ),
        Architecture("zi", _FLUX, is_normalised=False, long_name="z_image"),
        Architecture("f2d", _FLUX2, is_normalised=True, long_name="flux_2_dev", key_has_frames=False),
        Architecture("f2k4b", _FLUX2, is_normalised=True, long_name="flux_2_klein_4b", key_has_frames=False),
        Architecture("f2k9b", _FLUX2, is_normalised=True, long_name="flux_2_klein_9b", key_has_frames=False),
    ),
    "kohya": (
        Architecture("sd", _SD, is_normalised=False, is_sample=True, key_has_size=False, least_step=64),
        Architecture("sdxl", _SDXL, is_normalised=False, is_sample=True, key_has_size=False, least_step=32),
        Architecture("sd3", _SD3, is_normalised=False, is_sample=True, least_step=8),
        Architecture("flux", _FLUX, is_normalised=True, is_sample=True),
        Architecture("lumina", _FLUX, is_normalised=True, is_sample=True),
        Architecture("anima", _QWEN, is_normalised=True),
    ),
}


def fitting_architectures(format: str, traits: Traits, stated: str | None) -> list[Architecture]:
    """Returns the trainer's architectures that this VAE can be for. The first is the one to use."""
    known = ARCHITECTURES[format]
    fitting = [architecture for architecture in known if architecture.vae.could_be(traits)]
    if not fitting:
        titles = dict.fromkeys(architecture.vae.title for architecture in known)
        raise InputError(
            f"--format {format} is for the VAEs of {', '.join(titles)}, and this {traits.title} of "
            f"{traits.latent_channels} latent channels is none of them; use --format halovae"
        )
    names = ", ".join(architecture.name for architecture in fitting)
    if stated is not None:
        fitting = [architecture for architecture in fitting if architecture.name == stated]
        if not fitting:
            raise InputError(f"--architecture {stated} does not fit this {traits.title}; {format} takes it as {names}")
    elif traits.space is None and fitting[0].vae.space is not None:
        raise InputError(
            f"the checkpoint of this {traits.title} did not state the scale that tells whose it is; "
            f"give --architecture, of which {format} has {names}"
        )
    return fitting
