"""What a program does with its tensors in a rank's bands, and the least memory that they can take."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from halovae.bundle.manifest import Manifest, Program, Run, Stage, TensorSpec
from halovae.runtime.planning.division import Arrangement, Geometry
from halovae.runtime.planning.instructions import Buffer, CacheKey


@dataclass(eq=False)
class Dataflow:
    """One program in one arrangement. A schedule and its lower bound both follow this."""

    manifest: Manifest
    program: Program
    stages: Mapping[str, Stage]
    geometry: Geometry
    arrangement: Arrangement
    strided_halos: bool  # a stage can read a halo's lines in the messages that brought them

    def __post_init__(self) -> None:
        program = self.program
        self.bands = self.geometry.bands(self.arrangement.bands_per_rank)
        self.cache_names = {tensor: name for name, tensor in [*program.caches_in.items(), *program.caches_out.items()]}
        self.last_reader = {name: run for run in program.runs for name in run.inputs}
        self._shapes: dict[tuple[TensorSpec, int], tuple[int, ...]] = {}

    def shape(self, name: str, lines: int) -> tuple[int, ...]:
        """Returns a tensor's shape in a band of so many latent lines."""
        spec = self.program.tensors[name]
        if (spec, lines) not in self._shapes:
            self._shapes[spec, lines] = spec.resolve(self.geometry.sizes(self.manifest, lines))
        return self._shapes[spec, lines]

    def grows_with_band(self, name: str) -> bool:
        return self.shape(name, 1) != self.shape(name, 2)

    def waits(self, name: str) -> bool:
        """Whether it is a band's activation that stays alive, while the other bands run, until its last reader."""
        return name in self.last_reader and name not in self.cache_names and self.grows_with_band(name)

    def new_buffer(self, name: str, lines: int) -> Buffer:
        return Buffer(self.program.tensors[name], self.shape(name, lines))

    def bank_buffer(self, name: str, band: range) -> Buffer:
        key = CacheKey(self.cache_names[name], band.start)
        return Buffer(self.program.tensors[name], self.shape(name, len(band)), "bank", key)

    @cached_property
    def stores(self) -> dict[tuple[str, range], Buffer]:
        """The buffer of each store's tensor in each band. Bands share the first one's, unless it grows with a band."""
        stores = {}
        for store, name in self.program.stores.items():
            for band in self.bands:
                owner = band if self.grows_with_band(name) else self.bands[0]
                key = CacheKey(store, owner.start)
                stores[name, band] = Buffer(
                    self.program.tensors[name], self.shape(name, len(owner)), "store", store=key
                )
        return stores

    @cached_property
    def bytes_by_band(self) -> list[dict[str, int]]:
        """For each band, the bytes of each tensor."""
        by_lines = {}
        for lines in set(map(len, self.bands)):
            sizes = self.geometry.sizes(self.manifest, lines)
            by_spec = {spec: spec.nbytes(sizes) for spec in set(self.program.tensors.values())}
            by_lines[lines] = {name: by_spec[spec] for name, spec in self.program.tensors.items()}
        return [by_lines[len(band)] for band in self.bands]

    def exchange_title(self, index: int) -> str:
        """Returns the title of the exchange at this step, which is that of the stage after it."""
        next_run = next(step for step in self.program.steps[index:] if isinstance(step, Run))
        return self.stages[next_run.stage].title


def least_activation_bytes(flow: Dataflow) -> int:
    """Returns a lower bound of a schedule's arena, without writing it."""
    arrangement, bands = flow.arrangement, flow.bytes_by_band
    if not bands:
        return 0
    shortest = min(bands, key=lambda band: band[flow.program.input])
    least = 0
    waiting: set[str] = set()
    for run in flow.program.runs:
        its_caches = [name for name in (*run.inputs, *run.outputs) if name in flow.cache_names]
        read = waiting.intersection(run.inputs)
        made = set(filter(flow.waits, run.outputs))
        spent = {name for name in read if flow.last_reader[name] is run}

        # While a band in the middle runs, the next one's inputs and the previous one's outputs are on their way.
        in_flight = 2 if len(bands) >= 3 else 1
        cache_copies = in_flight * _bytes(its_caches, [shortest]) if arrangement.stages_copy_caches else 0
        if arrangement.offload_activations:
            activations = in_flight * _bytes(read | made, [shortest])
        else:
            # The last band but one has the most new tensors beside it, and the second band the most old ones.
            edge = in_flight - 1
            late = _bytes(spent, [shortest]) + _bytes(made, bands) - edge * _most(made, bands)
            early = _bytes(made, [shortest]) + _bytes(spent, bands) - edge * _most(spent, bands)
            activations = _bytes(waiting - spent, bands) + max(late, early)
        least = max(least, cache_copies + activations)
        waiting = (waiting - spent) | made
    return least


def _bytes(names: Collection[str], bands: Sequence[Mapping[str, int]]) -> int:
    return sum(band[name] for band in bands for name in names)


def _most(names: Collection[str], bands: Sequence[Mapping[str, int]]) -> int:
    """Returns the bytes that these tensors have in the tallest band."""
    return sum(max(band[name] for band in bands) for name in names)
