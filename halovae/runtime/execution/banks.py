"""The three kinds of bank. A bank is the block of memory in which a stream keeps its caches between chunks."""

from collections.abc import Mapping

from torch import Tensor

from halovae.runtime.execution.pool import view
from halovae.runtime.planning.instructions import Buffer, CacheKey


class Slots:
    """A bank in which each cache has a fixed place. Stages work on copies."""

    def __init__(self, block: Tensor, sizes: Mapping[CacheKey, int]) -> None:
        self.block = block
        self.offsets: dict[CacheKey, int] = {}
        offset = 0
        for key, size in sizes.items():
            self.offsets[key] = offset
            offset += size


class Alternating:
    """Two banks that stages read and write in place. A chunk reads one and writes the other, and the next swaps them.

    It has the methods of a Ring, at twice the memory. But every second chunk has the same addresses.
    """

    def __init__(self, block: Tensor, sizes: Mapping[CacheKey, int]) -> None:
        self.block = block
        half = len(block) // 2
        self._offsets = Slots(block, sizes).offsets
        self._reading, self._writing = half, 0  # where each bank starts

    def read(self, buffer: Buffer, channels_last: bool) -> Tensor:
        assert buffer.cache is not None
        return view(self.block, self._reading + self._offsets[buffer.cache], buffer, channels_last)

    def write(self, buffer: Buffer, channels_last: bool) -> Tensor:
        assert buffer.cache is not None
        return view(self.block, self._writing + self._offsets[buffer.cache], buffer, channels_last)

    def free(self, key: CacheKey) -> None:
        """A cache keeps its two places."""

    def end_chunk(self) -> None:
        self._reading, self._writing = self._writing, self._reading


class Ring:
    """A bank that stages read and write in place.

    An engine may not write the buffer that it reads, so each new cache goes to a fresh place, and the old one is freed
    at once. Every chunk renews the caches in the same order, so the oldest is always the next to go. A ring with room
    for one stage's caches to spare therefore does the work of two banks.
    """

    def __init__(self, block: Tensor, sizes: Mapping[CacheKey, int]) -> None:
        self.block, self._sizes = block, sizes
        self._head = 0  # where the newest cache ends
        self._live: dict[int, Tensor] = {}  # by offset, the oldest first
        self._past_offsets: dict[CacheKey, int] = {}  # of the caches that this chunk reads
        self._next_offsets: dict[CacheKey, int] = {}  # of those that it writes

    def read(self, buffer: Buffer, channels_last: bool) -> Tensor:
        assert buffer.cache is not None
        return self._live[self._past_offsets[buffer.cache]]

    def write(self, buffer: Buffer, channels_last: bool) -> Tensor:
        """Returns room for a new cache."""
        assert buffer.cache is not None
        size = self._sizes[buffer.cache]
        wraps = self._head + size > len(self.block)
        start = 0 if wraps else self._head
        oldest = next(iter(self._live), None)
        if oldest is not None:
            overwrites_oldest = start <= oldest < start + size
            jumps_over_oldest = wraps and oldest >= self._head
            if overwrites_oldest or jumps_over_oldest:
                raise RuntimeError(f"the ring of {len(self.block)} bytes has no room for the cache {buffer.cache.name}")
        self._head = start + size
        self._next_offsets[buffer.cache] = start
        self._live[start] = view(self.block, start, buffer, channels_last)
        return self._live[start]

    def free(self, key: CacheKey) -> None:
        """Frees a cache of the previous chunk."""
        del self._live[self._past_offsets.pop(key)]

    def end_chunk(self) -> None:
        self._past_offsets, self._next_offsets = self._next_offsets, {}
