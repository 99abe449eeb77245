"""The loop that takes every request's chunks through the ranks, and the call that gives it whole clips.

A chunk has four phases: reserve, agree, compute and gather. A stream's caller may do anything between two chunks, so
each of its chunks has all four. Whole clips are known at the start, so they reserve and agree once. streams.py has the
loop's other callers: a stream, and a rank that follows.
"""

import time
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from msgspec import Struct
from torch import Tensor

from halovae._util.signals import HeldInterrupt
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PARTS, PartName
from halovae.errors import AllocationError, InputError, MemoryLimitError, RankError, is_out_of_memory
from halovae.runtime.bands import BandRunner, Capacity
from halovae.runtime.execution.executor import Executor
from halovae.runtime.execution.memory import FlatBuffer
from halovae.runtime.grids import GridRunner
from halovae.runtime.inputs import converted_input, copy_input
from halovae.runtime.planning.division import Division
from halovae.runtime.ranks.protocol import FirstError, Gather, Gathering, Link, StreamRecord, problem_in_chunk
from halovae.runtime.ranks.transport import HostCopy
from halovae.runtime.tensors import Output, frame_format
from halovae.runtime.timelines import UNKNOWN_LENGTH, Chunk, ClipLength, Timeline, timeline_for

ProgressHook: TypeAlias = Callable[[int, int], object]  # takes the steps that are done, and the steps in all
# Takes a chunk and its unchecked result. Returns the tensors that are to be handed out once the chunk has passed.
ResultHook: TypeAlias = Callable[[Chunk, Tensor], list[Tensor]]


class Request(Struct, frozen=True, tag=True):
    """What a call asks for, apart from its input's values. Ranks that follow get this very record."""

    part: PartName
    output: Output
    numbers: dict[str, float]  # that the part's programs take from the caller
    shape: tuple[int, ...] | None = None  # (B, C, T, H, W) of whole clips; None for a stream
    length: ClipLength = UNKNOWN_LENGTH  # of a stream


class OpenStream(Protocol):
    """What a VAE needs of a stream, to end it as it closes."""

    record: StreamRecord

    def release(self) -> None: ...


