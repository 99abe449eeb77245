"""Binds each instruction to its memory once, as a closure, so that a chunk costs little more than its kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from halovae.bundle.manifest import NumberName, Period
from halovae.runtime.backends.base import Backend, StageFunction
from halovae.runtime.execution.memory import Alternating, Ring, Slots, view
from halovae.runtime.planning.instructions import (
    Append,
    AsyncCopy,
    Buffer,
    CacheKey,
    Communicate,
    Copy,
    Fill,
    Home,
    Instruction,
    Lines,
    Load,
    Merge,
    RunStage,
    SetNumber,
    Spread,
    Sum,
    Wait,
    WriteResult,
)
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.ranks.transport import InFlight, Messages, Transport


class Numbers(NamedTuple):
    """What a program may take besides its frames. `NumberName` describes them."""

    step: int = 0
    flush: int = 0
    given: Mapping[str, float] = {}  # by the caller, for the whole clip

    def value_of(self, name: NumberName) -> float:
        return {"step": self.step, "flush": self.flush, **self.given}[name]


@dataclass
class RunArguments:
    """What differs from one run of a schedule to the next. `source` and `result` are (T, B, C, H, W)."""

    source: Tensor
    result: Tensor
    not_finite: Tensor
    bank: Any  # of the kind that the schedule's arrangement needs
    numbers: Numbers = field(default_factory=Numbers)
    stores: Mapping[CacheKey, Tensor] = field(default_factory=dict)  # each up to the chunk's last frame
    messages: dict[Communicate, InFlight] = field(default_factory=dict)  # started, and not yet waited for
    transfers: dict[AsyncCopy, torch.cuda.Event] = field(default_factory=dict)  # likewise
    has_used_copy_stream: bool = False


class CallTensors(NamedTuple):
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


# Carries out one instruction. That of a RunStage returns its CallTensors, for tracing, or None if it was left out.
Action: TypeAlias = Callable[[RunArguments], Any]


@dataclass
class Binder:
    """Binds the schedule of one of a plan's programs."""

    plan: RankPlan
    program_index: int
    arenas: Mapping[Home, Tensor]
    stage_functions: Mapping[str, StageFunction]
    backend: Backend
    transport: Transport
    copy_stream: torch.cuda.Stream | None

    def bind(self, instruction: Instruction) -> Action:
        match instruction:
            case RunStage():
                return self._run_stage(instruction)
            case Load():
                return self._load(instruction)
            case WriteResult():
                return self._write_result(instruction)
            case Copy():
                target, source = self.lines(instruction.target), self.lines(instruction.source)
                return lambda _: target.copy_(source)
            case Fill():
                target, value = self.lines(instruction.target), instruction.value
                return lambda _: target.fill_(value)
            case SetNumber():
                number, name = self.tensor(instruction.target), instruction.name
                return lambda arguments: number.fill_(arguments.numbers.value_of(name))
            case Append():
                return self._append(instruction)
            case Spread():
                return self._spread(instruction)
            case Merge():
                return self._merge(instruction)
            case Sum():
                return self._sum(instruction)
            case Communicate():
                return self._communicate(instruction)
            case AsyncCopy():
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
        start = placements[self.program_index].offsets[buffer.whole]
        return start if buffer.region is None else start + buffer.region.offset

    def tensor(self, buffer: Buffer) -> Tensor:
        arena, channels_last = self.arenas[buffer.home], self.backend.channels_last(buffer.spec)
        if buffer.region is None or buffer.region.line_step is None:
            return view(arena, self.offset(buffer), buffer, channels_last)
        one_line = list(buffer.shape)
        one_line[self.band_dim] = 1
        first_line = view(arena, self.offset(buffer), Buffer(buffer.spec, tuple(one_line)), channels_last)
        strides = list(first_line.stride())
        strides[self.band_dim] = buffer.region.line_step // first_line.element_size()
        return first_line.as_strided(buffer.shape, strides)

    def lines(self, lines: Lines) -> Tensor:
        return self.tensor(lines.buffer).narrow(self.band_dim, lines.start, lines.length)

    def _run_stage(self, call: RunStage) -> Action:
        function = self.stage_functions[call.run.stage]
        # A cache moves around its bank from chunk to chunk, and a store grows. All other tensors stay as they are.
        fixed = {buffer: self.tensor(buffer) for buffer in (*call.inputs, *call.outputs) if buffer.home in self.arenas}
        scratch = self.scratch
        sizes = self.plan.geometry.sizes(self.plan.manifest, len(call.lines))
        channels_last = self.backend.channels_last

        def moving_input(buffer: Buffer, arguments: RunArguments) -> Tensor:
            if buffer.store is not None:
                return arguments.stores[buffer.store]
            return arguments.bank.read(buffer, channels_last(buffer.spec))

        def action(arguments: RunArguments) -> CallTensors | None:
            bank: Ring | Alternating = arguments.bank
            inputs = [fixed[buffer] if buffer in fixed else moving_input(buffer, arguments) for buffer in call.inputs]
            outputs = [
                fixed[buffer] if buffer.cache is None else bank.write(buffer, channels_last(buffer.spec))
                for buffer in call.outputs
            ]
            is_needed = self._is_within(call.run.period, arguments.numbers)
            if is_needed:  # the caches move on either way, since a ring renews them all in turn
                function(inputs, outputs, scratch, sizes)
            for key in call.expired_caches:
                bank.free(key)
            return CallTensors(inputs, outputs) if is_needed else None

        return action

    def _is_within(self, period: Period | None, numbers: Numbers) -> bool:
        if period is None:
            return True
        length = self.plan.part.length(self.plan.programs[self.program_index])
        return period.includes(numbers.step, numbers.flush, length)

    def _load(self, load: Load) -> Action:
        band, length = self.tensor(load.target), load.target.shape[self.band_dim]

        def action(arguments: RunArguments) -> None:
            lines = arguments.source.narrow(self.band_dim, load.start, length)
            band.unflatten(0, lines.shape[:2]).copy_(lines)  # a buffer has frames and batch on one axis

        return action

    def _write_result(self, write: WriteResult) -> Action:
        band, length = self.tensor(write.source), write.source.shape[self.band_dim]
        period = self.plan.part.output_period

        def action(arguments: RunArguments) -> None:
            if not self._is_within(period, arguments.numbers):
                return
            lines = arguments.result.narrow(self.band_dim, write.start, length)
            self.backend.write_result(
                lines, band.unflatten(0, lines.shape[:2]), self.plan.part.clamp, arguments.not_finite
            )

        return action

    def _append(self, append: Append) -> Action:
        source, key = self.tensor(append.source), append.target.store
        assert key is not None
        frames = source.permute(0, 2, 3, 1) if source.ndim == 4 else source  # a store has its channels last
        return lambda arguments: arguments.stores[key][-len(frames) :].view(frames.shape).copy_(frames)

    def _spread(self, spread: Spread) -> Action:
        targets = [self._raw_bytes(buffer) for buffer in spread.targets]
        sources = [self._raw_bytes(spread.source)] * len(targets)
        return lambda _: torch._foreach_copy_(targets, sources)  # one launch for all

    def _merge(self, merge: Merge) -> Action:
        sources = [self.tensor(buffer) for buffer in merge.sources]
        function = self.backend.merger(self.tensor(merge.target), sources, merge.lengths)
        return lambda _: function()

    def _sum(self, instruction: Sum) -> Action:
        total = self.tensor(instruction.target)
        first, second, *others = map(self.tensor, instruction.sources)

        def action(_: RunArguments) -> None:
            torch.add(first, second, out=total)
            for term in others:
                total.add_(term)

        return action

    def _communicate(self, communicate: Communicate) -> Action:
        outgoing = Messages(self._raw_bytes(communicate.outgoing.buffer), communicate.outgoing.bytes_by_rank)
        incoming = Messages(self._raw_bytes(communicate.incoming.buffer), communicate.incoming.bytes_by_rank)

        def action(arguments: RunArguments) -> None:
            arguments.messages[communicate] = self.transport.start(communicate.title, outgoing, incoming)

        return action

    def _transfer(self, transfer: AsyncCopy) -> Action:
        def copy(arguments: RunArguments) -> None:
            for target, source in transfer.pairs:
                self._bytes(target, arguments.bank).copy_(self._bytes(source, arguments.bank), non_blocking=True)

        copy_stream = self.copy_stream
        if copy_stream is None:
            return copy

        def copy_beside_the_stages(arguments: RunArguments) -> None:
            arguments.has_used_copy_stream = True
            copy_stream.wait_stream(torch.cuda.current_stream())  # earlier stages may still be using these bytes
            with torch.cuda.stream(copy_stream):
                copy(arguments)
            arguments.transfers[transfer] = copy_stream.record_event()

        return copy_beside_the_stages

    def _bytes(self, buffer: Buffer, bank: Slots) -> Tensor:
        if buffer.cache is None:
            return self._raw_bytes(buffer)
        start = bank.offsets[buffer.cache]
        return bank.block[start : start + buffer.nbytes]

    def _raw_bytes(self, buffer: Buffer) -> Tensor:
        start = self.offset(buffer)
        return self.arenas[buffer.home][start : start + buffer.nbytes]

    def _wait(self, started: Communicate | AsyncCopy) -> Action:
        if isinstance(started, Communicate):
            return lambda arguments: self.transport.wait(arguments.messages.pop(started))
        if self.copy_stream is None:
            return lambda _: None  # on a CPU, the copies were complete when they returned
        return lambda arguments: arguments.transfers.pop(started).wait()
