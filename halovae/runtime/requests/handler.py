"""Handles the two kinds of request: a whole clip in one call, and a clip that arrives as a stream."""

import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, TypeVar, cast, get_args

import torch
from torch import Tensor

from halovae._util.arguments import check_function
from halovae._util.signals import HeldInterrupt
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PARTS, PartName
from halovae.errors import InputError, check_choice, reporting_memory
from halovae.runtime.execution.executor import Executor, explained
from halovae.runtime.planning.division import Division
from halovae.runtime.ranks.devices import resolve_device
from halovae.runtime.ranks.gathering import Gather
from halovae.runtime.requests.frames import Output, as_returned
from halovae.runtime.requests.gradients import depending_on
from halovae.runtime.requests.host_copies import copied_to_host
from halovae.runtime.requests.inputs import CheckedStream, checked_input, checked_timestep
from halovae.runtime.requests.orders import Release, RunWhole
from halovae.runtime.requests.streams import Stream
from halovae.runtime.requests.tasks import Task
from halovae.runtime.requests.whole_clips import ProgressHook, WholeClips

Item = TypeVar("Item")

_OPERATIONS = {"encoder": "encode", "decoder": "decode"}


class RequestHandler:
    def __init__(self, bundle: Bundle, executor: Executor, division: Division, gather: Gather) -> None:
        self.bundle, self.executor, self.division, self.gather = bundle, executor, division, gather
        self.frames_made = dict.fromkeys(PARTS, 0)
        self.seconds = 0.0
        self._manifest, self._link = bundle.manifest, executor.link
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._closed = False

    def intent(self, operation: str) -> dict[str, Any]:
        """Returns what must be the same on all ranks. They may differ in their number of bands, but not in a grid."""
        strategy = self.division.strategy
        tiles = self.division.tiles if strategy == "patch" else None
        options = f"backend={self.executor.backend.name}, strategy={strategy}, gather={self.gather}, tiles={tiles}"
        if self.executor.graphs is not None:
            options += ", cuda_graphs"
        return {"bundle": self.bundle.id[:16], "operation": operation, "options": options}

    def _task(self, part: PartName, output: Output, is_stream: bool, timestep: float | None) -> Task:
        operation = f"{_OPERATIONS[part]}_stream" if is_stream else _OPERATIONS[part]
        intent = {**self.intent(operation), "output": output}
        if self._manifest.traits.takes_timestep:
            intent["timestep"] = timestep
        return Task(self.executor, self.division, self.gather, part, output, is_stream, intent, timestep)

    def _check(self, task: Task, device: str | torch.device | None) -> torch.device:
        """Checks all of a request but its input. Returns the device for its results."""
        self.bundle.part(task.part)  # raises if the bundle lacks it
        check_choice("output", task.output, get_args(Output))
        task.frame_format()  # raises if the pixels are not colours
        return self.executor.device if device is None else resolve_device(device)

    # Whole clips

    def run_whole(
        self,
        part: PartName,
        x: Tensor,
        device: str | torch.device | None = None,
        progress: ProgressHook | None = None,
        output: Output = "float",
        timestep: object = None,
    ) -> Tensor | None:
        """Returns None if this rank gets no result."""
        with self._link.turn() as held:
            started = time.perf_counter()
            try:
                self.check_open()
                task = self._task(
                    part, output, is_stream=False, timestep=checked_timestep(self._manifest.traits, timestep)
                )
                device = self._check(task, device)
                if progress is not None:
                    check_function("progress", progress)
                clips = checked_input(self._manifest, part, x)
            except Exception as error:
                self.executor.fail_on_all_ranks(explained(error, self.executor.device))

            order = RunWhole(part, output, list(clips.shape), task.timestep)
            is_followed = self._link.open_request({**task.intent, "shape": list(x.shape)}, order)
            try:
                result = self._new_result(task, clips, device, is_followed)
            except Exception as error:
                self.executor.fail_on_all_ranks(explained(error, self.executor.device))
            WholeClips(task, is_followed, clips, result, progress, held).run()
            self.seconds += time.perf_counter() - started
            if result is None:
                return None
            self.frames_made[part] += len(result) * result.shape[2]
        return depending_on(x, as_returned(result, is_image=x.ndim == 4))

    def _new_result(self, task: Task, clips: Tensor, device: torch.device, is_followed: bool) -> Tensor | None:
        """The result comes before the plan, so it may need the memory that earlier requests have left."""
        try:
            return task.new_result(clips, device, is_followed)
        except torch.OutOfMemoryError:
            self.executor.release(keep_weights=False)
        return task.new_result(clips, device, is_followed)

    def follow_whole(self, part: PartName, output: Output, clips: Tensor, timestep: float | None) -> None:
        """Does this rank's part of a call that rank 0 has announced."""
        started = time.perf_counter()
        task = self._task(part, output, is_stream=False, timestep=timestep)
        WholeClips(task, is_followed=True, clips=clips, result=None, progress=None, held=HeldInterrupt()).run()
        self.seconds += time.perf_counter() - started

    # Streams

    def new_stream(self, part: PartName, output: Output, timestep: float | None) -> Stream:
        stream = Stream(self._task(part, output, is_stream=True, timestep=timestep), self.check_open)
        self._streams.add(stream)
        return stream

    def run_stream(
        self,
        part: PartName,
        tensors: Iterable[Tensor],
        device: str | torch.device | None,
        output: Output,
        wrap: Callable[[Tensor], Item],
        timestep: object = None,
    ) -> Generator[Item, None, None]:
        """Yields `wrap` of each output."""
        try:
            checked = checked_timestep(self._manifest.traits, timestep)
        except InputError as error:
            self.executor.fail_on_all_ranks(error)

        def outputs() -> Generator[Item | None, None, None]:
            with reporting_memory(), closing(self.new_stream(part, output, checked)) as stream:
                yield None
                for pieces in self._counted(self._stream_outputs(stream, tensors, device)):
                    yield from map(wrap, pieces)

        # A generator that has not started runs no code when it is closed, and the other ranks must hear of that too.
        generator = outputs()
        next(generator)
        return cast(Generator[Item, None, None], generator)

    def _stream_outputs(
        self, stream: Stream, tensors: Iterable[Tensor], device: str | torch.device | None
    ) -> Iterator[list[Tensor]]:
        """Yields each chunk's outputs, as the caller gets them."""
        task, own_device = stream.task, self.executor.device
        try:
            target = self._check(task, device)
        except Exception as error:
            self.executor.fail_on_all_ranks(error, stream.record)
        timeline = task.new_timeline(lambda: stream.chunk_length)
        inputs = CheckedStream(self._manifest, task.part, tensors, self._link.wait_for_earlier_rounds)

        is_first = True

        def as_pieces(output: Tensor) -> list[Tensor]:
            nonlocal is_first
            with self._link.lock:
                self.frames_made[task.part] += len(output) * output.shape[2]
            pieces = self._in_steps(task.part, task.finished(output), is_first)
            is_first = False
            return [as_returned(piece, inputs.has_images) for piece in pieces]

        outputs = map(as_pieces, timeline.outputs(stream.run(timeline.chunks(inputs))))
        if own_device.type == "cuda" and target.type == "cpu":
            delivered = copied_to_host(outputs, own_device, lambda: stream.is_ahead)
        else:
            delivered = ([piece.to(target) for piece in pieces] for pieces in outputs)
        for pieces in delivered:
            yield [depending_on(inputs.needs_gradient, piece) for piece in pieces]

    def _in_steps(self, part: PartName, frames: Tensor, is_first: bool) -> list[Tensor]:
        """Divides a long chunk's result, so that the lengths of a stream's outputs do not depend on the plan."""
        exported = self.bundle.part(part)
        step_frames = exported.programs[-1].output_frames
        dropped = exported.delay % step_frames if is_first else 0  # of the first step that a delay line gives
        starts = range(step_frames - dropped, frames.shape[2], step_frames)
        if not exported.long_programs or not starts:
            return [frames]
        layout = torch.channels_last_3d if frames.dtype == torch.uint8 else torch.contiguous_format
        return [piece.clone(memory_format=layout) for piece in frames.tensor_split(list(starts), dim=2)]

    def _counted(self, outputs: Iterator[Item]) -> Iterator[Item]:
        """Counts the seconds that the outputs take. The time that the caller takes between two is left out."""
        resumed = time.perf_counter()
        for output in outputs:
            with self._link.lock:
                self.seconds += time.perf_counter() - resumed
            yield output
            resumed = time.perf_counter()

    # Giving memory back

    def release(self, keep_weights: bool) -> None:
        """Ranks that make their own calls may release at different times, so only those that follow are told."""
        link = self._link
        with link.turn():
            if link.is_followed and link.rank == 0 and not self._closed and not link.is_broken:
                link.open_request(self.intent("release"), Release(keep_weights))
            self.executor.release(keep_weights)

    def check_open(self) -> None:
        if self._closed:
            raise InputError("this VAE is closed; load the bundle again")

    def close(self) -> None:
        streams = list(self._streams)
        self._link.close_streams(*(stream.record for stream in streams))
        with self._link.lock:
            self._closed = True
            self.executor.forget_bindings()  # a group cannot end while a graph holds its exchanges
            self._link.dismiss_followers()
            for stream in streams:
                stream.release()
