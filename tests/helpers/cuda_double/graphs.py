"""CUDA graphs. A capture changes no tensor, and a replay uses the addresses that were captured, alive or not."""

import itertools
import weakref

import torch
from torch.utils import _pytree as pytree

from cuda_double.machine import Machine, unobserved
from cuda_double.memory import byte_range

_HANDLES = itertools.count(1)


def graph_pool_handle():
    return 0, next(_HANDLES)


class _Address:
    """Where a tensor lay. It keeps the memory alive only if that is from a graph's pool."""

    def __init__(self, tensor):
        storage, allocation = tensor.untyped_storage(), Machine.active.record_of(tensor)
        is_by_value = allocation is None  # a number on the host
        self._kept = storage if is_by_value or allocation.pool is not None else None
        self._storage, self._dtype = weakref.ref(storage), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._block = None if is_by_value else (allocation.gpu, storage.nbytes())
        self._span = tensor.data_ptr(), byte_range(tensor)[1] - byte_range(tensor)[0]

    def tensor(self):
        storage = self._storage()
        if storage is None:
            return self._in_a_new_block()
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)

    def _in_a_new_block(self):
        """A GPU knows only addresses. So a graph can serve a block of the same size that has taken its own's place."""
        (gpu, nbytes), (start, length) = self._block, self._span
        for storage in [] if gpu is None else list(gpu.allocator.storages):
            offset = start - storage.data_ptr()
            if storage.nbytes() == nbytes and 0 <= offset <= nbytes - length:
                return torch.empty(0, dtype=self._dtype).set_(
                    storage, offset // self._dtype.itemsize, *self._layout[1:]
                )
        return Machine.active.fail("a graph replays on memory that has been freed")


class _Capture:
    """What the streams know of a graph. The graph itself must end when its owner drops it."""

    def __init__(self, origin, pool):
        self.origin, self.pool, self.is_capturing = origin, pool, True
        self.streams, self.steps, self.accesses, self.communicators = [], [], [], set()
        self.take_in(origin)

    def take_in(self, stream):
        stream.capture = self
        self.streams.append(stream)

    def add(self, function, *args):
        """A replay calls `function`, which must itself hold no tensor."""
        self.steps.append((function, pytree.tree_map_only(torch.Tensor, _Address, args)))

    def note_access(self, tensor, is_write):
        self.accesses.append((_Address(tensor), is_write))


class CUDAGraph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        machine = Machine.active
        stream = machine.current_stream(machine.gpu())
        if stream is stream.gpu.default_stream:
            machine.fail("a graph is captured on the default stream")
        pool = pool or graph_pool_handle()
        if pool in machine.pools and not machine.pools[pool]:
            machine.fail("a capture uses a pool that has ended with its last graph")
        machine.pools.setdefault(pool, weakref.WeakSet()).add(self)
        self._capture = _Capture(stream, pool)

    def capture_end(self):
        capture = self._capture
        capture.is_capturing = False
        for stream in capture.streams:
            stream.capture = None
        for communicator in capture.communicators:
            communicator.graphs.add(self)
        for stream in capture.streams:
            if not capture.origin.comes_after(stream, stream.steps):
                Machine.active.fail(f"a capture ends before {stream.name} has joined it again")

    def replay(self):
        machine, capture = Machine.active, self._capture
        machine.replays += 1
        with unobserved():
            reads = [address.tensor() for address, is_write in capture.accesses if not is_write]
            writes = [address.tensor() for address, is_write in capture.accesses if is_write]
            machine.enqueue(machine.current_stream(capture.origin.gpu), "a replay", reads, writes)
            for function, args in capture.steps:
                function(*pytree.tree_map_only(_Address, _Address.tensor, args))

    def __del__(self):
        if hasattr(self, "_capture"):  # an event or a stream may outlive the graph, and its memory must not
            self._capture.steps.clear()
            self._capture.accesses.clear()
