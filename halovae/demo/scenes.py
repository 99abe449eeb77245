"""Generated clips of shapes that drift over a gradient: what the toy is trained on, and shown on."""

import torch
from torch import Tensor


def scenes(count: int, frames: int, size: tuple[int, int], generator: torch.Generator, shapes: int = 6) -> Tensor:
    """(count, 3, frames, height, width) in [-1, 1], on the generator's device."""
    device = generator.device

    def uniform(low: float, high: float, channels: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(count, channels, 1, 1, 1, generator=generator, device=device)

    t, y, x = torch.meshgrid(*(torch.arange(n, device=device) for n in (frames, *size)), indexing="ij")
    clip = (
        uniform(-0.8, 0.8, 3)
        + uniform(-0.6, 0.6, 3) * (y / size[0] - 0.5)
        + uniform(-0.6, 0.6, 3) * (x / size[1] - 0.5)
    )
    for _ in range(shapes):
        down = y - uniform(0, size[0]) - uniform(-1.5, 1.5) * t
        right = x - uniform(0, size[1]) - uniform(-1.5, 1.5) * t
        angle = uniform(0, 3.2) + uniform(-0.04, 0.04) * t
        u, v = (down * angle.cos() + right * angle.sin()).abs(), (right * angle.cos() - down * angle.sin()).abs()
        squareness = uniform(0, 2).clamp(0, 1)  # from an ellipse to a rectangle
        v = v * uniform(0.6, 1.6)
        distance = torch.lerp(torch.hypot(u, v), torch.maximum(u, v), squareness * (uniform(0, 1) > 0.4))
        colour = uniform(-1, 1, 3) + uniform(0, 0.3) * torch.sin(u * uniform(0.05, 0.4))
        clip = torch.lerp(clip, colour, torch.sigmoid((uniform(5, 22) - distance) * 1.5))
    return clip.clamp(-1, 1)
