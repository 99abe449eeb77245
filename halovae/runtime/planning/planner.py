"""Chooses the fastest plan that fits a budget."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from halovae._util.quantities import ceil_div, format_bytes
from halovae.bundle.engine_records import Limits
from halovae.bundle.manifest import Manifest
from halovae.bundle.traits import PartName
from halovae.errors import InputError, MemoryLimitError
from halovae.runtime.planning.division import Arrangement, CachePlace, Division, Geometry, check_size
from halovae.runtime.planning.footprint import UNFUSED, Footprint
from halovae.runtime.planning.plan import JoinedPrograms, PlanRequest, RankPlan

ANY_LENGTH = 2**31
MAX_ELEMENTS = 2**31 - 1  # of one tensor, in TensorRT
_SLICE_ELEMENTS = 2**26  # of a sliced stage's largest tensor, such as attention's scores, where one line allows it
_BAND_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # to try, when fewer bands do not fit
_REQUESTS_KEPT = 128
_SHORTER_CLIPS = "keep fewer frames: use a shorter clip, or for streams and engines a lower max_latent_frames"


class _MostLines(NamedTuple):
    """The most latent lines that a stage can be called on."""

    band: int
    slice: int


class Planner:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        # A plan keeps its figures, so a request that comes again costs a few comparisons, whatever its budget.
        self._plans_of: Callable[[PlanRequest], dict[Arrangement, RankPlan]]
        self._plans_of = lru_cache(maxsize=_REQUESTS_KEPT)(lambda request: {})
        self._most_lines = lru_cache(maxsize=_REQUESTS_KEPT)(self._find_most_lines)

    def choose(
        self,
        request: PlanRequest,
        bands_per_rank: int | None,
        device_budget: int | None,
        host_budget: int | None = None,
        larger: Iterable[PlanRequest] = (),
        is_allowed: Callable[[RankPlan], bool] = lambda plan: True,
    ) -> RankPlan:
        """Returns the first arrangement that fits, and that `is_allowed`.

        It keeps `bands_per_rank` and the batch of tiles, unless bands that tall or a batch that large cannot run.

        `larger` holds forms of the request that do more at once, the best first. The first that fits in that same
        arrangement takes the request's place: none is worth more bands, or memory on the host.
        """
        if request.limits is not None and request.geometry.batch > request.limits.batch:
            request = replace(request, geometry=replace(request.geometry, batch=request.limits.batch))
        for arrangement in self._arrangements(request, bands_per_rank):
            plan = self._plan(request, arrangement)
            if device_budget is None or (plan.fits(device_budget, host_budget) and is_allowed(plan)):
                return self._largest_that_fits(plan, larger, device_budget, is_allowed)
        assert device_budget is not None
        raise self._out_of_memory(request, bands_per_rank, device_budget, host_budget)

    def smallest(self, request: PlanRequest, bands_per_rank: int | None) -> RankPlan:
        """Returns the arrangement that needs the least of the device. Most can be ruled out without a schedule."""
        plans = [self._plan(request, each) for each in self._arrangements(request, bands_per_rank)]
        best, *others = sorted(plans, key=lambda plan: plan.rough_device_bytes)
        for plan in others:
            if plan.rough_device_bytes < best.min_device_bytes and plan.min_device_bytes < best.min_device_bytes:
                best = plan
        return best

    def _plan(self, request: PlanRequest, arrangement: Arrangement) -> RankPlan:
        plans = self._plans_of(request)
        if arrangement not in plans:
            plans[arrangement] = RankPlan(self.manifest, request, arrangement)
        return plans[arrangement]

    def _largest_that_fits(
        self, plan: RankPlan, larger: Iterable[PlanRequest], budget: int | None, is_allowed: Callable[[RankPlan], bool]
    ) -> RankPlan:
        if not plan.arrangement.is_resident:
            return plan
        for request in larger:
            most_lines = self._most_lines(request)
            if most_lines.band >= plan.band_lines and most_lines.slice > 0:
                candidate = self._plan(request, replace(plan.arrangement, slice_lines=most_lines.slice))
                if budget is None or (self._fits_on_the_device(candidate, budget) and is_allowed(candidate)):
                    return candidate
        return plan

    def _fits_on_the_device(self, plan: RankPlan, budget: int) -> bool:
        """Asks any prediction first, so that the engines of long programs are not loaded only to be ruled out."""
        prediction = plan.request.footprint.prediction
        if prediction is not None and plan.request.chunk_length > 1:
            predicted = self._plan(replace(plan.request, footprint=prediction), plan.arrangement)
            if not predicted.fits(budget, host_budget=None):
                return False
        return plan.fits(budget, host_budget=None)

    def _arrangements(self, request: PlanRequest, bands_per_rank: int | None) -> Iterator[Arrangement]:
        """Yields the fastest first: more bands cost little, caches on the host more, and activations there the most."""
        self._check_tensor_sizes(request)
        slice_lines = self._most_lines(request).slice
        band_counts = self._band_counts(request, bands_per_rank)
        cache_places: list[CachePlace]
        if request.still:
            cache_places = ["dropped"]
        elif request.fixed_addresses:
            cache_places = ["alternating", "copied", "host"]
        else:
            cache_places = ["in-place", "host"]

        for caches in cache_places:
            for count in band_counts:
                if count == 1 and self._has_joins(request):
                    yield Arrangement(count, slice_lines, caches, joined=True)
                yield Arrangement(count, slice_lines, caches)
        for count in band_counts:
            if count > 1:
                yield Arrangement(count, slice_lines, cache_places[-1], offload_activations=True)

    def _has_joins(self, request: PlanRequest) -> bool:
        longest = request.programs(self.manifest)[-1]
        return request.joined is not None and request.joined.programs[longest.name].steps != longest.steps

    def _check_tensor_sizes(self, request: PlanRequest) -> None:
        most_lines, banded = self._most_lines(request), self.manifest.parts[request.part].banded
        shortest_band = 1 if banded else _share_lines(request)
        if most_lines.slice == 0 or most_lines.band < shortest_band:
            remedy = "use a smaller frame" if banded else "export without --whole, so that it can be tiled"
            if self.manifest.parts[request.part].grows:
                remedy += f", or {_SHORTER_CLIPS}"
            raise InputError(f"{self._describe(request)} needs a tensor of 2^31 elements or more; {remedy}")

    def _band_counts(self, request: PlanRequest, bands_per_rank: int | None) -> list[int]:
        if not self.manifest.parts[request.part].banded:
            return [1]
        lines = _share_lines(request)
        fewest = ceil_div(lines, self._most_lines(request).band)
        if bands_per_rank is not None:
            return [max(fewest, min(bands_per_rank, lines))]
        counts = {min(count, lines) for count in _BAND_COUNTS}
        return [fewest, *sorted(count for count in counts if count > fewest)]

    def _find_most_lines(self, request: PlanRequest) -> _MostLines:
        band_lines = self._lines_within(MAX_ELEMENTS, request, sliced=False)
        slice_lines = self._lines_within(MAX_ELEMENTS, request, sliced=True)
        if request.footprint.needs_slices:
            preferred = max(self._lines_within(_SLICE_ELEMENTS, request, sliced=True), 1)
            slice_lines = min(slice_lines, preferred)
        if request.limits is not None:
            return _MostLines(min(band_lines, request.limits.band), min(slice_lines, request.limits.slice))
        return _MostLines(band_lines, slice_lines)

    def _lines_within(self, elements: int, request: PlanRequest, sliced: bool) -> int:
        """Returns the most lines of the rank's share on which no tensor of such stages exceeds `elements`, or 0."""
        stages = [stage for stage in request.stages(self.manifest).values() if stage.sliced == sliced]

        def largest_tensor(lines: int) -> int:
            sizes = request.geometry.sizes(self.manifest, lines)
            return max((request.footprint.largest_tensor(stage, sizes) for stage in stages), default=0)

        return bisect_right(range(1, _share_lines(request) + 1), elements, key=largest_tensor)

    def _out_of_memory(
        self, request: PlanRequest, bands_per_rank: int | None, device_budget: int, host_budget: int | None
    ) -> MemoryLimitError:
        smallest = self.smallest(request, bands_per_rank)
        needs = f"{format_bytes(smallest.device_bytes)} on the device"
        has = format_bytes(max(device_budget, 0))
        if smallest.host_bytes:
            needs += f" and {format_bytes(smallest.host_bytes)} on the host"
            if host_budget is not None:
                has += f" and {format_bytes(host_budget)}"

        remedies = self._remedies(smallest, bands_per_rank, device_budget)
        return MemoryLimitError(
            f"{self._describe(request)} needs at least {needs} ({smallest.arrangement}), and has {has}; "
            + ", or ".join(remedies)
        )

    def _remedies(self, smallest: RankPlan, bands_per_rank: int | None, device_budget: int) -> list[str]:
        remedies = ["give it more memory", "use more GPUs", "use a smaller frame"]
        scratch_remedy = smallest.request.footprint.scratch_remedy(device_budget)
        is_scratch_the_cause = smallest.device_bytes - smallest.scratch_bytes <= device_budget < smallest.device_bytes
        if scratch_remedy is not None and is_scratch_the_cause:
            if smallest.weight_bytes + smallest.scratch_bytes > device_budget:  # no frame would leave any room
                remedies = ["give it more memory"]
            remedies.insert(0, f"{format_bytes(smallest.scratch_bytes)} of that is scratch: {scratch_remedy}")
        if bands_per_rank is not None:
            remedies.append("leave the number of tiles to the planner")
        if smallest.part.grows and smallest.geometry.frames > 1:
            remedies.append(_SHORTER_CLIPS)
        if smallest.part.dtype == "float32":
            remedies.append("export in a 16-bit type")
        if not smallest.part.banded and self.manifest.traits.tiling is None:
            remedies.append("export without --whole")
        return remedies

    def _describe(self, request: PlanRequest) -> str:
        rows, columns = self.manifest.oriented(request.geometry.full, request.geometry.across)
        stride = self.manifest.traits.stride
        return f"the {request.part} at {rows * stride}x{columns * stride}"


