"""The schema of a bundle's manifest. docs/bundle-format.md describes it.

A size is a whole number or a polynomial, such as "8*h + 2", in these symbols:

    h, w   latent rows and columns of the band that a stage is called on
    full   latent lines of the whole frame, along the axis that bands divide
    n      jobs in a batch
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from halovae.bundle.traits import Padding, PartName, Traits

FORMAT = 2

Size: TypeAlias = int | str
Sizes: TypeAlias = Mapping[str, int]
Axis: TypeAlias = Literal["height", "width"]
Layout: TypeAlias = Literal["planar", "channels-last"]

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


@cache
def _terms(polynomial: str) -> tuple[tuple[int, tuple[str, ...]], ...]:
    terms = []
    for term in polynomial.split(" + "):
        factors = term.split("*")
        symbols = tuple(factor for factor in factors if factor.isalpha())
        terms.append((math.prod(int(factor) for factor in factors if not factor.isalpha()), symbols))
    return tuple(terms)


def evaluate(size: Size, sizes: Sizes) -> int:
    if isinstance(size, int):
        return size
    return sum(factor * math.prod(sizes[symbol] for symbol in symbols) for factor, symbols in _terms(size))


class TensorSpec(Struct, frozen=True):
    dtype: str
    shape: tuple[Size, ...]

    def resolve(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(evaluate(size, sizes) for size in self.shape)

    @property
    def channels_last(self) -> bool:
        """Whether GPU backends hold it channels last. TensorRT's HWC8 is torch's layout only for these."""
        half = ITEM_BYTES[self.dtype] == 2
        return half and len(self.shape) == 4 and isinstance(self.shape[1], int) and self.shape[1] % 8 == 0


class Stage(Struct, frozen=True):
    """One ONNX graph, whose inputs are named in0, in1, ... and whose outputs are out0, out1, ..."""

    title: str
    graph: str
    weights: tuple[str, ...]
    weight_bytes: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    conv_multiplications: Size
    matmul_multiplications: Size
    largest: tuple[Size, ...]  # no tensor in the graph has more elements than the greatest of these
    scratch: tuple[Size, ...]  # likewise for the bytes alive inside the graph at once, with nothing fused
    sliced: bool = False  # its lines are independent, so a band goes through it in slices


class Run(Struct, frozen=True, tag="run"):
    stage: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Halo(Struct, frozen=True):
    """`target` gets the line before the band, if `before`, and then the line after it."""

    source: str
    target: str
    before: bool
    edge: Padding


class Exchange(Struct, frozen=True, tag="exchange"):
    """One round of communication between bands. The mappings go from source to target."""

    halos: tuple[Halo, ...] = ()
    moments: dict[str, str] = {}  # (2, frames, groups) mean and variance: the band's, then the frame's
    gathers: dict[str, str] = {}


class Program(Struct, frozen=True):
    """One chunk's work. Tensors hold frames on their first axis: (frames * n, channels, rows, columns)."""

    name: str
    frames: tuple[int, int]  # in and out
    input: str
    output: str
    tensors: dict[str, TensorSpec]
    steps: tuple[Run | Exchange, ...]
    caches_in: dict[str, str]  # a cache's name, which all programs share, to its tensor
    caches_out: dict[str, str]
    mask: str | None  # per halo line: 1 inside the frame, 0 outside
    probes: dict[str, str]  # a tensor to the layer of the eager model that takes it as input


class Part(Struct, frozen=True):
    """Chunk i of a clip runs program i, or the last one."""

    programs: tuple[Program, ...]
    stages: dict[str, Stage]
    banded: bool
    min_side: int  # in latent lines: reflecting a frame's edge takes two
    clamp: tuple[float, float] | None  # applied after the check for NaN, which a clamp may hide
    plain_multiplications: Size  # of the last program's convolutions, with no rewrites

    def program(self, chunk: int) -> Program:
        return self.programs[min(chunk, len(self.programs) - 1)]


class Origin(Struct, frozen=True):
    """The checkpoint that a bundle was exported from."""

    sha256: str
    hub_id: str | None = None
    revision: str | None = None
    overrides: dict[str, Any] = {}


class Manifest(Struct, frozen=True):
    format: int
    version: str  # of halovae
    family: str
    config: dict[str, Any]
    traits: Traits
    checkpoint: Origin
    dtype: str
    axis: Axis
    rewrites: tuple[str, ...]
    parts: dict[PartName, Part]
    released: dict[str, int]  # latent channels of every known VAE, to tell whose latents a wrong input holds
    files: dict[str, str]  # path to SHA-256
    layout: Layout | None = None  # of the memory that the graphs are written for; format 1 does not state it

    def sizes(self, lines: int, across: int, full: int, batch: int = 1) -> dict[str, int]:
        """The symbols' values for a band of `lines` out of `full`, `across` long."""
        rows, columns = self.oriented(lines, across)
        return {"h": rows, "w": columns, "full": full, "n": batch}

    def oriented(self, rows: int, columns: int) -> tuple[int, int]:
        """(rows, columns) as (along the banded axis, across it), and back."""
        return (rows, columns) if self.axis == "height" else (columns, rows)

    @property
    def band_dim(self) -> int:
        """The banded axis, counted from the end of a shape."""
        return -2 if self.axis == "height" else -1
