"""Accounted blocks of memory, and the bank in which a stream keeps its caches."""

import threading
import weakref
from collections.abc import Mapping
from itertools import accumulate

import psutil
import torch
from torch import Tensor

from halovae._util.units import format_bytes
from halovae.errors import MemoryLimitError
from halovae.runtime.planning.instructions import ALIGNMENT, Buffer, CacheKey


def available(device: torch.device) -> int:
    """Bytes that this process could still get."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class Pool:
    """Hands out aligned blocks of bytes, and counts them. It keeps the last block given back, for the next request."""

    def __init__(self, device: torch.device, pinned: bool = False) -> None:
        self.device, self.pinned = device, pinned
        self.used = self.peak = 0
        self._idle: Tensor | None = None
        self._lock = threading.RLock()  # an abandoned stream gives its bank back whenever it is collected

    @property
    def held(self) -> int:
        idle = self._idle
        return self.used + (0 if idle is None else len(idle))

    def take(self, nbytes: int) -> Tensor:
        if nbytes == 0:
            return torch.empty(0, dtype=torch.uint8, device=self.device)
        with self._lock:
            block, self._idle = self._idle, None
            if block is None or len(block) != nbytes:
                del block
                block = self._allocate(nbytes)
            self.used += nbytes
            self.peak = max(self.peak, self.held)
            return block

    def give_back(self, block: Tensor, keep: bool = True) -> None:
        with self._lock:
            self.used -= len(block)
            if keep and len(block):
                self._idle = block

    def trim(self) -> None:
        self._idle = None

    def _allocate(self, nbytes: int) -> Tensor:
        try:
            raw = torch.empty(nbytes + ALIGNMENT, dtype=torch.uint8, device=self.device)
        except RuntimeError as error:
            raise MemoryLimitError(
                f"{self.device} cannot supply {format_bytes(nbytes)} more; free some of it, or state a lower `memory`"
            ) from error
        if self.pinned:  # torch's own pinned allocator would round up to a power of two
            cuda = torch.cuda.cudart()
            if int(cuda.cudaHostRegister(raw.data_ptr(), len(raw), 0)) != 0:
                raise MemoryLimitError(f"cannot pin {format_bytes(nbytes)} of host memory; use more device memory")
            weakref.finalize(raw, _unpin, raw.untyped_storage()).atexit = False
        start = -raw.data_ptr() % ALIGNMENT
        return raw[start : start + nbytes]


def _unpin(storage: torch.UntypedStorage) -> None:
    torch.cuda.cudart().cudaHostUnregister(storage.data_ptr())


def view(block: Tensor, offset: int, buffer: Buffer, channels_last: bool) -> Tensor:
    flat = block[offset : offset + buffer.nbytes].view(getattr(torch, buffer.spec.dtype))
    if channels_last:
        count, channels, rows, columns = buffer.shape
        return flat.view(count, rows, columns, channels).permute(0, 3, 1, 2)
    return flat.view(buffer.shape)


class Slots:
    """A bank in which each cache has its place. Stages work on copies."""

    def __init__(self, block: Tensor, sizes: Mapping[CacheKey, int]) -> None:
        self.block = block
        self.offsets = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))


class Ring:
    """A bank that stages read and write in place.

    An engine may not write the buffer that it reads, so each new cache goes to a fresh place and the old one is taken
    back at once. Every chunk renews the caches in the same order, so the oldest is always the next to go, and a ring
    with room for one stage's caches to spare does the work of two banks.
    """

    def __init__(self, block: Tensor, sizes: Mapping[CacheKey, int]) -> None:
        self.block, self._sizes = block, sizes
        self._head = 0
        self._live: dict[int, Tensor] = {}  # by offset, oldest first
        self._past: dict[CacheKey, int] = {}
        self._next: dict[CacheKey, int] = {}

    def read(self, key: CacheKey) -> Tensor:
        return self._live[self._past[key]]

    def write(self, buffer: Buffer, channels_last: bool) -> Tensor:
        assert buffer.cache is not None
        size = self._sizes[buffer.cache]
        tail = next(iter(self._live), None)
        wraps = self._head + size > len(self.block)
        start = 0 if wraps else self._head
        overtakes = tail is not None and (start <= tail < start + size or (wraps and tail >= self._head))
        assert not overtakes, "the ring is smaller than its caches"
        self._head, self._next[buffer.cache] = start + size, start
        self._live[start] = view(self.block, start, buffer, channels_last)
        return self._live[start]

    def take_back(self, key: CacheKey) -> None:
        del self._live[self._past.pop(key)]

    def end_chunk(self) -> None:
        self._past, self._next = self._next, {}
