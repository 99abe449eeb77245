"""One frame (C, H, W) as a picture."""

from PIL import Image
from torch import Tensor

from halovae.bundle.traits import Traits
from halovae.io.pixels import to_frames


def picture(traits: Traits, pixels: Tensor) -> Image.Image:
    return Image.fromarray((to_frames(traits, pixels[:, None])[0] * 255).round().astype("uint8"))


def grey_picture(values: Tensor, low: float, high: float) -> Image.Image:
    return Image.fromarray(((values - low) / max(high - low, 1e-30)).clamp(0, 1).mul(255).round().byte().numpy())


def difference_picture(result: Tensor, reference: Tensor) -> tuple[Image.Image, float]:
    """The largest difference over channels, and the value that is shown as white."""
    difference = (result - reference).abs().amax(0)
    return grey_picture(difference, 0, largest := float(difference.max())), largest
