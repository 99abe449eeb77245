"""The caller's input: it is checked before any work is done, and then brought to the device chunk by chunk."""

import math
import numbers
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from halovae._util.arguments import wrong_argument
from halovae.bundle.manifest import Manifest
from halovae.bundle.traits import PartName, Traits
from halovae.errors import InputError
from halovae.runtime.planning.division import check_size
from halovae.runtime.tensors import checked_floats, frame_format

_INPUT_NAMES = {"encoder": "pixels", "decoder": "latents"}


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
    most = traits.most_latent_frames(part)
    if most is not None and traits.covered_latent_frames(part, input_frames) > most:
        raise InputError(
            f"a clip of {traits.title} may have {traits.pixel_frames(most)} frames, or {most} latent ones, and "
            f"these {_INPUT_NAMES[part]} have at least {input_frames}; export it with a larger max_latent_frames in "
            "--config (config= in Python)"
        )


def checked_numbers(traits: Traits, timestep: object = None) -> dict[str, float]:
    """Returns the numbers that the caller gives to a decoder's programs, by name, with the defaults filled in."""
    if not traits.takes_timestep:
        if timestep is not None:
            raise InputError(f"this {traits.title} takes no timestep; leave it out")
        return {}
    if timestep is None:
        timestep = 0.0
    if not isinstance(timestep, numbers.Real) or not math.isfinite(timestep):
        raise wrong_argument("timestep", "a finite number, such as 0.05", timestep)
    return {"timestep": float(timestep)}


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


class StreamInput:
    """Checks each tensor of a stream, by itself and against the earlier ones."""

    def __init__(self, manifest: Manifest, part: PartName) -> None:
        self._manifest, self._part = manifest, part
        self.shape: tuple[int, ...] | None = None  # (B, H, W), as the first tensor has set it
        self._starts_with_bytes = False
        self.length = 0  # in frames
        self.has_images = False  # the last tensor was (B, C, H, W) for an image model, so the results should be too
        self.needs_gradient: Tensor | None = None  # the latest tensor that does

    def checked(self, tensor: Tensor) -> Tensor:
        """Returns the stream's next tensor as (B, C, T, H, W)."""
        frames = checked_input(self._manifest, self._part, tensor, allow_no_frames=True)
        shape, has_bytes = (len(frames), *frames.shape[3:]), frames.dtype == torch.uint8
        if self.shape is None:
            self.shape, self._starts_with_bytes = shape, has_bytes
        if has_bytes != self._starts_with_bytes:
            raise InputError("a stream's tensors must all be uint8 frames, or all be floating-point pixels")
        if shape != self.shape:
            raise InputError(f"a stream's (batch, height, width) must stay {self.shape}, found {shape}")
        self.length += frames.shape[2]
        check_length(self._manifest.traits, self._part, self.length)
        self.has_images = tensor.ndim == 4 and self._manifest.traits.time_stride is None
        if tensor.requires_grad:
            self.needs_gradient = tensor
        return frames


def tensors_of(chunks: Iterable[Tensor]) -> Iterator[Tensor]:
    """Returns an iterator over a stream's argument, or raises InputError."""
    if isinstance(chunks, Tensor):
        raise InputError("a stream is an iterable of chunks, not one tensor; pass `tensor.split(n, dim=2)`")
    try:
        return iter(chunks)
    except TypeError as error:
        raise wrong_argument("chunks", "an iterable of tensors", chunks) from error


def latent_size_of(traits: Traits, part: PartName, x: Tensor) -> tuple[int, int]:
    """Returns the latent rows and columns of a part's input."""
    scale = traits.input_scale(part)
    return x.shape[-2] // scale, x.shape[-1] // scale


def converted_input(traits: Traits, frames: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a chunk's frames in the stages' type and on their device, with no copy if they are that already."""
    if (frames.device, frames.dtype) == (device, dtype):
        return frames
    target = torch.empty(frames.shape, dtype=dtype, device=device)
    copy_input(traits, frames, target)
    return target


def copy_input(traits: Traits, frames: Tensor, target: Tensor) -> None:
    """Fills `target` from floats, or from frames of bytes, which travel to the device as bytes."""
    if frames.dtype != torch.uint8:
        _copy(frames, target)
        return
    colours_last = frames.movedim(1, -1)
    if frames.device != target.device:
        colours_last = _copy(colours_last, target.new_empty(colours_last.shape, dtype=torch.uint8))
    frame_format(traits, "encoder").write_pixels(colours_last, target)


def _copy(source: Tensor, target: Tensor) -> Tensor:
    """Copies to the device through pinned memory, so that the host does not wait for the GPU's earlier work."""
    if target.device.type == "cuda" and source.device.type == "cpu":
        pinned = torch.empty(source.shape, dtype=target.dtype, device="cpu", pin_memory=True)
        return target.copy_(pinned.copy_(source), non_blocking=True)
    return target.copy_(source)
