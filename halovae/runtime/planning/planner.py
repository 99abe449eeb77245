"""Predicts a rank's memory, and picks the fastest arrangement that fits.

The prediction is made from the very instructions that the executor runs, so its pool is not estimated but known.
What a stage needs inside, and what its weights take, is the backend's to say, through its footprint.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from halovae._util.units import format_bytes
from halovae.bundle.dtypes import item_bytes
from halovae.bundle.engine_records import Limits
from halovae.bundle.manifest import Manifest, Run, Stage
from halovae.bundle.traits import PartName
from halovae.errors import InputError, MemoryLimitError
from halovae.runtime.planning.arena import Lifetimes
from halovae.runtime.planning.footprint import UNFUSED, Footprint
from halovae.runtime.planning.geometry import Geometry
from halovae.runtime.planning.instructions import CacheKey, Call, Instruction, aligned, buffers
from halovae.runtime.planning.schedule import Arrangement, unroll

MAX_ELEMENTS = 2**31 - 1  # of one tensor, in TensorRT
_SLICE_ELEMENTS = 2**26  # of a sliced stage's largest tensor, such as attention's scores, where one line allows it
_TILE_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


@dataclass(frozen=True)
class Job:
    """What is to be planned."""

    part: PartName
    geometry: Geometry
    still: bool = False  # one chunk, and no caches
    streams: int = 1  # clips that are open together
    limits: Limits | None = None  # of the engines
    scratch: int | None = None  # if the backend states it and takes it from the pool
    fixed_addresses: bool = False
    footprint: Footprint = UNFUSED


class Plan:
    """A job in one arrangement. Sizes are bytes."""

    def __init__(self, manifest: Manifest, job: Job, arrangement: Arrangement) -> None:
        self.manifest, self.job, self.arrangement = manifest, job, arrangement
        self.part = manifest.parts[job.part]
        self.programs = self.part.programs[:1] if job.still else self.part.programs
        self.stages = stages_of(manifest, job)
        self.weights = job.footprint.weight_bytes(self.stages.values())

    @cached_property
    def schedules(self) -> list[list[Instruction]]:
        return [unroll(self.manifest, self.part, p, self.job.geometry, self.arrangement) for p in self.programs]

    @cached_property
    def slots(self) -> dict[CacheKey, int]:
        """The size of each cache."""
        banked = (b for schedule in self.schedules for step in schedule for b in buffers(step) if b.cache)
        return {buffer.cache: aligned(buffer.nbytes) for buffer in banked if buffer.cache}

    @cached_property
    def bank(self) -> int:
        """One stream's caches. Bound ones need a spare for the stage that is writing, and slack to wrap around."""
        spare = 0
        if self.arrangement.caches == "bound" and self.slots:
            calls = (step for schedule in self.schedules for step in schedule if isinstance(step, Call))
            spare = max(sum(self.slots[b.cache] for b in call.outputs if b.cache) for call in calls)
            spare += max(self.slots.values())
        return sum(self.slots.values()) + spare

    @cached_property
    def _lifetimes(self) -> list[Lifetimes]:
        return [Lifetimes(schedule, "device") for schedule in self.schedules]

    @cached_property
    def activations(self) -> int:
        return max(lifetimes.place() for lifetimes in self._lifetimes)

    @cached_property
    def parked(self) -> int:
        return max(Lifetimes(schedule, "host").place() for schedule in self.schedules)

    def _estimated_scratch(self, sliced: bool) -> int:
        band = -(-len(self.job.geometry.own) // self.arrangement.tiles)
        lines = min(band, self.arrangement.slice_lines) if sliced else band
        stages = [stage for stage in self.stages.values() if stage.sliced == sliced and lines]
        sizes = self.job.geometry.sizes(self.manifest, lines)
        return max((self.job.footprint.scratch_bytes(stage, sizes) for stage in stages), default=0)

    @cached_property
    def attention(self) -> int:
        """Part of the scratch, not in addition to it."""
        return self._estimated_scratch(sliced=True)

    @cached_property
    def scratch(self) -> int:
        if self.job.scratch is not None:
            return aligned(self.job.scratch)
        return max(self.attention, self._estimated_scratch(sliced=False))

    @cached_property
    def frames(self) -> int:
        """A chunk of input, and of output three: the band, the gathered frames, and the chunk before."""
        geometry, program = self.job.geometry, self.programs[-1]
        sizes = geometry.sizes(self.manifest, geometry.full)
        counts = [math.prod(program.tensors[name].resolve(sizes)) for name in (program.input, program.output)]
        return (counts[0] + 3 * counts[1]) * item_bytes(self.manifest.dtype) * self.job.streams

    @property
    def caches(self) -> int:
        """On the device."""
        return 0 if self.arrangement.caches == "host" else self.bank * self.job.streams

    @property
    def pooled(self) -> int:
        """What the device's pool hands out."""
        return self.caches + self.activations + (0 if self.job.scratch is None else self.scratch)

    @property
    def device(self) -> int:
        return self.weights + self.caches + self.activations + self.scratch + self.frames

    @property
    def host(self) -> int:
        return self.bank * self.job.streams - self.caches + self.parked

    @cached_property
    def at_least(self) -> int:
        """A lower bound of `device` that is cheaper to find."""
        return self.weights + self.caches + max(life.peak() for life in self._lifetimes) + self.scratch + self.frames

    def fits(self, budget: int) -> bool:
        return self.weights + self.scratch <= budget and self.at_least <= budget and self.device <= budget


def stages_of(manifest: Manifest, job: Job) -> dict[str, Stage]:
    part = manifest.parts[job.part]
    programs = part.programs[:1] if job.still else part.programs
    return {step.stage: part.stages[step.stage] for p in programs for step in p.steps if isinstance(step, Run)}


def _most(limit: int, allowed: Callable[[int], bool]) -> int:
    """The greatest count up to `limit` that is allowed, or 0."""
    low = 0
    while low < limit:
        middle = (low + limit + 1) // 2
        low, limit = (middle, limit) if allowed(middle) else (low, middle - 1)
    return low


class Planner:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._plan = lru_cache(maxsize=64)(lambda job, arrangement: Plan(manifest, job, arrangement))
        self._bounds = lru_cache(maxsize=256)(self._find_bounds)

    def choose(self, job: Job, tiles: int | None, budget: int | None, host_budget: int | None = None) -> Plan:
        """The first arrangement that fits. `tiles` is kept, unless bands that tall cannot run at all."""
        plans = []
        for arrangement in self._arrangements(job, tiles):
            plans.append(plan := self._plan(job, arrangement))
            if budget is None or (plan.fits(budget) and (host_budget is None or plan.host <= host_budget)):
                return plan
        assert budget is not None
        least = min(plans, key=lambda plan: plan.at_least)
        ways = ["give it more memory", "use more GPUs", "use a smaller frame"]
        ways += ["leave the number of tiles to the planner"] * (tiles is not None)
        ways += ["export in a 16-bit type"] * (self.manifest.dtype == "float32")
        ways += ["export without --whole"] * (not least.part.banded and self.manifest.traits.windows is None)
        host = f" and {format_bytes(least.host)} on the host" if least.host else ""
        host_free = f" and {format_bytes(host_budget)}" if least.host and host_budget is not None else ""
        raise MemoryLimitError(
            f"the {job.part} at {self._pixels(job)} needs at least {format_bytes(least.device)} on the device{host} "
            f"({least.arrangement}), and has {format_bytes(max(budget, 0))}{host_free}; {', or '.join(ways)}"
        )

    def _arrangements(self, job: Job, tiles: int | None) -> Iterator[Arrangement]:
        band, slice_lines = self._bounds(job)
        lines = max(len(job.geometry.own), 1)
        banded = self.manifest.parts[job.part].banded
        fewest = max(-(-lines // band), min(tiles or 1, lines)) if banded else 1
        counts = [fewest]
        if tiles is None and banded:
            counts += sorted({min(count, lines) for count in _TILE_COUNTS if min(count, lines) > fewest})
        if job.still:
            yield from (Arrangement(count, slice_lines, "dropped") for count in counts)
        else:
            resident = "copied" if job.fixed_addresses else "bound"
            yield from (Arrangement(count, slice_lines, resident) for count in counts)  # type: ignore[arg-type]
            yield from (Arrangement(count, slice_lines, "host") for count in counts)
        yield from (Arrangement(n, slice_lines, "dropped" if job.still else "host", True) for n in counts if n > 1)

    def _find_bounds(self, job: Job) -> tuple[int, int]:
        """The most lines in a band, and in a slice."""
        stages, lines = stages_of(self.manifest, job).values(), max(len(job.geometry.own), 1)

        def most_lines(sliced: bool, elements: int) -> int:
            def allowed(count: int) -> bool:
                sizes = job.geometry.sizes(self.manifest, count)
                return all(job.footprint.largest_tensor(s, sizes) <= elements for s in stages if s.sliced == sliced)

            return _most(lines, allowed)

        band = most_lines(False, MAX_ELEMENTS)
        if job.footprint.needs_slices:
            slice_lines = most_lines(True, _SLICE_ELEMENTS) or min(most_lines(True, MAX_ELEMENTS), 1)
        else:
            slice_lines = most_lines(True, MAX_ELEMENTS)
        banded = self.manifest.parts[job.part].banded
        if not slice_lines or band < (1 if banded else lines):
            remedy = "use a smaller frame" if banded else "export without --whole, so that it can be tiled"
            raise InputError(f"the {job.part} at {self._pixels(job)} needs a tensor of 2^31 elements or more; {remedy}")
        if job.limits is not None:
            return min(band, job.limits.band), min(slice_lines, job.limits.slice)
        return band, slice_lines

    def _pixels(self, job: Job) -> str:
        rows, columns = self.manifest.oriented(job.geometry.full, job.geometry.across)
        return f"{rows * self.manifest.traits.stride}x{columns * self.manifest.traits.stride}"
