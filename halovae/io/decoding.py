"""Decodes a latent file into a media file, chunk by chunk. Any other ranks must follow this one."""

import logging
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from halovae._util.background import write_behind
from halovae._util.files import check_is_no_input
from halovae._util.progress import progress
from halovae.bundle.traits import LatentSpace
from halovae.errors import InputError
from halovae.io.latents import LatentFile, Provenance, Space, comfy, read_latents
from halovae.io.media import WriteOptions, write_clip
from halovae.io.pixels import to_frames
from halovae.runtime.inputs import check_length
from halovae.runtime.tensors import frame_format
from halovae.runtime.vae import VAE, Info

log = logging.getLogger("halovae")

_BFLOAT16_BITS = 8  # of precision
_LATENTS_PER_READ = 4  # frames of a clip, which are enough for the longest chunk, or stills of a batch


def decode_file(
    vae: VAE,
    source: Path,
    out: Path | None,
    space: Space | None = None,
    rate: Fraction | None = None,
    layout: str | None = None,
    options: WriteOptions | None = None,
    **decode_options: Any,
) -> None:
    """Decodes `source` into `out`, or to standard output if that is None.

    `space` is for a file that does not record its own. A `rate` overrides the recorded rate and timestamps.
    `decode_options` go to `vae.decode`.
    """
    check_is_no_input(out, source, None if options is None else options.audio_from)
    file = read_latents(source, vae.info, layout)
    recorded, clip, timestamps = file.stored.provenance, None, None
    if recorded is not None:
        _check_provenance(vae, source, recorded, space)
        space, clip = recorded.space, recorded.clip
        if rate is None and recorded.rate is not None:
            rate, timestamps = Fraction(*recorded.rate), file.stored.timestamps
    elif space is None:
        space = _unrecorded_space(vae.info, source, file)
    if clip is not None and clip.field_order is not None and frame_format(vae.info.traits, "decoder").upscale > 1:
        log.warning("the clip is interlaced, and this decoder's larger frames mix its fields; deinterlace it first")
        clip = replace(clip, field_order=None)
    total = _frames_to_write(vae.info, source, file)
    check_length(vae.info.traits, "decoder", file.shape[2])

    def write(arrays: Iterator[np.ndarray]) -> None:
        write_clip(out, chain.from_iterable(arrays), rate, clip, options or WriteOptions(), timestamps)

    with closing(_frames(vae, _decode(vae, file, space, decode_options), total, recorded)) as frames:
        write_behind(write, frames)


def _check_provenance(vae: VAE, source: Path, recorded: Provenance, space: Space | None) -> None:
    info = vae.info
    if space is not None and space != recorded.space:
        raise InputError(f"{source} records that its latents are in {recorded.space} space; leave out --latent-space")
    if recorded.family != info.family:
        raise InputError(f"{source} was encoded by a VAE of the {recorded.family} family, and this is {info.title}")
    if recorded.checkpoint not in (None, info.checkpoint):
        log.warning(
            "%s was encoded by another checkpoint (%.12s) than this bundle's (%.12s). The result is right only if "
            "the two share a latent space, as a VAE does with its fine-tuned decoder or its half-precision copy",
            source,
            recorded.checkpoint,
            info.checkpoint,
        )
    if recorded.clip is not None and recorded.clip.bits > _BFLOAT16_BITS and vae.dtype == torch.bfloat16:
        log.warning(
            "the clip had %d bits, and this bundle's bfloat16 keeps only %d; export it with another --dtype",
            recorded.clip.bits,
            _BFLOAT16_BITS,
        )


def _unrecorded_space(info: Info, source: Path, file: LatentFile) -> Space:
    """Returns the space of a file that another program wrote."""
    if info.traits.diffusion_channels != info.latent_channels:  # the number of channels tells
        return "diffusion" if file.shape[1] == info.traits.diffusion_channels else "vae"
    if file.stored.is_comfy:
        comfy.require_known_scale(info, "; or, if the file is as the network takes it, give --latent-space vae")
        return comfy.space_of(info)
    if info.traits.space == LatentSpace():  # the two are the same
        return "vae"
    raise InputError(
        f"{source} does not say which space its latents are in; give --latent-space diffusion if a diffusion model or "
        "a pipeline made them, or --latent-space vae if they come straight from an encoder"
    )


def _frames_to_write(info: Info, source: Path, file: LatentFile) -> int:
    batch, _, latent_frames, _, _ = file.shape
    if batch > 1 and latent_frames > 1 and info.time_stride is not None:
        raise InputError(
            f"{source} holds a batch of {batch} clips of {latent_frames} latent frames, and a file takes one clip; "
            "save each on its own, or decode them in Python"
        )
    decoded_frames = batch * info.traits.pixel_frames(latent_frames)
    recorded = file.stored.provenance
    if recorded is None:
        return decoded_frames
    if recorded.frames > decoded_frames:
        raise InputError(f"{source} records {recorded.frames} frames, but its latents make only {decoded_frames}")
    return recorded.frames


def _decode(vae: VAE, file: LatentFile, space: Space, options: dict[str, Any]) -> Iterator[Tensor]:
    """Yields (1, C, T, H, W) pixels. Each still of a batch becomes one frame."""
    _, _, latent_frames, _, _ = file.shape
    are_stills = latent_frames == 1
    latents: Iterable[Tensor] = file.read(_LATENTS_PER_READ if are_stills else 1, _LATENTS_PER_READ)
    if space == "diffusion":
        latents = map(vae.from_diffusion, latents)
    if not are_stills:
        yield from vae.decode_stream(latents, **options)
        return
    for stills in latents:  # a still needs no caches, which only a call that sees the whole clip can know
        yield from vae.decode(stills, **options).split(1)


def _frames(
    vae: VAE, results: Iterator[Tensor], total: int, recorded: Provenance | None
) -> Generator[np.ndarray, None, None]:
    """Yields (T, H, W, colours) arrays, without the frames, rows and columns that encoding added as padding."""
    frame_format(vae.info.traits, "decoder")  # raises before any work, if no media file can hold the result
    height, width = (None, None) if recorded is None else (recorded.height, recorded.width)
    remaining = total
    with progress("decode", total, "frames") as advance:
        for pixels in results:
            if remaining > 0:
                frames = to_frames(vae.info.traits, pixels[0, :, :remaining, :height, :width])
                remaining -= len(frames)
                advance(len(frames))
                yield frames
