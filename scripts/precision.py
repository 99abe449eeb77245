"""What the rewrites cost in the half types: the signal-to-noise ratio of a bundle with them, and without."""

import argparse
import copy
import math
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from seeded import MODELS, seeded, seeded_input

import halovae
from halovae._util.units import parse_size
from halovae.bundle.traits import PARTS
from halovae.demo import TOY
from halovae.models import load_model
from halovae.runtime.backends.torch.backend import full_precision
from halovae.tools.validation.metrics import relative_error

MOST_LOSS = 3.0  # dB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("toy", *MODELS))
    parser.add_argument("--input", type=Path, help="a video (default: seeded noise)")
    parser.add_argument("--size", type=parse_size, default=(256, 256))
    parser.add_argument("--frames", type=int, default=17)
    parser.add_argument("--dtypes", nargs="+", default=["float16", "bfloat16"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    model = load_model(TOY).float() if args.model == "toy" else seeded(args.model)[0]
    frames = args.frames if model.traits.time_stride else 1
    x = seeded_input(model, "encoder", frames, args.size)
    if args.input:
        from halovae.io.media import read_clip

        pictures = [picture[: args.size[0], : args.size[1]] for picture in islice(read_clip(args.input)[1], frames)]
        x = torch.from_numpy(np.stack(pictures)).permute(3, 0, 1, 2)[None] * 2 - 1
    with full_precision():
        eager = copy.deepcopy(model).to(args.device)
        moments = eager.encode(x.to(args.device))
        latents = moments.chunk(2, dim=1)[0]
        pixels = eager.decode(latents)

    worst = -math.inf
    variants = {"none": (), "default": None}
    for dtype in args.dtypes:
        scores = {}
        for name, rewrites in variants.items():
            with tempfile.TemporaryDirectory() as folder:
                halovae.export(model, folder, dtype=dtype, rewrites=rewrites)
                with halovae.load(folder, backend="torch", device=args.device) as vae:
                    pairs = (vae.encode(x).mean, latents), (vae.decode(latents), pixels)
            scores[name] = [-20 * math.log10(relative_error(*pair)) for pair in pairs]
        for index, part in enumerate(PARTS):
            figures = ", ".join(f"{name} {values[index]:.1f} dB" for name, values in scores.items())
            loss = scores["none"][index] - scores["default"][index]
            worst = max(worst, loss)
            print(f"{args.model} {dtype} {part}: {figures}; the default loses {loss:.1f} dB", flush=True)
    return int(worst > MOST_LOSS)


if __name__ == "__main__":
    sys.exit(main())
