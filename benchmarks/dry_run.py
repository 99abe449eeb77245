"""Runs the real executor and the triton backend on torch's meta device, and notes each launch instead of making it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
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

from benchmarks.targets import compiling_for
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Program
from halovae.bundle.traits import PartName
from halovae.runtime.backends.triton.backend import Triton
from halovae.runtime.backends.triton.kernels import common
from halovae.runtime.execution.binding import Numbers, RunArguments
from halovae.runtime.execution.executor import Executor
from halovae.runtime.execution.memory import ClipState
from halovae.runtime.inputs import checked_numbers
from halovae.runtime.planning.division import Division
from halovae.runtime.planning.instructions import Communicate, Wait
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.planning.planner import ANY_LENGTH, larger_requests
from halovae.runtime.ranks.transport import Transport
from halovae.runtime.timelines import ClipLength, segment_programs, timeline_for

H100_MEMORY = 76 * 2**30  # what a process can allocate on a card of 80 GB

_META = torch.device("meta")
NO_WORK = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "lift_fresh")


@dataclass
class Launch:
    """Of a Triton kernel, or else of a torch operator, which has a result."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    kernel: Any = None
    grid: tuple[int, ...] = ()
    result: Any = None

    def specialisation(self, target: str) -> Hashable:
        """Returns what Triton compiles the kernel for: constants, types, and what it notices in other arguments."""
        with compiling_for(target):
            bind_arguments = self.kernel.device_caches[target][-1]  # Triton's own function, which ends that tuple
        _, specialised_on, _ = bind_arguments(**self.kwargs)
        return self.name, str(specialised_on)

    def compiled(self, target: str) -> Any:
        with compiling_for(target):
            return self.kernel.run(grid=(1,), warmup=True, **self.kwargs)


@dataclass
class Chunk:
    """What one run of a program asks of the device."""

    program: Program
    launches: list[Launch]
    exchanges: list[Sequence[int]]  # for each, the bytes that go to each rank


