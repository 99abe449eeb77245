"""How a request is divided: exact bands, a model's own tiles and windows, or an approximate grid."""

from collections.abc import Callable
from functools import partial

from halovae.bundle.manifest import Manifest
from halovae.bundle.traits import PartName, Traits
from halovae.errors import InputError
from halovae.runtime.execution.executor import Executor
from halovae.runtime.planning.footprint import UNFUSED, Footprint
from halovae.runtime.planning.geometry import Geometry
from halovae.runtime.planning.grids import Grid, blended_grid, model_grid, patch_grid
from halovae.runtime.planning.planner import Job, Plan, Planner
from halovae.runtime.requests.band_runner import BandWorker, Gather, Worker
from halovae.runtime.requests.inputs import check_size
from halovae.runtime.requests.tile_runner import MAX_BATCH, JobWorker, largest_batch
from halovae.runtime.requests.timeline import Timeline
from halovae.runtime.requests.windows import DecoderWindows, EncoderWindows

STRATEGIES = ("exact", "tile", "patch")


def check_strategy(manifest: Manifest, strategy: str, tiles: int, ranks: int) -> None:
    traits = manifest.traits
    if strategy not in STRATEGIES:
        raise InputError(f"unknown strategy {strategy!r}; choose from {', '.join(STRATEGIES)}")
    if strategy != "exact" and traits.sample_size is None:
        raise InputError(f"the {strategy} strategy is for image VAEs; {traits.title} runs with the exact one")
    banded = all(part.banded for part in manifest.parts.values())
    if strategy == "exact" and not banded and traits.windows is None and tiles * ranks > 1:
        raise InputError("a bundle exported with --whole runs as one band; export it without, to use tiles or ranks")


def _grid(traits: Traits, strategy: str, cores: int) -> Callable[[tuple[int, int]], Grid] | None:
    if traits.windows is not None:
        return partial(model_grid, traits)
    if strategy == "exact" or traits.sample_size is None:
        return None
    side = max(traits.sample_size // traits.stride, 1)
    return partial(blended_grid, side) if strategy == "tile" else partial(patch_grid, side, count=cores)


def make_timeline(traits: Traits, part: PartName) -> Timeline:
    if traits.windows is not None:
        return EncoderWindows(traits) if part == "encoder" else DecoderWindows(traits)
    return Timeline(traits.time_stride or 1 if part == "encoder" else 1)


def make_worker(executor: Executor, part: PartName, strategy: str, gather: Gather, still: bool) -> Worker:
    grid = _grid(executor.manifest.traits, strategy, executor.link.size * (executor.tiles or 1))
    if grid is None:
        return BandWorker(executor, part, gather, still)
    return JobWorker(executor, part, gather, grid, None if strategy == "patch" else executor.tiles)


def plan_for(
    manifest: Manifest,
    part: PartName,
    size: tuple[int, int],
    ranks: int = 1,
    tiles: int | None = None,
    budget: int | None = None,
    strategy: str = "exact",
    footprint: Footprint = UNFUSED,
) -> Plan:
    """What the busiest rank would do at `size` pixels, which are rounded up as the command line pads them.

    For a grid, this is the plan of its largest batch of jobs.
    """
    check_strategy(manifest, strategy, tiles or 1, ranks)
    traits, planner = manifest.traits, Planner(manifest)
    rows, columns = traits.latent_size(size)
    check_size(manifest, part, rows * traits.stride, columns * traits.stride)
    make_grid = _grid(traits, strategy, ranks * (tiles or 1))
    if make_grid is None:
        full, across = manifest.oriented(rows, columns)
        job = Job(part, Geometry(full, across, min(ranks, full) - 1, ranks), footprint=footprint)
        return planner.choose(job, tiles, budget)
    grid = make_grid((rows, columns))
    lines = manifest.oriented(*(max(len(tile[axis].read) for tile in grid.tiles) for axis in (0, 1)))

    def plan(batch: int) -> Plan:
        job = Job(part, Geometry(*lines, batch=batch), footprint=footprint)
        return planner.choose(job, None if strategy == "patch" else tiles, budget)

    return largest_batch(1 if traits.windows is None else min(MAX_BATCH, -(-len(grid.tiles) // ranks)), plan)
