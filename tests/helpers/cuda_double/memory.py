"""A GPU's memory as torch's caching allocator hands it out, and pinned memory on the host."""

import weakref

import torch

from cuda_double.order import Accesses


class Allocation:
    """The record of one storage. Without a `home`, the stream that it was made on, it is pinned host memory."""

    def __init__(self, home=None):
        self.home, self.gpu = home, None if home is None else home.gpu
        self.accesses = Accesses()
        self.recorded_streams = set()
        self.pool = None  # of the capture that made it


def allocation_of(tensor):
    return getattr(tensor.untyped_storage(), "allocation", None)


def gpu_of(tensor):
    allocation = allocation_of(tensor)
    return None if allocation is None else allocation.gpu


def byte_range(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() * tensor.element_size()
    return start, start + (last + 1) * tensor.element_size()


class Allocator:
    """Counts bytes. It keeps what is freed until `empty_cache`, or until an allocation outside a capture needs it."""

    def __init__(self, total):
        self.total = total
        self.allocated = self.idle = self.peak = 0
        self.unreported = 0  # what another program takes just after each reading of the free memory
        self.refusals = 0
        self.storages = weakref.WeakSet()

    @property
    def reserved(self):
        return self.allocated + self.idle

    @property
    def free(self):
        return self.total - self.reserved

    def allocate(self, storage, stream):
        nbytes = storage.nbytes()
        is_captured = stream.capture is not None
        if (self.reserved if is_captured else self.allocated) + nbytes > self.total - self.unreported:
            self.refusals += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes")
        if not is_captured:
            self.idle -= min(self.idle, nbytes)
        self.allocated += nbytes
        self.peak = max(self.peak, self.allocated)
        self.storages.add(storage)
        storage.allocation = Allocation(stream)
        storage.allocation.pool = stream.capture.pool if is_captured else None
        weakref.finalize(storage, self._free, storage.allocation, nbytes).atexit = False

    def _free(self, allocation, nbytes):
        self.allocated -= nbytes
        self.idle += nbytes
        if allocation.pool is None:
            allocation.home.freed.append(allocation)