class DryRun:
    def __init__(self, bundle: Bundle, memory: int = H100_MEMORY, target: str = "sm90") -> None:
        with (
            mock.patch("halovae.runtime.backends.triton.backend.require_triton"),
            mock.patch("halovae.runtime.backends.triton.check.check_kernels"),
        ):
            self.backend = Triton("triton", bundle, _META, memory)
        self.manifest, self.target = bundle.manifest, target
        self._executor = Executor(bundle.manifest, self.backend, Transport(None, _META, timeout=1), budget=memory)

    def plan(
        self,
        part: PartName,
        size: tuple[int, int],
        batch: int = 1,
        ranks: int = 1,
        frames: int | None = None,
        longest: int = ANY_LENGTH,
    ) -> RankPlan:
        """Returns the plan of the rank with the most lines, for a clip of `frames` frames of `size` pixels."""
        traits, division = self.manifest.traits, Division(self.manifest, ranks=ranks)
        latent_frames = None if frames is None else traits.latent_frames(frames)
        geometries = [division.frame_geometry(traits.latent_size(size), rank, latent_frames) for rank in range(ranks)]
        geometry = max(geometries, key=lambda each: (len(each.own_share), 0 < each.rank < ranks - 1))
        only = []
        if frames is not None:
            exported, input_frames = self.manifest.parts[part], self._input_frames(part, frames)
            longest = exported.longest_chunk(input_frames, longest)
            only = segment_programs(traits, part, exported, input_frames)
        request = self._executor.plan_request(part, replace(geometry, batch=batch), still=frames == 1, only=only)
        return self._executor.plan(request, None, larger_requests(self.manifest, request, longest))

    def _input_frames(self, part: PartName, frames: int) -> int:
        return frames if part == "encoder" else self.manifest.traits.latent_frames(frames)

    def clip(self, plan: RankPlan, frames: int) -> list[Chunk]:
        """Runs a clip that has this many pixel frames, and returns its chunks."""
        part = plan.request.part
        clip = torch.empty(1, 1, self._input_frames(part, frames), 1, 1)
        timeline = timeline_for(self.manifest.traits, part, plan.part, ClipLength(clip.shape[2]))
        timeline.longest = plan.request.chunk_length
        with closing(self._executor.open(plan)) as state:
            return [
                self._run(state, chunk.program, chunk.flush)
                for chunk in (*timeline.chunks_of(clip), *timeline.finish())
                if chunk.program
            ]

    def chunks(self, plan: RankPlan) -> dict[str, Chunk]:
        """Runs each of the plan's programs once, and returns the chunks by the programs' names."""
        with closing(self._executor.open(plan)) as state:
            if plan.part.delay:  # it starts at the first chunk that needs every stage
                state.steps_done = plan.part.output_period.first_step
            return {program.name: self._run(state, program) for program in plan.programs}

    def launches(self, part: PartName, size: tuple[int, int], batch: int = 1, ranks: int = 1) -> list[list[Launch]]:
        """Returns the launches of each program. The longest program is the last."""
        return [chunk.launches for chunk in self.chunks(self.plan(part, size, batch, ranks)).values()]

    def _run(self, state: ClipState, program: Program, flush: int = 0) -> Chunk:
        if not program.caches_in:  # a part may have several programs that start a clip
            state.restart()
        geometry, dtype = state.plan.geometry, self._executor.dtypes[state.plan.request.part]
        _, *frame_shape = program.tensors[program.input].resolve(geometry.sizes(self.manifest, geometry.full))
        channels, _, rows, columns = state.result_shape(program, len(geometry.own_share))
        source = torch.empty(program.input_frames, geometry.batch, *frame_shape, dtype=dtype, device=_META)
        result = source.new_empty(program.output_frames, geometry.batch, channels, rows, columns)
        not_finite = source.new_empty(1, dtype=torch.int32)
        numbers = Numbers(state.steps_done, flush, checked_numbers(self.manifest.traits))
        arguments = RunArguments(source, result, not_finite, state.bank, numbers, state.stores_so_far(program))

        chunk = Chunk(program, [], [])
        with _tables_on_the_host():
            schedule = self._executor.prepare(state, program)
        with noting(chunk.launches.append, self.target):
            for instruction, action in schedule:
                if isinstance(instruction, Communicate):
                    chunk.exchanges.append(instruction.outgoing.bytes_by_rank)
                elif not (isinstance(instruction, Wait) and isinstance(instruction.started, Communicate)):
                    action(arguments)
        for launch in chunk.launches:
            if launch.name == "delay_kernel":  # the meta device has lost these values
                launch.kwargs |= {"step": torch.tensor([float(numbers.step)]), "flush": torch.tensor([float(flush)])}
        state.end_chunk(program)
        return chunk


@contextmanager
def noting(note: Callable[[Launch], object], target: str = "sm90") -> Iterator[None]:
    def run(kernel: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> None:
        note(Launch(kernel.fn.__name__, (), kwargs, kernel, grid))

    with (
        compiling_for(target),
        _tables_on_the_host(),
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(InterpretedFunction, "run", run),
        _Attention(note),
        _Operators(note),
    ):
        yield


@contextmanager
def _tables_on_the_host() -> Iterator[None]:
    """The meta device would lose their values, which kernels take addresses from."""

    def keep(table: common.Table, dtype: torch.dtype, *where: object) -> Tensor:
        return torch.tensor(table, dtype=dtype)

    with mock.patch.object(common, "_upload", keep):
        yield


class _Operators(TorchDispatchMode):
    def __init__(self, note: Callable[[Launch], object]) -> None:
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = function.overloadpacket.__name__, function(*args, **(kwargs or {}))
        if name == "convolution":  # cuDNN keeps its operands' layout, and the meta device does not
            result = result.contiguous(memory_format=torch.channels_last)
        if not function.is_view and name not in NO_WORK:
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
