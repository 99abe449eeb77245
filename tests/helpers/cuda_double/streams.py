"""torch.cuda's streams and events, and its current device and stream."""

import time
from contextlib import contextmanager

from cuda_double.machine import Machine
from cuda_double.memory import allocation_of


class Event:
    def __init__(self, enable_timing=False):
        self._seen, self._capture = {}, None

    def record(self, stream=None):
        queue = (stream or current_stream()).queue
        queue.follow(Machine.active.host.seen)
        self._seen, self._capture = dict(queue.seen), queue.capture
        self._seconds = time.perf_counter()

    def elapsed_time(self, end):
        if not all(Machine.active.host.comes_after(*step) for step in end._seen.items()):
            Machine.active.fail("the time of an event is read before the host has waited for it")
        return 1000 * (end._seconds - self._seconds)

    def wait(self, stream=None):
        """A stream that waits for a captured event joins the capture. No other wait may cross a capture's edge."""
        queue = (stream or current_stream()).queue
        if self._capture is not queue.capture:
            if queue.capture is not None or not self._capture.is_capturing:
                Machine.active.fail(f"{queue.name} waits for an event from the other side of a capture")
            self._capture.take_in(queue)
        queue.follow(self._seen)

    def query(self):
        if Machine.active.is_stuck:
            return False
        self.synchronize()
        return True

    def synchronize(self):
        if self._capture is not None:
            Machine.active.fail("the host waits for an event of a capture")
        Machine.active.wait_for(self._seen, "an event")


class Stream:
    def __init__(self, device=None, queue=None):
        self.queue = queue or Machine.active.gpu(device).new_stream()
        self.device, self.cuda_stream = self.queue.gpu.device, self.queue.handle

    def __eq__(self, other):
        return isinstance(other, Stream) and self.queue is other.queue

    def __hash__(self):
        return hash(self.queue)

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        Machine.active.wait_for_stream(self.queue, "synchronize")


def current_stream(device=None):
    machine = Machine.active
    return Stream(queue=machine.current_stream(machine.gpu(device)))


def current_device():
    return Machine.active.thread.gpu_index


def set_device(device):
    if device != -1:
        Machine.active.thread.gpu_index = Machine.active.gpu(device).device.index


class DeviceContext:
    """torch.cuda.device"""

    def __init__(self, device):
        self._device = device

    def __enter__(self):
        self._before = current_device()
        set_device(self._device)

    def __exit__(self, *exception):
        set_device(self._before)


@contextmanager
def stream_context(stream):
    """torch.cuda.stream, which makes the stream's GPU the current one too."""
    if stream is None:
        yield
        return
    streams, gpu = Machine.active.thread.streams, stream.queue.gpu
    before, streams[gpu] = Machine.active.current_stream(gpu), stream.queue
    try:
        with DeviceContext(gpu.device):
            yield
    finally:
        streams[gpu] = before


def record_stream(tensor, stream):
    allocation_of(tensor).recorded_streams.add(stream.queue)


def synchronize(device=None):
    Machine.active.wait_for_gpu(Machine.active.gpu(device), "synchronize")
