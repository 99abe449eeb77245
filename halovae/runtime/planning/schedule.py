"""Turns a program into the instructions of one rank, over all of its bands."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from halovae.bundle.manifest import Exchange, Run
from halovae.runtime.planning.dataflow import Dataflow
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


def unroll(flow: Dataflow) -> list[Instruction]:
    """Returns the schedule of one chunk. A rank that has no lines only takes part in the exchanges."""
    if flow.bands:
        return _Unroller(flow).unroll()
    instructions = []
    for index, step in enumerate(flow.program.steps):
        if isinstance(step, Exchange) and step.inputs:
            instructions += empty_exchange(flow.exchange_title(index), flow.geometry.ranks)
    return instructions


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
    def __init__(self, flow: Dataflow) -> None:
        self.flow, self.program, self.arrangement, self.bands = flow, flow.program, flow.arrangement, flow.bands
        self.geometry, self.band_dim = flow.geometry, flow.manifest.band_dim
        self.buffers: dict[tuple[str, range], Buffer] = dict(flow.stores)  # where each band's tensors are now
        self.own_appends: dict[str, str] = {}  # the store of its band that each tensor is added to

        self.writer_at_step: dict[int, ExchangeWriter] = {}
        self.writers_that_read: dict[str, list[ExchangeWriter]] = {}
        for index, step in enumerate(self.program.steps):
            if not isinstance(step, Exchange):
                continue
            self.own_appends |= {name: store for name, store in step.appends.items() if flow.grows_with_band(store)}
            if step.inputs:  # one that only adds to the bands' own stores sends nothing
                self.writer_at_step[index] = ExchangeWriter(flow, step, flow.exchange_title(index))
                for name in set(step.inputs):
                    self.writers_that_read.setdefault(name, []).append(self.writer_at_step[index])

    def unroll(self) -> list[Instruction]:
        loads = [instruction for band in self.bands for instruction in self.load(band)]
        tasks: list[_BandTask] = []
        for index, step in enumerate(self.program.steps):
            if isinstance(step, Run):
                tasks += self.run_on_all_bands(step, next_exchange=self.writer_at_step.get(index + 1))
            elif index in self.writer_at_step:
                instructions = tasks[-1].exchange if tasks else loads  # with no task, it exchanges the chunk's input
                instructions += self.finish_exchange(self.writer_at_step[index]) + self.append_gathered(step)
        return _overlap_copies(loads, tasks)

    def load(self, band: range) -> list[Instruction]:
        """Loads a band's lines of the chunk's input, and tells it on which sides it has a neighbour."""
        source = self.flow.new_buffer(self.program.input, len(band))
        instructions: list[Instruction] = [Load(source, band.start * self.scale(source, band))]
        instructions += self.publish(self.program.input, band, source)
        if self.program.mask is not None:
            mask = self.flow.new_buffer(self.program.mask, len(band))
            self.buffers[self.program.mask, band] = mask
            instructions.append(Fill(Lines(mask, 0, 1), band.start > 0))
            instructions.append(Fill(Lines(mask, 1, 1), band.stop < self.geometry.full))
        for name, tensor in self.program.numbers.items():
            self.buffers[tensor, band] = self.flow.new_buffer(tensor, len(band))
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

    def append_gathered(self, exchange: Exchange) -> list[Instruction]:
        """Adds to the stores that all bands share."""
        band = self.bands[0]
        shared = {name: store for name, store in exchange.appends.items() if name not in self.own_appends}
        return [Append(self.buffers[store, band], self.buffers[name, band]) for name, store in shared.items()]

    def run_on_band(self, run: Run, band: range) -> _BandTask:
        task = _BandTask()
        inputs = [self.input_buffer(name, band, task) for name in run.inputs]
        outputs = [self.output_buffer(name, band) for name in run.outputs]
        if self.flow.stages[run.stage].sliced and len(band) > self.arrangement.slice_lines:
            task.work += self.call_in_slices(run, band, inputs, outputs)
        else:
            task.work.append(RunStage(run, band, inputs, outputs, self.expired_caches(run, inputs)))
        for name, buffer in zip(run.outputs, outputs, strict=True):
            task.work += self.publish(name, band, buffer)
            self.write_back_if_needed(name, band, buffer, task)
        return task

    def input_buffer(self, name: str, band: range, task: _BandTask) -> Buffer:
        """Returns the buffer that a stage reads. If the tensor is out of the stage's reach, the task fetches it."""
        stored = self.flow.bank_buffer(name, band) if name in self.flow.cache_names else self.buffers[name, band]
        if stored.home in ("device", "store") or (stored.home == "bank" and self.arrangement.stages_use_bank):
            return stored
        fetched = Buffer(stored.spec, stored.shape)
        task.fetch.pairs.append((fetched, stored))
        return fetched

    def output_buffer(self, name: str, band: range) -> Buffer:
        if name in self.flow.cache_names and self.arrangement.stages_use_bank:
            return self.flow.bank_buffer(name, band)
        return self.flow.new_buffer(name, len(band))

    def expired_caches(self, run: Run, inputs: list[Buffer]) -> list[CacheKey]:
        return [
            buffer.cache
            for name, buffer in zip(run.inputs, inputs, strict=True)
            if buffer.cache is not None and self.flow.last_reader[name] is run
        ]

    def publish(self, name: str, band: range, buffer: Buffer) -> list[Instruction]:
        """Makes a new tensor known to later stages, to the exchanges and stores that read it, and to the result."""
        self.buffers[name, band] = buffer
        instructions: list[Instruction] = []
        if name in self.own_appends:
            instructions.append(Append(self.buffers[self.own_appends[name], band], buffer))
        for writer in self.writers_that_read.get(name, ()):
            instructions += writer.offer(name, band, buffer)
        if name == self.program.output:
            start_in_share = band.start - self.geometry.own_share.start
            instructions.append(WriteResult(buffer, start_in_share * self.scale(buffer, band)))
        return instructions

    def write_back_if_needed(self, name: str, band: range, buffer: Buffer, task: _BandTask) -> None:
        if name in self.flow.cache_names:
            if self.arrangement.stages_copy_caches:
                task.write_back.pairs.append((self.flow.bank_buffer(name, band), buffer))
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
            buffer = self.flow.new_buffer(name, len(lines))
            length = buffer.shape[self.band_dim]
            start = (lines.start - band.start) * self.scale(buffer, lines)
            buffers.append(buffer)
            pairs.append((Lines(buffer, 0, length), Lines(band_buffer, start, length)))
        return buffers, pairs

    def scale(self, buffer: Buffer, latent_lines: range) -> int:
        """Returns the buffer's lines for each latent line that it holds."""
        return buffer.shape[self.band_dim] // len(latent_lines)
