"""Checks the tensors that callers pass, before any work is done."""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from halovae._util.arguments import wrong_argument
from halovae.bundle.manifest import Manifest
from halovae.bundle.traits import PartName, Traits
from halovae.errors import InputError
from halovae.runtime.planning.division import check_size
from halovae.runtime.requests.frames import frame_format

_INPUT_NAMES = {"encoder": "pixels", "decoder": "latents"}
_INTEGERS_BY_BYTES = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_PRIME = 2**31 - 1


def checked_input(manifest: Manifest, part: PartName, x: object, allow_no_frames: bool = False) -> Tensor:
    """Returns `x` as (B, C, T, H, W), or raises InputError if the part cannot take it. Frames of bytes stay bytes."""
    name = _INPUT_NAMES[part]
    if part == "encoder" and isinstance(x, Tensor) and x.dtype == torch.uint8:
        x = _checked_frames(manifest.traits, x).movedim(-1, 1)
    else:
        x = checked_floats(name, x)
    if x.ndim not in (4, 5):
        raise InputError(f"{name} must be (B, C, T, H, W), or (B, C, H, W) for images; found {tuple(x.shape)}")

    clip = x.detach() if x.ndim == 5 else x.detach().unsqueeze(2)
    batch, channels, frames, rows, columns = clip.shape
    if 0 in (batch, rows, columns) or (frames == 0 and not allow_no_frames):
        raise InputError(f"{name} have an empty axis: {tuple(x.shape)}")
    _check_channels(manifest, part, channels)
    check_size(manifest, part, *manifest.traits.pixel_size(part, (rows, columns)))
    check_length(manifest.traits, part, frames)
    if frames > 0 and clip.is_floating_point():
        _check_values(name, clip, manifest.parts[part].dtype)
    return clip


def check_length(traits: Traits, part: PartName, input_frames: int) -> None:
    """Raises InputError if a clip that has this many frames is longer than the model's growing state allows."""
    most = traits.max_latent_frames
    if most is not None and traits.covered_latent_frames(part, input_frames) > most:
        raise InputError(
            f"a clip of {traits.title} may have {traits.pixel_frames(most)} frames, or {most} latent ones, and "
            f"these {_INPUT_NAMES[part]} have at least {input_frames}; export it with a larger max_latent_frames in "
            "--config (config= in Python)"
        )


def checked_timestep(traits: Traits, timestep: object) -> float | None:
    if timestep is None:
        return 0.0 if traits.takes_timestep else None
    if not traits.takes_timestep:
        raise InputError(f"this {traits.title} takes no timestep; leave it out")
    if not isinstance(timestep, numbers.Real) or not math.isfinite(timestep):
        raise wrong_argument("timestep", "a finite number, such as 0.05", timestep)
    return float(timestep)


def checked_floats(name: str, x: object) -> Tensor:
    """Returns `x` as a tensor that torch can compute with, or raises InputError."""
    if not isinstance(x, Tensor):
        raise InputError(f"{name} must be a torch.Tensor, found {type(x).__name__}")
    if not x.is_floating_point() or x.is_meta or x.layout != torch.strided:
        raise InputError(f"{name} must be dense floating-point values, found {x.dtype} ({x.layout}) on {x.device}")
    is_float8 = x.dtype.itemsize == 1  # torch can do little more with these than convert them
    return x.float() if is_float8 else x


def _checked_frames(traits: Traits, x: Tensor) -> Tensor:
    colours = frame_format(traits, "encoder").colours
    if x.ndim not in (4, 5) or x.shape[-1] != colours or x.is_meta or x.layout != torch.strided:
        raise InputError(
            f"uint8 frames must be dense, and (B, T, H, W, {colours}) or (B, H, W, {colours}); found {tuple(x.shape)}. "
            "Pixels with the channels first must be floating-point values"
        )
    return x


def _check_channels(manifest: Manifest, part: PartName, channels: int) -> None:
    expected = manifest.traits.input_channels(part)
    if channels == expected:
        return
    message = f"this {manifest.traits.title} takes {_INPUT_NAMES[part]} of {expected} channels, found {channels}"
    other_vaes = [title for title, latent_channels in manifest.released.items() if latent_channels == channels]
    if part == "decoder" and other_vaes:
        message += f"; latents of {channels} channels belong to {' or '.join(other_vaes)}"
    raise InputError(message)


def _check_values(name: str, clip: Tensor, dtype: str) -> None:
    low, high = torch.stack(clip.aminmax()).tolist()
    if not (math.isfinite(low) and math.isfinite(high)):
        raise InputError(f"{name} hold NaN or infinity")
    largest = max(-low, high)
    if largest > torch.finfo(getattr(torch, dtype)).max:
        raise InputError(f"{name} reach {largest:g}, which overflows {dtype}")


class CheckedStream:
    """The tensors that a caller passes to a stream, each checked as it is taken and given as (B, C, T, H, W)."""

    def __init__(
        self, manifest: Manifest, part: PartName, tensors: Iterable[Tensor], wait_for_device: Callable[[], None]
    ) -> None:
        """A check waits for the device with no limit, so `wait_for_device`, which has one, comes before it."""
        self._manifest, self._part, self._tensors, self._wait_for_device = manifest, part, tensors, wait_for_device
        self.has_images = False  # the last tensor was (B, C, H, W) for an image model, so the results should be too
        self.needs_gradient: Tensor | None = None  # the latest tensor that does

    def __iter__(self) -> Iterator[Tensor]:
        if isinstance(self._tensors, Tensor):
            raise InputError("a stream is an iterable of chunks, not one tensor; pass `tensor.split(n, dim=2)`")
        try:
            tensors = iter(self._tensors)
        except TypeError as error:
            raise wrong_argument("chunks", "an iterable of tensors", self._tensors) from error
        first_shape, starts_with_bytes, length = None, False, 0
        for tensor in tensors:
            self._wait_for_device()
            frames = checked_input(self._manifest, self._part, tensor, allow_no_frames=True)
            shape = (len(frames), *frames.shape[3:])
            if first_shape is None:
                first_shape, starts_with_bytes = shape, frames.dtype == torch.uint8
            if (frames.dtype == torch.uint8) != starts_with_bytes:
                raise InputError("a stream's tensors must all be uint8 frames, or all be floating-point pixels")
            if shape != first_shape:
                raise InputError(f"a stream's (batch, height, width) must stay {first_shape}, found {shape}")
            length += frames.shape[2]
            check_length(self._manifest.traits, self._part, length)
            self.has_images = tensor.ndim == 4 and self._manifest.traits.time_stride is None
            if tensor.requires_grad:
                self.needs_gradient = tensor
            yield frames


def latent_size_of(traits: Traits, part: PartName, x: Tensor) -> tuple[int, int]:
    """Returns the latent rows and columns of a part's input."""
    scale = traits.input_scale(part)
    return x.shape[-2] // scale, x.shape[-1] // scale


def checksum(chunk: Tensor) -> Tensor:
    """Hashes the sums of the values' bit patterns along rows and columns, on the chunk's device, into 31 bits.

    It is all integer arithmetic, which is the same on every device.
    """
    bits = chunk.view(_INTEGERS_BY_BYTES[chunk.dtype.itemsize])
    sums = torch.cat([bits.sum(axis, dtype=torch.int64).flatten() for axis in (-1, -2)])
    places = torch.arange(1, len(sums) + 1, device=chunk.device)
    weights = (places * places % _PRIME) * places % _PRIME  # not linear in the place, so that swaps do not cancel
    return (sums % _PRIME * weights % _PRIME).sum() % _PRIME
