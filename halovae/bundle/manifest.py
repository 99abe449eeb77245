"""The schema of a bundle's manifest. docs/bundle-format.md describes it.

A size may depend on the frame. It is a whole number or a polynomial, such as "8*h + 2", in these symbols:

h, w   latent rows and columns of the band that a stage is called on
full   latent lines of the whole frame, along the axis that bands divide
n      items in a batch: clips, stills, or the tiles of a model that is defined on tiles
t      latent frames of the clip so far, with the chunk's own
"""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct, structs

from halovae.bundle.dtypes import DTYPES, is_half, item_bytes
from halovae.bundle.traits import Padding, PartName, Traits

FORMAT = 3
SPATIAL_WINOGRAD = "winograd-space"  # the one rewrite that a backend may apply by itself, if the manifest lists it
# Of a clip, if they are long. Its ends then add about a tenth to the GPU's work, and save half of the launches.
_FEWEST_DELAYED_CHUNKS = 2

_FACTOR = r"(-?[0-9]+|h|w|full|n|t)"
_TERM = rf"{_FACTOR}(\*{_FACTOR})*"
_POLYNOMIAL = rf"^{_TERM}( \+ {_TERM})*\Z"
_DTYPE = rf"^({'|'.join(DTYPES)})\Z"

Size: TypeAlias = int | Annotated[str, Meta(pattern=_POLYNOMIAL)]
Sizes: TypeAlias = Mapping[str, int]  # the value of each symbol
DTypeName: TypeAlias = Annotated[str, Meta(pattern=_DTYPE)]
Axis: TypeAlias = Literal["height", "width"]
Layout: TypeAlias = Literal["planar", "channels-last"]
# The numbers that a program may take besides its frames:
#   step      the steps of the clip that came before this chunk
#   flush     0 while the clip's input lasts, and then 1, 2, ... for the steps that empty a delay line; a long chunk has
#             the number of its last step
#   timestep  the caller's
NumberName: TypeAlias = Literal["step", "flush", "timestep"]
SomeSizes: TypeAlias = Annotated[tuple[Size, ...], Meta(min_length=1)]


def evaluate(size: Size, sizes: Sizes) -> int:
    if isinstance(size, int):
        return size
    return sum(coefficient * math.prod(sizes[symbol] for symbol in symbols) for coefficient, symbols in _terms(size))


@cache
def _terms(polynomial: str) -> list[tuple[int, list[str]]]:
    """Returns each term's coefficient and symbols."""
    terms = []
    for term in polynomial.split(" + "):
        factors = term.split("*")
        coefficient = math.prod(int(factor) for factor in factors if not factor.isalpha())
        terms.append((coefficient, [factor for factor in factors if factor.isalpha()]))
    return terms


def layout_for(dtype: str) -> Layout:
    """Returns the layout that suits a type: channels last for a GPU's 16-bit convolutions, and planar for a CPU."""
    return "channels-last" if is_half(dtype) else "planar"


def input_port(index: int) -> str:
    """Returns the name that a stage's graph gives to one of its inputs."""
    return f"in{index}"


def output_port(index: int) -> str:
    """Returns the name that a stage's graph gives to one of its outputs."""
    return f"out{index}"


