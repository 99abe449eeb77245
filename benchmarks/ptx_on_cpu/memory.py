"""Global and shared memory, with the checks of bounds, alignment and races."""

import ctypes
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from benchmarks.ptx_on_cpu.arithmetic import Array
from benchmarks.ptx_on_cpu.program import Fault

_WIDEST = 32  # bytes
_SEVERAL = -1  # in place of an owner
TAG_SHIFT = 48  # a pointer's highest bits number the argument that it came from


class Memory:
    """Bytes that remember who has read and written them since the last barrier. Owners are numbered from 1.

    The type of `units` is the smallest access that it takes.
    """

    def __init__(self, units: Array, owner_name: str) -> None:
        self._units, self._owner_name = units, owner_name
        self._readers = np.zeros(len(units), np.int32)
        self._writers = np.zeros(len(units), np.int32)

    def pass_barrier(self, blocks: Array) -> None:
        """`blocks` has a flag for each block's equal share of the memory."""
        self._readers.reshape(len(blocks), -1)[blocks] = 0
        self._writers.reshape(len(blocks), -1)[blocks] = 0

    def load(self, offsets: Array, width: int, owners: Array) -> Array:
        """Returns a row of `width` bytes for each offset."""
        rows, units, readers, writers = self._in_rows(offsets, width)
        owners = owners[:, None]
        if _has_others(writers.take(rows, 0), owners):
            raise Fault(f"a race: it reads what another {self._owner_name} has written")
        _claim(readers, rows, owners)
        return units.take(rows, 0).view(np.uint8)

    def store(self, offsets: Array, values: Array, owners: Array) -> None:
        """Several owners may write one place if they agree, as the threads that hold copies of an element do."""
        rows, units, readers, writers = self._in_rows(offsets, values.shape[1] * values.itemsize)
        values, owners = values.view(units.dtype), owners[:, None]
        if _has_others(readers.take(rows, 0), owners):
            raise Fault(f"a race: it overwrites what another {self._owner_name} has read")
        earlier = writers.take(rows, 0)
        differs = earlier.any() and ((earlier != 0) & (earlier != owners) & (units[rows] != values)).any()
        units[rows] = values
        _claim(writers, rows, owners)
        # One owner may disagree with itself: after a sum by `fma` and shuffles, a warp's lanes differ in the last bit.
        if differs or ((units.take(rows, 0) != values) & (writers.take(rows, 0) == _SEVERAL)).any():
            raise Fault(f"a race: two {self._owner_name}s write different values to one place")

    def _in_rows(self, offsets: Array, width: int) -> tuple[Array, Array, Array, Array]:
        if width < self._units.itemsize:
            raise Fault("accesses of one byte to global memory are not modelled")
        if (offsets & (width - 1)).any():
            raise Fault(f"a misaligned access of {width} bytes")
        shape = (-1, width // self._units.itemsize)
        return offsets // width, self._units.reshape(shape), self._readers.reshape(shape), self._writers.reshape(shape)


def _has_others(known: Array, owners: Array) -> bool:
    return bool(known.any() and ((known != 0) & (known != owners)).any())


def _claim(known: Array, rows: Array, owners: Array) -> None:
    earlier = known.take(rows, 0)
    claims = np.where((earlier == 0) | (earlier == owners), owners, _SEVERAL)
    known[rows] = claims
    contested = known[rows, 0] != claims[:, 0]  # two owners came in this one access
    known[rows[contested]] = _SEVERAL


def extent_of(tensor: Tensor) -> tuple[int, int]:
    """Returns the bytes of its storage at which a tensor starts and ends."""
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.element_size(), (last + 1 if tensor.numel() else first) * tensor.element_size()


class _Argument(NamedTuple):
    name: str
    start: int  # the addresses that its pointer may reach
    end: int
    memory: Memory
    memory_start: int


class GlobalMemory:
    """The tensors of one launch. An address must lie in the very tensor whose pointer it was computed from."""

    def __init__(self) -> None:
        self._arguments: list[_Argument] = []
        self._storages: dict[int, Memory] = {}
        self.written: set[int] = set()  # which of the tensors, in the order of their pointers

    def pointer_to(self, tensor: Tensor, name: str, whole_storage: bool) -> int:
        storage = tensor.untyped_storage()
        start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        memory_start = start - start % _WIDEST
        if start not in self._storages:
            size = end + -end % _WIDEST - memory_start
            units = np.frombuffer(memoryview((ctypes.c_char * size).from_address(memory_start)), np.uint16)
            self._storages[start] = Memory(units, "thread")
        memory = self._storages[start]
        if not whole_storage:
            start, end = (storage.data_ptr() + offset for offset in extent_of(tensor))
        self._arguments.append(_Argument(name, start, end, memory, memory_start))
        return len(self._arguments) << TAG_SHIFT | tensor.data_ptr()

    def resolve(self, pointers: Array, width: int, is_store: bool) -> Iterator[tuple[Memory, Array, Array | slice]]:
        """Yields each memory that some pointers lead to, their offsets in it, and which of the pointers those are."""
        tags = pointers >> TAG_SHIFT
        is_one_tensor = tags.min() == tags.max()
        for tag in tags[:1].tolist() if is_one_tensor else np.unique(tags).tolist():
            if not 1 <= tag <= len(self._arguments):
                raise Fault("an access far outside every argument")
            name, start, end, memory, memory_start = self._arguments[tag - 1]
            which = slice(None) if is_one_tensor else tags == tag
            addresses = pointers[which] - (tag << TAG_SHIFT)
            first, last = int(addresses.min()), int(addresses.max()) + width
            if first < start or last > end:
                raise Fault(f"it reaches bytes {first - start} to {last - start} of `{name}`, which has {end - start}")
            if is_store:
                self.written.add(tag - 1)
            yield memory, addresses - memory_start, which
