"""Generated clips of shapes that drift over a gradient. The toy model is trained on them, and the demo shows one."""

import torch
from torch import Tensor


def scenes(count: int, frames: int, size: tuple[int, int], generator: torch.Generator, shapes: int = 6) -> Tensor:
    """Returns (count, 3, frames, height, width) in [-1, 1], on the generator's device."""
    device = generator.device
    height, width = size

    def uniform(low: float, high: float, channels: int = 1) -> Tensor:
        """Draws one value, or one colour, for each clip."""
        return low + (high - low) * torch.rand(count, channels, 1, 1, 1, generator=generator, device=device)

    axes = [torch.arange(length, device=device) for length in (frames, height, width)]
    t, y, x = torch.meshgrid(axes, indexing="ij")

    background = uniform(-0.8, 0.8, channels=3)
    vertical_gradient = uniform(-0.6, 0.6, channels=3) * (y / height - 0.5)
    horizontal_gradient = uniform(-0.6, 0.6, channels=3) * (x / width - 0.5)
    clips = background + vertical_gradient + horizontal_gradient

    for _ in range(shapes):
        # Each pixel's offset from the shape's centre, which starts anywhere and drifts.
        down = y - uniform(0, height) - uniform(-1.5, 1.5) * t
        right = x - uniform(0, width) - uniform(-1.5, 1.5) * t

        # The same offset on the shape's own two axes, which turn slowly.
        angle = uniform(0, 3.2) + uniform(-0.04, 0.04) * t
        along = (down * angle.cos() + right * angle.sin()).abs()
        across = (right * angle.cos() - down * angle.sin()).abs()

        squareness = uniform(0, 2).clamp(0, 1)  # from an ellipse at 0 to a rectangle at 1
        across = across * uniform(0.6, 1.6)  # the aspect ratio
        is_ellipse = uniform(0, 1) <= 0.4
        squareness = squareness.masked_fill(is_ellipse, 0)
        distance = torch.lerp(torch.hypot(along, across), torch.maximum(along, across), squareness)

        colour = uniform(-1, 1, channels=3)
        stripes = uniform(0, 0.3) * torch.sin(along * uniform(0.05, 0.4))
        radius = uniform(5, 22)
        opacity = torch.sigmoid((radius - distance) * 1.5)  # a soft edge
        clips = torch.lerp(clips, colour + stripes, opacity)
    return clips.clamp(-1, 1)
