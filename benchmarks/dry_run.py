"""Runs the real executor and the triton backend on torch's meta device, and notes each launch instead of making it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Program
from halovae.bundle.traits import PartName
from halovae.runtime.backends.triton.backend import Triton
from halovae.runtime.execution.binding import Numbers, RunArguments
from halovae.runtime.execution.executor import Executor
from halovae.runtime.execution.state import StreamState
from halovae.runtime.execution.tracing import title_of
from halovae.runtime.planning.division import Division
from halovae.runtime.planning.instructions import Communicate, Wait
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.planning.wishes import ANY_LENGTH, wishes_for
from halovae.runtime.ranks.link import Link

H100_MEMORY = 76 * 2**30  # what a process can allocate on a card of 80 GB

_META = torch.device("meta")
NO_WORK = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view")


@dataclass
class Launch:
    """Of a Triton kernel, or else of a torch operator, which has a result."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    kernel: Any = None
    result: Any = None
    stage: str | None = None  # its title, or None between two stages


@dataclass
class Chunk:
    """What one run of a program asks of the device."""

    launches: list[Launch]
    exchanges: list[Sequence[int]]  # for each, the bytes that go to each rank


class DryRun:
    def __init__(self, bundle: Bundle, memory: int = H100_MEMORY) -> None:
        with (
            mock.patch("halovae.runtime.backends.triton.backend.require_triton"),
            mock.patch("halovae.runtime.backends.triton.check.check_kernels"),
        ):
            self.backend = Triton("triton", bundle, _META, memory)
        self.manifest = bundle.manifest
        self._executor = Executor(bundle.manifest, self.backend, Link(None, _META, timeout=1), budget=memory)

    def plan(
        self, part: PartName, size: tuple[int, int], batch: int = 1, ranks: int = 1, longest: int = ANY_LENGTH
    ) -> RankPlan:
        """Returns the plan of the rank with the most lines, on frames of `size` pixels."""
        latent_size = self.manifest.traits.latent_size(size)
        division = Division(self.manifest, ranks=ranks)
        geometries = [division.frame_geometry(latent_size, rank) for rank in range(ranks)]
        geometry = max(geometries, key=lambda each: (len(each.own_share), 0 < each.rank < ranks - 1))
        request = self._executor.plan_request(part, replace(geometry, batch=batch), still=False)
        return self._executor.plan(request, None, wishes_for(self.manifest, request, longest))

    def chunks(self, plan: RankPlan) -> dict[str, Chunk]:
        """Runs each of the plan's programs once, and returns the chunks by the programs' names."""
        with closing(self._executor.open(plan)) as state:
            if plan.part.delay:  # it starts at the first chunk that needs every stage
                state.place_delay_line(self.backend.channels_last)
                state.steps_done = plan.part.output_period.first_step
            return {program.name: self._run(state, program) for program in plan.programs}

    def launches_of_stills(self, part: PartName, size: tuple[int, int], batch: int) -> list[Launch]:
        geometry = Division(self.manifest).frame_geometry(self.manifest.traits.latent_size(size), rank=0)
        request = self._executor.plan_request(part, replace(geometry, batch=batch), still=True)
        (chunk,) = self.chunks(self._executor.plan(request, None)).values()
        return chunk.launches

    def launches(self, part: PartName, size: tuple[int, int], batch: int = 1, ranks: int = 1) -> list[list[Launch]]:
        """Returns the launches of each program. The longest program is the last."""
        return [chunk.launches for chunk in self.chunks(self.plan(part, size, batch, ranks)).values()]

    def _run(self, state: StreamState, program: Program) -> Chunk:
        geometry, dtype = state.plan.geometry, self._executor.dtype
        _, *frame_shape = program.tensors[program.input].resolve(geometry.sizes(self.manifest, geometry.full))
        channels, _, rows, columns = state.result_shape(program, len(geometry.own_share))
        source = torch.empty(program.input_frames, geometry.batch, *frame_shape, dtype=dtype, device=_META)
        result = source.new_empty(program.output_frames, geometry.batch, channels, rows, columns)
        not_finite = source.new_empty(1, dtype=torch.int32)
        arguments = RunArguments(source, result, not_finite, state.bank, Numbers(state.steps_done), state.stores)

        chunk = Chunk([], [])
        schedule = self._executor.prepare(state, program)
        launches: list[Launch] = []
        with noting(launches.append):
            for instruction, action in schedule:
                if isinstance(instruction, Communicate):
                    chunk.exchanges.append(instruction.outgoing.bytes_by_rank)
                elif not (isinstance(instruction, Wait) and isinstance(instruction.started, Communicate)):
                    action(arguments)
                    chunk.launches += [replace(each, stage=title_of(state.plan, instruction)) for each in launches]
                    launches.clear()
        state.end_chunk(program)
        return chunk


@contextmanager
def noting(note: Callable[[Launch], object]) -> Iterator[None]:
    def run(kernel: Any, *args: Any, grid: object, warmup: bool, **kwargs: Any) -> None:
        note(Launch(kernel.fn.__name__, args, kwargs, kernel))

    with (
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(InterpretedFunction, "run", run),
        _Attention(note),
        _Operators(note),
    ):
        yield


class _Operators(TorchDispatchMode):
    def __init__(self, note: Callable[[Launch], object]) -> None:
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = function.overloadpacket.__name__, function(*args, **(kwargs or {}))
        if name == "convolution":  # cuDNN keeps its operands' layout, and the meta device does not
            result = result.contiguous(memory_format=torch.channels_last)
        uploads_table = name == "_to_copy" and args[0].is_cpu  # once for each size, not in every chunk
        if not function.is_view and name not in NO_WORK and not uploads_table:
            self.note(Launch(name, args, kwargs or {}, result=result))
        return result


class _Attention(torch.overrides.TorchFunctionMode):
    """The meta device has no fused attention. That is one launch, and its result lies token by token."""

    def __init__(self, note: Callable[[Launch], object]) -> None:
        super().__init__()
        self.note = note

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.scaled_dot_product_attention:
            return function(*args, **(kwargs or {}))
        queries: Tensor = args[0]
        result = queries.new_empty(queries.transpose(1, 2).shape).transpose(1, 2)
        self.note(Launch("attention", args, {}, result=result))
        return result
