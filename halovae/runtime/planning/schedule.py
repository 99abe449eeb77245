"""Unrolls a program over one rank's bands into a list of instructions. Nothing here touches a tensor."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

from halovae.bundle.manifest import Exchange, Manifest, Part, Program, Run
from halovae.runtime.planning.exchanges import ExchangeWriter
from halovae.runtime.planning.geometry import Geometry, divide
from halovae.runtime.planning.instructions import (
    Buffer,
    Call,
    Copy,
    Fill,
    Instruction,
    Lines,
    Load,
    Store,
    Transfer,
    Wait,
)


@dataclass(frozen=True)
class Arrangement:
    """How a rank fits its share into memory. Every arrangement computes the same thing.

    Caches are "bound" (stages read and write them in the bank), "copied" (to and from a bank on the device, so that no
    stage's addresses ever change), on the "host", or "dropped" (no chunk follows).
    """

    tiles: int
    slice_lines: int
    caches: Literal["bound", "copied", "host", "dropped"] = "bound"
    park: bool = False  # tiles that wait their turn keep their activations on the host

    def __str__(self) -> str:
        offloaded = ["caches"] * (self.caches == "host") + ["waiting activations"] * self.park
        where = f"{' and '.join(offloaded)} on the host" if offloaded else "all resident"
        return f"{self.tiles} tile{'s' * (self.tiles != 1)}, {where}"


def unroll(
    manifest: Manifest, part: Part, program: Program, geometry: Geometry, arrangement: Arrangement
) -> list[Instruction]:
    return _Unroller(manifest, part, program, geometry, arrangement).unroll() if geometry.own else []


class _Unroller:
    def __init__(
        self, manifest: Manifest, part: Part, program: Program, geometry: Geometry, arrangement: Arrangement
    ) -> None:
        self.part, self.program, self.geometry, self.arrangement = part, program, geometry, arrangement
        self.dim = manifest.band_dim
        self.bands = divide(geometry.own, arrangement.tiles)
        self.shape = cache(lambda name, lines: program.tensors[name].resolve(geometry.sizes(manifest, lines)))
        self.instructions: list[Instruction] = []
        self.held: dict[tuple[str, range], Buffer] = {}
        self.caches = {
            tensor: name for side in (program.caches_in, program.caches_out) for name, tensor in side.items()
        }
        self.last_reader = {name: step for step in program.steps if isinstance(step, Run) for name in step.inputs}
        self.writers: dict[int, ExchangeWriter] = {}
        self.readers: dict[str, list[ExchangeWriter]] = {}
        for index, step in enumerate(program.steps):
            if isinstance(step, Exchange):
                following = next(later for later in program.steps[index:] if isinstance(later, Run))
                title = part.stages[following.stage].title
                self.writers[index] = ExchangeWriter(step, title, geometry, self.bands, self.dim, self.allocate)
                for name in {*(halo.source for halo in step.halos), *step.moments, *step.gathers}:
                    self.readers.setdefault(name, []).append(self.writers[index])
        self.previous_turn = 0  # where the previous band's turn began; prefetches go there
        self.leaving: list[Instruction] = []  # waits for the previous turn's outgoing transfer

    def allocate(self, name: str, lines: int) -> Buffer:
        return Buffer(self.program.tensors[name], self.shape(name, lines))

    def unroll(self) -> list[Instruction]:
        program, emit = self.program, self.instructions
        for band in self.bands:
            source = self.allocate(program.input, len(band))
            emit.append(Load(source, band.start * source.shape[self.dim] // len(band)))
            self.produced(program.input, band, source)
            if program.mask is not None:
                mask = self.held[program.mask, band] = self.allocate(program.mask, len(band))
                emit += [
                    Fill(Lines(mask, 0, 1), band.start > 0),
                    Fill(Lines(mask, 1, 1), band.stop < self.geometry.full),
                ]
        # The outer bands go first, so that their edges can travel while the inner ones are computed.
        order = [self.bands[0], *self.bands[:0:-1]] if self.geometry.ranks > 1 else self.bands
        for index, step in enumerate(program.steps):
            if isinstance(step, Run):
                following = self.writers.get(index + 1)
                for band in order:
                    self.turn(step, band)
                    if following is not None and not following.started and following.ready:
                        emit += following.start()
            else:
                writer = self.writers[index]
                emit += [*([] if writer.started else writer.start()), *writer.finish()]
                self.held |= writer.result
        return emit + self.leaving

    def produced(self, name: str, band: range, buffer: Buffer) -> None:
        self.held[name, band] = buffer
        for writer in self.readers.get(name, ()):
            self.instructions += writer.offer(name, band, buffer)
        if name == self.program.output:
            scale = buffer.shape[self.dim] // len(band)
            self.instructions.append(Store(buffer, (band.start - self.geometry.own.start) * scale))

    def in_bank(self, name: str, band: range) -> Buffer:
        return Buffer(self.program.tensors[name], self.shape(name, len(band)), "bank", (self.caches[name], band.start))

    def turn(self, step: Run, band: range) -> None:
        """One stage on one band, with the transfers that it needs."""
        bound = self.arrangement.caches == "bound"
        inputs = [self.in_bank(name, band) if name in self.caches else self.held[name, band] for name in step.inputs]
        arriving = Transfer([])
        for position, buffer in enumerate(inputs):
            if buffer.home == "host" or (buffer.home == "bank" and not bound):
                inputs[position] = Buffer(buffer.spec, buffer.shape)
                arriving.pairs.append((inputs[position], buffer))
        if arriving.pairs:
            self.instructions.insert(self.previous_turn, arriving)
        self.previous_turn = len(self.instructions)
        if arriving.pairs:
            self.instructions.append(Wait(arriving))

        outputs = [
            self.in_bank(name, band) if bound and name in self.caches else self.allocate(name, len(band))
            for name in step.outputs
        ]
        if self.part.stages[step.stage].sliced and len(band) > self.arrangement.slice_lines:
            self.call_in_slices(step, band, inputs, outputs)
        else:
            last = [b for name, b in zip(step.inputs, inputs, strict=True) if self.last_reader[name] is step]
            self.instructions.append(Call(step, band, inputs, outputs, [b for b in last if b.home == "bank"]))

        departing = Transfer([])
        for name, buffer in zip(step.outputs, outputs, strict=True):
            self.produced(name, band, buffer)
            if name in self.caches:
                if self.arrangement.caches in ("copied", "host"):
                    departing.pairs.append((self.in_bank(name, band), buffer))
            elif self.arrangement.park and len(self.bands) > 1 and name in self.last_reader and self.has_lines(name):
                self.held[name, band] = Buffer(buffer.spec, buffer.shape, "host")
                departing.pairs.append((self.held[name, band], buffer))
        self.instructions += self.leaving + ([departing] if departing.pairs else [])
        self.leaving = [Wait(departing)] if departing.pairs else []

    def has_lines(self, name: str) -> bool:
        return self.shape(name, 1) != self.shape(name, 2)

    def call_in_slices(self, step: Run, band: range, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        for lines in divide(band, -(-len(band) // self.arrangement.slice_lines)):
            sides = []
            for names, wholes in ((step.inputs, inputs), (step.outputs, outputs)):
                pieces, pairs = list(wholes), []
                for position, (name, whole) in enumerate(zip(names, wholes, strict=True)):
                    if self.has_lines(name):
                        piece = pieces[position] = self.allocate(name, len(lines))
                        length = piece.shape[self.dim]
                        start = (lines.start - band.start) * length // len(lines)
                        pairs.append((Lines(piece, 0, length), Lines(whole, start, length)))
                sides.append((pieces, pairs))
            (sliced_inputs, cut), (sliced_outputs, joined) = sides
            self.instructions += [Copy(piece, whole) for piece, whole in cut]
            self.instructions.append(Call(step, lines, sliced_inputs, sliced_outputs))
            self.instructions += [Copy(whole, piece) for piece, whole in joined]
