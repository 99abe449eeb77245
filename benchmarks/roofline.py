"""Predicts a clip's time on the triton backend, from the compiled code of each launch. It needs no GPU.

The models have their released widths, and the launches are the real executor's. Each takes the greatest of the times
that it needs of the card's memory, L2 cache, issue slots, special functions and tensor cores, plus a fixed gap.

The weights of --models take no room, so every wide layer gets Winograd in space. Those of --bundles count in full.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from benchmarks.costs import CARDS, Costs
from benchmarks.dry_run import DryRun, Launch
from benchmarks.hollow import add_bundle_flags, named_bundles
from benchmarks.released import MODELS
from benchmarks.sass import Sass
from halovae._util.quantities import parse_size
from halovae.bundle.traits import PARTS, PartName
from halovae.runtime.planning.division import MAX_TILE_BATCH, model_grid

HEAVY = 0.01  # of a clip's time
_CLIP_FRAMES = {"wan2.2": 189, "ltx2.3": 121}
_USUAL_FRAMES = 81
_TITLE_CONSTANTS = ("CHANNELS", "WIDTH", "COLUMNS", "NORM", "FRAMES")


@dataclass
class Kind:
    """The launches in a clip that run one compiled kernel, or one of torch's operators."""

    title: str
    sass: Sass | None
    launches: float = 0
    seconds: float = 0
    bounds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # summed, by the part of the card
    greatest_bounds: float = 0  # summed likewise

    @property
    def over_memory(self) -> float:
        """How many times its memory's time it takes, but for the gaps between launches."""
        return self.greatest_bounds / self.bounds["memory"]


def predict(run: DryRun, costs: Costs, part: PartName, frames: int, size: tuple[int, int]) -> list[Kind]:
    """Returns the kinds of a clip's launches, the slowest first."""
    kinds: dict[Hashable, Kind] = {}
    for launch, times in _launches_of_clip(run, part, frames, size):
        work = costs.work(launch)
        key = launch.name if launch.kernel is None else launch.specialisation(run.target)
        kind = kinds.setdefault(key, Kind(_title(launch), work.sass))
        bounds = costs.card.bounds(work)
        kind.launches += times
        kind.seconds += times * costs.card.seconds(work)
        kind.greatest_bounds += times * max(bounds.values())
        for name, seconds in bounds.items():
            kind.bounds[name] += times * seconds
    return sorted(kinds.values(), key=lambda kind: kind.seconds, reverse=True)


def usual_frames(model: str) -> int:
    return _CLIP_FRAMES.get(model, _USUAL_FRAMES)


def heavy_kernels(kinds: list[Kind]) -> list[Kind]:
    total = sum(kind.seconds for kind in kinds)
    return [kind for kind in kinds if kind.sass is not None and kind.seconds > HEAVY * total]


def _launches_of_clip(
    run: DryRun, part: PartName, frames: int, size: tuple[int, int]
) -> Iterator[tuple[Launch, float]]:
    """Yields each launch, and how many times it is made. For a model of tiles and windows, blending is left out."""
    traits, windows = run.manifest.traits, run.manifest.traits.windows
    if traits.tiling is None:
        for chunk in run.clip(run.plan(part, size, frames=frames), frames):
            yield from ((launch, 1) for launch in chunk.launches)
        return
    assert windows is not None
    programs = run.launches(part, (traits.tiling.side, traits.tiling.side), MAX_TILE_BATCH)
    latents = traits.latent_frames(frames)
    if part == "decoder":
        window = programs
        count = 1 + max(math.ceil((latents - windows.span) / windows.latents), 0)
    else:
        window = [programs[min(chunk, len(programs) - 1)] for chunk in range(windows.latents)]
        count = (latents + windows.drop) // windows.latents
    batches = len(model_grid(traits.tiling, traits.stride, traits.latent_size(size)).tiles) / MAX_TILE_BATCH
    for launches in window:
        yield from ((launch, count * batches) for launch in launches)


def _title(launch: Launch) -> str:
    if launch.kernel is None:
        return launch.name
    arguments = launch.kwargs
    words = [f"{name.lower()} {arguments[name]}" for name in _TITLE_CONSTANTS if name in arguments]
    words += [f"parts {len(arguments['PARTS'])}"] if arguments.get("PARTS") else []
    words += [name for name in ("residual", "shortcut", "partials") if arguments.get(name) is not None]
    return ", ".join([launch.name.removesuffix("_kernel"), *words])


def _summary(kinds: list[Kind]) -> str:
    total = sum(kind.seconds for kind in kinds)
    in_kernels = sum(kind.seconds for kind in kinds if kind.sass is not None)
    heavy = heavy_kernels(kinds)
    over_memory = max((kind.over_memory for kind in heavy), default=math.nan)
    behind = max((kind.sass.loads_behind_stores for kind in heavy if kind.sass), default=0)
    launches = sum(kind.launches for kind in kinds)
    return f"{launches:,.0f} | {total:.4g} | {in_kernels / total:.0%} | {over_memory:.2f} | {behind}"


def _print_kinds(kinds: list[Kind], least_share: float) -> None:
    total = sum(kind.seconds for kind in kinds)
    for kind in kinds:
        if kind.seconds < least_share * total:
            break
        bounds = ", ".join(f"{name} {1000 * seconds:.1f}" for name, seconds in kind.bounds.items() if seconds)
        line = f"    {1000 * kind.seconds:7.1f} ms {kind.launches:5.0f} x {kind.title}: {bounds}"
        if sass := kind.sass:
            line += f"; {sass.registers} registers, {sass.loads_behind_stores} loads behind stores"
        print(line, flush=True)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_bundle_flags(parser, list(MODELS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(reversed(PARTS)))
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--size", type=parse_size, help="default: 720x1280, or 1024x1024 for an image model")
    parser.add_argument("--frames", type=int, help="of a video; default: a usual length for the model")
    parser.add_argument("--above", type=float, metavar="PERCENT", help="also list what takes this much of the time")
    return parser.parse_args()


def main() -> None:
    args = _parse_arguments()
    print("| Model | Part | Clip | Card | Launches | Predicted s | In kernels | Over memory | Loads behind stores |")
    print("|---" * 9 + "|")
    for name, bundle in named_bundles(args, args.parts):
        frames, size = 1, args.size or (1024, 1024)
        if bundle.manifest.traits.time_stride is not None:
            frames, size = args.frames or usual_frames(name), args.size or (720, 1280)
        for card_name in args.cards:
            card = CARDS[card_name]
            run, costs = DryRun(bundle, card.memory, card.target), Costs(card)
            for part in args.parts:
                kinds = predict(run, costs, part, frames, size)
                clip = f"{frames}x{size[0]}x{size[1]}"
                print(f"| {name} | {part} | {clip} | {card_name} | {_summary(kinds)} |", flush=True)
                if args.above is not None:
                    _print_kinds(kinds, args.above / 100)


if __name__ == "__main__":
    main()
