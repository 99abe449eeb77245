"""What rank 0 tells the ranks that follow it. The input itself comes later, chunk by chunk."""

from typing import TypeAlias

from msgspec import Struct

from halovae.bundle.traits import PartName
from halovae.runtime.requests.frames import Output


class RunWhole(Struct, tag=True):
    part: PartName
    output: Output
    shape: list[int]  # (B, C, T, H, W)
    timestep: float | None


class RunChunk(Struct, tag=True):
    part: PartName
    output: Output
    stream: str | None  # None for the first chunk, which gives the stream its name
    shape: list[int]
    program: str | None
    next_is_ready: bool
    flush: int
    timestep: float | None


class EndStream(Struct, tag=True):
    stream: str


class Release(Struct, tag=True):
    keep_weights: bool


Order: TypeAlias = RunWhole | RunChunk | EndStream | Release
