"""One rank's plan: its schedules, and the memory that they take.

The executor allocates its buffers by these very figures. What a stage needs inside, and what its weights take, comes
from the backend's footprint.
"""

from dataclasses import dataclass
from functools import cached_property

from halovae.bundle.engine_records import Limits
from halovae.bundle.manifest import Manifest, Program, Stage
from halovae.bundle.traits import PartName
from halovae.runtime.planning.arena import Lifetimes, Placement
from halovae.runtime.planning.arrangement import Arrangement
from halovae.runtime.planning.footprint import UNFUSED, Footprint
from halovae.runtime.planning.geometry import Geometry
from halovae.runtime.planning.instructions import CacheKey, Call, Instruction, aligned, buffers
from halovae.runtime.planning.schedule import unroll


@dataclass(frozen=True)
class PlanRequest:
    """What is to be planned."""

    part: PartName
    geometry: Geometry
    still: bool = False  # the clip is one chunk, so it needs no caches
    streams: int = 1  # that are open together: one for each item of a batch
    limits: Limits | None = None  # of the engines, if the backend has any
    fixed_addresses: bool = False  # the backend wants a call's tensors at the same addresses in every chunk
    footprint: Footprint = UNFUSED

    def programs(self, manifest: Manifest) -> tuple[Program, ...]:
        programs = manifest.parts[self.part].programs
        return programs[:1] if self.still else programs

    def stages(self, manifest: Manifest) -> dict[str, Stage]:
        stages = manifest.parts[self.part].stages
        return {run.stage: stages[run.stage] for program in self.programs(manifest) for run in program.runs}


class RankPlan:
    """A request in one arrangement. The planner tries many, so each figure is worked out only when it is asked for."""

    def __init__(self, manifest: Manifest, request: PlanRequest, arrangement: Arrangement) -> None:
        self.manifest, self.request, self.arrangement = manifest, request, arrangement
        self.geometry = request.geometry
        self.part = manifest.parts[request.part]
        self.programs = request.programs(manifest)
        self.stages = request.stages(manifest)
        self.weight_bytes = request.footprint.weight_bytes(self.stages.values())

    @cached_property
    def _bands(self) -> list[range]:
        return self.geometry.bands(self.arrangement.bands_per_rank)

    @cached_property
    def band_lines(self) -> int:
        """The latent lines of the tallest band."""
        return max(map(len, self._bands), default=0)

    @property
    def slice_lines(self) -> int:
        """The most latent lines that a sliced stage is called on."""
        return min(self.band_lines, self.arrangement.slice_lines)

    @cached_property
    def schedules(self) -> list[list[Instruction]]:
        """One for each program."""
        return [unroll(self.manifest, self.part, program, self.geometry, self.arrangement) for program in self.programs]

    # Caches

    @cached_property
    def cache_sizes(self) -> dict[CacheKey, int]:
        sizes = {}
        for schedule in self.schedules:
            for instruction in schedule:
                for buffer in buffers(instruction):
                    if buffer.cache is not None:
                        sizes[buffer.cache] = aligned(buffer.nbytes)
        return sizes

    @cached_property
    def bank_bytes(self) -> int:
        """The bank that holds one stream's caches."""
        total = sum(self.cache_sizes.values())
        if self.arrangement.caches != "in-place" or not self.cache_sizes:
            return total
        # A stage writes its new caches while its old ones are still alive, and the ring may leave a gap at its end.
        calls = [step for schedule in self.schedules for step in schedule if isinstance(step, Call)]
        most_written_at_once = max(self._new_cache_bytes(call) for call in calls)
        largest_gap = max(self.cache_sizes.values())
        return total + most_written_at_once + largest_gap

    def _new_cache_bytes(self, call: Call) -> int:
        return sum(self.cache_sizes[buffer.cache] for buffer in call.outputs if buffer.cache is not None)

    @property
    def device_cache_bytes(self) -> int:
        return 0 if self.arrangement.caches == "host" else self.bank_bytes * self.request.streams

    # Activations

    @cached_property
    def _device_lifetimes(self) -> list[Lifetimes]:
        return [Lifetimes(schedule, "device") for schedule in self.schedules]

    @cached_property
    def device_placements(self) -> list[Placement]:
        """Where each schedule's buffers lie in the device's arena."""
        return [lifetimes.place() for lifetimes in self._device_lifetimes]

    @cached_property
    def host_placements(self) -> list[Placement]:
        return [Lifetimes(schedule, "host").place() for schedule in self.schedules]

    @property
    def activation_bytes(self) -> int:
        return max(placement.arena_bytes for placement in self.device_placements)

    @property
    def host_arena_bytes(self) -> int:
        return max(placement.arena_bytes for placement in self.host_placements)

    # Scratch: what a stage needs inside

    @cached_property
    def attention_bytes(self) -> int:
        """The scratch of the sliced stages. It is part of `scratch_bytes`, not in addition to it."""
        sliced = [stage for stage in self.stages.values() if stage.sliced]
        return self._scratch_for(sliced, [lines for band in self._bands for lines in self.arrangement.slices(band)])

    @cached_property
    def scratch_bytes(self) -> int:
        unsliced = [stage for stage in self.stages.values() if not stage.sliced]
        return max(self.attention_bytes, self._scratch_for(unsliced, self._bands))

    def _scratch_for(self, stages: list[Stage], calls: list[range]) -> int:
        """Every length of `calls` counts, since an engine may need more for a band that is one line shorter."""
        most = 0
        for lines in {len(call) for call in calls}:
            sizes = self.geometry.sizes(self.manifest, lines)
            for stage in stages:
                most = max(most, self.request.footprint.scratch_bytes(stage, sizes))
        return most

    # Totals

    @cached_property
    def chunk_bytes(self) -> int:
        """One input chunk and three output chunks: this rank's share, the gathered frames, and the chunk before."""
        program = self.programs[-1]
        sizes = self.geometry.sizes(self.manifest, self.geometry.full)
        input_bytes = program.tensors[program.input].nbytes(sizes)
        output_bytes = program.tensors[program.output].nbytes(sizes)
        return (input_bytes + 3 * output_bytes) * self.request.streams

    @property
    def device_arena_bytes(self) -> int:
        """The device's arena holds the activations, and after them any scratch that the backend takes from the pool."""
        if self.request.footprint.pooled_scratch:
            return self.activation_bytes + self.scratch_bytes
        return self.activation_bytes

    @property
    def pooled_bytes(self) -> int:
        """All that the device's pool hands out."""
        return self.device_cache_bytes + self.device_arena_bytes

    @property
    def device_bytes(self) -> int:
        return self._bytes_besides_activations + self.activation_bytes

    @cached_property
    def min_device_bytes(self) -> int:
        """A lower bound of `device_bytes` that needs no placement, and so is cheaper to find."""
        return self._bytes_besides_activations + max(lifetimes.peak_bytes() for lifetimes in self._device_lifetimes)

    @property
    def _bytes_besides_activations(self) -> int:
        return self.weight_bytes + self.device_cache_bytes + self.scratch_bytes + self.chunk_bytes

    @property
    def host_bytes(self) -> int:
        banks = self.bank_bytes * self.request.streams if self.arrangement.caches == "host" else 0
        return banks + self.host_arena_bytes

    def fits(self, device_budget: int, host_budget: int | None) -> bool:
        """Each test is stricter than the one before it, and takes longer."""
        return (
            self.weight_bytes + self.scratch_bytes <= device_budget
            and self.min_device_bytes <= device_budget
            and self.device_bytes <= device_budget
            and (host_budget is None or self.host_bytes <= host_budget)
        )