class TensorSpec(Struct, frozen=True):
    dtype: DTypeName
    shape: tuple[Size, ...]

    def resolve(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(evaluate(size, sizes) for size in self.shape)

    def nbytes(self, sizes: Sizes) -> int:
        return math.prod(self.resolve(sizes)) * item_bytes(self.dtype)

    @property
    def channels_last(self) -> bool:
        """Whether GPU backends hold it channels last. TensorRT's HWC8 is torch's layout only for these."""
        if not is_half(self.dtype) or len(self.shape) != 4:
            return False
        channels = self.shape[1]
        return isinstance(channels, int) and channels % 8 == 0


class Stage(Struct, frozen=True):
    """One ONNX graph: the work between two points at which bands must talk."""

    title: str
    graph: str
    weights: tuple[str, ...]
    weight_bytes: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    conv_multiplications: Size
    matmul_multiplications: Size
    largest: SomeSizes  # no tensor in the graph has more elements than the greatest of these
    scratch: SomeSizes  # likewise for the bytes alive inside the graph at once, with nothing fused
    sliced: bool = False  # its lines are independent, so a band goes through it in slices

    @property
    def has_half_ports(self) -> bool:
        return any(is_half(spec.dtype) for spec in (*self.inputs, *self.outputs))

    @property
    def input_ports(self) -> dict[str, TensorSpec]:
        return {input_port(index): spec for index, spec in enumerate(self.inputs)}

    @property
    def output_ports(self) -> dict[str, TensorSpec]:
        return {output_port(index): spec for index, spec in enumerate(self.outputs)}

    @property
    def ports(self) -> dict[str, TensorSpec]:
        """The inputs and then the outputs, by their names in the graph."""
        return self.input_ports | self.output_ports


class Period(Struct, frozen=True):
    """The steps in which a place in a delay line holds any of the clip's frames."""

    first_step: int
    last_flush: int

    def includes(self, step: int, flush: int, length: int) -> bool:
        """Whether it includes any step of a chunk that has these numbers, and takes `length` steps."""
        return step + length > self.first_step and flush - length < self.last_flush


class Run(Struct, frozen=True, tag="run"):
    """One call of a stage. It names the program's tensors in the order of the stage's ports."""

    stage: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    period: Period | None = None  # outside it, nothing needs the outputs, so the call may be left out


def is_thin_halo(before: int, after: int) -> bool:
    """Whether a halo has one line after its band, and at most one before it, as that of a 3x3 filter has."""
    return before <= 1 and after == 1


class Halo(Struct, frozen=True):
    """The lines of `source` that lie next to a band. `target` gets those `before` it, and then those `after` it.

    Beyond the frame's edge there are no such lines, and `edge` says what stands in for them.
    """

    source: str
    target: str
    before: Annotated[int, Meta(ge=0)]
    edge: Padding
    after: Annotated[int, Meta(ge=0)] = 1

    @property
    def is_thin(self) -> bool:
        return is_thin_halo(self.before, self.after)


class Exchange(Struct, frozen=True, tag="exchange"):
    """One round of communication between bands. The mappings go from source to target."""

    halos: tuple[Halo, ...] = ()
    moments: dict[str, str] = {}  # (2, frames, groups) mean and variance: the band's, then the frame's
    sums: dict[str, str] = {}  # a tensor that has no lines: the band's, then the sum of all bands'
    gathers: dict[str, str] = {}  # the band's lines, then all of the frame's
    appends: dict[str, str] = {}  # a target of `gathers` or a band's own tensor, then the store that it is added to

    @property
    def needs_all_bands(self) -> bool:
        """Whether a band gets something of the whole frame, and not only of its neighbours."""
        return bool(self.moments or self.sums or self.gathers)

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*(halo.source for halo in self.halos), *self.moments, *self.sums, *self.gathers)

    @property
    def outputs(self) -> tuple[str, ...]:
        halos = [halo.target for halo in self.halos]
        return (*halos, *self.moments.values(), *self.sums.values(), *self.gathers.values(), *self.appends.values())


class Program(Struct, frozen=True):
    """One chunk's work. Tensors hold frames on their first axis: (frames * n, channels, rows, columns)."""

    name: str
    frames: tuple[int, int]  # in and out
    input: str
    output: str
    tensors: dict[str, TensorSpec]
    steps: tuple[Run | Exchange, ...]
    caches_in: dict[str, str]  # the tensor of each cache; all programs call a cache by the same name
    caches_out: dict[str, str]
    mask: str | None  # for each line of a thin halo: 1 inside the frame, 0 outside
    probes: dict[str, str]  # for some tensors, the layer of the eager model that takes them as input
    numbers: dict[NumberName, str] = {}  # the tensor of each, which is (1, 1)
    # By name, as caches are. Each is (frames so far, tokens, width). Bands share one unless its size depends on theirs.
    stores: dict[str, str] = {}

    @property
    def input_frames(self) -> int:
        return self.frames[0]

    @property
    def output_frames(self) -> int:
        return self.frames[1]

    @property
    def takes_batches(self) -> bool:
        """Whether the symbol `n` may be more than 1."""
        return isinstance(self.tensors[self.input].shape[0], str)

    @property
    def runs(self) -> list[Run]:
        return [step for step in self.steps if isinstance(step, Run)]


