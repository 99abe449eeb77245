"""Places buffers in one block of memory, the arena, so that two share bytes only if they are never alive together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from halovae.runtime.planning.instructions import Buffer, Home, Instruction, aligned, buffers


@dataclass(frozen=True)
class Placement:
    offsets: dict[Buffer, int]
    arena_bytes: int


class Lifetimes:
    """The buffers of one home. Each is alive from the first instruction that touches it to the last."""

    def __init__(self, instructions: Sequence[Instruction], home: Home) -> None:
        first_use: dict[Buffer, int] = {}
        last_use: dict[Buffer, int] = {}
        for time, instruction in enumerate(instructions):
            for buffer in buffers(instruction):
                if buffer.home == home:
                    whole = buffer.whole
                    first_use.setdefault(whole, time)
                    last_use[whole] = time
        sizes = {buffer: aligned(buffer.nbytes) for buffer in first_use}
        self._buffers = sorted(sizes, key=lambda buffer: -sizes[buffer])  # the largest first
        self._first = np.array([first_use[buffer] for buffer in self._buffers], dtype=np.int64)
        self._last = np.array([last_use[buffer] for buffer in self._buffers], dtype=np.int64)
        self._sizes = np.array([sizes[buffer] for buffer in self._buffers], dtype=np.int64)

    def peak_bytes(self) -> int:
        """Returns the bytes that are alive at the busiest moment. No placement can do with fewer."""
        change = np.zeros(self._last.max(initial=0) + 2, dtype=np.int64)
        np.add.at(change, self._first, self._sizes)
        np.add.at(change, self._last + 1, -self._sizes)
        return int(change.cumsum().max())

    def place(self) -> Placement:
        """Puts each buffer, the largest first, into the lowest gap that holds it."""
        first, last, sizes = self._first, self._last, self._sizes
        offsets, ends = np.zeros_like(sizes), np.zeros_like(sizes)
        for i in range(len(sizes)):
            (alive_together,) = ((first[:i] <= last[i]) & (last[:i] >= first[i])).nonzero()
            offsets[i] = _lowest_gap(offsets[alive_together], ends[alive_together], sizes[i])
            ends[i] = offsets[i] + sizes[i]
        arena_bytes = int(ends.max(initial=0))
        return Placement(dict(zip(self._buffers, offsets.tolist(), strict=True)), arena_bytes)


def _lowest_gap(starts: np.ndarray, ends: np.ndarray, wanted: int) -> int:
    """Returns the lowest offset at which `wanted` bytes overlap none of the given buffers. It sorts both arrays."""
    starts.sort()
    ends.sort()
    if len(starts) == 0 or starts[0] >= wanted:
        return 0
    # If the k-th lowest end is below the next start, then the k buffers that start below it have all ended.
    (gaps,) = (starts[1:] - ends[:-1] >= wanted).nonzero()
    return int(ends[gaps[0]] if len(gaps) else ends[-1])
