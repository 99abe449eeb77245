"""A rank's plan for a request: its schedules, and the memory that they take.

The executor allocates its buffers by these very figures. What a stage needs inside, and what its weights take, comes
from the backend's footprint.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from halovae.bundle.engine_records import Limits
from halovae.bundle.manifest import Manifest, Part, Program, Stage
from halovae.bundle.traits import PartName
from halovae.runtime.planning.dataflow import Dataflow, least_activation_bytes
from halovae.runtime.planning.division import Arrangement, Geometry
from halovae.runtime.planning.footprint import UNFUSED, Footprint
from halovae.runtime.planning.instructions import Buffer, CacheKey, Instruction, Lifetimes, Placement, aligned
from halovae.runtime.planning.schedule import unroll

# How many of a chunk's results the request code holds at once, outside the arena. These must change as that code does.
RESULTS_HELD = 3  # this rank's share, the result that is made of it, and the caller's result of the chunk before
RESULTS_HELD_WITH_PEERS = 6  # also what the rank sends and receives
GRAPHS_PER_PROGRAM = 2  # one for each of two banks; each CUDA graph has an input and a result of its own


@dataclass(frozen=True, eq=False)
class JoinedPrograms:
    """A backend's variant of some of a part's programs, in which a stage may leave some of its work to the next.

    It is for a rank of one band. It moves fewer bytes than the manifest's programs, and takes more scratch.
    """

    programs: Mapping[str, Program]  # by name
    stages: Mapping[str, Stage]  # all that they run, by their keys
    exported_keys: Mapping[str, str]  # for each stage that the backend has changed, the key that the manifest gives it


@dataclass(frozen=True)
class PlanRequest:
    """What is to be planned."""

    part: PartName
    geometry: Geometry
    still: bool = False  # the clip is one chunk, so it needs no caches
    streams: int = 1  # that are open together: one for each item of a batch
    limits: Limits | None = None  # of the engines, if the backend has any
    fixed_addresses: bool = False  # chunks are to be CUDA graphs, which replay their kernels on the same addresses
    footprint: Footprint = UNFUSED
    chunk_length: int = 1  # of the longest program, in steps
    joined: JoinedPrograms | None = None  # if the backend has any
    only: tuple[str, ...] = ()  # the programs that the clip's segments take, if the model has any and they are known

    def exported(self, manifest: Manifest) -> Part:
        part = manifest.parts[self.part]
        if self.only:
            return part.with_only(self.only)
        return part.for_stills() if self.still else part

    def programs(self, manifest: Manifest) -> tuple[Program, ...]:
        """Returns those that a clip may need. The longest is the last."""
        part = self.exported(manifest)
        return part.programs[:1] if self.still else part.programs_up_to(self.chunk_length)

    def stages(self, manifest: Manifest) -> dict[str, Stage]:
        return manifest.parts[self.part].stages_of(self.programs(manifest))


class _UnrolledProgram(Dataflow):
    """A program with its schedule, and its buffers on the device. Each is worked out when it is asked for."""

    @cached_property
    def schedule(self) -> list[Instruction]:
        return unroll(self)

    @cached_property
    def on_device(self) -> Lifetimes:
        return Lifetimes(self.schedule, "device")


class RankPlan:
    """A request in one arrangement. The planner tries many, so each figure is worked out only when it is asked for."""

    def __init__(self, manifest: Manifest, request: PlanRequest, arrangement: Arrangement) -> None:
        self.manifest, self.request, self.arrangement = manifest, request, arrangement
        self.geometry = request.geometry
        self.part = request.exported(manifest)
        self.programs = list(request.programs(manifest))
        self._exported_keys: Mapping[str, str] = {}
        stages: Mapping[str, Stage] = self.part.stages
        if arrangement.joined:
            assert request.joined is not None
            self.programs = [request.joined.programs[program.name] for program in self.programs]
            stages, self._exported_keys = request.joined.stages, request.joined.exported_keys
        self.stages = {run.stage: stages[run.stage] for program in self.programs for run in program.runs}

    def __str__(self) -> str:
        words = [str(self.arrangement)]
        if self.request.chunk_length > 1:
            words.append(f"{self.request.chunk_length} latent frames at a time")
        return ", ".join(words)

    def index_of(self, program: Program) -> int:
        """Returns the place of one of the manifest's programs in `programs`, and so in `schedules`."""
        return [own.name for own in self.programs].index(program.name)

    def exported_key(self, key: str) -> str:
        """Returns the manifest's key for one of `stages`."""
        return self._exported_keys.get(key, key)

    @cached_property
    def weight_bytes(self) -> int:
        by_stage = map(self.request.footprint.weights, self.stages.values())
        return sum({name: nbytes for weights in by_stage for name, nbytes in weights.items()}.values())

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
    def _unrolled(self) -> list[_UnrolledProgram]:
        settings = (self.stages, self.geometry, self.arrangement, self.request.footprint.takes_strided_halos)
        return [_UnrolledProgram(self.manifest, program, *settings) for program in self.programs]

    @cached_property
    def schedules(self) -> list[list[Instruction]]:
        """One for each program."""
        return [each.schedule for each in self._unrolled]

    # Caches

    @cached_property
    def cache_sizes(self) -> dict[CacheKey, int]:
        sizes: dict[CacheKey, int] = {}
        if self.arrangement.caches == "dropped":
            return sizes
        for each in self._unrolled:
            for band, nbytes in zip(self._bands, each.bytes_by_band, strict=True):
                for cache, name in each.program.caches_out.items():
                    key = CacheKey(cache, band.start)
                    sizes[key] = max(sizes.get(key, 0), aligned(nbytes[name]))
        return sizes

    @cached_property
    def bank_bytes(self) -> int:
        """The bank that holds one stream's caches."""
        total = sum(self.cache_sizes.values())
        if self.arrangement.caches == "alternating":
            return 2 * total
        if self.arrangement.caches != "in-place" or not self.cache_sizes:
            return total
        # A stage writes its new caches while its old ones are still alive, and the ring may leave a gap at its end.
        largest_gap = max(self.cache_sizes.values())
        return total + max(map(self._most_new_cache_bytes, self.programs)) + largest_gap

    def _most_new_cache_bytes(self, program: Program) -> int:
        """Returns the most that one call of a stage writes into the bank."""
        first_line = max(self._bands, key=len).start
        sizes = {name: self.cache_sizes[CacheKey(cache, first_line)] for cache, name in program.caches_out.items()}
        return max(sum(sizes.get(name, 0) for name in run.outputs) for run in program.runs)

    @cached_property
    def stores(self) -> dict[CacheKey, Buffer]:
        """Each store once. A rank that has no lines has none."""
        return {buffer.store: buffer for buffer in self._unrolled[-1].stores.values() if buffer.store is not None}

    @cached_property
    def store_bytes(self) -> int:
        """One stream's stores, when they are full."""
        return sum(aligned(buffer.nbytes) for buffer in self.stores.values())

    @property
    def device_cache_bytes(self) -> int:
        bank_bytes = 0 if self.arrangement.caches == "host" else self.bank_bytes
        return (bank_bytes + self.store_bytes) * self.request.streams

    # Activations

    @cached_property
    def device_placements(self) -> list[Placement]:
        """Where each schedule's buffers lie in the device's arena."""
        return [each.on_device.placement for each in self._unrolled]

    @cached_property
    def host_placements(self) -> list[Placement]:
        return [Lifetimes(schedule, "host").placement for schedule in self.schedules]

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
        slices = [lines for band in self._bands for lines in self.arrangement.slices(band)]
        return self._scratch_for(slices, sliced=True)

    @cached_property
    def scratch_bytes(self) -> int:
        most = max(self.attention_bytes, self._scratch_for(self._bands, sliced=False))
        # Graphs keep their scratch in a pool of their own, and each program runs once before it is captured.
        return 2 * most if self.request.fixed_addresses else most

    def _scratch_for(self, calls: list[range], sliced: bool) -> int:
        """Returns the most that any call needs. Every length counts: an engine may need more for a shorter band."""
        stages = [stage for stage in self.stages.values() if stage.sliced == sliced]
        sizes = [self.geometry.sizes(self.manifest, lines) for lines in set(map(len, calls))]
        return max((self.request.footprint.scratch_bytes(stage, each) for each in sizes for stage in stages), default=0)

    # Totals

    @cached_property
    def chunk_bytes(self) -> int:
        """The inputs and results that a request holds outside the arena, with the whole frames of a grid's tiles."""
        sizes = self.geometry.sizes(self.manifest, self.geometry.full)
        inputs = [program.tensors[program.input].nbytes(sizes) for program in self.programs]
        outputs = [program.tensors[program.output].nbytes(sizes) for program in self.programs]
        total = max(inputs) + (RESULTS_HELD if self.geometry.ranks == 1 else RESULTS_HELD_WITH_PEERS) * max(outputs)
        if len(self.programs) > 1 and self.manifest.traits.segments is not None:
            total += sum(outputs)  # each length of a segment has a result of its own, and the end of one may wait
        if self.request.fixed_addresses:
            total += GRAPHS_PER_PROGRAM * (sum(inputs) + sum(outputs))
        return total * self.request.streams + self.geometry.grid_bytes

    @property
    def kept_bytes(self) -> int:
        """What a stream keeps on the device while other requests take their turns."""
        return self.device_cache_bytes + self.chunk_bytes

    @property
    def device_arena_bytes(self) -> int:
        """The device's arena: the activations, and after them any scratch that the backend takes from the pool."""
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
        return self._bytes_besides_activations + max(each.on_device.peak_bytes for each in self._unrolled)

    @cached_property
    def _least_activation_bytes(self) -> int:
        return max(map(least_activation_bytes, self._unrolled))

    @property
    def rough_device_bytes(self) -> int:
        """A lower bound of `min_device_bytes` that needs no schedule, and so is cheaper still."""
        return self._bytes_besides_activations + self._least_activation_bytes

    @property
    def _bytes_besides_activations(self) -> int:
        return self.weight_bytes + self.device_cache_bytes + self.scratch_bytes + self.chunk_bytes

    @property
    def host_bytes(self) -> int:
        banks = self.bank_bytes * self.request.streams if self.arrangement.caches == "host" else 0
        return banks + self.host_arena_bytes

    def fits(self, device_budget: int, host_budget: int | None) -> bool:
        """Whether it keeps both budgets. Each test is stricter than the one before it, and takes longer."""
        return (
            self.weight_bytes + self.device_cache_bytes <= device_budget
            and self.weight_bytes + self.device_cache_bytes + self._least_activation_bytes <= device_budget
            and self.rough_device_bytes <= device_budget
            and self._activations_fit(device_budget - self._bytes_besides_activations)
            and (host_budget is None or self.host_bytes <= host_budget)
        )

    def _activations_fit(self, room: int) -> bool:
        """Tries the longest program first. It is the likeliest to fail, and then the others need no schedule."""
        for each in reversed(self._unrolled):
            if each.on_device.peak_bytes > room or each.on_device.placement.arena_bytes > room:
                return False
        return True
