"""Decodes a latent file into a media file, chunk by chunk."""

import logging
import math
import numbers
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from halovae._util.arguments import as_path, converted, wrong_argument
from halovae._util.background import write_behind
from halovae._util.files import check_is_no_input
from halovae._util.progress import progress
from halovae.errors import InputError, reporting_memory
from halovae.io.clip_format import ClipFormat
from halovae.io.latents import LatentFile, Space, read_latents
from halovae.io.latents.spaces import conversion_of_file
from halovae.io.media import WriteOptions, write_clip
from halovae.io.pixels import check_gets_whole_frames, to_frames
from halovae.runtime.inputs import check_length
from halovae.runtime.tensors import frame_format
from halovae.runtime.vae import VAE, Info

log = logging.getLogger("halovae")

_BFLOAT16_BITS = 8  # of precision
_LATENTS_PER_READ = 4  # frames of a clip, which are enough for the longest chunk, or stills of a batch


@reporting_memory()
def decode_file(
    vae: VAE,
    source: str | os.PathLike[str],
    out: str | os.PathLike[str] | None,
    *,
    latent_space: Space | None = None,
    latent_layout: str | None = None,
    fps: float | Fraction | None = None,
    codec: str | None = None,
    pix_fmt: str | None = None,
    crf: float | None = None,
    audio_from: str | os.PathLike[str] | None = None,
    allow_damaged: bool = False,
    timestep: float | None = None,
) -> None:
    """Decodes a latent file into a video, a picture or a folder of frames, as `halovae decode` does.

    If `out` is None, y4m goes to standard output. Any other ranks must follow this one.
    """
    check_gets_whole_frames(vae)
    source, out = as_path("source", source), None if out is None else as_path("out", out)
    space = None if latent_space is None else converted("latent_space", latent_space, Space)
    options = WriteOptions(
        codec=converted("codec", codec, str | None),
        pixel_format=converted("pix_fmt", pix_fmt, str | None),
        crf=converted("crf", crf, float | None),
        audio_from=None if audio_from is None else as_path("audio_from", audio_from),
        allow_damaged=converted("allow_damaged", allow_damaged, bool),
    )
    check_is_no_input(out, source, options.audio_from)
    decoding = Decoding(vae, source, space, converted("latent_layout", latent_layout, str | None), _as_rate(fps))
    with (
        progress("decode", decoding.length, "frames") as advance,
        closing(decoding.run(vae, decoding.latents(), timestep=timestep)) as results,
    ):
        write_behind(lambda arrays: decoding.write(out, arrays, options), decoding.frames(results, advance))


def _as_rate(fps: Any) -> Fraction | None:
    if fps is None:
        return None
    if not isinstance(fps, numbers.Real) or isinstance(fps, bool) or not 0 < float(fps) < math.inf:
        raise wrong_argument("fps", "a number above 0", fps)
    return Fraction(str(fps))  # as text, 29.97 is exact


class Decoding:
    """The steps from one latent file to its media file. Each may run on a thread of its own."""

    def __init__(self, vae: VAE, source: Path, space: Space | None, layout: str | None, rate: Fraction | None) -> None:
        """`space` is for a file that does not record its own. A `rate` overrides the recorded rate and timestamps."""
        self._traits = traits = vae.info.traits
        self._file = file = read_latents(source, vae.info, layout)
        self._conversion = conversion_of_file(vae.info, source, file, space)
        recorded, clip, timestamps = file.stored.provenance, None, None
        if recorded is not None:
            clip = recorded.clip
            _warn_of_lost_depth(vae, clip)
            if rate is None and recorded.rate is not None:
                rate, timestamps = Fraction(*recorded.rate), file.stored.timestamps
        upscale = frame_format(traits, "decoder").upscale  # raises before any work, if no file can hold the result
        if clip is not None and clip.field_order is not None and upscale > 1:
            log.warning("the clip is interlaced, and this decoder's larger frames mix its fields; deinterlace it first")
            clip = replace(clip, field_order=None)
        self.clip, self._rate, self._timestamps = clip, rate, timestamps
        self._size = (None, None) if recorded is None else (recorded.height, recorded.width)
        self._are_stills = file.shape[2] == 1
        self.length = frames_to_write(vae.info, source, file)
        check_length(traits, "decoder", file.shape[2])

    def latents(self) -> Iterator[Tensor]:
        """Yields the decoder's input, a few frames or stills at a time."""
        for chunk in self._file.read(_LATENTS_PER_READ if self._are_stills else 1, _LATENTS_PER_READ):
            yield self._conversion.to_vae(chunk)

    def run(self, vae: VAE, chunks: Iterator[Tensor], **options: Any) -> Generator[Tensor, None, None]:
        """Yields (1, C, T, H, W) pixels. Each still of a batch becomes one frame. `options` go to `vae.decode`."""
        if not self._are_stills:
            yield from vae.decode_stream(chunks, length=self._file.shape[2], **options)
            return
        for stills in chunks:  # a still needs no caches, which only a call that sees the whole clip can know
            yield from vae.decode(stills, **options).split(1)

    def frames(
        self, results: Iterator[Tensor], advance: Callable[[int], object] = lambda count: None
    ) -> Iterator[np.ndarray]:
        """Yields (T, H, W, colours) arrays, without the frames, rows and columns that encoding added as padding."""
        remaining, (height, width) = self.length, self._size
        for pixels in results:
            if remaining > 0:
                frames = to_frames(self._traits, pixels[0, :, :remaining, :height, :width])
                remaining -= len(frames)
                advance(len(frames))
                yield frames

    def write(self, out: Path | None, arrays: Iterator[np.ndarray], options: WriteOptions) -> None:
        write_clip(out, chain.from_iterable(arrays), self._rate, self.clip, options, self._timestamps)


def _warn_of_lost_depth(vae: VAE, clip: ClipFormat | None) -> None:
    if clip is not None and clip.bits > _BFLOAT16_BITS and vae.dtype == torch.bfloat16:
        log.warning(
            "the clip had %d bits, and this bundle's bfloat16 keeps only %d; export it with another --dtype",
            clip.bits,
            _BFLOAT16_BITS,
        )


def frames_to_write(info: Info, source: Path, file: LatentFile) -> int:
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