@dataclass
class Runtime:
    """A bundle that is open on one rank: all that its requests share."""

    bundle: Bundle
    executor: Executor
    link: Link
    division: Division
    gather: Gather
    is_closed: bool = False
    seconds: float = 0.0
    frames_made: dict[PartName, int] = field(default_factory=lambda: dict.fromkeys(PARTS, 0))
    streams: weakref.WeakSet[OpenStream] = field(default_factory=weakref.WeakSet)

    @property
    def current_gather(self) -> Gather:
        """Which ranks get the result of the request that has just been opened. Followers get none."""
        return "rank0" if self.link.is_followed else self.gather

    @property
    def gets_results(self) -> bool:
        """Whether this rank gets any of that request's result."""
        return self.link.transport.rank == 0 or self.current_gather != "rank0"

    def intent(self, operation: str) -> dict[str, Any]:
        """Returns what must be the same on all ranks. They may differ in their number of bands, but not in a grid."""
        strategy = self.division.strategy
        tiles = self.division.tiles if strategy == "patch" else None
        options = f"backend={self.executor.backend.name}, strategy={strategy}, gather={self.gather}, tiles={tiles}"
        if self.executor.graphs is not None:
            options += ", cuda_graphs"
        return {"bundle": self.bundle.id[:16], "operation": operation, "options": options}

    def intent_of(self, request: Request) -> dict[str, Any]:
        operation = "encode" if request.part == "encoder" else "decode"
        intent = self.intent(f"{operation}_stream" if request.shape is None else operation)
        if request.length != UNKNOWN_LENGTH:
            intent |= {"length": request.length.frames, "pad": request.length.is_padded}
        return {**intent, "output": request.output, **request.numbers, "shape": request.shape}

    @contextmanager
    def turn(self) -> Iterator[HeldInterrupt]:
        """Gives this thread the ranks, and counts the time that it has them."""
        with self.link.transport.turn() as held:
            started = time.perf_counter()
            yield held
            self.seconds += time.perf_counter() - started

    def new_result(
        self, request: Request, input_shape: tuple[int, ...], frames: int, device: torch.device
    ) -> Tensor | None:
        """Returns an empty (B, C, T, H, W) for this rank's result of an input of (B, H, W), or None if it gets none."""
        if not self.gets_results:
            return None
        manifest, traits, part = self.bundle.manifest, self.bundle.manifest.traits, request.part
        items, rows, columns = input_shape
        rows, columns = rows // traits.input_scale(part), columns // traits.input_scale(part)
        if self.current_gather == "none":
            geometry = self.division.frame_geometry((rows, columns), self.link.transport.rank)
            rows, columns = manifest.oriented(len(geometry.own_share), geometry.across)
        scale = traits.output_scale(part)
        shape = (items, traits.output_channels(part), frames, rows * scale, columns * scale)
        if request.output == "float":
            return self._allocate(shape, self.executor.dtypes[part], device)
        return self._allocate(frame_format(traits, part).shape_of(shape), torch.uint8, device).movedim(-1, 1)

    @torch.inference_mode(False)  # as chunks run
    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Allocates a result. It comes before the plan, so it may need the memory that earlier requests have left."""
        try:
            return torch.empty(shape, dtype=dtype, device=device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        self.executor.release(keep_weights=False)
        return torch.empty(shape, dtype=dtype, device=device)

    def check_open(self) -> None:
        if self.is_closed:
            raise InputError("this VAE is closed; load the bundle again")


class TryAgainWithLess(Exception):
    """A rank has run out of memory. All ranks raise this at the same point, and at most once in a request."""


class _InFlight(NamedTuple):
    """A chunk that has been enqueued, and whose statuses have not been read."""

    statuses: HostCopy
    outputs: list[Tensor | HostCopy]


class ChunkLoop:
    """Runs one request's chunks on this rank, in step with the others. Make it once the request is open on all."""

    def __init__(
        self, runtime: Runtime, request: Request, target: torch.device, stream: StreamRecord | None = None
    ) -> None:
        """`target` is the device that the caller wants the outputs on."""
        executor, traits = runtime.executor, runtime.bundle.manifest.traits
        self._executor, self._link, self._transport, self._stream = executor, runtime.link, executor.transport, stream
        self._dtype = executor.dtypes[request.part]
        self.copies_to_host = target.type == "cpu" and executor.device.type != "cpu"
        self.frame_format = frame_format(traits, request.part) if request.output == "uint8" else None
        self.is_followed = runtime.link.is_followed
        self.errors = FirstError(executor.device)
        self.can_try_again = True  # if a rank runs out of memory
        self.capacity: Capacity | None = None  # this rank's, once it has planned
        self.longest = 1  # the steps of a chunk that all ranks have room for

        work = (executor, runtime.division, request.part, runtime.current_gather, request.numbers)
        self._runner: BandRunner | GridRunner
        if runtime.division.uses_grid:
            self._runner = GridRunner(*work)
        else:
            is_blended = traits.segments is not None and traits.segments.overlap > 0  # which takes floats
            frames_of_bytes = None if is_blended else self.frame_format
            self._runner = BandRunner(*work, is_stream=stream is not None, frame_format=frames_of_bytes)
        self._input = FlatBuffer(self._dtype, executor.device)  # that rank 0 sends to its followers
        self._gatherings: dict[Hashable, Gathering] = {}  # by the kind of chunk
        self._in_flight: list[_InFlight] = []

    def push(self, chunk: Chunk, on_result: ResultHook, intent: Mapping[str, Any] | None = None) -> list[Tensor]:
        """Runs a chunk, and returns the outputs that have passed their check on all ranks by now.

        A stream passes an `intent`: what must be the same on all ranks. Then the chunk's memory is reserved first, and
        the ranks agree on it. Whole clips have done both before their first chunk.
        """
        with self._executor.on_stream():
            if intent is not None:
                self.errors.attempt(self.reserve, [chunk])
                self.agree(intent)
            with self._transport.abandoning_on_error("could not finish a chunk's messages"):
                self._in_flight.append(self._enqueue(chunk, on_result))
            if intent is not None:
                self._release_chunk_memory()  # the result is the caller's now
            # If the next chunk is at hand, the device gets it before the host waits for this one.
            return self._checked_outputs(leave_in_flight=1 if chunk.next_is_ready else 0)

    def _enqueue(self, chunk: Chunk, on_result: ResultHook) -> _InFlight:
        """Computes and gathers a chunk. Work is skipped after an error, but every round takes place."""
        errors, gathering = self.errors, self._gatherings[_kind_of(chunk)]
        frames = self._input_on_device(chunk.frames)
        errors.attempt(gathering.record_input, frames)
        self._runner.compute(chunk._replace(frames=frames), gathering, errors)
        gathering.trade_pieces()
        outputs = errors.attempt(self._outputs_of, chunk, gathering, on_result)
        return _InFlight(gathering.trade_statuses(has_failed=errors.error is not None), outputs or [])

    def _checked_outputs(self, leave_in_flight: int) -> list[Tensor]:
        """Waits for the oldest chunks, and returns their outputs. If one has a problem, it raises on all ranks."""
        outputs: list[Tensor] = []
        while len(self._in_flight) > leave_in_flight:
            chunk = self._in_flight.pop(0)
            if problem := problem_in_chunk(self._transport.arrived(chunk.statuses), self._dtype):
                self.agree({"state": "stopped"})  # a rank that has failed says why here
                if self._stream is not None:
                    self._stream.end("it has failed")
                raise problem
            outputs += map(self.arrived, chunk.outputs)
        return outputs

    # Reserving and agreeing. Both run on the executor's CUDA stream.

    def plan(self, clips: Tensor, most: Capacity) -> None:
        """Plans for whole clips, or for a stream that starts with `clips`, and takes the memory for the caches."""
        self.capacity = self._runner.open(clips, most)

    def take_over(self, source: "ChunkLoop", intent: Mapping[str, Any]) -> None:
        """Copies the caches of another stream's loop, which has no chunk in flight. If that fails, it raises on all."""
        if source.capacity is not None and isinstance(source._runner, BandRunner):
            assert self._stream is not None
            self.can_try_again = False  # not from the clip's start, as a chunk would
            try:
                with self._stream.spared():
                    self._copy_caches(source._runner, intent)
            except MemoryLimitError:  # on all ranks, so all shorten their chunks
                source._runner.give_up_long_chunks()
                source.capacity, source.longest = source.capacity._replace(chunk_length=1), 1
                if isinstance(self.errors.error, AllocationError):
                    self.use_less_memory()
                else:
                    self.close()
                self._copy_caches(source._runner, intent)
        self.can_try_again = source.can_try_again

    def _copy_caches(self, source: BandRunner, intent: Mapping[str, Any]) -> None:
        assert isinstance(self._runner, BandRunner)
        with self._executor.on_stream():
            self.capacity = self.errors.attempt(self._runner.open_as_copy, source)
            self.agree(intent)

    def reserve(self, chunks: list[Chunk]) -> None:
        """Takes all the memory that these chunks need, while an error can still reach the other ranks in time."""
        if self.capacity is None:  # a stream's first chunk; whole clips have been planned as a whole
            self.plan(chunks[0].frames, Capacity(items=len(chunks[0].frames)))
        for chunk in chunks:
            kind = _kind_of(chunk)
            if kind not in self._gatherings:
                self._gatherings[kind] = Gathering(self._transport, self._runner.reserve(chunk))
                if self.is_followed:
                    self._input.reserve(chunk.frames.shape)

    def agree(self, intent: Mapping[str, Any]) -> list[Capacity]:
        """Returns each rank's capacity. Raises on all ranks if one holds an error, or has another intent."""
        error = self.errors.error
        if error is not None and not (isinstance(error, AllocationError) and self.can_try_again):
            self._link.fail(error, self._stream)
        offer = (self.capacity, self._runner.graph_checksum(), self._executor.trace_hook is not None)
        answers = self._link.agree(intent, offer if error is None else None, self._stream)
        if None in answers:
            raise TryAgainWithLess
        offered, graph_checksums, are_traced = zip(*answers, strict=True)
        if self._executor.graphs is not None:
            self._executor.graphs.keep_in_step(graph_checksums, any(are_traced))
        capacities = [Capacity(*capacity) for capacity in offered]
        self.longest = min(capacity.chunk_length for capacity in capacities)
        return capacities

    # A chunk's input and outputs

    def _input_on_device(self, frames: Tensor) -> Tensor:
        """Returns a chunk's frames as the stages take them. Ranks that follow get the values from rank 0."""
        traits, device = self._executor.manifest.traits, self._executor.device
        if self.is_followed:
            shared = self._input.view(frames.shape)
            if self._transport.rank == 0:
                self.errors.attempt(copy_input, traits, frames, shared)
            self._transport.broadcast("the input of a chunk", shared)
            return shared
        converted = self.errors.attempt(converted_input, traits, frames, self._dtype, device)
        return frames if converted is None else converted

    def _outputs_of(self, chunk: Chunk, gathering: Gathering, on_result: ResultHook) -> list[Tensor | HostCopy]:
        result = gathering.result()
        return [] if result is None else [self.start_delivery(frames) for frames in on_result(chunk, result)]

    def as_output(self, frames: Tensor) -> Tensor:
        """Converts blended frames to bytes, if those are wanted. All others arrive as bytes."""
        if self.frame_format is None or frames.dtype == torch.uint8:
            return frames
        return self.frame_format.as_frames(frames)

    def start_delivery(self, frames: Tensor) -> Tensor | HostCopy:
        """Starts an output's copy to the host, if the caller wants it there. The next chunk does not wait for it."""
        return self._transport.start_to_host_beside("the result of a chunk", frames) if self.copies_to_host else frames

    def arrived(self, output: Tensor | HostCopy) -> Tensor:
        return self._transport.arrived(output) if isinstance(output, HostCopy) else output

    # Giving memory back

    def use_less_memory(self) -> None:
        """Gives back all that the rank holds, after TryAgainWithLess. The next plan is smaller."""
        self.close()
        self.can_try_again, self._runner.with_less = False, True
        self._executor.recover_memory()

    def close(self) -> None:
        """Gives back the request's memory. The loop can plan again after that."""
        self.errors.error = self.capacity = None
        self._in_flight.clear()
        self._release_chunk_memory()
        self._runner.close()

    def _release_chunk_memory(self) -> None:
        self._gatherings.clear()
        self._input.release()


