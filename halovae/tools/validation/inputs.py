"""What a validation gives each part: generated pictures or the start of a media file, and then their latents."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from halovae.bundle.traits import PartName
from halovae.errors import InputError
from halovae.io.pixels import takes_alpha, to_pixels
from halovae.models.samples import frames_for_all_scenes, sample_latents, sample_pixels
from halovae.runtime.inputs import latent_size_of
from halovae.runtime.timelines import pad_frames
from halovae.runtime.vae import Info
from halovae.tools.validation.reference import Reference
from halovae.tools.validation.report import Comparison


def compare_parts(
    info: Info,
    compare: Callable[[PartName, Tensor], Comparison],
    eager: Reference,
    device: torch.device,
    pixels: Tensor,
    are_samples: bool,
) -> list[Comparison]:
    """Compares the encoder on `pixels`, and the decoder on their latents."""
    traits, comparisons, moments = info.traits, [], None
    if "encoder" in info.parts:
        comparisons.append(compare("encoder", pixels))
        moments = comparisons[0].result
    if "decoder" in info.parts:
        if moments is None and "encoder" in eager.model.parts:
            moments = eager.run("encoder", pixels, device)
        if are_samples:
            latent_size = latent_size_of(traits, "encoder", pixels)
            latents = sample_latents(traits, traits.latent_frames(pixels.shape[2]), latent_size, moments)
        elif moments is None:
            raise InputError(f"{eager.checkpoint_name} has no encoder to make latents of --input; leave it out")
        else:
            latents = moments[:, : traits.latent_channels]
        comparisons.append(compare("decoder", latents))
    return comparisons


def pixels_to_check(info: Info, path: Path | None, size: tuple[int, int] | None, frames: int | None) -> Tensor:
    """Returns generated pictures or the start of a media file, as (1, C, T, H, W) padded to whole latent frames."""
    traits = info.traits
    # The defaults are enough to run every program, and to join two windows and two tiles.
    enough = traits.frames.with_one_more_window(frames_for_all_scenes(traits))
    latent_frames = enough if frames is None else traits.latent_frames(frames)
    if path is None:
        height = 128 if traits.tiling is None else traits.tiling.side + 32
        return sample_pixels(traits, latent_frames, traits.latent_size(size or (height, 96)))
    if frames is None:
        frames = 1 if traits.time_stride is None else traits.pixel_frames(latent_frames)
    pixels = _start_of_file(info, path, size, frames)
    return pad_frames(pixels, traits.pixel_frames(traits.latent_frames(pixels.shape[2])))


def _start_of_file(info: Info, path: Path, size: tuple[int, int] | None, frames: int) -> Tensor:
    """Returns a media file's first frames as pixels, each cropped about its centre."""
    from halovae.io.media import read_clip  # generated pictures need no media libraries

    media, pictures = read_clip(path, alpha=takes_alpha(info.traits))
    height, width = size or (media.height, media.width)
    top, left = max(media.height - height, 0) // 2, max(media.width - width, 0) // 2
    return to_pixels(info, [picture[top : top + height, left : left + width] for picture in islice(pictures, frames)])
