"""Regroups frames, which arrive in tensors of any length, into the chunks that a part takes."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from halovae.bundle.manifest import Part, Program


class Chunk(NamedTuple):
    frames: Tensor  # (B, C, T, H, W)
    next_is_ready: bool  # the next chunk can follow without waiting for the caller
    program: Program | None = None  # None for a window, which may take several


class Timeline(Protocol):
    """How one clip is divided in time."""

    def chunks(self, inputs: Iterable[Tensor]) -> Iterator[Chunk]:
        """Yields each chunk as soon as its frames have arrived."""

    def outputs(self, results: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yields the clip's output frames, given the result of each chunk."""


class CausalTimeline:
    """Each chunk takes the longest program whose frames are at hand, and never waits. A short last one is padded."""

    def __init__(self, part: Part, longest: Callable[[], int]) -> None:
        """`longest()` gives the steps that a chunk may have. A stream learns that with its first chunk."""
        self._part, self._longest = part, longest

    def chunks(self, inputs: Iterable[Tensor]) -> Iterator[Chunk]:
        part, pending, steps_done = self._part, PendingFrames(), 0
        for frames in inputs:
            pending.append(frames)
            while len(pending) >= part.program(steps_done).input_frames:
                program = part.program(steps_done, len(pending), self._longest())
                chunk = pending.take(program.input_frames)
                steps_done += part.length(program)
                yield Chunk(chunk, len(pending) >= part.program(steps_done).input_frames, program)
            pending.copy_from_caller()
        if len(pending) > 0:
            program = part.program(steps_done)
            yield Chunk(pad_frames(pending.take(len(pending)), program.input_frames), False, program)

    def outputs(self, results: Iterable[Tensor]) -> Iterator[Tensor]:
        return iter(results)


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
