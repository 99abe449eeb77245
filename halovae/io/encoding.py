"""Encoding and decoding files, chunk by chunk. With a group, every rank reads the input and rank 0 writes."""

import logging
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from halovae._util.background import read_ahead, write_behind
from halovae._util.progress import progress
from halovae.bundle.manifest import Manifest
from halovae.bundle.traits import Traits
from halovae.errors import InputError
from halovae.io.latents import FORMAT, Provenance, Space, read_latents, write_latents
from halovae.io.media import read_clip, write_clip
from halovae.runtime.vae import VAE

log = logging.getLogger("halovae")


def _pixel_statistics(traits: Traits, like: Tensor) -> tuple[Tensor, Tensor]:
    if traits.pixel_channels != (3, 3):
        raise InputError(f"media files are RGB, and this VAE has {traits.pixel_channels} pixel channels; use Python")
    mean, std = (like.new_tensor(values).view(-1, 1, 1, 1) for values in (traits.pixel_mean, traits.pixel_std))
    return mean, std


def to_pixels(manifest: Manifest, frames: list[np.ndarray], block: int = 1) -> Tensor:
    """RGB frames in [0, 1] as the VAE's (1, 3, T, H, W), their edges repeated up to a size that it takes."""
    clip = torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2)
    stride, least = manifest.traits.stride, max(part.min_side for part in manifest.parts.values())
    rows, columns = (max(-side % (stride * block), least * stride - side) for side in clip.shape[2:])
    mean, std = _pixel_statistics(manifest.traits, clip)
    return functional.pad((clip - mean) / std, (0, columns, 0, rows), "replicate")[None]


def to_frames(traits: Traits, pixels: Tensor) -> np.ndarray:
    """The VAE's (3, T, H, W) as (T, H, W, 3) RGB in [0, 1]."""
    pixels = pixels.float()
    mean, std = _pixel_statistics(traits, pixels)
    return (pixels * std + mean).clamp_(0, 1).permute(1, 2, 3, 0).cpu().numpy()


def encode_file(vae: VAE, source: Path, out: Path, space: Space | None = None) -> None:
    """Write the posterior's mean."""
    manifest, space = vae._manifest, space or "vae"
    if space == "diffusion" and out.suffix.lower() == ".latent":
        raise InputError("ComfyUI's .latent files hold the VAE's own latents; leave out --latent-space diffusion")
    block = manifest.traits.space.pack if space == "diffusion" and manifest.traits.space else 1
    info, frames = read_clip(source)
    count = 0

    def provenance() -> Provenance:
        rate = None if info.rate is None else (info.rate.numerator, info.rate.denominator)
        return Provenance(FORMAT, space, manifest.family, count, info.height, info.width, rate)

    def latents() -> Generator[Tensor, None, None]:
        with progress("encode", info.frames, "frames") as advance:

            def counted(chunk: Tensor) -> Tensor:
                nonlocal count
                count += chunk.shape[2]
                advance(chunk.shape[2])
                return chunk

            batches = iter(lambda: list(islice(frames, 4)), [])
            chunks = map(counted, read_ahead(to_pixels(manifest, batch, block) for batch in batches))
            first = next(chunks)
            # A still needs no caches, which only a call that sees the whole clip can know.
            posteriors = [vae.encode(first)] if first.shape[2] == 1 else vae.encode_stream(chain([first], chunks))
            for posterior in filter(None, posteriors):
                yield vae.to_diffusion(posterior.mean.float()) if space == "diffusion" else posterior.mean

    with closing(latents()) as stream:
        if vae._link.rank == 0:
            write_latents(out, stream, provenance, image=manifest.traits.time_stride is None)
        else:
            deque(stream, maxlen=0)


def decode_file(vae: VAE, source: Path, out: Path, space: Space | None = None, rate: Fraction | None = None) -> None:
    manifest, traits = vae._manifest, vae._manifest.traits
    file = read_latents(source)
    known = file.provenance
    if known is not None and space not in (None, known.space):
        raise InputError(f"{source} records that its latents are in {known.space} space; leave out --latent-space")
    if known is not None and known.family != manifest.family:
        raise InputError(f"{source} was encoded by a VAE of the {known.family} family, and this is {traits.title}")
    if known is None and space is None and source.suffix.lower() != ".latent":
        log.warning("%s does not say which space it is in; taking the VAE's own (see --latent-space)", source)
    chunks: Iterator[Tensor] = iter(file)
    if traits.time_stride is None:  # a batch of images is a clip
        chunks = (image for chunk in chunks for image in chunk.split(1))
    elif file.shape[0] != 1:
        raise InputError(f"{source} holds a batch of {file.shape[0]} clips, and a file takes one; decode it in Python")
    if (known.space if known else space) == "diffusion":
        chunks = map(vae.from_diffusion, chunks)
    total = traits.pixel_frames(file.shape[2]) * file.shape[0]
    if known is not None and known.frames > total:
        raise InputError(f"{source} records {known.frames} frames, but its latents make only {total}")
    total, height, width = (known.frames, known.height, known.width) if known else (total, None, None)
    rate = rate or (Fraction(*known.rate) if known and known.rate else None)

    def pictures() -> Generator[np.ndarray, None, None]:
        left = total
        with progress("decode", total, "frames") as advance:
            for pixels in [vae.decode(next(chunks))] if total == 1 else vae.decode_stream(chunks):
                if pixels is not None and left:
                    kept = to_frames(traits, pixels[0, :, :left, :height, :width])
                    left -= len(kept)
                    advance(len(kept))
                    yield kept

    with closing(pictures()) as stream:
        if vae._link.rank == 0:
            write_behind(lambda batches: write_clip(out, chain.from_iterable(batches), rate), stream)
        else:
            deque(stream, maxlen=0)
