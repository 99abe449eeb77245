"""Checks of the tensors that callers pass, made before any work."""

import zlib

import torch
from torch import Tensor

from halovae.bundle.manifest import Manifest
from halovae.bundle.traits import PartName
from halovae.errors import InputError

MAX_SIDE = 16384  # pixels


def as_clip(manifest: Manifest, part: PartName, x: object, may_be_empty: bool = False) -> Tensor:
    """`x` as (B, C, T, H, W), if the part can take it."""
    what = "pixels" if part == "encoder" else "latents"
    if not isinstance(x, Tensor):
        raise InputError(f"{what} must be a torch.Tensor, found {type(x).__name__}")
    if not x.is_floating_point() or x.is_meta or x.layout != torch.strided:
        raise InputError(f"{what} must be dense floating-point values, found {x.dtype} ({x.layout}) on {x.device}")
    if x.ndim not in (4, 5):
        raise InputError(f"{what} must be (B, C, T, H, W), or (B, C, H, W) for images; found {tuple(x.shape)}")
    clip = x.detach() if x.ndim == 5 else x.detach().unsqueeze(2)
    batch, channels, frames, *size = clip.shape
    if 0 in (batch, *size) or (frames == 0 and not may_be_empty):
        raise InputError(f"{what} have an empty axis: {tuple(x.shape)}")
    if channels != (expected := manifest.traits.input_channels(part)):
        owners = [name for name, count in manifest.released.items() if count == channels and part == "decoder"]
        hint = f"; latents of {channels} channels belong to {' or '.join(owners)}" if owners else ""
        raise InputError(f"this {manifest.traits.title} takes {what} of {expected} channels, found {channels}{hint}")
    check_size(manifest, part, *(side * manifest.traits.output_scale(part) for side in size))
    if frames:
        low, high = torch.stack(clip.aminmax()).tolist()
        if not abs(low) + abs(high) < float("inf"):
            raise InputError(f"{what} hold NaN or infinity")
        if max(-low, high) > torch.finfo(getattr(torch, manifest.dtype)).max:
            raise InputError(f"{what} reach {max(-low, high):g}, which overflows {manifest.dtype}")
    return clip


def check_size(manifest: Manifest, part: PartName, height: int, width: int) -> None:
    stride = manifest.traits.stride
    least = stride * manifest.parts[part].min_side
    if height % stride or width % stride:
        raise InputError(f"height and width must be multiples of {stride}, found {height}x{width}; pad or crop")
    if not least <= min(height, width) <= max(height, width) <= MAX_SIDE:
        raise InputError(f"{height}x{width} pixels is beyond the limits of {least} to {MAX_SIDE} a side")


def checksum(chunk: Tensor) -> str:
    """Of the sums of the bit patterns along rows and along columns, which no order of summation changes."""
    bits = chunk.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[chunk.dtype.itemsize])
    sums = torch.cat([bits.sum(axis, dtype=torch.int64).flatten() for axis in (-1, -2)])
    return f"{zlib.crc32(sums.cpu().numpy().data):08x}"
