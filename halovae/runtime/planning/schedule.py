"""Turns a program into the instructions of one rank, over all of its bands."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from halovae.bundle.manifest import Exchange, Manifest, Program, Run, Stage, TensorSpec
from halovae.runtime.planning.division import Arrangement, Geometry
from halovae.runtime.planning.exchanges import ExchangeWriter, empty_exchange
from halovae.runtime.planning.instructions import (
    Append,
    AsyncCopy,
    Buffer,
    CacheKey,
    Copy,
    Fill,
    Instruction,
    Lines,
    Load,
    RunStage,
    SetNumber,
    Wait,
    WriteResult,
)


class Dataflow:
    """What a program does with its tensors. A schedule and its lower bound both follow this."""

    def __init__(self, manifest: Manifest, program: Program, geometry: Geometry) -> None:
        self.program, self.manifest, self.geometry = program, manifest, geometry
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


def unroll(
    flow: Dataflow, stages: Mapping[str, Stage], arrangement: Arrangement, strided_halos: bool
) -> list[Instruction]:
    """Returns the schedule of one chunk. A rank that has no lines only takes part in the exchanges."""
    program, geometry = flow.program, flow.geometry
    if geometry.own_share:
        return _Unroller(flow, stages, arrangement, strided_halos).unroll()
    instructions = []
    for index, step in enumerate(program.steps):
        if isinstance(step, Exchange):
            instructions += empty_exchange(_exchange_title(stages, program, index), geometry.ranks)
    return instructions


def _exchange_title(stages: Mapping[str, Stage], program: Program, index: int) -> str:
    """Returns the title of an exchange, which is that of the stage after it."""
    next_run = next(step for step in program.steps[index:] if isinstance(step, Run))
    return stages[next_run.stage].title


@dataclass
class _BandTask:
    """One stage on one band."""

    fetch: AsyncCopy = field(default_factory=AsyncCopy)  # brings in the inputs that the stage cannot reach
    work: list[Instruction] = field(default_factory=list)
    write_back: AsyncCopy = field(default_factory=AsyncCopy)  # takes out the outputs that must not stay in the arena
    exchange: list[Instruction] = field(default_factory=list)  # what comes between this task and the next


def _overlap_copies(loads: list[Instruction], tasks: list[_BandTask]) -> list[Instruction]:
    """Orders the tasks so that while task i works, task i + 1 is fetched and task i - 1 is written back.

    A task never fetches what the task just before it writes back: a cache is for the next chunk, and activations
    leave the device only if there are several bands, so that two tasks in a row belong to different bands.
    """
    no_task = _BandTask()
    tasks_before = [no_task, *tasks[:-1]]
    tasks_after = [*tasks[1:], no_task]

    instructions = _start(tasks[0].fetch) + loads
    for before, task, after in zip(tasks_before, tasks, tasks_after, strict=True):
        instructions += _start(after.fetch)
        instructions += _wait(task.fetch)
        instructions += task.work
        instructions += _wait(before.write_back)
        instructions += _start(task.write_back)
        instructions += task.exchange
    return instructions + _wait(tasks[-1].write_back)


def _start(transfer: AsyncCopy) -> list[Instruction]:
    return [transfer] if transfer.pairs else []


def _wait(transfer: AsyncCopy) -> list[Instruction]:
    return [Wait(transfer)] if transfer.pairs else []


class _Unroller:
    def __init__(
        self, flow: Dataflow, stages: Mapping[str, Stage], arrangement: Arrangement, strided_halos: bool
    ) -> None:
        self.flow, self.stages, self.arrangement, self.strided_halos = flow, stages, arrangement, strided_halos
        self.program, self.geometry, self.band_dim = flow.program, flow.geometry, flow.manifest.band_dim
        self.bands = self.geometry.bands(arrangement.bands_per_rank)
        self.buffers: dict[tuple[str, range], Buffer] = {}  # where each band's copy of each tensor is now

        self.writer_at_step: dict[int, ExchangeWriter] = {}
        self.writers_that_read: dict[str, list[ExchangeWriter]] = {}
        for index, step in enumerate(self.program.steps):
            if isinstance(step, Exchange):
                self.add_exchange_writer(index, step)

    def add_exchange_writer(self, index: int, exchange: Exchange) -> None:
        title = _exchange_title(self.stages, self.program, index)
        writer = ExchangeWriter(
            exchange, title, self.geometry, self.bands, self.band_dim, self.new_buffer, self.strided_halos
        )
        self.writer_at_step[index] = writer
        for name in set(exchange.inputs):
            self.writers_that_read.setdefault(name, []).append(writer)

    def unroll(self) -> list[Instruction]:
        loads = [instruction for band in self.bands for instruction in self.load(band)]
        tasks: list[_BandTask] = []
        for index, step in enumerate(self.program.steps):
            if isinstance(step, Run):
                tasks += self.run_on_all_bands(step, next_exchange=self.writer_at_step.get(index + 1))
            elif tasks:
                tasks[-1].exchange += self.finish_exchange(self.writer_at_step[index]) + self.append_to_stores(step)
            else:  # an exchange of the chunk's input
                loads += self.finish_exchange(self.writer_at_step[index]) + self.append_to_stores(step)
        return _overlap_copies(loads, tasks)

    def load(self, band: range) -> list[Instruction]:
        """Loads a band's lines of the chunk's input, and tells it on which sides it has a neighbour."""
        source = self.new_buffer(self.program.input, len(band))
        instructions: list[Instruction] = [Load(source, band.start * self.scale(source, band))]
        instructions += self.publish(self.program.input, band, source)
        if self.program.mask is not None:
            mask = self.new_buffer(self.program.mask, len(band))
            self.buffers[self.program.mask, band] = mask
            instructions.append(Fill(Lines(mask, 0, 1), band.start > 0))
            instructions.append(Fill(Lines(mask, 1, 1), band.stop < self.geometry.full))
        for name, tensor in self.program.numbers.items():
            self.buffers[tensor, band] = self.new_buffer(tensor, len(band))
            instructions.append(SetNumber(self.buffers[tensor, band], name))
        return instructions

    def run_on_all_bands(self, run: Run, next_exchange: ExchangeWriter | None) -> list[_BandTask]:
        order = self.bands
        if self.geometry.ranks > 1:
            # The two outer bands go first, so that their edges can travel while the inner ones are computed.
            order = [self.bands[0], *reversed(self.bands[1:])]
        tasks = []
        for band in order:
            task = self.run_on_band(run, band)
            if next_exchange is not None and not next_exchange.started and next_exchange.can_start_early:
                task.exchange += next_exchange.start()
            tasks.append(task)
        return tasks

    def finish_exchange(self, writer: ExchangeWriter) -> list[Instruction]:
        instructions = [] if writer.started else writer.start()
        self.buffers |= writer.outputs
        return instructions + writer.finish()

    def append_to_stores(self, exchange: Exchange) -> list[Instruction]:
        names = {tensor: name for name, tensor in self.program.stores.items()}
        instructions: list[Instruction] = []
        for gathered, tensor in exchange.appends.items():
            store = replace(self.new_buffer(tensor, 0), home="store", store=names[tensor])  # it has no band's lines
            self.buffers |= {(tensor, band): store for band in self.bands}
            instructions.append(Append(store, self.buffers[gathered, self.bands[0]]))
        return instructions

    def run_on_band(self, run: Run, band: range) -> _BandTask:
        task = _BandTask()
        inputs = [self.input_buffer(name, band, task) for name in run.inputs]
        outputs = [self.output_buffer(name, band) for name in run.outputs]
        if self.stages[run.stage].sliced and len(band) > self.arrangement.slice_lines:
            task.work += self.call_in_slices(run, band, inputs, outputs)
        else:
            task.work.append(RunStage(run, band, inputs, outputs, self.expired_caches(run, inputs)))
        for name, buffer in zip(run.outputs, outputs, strict=True):
            task.work += self.publish(name, band, buffer)
            self.write_back_if_needed(name, band, buffer, task)
        return task

    def input_buffer(self, name: str, band: range, task: _BandTask) -> Buffer:
        """Returns the buffer that a stage reads. If the tensor is out of the stage's reach, the task fetches it."""
        stored = self.bank_buffer(name, band) if name in self.flow.cache_names else self.buffers[name, band]
        if stored.home in ("device", "store") or (stored.home == "bank" and self.arrangement.stages_use_bank):
            return stored
        fetched = Buffer(stored.spec, stored.shape)
        task.fetch.pairs.append((fetched, stored))
        return fetched

    def output_buffer(self, name: str, band: range) -> Buffer:
        if name in self.flow.cache_names and self.arrangement.stages_use_bank:
            return self.bank_buffer(name, band)
        return self.new_buffer(name, len(band))

    def expired_caches(self, run: Run, inputs: list[Buffer]) -> list[CacheKey]:
        return [
            buffer.cache
            for name, buffer in zip(run.inputs, inputs, strict=True)
            if buffer.cache is not None and self.flow.last_reader[name] is run
        ]

    def publish(self, name: str, band: range, buffer: Buffer) -> list[Instruction]:
        """Makes a new tensor known to later stages, to the exchanges that read it, and to the chunk's result."""
        self.buffers[name, band] = buffer
        instructions = []
        for writer in self.writers_that_read.get(name, ()):
            instructions += writer.offer(name, band, buffer)
        if name == self.program.output:
            start_in_share = band.start - self.geometry.own_share.start
            instructions.append(WriteResult(buffer, start_in_share * self.scale(buffer, band)))
        return instructions

    def write_back_if_needed(self, name: str, band: range, buffer: Buffer, task: _BandTask) -> None:
        if name in self.flow.cache_names:
            if self.arrangement.stages_copy_caches:
                task.write_back.pairs.append((self.bank_buffer(name, band), buffer))
            return
        if self.arrangement.offload_activations and len(self.bands) > 1 and self.flow.waits(name):
            self.buffers[name, band] = Buffer(buffer.spec, buffer.shape, "host")
            task.write_back.pairs.append((self.buffers[name, band], buffer))

    def call_in_slices(self, run: Run, band: range, inputs: list[Buffer], outputs: list[Buffer]) -> list[Instruction]:
        """Calls the stage on a few lines at a time. Each slice is copied out of the band, and its result back in."""
        instructions: list[Instruction] = []
        for lines in self.arrangement.slices(band):
            slice_inputs, input_pairs = self.slice_buffers(run.inputs, inputs, band, lines)
            slice_outputs, output_pairs = self.slice_buffers(run.outputs, outputs, band, lines)
            instructions += [Copy(in_slice, in_band) for in_slice, in_band in input_pairs]
            instructions.append(RunStage(run, lines, slice_inputs, slice_outputs))
            instructions += [Copy(in_band, in_slice) for in_slice, in_band in output_pairs]
        return instructions

    def slice_buffers(
        self, names: Sequence[str], band_buffers: list[Buffer], band: range, lines: range
    ) -> tuple[list[Buffer], list[tuple[Lines, Lines]]]:
        """Returns the buffers of one slice, and for each new one its lines paired with the same lines of the band."""
        buffers, pairs = [], []
        for name, band_buffer in zip(names, band_buffers, strict=True):
            if not self.flow.grows_with_band(name):  # such as gathered keys, all of which every slice reads
                buffers.append(band_buffer)
                continue
            buffer = self.new_buffer(name, len(lines))
            length = buffer.shape[self.band_dim]
            start = (lines.start - band.start) * self.scale(buffer, lines)
            buffers.append(buffer)
            pairs.append((Lines(buffer, 0, length), Lines(band_buffer, start, length)))
        return buffers, pairs

    def new_buffer(self, name: str, lines: int) -> Buffer:
        return Buffer(self.program.tensors[name], self.flow.shape(name, lines))

    def bank_buffer(self, name: str, band: range) -> Buffer:
        key = CacheKey(self.flow.cache_names[name], band.start)
        return Buffer(self.program.tensors[name], self.flow.shape(name, len(band)), "bank", key)

    def scale(self, buffer: Buffer, latent_lines: range) -> int:
        """Returns the buffer's lines for each latent line that it holds."""
        return buffer.shape[self.band_dim] // len(latent_lines)


def least_activation_bytes(flow: Dataflow, arrangement: Arrangement, bands: Sequence[Mapping[str, int]]) -> int:
    """Returns a lower bound of a schedule's arena, without writing it. `bands` has each tensor's bytes in each band."""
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
