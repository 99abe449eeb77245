"""Which worker and which timeline a request gets."""

from halovae.errors import InputError
from halovae.manifest import Manifest
from halovae.runtime.executor import Executor
from halovae.runtime.geometry import Geometry
from halovae.runtime.inputs import check_size
from halovae.runtime.planner import Job, Plan, Planner
from halovae.runtime.timeline import Timeline
from halovae.runtime.workers import BandWorker, Gather, Worker
from halovae.traits import PartName, Traits

STRATEGIES = ("exact",)


def check_strategy(manifest: Manifest, strategy: str, tiles: int, ranks: int) -> None:
    if strategy not in STRATEGIES:
        raise InputError(f"unknown strategy {strategy!r}; choose from {', '.join(STRATEGIES)}")
    banded = all(part.banded for part in manifest.parts.values())
    if strategy == "exact" and not banded and tiles * ranks > 1:
        raise InputError("a bundle exported with --whole runs as one band; export it without, to use tiles or ranks")


def make_timeline(traits: Traits, part: PartName) -> Timeline:
    return Timeline(traits.time_stride or 1 if part == "encoder" else 1)


def make_worker(executor: Executor, part: PartName, strategy: str, gather: Gather, still: bool) -> Worker:
    return BandWorker(executor, part, gather, still)


def plan_for(
    manifest: Manifest,
    part: PartName,
    size: tuple[int, int],
    ranks: int = 1,
    tiles: int | None = None,
    budget: int | None = None,
    strategy: str = "exact",
) -> Plan:
    """What the busiest rank would do at `size` pixels, which are rounded up as the command line pads them."""
    check_strategy(manifest, strategy, tiles or 1, ranks)
    stride = manifest.traits.stride
    rows, columns = (-(-side // stride) for side in size)
    check_size(manifest, part, rows * stride, columns * stride)
    full, across = manifest.oriented(rows, columns)
    return Planner(manifest).choose(Job(part, Geometry(full, across, min(ranks, full) - 1, ranks)), tiles, budget)
