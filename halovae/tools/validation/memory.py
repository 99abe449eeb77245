"""Ends a whole-clip run that needs too much memory with an error, before the system kills the process."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from halovae._util.devices import available_bytes
from halovae.errors import MemoryLimitError, is_out_of_memory


@contextmanager
def within_memory(device: torch.device) -> Iterator[None]:
    try:
        with _allocating_only_what_is_free(device):
            yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # their tensors would live for as long as the error does
        raise MemoryLimitError(
            f"a comparison holds the whole clip, and this one does not fit on {device}; lower --size or --frames"
        ) from error


@contextmanager
def _allocating_only_what_is_free(device: torch.device) -> Iterator[None]:
    """Linux grants more memory than it has, and kills a process that then uses it. Under a limit, it refuses."""
    if device.type != "cpu" or sys.platform != "linux":
        yield
        return
    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_DATA)
    limit = process.memory_info().data + available_bytes(device)
    process.rlimit(psutil.RLIMIT_DATA, (limit if soft == psutil.RLIM_INFINITY else min(limit, soft), hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (soft, hard))
