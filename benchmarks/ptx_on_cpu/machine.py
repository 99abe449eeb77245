"""Runs some blocks of a launch together. A register is an array that broadcasts to (blocks, threads)."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from benchmarks.ptx_on_cpu.arithmetic import UNSIGNED, Array, bits_of, numbers, operation, to_bits
from benchmarks.ptx_on_cpu.memory import GlobalMemory, Memory
from benchmarks.ptx_on_cpu.program import Fault, Instruction, Operand, Program, stem

WARP = 32
_BLOCKS_AT_ONCE = 64
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_EXITED = 2**30  # in place of a section's number
_HALVES = ("%half0", "%half1")  # two registers of the machine's own
_CACHING = r"(?:\.(?:nc|ca|cg|cs|wb|L[12]::evict_\w+))*"
_VECTOR = r"(?:\.v[248])?\.([bsuf]\d+)"


@dataclass(frozen=True)
class Launch:
    program: Program
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    arguments: Sequence[int]  # the bits of each parameter
    memory: GlobalMemory


def run(launch: Launch) -> None:
    if any(size > largest for size, largest in zip(launch.grid, _LARGEST_GRID, strict=True)):
        raise Fault(f"{launch.program.name}: a GPU refuses the grid {launch.grid}")
    count = math.prod(launch.grid)
    for first in range(0, count, _BLOCKS_AT_ONCE):
        Machine(launch, np.arange(first, min(first + _BLOCKS_AT_ONCE, count))).run()


class Machine:
    def __init__(self, launch: Launch, blocks: Array) -> None:
        self.launch, self.shape = launch, (len(blocks), launch.threads)
        self._register_bits = launch.program.register_bits | {"%half": 16}
        self._thread = np.arange(launch.threads)[None, :]
        self._thread_ids = (blocks[:, None] * launch.threads + self._thread + 1).astype(np.int32)
        self._registers: dict[str, Array] = {"%tid.x": self._thread, "%laneid": self._thread % WARP}
        places = np.unravel_index(blocks[:, None], launch.grid, order="F")
        for axis, place, size in zip("xyz", places, launch.grid, strict=True):
            self._registers |= {f"%ctaid.{axis}": place, f"%nctaid.{axis}": np.array([[size]])}
        # A variable's name stands for its address. Each parameter has 8 bytes.
        self._registers["global_smem"] = np.array([[0]])
        self._registers |= {name: np.array([[8 * index]]) for index, name in enumerate(launch.program.parameters)}
        self._shared_step = launch.shared_bytes + -launch.shared_bytes % 32
        self._shared = Memory(np.full(len(blocks) * self._shared_step, 0xFF, np.uint8), "warp")
        self._next = np.zeros(self.shape, np.int32)  # each thread's next section
        self.active: Array | None = None  # the threads that take part in this instruction; None for all

    def run(self) -> None:
        """The threads that are furthest behind go first, so those that have parted meet again."""
        while (number := int(self._next.min())) != _EXITED:
            here = self._next == number
            self._next[here] = number + 1
            in_section = None if here.all() else here
            section = self.launch.program.sections[number]
            with np.errstate(all="ignore"):
                for index, instruction in enumerate(section.instructions):
                    self.execute(instruction, in_section)
                    for name in section.last_uses.get(index, ()):
                        self._registers.pop(name, None)

    def execute(self, instruction: Instruction, in_section: Array | None) -> None:
        self.active = in_section
        if instruction.guard:
            guard = self._read(instruction.guard, "pred")
            if not guard.all():
                self.active = guard if in_section is None else guard & in_section
        try:
            method, settings = _method_for(instruction.opcode)
            method(self, *settings, *instruction.operands)
        except Fault as fault:
            raise Fault(f"{self.launch.program.name}: {fault}, at {instruction.text}") from None

    def _read(self, name: str, kind: str) -> Array:
        """Returns the bits of a register or a constant. A register that has not been written holds NaN."""
        bits = self._registers.get(name)
        if bits is not None:
            return bits.astype(UNSIGNED[bits_of(kind)], copy=False)
        if name.startswith("!"):
            return ~self._read(name[1:], kind)
        return _constant("-1" if stem(name) in self._register_bits else name, kind)

    def _write(self, name: str, bits: Array, kind: str) -> None:
        if name == "_":
            return
        width = self._register_bits[stem(name)]
        if width != bits_of(kind):
            bits = (numbers(bits, kind) if kind[0] == "s" else bits).astype(UNSIGNED[width])
        if self.active is not None:
            bits = np.where(self.active, bits, self._read(name, "pred" if width == 1 else f"b{width}"))
        self._registers[name] = bits

    def _of_active(self, values: Array) -> Array:
        """Returns one value for each active thread."""
        values = np.broadcast_to(values, self.shape)
        return values.ravel() if self.active is None else values[self._active_threads()]

    def _active_threads(self) -> Array:
        return np.broadcast_to(True if self.active is None else self.active, self.shape)

    def _write_active(self, names: Operand, rows: Array, kind: str) -> None:
        """Writes a row of bits for each active thread to a vector of registers."""
        rows = rows.view(UNSIGNED[bits_of(kind)])
        for name, column in zip(names, rows.T, strict=True):
            bits = np.empty(self.shape, rows.dtype)
            bits[self._active_threads()] = column
            self._write(name, bits, kind)

    def _require_whole(self, threads: int) -> None:
        if self.active is not None:
            groups = self._active_threads().reshape(-1, threads)
            if (groups.any(1) != groups.all(1)).any():
                raise Fault(f"only some of the {threads} threads that must meet here arrive")

    def _compute(self, opcode: str, target: Operand, *sources: Operand) -> None:
        function, result, kinds = operation(opcode)
        if opcode.startswith("mov") and len(target) + len(sources[0]) > 2:
            self._repack(bits_of(result), target, sources[0])
            return
        values = [numbers(self._read(name, kind), kind) for (name,), kind in zip(sources, kinds, strict=True)]
        bits = to_bits(function(*values), result)
        for name, part in zip(target, bits if bits.ndim == 3 else [bits], strict=True):  # a pair compares to two flags
            self._write(name, part, result)

    def _repack(self, bits: int, targets: Operand, sources: Operand) -> None:
        source_bits, target_bits = bits // len(sources), bits // len(targets)
        whole = np.zeros((1, 1), UNSIGNED[bits])
        for index, name in enumerate(sources):
            whole = whole | self._read(name, f"b{source_bits}").astype(whole.dtype) << index * source_bits
        for index, name in enumerate(targets):
            self._write(name, (whole >> index * target_bits).astype(UNSIGNED[target_bits]), f"b{target_bits}")

    def _load_parameter(self, kind: str, target: Operand, address: Operand) -> None:
        parameters = np.array(self.launch.arguments, np.uint64).view(UNSIGNED[bits_of(kind)])
        indices = self.addresses("param", address) // parameters.itemsize
        self._write(target[0], parameters.take(indices, mode="clip"), kind)  # an idle thread's address may be anything

    def addresses(self, space: str, address: Operand) -> Array:
        name, offset = (*address, "0")[:2]
        kind = "s64" if space == "global" else "s32"
        return numbers(self._read(name, kind), kind).astype(np.int64) + int(offset)

    def _places(
        self, space: str, addresses: Array, width: int, is_store: bool
    ) -> Iterator[tuple[Memory, Array, Array, Array | slice]]:
        """Yields the memories that the active threads reach, with offsets, owners and which of the threads they are."""
        addresses, owners = self._of_active(addresses), self._of_active(self._thread_ids)
        if len(addresses) == 0:
            return
        if space == "global":
            for memory, offsets, which in self.launch.memory.resolve(addresses, width, is_store):
                yield memory, offsets, owners[which], which
            return
        if addresses.min() < 0 or addresses.max() + width > self.launch.shared_bytes:
            raise Fault(f"an access outside the {self.launch.shared_bytes} bytes of shared memory")
        starts = self._of_active(np.arange(self.shape[0])[:, None] * self._shared_step)
        yield self._shared, starts + addresses, (owners - 1) // WARP + 1, slice(None)

    def _load_at(self, space: str, kind: str, targets: Operand, addresses: Array) -> None:
        width = len(targets) * bits_of(kind) // 8
        rows = np.empty((np.count_nonzero(self._active_threads()), width), np.uint8)
        for memory, offsets, owners, which in self._places(space, addresses, width, is_store=False):
            rows[which] = memory.load(offsets, width, owners)
        self._write_active(targets, rows, kind)

    def _store_at(self, space: str, kind: str, addresses: Array, sources: Operand) -> None:
        rows = np.stack([self._of_active(self._read(name, kind)) for name in sources], 1)
        for memory, offsets, owners, which in self._places(
            space, addresses, len(sources) * rows.itemsize, is_store=True
        ):
            memory.store(offsets, rows[which], owners)

    def _load(self, space: str, kind: str, targets: Operand, address: Operand) -> None:
        self._load_at(space, kind, targets, self.addresses(space, address))

    def _store(self, space: str, kind: str, address: Operand, sources: Operand) -> None:
        self._store_at(space, kind, self.addresses(space, address), sources)

    def _from_lanes(self, values: Array, lanes: Array) -> Array:
        """Returns for each thread the value of a lane of its warp."""
        self._require_whole(WARP)
        threads = np.broadcast_to(self._thread // WARP * WARP + lanes, self.shape)
        return np.take_along_axis(np.broadcast_to(values, self.shape), threads, 1)

    def _matrix_pieces(self, transposed: str | None, matrix: int, address: Operand) -> list[Array]:
        """Returns the addresses of each thread's two elements of an 8x8 matrix. Eight lanes point to its rows."""
        lane, rows = self._thread % WARP, self.addresses("shared", address)
        pairs = [(lane // 4, lane % 4 * 2 + half) for half in (0, 1)]
        pieces = []
        for row, column in [pair[::-1] for pair in pairs] if transposed else pairs:
            start = self._from_lanes(rows, 8 * matrix + row)
            if (self._of_active(start) % 16).any():
                raise Fault("a misaligned row of a matrix")
            pieces.append(start + 2 * column)
        return pieces

    def _load_matrices(self, transposed: str | None, targets: Operand, address: Operand) -> None:
        pieces = [self._matrix_pieces(transposed, matrix, address) for matrix in range(len(targets))]
        for target, halves in zip(targets, pieces, strict=True):
            for half, addresses in zip(_HALVES, halves, strict=True):
                self._load_at("shared", "b16", (half,), addresses)
            self._repack(32, (target,), _HALVES)

    def _store_matrices(self, transposed: str | None, address: Operand, sources: Operand) -> None:
        for matrix, source in enumerate(sources):
            self._repack(32, _HALVES, (source,))
            for half, addresses in zip(_HALVES, self._matrix_pieces(transposed, matrix, address), strict=True):
                self._store_at("shared", "b16", addresses, (half,))

    def _shuffle(self, mode: str, target: Operand, source: Operand, lane: Operand, *limits: Operand) -> None:
        if [self._read(name, "b32").tolist() for (name,) in limits] != [[[31]], [[2**32 - 1]]]:
            raise Fault("a shuffle within a part of a warp is not modelled")
        lanes = self._read(lane[0], "b32").astype(np.int64)
        lanes = (self._thread ^ lanes if mode == "bfly" else lanes) % WARP
        self._write(target[0], self._from_lanes(self._read(source[0], "b32"), lanes), "b32")

    def _reduce(self, name: str, kind: str, target: Operand, source: Operand, members: Operand) -> None:
        if self._read(members[0], "b32").tolist() != [[2**32 - 1]]:
            raise Fault("a reduction within a part of a warp is not modelled")
        combine = operation(f"{name}.{kind}").function
        values = numbers(self._read(source[0], kind), kind)
        for distance in (1, 2, 4, 8, 16):
            values = combine(values, self._from_lanes(values, (self._thread ^ distance) % WARP))
        self._write(target[0], to_bits(values, kind), kind)

    def _block_barrier(self, number: Operand) -> None:
        self._require_whole(self.launch.threads)
        self._shared.pass_barrier(self._active_threads()[:, 0])

    def _warp_barrier(self, members: Operand) -> None:
        self._require_whole(WARP)

    def _branch(self, label: Operand) -> None:
        self._next[self._active_threads()] = self.launch.program.labels[label[0]]

    def _exit(self) -> None:
        self._next[self._active_threads()] = _EXITED


# An opcode's pattern, and the method that takes the pattern's groups and then the operands.
_METHODS: list[tuple[str, Callable[..., None]]] = [
    (r"ld\.param\.([bsuf]\d+)", Machine._load_parameter),
    (rf"ld\.(global|shared)(?:::cta)?{_CACHING}{_VECTOR}", Machine._load),
    (rf"st\.(global|shared)(?:::cta)?{_CACHING}{_VECTOR}", Machine._store),
    (r"ldmatrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16", Machine._load_matrices),
    (r"stmatrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16", Machine._store_matrices),
    (r"shfl\.sync\.(bfly|idx)\.b32", Machine._shuffle),
    (r"redux\.sync\.(add|min|max|and|or|xor)\.([bsu]32)", Machine._reduce),
    (r"bar(?:rier)?\.sync", Machine._block_barrier),
    (r"bar\.warp\.sync", Machine._warp_barrier),
    (r"bra(?:\.uni)?", Machine._branch),
    (r"ret", Machine._exit),
]


@cache
def _method_for(opcode: str) -> tuple[Callable[..., None], tuple[str, ...]]:
    for pattern, method in _METHODS:
        if match := re.fullmatch(pattern, opcode):
            return method, match.groups()
    return Machine._compute, (opcode,)


@cache
def _constant(text: str, kind: str) -> Array:
    match = re.fullmatch(r"0[fxX]([0-9a-fA-F]+)U?|(-?\d+)U?", text)
    if match is None:
        raise Fault(f"unknown operand {text}")
    number = int(match[1], 16) if match[1] else int(match[2])
    return np.array([[number % 2 ** bits_of(kind)]], UNSIGNED[bits_of(kind)])