class Part(Struct, frozen=True):
    """The encoder or the decoder."""

    programs: Annotated[tuple[Program, ...], Meta(min_length=1)]
    stages: dict[str, Stage]
    banded: bool  # whether its programs have the exchanges that let a frame be divided into bands
    min_side: int  # in latent lines: a frame must have the lines that its padding reflects or wraps
    clamp: tuple[float, float] | None  # applied after the check for NaN, which a clamp may hide
    plain_multiplications: Size  # of the last program's convolutions, with no rewrites
    # Each does the work of several chunks of the last program, from the same caches. The shortest comes first.
    long_programs: tuple[Program, ...] = ()
    # A part that looks ahead has one program, whose output starts with this many frames that are not the clip's.
    delay: Annotated[int, Meta(ge=0)] = 0
    still: Program | None = None  # of such a part: it takes a clip of one latent frame with no delay line
    # With fewer input frames, a clip takes its second step in a chunk by itself. See `Autoencoder.second_alone_below`.
    second_alone_below: Annotated[int, Meta(ge=0)] = 0
    # A part that is defined on segments has the programs "first", for one frame, and "steady". These take the other
    # lengths of a segment that starts with no caches. The rare ones leave frames over, and get no engines.
    openings: tuple[Program, ...] = ()
    rare_openings: tuple[Program, ...] = ()
    input_scales: dict[str, int] = {}  # for layers of the eager model, what the graphs have divided their input by

    @property
    def dtype(self) -> str:
        """The type of its input, its result and its weights."""
        program = self.programs[-1]
        return program.tensors[program.input].dtype

    def for_stills(self) -> "Part":
        """Returns the part as a clip of one frame runs it."""
        if self.still is None:
            return self
        return structs.replace(self, programs=(self.still,), long_programs=(), delay=0, still=None)

    def opening(self, input_frames: int) -> Program:
        """Returns the program for a segment of this many frames that starts with no caches."""
        programs = (*self.programs, *self.openings, *self.rare_openings)
        return next(program for program in programs if program.input_frames == input_frames and not program.caches_in)

    def with_only(self, names: Iterable[str]) -> "Part":
        """Returns the part as a clip runs it whose segments take just these programs."""
        by_name = {program.name: program for program in (*self.all_programs, *self.rare_openings)}
        return structs.replace(self, programs=tuple(by_name[name] for name in names), openings=(), rare_openings=())

    @property
    def output_period(self) -> Period:
        """The steps whose output has any of the clip's frames. The flush ends with the last of them."""
        steps = self.delay // self.programs[-1].output_frames
        return Period(first_step=steps, last_flush=steps)

    @property
    def grows(self) -> bool:
        """Whether it keeps something of every latent frame."""
        return bool(self.programs[-1].stores)

    @property
    def all_programs(self) -> tuple[Program, ...]:
        return self.openings + self.programs + self.long_programs

    def programs_up_to(self, length: int) -> tuple[Program, ...]:
        """Returns those that a clip may run if its chunks have at most `length` steps. The longest is the last."""
        long_programs = tuple(program for program in self.long_programs if self.length(program) <= length)
        return self.programs[:-1] + self.openings + self.programs[-1:] + long_programs

    def length(self, program: Program) -> int:
        """Returns how many steps a program takes the clip on. A step of a causal model is one latent frame."""
        return max(program.input_frames // self.programs[-1].input_frames, 1)

    def program(self, steps_done: int, frames_at_hand: int = 0, longest: int = 1) -> Program:
        """Returns a clip's next program: step i runs program i, and the last program runs all steps after that.

        A long program stands in for the last one, if its frames are at hand and its length is at most `longest`.
        """
        if steps_done < len(self.programs) - 1:
            return self.programs[steps_done]
        if steps_done == 1 and 1 + frames_at_hand < self.second_alone_below:
            return self.programs[-1]
        for program in reversed(self.long_programs):
            if program.input_frames <= frames_at_hand and self.length(program) <= longest:
                return program
        return self.programs[-1]

    def programs_for(self, input_frames: int, longest: int = 1) -> list[Program]:
        """Returns the program of each chunk of a clip that has this many frames."""
        programs: list[Program] = []
        steps_done = 0
        while input_frames > 0:
            program = self.program(steps_done, input_frames, longest)
            programs.append(program)
            steps_done += self.length(program)
            input_frames -= program.input_frames
        return programs

    def longest_chunk(self, input_frames: int, longest: int) -> int:
        """Returns the length of the longest program that such a clip runs."""
        longest = self.longest_worth_running(input_frames, longest)
        return max(self.length(program) for program in self.programs_for(input_frames, longest))

    def longest_worth_running(self, input_frames: int, longest: int) -> int:
        """Returns `longest`, or less in a delay line, whose long chunks compute frames beyond a clip's two ends."""
        return min(longest, max(input_frames // _FEWEST_DELAYED_CHUNKS, 1)) if self.delay else longest

    def first_frame(self, steps: range, frames: int, clip_steps: int, clip_frames: int) -> int:
        """Returns where the `frames` that some steps make of a tensor start, among those that the whole clip makes.

        In a delay line, that may be before the clip's start or after its end.
        """
        if self.delay:
            return steps.start * frames // len(steps) - self.delay
        # All steps after the first make equally many frames, so count back from the end.
        return 0 if steps.start == 0 else clip_frames - (clip_steps - steps.start) * frames // len(steps)

    def stages_of(self, programs: Iterable[Program]) -> dict[str, Stage]:
        return {run.stage: self.stages[run.stage] for program in programs for run in program.runs}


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
    dtype: DTypeName  # the decoder's, if there is one
    axis: Axis
    rewrites: tuple[str, ...]
    parts: Annotated[dict[PartName, Part], Meta(min_length=1)]
    released: dict[str, int]  # latent channels of well-known VAEs, to tell whose latents a wrong input holds
    files: dict[str, str]  # path to SHA-256
    layout: Layout  # of the memory that `dtype`'s graphs are written for
    is_fused: bool = True  # its graphs call the fused operators, and state the type of every tensor

    @property
    def dtypes(self) -> dict[PartName, str]:
        return {name: part.dtype for name, part in self.parts.items()}

    def sizes(self, lines: int, across: int, full: int, batch: int = 1, frames: int = 1) -> dict[str, int]:
        """Returns the symbols' values for a band of `lines` out of the frame's `full`, each line `across` long."""
        rows, columns = self.oriented(lines, across)
        return {"h": rows, "w": columns, "full": full, "n": batch, "t": frames}

    def oriented(self, rows: int, columns: int) -> tuple[int, int]:
        """Turns (rows, columns) into (along the banded axis, across it), or the other way round."""
        return (rows, columns) if self.axis == "height" else (columns, rows)

    @property
    def band_dim(self) -> int:
        """The banded axis, counted from the end of a shape."""
        return -2 if self.axis == "height" else -1
