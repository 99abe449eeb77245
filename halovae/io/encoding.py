"""Encodes a media file into a latent file, chunk by chunk."""

import logging
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from halovae._util.arguments import as_path, converted
from halovae._util.background import read_ahead
from halovae._util.files import check_is_no_input
from halovae._util.progress import progress
from halovae.bundle.traits import Traits
from halovae.errors import InputError, reporting_memory
from halovae.io.clip_format import ClipFormat
from halovae.io.latents import FORMAT, Provenance, Space, comfy, write_latents
from halovae.io.latents.formats import SUFFIXES_WITH_PROVENANCE
from halovae.io.latents.spaces import conversion_for, own_conversion
from halovae.io.media import ClipInfo, in_profile, read_clip
from halovae.io.pixels import check_gets_whole_frames, takes_alpha, time_axis, to_pixels
from halovae.runtime.inputs import check_length
from halovae.runtime.tensors import Posterior, logvar_to_diffusion
from halovae.runtime.vae import VAE, Info

log = logging.getLogger("halovae")

_FRAMES_PER_READ = 16  # enough for the longest chunk
_LARGE_FRAMES_PER_READ = 4  # since they wait in the host's memory as float32
_LARGE_FRAME_PIXELS = 2**21  # just above 1080p
_MOST_FRAMES_HELD = 512  # of a clip that is encoded in one call


@reporting_memory()
def encode_file(
    vae: VAE,
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    latent_space: Space | None = None,
    logvar: bool = False,
    allow_damaged: bool = False,
) -> None:
    """Encodes a video, a picture or a folder of frames, and writes the posterior's mean, as `halovae encode` does.

    With `logvar`, the file gets the log-variance too. Any other ranks must follow this one.
    """
    check_gets_whole_frames(vae)
    source, out = as_path("source", source), as_path("out", out)
    space = None if latent_space is None else converted("latent_space", latent_space, Space)
    logvar, allow_damaged = converted("logvar", logvar, bool), converted("allow_damaged", allow_damaged, bool)
    check_is_no_input(out, source)
    if logvar:
        check_has_variance(vae.info)
    is_for_comfy = out.suffix.lower() == comfy.SUFFIX
    if is_for_comfy:
        space = _space_for_comfy(vae.info, space)

    media, frames = read_clip(source, takes_alpha(vae.info.traits), allow_damaged)
    if media.format.has_sound:
        log.warning("latents hold no sound; to keep it, give `decode` --audio-from %s", source)
    has_provenance = out.suffix.lower() in SUFFIXES_WITH_PROVENANCE
    encoding = Encoding(vae.info, media, frames if has_provenance else in_srgb(media, frames), space, is_for_comfy)
    with progress("encode", media.frames, "frames") as advance:
        pixels = _counted(read_ahead(encoding.pixels()), advance)
        with closing(encoding.run(vae, pixels)) as moments:
            encoding.write(out, moments, logvar)
    if not has_provenance:
        _report_what_is_dropped(media, out)


