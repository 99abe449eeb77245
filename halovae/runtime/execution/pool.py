"""Blocks of raw memory, counted as they are handed out and given back."""

import threading
import weakref

import torch
from torch import Tensor

from halovae._util.units import format_bytes
from halovae.errors import AllocationError, MemoryLimitError
from halovae.runtime.planning.instructions import ALIGNMENT, Buffer, aligned


class Pool:
    """Hands out aligned blocks of bytes, and counts them. It keeps the last block given back, for the next request."""

    def __init__(self, device: torch.device, pinned: bool = False) -> None:
        self.device, self.pinned = device, pinned
        self.used_bytes = 0
        self.peak_bytes = 0
        self._idle: Tensor | None = None
        self._lock = threading.RLock()  # an abandoned stream gives its bank back whenever it is collected

    @property
    def held_bytes(self) -> int:
        """What is in use, and the block that is kept for the next request."""
        idle = self._idle
        return self.used_bytes + (0 if idle is None else len(idle))

    def take(self, nbytes: int) -> Tensor:
        if nbytes == 0:
            return torch.empty(0, dtype=torch.uint8, device=self.device)
        with self._lock:
            block, self._idle = self._idle, None
            if block is None or len(block) != nbytes:
                del block  # first, so that the new block can have its memory
                block = self._allocate(nbytes)
            self.used_bytes += nbytes
            self.peak_bytes = max(self.peak_bytes, self.held_bytes)
            return block

    def give_back(self, block: Tensor, keep: bool = True) -> None:
        with self._lock:
            self.used_bytes -= len(block)
            if keep and len(block):
                self._idle = block

    def trim(self) -> None:
        self._idle = None

    def _allocate(self, nbytes: int) -> Tensor:
        try:
            raw = torch.empty(nbytes + ALIGNMENT, dtype=torch.uint8, device=self.device)
        except RuntimeError as error:
            raise AllocationError(
                f"{self.device} cannot supply {format_bytes(nbytes)} more; free some of it, or state a lower `memory`"
            ) from error
        if self.pinned:  # torch's own pinned allocator would round up to a power of two
            status = torch.cuda.cudart().cudaHostRegister(raw.data_ptr(), len(raw), 0)
            if int(status) != 0:
                raise MemoryLimitError(f"cannot pin {format_bytes(nbytes)} of host memory; use more device memory")
            finalizer = weakref.finalize(raw, _unpin, raw.untyped_storage())
            finalizer.atexit = False  # CUDA may be gone by then
        start = aligned(raw.data_ptr()) - raw.data_ptr()
        return raw[start : start + nbytes]


def _unpin(storage: torch.UntypedStorage) -> None:
    torch.cuda.cudart().cudaHostUnregister(storage.data_ptr())


def view(block: Tensor, offset: int, buffer: Buffer, channels_last: bool) -> Tensor:
    """Returns the tensor of a buffer that lies at `offset` in `block`."""
    flat = block[offset : offset + buffer.nbytes].view(getattr(torch, buffer.spec.dtype))
    if channels_last:
        count, channels, rows, columns = buffer.shape
        return flat.view(count, rows, columns, channels).permute(0, 3, 1, 2)
    return flat.view(buffer.shape)
