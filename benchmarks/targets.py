"""Lets Triton compile for a GPU that is named, and need not be there."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

TARGETS = {
    **{f"sm{capability}": GPUTarget("cuda", capability, warp_size=32) for capability in (75, 80, 89, 90, 120)},
    "gfx1100": GPUTarget("hip", "gfx1100", warp_size=32),
    "gfx1201": GPUTarget("hip", "gfx1201", warp_size=32),
    "gfx942": GPUTarget("hip", "gfx942", warp_size=64),
}


class _NamedGpu:
    """As much of a driver as Triton needs to compile. Triton keeps kernels by device, so the name is the device."""

    def __init__(self, name: str) -> None:
        self.name = name

    def get_current_target(self) -> GPUTarget:
        return TARGETS[self.name]

    def get_current_device(self) -> str:
        return self.name

    def get_current_stream(self, device: str) -> int:
        return 0


@contextmanager
def compiling_for(target: str) -> Iterator[None]:
    with mock.patch.object(triton.runtime.driver, "_active", _NamedGpu(target)):
        yield