class Encoding:
    """The three steps from one clip's frames to its latent file. Each may run on a thread of its own."""

    def __init__(
        self, info: Info, media: ClipInfo, frames: Iterator[np.ndarray], space: Space | None, is_packed: bool = False
    ) -> None:
        """With no `space`, the latents stay as the encoder gives them. `is_packed` is as for `conversion_for`."""
        self._info, self._media, self._frames = info, media, frames
        self._space: Space = space or "vae"
        self._conversion = (
            own_conversion(info.traits, "vae") if space is None else conversion_for(info, space, is_packed)
        )
        self._are_stills = info.traits.is_for_stills and info.time_stride is not None and media.rate is None
        self.frames_read = 0
        if not self._are_stills:
            check_length(info.traits, "encoder", media.frames or 0)  # a file's header may not state it

    def pixels(self) -> Iterator[Tensor]:
        """Yields the encoder's input, a few frames at a time."""
        block = self._conversion.block
        is_large = self._media.height * self._media.width > _LARGE_FRAME_PIXELS
        while frames := list(islice(self._frames, _LARGE_FRAMES_PER_READ if is_large else _FRAMES_PER_READ)):
            self.frames_read += len(frames)
            pixels = to_pixels(self._info, frames, block)
            del frames  # or they would be held while the chunk waits
            yield pixels

    def run(self, vae: VAE, chunks: Iterator[Tensor]) -> Generator[Tensor, None, None]:
        """Yields the moments of the chunks, on the host."""
        first = next(chunks)
        chunks, axis = chain([first], chunks), time_axis(first)
        if self._are_stills or first.shape[axis] == 1:  # a still needs no caches, which only a whole call can know
            yield from (vae.encode(still).moments.cpu() for chunk in chunks for still in chunk.split(1, axis))
            return
        traits, limit = self._info.traits, self._info.traits.most_latent_frames("encoder")
        if limit is not None and traits.pixel_frames(limit) <= _MOST_FRAMES_HELD:
            # A stream would reserve the encoder's growing state for the longest clip, and a whole call does for this.
            yield vae.encode(_joined(traits, chunks, axis)).moments.cpu()
            return
        with closing(vae.encode_stream(chunks, device="cpu", pad=True)) as posteriors:
            yield from (posterior.moments for posterior in posteriors)

    def write(self, out: Path, moments: Iterator[Tensor], logvar: bool) -> None:
        write_latents(
            out,
            (self._stored(chunk, logvar) for chunk in moments),
            self._provenance,
            image=self._info.time_stride is None,
            are_stills=self._are_stills,
            has_logvar=logvar,
            timestamps=lambda: self._media.timestamps,
        )

    def _stored(self, moments: Tensor, with_logvar: bool) -> Tensor:
        """Returns the mean in the file's space, and perhaps the log-variance after it."""
        traits, is_normalised = self._info.traits, self._space == "diffusion"
        posterior = Posterior(moments.float(), traits.has_variance)
        mean = self._conversion.from_vae(posterior.mean)
        if not with_logvar:
            return mean
        logvar = logvar_to_diffusion(traits, posterior.logvar) if is_normalised else posterior.logvar
        return torch.cat([mean, logvar], dim=1)

    def _provenance(self) -> Provenance:
        """Returns what the file records, once all frames have been read."""
        media, family, statistics = self._media, self._info.family, self._info.traits.space
        if (full := self._info.traits.full_vae) is not None and self._conversion.normalise is not None:
            statistics = self._conversion.normalise  # these are no longer the tiny autoencoder's own latents
            family = full.families[0] if len(full.families) == 1 else family
        return Provenance(
            format=FORMAT,
            space=self._space,
            family=family,
            frames=self.frames_read,
            height=media.height,
            width=media.width,
            rate=None if media.rate is None else (media.rate.numerator, media.rate.denominator),
            checkpoint=self._info.checkpoint,
            clip=media.format,
            statistics=statistics,
        )


def check_has_variance(info: Info) -> None:
    if not info.traits.has_variance:
        raise InputError(f"the encoder of {info.title} gives no variance; leave out --logvar")


def in_srgb(media: ClipInfo, frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Applies the clip's ICC profile, for a file that cannot record one."""
    profile = media.format.icc_profile
    return frames if profile is None else (in_profile(frame, profile, None) for frame in frames)


def _joined(traits: Traits, chunks: Iterator[Tensor], axis: int) -> Tensor:
    """Returns a whole clip. It stops reading one that is longer than the encoder takes."""
    held = []
    for chunk in chunks:
        held.append(chunk)
        check_length(traits, "encoder", sum(each.shape[axis] for each in held))
    return torch.cat(held, axis)


def _counted(chunks: Iterator[Tensor], advance: Callable[[int], object]) -> Iterator[Tensor]:
    for chunk in chunks:
        advance(chunk.shape[time_axis(chunk)])
        yield chunk


def _space_for_comfy(info: Info, stated: Space | None) -> Space:
    if stated is None:
        comfy.require_known_scale(info)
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
