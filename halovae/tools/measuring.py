"""Measures time, memory and a device's peak arithmetic."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

from halovae._util.precision import full_precision
from halovae.runtime.execution.tracing import synchronized_clock


def seconds(work: Callable[[], object], device: torch.device) -> float:
    started = synchronized_clock(device)
    work()
    return synchronized_clock(device) - started


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Callable[[], int]]:
    """Yields a function that returns the greatest growth so far: of the whole GPU's use, or of this process's RAM."""
    process, done = psutil.Process(), threading.Event()

    def used() -> int:
        if device.type != "cuda":
            return int(process.memory_info().rss)
        free, total = torch.cuda.mem_get_info(device)
        return total - free

    start = peak = used()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, used())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield lambda: max(peak, used()) - start
    finally:
        done.set()
        watcher.join()


def matmul_ceiling(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the FLOP/s of a large matrix product. A CPU is measured in float32, which its backends compute in."""
    side = 8192
    if device.type == "cpu":
        side, dtype = 2048, torch.float32
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    with full_precision():
        fastest = min(seconds(lambda: matrix @ matrix, device) for _ in range(6))
    return 2 * side**3 / fastest
