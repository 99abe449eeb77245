"""What a rank does for one chunk, as data: the planner measures these lists, and the executor runs them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from halovae.bundle.dtypes import item_bytes
from halovae.bundle.manifest import Run, TensorSpec

ALIGNMENT = 256  # bytes; TensorRT requires it of every address

Home: TypeAlias = Literal["device", "host", "bank"]
CacheKey: TypeAlias = tuple[str, int]  # the cache's name, and its band's first line


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(eq=False)
class Buffer:
    """Memory in the device's arena or the host's, for part of one chunk; or in a stream's bank, between chunks."""

    spec: TensorSpec
    shape: tuple[int, ...]
    home: Home = "device"
    cache: CacheKey | None = None
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_bytes(self.spec.dtype)


class Lines(NamedTuple):
    """Some lines of a buffer, along the banded axis."""

    buffer: Buffer
    start: int
    length: int


@dataclass(eq=False)
class Call:
    step: Run
    lines: range  # of the frame, in latent lines
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    spent: Sequence[Buffer] = ()  # caches that the bank takes back afterwards


@dataclass(eq=False)
class Load:
    """From the chunk, whose `start` is in its own lines."""

    target: Buffer
    start: int


@dataclass(eq=False)
class Store:
    """Into this rank's share of the result."""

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
    """Moments of several runs of lines into those of their union."""

    target: Buffer
    sources: Sequence[Buffer]
    lengths: Sequence[int]


@dataclass(eq=False)
class Send:
    """Start one batch of messages, as (peer, buffer). Messages between two ranks match by order."""

    title: str
    sends: list[tuple[int, Buffer]] = field(default_factory=list)
    receives: list[tuple[int, Buffer]] = field(default_factory=list)


@dataclass(eq=False)
class Transfer:
    """Start copies, as (target, source), on the copy stream."""

    pairs: list[tuple[Buffer, Buffer]]


@dataclass(eq=False)
class Wait:
    started: Send | Transfer


Instruction: TypeAlias = Call | Load | Store | Copy | Fill | Merge | Send | Transfer | Wait


def buffers(instruction: Instruction) -> Iterator[Buffer]:
    """What an instruction touches. Work that is in flight touches its buffers until it is waited for."""
    match instruction:
        case Call(inputs=inputs, outputs=outputs):
            yield from (*inputs, *outputs)
        case Load(buffer) | Store(buffer) | Fill(Lines(buffer)):
            yield buffer
        case Copy(target, source):
            yield from (target.buffer, source.buffer)
        case Merge(target, sources):
            yield from (target, *sources)
        case Send(sends=sends, receives=receives):
            yield from (buffer for _, buffer in (*sends, *receives))
        case Transfer(pairs):
            yield from (buffer for pair in pairs for buffer in pair)
        case Wait(started):
            yield from buffers(started)
