"""Generated inputs that resemble pictures, on which export measures a model and the checks compare it.

Noise alone will not do. A trained encoder can amplify rounding on a smooth picture, and be exact on noise.
"""

import torch
from torch import Tensor
from torch.nn import functional

from halovae.bundle.traits import LatentSpace, Traits

_Shape = tuple[int, int, int]  # channels, rows, columns
_SCENE_COUNT = 4


def _blurred(shape: _Shape, cells: int, generator: torch.Generator) -> Tensor:
    """Returns random colours on a grid of `cells` by `cells`, with gradients between them."""
    channels, *size = shape
    colours = torch.rand(1, channels, cells, cells, generator=generator)
    return functional.interpolate(colours, size, mode="bicubic")[0].clamp(0, 1)


def _scenes(shape: _Shape) -> list[Tensor]:
    """Returns a smooth picture, one of patches with hard edges and detail of several sizes, a black one, and noise."""
    _, rows, columns = shape
    generator = torch.Generator().manual_seed(0)
    smooth = _blurred(shape, 4, generator)
    patches = _blurred(shape, 6, generator).round()
    detail = torch.stack([_blurred((1, rows, columns), cells, generator) for cells in (8, 16, 32)]).mean(dim=0)
    return [smooth, 0.4 * patches + 0.6 * detail, torch.zeros(shape), torch.rand(shape, generator=generator)]


def sample_pixels(traits: Traits, latent_frames: int, latent_size: tuple[int, int]) -> Tensor:
    """Returns the (1, C, T, H, W) of a clip that cuts from scene to scene. To an image model, each frame is a still."""
    return _as_pixels(traits, _clip(traits.input_shape("encoder", latent_frames, latent_size)))


def flat_stills(traits: Traits, count: int, latent_size: tuple[int, int]) -> Tensor:
    """Returns (count, C, 1, H, W) of pictures such as a sky or a wall: nearly one colour, with a camera's grain."""
    _, channels, _, rows, columns = traits.input_shape("encoder", 1, latent_size)
    generator = torch.Generator().manual_seed(0)
    stills = []
    for brightness in torch.linspace(0.1, 0.8, count):
        tint = 0.1 * torch.rand(channels, 1, 1, generator=generator)
        gradient = 0.03 * _blurred((channels, rows, columns), 2, generator)
        grain = 0.01 * torch.randn(rows, columns, generator=generator)
        stills.append(brightness + tint + gradient + grain)
    return _as_pixels(traits, torch.stack(stills).unsqueeze(2))


def _as_pixels(traits: Traits, colours: Tensor) -> Tensor:
    mean, std = (torch.tensor(values).view(-1, 1, 1, 1) for values in (traits.pixel_mean, traits.pixel_std))
    return (colours - mean) / std


def sample_latents(
    traits: Traits, latent_frames: int, latent_size: tuple[int, int], moments: Tensor | None = None
) -> Tensor:
    """Returns a decoder's input. `moments` are what its encoder makes of `sample_pixels`, if that is at hand.

    Without them, the scenes themselves serve as latents. The last of several frames is always noise of the latents'
    usual size. The latents of noisy pixels are no picture's, and decoders amplify rounding on them.
    """
    space = traits.space or LatentSpace()
    normalised = (2 * _clip(traits.input_shape("decoder", latent_frames, latent_size)) - 1) * 3**0.5  # noise gets 1
    mean, std = (torch.tensor(values[:: space.pack**2]).view(-1, 1, 1, 1) for values in (space.mean, space.std))
    latents = (normalised / space.scale + space.shift) * std + mean
    if moments is not None:
        pictures = max(latent_frames - 1, 1)
        latents[:, :, :pictures] = moments[:, : traits.latent_channels, :pictures]
    return latents


def frames_for_all_scenes(traits: Traits) -> int:
    """Returns the latent frames of a clip that shows every scene, and runs every program of a causal model."""
    return traits.sample_length(_SCENE_COUNT)


def _clip(shape: tuple[int, ...]) -> Tensor:
    """Returns values from 0 to 1. The scenes have equal shares of the frames, and each moves by a pixel a frame."""
    _, channels, length, rows, columns = shape
    pictures = _scenes((channels, rows, columns))[:length]
    frames = [pictures[index * len(pictures) // length].roll(index, dims=-1) for index in range(length)]
    return torch.stack(frames, dim=1)[None]
