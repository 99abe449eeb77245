"""Regroups frames, which arrive in tensors of any length, into the chunks that a part takes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from halovae.bundle.manifest import Part


class Chunk(NamedTuple):
    frames: Tensor  # (B, C, T, H, W)
    next_is_ready: bool  # the next chunk can follow without waiting for the caller


class Timeline(Protocol):
    """How one clip is divided in time."""

    def chunks(self, inputs: Iterable[Tensor]) -> Iterator[Chunk]:
        """Yields each chunk as soon as its frames have arrived."""

    def outputs(self, results: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yields the clip's output frames, given the result of each chunk."""


class CausalTimeline:
    """Each chunk has as many frames as its program takes. A short last chunk is padded."""

    def __init__(self, part: Part) -> None:
        self._part = part

    def chunks(self, inputs: Iterable[Tensor]) -> Iterator[Chunk]:
        pending, index = PendingFrames(), 0
        for frames in inputs:
            pending.append(frames)
            while len(pending) >= self._length(index):
                chunk = pending.take(self._length(index))
                index += 1
                yield Chunk(chunk, next_is_ready=len(pending) >= self._length(index))
            pending.copy_from_caller()
        if len(pending) > 0:
            yield Chunk(pad_frames(pending.take(len(pending)), self._length(index)), next_is_ready=False)

    def outputs(self, results: Iterable[Tensor]) -> Iterator[Tensor]:
        yield from results

    def _length(self, chunk: int) -> int:
        return self._part.program(chunk).input_frames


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
