"""Binds each instruction to its memory once, as a closure, so that a chunk costs little more than its kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from halovae.runtime.backends.base import Backend, StageFunction
from halovae.runtime.execution.banks import Ring, Slots
from halovae.runtime.execution.pool import view
from halovae.runtime.planning.instructions import (
    Buffer,
    Call,
    Communicate,
    Copy,
    Fill,
    Home,
    Instruction,
    Lines,
    Load,
    Merge,
    Store,
    Transfer,
    Wait,
)
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.ranks.link import InFlight, Link


@dataclass
class RunArguments:
    """What differs from one run of a schedule to the next. `source` and `result` are (T, B, C, H, W)."""

    source: Tensor
    result: Tensor
    not_finite: Tensor
    bank: Any  # a Ring or Slots, whichever the schedule's arrangement needs
    messages: dict[Communicate, InFlight] = field(default_factory=dict)  # started, and not yet waited for
    transfers: dict[Transfer, torch.cuda.Event] = field(default_factory=dict)  # likewise


class CallTensors(NamedTuple):
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


# Carries out one instruction. That of a Call returns its CallTensors, for tracing.
Action: TypeAlias = Callable[[RunArguments], Any]


@dataclass
class Binder:
    """Binds the schedule of one of a plan's programs."""

    plan: RankPlan
    program_index: int
    arenas: Mapping[Home, Tensor]
    stage_functions: Mapping[str, StageFunction]
    backend: Backend
    link: Link
    copy_stream: torch.cuda.Stream | None

    def bind(self, instruction: Instruction) -> Action:
        match instruction:
            case Call():
                return self._call(instruction)
            case Load():
                return self._load(instruction)
            case Store():
                return self._store(instruction)
            case Copy():
                target, source = self.lines(instruction.target), self.lines(instruction.source)
                return lambda _: target.copy_(source)
            case Fill():
                target, value = self.lines(instruction.target), instruction.value
                return lambda _: target.fill_(value)
            case Merge():
                return self._merge(instruction)
            case Communicate():
                return self._communicate(instruction)
            case Transfer():
                return self._transfer(instruction)
            case Wait():
                return self._wait(instruction.started)

    @property
    def band_dim(self) -> int:
        return self.plan.manifest.band_dim

    @cached_property
    def scratch(self) -> Tensor:
        return self.arenas["device"][self.plan.activation_bytes : self.plan.device_arena_bytes]

    def offset(self, buffer: Buffer) -> int:
        placements = self.plan.device_placements if buffer.home == "device" else self.plan.host_placements
        return placements[self.program_index].offsets[buffer]

    def tensor(self, buffer: Buffer) -> Tensor:
        return view(self.arenas[buffer.home], self.offset(buffer), buffer, self.backend.channels_last(buffer.spec))

    def lines(self, lines: Lines) -> Tensor:
        return self.tensor(lines.buffer).narrow(self.band_dim, lines.start, lines.length)

    def _call(self, call: Call) -> Action:
        function = self.stage_functions[call.run.stage]
        # A cache moves around its ring from chunk to chunk. All other tensors stay where they are.
        fixed = {buffer: self.tensor(buffer) for buffer in (*call.inputs, *call.outputs) if buffer.cache is None}
        scratch = self.scratch
        sizes = self.plan.geometry.sizes(self.plan.manifest, len(call.lines))
        channels_last = self.backend.channels_last

        def action(arguments: RunArguments) -> CallTensors:
            ring: Ring = arguments.bank
            inputs = [fixed[buffer] if buffer.cache is None else ring.read(buffer.cache) for buffer in call.inputs]
            outputs = [
                fixed[buffer] if buffer.cache is None else ring.write(buffer, channels_last(buffer.spec))
                for buffer in call.outputs
            ]
            function(inputs, outputs, scratch, sizes)
            for key in call.expired_caches:
                ring.free(key)
            return CallTensors(inputs, outputs)

        return action

    def _load(self, load: Load) -> Action:
        band, length = self.tensor(load.target), load.target.shape[self.band_dim]

        def action(arguments: RunArguments) -> None:
            lines = arguments.source.narrow(self.band_dim, load.start, length)
            band.unflatten(0, lines.shape[:2]).copy_(lines)  # a buffer has frames and batch on one axis

        return action

    def _store(self, store: Store) -> Action:
        band, length = self.tensor(store.source), store.source.shape[self.band_dim]

        def action(arguments: RunArguments) -> None:
            lines = arguments.result.narrow(self.band_dim, store.start, length)
            self.backend.store(lines, band.unflatten(0, lines.shape[:2]), self.plan.part.clamp, arguments.not_finite)

        return action

    def _merge(self, merge: Merge) -> Action:
        sources = [self.tensor(buffer) for buffer in merge.sources]
        mean, variance = self.tensor(merge.target)
        weights = (mean.new_tensor(merge.lengths) / sum(merge.lengths)).view(-1, 1, 1)

        def action(_: RunArguments) -> None:
            # The union's variance is the weighted mean of: each band's variance, plus its mean's squared deviation.
            means, variances = torch.stack(sources, dim=1)
            torch.sum(means * weights, dim=0, out=mean)
            deviations = means - mean
            torch.sum(variances.addcmul_(deviations, deviations).mul_(weights), dim=0, out=variance)

        return action

    def _communicate(self, communicate: Communicate) -> Action:
        sends = [(peer, self.tensor(buffer)) for peer, buffer in communicate.sends]
        receives = [(peer, self.tensor(buffer)) for peer, buffer in communicate.receives]

        def action(arguments: RunArguments) -> None:
            arguments.messages[communicate] = self.link.start(communicate.title, sends, receives)

        return action

    def _transfer(self, transfer: Transfer) -> Action:
        def copy(arguments: RunArguments) -> None:
            for target, source in transfer.pairs:
                self._bytes(target, arguments.bank).copy_(self._bytes(source, arguments.bank), non_blocking=True)

        copy_stream = self.copy_stream
        if copy_stream is None:
            return copy

        def copy_beside_the_stages(arguments: RunArguments) -> None:
            copy_stream.wait_stream(torch.cuda.current_stream())  # earlier stages may still be using these bytes
            with torch.cuda.stream(copy_stream):
                copy(arguments)
            arguments.transfers[transfer] = copy_stream.record_event()

        return copy_beside_the_stages

    def _bytes(self, buffer: Buffer, bank: Slots) -> Tensor:
        if buffer.cache is None:
            block, start = self.arenas[buffer.home], self.offset(buffer)
        else:
            block, start = bank.block, bank.offsets[buffer.cache]
        return block[start : start + buffer.nbytes]

    def _wait(self, started: Communicate | Transfer) -> Action:
        if isinstance(started, Communicate):
            return lambda arguments: self.link.wait(arguments.messages.pop(started))
        if self.copy_stream is None:
            return lambda _: None  # on a CPU, the copies were complete when they returned
        return lambda arguments: arguments.transfers.pop(started).wait()
