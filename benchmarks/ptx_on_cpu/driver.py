"""A stand-in for Triton's CUDA driver. Triton binds, specialises and compiles as ever, and the launch comes here."""

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from benchmarks.ptx_on_cpu import machine
from benchmarks.ptx_on_cpu.memory import GlobalMemory
from benchmarks.ptx_on_cpu.program import Fault, Program, parse

_SHARED_BYTES = 99 * 1024  # the least that a block gets on any GPU since SM80
_MOST_THREADS = 1024
_SCRATCH_POINTERS = (0, 0)  # Triton adds these two parameters to every kernel
_REACH_BEYOND_A_VIEW = {"merge_kernel"}  # it gets one view, and the others as offsets in the same storage


class Launcher:
    """Launches one compiled kernel."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self._signature, self._metadata = source.signature, metadata
        self.name: str = metadata.name
        self.threads: int = machine.WARP * metadata.num_warps
        self.written: set[int] = set()  # which of its tensors any launch has written

    @cached_property
    def _program(self) -> Program:
        """Triton hands a driver only the cubin. The PTX lies beside that in Triton's cache."""
        cache = triton.runtime.cache.get_cache_manager(self._metadata.hash)
        return parse(Path(cache.get_file(f"{self.name}.ptx")).read_text())

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        self.launch((x, y, z), rest[-len(self._signature) :])

    def tensors_among(self, arguments: Sequence[Any]) -> list[Tensor]:
        return [value for _, _, value in self._parameters(arguments) if isinstance(value, Tensor)]

    def _parameters(self, arguments: Sequence[Any]) -> Iterator[tuple[str, str, Any]]:
        """Yields the name, the type and the value of each of the PTX's parameters."""
        for (name, kinds), values in zip(self._signature.items(), arguments, strict=True):
            for kind, value in _flattened(kinds, values):
                yield name, kind, value

    def launch(self, grid: tuple[int, int, int], arguments: Sequence[Any]) -> None:
        memory = GlobalMemory()
        machine.run(self.bound(grid, arguments, memory))
        self.written |= memory.written
        Driver.launches[self.name] += 1

    def bound(self, grid: tuple[int, int, int], arguments: Sequence[Any], memory: Any) -> machine.Launch:
        """Returns the launch, with its tensors placed in `memory`: a GlobalMemory, or a stand-in for one."""
        bits = []
        for name, kind, value in self._parameters(arguments):
            if isinstance(value, Tensor):
                bits.append(memory.pointer_to(value, name, self.name in _REACH_BEYOND_A_VIEW))
            else:
                bits.append(_bits(kind, value))
        bits += _SCRATCH_POINTERS
        if len(bits) != len(self._program.parameters):
            raise Fault(f"{self.name} has {len(self._program.parameters)} parameters, and {len(bits)} arguments")
        return machine.Launch(self._program, grid, self.threads, self._metadata.shared, bits, memory)


class Driver:
    launcher_type = Launcher
    launches: Counter[str] = Counter()  # in this process, by the kernel's name

    def __init__(self, sm: int = 90) -> None:
        self.sm = sm
        self.utils = self
        self.launcher_cls = self.launcher_type

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.sm, warp_size=32)

    def get_current_device(self) -> str:
        return f"PTX for SM{self.sm}"  # Triton keeps kernels by device, so they stay apart from a real GPU's

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_device_properties(self, device: str) -> dict[str, int]:
        return {"max_shared_mem": _SHARED_BYTES}

    def load_binary(self, name: str, cubin: bytes, shared: int, device: str) -> tuple[None, None, int, int, int]:
        """Returns the module, the function, the registers, the spills and the most threads. Only the last matters."""
        return None, None, 0, 0, _MOST_THREADS


def _flattened(kinds: Any, values: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(kinds, tuple):
        for kind, value in zip(kinds, values, strict=True):
            yield from _flattened(kind, value)
    elif kinds != "constexpr":
        yield kinds, values


def _bits(kind: str, value: float) -> int:
    """Raises struct.error for a number that does not fit its parameter."""
    formats = {"u1": "?", "i1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f"}
    return int.from_bytes(struct.pack("<" + formats[kind], value), "little")


@contextmanager
def running_ptx(driver: Driver | None = None) -> Iterator[None]:
    """Within this, Triton's kernels take CPU tensors."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, so Triton compiles nothing; unset it")
    with mock.patch.object(triton.runtime.driver, "_active", driver or Driver()):
        yield
