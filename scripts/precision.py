"""What the rewrites cost in the half types: the signal-to-noise ratio of a bundle with them, and without."""

import argparse
import copy
import math
import sys
import tempfile
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from seeded import MODELS, seeded, seeded_input
from torch import Tensor

import halovae
from halovae._util.units import parse_size
from halovae.bundle.traits import PARTS, PartName
from halovae.demo import TOY
from halovae.models import Autoencoder, load_model
from halovae.runtime.backends.torch.backend import full_precision
from halovae.tools.validation.metrics import relative_error

MAX_LOSS_DB = 3.0  # the script fails if the rewrites cost more


@dataclass(frozen=True)
class Reference:
    """A clip, and what the eager model makes of it in float32."""

    pixels: Tensor
    latents: Tensor
    decoded: Tensor


def read_pixels(path: Path, frames: int, size: tuple[int, int]) -> Tensor:
    """Returns the top left corner of the video's first frames, as (1, 3, T, H, W) in [-1, 1]."""
    from halovae.io.media import read_clip

    height, width = size
    _, all_frames = read_clip(path)
    clip = np.stack([frame[:height, :width] for frame in islice(all_frames, frames)])
    return torch.from_numpy(clip).permute(3, 0, 1, 2)[None] * 2 - 1


def run_eager(model: Autoencoder, pixels: Tensor, device: str) -> Reference:
    with full_precision():
        eager = copy.deepcopy(model).to(device)
        mean, _log_variance = eager.encode(pixels.to(device)).chunk(2, dim=1)
        return Reference(pixels, latents=mean, decoded=eager.decode(mean))


def signal_to_noise(
    model: Autoencoder, reference: Reference, dtype: str, device: str, with_rewrites: bool
) -> dict[PartName, float]:
    """Exports the model, and returns each part's signal-to-noise ratio in dB."""
    with tempfile.TemporaryDirectory() as folder:
        halovae.export(model, folder, dtype=dtype, rewrites=None if with_rewrites else ())
        with halovae.load(folder, backend="torch", device=device) as vae:
            encoder_error = relative_error(vae.encode(reference.pixels).mean, reference.latents)
            decoder_error = relative_error(vae.decode(reference.latents), reference.decoded)
    return {"encoder": -20 * math.log10(encoder_error), "decoder": -20 * math.log10(decoder_error)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("toy", *MODELS))
    parser.add_argument("--input", type=Path, help="a video (default: seeded noise)")
    parser.add_argument("--size", type=parse_size, default=(256, 256))
    parser.add_argument("--frames", type=int, default=17)
    parser.add_argument("--dtypes", nargs="+", default=["float16", "bfloat16"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    model = load_model(TOY).float() if args.model == "toy" else seeded(args.model).model
    frames = 1 if model.traits.time_stride is None else args.frames
    if args.input is None:
        pixels = seeded_input(model, "encoder", frames, args.size)
    else:
        pixels = read_pixels(args.input, frames, args.size)
    reference = run_eager(model, pixels, args.device)

    losses = []
    for dtype in args.dtypes:
        plain = signal_to_noise(model, reference, dtype, args.device, with_rewrites=False)
        rewritten = signal_to_noise(model, reference, dtype, args.device, with_rewrites=True)
        for part in PARTS:
            loss = plain[part] - rewritten[part]
            losses.append(loss)
            print(
                f"{args.model} {dtype} {part}: none {plain[part]:.1f} dB, default {rewritten[part]:.1f} dB; "
                f"the default loses {loss:.1f} dB",
                flush=True,
            )
    return 1 if any(loss > MAX_LOSS_DB for loss in losses) else 0


if __name__ == "__main__":
    sys.exit(main())
