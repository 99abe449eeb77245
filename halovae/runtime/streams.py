"""The chunk loop's callers for a clip that arrives piece by piece, and for a rank that follows rank 0.

The ranks agree before each of a stream's chunks. A rank on which anything has gone wrong since the last, even in the
caller's iterator, reports it there, so that all raise together and none is left waiting. So does a rank that closes
the stream.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from copy import copy
from typing import Any, NamedTuple, TypeAlias

import msgspec
import torch
from msgspec import Struct
from torch import Tensor

from halovae.errors import InputError, NonFiniteError, RankError
from halovae.runtime.inputs import StreamInput, tensors_of
from halovae.runtime.ranks.protocol import StreamClosedError, StreamEndedError
from halovae.runtime.request import ChunkLoop, Request, Runtime, TryAgainWithLess, WholeClips
from halovae.runtime.tensors import as_returned, depending_on
from halovae.runtime.timelines import Chunk, timeline_for

log = logging.getLogger("halovae")

_NO_INPUT = "none (the stream ended)"


class StartStream(Struct, tag=True):
    request: Request


class ForkStream(Struct, tag=True):
    stream: str


class RunChunk(Struct, tag=True):
    """A stream's next chunk, as ranks that follow get it. Its values come later."""

    stream: str
    shape: tuple[int, ...]
    step: int
    next_is_ready: bool
    program: str | None
    flush: int


class EndStream(Struct, tag=True):
    stream: str


class Release(Struct, tag=True):
    keep_weights: bool


# What rank 0 tells the ranks that follow it.
FollowerCall: TypeAlias = Request | StartStream | ForkStream | RunChunk | EndStream | Release


class Push(NamedTuple):
    frames: Tensor  # (B, C, T, H, W)
    result: Tensor | None  # still empty; None on a rank that gets none


