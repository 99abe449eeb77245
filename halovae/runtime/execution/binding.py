"""Binds a schedule to memory once, as a list of closures, so that a chunk costs little more than its kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from halovae.runtime.backends.base import Backend, StageFunction
from halovae.runtime.execution.pool import Ring, Slots, view
from halovae.runtime.planning import instructions as ins
from halovae.runtime.planning.planner import Plan
from halovae.runtime.ranks.link import Link


@dataclass
class Chunk:
    """What differs from one run of a schedule to the next. `source` and `result` are (T, B, C, H, W)."""

    source: Tensor
    result: Tensor
    not_finite: Tensor
    bank: Any  # a Ring or Slots, as the schedule's arrangement has it
    in_flight: dict[ins.Send | ins.Transfer, Any] = field(default_factory=dict)


Action: TypeAlias = Callable[[Chunk], Any]


@dataclass
class Binder:
    arenas: Mapping[ins.Home, Tensor]
    scratch: Tensor
    kernels: Mapping[str, StageFunction]
    backend: Backend
    plan: Plan
    link: Link
    copy_stream: torch.cuda.Stream | None

    @property
    def dim(self) -> int:
        return self.plan.manifest.band_dim

    def tensor(self, buffer: ins.Buffer) -> Tensor:
        return view(self.arenas[buffer.home], buffer.offset, buffer, self.backend.channels_last(buffer.spec))

    def lines(self, lines: ins.Lines) -> Tensor:
        return self.tensor(lines.buffer).narrow(self.dim, lines.start, lines.length)

    def bind(self, instruction: ins.Instruction) -> Action:
        match instruction:
            case ins.Call():
                return self._call(instruction)
            case ins.Load(buffer, start):
                band, length = self.tensor(buffer), buffer.shape[self.dim]
                return lambda c: band.unflatten(0, c.source.shape[:2]).copy_(c.source.narrow(self.dim, start, length))
            case ins.Store():
                return self._store(instruction)
            case ins.Copy():
                target, source = self.lines(instruction.target), self.lines(instruction.source)
                return lambda _: target.copy_(source)
            case ins.Fill(lines, value):
                target = self.lines(lines)
                return lambda _: target.fill_(value)
            case ins.Merge():
                return self._merge(instruction)
            case ins.Send(title):
                sends = [(peer, self.tensor(buffer)) for peer, buffer in instruction.sends]
                receives = [(peer, self.tensor(buffer)) for peer, buffer in instruction.receives]
                return lambda c: c.in_flight.update({instruction: self.link.start(title, sends, receives)})
            case ins.Transfer():
                return self._transfer(instruction)
            case ins.Wait(ins.Send() as started):
                return lambda c: self.link.wait(c.in_flight.pop(started))
            case ins.Wait(started):
                return lambda c: c.in_flight.pop(started).wait() if self.copy_stream else None

    def _call(self, call: ins.Call) -> Action:
        kernel = self.kernels[call.step.stage]
        fixed = {buffer: self.tensor(buffer) for buffer in (*call.inputs, *call.outputs) if buffer.cache is None}
        sizes = self.plan.job.geometry.sizes(self.plan.manifest, len(call.lines))
        spent = [buffer.cache for buffer in call.spent if buffer.cache]

        def run(chunk: Chunk) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            ring: Ring = chunk.bank
            inputs = [ring.read(b.cache) if b.cache else fixed[b] for b in call.inputs]
            outputs = [ring.write(b, self.backend.channels_last(b.spec)) if b.cache else fixed[b] for b in call.outputs]
            kernel(inputs, outputs, self.scratch, sizes)
            for key in spent:
                ring.take_back(key)
            return inputs, outputs

        return run

    def _store(self, store: ins.Store) -> Action:
        band, length = self.tensor(store.source), store.source.shape[self.dim]

        def run(chunk: Chunk) -> None:
            lines = chunk.result.narrow(self.dim, store.start, length)
            self.backend.store(lines, band.unflatten(0, lines.shape[:2]), self.plan.part.clamp, chunk.not_finite)

        return run

    def _merge(self, merge: ins.Merge) -> Action:
        parts, (mean, variance) = [self.tensor(buffer) for buffer in merge.sources], self.tensor(merge.target)
        weights = (mean.new_tensor(merge.lengths) / sum(merge.lengths)).view(-1, 1, 1)

        def run(_: Chunk) -> None:
            means, variances = torch.stack(parts, dim=1)
            torch.sum(means * weights, dim=0, out=mean)
            deviations = means - mean
            torch.sum(variances.addcmul_(deviations, deviations).mul_(weights), dim=0, out=variance)

        return run

    def _transfer(self, transfer: ins.Transfer) -> Action:
        def raw(buffer: ins.Buffer, bank: Slots) -> Tensor:
            block, start = (
                (bank.block, bank.offsets[buffer.cache]) if buffer.cache else (self.arenas[buffer.home], buffer.offset)
            )
            return block[start : start + buffer.nbytes]

        def copy(chunk: Chunk) -> None:
            for target, source in transfer.pairs:
                raw(target, chunk.bank).copy_(raw(source, chunk.bank), non_blocking=True)

        stream = self.copy_stream
        if stream is None:
            return copy

        def overlapped(chunk: Chunk) -> None:
            stream.wait_stream(torch.cuda.current_stream())  # earlier stages may still be using these bytes
            with torch.cuda.stream(stream):
                copy(chunk)
            chunk.in_flight[transfer] = stream.record_event()

        return overlapped
