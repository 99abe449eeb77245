"""Places buffers in one block of memory, so that two share bytes only if they are never alive together."""

from collections.abc import Sequence

import numpy as np

from halovae.runtime.planning.instructions import Buffer, Home, Instruction, aligned, buffers


class Lifetimes:
    def __init__(self, instructions: Sequence[Instruction], home: Home) -> None:
        spans: dict[Buffer, list[int]] = {}
        for time, instruction in enumerate(instructions):
            for buffer in buffers(instruction):
                if buffer.home == home:
                    spans.setdefault(buffer, [time, time])[1] = time
        self.buffers = list(spans)
        self.first, self.last = np.array(list(spans.values()), dtype=np.int64).reshape(-1, 2).T
        self.sizes = np.array([aligned(buffer.nbytes) for buffer in spans], dtype=np.int64)

    def peak(self) -> int:
        """The bytes alive at the busiest moment: no placement can do with fewer."""
        change = np.zeros(self.last.max(initial=0) + 2, dtype=np.int64)
        np.add.at(change, self.first, self.sizes)
        np.add.at(change, self.last + 1, -self.sizes)
        return int(change.cumsum().max())

    def place(self) -> int:
        """Set each buffer's offset, largest first into the lowest gap that holds it. Returns the block's size."""
        order = np.argsort(-self.sizes, kind="stable")
        first, last, sizes = self.first[order], self.last[order], self.sizes[order]
        offsets = np.zeros_like(sizes)
        for i, index in enumerate(order):
            rivals = np.flatnonzero((first[:i] <= last[i]) & (last[:i] >= first[i]))
            rivals = rivals[np.argsort(offsets[rivals])]
            free_from = np.concatenate([[0], np.maximum.accumulate(offsets[rivals] + sizes[rivals])])
            fits = np.append(offsets[rivals] - free_from[:-1] >= sizes[i], True)
            offsets[i] = self.buffers[index].offset = int(free_from[fits.argmax()])
        return int((offsets + sizes).max(initial=0))
