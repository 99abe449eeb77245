"""Converts between a media file's frames, which are RGB or RGBA in [0, 1], and a VAE's pixels."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from halovae._util.arithmetic import ceil_div
from halovae.bundle.traits import Traits
from halovae.runtime.facts import Info
from halovae.runtime.requests.frames import RGBA, FrameFormat, frame_format


def takes_alpha(traits: Traits) -> bool:
    """Returns whether the encoder takes RGBA frames, and not RGB."""
    return frame_format(traits, "encoder").colours == RGBA


def to_pixels(info: Info, frames: list[np.ndarray], block: int = 1) -> Tensor:
    """Returns (H, W, C) frames as the VAE's (1, C, T, H, W).

    Their edges are repeated up to a size that the VAE takes, and whose latents are whole blocks of `block` x `block`.
    """
    colours = torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2)
    multiple = info.stride * block
    height, width = colours.shape[2:]
    padded_height, padded_width = (max(ceil_div(side, multiple) * multiple, info.min_side) for side in (height, width))
    mean, std = _pixel_statistics(frame_format(info.traits, "encoder"), colours)
    padding = (0, padded_width - width, 0, padded_height - height)
    return functional.pad((colours - mean) / std, padding, "replicate")[None]


def to_frames(traits: Traits, pixels: Tensor) -> np.ndarray:
    """Returns the decoder's (C, T, H, W) as frames (T, H, W, colours), at their upscaled size."""
    format = frame_format(traits, "decoder")
    frames_first = pixels.float().transpose(0, 1)
    colours = functional.pixel_shuffle(frames_first, format.upscale).transpose(0, 1)
    mean, std = _pixel_statistics(format, colours)
    return (colours * std + mean).clamp_(0, 1).permute(1, 2, 3, 0).cpu().numpy()


def _pixel_statistics(format: FrameFormat, colours: Tensor) -> tuple[Tensor, Tensor]:
    return colours.new_tensor(format.mean).view(-1, 1, 1, 1), colours.new_tensor(format.std).view(-1, 1, 1, 1)
