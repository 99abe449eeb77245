"""Runs a few blocks of a launch on tensors that need no memory, and counts their trips and their traffic.

It checks their addresses too, so it shows at any size whether an offset has too few bits.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from benchmarks.ptx_on_cpu.arithmetic import Array
from benchmarks.ptx_on_cpu.driver import Launcher
from benchmarks.ptx_on_cpu.machine import WARP, Launch, Machine
from benchmarks.ptx_on_cpu.memory import TAG_SHIFT, extent_of
from benchmarks.ptx_on_cpu.program import Fault, Instruction, Program

_SECTOR = 32  # bytes; the least that moves between the L1 and L2 caches
_BLOCKS = 12
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # steps of this share no period with a frame's rows
_ANY_BYTE = 0x3C  # repeated, it is a small positive number in every type of float


class Sample(NamedTuple):
    """Averages over the blocks that ran."""

    trips: float  # how many times a thread executes an instruction that lies in a loop
    l2_bytes_per_block: float


class _CountingMemory:
    """Stands in for GlobalMemory. A block reads a sector from L2 once, and every store of a warp goes through."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._tables: list[Array | None] = []  # for each tensor, its bytes if it has any
        self._extents: list[tuple[str, int, int]] = []  # for each tensor, its name, and its place in its storage
        self.sectors_read: set[tuple[int, int]] = set()  # with the block that read each
        self.sectors_written = 0

    def pointer_to(self, tensor: Tensor, name: str, whole_storage: bool) -> int:
        start, end = (0, tensor.untyped_storage().nbytes()) if whole_storage else extent_of(tensor)
        self._extents.append((name, start, end))
        self._tables.append(None if tensor.is_meta else tensor.numpy().ravel().view(np.uint8))
        return len(self._tables) << TAG_SHIFT | int(tensor.storage_offset()) * tensor.element_size()

    def resolve(self, pointers: Array, width: int, is_store: bool) -> Iterator[tuple["_CountingMemory", Array, slice]]:
        tags, offsets = np.divmod(pointers, 2**TAG_SHIFT)
        for tag in np.unique(tags).tolist():
            if not 1 <= tag <= len(self._extents):
                raise Fault("an access far outside every argument")
            name, start, end = self._extents[tag - 1]
            if offsets[tags == tag].min() < start or offsets[tags == tag].max() + width > end:
                raise Fault(f"it reaches outside `{name}`")
        yield self, pointers, slice(None)

    def load(self, pointers: Array, width: int, owners: Array) -> Array:
        blocks = (owners - 1) // self._threads
        self.sectors_read.update(zip(blocks.tolist(), (pointers // _SECTOR).tolist(), strict=True))
        table = self._tables[int(pointers[0] >> TAG_SHIFT) - 1]
        if table is None:
            return np.full((len(pointers), width), _ANY_BYTE, np.uint8)
        return table[pointers[:, None] % 2**TAG_SHIFT + np.arange(width)]

    def store(self, pointers: Array, values: Array, owners: Array) -> None:
        warps = (owners - 1) // WARP
        self.sectors_written += len(set(zip(warps.tolist(), (pointers // _SECTOR).tolist(), strict=True)))


class _CountingMachine(Machine):
    def __init__(self, launch: Launch, blocks: Array) -> None:
        super().__init__(launch, blocks)
        self.executed: Counter[int] = Counter()  # summed over the threads, by the instruction's identity

    def execute(self, instruction: Instruction, in_section: Array | None) -> None:
        self.executed[id(instruction)] += math.prod(self.shape) if in_section is None else int(in_section.sum())
        super().execute(instruction, in_section)


def _instructions_in_loops(program: Program) -> list[Instruction]:
    looped: set[int] = set()  # the numbers of the sections
    for number, section in enumerate(program.sections):
        for instruction in section.instructions:
            if instruction.opcode.startswith("bra"):
                looped.update(range(program.labels[instruction.operands[0][0]], number + 1))
    return [instruction for number in looped for instruction in program.sections[number].instructions]


def sample(launcher: Launcher, grid: tuple[int, int, int], arguments: Sequence[Any]) -> Sample:
    memory = _CountingMemory(launcher.threads)
    places = (np.arange(1, _BLOCKS + 1) * _GOLDEN_RATIO) % 1
    blocks = np.unique((places * math.prod(grid)).astype(np.int64))
    machine = _CountingMachine(launcher.bound(grid, arguments, memory), blocks)
    machine.run()

    executed = [machine.executed[id(instruction)] for instruction in _instructions_in_loops(machine.launch.program)]
    trips = statistics.mean(executed) / math.prod(machine.shape) if executed else 1
    sectors = len(memory.sectors_read) + memory.sectors_written
    return Sample(trips, _SECTOR * sectors / len(blocks))
