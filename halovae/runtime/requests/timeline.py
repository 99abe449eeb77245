"""Regroups frames, which arrive in tensors of any length, into the chunks that a part takes."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from halovae.bundle.manifest import Part, Program
from halovae.bundle.traits import PartName, Traits


class Chunk(NamedTuple):
    frames: Tensor  # (B, C, T, H, W)
    next_is_ready: bool  # the next chunk can follow without waiting for the caller
    program: Program | None = None  # None for a window, which may take several
    flush: int = 0  # 1, 2, ... for the steps after a clip's end that empty a delay line; that of the chunk's last


class Timeline(Protocol):
    """How one clip is divided in time."""

    def chunks(self, inputs: Iterable[Tensor]) -> Iterator[Chunk]:
        """Yields each chunk as soon as its frames have arrived."""

    def outputs(self, results: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yields the clip's output frames, given the result of each chunk."""


class CausalTimeline:
    """Each chunk takes the longest program whose frames are at hand, and never waits.

    Copies of the clip's last frame fill its last chunk, and make up those of a flush.
    """

    def __init__(self, traits: Traits, name: PartName, part: Part, longest: Callable[[], int]) -> None:
        """`longest()` gives the steps that a chunk may have. A stream learns that with its first chunk."""
        self._traits, self._name, self._part, self._longest = traits, name, part, longest
        self._input_frames = 0  # that have arrived

    def chunks(self, inputs: Iterable[Tensor]) -> Iterator[Chunk]:
        part, pending, steps_done = self._part, PendingFrames(), 0
        last_frame = None
        for frames in inputs:
            pending.append(frames)
            self._input_frames += frames.shape[2]
            if frames.shape[2] > 0 and (part.delay or self._traits.encoder_lookahead):
                last_frame = frames[:, :, -1:].clone()
            while len(pending) >= part.program(steps_done).input_frames:
                program = part.program(steps_done, len(pending), self._longest_now())
                chunk = pending.take(program.input_frames)
                steps_done += part.length(program)
                yield Chunk(chunk, len(pending) >= part.program(steps_done).input_frames, program)
            pending.copy_from_caller()
        if self._input_frames == 0:
            return

        steps_of_clip = self._traits.covered_latent_frames(self._name, self._input_frames)
        steps = steps_of_clip + part.output_period.last_flush
        while steps_done < steps:
            frames_to_flush = steps - steps_done if steps_done >= steps_of_clip else 0  # a delay line's step takes one
            program = part.program(steps_done, frames_to_flush, self._longest_now())
            steps_done += part.length(program)
            rest = pending.take(len(pending)) if len(pending) > 0 else last_frame
            assert rest is not None
            flush = max(steps_done - steps_of_clip, 0)
            yield Chunk(pad_frames(rest, program.input_frames), steps_done < steps, program, flush)

    def _longest_now(self) -> int:
        return self._part.longest_worth_running(self._input_frames, self._longest())

    def outputs(self, results: Iterable[Tensor]) -> Iterator[Tensor]:
        return self._without_delay(results) if self._part.delay else iter(results)

    def _without_delay(self, results: Iterable[Tensor]) -> Iterator[Tensor]:
        """Drops what a delay line gives before the clip's first frame, and after its last."""
        start = -self._part.delay  # the place in the clip of the next result's first frame
        for result in results:
            clip_frames = self._traits.pixel_frames(self._input_frames)  # so far; only a flush gets to their end
            frames = result[:, :, max(-start, 0) : clip_frames - start]
            start += result.shape[2]
            if frames.shape[2] > 0:
                yield frames


class PendingFrames:
    """A queue of frames that have arrived and are not used up yet."""

    def __init__(self) -> None:
        self._frames = torch.empty(0, 0, 0, 0, 0)

    def __len__(self) -> int:
        return self._frames.shape[2]

    def append(self, frames: Tensor) -> None:
        if len(self) > 0:
            frames = torch.cat([self._frames.to(frames.device), frames], dim=2)
        self._frames = frames

    def take(self, count: int, keep: int = 0) -> Tensor:
        """Returns the first `count` frames. The last `keep` of them also stay in the queue."""
        taken = self._frames[:, :, :count]
        self._frames = self._frames[:, :, count - keep :]
        return taken

    def copy_from_caller(self) -> None:
        """The frames may be a view of the caller's tensor, which the caller may reuse for its next frames."""
        self._frames = self._frames.clone()


def pad_frames(x: Tensor, length: int) -> Tensor:
    """Repeats the last frame until there are `length`."""
    padding = x[:, :, -1:].expand(-1, -1, length - x.shape[2], -1, -1)
    return torch.cat([x, padding], dim=2)
