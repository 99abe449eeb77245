"""Reads the machine code that ptxas has made of a kernel."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Any, NamedTuple

import triton

from halovae._util.quantities import ceil_div

_LOAD, _STORE = "LDG", "STG"  # of global memory
_SPECIAL = ("MUFU", "I2F", "F2I", "F2F", "FRND")  # these share the unit of special functions
_REGISTERS, _REGISTER_STEP = 65536, 8  # of a multiprocessor; and a thread gets them in multiples of this
_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)([^;]*);", re.MULTILINE)
_NUMBER = re.compile(r"0x[0-9a-f]+")  # for SM120, hints to the scheduler may follow a jump's target


class Counts(NamedTuple):
    """Of the instructions that one warp executes."""

    instructions: float
    special: float


@dataclass(frozen=True)
class Sass:
    opcodes: list[str]  # without their modifiers
    in_loop: list[bool]  # for each of them
    registers: int  # of each thread
    spilled_bytes: int
    warps: int  # of each block

    @property
    def resident_warps(self) -> int:
        """How many warps a multiprocessor has registers for, in whole blocks."""
        per_block = ceil_div(self.registers, _REGISTER_STEP) * _REGISTER_STEP * 32 * self.warps
        return _REGISTERS // per_block * self.warps

    @property
    def loads_behind_stores(self) -> int:
        """The places at which a load comes next after a store. It must wait, as the two might have one address."""
        accesses = [opcode for opcode in self.opcodes if opcode in (_LOAD, _STORE)]
        from_one_trip_to_the_next = {_LOAD, _STORE} <= set(compress(self.opcodes, self.in_loop))
        return list(pairwise(accesses)).count((_STORE, _LOAD)) + from_one_trip_to_the_next

    def executed(self, trips: float) -> Counts:
        """Returns the counts of a warp that goes this often round the loop.

        They err on the high side: both sides of a branch count, and so does every copy of a loop that ptxas unrolls.
        """
        times = [trips if in_loop else 1 for in_loop in self.in_loop]
        special = [count for count, opcode in zip(times, self.opcodes, strict=True) if opcode in _SPECIAL]
        return Counts(sum(times), sum(special))


def read_sass(kernel: Any) -> Sass:
    """Disassembles one of Triton's compiled kernels."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return _parse(listing, kernel.metadata.num_warps)


def _parse(listing: str, warps: int) -> Sass:
    lines = [(int(address, 16), opcode, rest) for address, opcode, rest in _INSTRUCTION.findall(listing)]
    last_exit = max(address for address, opcode, _ in lines if opcode == "EXIT")
    jumps = [(int(_NUMBER.findall(rest)[-1], 16), address) for address, opcode, rest in lines if opcode == "BRA"]
    loops = [(target, source) for target, source in jumps if target <= min(source, last_exit)]
    end = max([last_exit, *(last for _, last in loops)])  # only rare paths and padding follow
    lines = [line for line in lines if line[0] <= end]
    resources = {name: int(count) for name, count in re.findall(r"\b(REG|STACK):(\d+)", listing)}
    return Sass(
        opcodes=[opcode for _, opcode, _ in lines],
        in_loop=[any(first <= address <= last for first, last in loops) for address, _, _ in lines],
        registers=resources["REG"],
        spilled_bytes=resources["STACK"],
        warps=warps,
    )