class Stream:
    """One clip on its way through a part. It holds no lock between two chunks, so streams can interleave.

    If it runs out of memory near its start, it runs again from there with a smaller plan, once. So it keeps its first
    chunks on the host, until it has delivered a chunk of the steady program.
    """

    def __init__(self, runtime: Runtime, request: Request, device: torch.device) -> None:
        """The outputs are to be on `device`."""
        self._runtime, self._link, self.request, self._device = runtime, runtime.link, request, device
        manifest = runtime.bundle.manifest
        part = manifest.parts[request.part]
        self.record = self._link.log.new_stream()
        self._input = StreamInput(manifest, request.part)
        self._timeline = timeline_for(manifest.traits, request.part, part, request.length)
        self._loop: ChunkLoop | None = None  # until the first chunk
        self._steps_delivered = 0
        self._first_chunks: list[Chunk] = []
        self._steps_to_keep = len(part.programs) + part.output_period.first_step
        runtime.streams.add(self)

    @property
    def has_ended_quietly(self) -> bool:
        """Whether another rank has closed it, and this one misses no frames by that."""
        return self.record.was_closed and not self._runtime.gets_results

    def _checked(self, inputs: StreamInput, tensor: Tensor) -> Tensor:
        frames, stated = inputs.checked(tensor), self.request.length.frames
        if stated is not None and inputs.length > stated:
            raise InputError(f"this stream has a `length` of {stated} frames, and was given {inputs.length}")
        return frames

    def _check_is_whole(self) -> None:
        stated = self.request.length.frames
        if stated is not None and self._input.length < stated:
            raise InputError(f"this stream has a `length` of {stated} frames, and ended after {self._input.length}")

    # For a caller whose input is an iterable

    def run(self, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
        """Pushes the caller's tensors through the part, and yields the outputs."""
        try:
            yield from map(self._for_the_caller, self._run_chunks(self._chunks_of_all(tensors)))
        except StreamClosedError:
            if not self.has_ended_quietly:
                raise
            return
        self._agree_on_the_end()
        yield from map(self._for_the_caller, self._last_outputs())

    def _chunks_of_all(self, tensors: Iterable[Tensor]) -> Iterator[Chunk]:
        """Yields each chunk as soon as its frames have arrived."""
        for tensor in tensors_of(tensors):
            self._link.transport.wait_for_earlier_rounds()  # the check waits for the device with no limit
            yield from self._timeline.chunks_of(self._checked(self._input, tensor))
        self._check_is_whole()
        yield from self._timeline.finish()

    # For a caller that pushes

    def start(self) -> None:
        """Opens the stream on all ranks. That gives it its name."""
        with self._runtime.turn():
            self._link.open_request(self._intent_with({"call": "start"}), StartStream(self.request), self.record)

    def admit(self, tensor: Tensor) -> Push:
        """Checks a push, and takes the memory for its result, on all ranks. If it raises, nothing has changed."""
        with self._runtime.turn(), self.record.spared():
            with_tensor, frames_made_of = copy(self._input), self._timeline.frames_made_of
            with self._link.failing_together(self.record):
                frames = self._checked(with_tensor, tensor)
                length = frames_made_of(with_tensor.length) - frames_made_of(self._input.length)
                result = self._new_result(with_tensor, length)
            if not self._link.is_followed:
                intent = self._intent_with({"call": "push", "input shape": list(frames.shape)})
                self._link.open_request(intent, None, self.record)
            self._input = with_tensor
        return Push(frames, result)

    def push(self, push: Push) -> Tensor | None:
        """Runs the chunks that an admitted push completes. Returns their outputs, if this rank gets any."""
        return self._filled(push.result, self._run_chunks(self._timeline.chunks_of(push.frames)))

    def finish(self) -> Tensor | None:
        """Ends the clip, and returns the outputs that it still owes."""
        traits, length = self._runtime.bundle.manifest.traits, self._input.length
        owed = traits.output_frames(self.request.part, length) - self._timeline.frames_made_of(length) if length else 0
        with self._link.failing_together(self.record):
            self._check_is_whole()
            result = self._new_result(self._input, owed)

        def outputs() -> Iterator[Tensor]:
            yield from self._run_chunks(self._timeline.finish())
            self._agree_on_the_end()
            yield from self._last_outputs()

        return self._filled(result, outputs())

    def fork(self) -> "Stream":
        """Returns a stream with the same past, which is open on all ranks. If it raises, nothing has changed."""
        with ExitStack() as on_error:
            with self._runtime.turn():
                with self.record.spared():
                    intent = self._intent_with({"call": "fork"})
                    self._link.open_request(intent, ForkStream(self.record.name), self.record)
                fork = Stream(self._runtime, self.request, self._device)
                on_error.callback(fork.close)
                self._link.log.start(fork.record)
                fork.take_over(self)
            on_error.pop_all()
        return fork

    def take_over(self, source: "Stream") -> None:
        """Copies the past of the stream that this one has just been started as a fork of."""
        self._input, self._timeline = copy(source._input), source._timeline.fork()
        self._steps_delivered, self._first_chunks = source._steps_delivered, list(source._first_chunks)
        if source._loop is not None:
            self._loop = ChunkLoop(self._runtime, self.request, self._device, self.record)
            try:
                self._loop.take_over(source._loop, self._intent_with({"call": "fork"}))
            finally:  # the source may have given up its long chunks
                self._timeline.longest, source._timeline.longest = self._loop.longest, source._loop.longest

    # Running chunks

    def _run_chunks(self, chunks: Iterator[Chunk]) -> Iterator[Tensor]:
        """Runs each chunk in a turn of its own, and yields the outputs as (B, C, T, H, W)."""
        for chunk in self._accepted(chunks):
            with self._runtime.turn():
                self._announce(chunk)
                outputs = self.run_announced(chunk)
            while outputs:
                yield outputs.pop(0)

    def _accepted(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Passes the chunks on. An error in making them, even in the caller's iterator, raises on all ranks."""
        with self._link.failing_together(self.record):
            for chunk in chunks:
                self._runtime.check_open()
                self.keep(chunk, has_values=True)
                yield chunk

    def run_announced(self, chunk: Chunk) -> list[Tensor]:
        """Pushes a chunk that all ranks know of into the loop, and returns the outputs that are complete."""
        if self._loop is None:
            self._loop = ChunkLoop(self._runtime, self.request, self._device, self.record)
        with suppress(TryAgainWithLess):
            return self._push_once(self._loop, chunk)
        self._loop.use_less_memory()
        chunks, self._first_chunks = self._first_chunks, []  # `keep` has added this chunk too
        steps = [step for kept in chunks for step in self._timeline.in_single_steps(kept)]  # long ones may not fit now
        return [output for step in steps for output in self._push_once(self._loop, step._replace(next_is_ready=False))]

    def _push_once(self, loop: ChunkLoop, chunk: Chunk) -> list[Tensor]:
        outputs = loop.push(chunk, self._outputs_of, self._intent_of(chunk))
        self._timeline.longest = loop.longest
        checked_steps = chunk.step if chunk.next_is_ready else chunk.step + chunk.length
        self._steps_delivered = max(self._steps_delivered, checked_steps)
        if self._steps_delivered >= self._steps_to_keep:
            loop.can_try_again = False
            self._first_chunks.clear()
        return outputs

    def keep(self, chunk: Chunk, has_values: bool) -> None:
        """Keeps a chunk while the stream may have to start again. A rank that follows has only its shape."""
        if self._loop is not None and not self._loop.can_try_again:
            return
        frames = chunk.frames
        if has_values:  # starting again waits for the VAE's own device, so a copy from there need not
            frames = frames.to("cpu", copy=True, non_blocking=frames.device == self._runtime.executor.device)
        self._first_chunks.append(chunk._replace(frames=frames))

    def close(self) -> None:
        """Gives back its memory, and ends it on the other ranks too, unless it has ended there."""
        self.release()
        self._link.close_streams(self.record)

    def release(self) -> None:
        self._first_chunks.clear()
        if self._loop is not None:
            self._loop.close()

    # Outputs

    def _outputs_of(self, chunk: Chunk, result: Tensor) -> list[Tensor]:
        """Returns a chunk's frames step by step, so that the lengths of the outputs do not depend on the plan."""
        assert self._loop is not None
        outputs = self._timeline.outputs(chunk, result, by_step=True)
        is_a_repeat = chunk.step < self._steps_delivered
        return [] if is_a_repeat else [self._loop.as_output(frames) for frames in outputs]

    def _last_outputs(self) -> list[Tensor]:
        loop = self._loop
        if loop is None or not self._runtime.gets_results:
            return []
        return [loop.arrived(loop.start_delivery(loop.as_output(frames))) for frames in self._timeline.last_outputs()]

    def _for_the_caller(self, frames: Tensor) -> Tensor:
        self._hand_out(frames)
        output = as_returned(frames.to(self._device), self._input.has_images)
        return depending_on(self._input.needs_gradient, output)

    def _new_result(self, inputs: StreamInput, frames: int) -> Tensor | None:
        return self._runtime.new_result(self.request, inputs.shape or (0, 0, 0), frames, self._device)

    def _filled(self, result: Tensor | None, outputs: Iterable[Tensor]) -> Tensor | None:
        """Copies each output into the result as it comes. Returns that with the axes that the caller expects."""
        start = 0
        for frames in outputs:
            assert result is not None
            self._hand_out(frames)
            result.narrow(2, start, frames.shape[2]).copy_(frames)
            start += frames.shape[2]
        if result is None:
            return None
        if start != result.shape[2]:
            raise RuntimeError(f"the chunks did not make the {result.shape[2]} frames of a push's result")
        if self._input.has_images and start == 0:
            result = result.new_empty(0, result.shape[1], 1, *result.shape[3:])  # a batch of no images
        return depending_on(self._input.needs_gradient, as_returned(result, self._input.has_images))

    def _hand_out(self, frames: Tensor) -> None:
        with self._link.transport.lock:
            self._runtime.frames_made[self.request.part] += len(frames) * frames.shape[2]
        if frames.is_cuda:  # the caller will use it on another CUDA stream
            frames.record_stream(torch.cuda.current_stream(frames.device))

    # Telling the other ranks

    def _announce(self, chunk: Chunk) -> None:
        """Starts the stream, if this chunk is the first news of it. Ranks that follow are told of each chunk."""
        if not self.record.has_started:
            self._link.open_request(self._intent_of(chunk), StartStream(self.request), self.record)
        if self._link.is_followed:
            program = None if chunk.program is None else chunk.program.name
            shape = tuple(chunk.frames.shape)
            call = RunChunk(self.record.name, shape, chunk.step, chunk.next_is_ready, program, chunk.flush)
            self._link.open_request(self._intent_of(chunk), call, self.record)

    def _agree_on_the_end(self) -> None:
        """Ends the stream on all ranks. If one has closed it after its last output, nothing is missing."""
        intent = self._intent_with({"chunk's step": self._steps_delivered, "input shape": _NO_INPUT})
        with self._link.transport.turn(), suppress(StreamEndedError):
            self._link.open_request(intent, EndStream(self.record.name), self.record)
        self.record.end("it is complete")

    def _intent_of(self, chunk: Chunk) -> dict[str, Any]:
        shape = _NO_INPUT if chunk.flush else list(chunk.frames.shape)
        return self._intent_with(
            {
                "chunk's step": chunk.step,
                "input shape": shape,
                "slicing (whether the next chunk is at hand)": chunk.next_is_ready,
            }
        )

    def _intent_with(self, description: dict[str, Any]) -> dict[str, Any]:
        name = self.record.name if self.record.has_started else "a new one"
        return {**self._runtime.intent_of(self.request), "stream": name, **description}


class Follower:
    """Serves rank 0's calls on another rank. It has only the shape of each input, and rank 0 sends the values."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._link, self._executor = runtime, runtime.link, runtime.executor
        self._streams: dict[str, Stream] = {}  # that rank 0 has open, by name

    def run(self) -> None:
        """Returns when rank 0 closes. A request that fails raises on rank 0 alone, unless a rank is lost."""
        with self._link.following():
            try:
                while self._link.wait_for_rank_0():
                    self._serve_next_call()
            finally:
                for stream in self._streams.values():
                    stream.release()

    def _serve_next_call(self) -> None:
        with self._runtime.turn() as held:
            call = self._link.next_call()
            try:
                match None if call is None else msgspec.convert(call, FollowerCall):
                    case Request() as request:
                        assert request.shape is not None
                        clips = self._stand_in(request, request.shape)
                        WholeClips(self._runtime, request, clips, self._executor.device, None, held).run()
                    case StartStream(request):
                        self._start_stream(request)
                    case ForkStream(name):
                        source = self._streams[name]
                        self._start_stream(source.request).take_over(source)
                    case RunChunk() as chunk:
                        self._run_chunk(chunk)
                    case EndStream(name) if name in self._streams:
                        self._streams[name].record.end("it is complete")
                    case Release(keep_weights):
                        self._executor.release(keep_weights)
            except Exception as error:
                if self._link.transport.is_broken:
                    raise
                has_begun_elsewhere = isinstance(error, RankError | NonFiniteError)
                log.log(logging.DEBUG if has_begun_elsewhere else logging.ERROR, "a request has failed: %s", error)
            for name in [name for name, stream in self._streams.items() if stream.record.why_ended is not None]:
                self._streams.pop(name).close()

    def _start_stream(self, request: Request) -> Stream:
        stream = Stream(self._runtime, request, self._executor.device)
        self._link.log.start(stream.record)
        self._streams[stream.record.name] = stream
        return stream

    def _run_chunk(self, call: RunChunk) -> None:
        stream = self._streams[call.stream]
        part = self._runtime.bundle.part(stream.request.part)
        programs = (*part.all_programs, *part.rare_openings)
        program = next((program for program in programs if program.name == call.program), None)
        length = 1 if program is None else part.length(program)
        frames = self._stand_in(stream.request, call.shape)
        chunk = Chunk(frames, call.step, call.next_is_ready, program, length, call.flush)
        stream.keep(chunk, has_values=False)
        stream.run_announced(chunk)

    def _stand_in(self, request: Request, shape: tuple[int, ...]) -> Tensor:
        """Returns an input of this shape that takes no memory."""
        return torch.zeros((), dtype=self._executor.dtypes[request.part], device="cpu").expand(shape)
