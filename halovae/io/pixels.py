"""Converts between a media file's frames, which are RGB or RGBA in [0, 1], and a VAE's pixels."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from halovae._util.quantities import ceil_div
from halovae.bundle.traits import Traits
from halovae.runtime.tensors import RGBA, frame_format
from halovae.runtime.vae import Info


def takes_alpha(traits: Traits) -> bool:
    """Returns whether the encoder takes RGBA frames, and not RGB."""
    return frame_format(traits, "encoder").colours == RGBA


def to_pixels(info: Info, frames: list[np.ndarray], block: int = 1) -> Tensor:
    """Returns (H, W, C) frames as the VAE's (1, C, T, H, W).

    Their edges are repeated up to a size that the VAE takes, and whose latents are whole blocks of `block` x `block`.
    """
    colours = torch.from_numpy(np.stack(frames))
    length, height, width, channels = colours.shape
    pixels = colours.new_empty((1, channels, length, height, width))
    frame_format(info.traits, "encoder").write_pixels(colours[None], pixels)
    multiple = info.stride * block
    padded_height, padded_width = (max(ceil_div(side, multiple) * multiple, info.min_side) for side in (height, width))
    return functional.pad(pixels[0], (0, padded_width - width, 0, padded_height - height), "replicate")[None]


def to_frames(traits: Traits, pixels: Tensor) -> np.ndarray:
    """Returns the decoder's (C, T, H, W) as frames (T, H, W, colours), at their upscaled size."""
    format = frame_format(traits, "decoder")
    _, length, height, width, colours = format.shape_of((1, *pixels.shape))
    frames = pixels.new_empty((colours, length, height, width), dtype=torch.float32).movedim(0, -1)  # in planes
    format.write_frames(pixels[None], frames[None])
    return frames.cpu().numpy()