def _kind_of(chunk: Chunk) -> Hashable:
    """Returns what tells apart the chunks that need different memory."""
    return chunk.frames.shape, None if chunk.program is None else chunk.program.name


class _Group(NamedTuple):
    """Items of a batch that run together."""

    timeline: Timeline
    chunks: list[Chunk]


class WholeClips:
    """One call of `decode` or `encode`, on a rank that has opened it. It pushes all of a batch's chunks in turn.

    A batch that does not fit at once runs in groups of items, one after another in the same memory.
    """

    def __init__(
        self,
        runtime: Runtime,
        request: Request,
        clips: Tensor,
        device: torch.device,
        progress: ProgressHook | None,
        held: HeldInterrupt,
    ) -> None:
        """The result is to be on `device`. An interrupt that is `held` cancels the call."""
        self._runtime, self._executor, self._request = runtime, runtime.executor, request
        self._clips, self._device, self._progress, self._held = clips, device, progress, held
        self._loop = ChunkLoop(runtime, request, device)
        self._result: Tensor | None = None
        self._next_item = self._next_frame = 0  # the place in the result of the next output

    def run(self) -> Tensor | None:
        """Returns the (B, C, T, H, W) of the result, or None on a rank that gets none."""
        items, _, length, rows, columns = self._clips.shape
        frames = self._executor.manifest.traits.output_frames(self._request.part, length)
        with self._runtime.link.failing_together():
            self._result = self._runtime.new_result(self._request, (items, rows, columns), frames, self._device)
        done = 0
        with closing(self._loop):
            while done < len(self._clips):
                try:
                    done = self._run_groups(done)
                except TryAgainWithLess as signal:
                    traceback.clear_frames(signal.__traceback__)  # they hold the memory of the first try
                    self._loop.use_less_memory()
        return self._result

    def _run_groups(self, first_item: int) -> int:
        """Runs as many groups as can have one size. Returns the number of the first item that is left."""
        loop, intent = self._loop, self._runtime.intent_of(self._request)
        with self._executor.on_stream():
            items, first_group = self._agree_on_a_size(first_item, intent)
        steps = sum(chunk.length for chunk in first_group.chunks)  # of one item
        end = first_item + (len(self._clips) - first_item) // items * items
        self._next_item, self._next_frame = first_item, 0

        for start in range(first_item, end, items):
            # After an error, the first group's shapes are all that a rank needs.
            group = first_group if start == first_item else loop.errors.attempt(self._group, start) or first_group
            for chunk in group.chunks:
                loop.errors.attempt(self._report_progress, start * steps + items * chunk.step, steps)
                is_last = chunk is group.chunks[-1] and start + items == end
                for frames in loop.push(chunk._replace(next_is_ready=not is_last), partial(self._keep, group)):
                    loop.errors.attempt(self._append, frames)

        if end == len(self._clips):
            loop.errors.attempt(self._report_progress, end * steps, steps)
        with self._executor.on_stream():
            loop.agree({**intent, "items done": end})
        if self._result is not None and (self._next_item, self._next_frame) != (end, 0):
            raise RuntimeError(f"the chunks did not make the {self._result.shape[2]} frames of each item's result")
        loop.close()
        return end

    def _agree_on_a_size(self, first_item: int, intent: Mapping[str, Any]) -> tuple[int, _Group]:
        """Reserves the memory for a group. Returns the items that all ranks have room for, and the first group."""
        loop, most = self._loop, Capacity(items=len(self._clips) - first_item)
        while True:
            loop.errors.attempt(loop.plan, self._clips[first_item:], most)
            group = loop.errors.attempt(self._group, first_item)
            if group is not None:
                loop.errors.attempt(loop.reserve, group.chunks)
            capacities = loop.agree(intent)
            assert group is not None
            if len(set(capacities)) == 1:
                return capacities[0].items, group
            most = Capacity(*map(min, zip(*capacities, strict=True)))  # all ranks plan again, for the least
            loop.close()

    def _group(self, start: int) -> _Group:
        """Divides the group that starts at this item. Its chunks are views, but for a padded end."""
        capacity, name = self._loop.capacity, self._request.part
        assert capacity is not None
        part = self._executor.part_for(name, is_still=self._clips.shape[2] == 1)
        timeline = timeline_for(self._executor.manifest.traits, name, part, ClipLength(self._clips.shape[2]))
        timeline.longest = capacity.chunk_length
        return _Group(timeline, [*timeline.chunks_of(self._clips[start : start + capacity.items]), *timeline.finish()])

    def _keep(self, group: _Group, chunk: Chunk, result: Tensor) -> list[Tensor]:
        """Copies a chunk's frames before the next overwrites them: into the result, or for their way to the host."""
        outputs = group.timeline.outputs(chunk, result, by_step=False)
        if chunk.step == group.chunks[-1].step:
            outputs += group.timeline.last_outputs()
        outputs = [self._loop.as_output(frames) for frames in outputs]
        if self._loop.copies_to_host:
            return [frames.clone() for frames in outputs]
        for frames in outputs:
            self._append(frames)
        return []

    def _append(self, frames: Tensor) -> None:
        assert self._result is not None
        items, length = len(frames), frames.shape[2]
        self._result.narrow(0, self._next_item, items).narrow(2, self._next_frame, length).copy_(frames)
        self._next_frame += length
        if self._next_frame == self._result.shape[2]:
            self._next_item, self._next_frame = self._next_item + items, 0

    def _report_progress(self, done: int, steps_per_item: int) -> None:
        """Calls the caller's hook. This is also where a call is cancelled, by that hook or by Ctrl-C."""
        try:
            if self._progress is not None:
                self._progress(done, len(self._clips) * steps_per_item)
        except Exception:
            raise
        except BaseException as interrupt:
            self._held.error = interrupt
        if self._held.error is not None:
            raise RankError("the call was interrupted")
