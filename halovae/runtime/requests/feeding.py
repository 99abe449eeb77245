"""Brings each chunk's input to this rank's device, as the stages take it."""

import torch
from torch import Tensor

from halovae.runtime.execution.executor import Executor, explained
from halovae.runtime.requests.flat_buffer import FlatBuffer
from halovae.runtime.requests.frames import frame_format

_TITLE = "the input of a chunk"


class Feeder:
    """If the other ranks follow rank 0, they have only the shape of the input, and rank 0 sends them its values."""

    def __init__(self, executor: Executor, dtype: torch.dtype, is_followed: bool) -> None:
        self._executor, self.dtype, self._is_followed = executor, dtype, is_followed
        self._buffer = FlatBuffer(dtype, executor.device)

    def reserve(self, frames: Tensor) -> None:
        """Takes the memory that the messages need. It may raise: the other ranks have not begun the chunk yet."""
        if self._is_followed:
            self._buffer.reserve(frames.shape)

    def feed(self, frames: Tensor, failure: Exception | None) -> tuple[Tensor, Exception | None]:
        """Returns the input, and any error. A rank that has failed still takes part in the message."""
        link = self._executor.link
        shared = self._buffer.view(frames.shape) if self._is_followed else None
        try:
            if failure is None and shared is None:
                frames = self._on_device(frames)
            elif failure is None and shared is not None and link.rank == 0:
                self._write(frames, shared)
        except Exception as error:
            failure = explained(error, self._executor.device)
        if shared is None:
            return frames, failure
        link.broadcast(_TITLE, shared)
        return shared, failure

    def _on_device(self, frames: Tensor) -> Tensor:
        device, dtype = self._executor.device, self.dtype
        if (frames.device, frames.dtype) == (device, dtype):
            return frames
        pixels = torch.empty(frames.shape, dtype=dtype, device=device)
        self._write(frames, pixels)
        return pixels

    def _write(self, frames: Tensor, target: Tensor) -> None:
        if frames.dtype != torch.uint8:
            _copy(frames, target)
            return
        colours_last = frames.movedim(1, -1)
        if frames.device != target.device:
            colours_last = _copy(colours_last, target.new_empty(colours_last.shape, dtype=torch.uint8))
        frame_format(self._executor.manifest.traits, "encoder").write_pixels(colours_last, target)


def _copy(source: Tensor, target: Tensor) -> Tensor:
    """From pinned memory, the copy does not wait for the GPU's earlier work."""
    if target.device.type == "cuda" and source.device.type == "cpu":
        pinned = torch.empty(source.shape, dtype=target.dtype, device="cpu", pin_memory=True)
        return target.copy_(pinned.copy_(source), non_blocking=True)
    return target.copy_(source)


def stand_in(shape: list[int], dtype: torch.dtype) -> Tensor:
    """Returns a tensor of this shape that takes no memory, for a rank that follows."""
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)
