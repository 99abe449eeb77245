"""Encodes a media file into a latent file, chunk by chunk. With a group, every rank reads, and rank 0 writes."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

from torch import Tensor

from halovae._util.background import read_ahead
from halovae._util.progress import progress
from halovae.errors import InputError
from halovae.io.latents import FORMAT, Provenance, Space, write_latents
from halovae.io.media import read_clip
from halovae.io.pixels import to_pixels
from halovae.runtime.requests.posterior import Posterior
from halovae.runtime.vae import VAE

_FRAMES_PER_READ = 4


def encode_file(vae: VAE, source: Path, out: Path, space: Space | None = None) -> None:
    """Writes the posterior's mean."""
    if space == "diffusion" and out.suffix.lower() == ".latent":
        raise InputError("ComfyUI's .latent files hold the VAE's own latents; leave out --latent-space diffusion")
    encoding = _Encoding(vae, source, space or "vae")
    with closing(encoding.latents()) as latents:
        if vae.rank == 0:
            write_latents(out, latents, encoding.provenance, image=vae.info.time_stride is None)
        else:
            for _ in latents:  # this rank writes nothing, but must do its share of every chunk
                pass


class _Encoding:
    def __init__(self, vae: VAE, source: Path, space: Space) -> None:
        self._vae, self._space = vae, space
        self._media, self._frames = read_clip(source)
        self._frames_read = 0

    def latents(self) -> Generator[Tensor, None, None]:
        for posterior in self._posteriors():
            if self._space == "diffusion":
                yield self._vae.to_diffusion(posterior.mean.float())
            else:
                yield posterior.mean

    def provenance(self) -> Provenance:
        """Call it after the last latents: a file's header may not state its number of frames."""
        media = self._media
        rate = None if media.rate is None else (media.rate.numerator, media.rate.denominator)
        return Provenance(
            FORMAT, self._space, self._vae.info.family, self._frames_read, media.height, media.width, rate
        )

    def _posteriors(self) -> Iterator[Posterior]:
        with progress("encode", self._media.frames, "frames") as advance:

            def counted(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
                for pixels in tensors:
                    self._frames_read += pixels.shape[2]
                    advance(pixels.shape[2])
                    yield pixels

            tensors = counted(read_ahead(self._pixels()))
            first = next(tensors)
            if first.shape[2] > 1:
                yield from self._vae.encode_stream(chain([first], tensors))
                return
            # A still needs no caches, which only a call that sees the whole clip can know.
            posterior = self._vae.encode(first)
            if posterior is not None:
                yield posterior

    def _pixels(self) -> Iterator[Tensor]:
        latent_space = self._vae.info.traits.space
        block = latent_space.pack if self._space == "diffusion" and latent_space is not None else 1
        while frames := list(islice(self._frames, _FRAMES_PER_READ)):
            yield to_pixels(self._vae.info, frames, block)
