"""The tensors that callers give and get: frames for display, posteriors, and the two spaces of latents.

Frames are RGB or RGBA bytes with the colours last. Within the runtime they are seen as (B, C, T, H, W) like any other
clip, and their memory keeps the colours last.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

import torch
from torch import Tensor

from halovae._util.arguments import check_type
from halovae.bundle.traits import LatentSpace, PartName, Traits
from halovae.errors import InputError, reporting_memory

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
            if frames.dtype == torch.uint8:
                levels.mul_(_WHITE).round_()
            frames[:, :, row::side, column::side, colour] = levels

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
    """Returns how a part's pixels hold colours, or raises InputError if they do not."""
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
    return (result.movedim(1, -1) if result.dtype == torch.uint8 else result).contiguous()


def refuse_gradient() -> NoReturn:
    raise InputError(
        "a gradient has reached a VAE that halovae runs from a bundle, which has none. Use the original VAE or "
        "`halovae.accelerate`, which gives the original's gradient; if none is wanted, detach the VAE's input"
    )


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, source: Tensor, result: Callable[[], Tensor]) -> Tensor:
        return result()  # as an argument, it would come back as a view that the caller may not change in place

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        refuse_gradient()


def depending_on(source: Tensor | None, result: Tensor) -> Tensor:
    """Returns `result`, with a `backward` that raises if autograd is following `source`.

    A bundle has no gradients, and its results would otherwise count as constants.
    """
    if source is None or not source.requires_grad or not torch.is_grad_enabled() or not result.is_floating_point():
        return result
    return _Refusal.apply(source, result.detach)


class Posterior:
    """A diagonal Gaussian over latents. `moments` holds the mean, then the log-variance, along its channels.

    Of an encoder that has no variance it holds only the mean, which is then every sample too.
    """

    def __init__(self, moments: Tensor, has_variance: bool = True) -> None:
        self.moments = moments
        if has_variance:
            self.mean, logvar = moments.chunk(2, dim=1)
            self.logvar = logvar.clamp(-30.0, 20.0)
        else:
            self.mean, self.logvar = moments, torch.full_like(moments, -torch.inf)

    def mode(self) -> Tensor:
        return self.mean

    @reporting_memory()
    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        if generator is not None:
            check_type("generator", generator, torch.Generator, "a torch.Generator")
        device = self.mean.device if generator is None else generator.device
        noise = torch.randn(self.mean.shape, generator=generator, device=device, dtype=self.mean.dtype)
        return self.mean + torch.exp(0.5 * self.logvar) * noise.to(self.mean.device)


def checked_floats(name: str, x: object) -> Tensor:
    """Returns `x` as a tensor that torch can compute with, or raises InputError."""
    if not isinstance(x, Tensor):
        raise InputError(f"{name} must be a torch.Tensor, found {type(x).__name__}")
    if not x.is_floating_point() or x.is_meta or x.layout != torch.strided:
        raise InputError(f"{name} must be dense floating-point values, found {x.dtype} ({x.layout}) on {x.device}")
    is_float8 = x.dtype.itemsize == 1  # torch can do little more with these than convert them
    return x.float() if is_float8 else x


def to_diffusion(traits: Traits, latents: Tensor) -> Tensor:
    """Returns the VAE's own latents as the normalised ones that its diffusion model works on."""
    space = stated_space(traits)
    latents = _checked_latents(traits, latents, traits.latent_channels)
    if any(side % space.pack for side in latents.shape[-2:]):
        raise InputError(f"{traits.title} packs latents in blocks of {space.pack}, found {tuple(latents.shape[-2:])}")
    mean, std = _statistics(space, latents)
    packed = _packed(latents.movedim(1, -3), space.pack)
    normalised = ((packed - mean) / std - space.shift) * space.scale
    return normalised.movedim(-3, 1).to(latents.dtype)


def logvar_to_diffusion(traits: Traits, logvar: Tensor) -> Tensor:
    """Returns the log-variance that samples have after `to_diffusion`."""
    space = stated_space(traits)
    _, std = _statistics(space, logvar)
    packed = _packed(logvar.movedim(1, -3), space.pack)
    return (packed + 2 * torch.log(space.scale / std)).movedim(-3, 1)


def from_diffusion(traits: Traits, latents: Tensor) -> Tensor:
    """Undoes `to_diffusion`."""
    space = stated_space(traits)
    latents = _checked_latents(traits, latents, traits.diffusion_channels)
    mean, std = _statistics(space, latents)
    normalised = latents.movedim(1, -3).to(mean.dtype)
    packed = (normalised / space.scale + space.shift) * std + mean
    return _unpacked(packed, space.pack).movedim(-3, 1).to(latents.dtype)


def _packed(x: Tensor, side: int) -> Tensor:
    """Moves the blocks of (..., C, H, W) into channels, as `pixel_unshuffle` does for only some strides."""
    blocks = x.unflatten(-1, (-1, side)).unflatten(-3, (-1, side))  # (..., C, H, dy, W, dx)
    return blocks.movedim((-3, -1), (-4, -3)).flatten(-5, -3)


def _unpacked(x: Tensor, side: int) -> Tensor:
    blocks = x.unflatten(-3, (-1, side, side)).movedim((-4, -3), (-3, -1))  # (..., C, H, dy, W, dx)
    return blocks.flatten(-2).flatten(-3, -2)


def stated_space(traits: Traits) -> LatentSpace:
    if traits.space is None:
        raise InputError(
            f"the checkpoint of this {traits.title} did not state its latent scale; "
            "export it again from a folder that has its config.json, or with a --config that gives the scale"
        )
    return traits.space


def _checked_latents(traits: Traits, latents: Tensor, channels: int) -> Tensor:
    latents = checked_floats("latents", latents)
    if latents.ndim not in (4, 5) or latents.shape[1] != channels or 0 in latents.shape[-2:]:
        raise InputError(f"latents must be (B, {channels}, [T,] H, W) for {traits.title}, found {tuple(latents.shape)}")
    return latents


def _statistics(space: LatentSpace, like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean and the deviation as (C, 1, 1), in at least float32."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    mean = like.new_tensor(space.mean, dtype=dtype).view(-1, 1, 1)
    std = like.new_tensor(space.std, dtype=dtype).view(-1, 1, 1)
    return mean, std
