"""Brings each chunk's input to this rank's device, as the stages take it."""

import torch
from torch import Tensor

from halovae.runtime.execution.executor import Executor, explained
from halovae.runtime.requests.frames import frame_format

_TITLE = "the input of a chunk"


class Feeder:
    """If the other ranks follow rank 0, they have only the shape of the input, and rank 0 sends them its values."""

    def __init__(self, executor: Executor, is_followed: bool) -> None:
        self._executor, self._is_followed = executor, is_followed
        self._buffer: Tensor | None = None  # flat; serves one chunk after another

    def reserve(self, frames: Tensor) -> None:
        """Takes the memory that the messages need. It may raise: the other ranks have not begun the chunk yet."""
        if self._is_followed and (self._buffer is None or len(self._buffer) < frames.numel()):
            self._buffer = None
            self._buffer = torch.empty(frames.numel(), dtype=self._executor.dtype, device=self._executor.device)

    def feed(self, frames: Tensor, failure: Exception | None) -> tuple[Tensor, Exception | None]:
        """Returns the input, and any error. A rank that has failed still takes part in the message."""
        link = self._executor.link
        shared = None if self._buffer is None else self._buffer[: frames.numel()].view(frames.shape)
        has_values = shared is None or link.rank == 0
        if has_values and failure is None:
            try:
                frames = self._on_device(frames)
                if shared is not None:
                    shared.copy_(frames)
            except Exception as error:
                failure = explained(error, self._executor.device)
        if shared is None:
            return frames, failure
        link.broadcast(_TITLE, shared)
        return shared, failure

    def _on_device(self, frames: Tensor) -> Tensor:
        device, dtype = self._executor.device, self._executor.dtype
        if frames.dtype != torch.uint8:
            return on_device(frames, device, dtype)
        colours_last = on_device(frames.movedim(1, -1), device, torch.uint8)
        return frame_format(self._executor.manifest.traits, "encoder").as_pixels(colours_last.movedim(-1, 1), dtype)


def on_device(frames: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns `frames.to(device, dtype)`. From pinned memory, the copy does not wait for the GPU's earlier work."""
    if device.type == "cuda" and frames.device.type == "cpu":
        pinned = torch.empty(frames.shape, dtype=dtype, device="cpu", pin_memory=True)
        return pinned.copy_(frames).to(device, non_blocking=True)
    return frames.to(device, dtype)


def stand_in(shape: list[int], dtype: torch.dtype) -> Tensor:
    """Returns a tensor of this shape that takes no memory, for a rank that follows."""
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)
