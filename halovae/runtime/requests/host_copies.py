"""Copies outputs from the GPU to the host, while the GPU goes on with the next chunk."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor


class _Copies(NamedTuple):
    tensors: list[Tensor]
    done: torch.cuda.Event

    def arrived(self) -> list[Tensor]:
        self.done.synchronize()
        return self.tensors


def copied_to_host(
    outputs: Iterable[list[Tensor]], device: torch.device, is_ahead: Callable[[], bool]
) -> Iterator[list[Tensor]]:
    """Takes each chunk's outputs, and yields them in pinned memory.

    `is_ahead()` says that the next chunk has been enqueued. Then the host enqueues one more before it waits for these
    copies, so that the GPU is never idle. Otherwise the next chunk depends on the caller, who gets these first.
    Either way, the chunks that a copy is queued behind have had their verdicts read, so no lost rank can hold it up.
    """
    copy_stream = torch.cuda.Stream(device)
    earlier: _Copies | None = None
    for tensors in outputs:
        latest = _start_copies(tensors, copy_stream)
        del tensors
        if earlier is not None:
            yield earlier.arrived()
        earlier = latest
        if not is_ahead():
            yield earlier.arrived()
            earlier = None
    if earlier is not None:
        yield earlier.arrived()


def _start_copies(tensors: list[Tensor], copy_stream: torch.cuda.Stream) -> _Copies:
    copies = []
    with beside_the_current_stream(copy_stream, tensors):
        for tensor in tensors:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            copies.append(copy.copy_(tensor, non_blocking=True))
    return _Copies(copies, copy_stream.record_event())


@contextmanager
def beside_the_current_stream(copy_stream: torch.cuda.Stream, sources: Iterable[Tensor]) -> Iterator[None]:
    """Within the block, work goes to `copy_stream`, after all so far. The sources' memory is kept until it is done."""
    copy_stream.wait_stream(torch.cuda.current_stream(copy_stream.device))
    for tensor in sources:
        tensor.record_stream(copy_stream)
    with torch.cuda.stream(copy_stream):
        yield
