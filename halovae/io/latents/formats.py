"""The names and the metadata in latent files, which the reader and the writer share."""

from typing import Literal

import msgspec

from halovae.bundle.traits import LatentSpace, Positive
from halovae.io.clip_format import ClipFormat

FORMAT = 2
SUFFIXES_WITH_PROVENANCE = (".safetensors", ".latent")
SUFFIXES = (*SUFFIXES_WITH_PROVENANCE, ".npy", ".npz", ".pt")

# Keys in a safetensors file.
METADATA_KEY = "halovae"
LATENTS_KEY = "latents"
LOGVAR_KEY = "logvar"
TIMESTAMPS_KEY = "timestamps"

Space = Literal["vae", "diffusion"]


class Provenance(msgspec.Struct, frozen=True):
    """What our own files record, so that a clip comes back as it went in. Older files lack the optional fields."""

    format: int
    space: Space
    family: str
    frames: Positive
    height: Positive
    width: Positive
    rate: tuple[Positive, Positive] | None  # frames per second, as a numerator and a denominator
    checkpoint: str | None = None  # the SHA-256 of the weights that made the latents
    clip: ClipFormat | None = None
    statistics: LatentSpace | None = None  # of the VAE, by which a tiny autoencoder can convert its latents
