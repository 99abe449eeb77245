"""Converts between a VAE's pixels and frames for display, which are RGB or RGBA bytes with the colours last.

Within the runtime, such frames are seen as (B, C, T, H, W) like any other clip. Their memory keeps the colours last.
"""

import math
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from halovae.bundle.traits import PartName, Traits
from halovae.errors import InputError

Output: TypeAlias = Literal["float", "uint8"]

RGB, RGBA = 3, 4
_WHITE = 255


class FrameFormat(NamedTuple):
    """What the channels of a part's pixels hold. An upscaling decoder gives a square block for each position."""

    colours: int
    upscale: int  # the block's side
    mean: tuple[float, ...]  # for each colour: pixels = (colour in [0, 1] - mean) / std
    std: tuple[float, ...]

    def shape_of(self, pixels_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the (B, T, H, W, colours) of the frames that pixels of (B, C, T, H, W) make."""
        batch, _, length, height, width = pixels_shape
        return (batch, length, height * self.upscale, width * self.upscale, self.colours)

    def write_frames(self, pixels: Tensor, frames: Tensor) -> None:
        """Fills `frames` with bytes, or with floats in [0, 1]. It goes channel by channel, to take little memory."""
        side = self.upscale
        for channel, plane in enumerate(pixels.unbind(1)):
            colour, place = divmod(channel, side * side)
            row, column = divmod(place, side)
            levels = plane.to(torch.float32, copy=True).mul_(self.std[colour]).add_(self.mean[colour]).clamp_(0, 1)
            frames[:, :, row::side, column::side, colour] = (
                levels.mul_(_WHITE).round_() if frames.dtype == torch.uint8 else levels
            )

    def as_frames(self, pixels: Tensor) -> Tensor:
        """Returns the pixels as bytes, seen as (B, colours, T, H, W)."""
        frames = pixels.new_empty(self.shape_of(pixels.shape), dtype=torch.uint8)
        self.write_frames(pixels, frames)
        return frames.movedim(-1, 1)

    def write_pixels(self, frames: Tensor, pixels: Tensor) -> None:
        """Fills an encoder's `pixels` from frames of (B, T, H, W, colours): bytes, or floats in [0, 1]."""
        for colour, plane in enumerate(frames.unbind(-1)):
            levels = plane.float().div_(_WHITE) if frames.dtype == torch.uint8 else plane
            pixels[:, colour] = (levels - self.mean[colour]).div_(self.std[colour])


def frame_format(traits: Traits, part: PartName) -> FrameFormat:
    """Raises InputError if the part's pixels are not colours."""
    channels = traits.input_channels(part) if part == "encoder" else traits.output_channels(part)
    for colours in (RGB, RGBA):
        upscale = math.isqrt(channels // colours) if part == "decoder" else 1
        if colours * upscale**2 == channels:
            mean, std = (_for_each_colour(traits, values, colours) for values in (traits.pixel_mean, traits.pixel_std))
            return FrameFormat(colours, upscale, mean, std)
    verb = "encodes" if part == "encoder" else "decodes to"
    raise InputError(f"frames are RGB or RGBA, and this VAE {verb} {channels} channels; use float tensors in Python")


def _for_each_colour(traits: Traits, values: tuple[float, ...], colours: int) -> tuple[float, ...]:
    if len(values) not in (1, colours):
        raise InputError(f"{traits.title} does not define the range of an alpha channel; use float tensors in Python")
    return values * colours if len(values) == 1 else values


def as_returned(clip: Tensor, is_image: bool) -> Tensor:
    """Returns a result of (B, C, T, H, W) with the axes that the caller expects."""
    result = clip[:, :, 0] if is_image else clip
    return result.movedim(1, -1).contiguous() if result.dtype == torch.uint8 else result
