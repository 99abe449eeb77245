"""Runs on a CPU the PTX that Triton compiles for a GPU, with its real specialisation, block sizes and layouts.

It raises Fault, with the instruction and its Python line, on a misaligned access, an access outside the argument that
the pointer came from, a race in shared or global memory, a barrier or shuffle that only some threads reach, a grid that
is too large, and an unknown instruction. To add an instruction, add a line to `_RULES` in arithmetic.py or to
`_METHODS` in machine.py.

It does not model ptxas, timing, atomics, tensor cores or the error of `.approx` instructions. Any two threads that
share a global address, one of them writing, count as a race even across a barrier, unless both only write one value.
"""

from benchmarks.ptx_on_cpu.driver import Driver, Launcher, running_ptx
from benchmarks.ptx_on_cpu.program import Fault

__all__ = ["Driver", "Fault", "Launcher", "running_ptx"]
