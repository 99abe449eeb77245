"""Counts, with no GPU, what the triton backend asks of one: arithmetic, memory traffic between products, and launches.

The models have their released widths. A kernel or an operator counts each of its tensors once; a convolution, a matrix
product or a fused attention counts only its arithmetic. The first figures are those of a steady chunk, per pixel of a
pixel frame. The time is a prediction for the whole clip on an H100.
"""

import argparse
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from torch.utils import _pytree as pytree

from benchmarks.dry_run import DryRun, Launch
from benchmarks.hollow import MODELS, hollow_bundle
from halovae._util.units import parse_size
from halovae.bundle.traits import PARTS, PartName
from halovae.runtime.planning.division import MAX_TILE_BATCH
from halovae.runtime.planning.grids import model_grid

# An H100: what SeedVR2's convolutions reach, and the rate that fits the torch backend's measured times.
FLOP_PER_SECOND, BYTES_PER_SECOND = 700e12, 2.6e12


@dataclass
class Cost:
    flop: float = 0
    bytes: float = 0
    launches: int = 0

    @property
    def seconds(self) -> float:
        return self.flop / FLOP_PER_SECOND + self.bytes / BYTES_PER_SECOND


@dataclass
class Figures:
    flop_per_pixel: float
    bytes_per_pixel: float
    launches: int
    seconds: float


def cost_of(launches: list[Launch]) -> Cost:
    cost = Cost(launches=len(launches))
    for launch in launches:
        match launch.name, launch.args:
            case "convolution", (_, weight, *_):
                cost.flop += 2 * launch.result.numel() * weight[0].numel()
            case "mm" | "addmm", (*_, weight):
                cost.flop += 2 * launch.result.numel() * len(weight)
            case "attention", (queries, keys, _):
                cost.flop += 4 * queries.numel() * keys.shape[-2]
            case _:
                leaves = pytree.tree_leaves((launch.args, launch.result))
                cost.bytes += sum(map(_bytes, {id(x): x for x in leaves if isinstance(x, Tensor)}.values()))
    return cost


def _bytes(x: Tensor) -> int:
    return x.element_size() * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)


def measure(run: DryRun, part: PartName, frames: int, size: tuple[int, int]) -> Figures:
    traits = run.manifest.traits
    if traits.tiling is not None:
        return _measure_tiles(run, part, frames, size)
    costs = [cost_of(launches) for launches in run.launches(part, size)]
    program_index = run.manifest.parts[part].program_index
    seconds = sum(costs[program_index(chunk)].seconds for chunk in range(traits.latent_frames(frames)))
    steady, pixels = costs[-1], (traits.time_stride or 1) * size[0] * size[1]
    return Figures(steady.flop / pixels, steady.bytes / pixels, steady.launches, seconds)


def _measure_tiles(run: DryRun, part: PartName, frames: int, size: tuple[int, int]) -> Figures:
    """A model of tiles and windows. The launches are those of one batch of tiles, and blending is not counted."""
    traits, windows = run.manifest.traits, run.manifest.traits.windows
    assert windows is not None and traits.tiling is not None
    side = traits.tiling.side
    costs = [cost_of(launches) for launches in run.launches(part, (side, side), MAX_TILE_BATCH)]
    latents = traits.latent_frames(frames)
    if part == "decoder":
        window = costs
        count = 1 + max(math.ceil((latents - windows.span) / windows.latents), 0)
    else:
        window = [costs[run.manifest.parts[part].program_index(chunk)] for chunk in range(windows.latents)]
        count = (latents + windows.drop) // windows.latents
    batches = len(model_grid(traits.tiling, traits.stride, traits.latent_size(size)).tiles) / MAX_TILE_BATCH
    total = Cost(batches * sum(cost.flop for cost in window), batches * sum(cost.bytes for cost in window))
    pixels = windows.frames * size[0] * size[1]
    return Figures(total.flop / pixels, total.bytes / pixels, costs[-1].launches, count * total.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--size", type=parse_size, help="default: 720x1280, or 1024x1024 for an image model")
    parser.add_argument("--frames", type=int, default=17, help="of a video")
    args = parser.parse_args()
    print("| Model | Part | Clip | MFLOP | kB | Launches | Predicted s |\n|---|---|---|---|---|---|---|")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            run = DryRun(hollow_bundle(name, "float16", Path(folder)))
            video = run.manifest.traits.time_stride is not None
            frames, size = (args.frames, args.size or (720, 1280)) if video else (1, args.size or (1024, 1024))
            for part in reversed(PARTS):
                found = measure(run, part, frames, size)
                print(
                    f"| {name} | {part} | {frames}x{size[0]}x{size[1]} | {found.flop_per_pixel / 1e6:.2f} "
                    f"| {found.bytes_per_pixel / 1e3:.1f} | {found.launches} | {found.seconds:.3f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
