"""The simulated GPUs of one process, and the rules that all work on them must keep."""

import itertools
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from cuda_double.memory import Allocator, allocation_of, byte_range
from cuda_double.order import Timeline

_FOR_EVER = 10  # seconds that the host waits for a stuck GPU, before that counts as a fault
_HANDLES = itertools.count(1)


class CudaFault(AssertionError):
    """On a GPU this would raise, hang or give wrong values."""


@dataclass(frozen=True)
class Settings:
    gpus: int = 3
    memory: int = 8 * 2**30
    capability: tuple[int, int] = (9, 0)
    allocator: str = "native"
    second_nccl_backend: bool = False  # torch's default from 2.16


class Product(NamedTuple):
    """A matrix product or a convolution, with the global settings that it would have followed."""

    is_convolution: bool
    dtype: torch.dtype
    is_inexact: bool  # TF32 for float32, or sums in float16
    is_timed: bool  # by cuDNN, at its first use


class Queue(Timeline):
    """A stream."""

    def __init__(self, gpu, is_default=False):
        self.gpu, self.handle = gpu, 0 if is_default else next(_HANDLES)
        super().__init__(f"stream {self.handle} of {gpu.device}")
        self.capture = None  # the graph that takes its work
        self.freed = []  # the allocations that its next one may reuse


class Gpu:
    def __init__(self, index, memory):
        self.device = torch.device("cuda", index)
        self.allocator = Allocator(memory)
        self.default_stream = Queue(self, is_default=True)
        self.streams = [self.default_stream]

    def new_stream(self):
        self.streams.append(Queue(self))
        return self.streams[-1]


class _ThreadState(threading.local):
    """As in CUDA, a new thread starts on GPU 0 and on the default streams."""

    def __init__(self):
        self.gpu_index, self.streams = 0, {}


class Machine:
    active = None  # the one that torch.cuda leads to

    def __init__(self, settings, fault_log):
        """Faults go to `fault_log` too, since the code under test may catch them, or be in another process."""
        self.settings, self._fault_log = settings, Path(fault_log)
        self.gpus = [Gpu(index, settings.memory) for index in range(settings.gpus)]
        self.host, self.thread = Timeline("the host"), _ThreadState()
        self.registered = {}  # the records of what cudaHostRegister has pinned, by address
        self.pools = {}  # the graphs that use each pool, by its handle
        self.communicators = []
        self.products = set()
        self.replays = self.stream_waits = 0  # the latter counts how often the host has waited for a whole stream

    def fail(self, text):
        with self._fault_log.open("a") as log:
            print(text, file=log)
        raise CudaFault(text)

    def gpu(self, device=None):
        """Takes all that torch.cuda takes for a device."""
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        if index is not None and index >= len(self.gpus):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.gpus[self.thread.gpu_index if index is None else index]

    def current_stream(self, gpu):
        return self.thread.streams.get(gpu, gpu.default_stream)

    # Memory

    def allocate(self, tensor, gpu):
        stream = self.current_stream(gpu)
        stream.follow(self.host.seen)
        while stream.freed:
            freed = stream.freed.pop()
            for user in set(freed.accesses.unfinished(stream)) - freed.recorded_streams:
                self.fail(f"{stream.name} reuses freed memory that {user.name} may still be using")
        gpu.allocator.allocate(tensor.untyped_storage(), stream)

    def record_of(self, tensor):
        """Returns None for ordinary host memory."""
        allocation = allocation_of(tensor)
        if allocation is None and self.registered and tensor.is_cpu:
            return self.registered.get(tensor.untyped_storage().data_ptr())
        return allocation

    # Work

    def enqueue(self, stream, title, reads=(), writes=()):
        """Checks and notes the accesses of one step. It is for the caller to run the step, or to capture it."""
        stream.follow(self.host.seen)
        stream.step()
        for tensors, is_write in ((reads, False), (writes, True)):
            for tensor in tensors:
                self.touch(stream, title, tensor, is_write)

    def touch(self, timeline, title, tensor, is_write):
        allocation = self.record_of(tensor)
        if allocation is None or tensor.numel() == 0:
            return
        start, end = byte_range(tensor)
        if rival := allocation.accesses.rival(timeline, start, end, is_write):
            self.fail(f"{title} on {timeline.name} races with earlier work on {rival.name}")
        if timeline is not self.host:
            allocation.accesses.note(timeline, start, end, is_write)
            if timeline.capture is not None:
                timeline.capture.note_access(tensor, is_write)

    # Waiting

    @property
    def is_stuck(self):
        return any(communicator.is_stuck for communicator in self.communicators)

    def wait_for_stream(self, stream, title):
        if stream.capture is not None:
            self.fail(f"{title} makes the host wait during a capture")
        self.stream_waits += 1
        self.wait_for(stream.seen, title)

    def wait_for_gpu(self, gpu, title):
        for stream in list(gpu.streams):
            self.wait_for_stream(stream, title)

    def wait_for(self, seen, title):
        deadline = time.monotonic() + _FOR_EVER
        while self.is_stuck:
            if time.monotonic() > deadline:
                self.fail(f"{title} waits for ever, behind an exchange with a lost rank")
            time.sleep(0.01)
        self.host.follow(seen)


@contextmanager
def unobserved():
    """Within the block, tensors are the CPU tensors that they really are."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
