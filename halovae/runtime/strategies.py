"""Which worker and which timeline a request gets."""

from halovae.errors import InputError
from halovae.manifest import Manifest
from halovae.runtime.executor import Executor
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
