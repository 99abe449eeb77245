"""Decodes a latent file into a media file, chunk by chunk. With a group, every rank reads, and rank 0 writes."""

import logging
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from itertools import chain
from pathlib import Path

import numpy as np
from torch import Tensor

from halovae._util.background import write_behind
from halovae._util.progress import progress
from halovae.errors import InputError
from halovae.io.latents import LatentFile, Provenance, Space, read_latents
from halovae.io.media import write_clip
from halovae.io.pixels import to_frames
from halovae.runtime.vae import VAE

log = logging.getLogger("halovae")


def decode_file(vae: VAE, source: Path, out: Path, space: Space | None = None, rate: Fraction | None = None) -> None:
    """`space` and `rate` are for a file that does not record its own. A `rate` also overrides a recorded one."""
    file = read_latents(source)
    recorded = file.provenance
    if recorded is not None:
        _check_provenance(vae, source, recorded, space)
        space = recorded.space
        if rate is None and recorded.rate is not None:
            rate = Fraction(*recorded.rate)
    elif space is None and source.suffix.lower() != ".latent":
        log.warning("%s does not say which space it is in; taking the VAE's own (see --latent-space)", source)

    latents = _latent_frames(vae, source, file)
    if space == "diffusion":
        latents = map(vae.from_diffusion, latents)
    total = _frames_to_write(vae, source, file)

    with closing(_decode(vae, latents, total, recorded)) as decoded:
        if vae.rank == 0:
            write_behind(lambda arrays: write_clip(out, chain.from_iterable(arrays), rate), decoded)
        else:
            for _ in decoded:  # this rank writes nothing, but must do its share of every chunk
                pass


def _check_provenance(vae: VAE, source: Path, recorded: Provenance, space: Space | None) -> None:
    if space is not None and space != recorded.space:
        raise InputError(f"{source} records that its latents are in {recorded.space} space; leave out --latent-space")
    if recorded.family != vae.info.family:
        raise InputError(f"{source} was encoded by a VAE of the {recorded.family} family, and this is {vae.info.title}")


def _latent_frames(vae: VAE, source: Path, file: LatentFile) -> Iterator[Tensor]:
    if vae.info.time_stride is None:  # each image of a batch becomes one frame
        return (image for images in file for image in images.split(1))
    batch = file.shape[0]
    if batch != 1:
        raise InputError(f"{source} holds a batch of {batch} clips, and a file takes one; decode it in Python")
    return iter(file)


def _frames_to_write(vae: VAE, source: Path, file: LatentFile) -> int:
    batch, _, latent_frames, _, _ = file.shape
    decoded_frames = batch * vae.info.traits.pixel_frames(latent_frames)
    if file.provenance is None:
        return decoded_frames
    if file.provenance.frames > decoded_frames:
        raise InputError(
            f"{source} records {file.provenance.frames} frames, but its latents make only {decoded_frames}"
        )
    return file.provenance.frames


def _decode(
    vae: VAE, latents: Iterator[Tensor], total: int, recorded: Provenance | None
) -> Generator[np.ndarray, None, None]:
    """Yields (T, H, W, 3) arrays, without the frames, rows and columns that encoding added as padding."""
    height, width = (None, None) if recorded is None else (recorded.height, recorded.width)
    remaining = total
    with progress("decode", total, "frames") as advance:
        # A still needs no caches, which only a call that sees the whole clip can know.
        results: Iterable[Tensor] = [vae.decode(next(latents))] if total == 1 else vae.decode_stream(latents)
        for pixels in results:
            if pixels is not None and remaining > 0:
                frames = to_frames(vae.info.traits, pixels[0, :, :remaining, :height, :width])
                remaining -= len(frames)
                advance(len(frames))
                yield frames
