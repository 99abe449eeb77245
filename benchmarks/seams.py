"""Draws the README's picture: diffusers' blended tiles beside halovae's bands, on a released VAE.

Both decode the same latents in float32 on the CPU. Below each result is its difference from diffusers' decode of the
whole picture, amplified. The tiles are those that `enable_tiling()` gives this VAE.
"""

import argparse
import tempfile
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

import halovae

CHECKPOINT = "stabilityai/sd-vae-ft-mse"
STRIDE = 8
BANDS = 4
AMPLIFICATION = 8
_TITLE_HEIGHT = 36
_GAP = 8


def read_photograph(path: Path) -> Tensor:
    """Returns (1, 3, H, W) in [-1, 1], cropped to whole latent pixels."""
    pixels = torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)[None] / 127.5 - 1
    height, width = (side - side % STRIDE for side in pixels.shape[2:])
    return pixels[:, :, :height, :width]


def to_levels(pixels: Tensor) -> Tensor:
    """Returns (H, W, 3) in [0, 255], not yet rounded."""
    return (pixels[0].permute(1, 2, 0).clamp(-1, 1) + 1) * 127.5


def panel(title: str, levels: Tensor) -> Image.Image:
    height, width, _ = levels.shape
    image = Image.new("RGB", (width, _TITLE_HEIGHT + height), "white")
    image.paste(Image.fromarray(levels.clamp(0, 255).round().byte().numpy()), (0, _TITLE_HEIGHT))
    ImageDraw.Draw(image).text((4, _TITLE_HEIGHT / 2), title, "black", ImageFont.load_default(22), anchor="lm")
    return image


def draw(results: dict[str, Tensor], whole: Tensor) -> Image.Image:
    """Returns a column for each result: the result, and below it its difference from `whole`."""
    width, height = whole.shape[1], _TITLE_HEIGHT + whole.shape[0]
    picture = Image.new("RGB", (len(results) * (width + _GAP) - _GAP, 2 * height), "white")
    for column, (title, levels) in enumerate(results.items()):
        difference = (levels - whole).abs()
        caption = f"Difference from a whole decode, x{AMPLIFICATION}. Largest: {difference.max():.3g} of 255"
        picture.paste(panel(title, levels), (column * (width + _GAP), 0))
        picture.paste(panel(caption, AMPLIFICATION * difference), (column * (width + _GAP), height))
    return picture


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photograph", type=Path, help="the README's is rocket.jpg, from scikit-image's data folder")
    parser.add_argument("-o", "--out", type=Path, default=Path("docs/seams.jpg"))
    args = parser.parse_args()

    original = diffusers.AutoencoderKL.from_pretrained(CHECKPOINT)
    latents = original.encode(read_photograph(args.photograph)).latent_dist.mode()
    whole = original.decode(latents).sample
    original.enable_tiling()
    blended = original.decode(latents).sample
    with tempfile.TemporaryDirectory() as folder:
        bundle = halovae.export(CHECKPOINT, folder, dtype="float32", parts=["decoder"])
        with halovae.load(bundle, device="cpu", tiles=BANDS) as vae:
            banded = vae.decode(latents)

    tiles = f"tiles of {original.tile_sample_min_size} pixels, {original.tile_overlap_factor:.0%} overlap"
    results = {f"diffusers: blended {tiles}": to_levels(blended), f"halovae: {BANDS} bands": to_levels(banded)}
    draw(results, to_levels(whole)).save(args.out, quality=92, subsampling=0)


if __name__ == "__main__":
    main()
