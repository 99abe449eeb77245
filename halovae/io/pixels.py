"""Converts between a media file's RGB frames and a VAE's pixels."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from halovae._util.arithmetic import ceil_div
from halovae.bundle.traits import Traits
from halovae.errors import InputError
from halovae.runtime.facts import Info


def to_pixels(info: Info, frames: list[np.ndarray], block: int = 1) -> Tensor:
    """Returns RGB frames in [0, 1] as the VAE's (1, 3, T, H, W).

    Their edges are repeated up to a size that the VAE takes, and whose latents are whole blocks of `block` x `block`.
    """
    rgb = torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2)
    multiple = info.stride * block
    height, width = rgb.shape[2:]
    padded_height, padded_width = (max(ceil_div(side, multiple) * multiple, info.min_side) for side in (height, width))
    mean, std = _pixel_statistics(info.traits, rgb)
    return functional.pad((rgb - mean) / std, (0, padded_width - width, 0, padded_height - height), "replicate")[None]


def to_frames(traits: Traits, pixels: Tensor) -> np.ndarray:
    """Returns the VAE's (3, T, H, W) as (T, H, W, 3) RGB in [0, 1]."""
    pixels = pixels.float()
    mean, std = _pixel_statistics(traits, pixels)
    return (pixels * std + mean).clamp_(0, 1).permute(1, 2, 3, 0).cpu().numpy()


def _pixel_statistics(traits: Traits, like: Tensor) -> tuple[Tensor, Tensor]:
    if traits.pixel_channels != (3, 3):
        raise InputError(f"media files are RGB, and this VAE has {traits.pixel_channels} pixel channels; use Python")
    mean = like.new_tensor(traits.pixel_mean).view(-1, 1, 1, 1)
    std = like.new_tensor(traits.pixel_std).view(-1, 1, 1, 1)
    return mean, std
