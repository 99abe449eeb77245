"""Converts between a media file's frames, which are RGB or RGBA in [0, 1], and a VAE's pixels."""

import numpy as np
import torch
from torch import Tensor

from halovae._util.arguments import check_type
from halovae._util.quantities import ceil_div
from halovae.bundle.traits import Traits
from halovae.errors import InputError
from halovae.runtime.tensors import RGBA, frame_format
from halovae.runtime.vae import VAE, Info


def check_gets_whole_frames(vae: VAE) -> None:
    """Raises InputError unless this is a VAE whose results can be written to a file."""
    check_type("vae", vae, VAE, "what `halovae.load` returns")
    if vae.rank != 0:
        raise InputError(f"only rank 0 reads and writes files; on rank {vae.rank}, call `follow`")
    if vae.ranks > 1 and vae.gather == "none":
        raise InputError('a file needs whole frames, and gather="none" gives each rank its share; leave it out')


def takes_alpha(traits: Traits) -> bool:
    """Returns whether the encoder takes RGBA frames, and not RGB."""
    return frame_format(traits, "encoder").colours == RGBA


def to_pixels(info: Info, frames: list[np.ndarray], block: int = 1) -> Tensor:
    """Returns (H, W, C) frames as the encoder takes them: (1, C, T, H, W) pixels, or (1, T, H, W, C) if they are bytes.

    Their edges are repeated up to `padded_size`.
    """
    height, width, channels = frames[0].shape
    padded_height, padded_width = padded_size(info, (height, width), block)
    padding = ((0, padded_height - height), (0, padded_width - width), (0, 0))
    if (padded_height, padded_width) != (height, width):
        frames = [np.pad(frame, padding, "edge") for frame in frames]
    if frames[0].dtype == np.uint8:
        return torch.from_numpy(np.stack(frames))[None]
    format = frame_format(info.traits, "encoder")
    pixels = torch.empty((1, channels, len(frames), padded_height, padded_width), dtype=torch.float32)
    for frame, target in zip(frames, pixels.split(1, dim=2), strict=True):  # one at a time, to take little memory
        format.write_pixels(torch.from_numpy(frame)[None, None], target)
    return pixels


def padded_size(info: Info, size: tuple[int, int], block: int) -> tuple[int, int]:
    """Returns the next size that the VAE takes, and whose latents are whole blocks of `block` x `block`."""
    multiple = info.stride * block
    height, width = (max(ceil_div(side, multiple) * multiple, info.min_side) for side in size)
    return height, width


def time_axis(x: Tensor) -> int:
    """Returns which axis of a VAE's input is time."""
    return 1 if x.dtype == torch.uint8 else 2


def to_frames(traits: Traits, pixels: Tensor) -> np.ndarray:
    """Returns the decoder's (C, T, H, W) as frames (T, H, W, colours), at their upscaled size."""
    format = frame_format(traits, "decoder")
    _, length, height, width, colours = format.shape_of((1, *pixels.shape))
    frames = pixels.new_empty((colours, length, height, width), dtype=torch.float32).movedim(0, -1)  # in planes
    format.write_frames(pixels[None], frames[None])
    return frames.cpu().numpy()
