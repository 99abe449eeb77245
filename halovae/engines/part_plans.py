"""What a part's engines are built for: the tallest band that fits the budget, and then as much at once as also fits.

One clip decides the band. A batch of stills and the long programs get only what it leaves, as they do in a run.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from halovae.bundle.engine_records import Limits
from halovae.bundle.manifest import Sizes, Stage
from halovae.bundle.traits import PartName
from halovae.runtime.planning.division import Division
from halovae.runtime.planning.footprint import Footprint
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.planning.planner import MAX_ELEMENTS, plan_offline


class AtOnce(NamedTuple):
    """The most that a build may try to do in one call."""

    stills: int
    chunk_length: int


class PartPlans(NamedTuple):
    """The largest requests that the engines will serve. All have the same bands and slices."""

    clip: RankPlan  # in chunks of one step
    stills: RankPlan | None  # of more than one
    long: RankPlan | None

    @property
    def limits(self) -> Limits:
        geometry = self.clip.geometry
        return Limits(
            full=geometry.full,
            across=geometry.across,
            band=self.clip.band_lines,
            slice=self.clip.slice_lines,
            batch=geometry.batch,
            frames=geometry.frames,
            stills=1 if self.stills is None else self.stills.geometry.batch,
            chunk_length=1 if self.long is None else self.long.request.chunk_length,
        )

    @property
    def device_bytes(self) -> int:
        return max(plan.device_bytes for plan in self if plan is not None)

    def lacks_scratch_for(self, key: str) -> bool:
        """Whether a stage needs more than one of the plans has set aside, by what their footprint has learnt since."""
        for plan in self:
            if plan is not None and key in plan.stages:
                stage = plan.stages[key]
                if plan.request.footprint.scratch_bytes(stage, _largest_call(plan, stage)) > plan.scratch_bytes:
                    return True
        return False


def plan_part(
    division: Division, part: PartName, size: tuple[int, int], budget: int | None, most: AtOnce, footprint: Footprint
) -> PartPlans:
    """Raises if not even one clip fits."""
    clip = plan_offline(division, part, size, budget, footprint)
    if division.uses_grid or clip.arrangement.offload_activations:
        return PartPlans(clip, stills=None, long=None)
    stills = _first_that_fits(_batches_of_stills(clip, most.stills), budget)
    return PartPlans(clip, stills, long=_first_that_fits(_long_chunks(clip, most.chunk_length), budget))


def _batches_of_stills(clip: RankPlan, items: int) -> Iterator[RankPlan]:
    if not clip.programs[0].takes_batches:
        return
    while items > 1:
        request = replace(clip.request, geometry=replace(clip.geometry, batch=items), still=True)
        yield RankPlan(clip.manifest, request, replace(clip.arrangement, caches="dropped"))
        items //= 2


def _long_chunks(clip: RankPlan, longest: int) -> Iterator[RankPlan]:
    if not clip.arrangement.is_resident:
        return
    for length in map(clip.part.length, reversed(clip.part.long_programs)):
        if length <= longest:
            yield RankPlan(clip.manifest, replace(clip.request, chunk_length=length), clip.arrangement)


def _first_that_fits(plans: Iterable[RankPlan], budget: int | None) -> RankPlan | None:
    for plan in plans:
        footprint = plan.request.footprint
        largest = max(footprint.largest_tensor(stage, _largest_call(plan, stage)) for stage in plan.stages.values())
        if largest <= MAX_ELEMENTS and (budget is None or plan.fits(budget, host_budget=None)):
            return plan
    return None


def _largest_call(plan: RankPlan, stage: Stage) -> Sizes:
    return plan.geometry.sizes(plan.manifest, plan.slice_lines if stage.sliced else plan.band_lines)
