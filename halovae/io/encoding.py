"""Encodes a media file into a latent file, chunk by chunk. Any other ranks must follow this one."""

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

import numpy as np
from torch import Tensor

from halovae._util.background import read_ahead
from halovae._util.files import check_is_no_input
from halovae._util.progress import progress
from halovae.errors import InputError
from halovae.io.clip_format import ClipFormat
from halovae.io.latents import FORMAT, Provenance, Space, comfy, write_latents
from halovae.io.latents.formats import SUFFIXES_WITH_PROVENANCE
from halovae.io.media import ClipInfo, in_profile, read_clip
from halovae.io.pixels import takes_alpha, to_pixels
from halovae.runtime.inputs import check_length
from halovae.runtime.tensors import Posterior
from halovae.runtime.vae import VAE, Info

log = logging.getLogger("halovae")

_FRAMES_PER_READ = 16  # enough for the longest chunk
_LARGE_FRAMES_PER_READ = 4  # since they wait in the host's memory as float32
_LARGE_FRAME_PIXELS = 2**21  # just above 1080p


def encode_file(vae: VAE, source: Path, out: Path, space: Space | None = None, allow_damaged: bool = False) -> None:
    """Writes the posterior's mean."""
    check_is_no_input(out, source)
    if out.suffix.lower() == comfy.SUFFIX:
        space = _space_for_comfy(vae.info, space)
    info, space = vae.info, space or "vae"
    media, frames = read_clip(source, takes_alpha(info.traits), allow_damaged)
    are_stills = info.traits.is_for_stills and info.time_stride is not None and media.rate is None
    if not are_stills:
        check_length(info.traits, "encoder", media.frames or 0)  # a file's header may not state it
    if media.format.has_sound:
        log.warning("latents hold no sound; to keep it, give `decode` --audio-from %s", source)
    has_provenance, profile = out.suffix.lower() in SUFFIXES_WITH_PROVENANCE, media.format.icc_profile
    if profile is not None and not has_provenance:
        frames = (in_profile(frame, profile, None) for frame in frames)
    frames_read = 0

    def counted(advance: Callable[[int], object]) -> Iterator[Tensor]:
        nonlocal frames_read
        for pixels in read_ahead(_pixels(info, media, frames, space)):
            frames_read += pixels.shape[2]
            advance(pixels.shape[2])
            yield pixels

    def provenance() -> Provenance:
        """Returns what the file records, once all frames have been counted."""
        return Provenance(
            format=FORMAT,
            space=space,
            family=info.family,
            frames=frames_read,
            height=media.height,
            width=media.width,
            rate=None if media.rate is None else (media.rate.numerator, media.rate.denominator),
            checkpoint=info.checkpoint,
            clip=media.format,
        )

    with progress("encode", media.frames, "frames") as advance:
        latents = _latents(vae, counted(advance), space, are_stills)
        with closing(latents):
            image = info.time_stride is None
            write_latents(out, latents, provenance, image, are_stills=are_stills, timestamps=lambda: media.timestamps)
    if not has_provenance:
        _report_what_is_dropped(media, out)


def _space_for_comfy(info: Info, stated: Space | None) -> Space:
    if stated is None:
        comfy.require_known_scale(info, "; or, for the network's own latents, give --latent-space vae")
    expected = comfy.space_of(info)
    if stated is None or stated == expected:
        return expected
    problem = f"ComfyUI takes the latents of this {info.title} in {expected} space; leave out --latent-space {stated}"
    if stated == "diffusion":
        raise InputError(problem)
    log.warning("%s, unless the file is only for halovae", problem)  # any latent file may be in the VAE's space
    return stated


def _report_what_is_dropped(media: ClipInfo, out: Path) -> None:
    clip, plain = media.format, ClipFormat()
    facts = {
        "depth and colour tags": clip.bits > plain.bits or clip.colour is not None,
        "pixel aspect": clip.aspect != plain.aspect,
        "field order": clip.field_order is not None,
        "uneven times": media.timestamps is not None,
    }
    if dropped := [name for name, is_there in facts.items() if is_there]:
        log.warning("%s cannot record the clip's %s; a .safetensors file does", out, ", ".join(dropped))


def _pixels(info: Info, media: ClipInfo, frames: Iterator[np.ndarray], space: Space) -> Iterator[Tensor]:
    """Yields the frames as pixels, a few at a time."""
    block = info.traits.pack if space == "diffusion" else 1
    is_large = media.height * media.width > _LARGE_FRAME_PIXELS
    while some_frames := list(islice(frames, _LARGE_FRAMES_PER_READ if is_large else _FRAMES_PER_READ)):
        yield to_pixels(info, some_frames, block)


def _latents(vae: VAE, chunks: Iterator[Tensor], space: Space, are_stills: bool) -> Generator[Tensor, None, None]:
    first = next(chunks)
    chunks = chain([first], chunks)
    posteriors: Iterator[Posterior]
    if are_stills or first.shape[2] == 1:  # a still needs no caches, which only a call that sees it whole can know
        posteriors = (vae.encode(still) for chunk in chunks for still in chunk.split(1, dim=2))
    else:
        posteriors = vae.encode_stream(chunks)
    for posterior in posteriors:
        yield vae.to_diffusion(posterior.mean.float()) if space == "diffusion" else posterior.mean
