"""What a rank does for one chunk, as data. The planner measures lists of these, and the executor runs them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from halovae._util.arithmetic import ceil_div
from halovae.bundle.dtypes import item_bytes
from halovae.bundle.manifest import NumberName, Run, TensorSpec

ALIGNMENT = 256  # bytes; TensorRT requires it of every address

# A buffer is in the device's arena or the host's for part of one chunk, or in a stream's bank between chunks. A store
# is a stream's too, and is always on the device.
Home: TypeAlias = Literal["device", "host", "bank", "store"]


class CacheKey(NamedTuple):
    name: str
    first_line: int  # of the band that the cache belongs to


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
    store: str | None = None  # its name, for a buffer that is one. `shape` is that of a full store.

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
class Call:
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
    """Adds a chunk's whole frames to the end of a store."""

    target: Buffer
    source: Buffer


@dataclass(eq=False)
class Merge:
    """Combines the means and variances of several bands, which have `lengths` lines, into those of their union."""

    target: Buffer
    sources: Sequence[Buffer]
    lengths: Sequence[int]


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
class Transfer:
    """Starts copies of whole buffers, each a (target, source), which run beside the stages on a stream of their own."""

    pairs: list[tuple[Buffer, Buffer]] = field(default_factory=list)


@dataclass(eq=False)
class Wait:
    started: Communicate | Transfer


Instruction: TypeAlias = (
    Call | Load | WriteResult | Copy | Fill | SetNumber | Append | Spread | Merge | Communicate | Transfer | Wait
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
        case Call():
            return (*instruction.inputs, *instruction.outputs)
        case Wait():
            return buffers(instruction.started)
        case Transfer():
            return [buffer for pair in instruction.pairs for buffer in pair]
        case Load(buffer) | WriteResult(buffer) | Fill(Lines(buffer)) | SetNumber(buffer):
            return (buffer,)
        case Append():
            return instruction.target, instruction.source
        case Merge():
            return (instruction.target, *instruction.sources)
        case Spread():
            return (*instruction.targets, instruction.source)
        case Communicate():
            return instruction.outgoing.buffer, instruction.incoming.buffer
    raise TypeError(f"{instruction!r} is not an instruction")
