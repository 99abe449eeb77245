"""The names and the metadata in latent files, which the reader and the writer share."""

from typing import Literal

import msgspec

from halovae.bundle.traits import Positive

FORMAT = 1
SUFFIXES = (".safetensors", ".latent", ".npy", ".pt")

# Keys in a safetensors file. ComfyUI's .latent is one too.
METADATA_KEY = "halovae"
LATENTS_KEY = "latents"
COMFY_LATENTS_KEY = "latent_tensor"
COMFY_MARKER_KEY = "latent_format_version_0"  # an empty tensor, which says that the latents are not scaled

Space = Literal["vae", "diffusion"]


class Provenance(msgspec.Struct, frozen=True):
    """What our own files record, so that a clip comes back at its own length, size and rate."""

    format: int
    space: Space
    family: str
    frames: Positive
    height: Positive
    width: Positive
    rate: tuple[Positive, Positive] | None  # frames per second, as a numerator and a denominator
