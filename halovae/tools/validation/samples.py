"""The pixels that a validation runs on: generated pictures, or the start of a media file."""

from itertools import islice
from pathlib import Path

from torch import Tensor

from halovae.bundle.traits import Traits
from halovae.io.pixels import takes_alpha, to_pixels
from halovae.models.samples import frames_for_all_scenes, sample_pixels
from halovae.runtime.facts import Info
from halovae.runtime.requests.timeline import pad_frames


def pixels_to_check(info: Info, path: Path | None, size: tuple[int, int] | None, frames: int | None) -> Tensor:
    """Returns (1, C, T, H, W), padded to whole latent frames."""
    traits = info.traits
    latent_frames = _default_latent_frames(traits) if frames is None else traits.latent_frames(frames)
    if path is None:
        return sample_pixels(traits, latent_frames, traits.latent_size(size or _default_size(traits)))
    if frames is None:
        frames = 1 if traits.time_stride is None else traits.pixel_frames(latent_frames)
    pixels = _start_of_file(info, path, size, frames)
    return pad_frames(pixels, traits.pixel_frames(traits.latent_frames(pixels.shape[2])))


def _default_latent_frames(traits: Traits) -> int:
    """Returns enough to run every program, or to join two windows."""
    return frames_for_all_scenes(traits) + (0 if traits.windows is None else traits.windows.latents)


def _default_size(traits: Traits) -> tuple[int, int]:
    height = 128 if traits.tiling is None else traits.tiling.side + 32  # enough to join two tiles
    return height, 96


def _start_of_file(info: Info, path: Path, size: tuple[int, int] | None, frames: int) -> Tensor:
    """Crops each frame about its centre."""
    from halovae.io.media import read_clip  # generated pictures need no media libraries

    media, pictures = read_clip(path, alpha=takes_alpha(info.traits))
    height, width = size or (media.height, media.width)
    top, left = max(media.height - height, 0) // 2, max(media.width - width, 0) // 2
    return to_pixels(info, [picture[top : top + height, left : left + width] for picture in islice(pictures, frames)])
