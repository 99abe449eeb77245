"""What a rank does for one chunk, as data: the instructions, their buffers, and where those lie in an arena."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from halovae._util.quantities import ceil_div
from halovae.bundle.dtypes import item_bytes
from halovae.bundle.manifest import NumberName, Run, TensorSpec

ALIGNMENT = 256  # bytes; TensorRT requires it of every address

# A buffer is in the device's arena or the host's for part of one chunk, or in a stream's bank between chunks. A store
# is a stream's too, and is always on the device.
Home: TypeAlias = Literal["device", "host", "bank", "store"]


class CacheKey(NamedTuple):
    name: str
    first_line: int  # of the band that the cache or the store belongs to


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT


@dataclass(eq=False, slots=True)
class Buffer:
    """Room for one tensor. It has no address yet, and two buffers of the same shape are still two buffers."""

    spec: TensorSpec
    shape: tuple[int, ...]
    home: Home = "device"
    cache: CacheKey | None = None  # for a buffer in the bank
    region: "Region | None" = None  # for a buffer that is part of another
    store: CacheKey | None = None  # for a buffer that is one. `shape` is that of a full store.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_bytes(self.spec.dtype)

    @property
    def whole(self) -> "Buffer":
        """The buffer that is given a place in memory: this one, or the one that it is part of."""
        return self if self.region is None else self.region.whole


class Region(NamedTuple):
    """Where a buffer lies in another, in bytes."""

    whole: Buffer
    offset: int
    line_step: int | None = None  # for a halo whose two lines lie apart, each of them dense


class Lines(NamedTuple):
    """Some lines of a buffer, along the banded axis. They are the buffer's own lines, not latent ones."""

    buffer: Buffer
    start: int
    length: int


@dataclass(eq=False)
class RunStage:
    """Runs a stage."""

    run: Run
    lines: range  # of the frame, in latent lines
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    expired_caches: Sequence[CacheKey] = ()  # no later call reads these, so the bank can reuse their room


@dataclass(eq=False)
class Load:
    """Fills a buffer from the chunk's input, from line `start` on."""

    target: Buffer
    start: int


@dataclass(eq=False)
class WriteResult:
    """Copies a buffer into this rank's share of the result, from line `start` of that share on."""

    source: Buffer
    start: int


@dataclass(eq=False)
class Copy:
    target: Lines
    source: Lines


@dataclass(eq=False)
class Fill:
    target: Lines
    value: float


@dataclass(eq=False)
class SetNumber:
    """Fills a buffer with one of the numbers that come with the chunk."""

    target: Buffer
    name: NumberName


@dataclass(eq=False)
class Append:
    """Adds a chunk's frames to the end of a store: whole ones, or a band's tokens."""

    target: Buffer
    source: Buffer


@dataclass(eq=False)
class Merge:
    """Combines the means and variances of several bands, which have `lengths` lines, into those of their union."""

    target: Buffer
    sources: Sequence[Buffer]
    lengths: Sequence[int]


@dataclass(eq=False)
class Sum:
    """Adds up buffers of one shape, in their order."""

    target: Buffer
    sources: Sequence[Buffer]


@dataclass(eq=False)
class Spread:
    """Copies a buffer into several others of its shape."""

    targets: Sequence[Buffer]
    source: Buffer


class Packet(NamedTuple):
    """One message for each rank, end to end. Any of them may be empty."""

    buffer: Buffer
    bytes_by_rank: Sequence[int]


@dataclass(eq=False)
class Communicate:
    """Starts the one call in which all ranks trade an exchange's messages."""

    title: str
    outgoing: Packet
    incoming: Packet


@dataclass(eq=False)
class AsyncCopy:
    """Starts copies of whole buffers, each a (target, source), which run beside the stages on a stream of their own."""

    pairs: list[tuple[Buffer, Buffer]] = field(default_factory=list)


@dataclass(eq=False)
class Wait:
    started: Communicate | AsyncCopy


