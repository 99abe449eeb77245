"""Encodes a media file into a latent file, chunk by chunk. Any other ranks must follow this one."""

import logging
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

from torch import Tensor

from halovae._util.background import read_ahead
from halovae._util.files import check_is_no_input
from halovae._util.progress import progress
from halovae.errors import InputError
from halovae.io.clip_format import ClipFormat
from halovae.io.latents import FORMAT, Provenance, Space, comfy, write_latents
from halovae.io.latents.formats import SUFFIXES_WITH_PROVENANCE
from halovae.io.media import read_clip
from halovae.io.pixels import takes_alpha, to_pixels
from halovae.runtime.inputs import check_length
from halovae.runtime.tensors import Posterior
from halovae.runtime.vae import VAE, Info

log = logging.getLogger("halovae")

_FRAMES_PER_READ = 16  # enough for the longest chunk
_LARGE_FRAMES_PER_READ = 4  # since they wait in the host's memory as float32
_LARGE_FRAME_PIXELS = 2**21  # just above 1080p


def encode_file(vae: VAE, source: Path, out: Path, space: Space | None = None) -> None:
    """Writes the posterior's mean."""
    check_is_no_input(out, source)
    if out.suffix.lower() == comfy.SUFFIX:
        space = _space_for_comfy(vae.info, space)
    encoding = _Encoding(vae, source, space or "vae")
    check_length(vae.info.traits, "encoder", encoding.media.frames or 0)  # a file's header may not state it
    _report_what_is_dropped(source, encoding.media.format, out)
    with closing(encoding.latents()) as latents:
        write_latents(out, latents, encoding.provenance, image=vae.info.time_stride is None)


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


def _report_what_is_dropped(source: Path, clip: ClipFormat, out: Path) -> None:
    if clip.has_sound:
        log.warning("latents hold no sound; to keep it, give `decode` --audio-from %s", source)
    is_deep = clip.bits > ClipFormat().bits
    if (is_deep or clip.colour is not None) and out.suffix.lower() not in SUFFIXES_WITH_PROVENANCE:
        log.warning("%s cannot record the clip's depth and colour tags; a .safetensors file does", out)


class _Encoding:
    def __init__(self, vae: VAE, source: Path, space: Space) -> None:
        self._vae, self._space = vae, space
        self.media, self._frames = read_clip(source, alpha=takes_alpha(vae.info.traits))
        self._frames_read = 0

    def latents(self) -> Generator[Tensor, None, None]:
        for posterior in self._posteriors():
            if self._space == "diffusion":
                yield self._vae.to_diffusion(posterior.mean.float())
            else:
                yield posterior.mean

    def provenance(self) -> Provenance:
        """Returns what the file records. Call it after the last latents, since a header may not count the frames."""
        media, info = self.media, self._vae.info
        return Provenance(
            format=FORMAT,
            space=self._space,
            family=info.family,
            frames=self._frames_read,
            height=media.height,
            width=media.width,
            rate=None if media.rate is None else (media.rate.numerator, media.rate.denominator),
            checkpoint=info.checkpoint,
            clip=media.format,
        )

    def _posteriors(self) -> Iterator[Posterior]:
        with progress("encode", self.media.frames, "frames") as advance:

            def counted(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
                for pixels in tensors:
                    self._frames_read += pixels.shape[2]
                    advance(pixels.shape[2])
                    yield pixels

            tensors = counted(read_ahead(self._pixels()))
            first = next(tensors)
            if first.shape[2] > 1:
                yield from self._vae.encode_stream(chain([first], tensors))
            else:  # a still needs no caches, which only a call that sees the whole clip can know
                yield self._vae.encode(first)

    def _pixels(self) -> Iterator[Tensor]:
        block = self._vae.info.traits.pack if self._space == "diffusion" else 1
        is_large = self.media.height * self.media.width > _LARGE_FRAME_PIXELS
        while frames := list(islice(self._frames, _LARGE_FRAMES_PER_READ if is_large else _FRAMES_PER_READ)):
            yield to_pixels(self._vae.info, frames, block)
