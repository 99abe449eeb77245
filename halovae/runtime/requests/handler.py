"""Handles the two kinds of request: a whole clip in one call, and a clip that arrives as a stream."""

import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from halovae._util.arguments import check_function
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PARTS, PartName
from halovae.errors import InputError
from halovae.runtime.execution.executor import Executor, explained
from halovae.runtime.planning.division import Division
from halovae.runtime.ranks.devices import resolve_device
from halovae.runtime.ranks.gathering import Gather
from halovae.runtime.requests.band_runner import BandRunner
from halovae.runtime.requests.chunk_runner import ChunkRunner
from halovae.runtime.requests.inputs import CheckedStream, checked_input, latent_size_of
from halovae.runtime.requests.streams import Stream
from halovae.runtime.requests.tile_runner import TileRunner
from halovae.runtime.requests.timeline import CausalTimeline, Timeline
from halovae.runtime.requests.whole_clips import ProgressHook, WholeClips
from halovae.runtime.requests.windows import DecoderWindows, EncoderWindows

_OPERATIONS = {"encoder": "encode", "decoder": "decode"}


class RequestHandler:
    def __init__(self, bundle: Bundle, executor: Executor, division: Division, gather: Gather) -> None:
        self.bundle, self.executor, self.division, self.gather = bundle, executor, division, gather
        self.frames_made = dict.fromkeys(PARTS, 0)
        self.seconds = 0.0
        self._manifest, self._link = bundle.manifest, executor.link
        self._runners: weakref.WeakSet[ChunkRunner] = weakref.WeakSet()  # of the open streams
        self._closed = False

    def intent(self, operation: str) -> dict[str, Any]:
        """Returns what must be the same on all ranks. They may differ in their number of bands, but not in a grid."""
        strategy = self.division.strategy
        tiles = self.division.tiles if strategy == "patch" else None
        options = f"backend={self.executor.backend.name}, strategy={strategy}, gather={self.gather}, tiles={tiles}"
        if self.executor.graphs is not None:
            options += ", cuda_graphs"
        return {"bundle": self.bundle.id[:16], "operation": operation, "options": options}

    def check_open(self) -> None:
        if self._closed:
            raise InputError("this VAE is closed; load the bundle again")

    def close(self) -> None:
        self._closed = True
        for runner in list(self._runners):
            runner.close()

    def run_whole(
        self, part: PartName, x: Tensor, device: str | torch.device | None, progress: ProgressHook | None
    ) -> Tensor | None:
        """Returns None if this rank gets no result."""
        with self._link.lock:
            started = time.perf_counter()
            try:
                self.check_open()
                exported = self.bundle.part(part)  # raises if the bundle lacks it
                if progress is not None:
                    check_function("progress", progress)
                clips = checked_input(self._manifest, part, x)
                result = self._new_result(part, clips, device)
            except Exception as error:
                self.executor.fail_on_all_ranks(explained(error, self.executor.device))

            WholeClips(
                self.executor,
                self._runner(part, is_stream=False),
                new_timeline=lambda longest: self._timeline(part, lambda: longest),
                steps_of=lambda chunk: 1 if chunk.program is None else exported.length(chunk.program),
                intent={**self.intent(_OPERATIONS[part]), "shape": list(x.shape)},
                clips=clips,
                result=result,
                progress=progress,
            ).run()
            self.seconds += time.perf_counter() - started
            if result is None:
                return None
            self.frames_made[part] += len(result) * result.shape[2]
        return result[:, :, 0] if x.ndim == 4 else result

    def run_stream(self, part: PartName, tensors: Iterable[Tensor]) -> Generator[Tensor, None, None]:
        intent = self.intent(f"{_OPERATIONS[part]}_stream")
        stream = Stream(self.executor, self._runner(part, is_stream=True), intent, self.check_open)
        try:
            timeline = self._timeline(part, lambda: stream.chunk_length)
        except Exception as error:
            self.executor.fail_on_all_ranks(error)
        inputs = CheckedStream(self._manifest, part, tensors)
        with closing(stream.run(timeline.chunks(inputs))) as results:
            for frames in self._counted(part, timeline.outputs(results)):
                for piece in self._in_steps(part, frames):
                    yield piece[:, :, 0] if inputs.has_images else piece

    def _in_steps(self, part: PartName, frames: Tensor) -> list[Tensor]:
        """Divides a long chunk's result, so that the lengths of a stream's outputs do not depend on the plan."""
        exported = self.bundle.part(part)
        step_frames = exported.programs[-1].output_frames
        if not exported.long_programs or frames.shape[2] <= step_frames:
            return [frames]
        return [piece.clone(memory_format=torch.contiguous_format) for piece in frames.split(step_frames, dim=2)]

    def _timeline(self, part: PartName, longest: Callable[[], int]) -> Timeline:
        """Chooses how time is divided."""
        exported, traits = self.bundle.part(part), self._manifest.traits
        if traits.windows is None:
            return CausalTimeline(exported, longest)
        return EncoderWindows(traits) if part == "encoder" else DecoderWindows(traits)

    def _runner(self, part: PartName, is_stream: bool) -> ChunkRunner:
        """Chooses how space is divided."""
        runner: ChunkRunner
        if self.division.uses_grid:
            runner = TileRunner(self.executor, self.division, part, self.gather)
        else:
            runner = BandRunner(self.executor, self.division, part, self.gather, is_stream)
        self._runners.add(runner)
        return runner

    def _new_result(self, part: PartName, clips: Tensor, device: str | torch.device | None) -> Tensor | None:
        device = self.executor.device if device is None else resolve_device(device)
        if self.gather == "rank0" and self._link.rank != 0:
            return None
        traits = self._manifest.traits
        rows, columns = latent_size_of(traits, part, clips)
        if self.gather == "none":
            geometry = self.division.frame_geometry((rows, columns), self._link.rank)
            rows, columns = self._manifest.oriented(len(geometry.own_share), geometry.across)
        frames, scale = traits.output_frames(part, clips.shape[2]), traits.output_scale(part)
        shape = (len(clips), traits.output_channels(part), frames, rows * scale, columns * scale)
        return torch.empty(shape, dtype=getattr(torch, self._manifest.dtype), device=device)

    def _counted(self, part: PartName, outputs: Iterator[Tensor]) -> Iterator[Tensor]:
        """Adds each output to the counters. The time that the caller takes between two outputs is left out."""
        resumed = time.perf_counter()
        for frames in outputs:
            with self._link.lock:
                self.seconds += time.perf_counter() - resumed
                self.frames_made[part] += len(frames) * frames.shape[2]
            yield frames
            resumed = time.perf_counter()