Instruction: TypeAlias = (
    RunStage
    | Load
    | WriteResult
    | Copy
    | Fill
    | SetNumber
    | Append
    | Spread
    | Merge
    | Sum
    | Communicate
    | AsyncCopy
    | Wait
)


def communication_of(instruction: Instruction) -> Communicate | None:
    """Returns the messages that an instruction starts or waits for, if it involves other ranks."""
    match instruction:
        case Communicate():
            return instruction
        case Wait(Communicate() as started):
            return started
    return None


def buffers(instruction: Instruction) -> Sequence[Buffer]:
    """Returns what an instruction touches. Work that is in flight touches its buffers until it is waited for."""
    match instruction:
        case Copy():
            return instruction.target.buffer, instruction.source.buffer
        case RunStage():
            return (*instruction.inputs, *instruction.outputs)
        case Wait():
            return buffers(instruction.started)
        case AsyncCopy():
            return [buffer for pair in instruction.pairs for buffer in pair]
        case Load(buffer) | WriteResult(buffer) | Fill(Lines(buffer)) | SetNumber(buffer):
            return (buffer,)
        case Append():
            return instruction.target, instruction.source
        case Merge() | Sum():
            return (instruction.target, *instruction.sources)
        case Spread():
            return (*instruction.targets, instruction.source)
        case Communicate():
            return instruction.outgoing.buffer, instruction.incoming.buffer
    raise TypeError(f"{instruction!r} is not an instruction")


@dataclass(frozen=True)
class Placement:
    offsets: dict[Buffer, int]
    arena_bytes: int


class Lifetimes:
    """The buffers of one home. Each is alive from the first instruction that touches it to the last."""

    def __init__(self, instructions: Sequence[Instruction], home: Home) -> None:
        first_use: dict[Buffer, int] = {}
        last_use: dict[Buffer, int] = {}
        for time, instruction in enumerate(instructions):
            for buffer in buffers(instruction):
                if buffer.home == home:
                    whole = buffer.whole
                    first_use.setdefault(whole, time)
                    last_use[whole] = time
        sizes = {buffer: aligned(buffer.nbytes) for buffer in first_use}
        self._buffers = sorted(sizes, key=lambda buffer: -sizes[buffer])  # the largest first
        self._first = np.array([first_use[buffer] for buffer in self._buffers], dtype=np.int64)
        self._last = np.array([last_use[buffer] for buffer in self._buffers], dtype=np.int64)
        self._sizes = np.array([sizes[buffer] for buffer in self._buffers], dtype=np.int64)

    @cached_property
    def peak_bytes(self) -> int:
        """The bytes that are alive at the busiest moment. No placement can do with fewer."""
        change = np.zeros(self._last.max(initial=0) + 2, dtype=np.int64)
        np.add.at(change, self._first, self._sizes)
        np.add.at(change, self._last + 1, -self._sizes)
        return int(change.cumsum().max())

    @cached_property
    def placement(self) -> Placement:
        """Each buffer, the largest first, in the lowest gap that holds it."""
        first, last, sizes = self._first, self._last, self._sizes
        offsets, ends = np.zeros_like(sizes), np.zeros_like(sizes)
        for i in range(len(sizes)):
            (alive_together,) = ((first[:i] <= last[i]) & (last[:i] >= first[i])).nonzero()
            offsets[i] = _lowest_gap(offsets[alive_together], ends[alive_together], sizes[i])
            ends[i] = offsets[i] + sizes[i]
        arena_bytes = int(ends.max(initial=0))
        return Placement(dict(zip(self._buffers, offsets.tolist(), strict=True)), arena_bytes)


def _lowest_gap(starts: np.ndarray, ends: np.ndarray, wanted: int) -> int:
    """Returns the lowest offset at which `wanted` bytes overlap none of the given buffers. It sorts both arrays."""
    starts.sort()
    ends.sort()
    if len(starts) == 0 or starts[0] >= wanted:
        return 0
    # If the k-th lowest end is below the next start, then the k buffers that start below it have all ended.
    (gaps,) = (starts[1:] - ends[:-1] >= wanted).nonzero()
    return int(ends[gaps[0]] if len(gaps) else ends[-1])