def _share_lines(request: PlanRequest) -> int:
    """Returns the lines of the rank's share. A rank that has none is planned as if it had one."""
    return max(len(request.geometry.own_share), 1)


def larger_requests(
    manifest: Manifest, request: PlanRequest, longest: int = ANY_LENGTH, most_items: int = 1, most_pixels: int = 0
) -> list[PlanRequest]:
    """Returns the request with more items or longer chunks, the best first.

    A batch saves launches, which matters only for small chunks. So the chunk of a batch has at most `most_pixels`.
    """
    part, traits, geometry = manifest.parts[request.part], manifest.traits, request.geometry
    if request.limits is not None:
        longest = min(longest, request.limits.chunk_length)
        most_items = min(most_items, request.limits.most_items(request.still))
    lengths = [1]
    if request.footprint.takes_long_chunks and not request.still:
        lengths += [part.length(program) for program in part.long_programs if part.length(program) <= longest]
    lengths.reverse()

    frames = 1 if request.still else traits.time_stride or 1
    pixels = frames * geometry.full * geometry.across * traits.stride**2  # of one item in one step
    items = min(most_items, most_pixels // pixels)
    if not all(program.takes_batches for program in request.programs(manifest)):
        items = 1

    larger = []
    while items > 1:
        batched = replace(request, geometry=replace(geometry, batch=items))
        larger += [
            replace(batched, chunk_length=length) for length in lengths if items * length * pixels <= most_pixels
        ]
        items //= 2
    return larger + [replace(request, chunk_length=length) for length in lengths if length > 1]


def plan_largest_batch(geometry: Geometry, make_plan: Callable[[Geometry], RankPlan]) -> RankPlan:
    """Halves the batch of tiles until its plan fits."""
    while geometry.batch > 1:
        try:
            return make_plan(geometry)
        except MemoryLimitError:
            geometry = replace(geometry, batch=geometry.batch // 2)
    return make_plan(geometry)


def plan_busiest_rank(
    division: Division, part: PartName, pixel_size: tuple[int, int], make_plan: Callable[[Geometry], RankPlan]
) -> RankPlan:
    """Plans the most that any rank runs at once. The size is rounded up to whole latents, as the commands pad it."""
    traits = division.manifest.traits
    rows, columns = traits.latent_size(pixel_size)
    check_size(division.manifest, part, rows * traits.stride, columns * traits.stride)
    geometry = division.busiest_geometry((rows, columns))
    if division.uses_grid:
        geometry = replace(geometry, grid_bytes=division.grid_bytes(part, (rows, columns), items=1))
    return plan_largest_batch(geometry, make_plan)


def plan_offline(
    division: Division,
    part: PartName,
    pixel_size: tuple[int, int],
    budget: int | None = None,
    footprint: Footprint = UNFUSED,
    limits: Limits | None = None,
    joined: JoinedPrograms | None = None,
) -> RankPlan:
    """Plans for the busiest rank with no backend at hand, as `build` and `inspect` must."""
    planner = Planner(division.manifest)

    def make_plan(geometry: Geometry) -> RankPlan:
        request = PlanRequest(part, geometry, limits=limits, footprint=footprint, joined=joined)
        larger = larger_requests(division.manifest, request)
        return planner.choose(request, division.bands_per_rank, budget, larger=larger)

    return plan_busiest_rank(division, part, pixel_size, make_plan)
