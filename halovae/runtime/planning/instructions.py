"""What a rank does for one chunk, as data. The planner measures lists of these, and the executor runs them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from halovae._util.arithmetic import ceil_div
from halovae.bundle.dtypes import item_bytes
from halovae.bundle.manifest import Run, TensorSpec

ALIGNMENT = 256  # bytes; TensorRT requires it of every address

# A buffer is in the device's arena or the host's for part of one chunk, or in a stream's bank between chunks.
Home: TypeAlias = Literal["device", "host", "bank"]


class CacheKey(NamedTuple):
    name: str
    first_line: int  # of the band that the cache belongs to


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True, eq=False)
class Buffer:
    """Room for one tensor. It has no address yet, and two buffers of the same shape are still two buffers."""

    spec: TensorSpec
    shape: tuple[int, ...]
    home: Home = "device"
    cache: CacheKey | None = None  # for a buffer in the bank

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_bytes(self.spec.dtype)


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
class Store:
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
class Merge:
    """Combines the means and variances of several bands, which have `lengths` lines, into those of their union."""

    target: Buffer
    sources: Sequence[Buffer]
    lengths: Sequence[int]


@dataclass(eq=False)
class Communicate:
    """Starts one batch of messages, each a (peer, buffer). The messages between two ranks are matched by order."""

    title: str
    sends: list[tuple[int, Buffer]] = field(default_factory=list)
    receives: list[tuple[int, Buffer]] = field(default_factory=list)


@dataclass(eq=False)
class Transfer:
    """Starts copies of whole buffers, each a (target, source), which run beside the stages on a stream of their own."""

    pairs: list[tuple[Buffer, Buffer]] = field(default_factory=list)


@dataclass(eq=False)
class Wait:
    started: Communicate | Transfer


Instruction: TypeAlias = Call | Load | Store | Copy | Fill | Merge | Communicate | Transfer | Wait


def communication_of(instruction: Instruction) -> Communicate | None:
    """Returns the messages that an instruction starts or waits for, if it involves other ranks."""
    match instruction:
        case Communicate():
            return instruction
        case Wait(Communicate() as started):
            return started
    return None


def buffers(instruction: Instruction) -> Iterator[Buffer]:
    """Yields what an instruction touches. Work that is in flight touches its buffers until it is waited for."""
    match instruction:
        case Call(inputs=inputs, outputs=outputs):
            yield from (*inputs, *outputs)
        case Load(buffer) | Store(buffer) | Fill(Lines(buffer)):
            yield buffer
        case Copy(target, source):
            yield from (target.buffer, source.buffer)
        case Merge(target, sources):
            yield from (target, *sources)
        case Communicate(sends=sends, receives=receives):
            yield from (buffer for _, buffer in (*sends, *receives))
        case Transfer(pairs):
            yield from (buffer for pair in pairs for buffer in pair)
        case Wait(started):
            yield from buffers(started)
