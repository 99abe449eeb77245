"""Pictures of single frames, for people to look at."""

from PIL import Image
from torch import Tensor

from halovae.bundle.traits import Traits
from halovae.io.pixels import to_frames


def picture(traits: Traits, pixels: Tensor) -> Image.Image:
    """Returns one (3, H, W) frame of the VAE's pixels in colour."""
    (rgb,) = to_frames(traits, pixels.unsqueeze(1))
    return Image.fromarray((rgb * 255).round().astype("uint8"))


def grey_picture(values: Tensor, low: float, high: float) -> Image.Image:
    """Returns (H, W) values in grey, with `low` as black and `high` as white."""
    span = max(high - low, 1e-30)  # a flat picture must not divide by zero
    brightness = ((values - low) / span).clamp(0, 1)
    return Image.fromarray((brightness * 255).round().byte().numpy())


def difference_picture(result: Tensor, reference: Tensor) -> tuple[Image.Image, float]:
    """Returns a picture of each pixel's largest difference over the channels, and the value that it shows as white."""
    difference = (result - reference).abs().amax(dim=0)  # (C, H, W) -> (H, W)
    largest = float(difference.max())
    return grey_picture(difference, 0, largest), largest
