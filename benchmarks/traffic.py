"""Counts, with no GPU, what the triton backend asks of one: arithmetic, memory traffic between products, and launches.

The models have their released widths. A kernel or an operator counts each of its tensors once; a convolution, a matrix
product or a fused attention counts only its arithmetic. The first figures are those of the longest chunk that fits on
an H100, per pixel of a pixel frame. The time is a prediction for the whole clip on that card.
"""

import argparse
import math
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from torch.utils import _pytree as pytree

from benchmarks.dry_run import DryRun, Launch
from benchmarks.hollow import MODELS, hollow_bundle
from halovae._util.units import parse_size
from halovae.bundle.manifest import Program
from halovae.bundle.traits import PARTS, PartName
from halovae.runtime.planning.division import MAX_TILE_BATCH
from halovae.runtime.planning.grids import model_grid
from halovae.runtime.planning.plan import RankPlan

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
            case "bmm", (_, matrices):
                cost.flop += 2 * launch.result.numel() * matrices.shape[1]
            case "epilogue_kernel", _ if launch.kwargs["EDGE_AXIS"]:  # it touches two lines of each frame
                y = launch.args[3]
                cost.bytes += _tensor_bytes(launch) * 2 / y.shape[launch.kwargs["EDGE_AXIS"]]
            case "attention", (queries, keys, _):
                cost.flop += 4 * queries.numel() * keys.shape[-2]
            case _:
                cost.bytes += _tensor_bytes(launch)
    return cost


def _tensor_bytes(launch: Launch) -> int:
    leaves = pytree.tree_leaves((launch.args, launch.result))
    return sum(map(_bytes, {id(x): x for x in leaves if isinstance(x, Tensor)}.values()))


def _bytes(x: Tensor) -> int:
    return x.element_size() * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)


def measure(run: DryRun, part: PartName, frames: int, size: tuple[int, int]) -> Figures:
    traits = run.manifest.traits
    if traits.tiling is not None:
        return _measure_tiles(run, part, frames, size)
    plan = run.plan(part, size)
    costs = {name: cost_of(chunk.launches) for name, chunk in run.chunks(plan).items()}
    seconds = sum(costs[program.name].seconds for program in programs_of_clip(plan, frames))
    steady = costs[plan.programs[-1].name]
    pixels = plan.request.chunk_length * (traits.time_stride or 1) * size[0] * size[1]
    return Figures(steady.flop / pixels, steady.bytes / pixels, steady.launches, seconds)


def programs_of_clip(plan: RankPlan, frames: int) -> list[Program]:
    """Returns the program of each chunk of a clip that has this many pixel frames."""
    input_frames = frames if plan.request.part == "encoder" else plan.manifest.traits.latent_frames(frames)
    return plan.part.programs_for(input_frames, plan.request.chunk_length)


def _print_by_layer(run: DryRun, part: PartName, frames: int, size: tuple[int, int]) -> None:
    plan = run.plan(part, size)
    chunks = run.chunks(plan)
    by_stage: dict[str, list[Launch]] = defaultdict(list)
    for program in programs_of_clip(plan, frames):
        for launch in chunks[program.name].launches:
            by_stage[launch.stage or "between stages"].append(launch)
    for title, launches in by_stage.items():
        cost = cost_of(launches)
        arithmetic, traffic = 1000 * cost.flop / FLOP_PER_SECOND, 1000 * cost.bytes / BYTES_PER_SECOND
        print(f"    {arithmetic:7.1f} ms of arithmetic {traffic:7.1f} ms of traffic   {title}")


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
        window = [costs[min(chunk, len(costs) - 1)] for chunk in range(windows.latents)]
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
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(reversed(PARTS)))
    parser.add_argument("--by-layer", action="store_true", help="also print the time of each stage")
    args = parser.parse_args()
    print("| Model | Part | Clip | MFLOP | kB | Launches | Predicted s |\n|---|---|---|---|---|---|---|")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            run = DryRun(hollow_bundle(name, "float16", Path(folder), args.parts))
            video = run.manifest.traits.time_stride is not None
            frames, size = (args.frames, args.size or (720, 1280)) if video else (1, args.size or (1024, 1024))
            for part in args.parts:
                found = measure(run, part, frames, size)
                print(
                    f"| {name} | {part} | {frames}x{size[0]}x{size[1]} | {found.flop_per_pixel / 1e6:.2f} "
                    f"| {found.bytes_per_pixel / 1e3:.1f} | {found.launches} | {found.seconds:.3f} |",
                    flush=True,
                )
                if args.by_layer and run.manifest.traits.tiling is None:
                    _print_by_layer(run, part, frames, size)


if __name__ == "__main__":
    main()
