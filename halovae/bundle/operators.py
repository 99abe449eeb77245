"""The fused operators of a bundle: what their names and attributes mean.

Each is stored as an ONNX local function, whose body is its definition. The function names its inputs and outputs, and
each class below lists those names; the ones in brackets are optional. "Frames" are tensors of shape
(frames * n, channels, rows, columns), and "tokens" have their channels on the last axis.
"""

from typing import Any, Literal, TypeAlias

from msgspec import Struct, structs

from halovae.bundle.traits import Padding

DOMAIN = "halovae"
PIXEL_NORMS = ("pixel", "rms")  # those of a Prologue's norms that need nothing of other pixels

Matrix: TypeAlias = tuple[tuple[float, ...], ...]
Activation: TypeAlias = Literal[
    "none", "silu", "relu", "leaky-relu", "prelu", "gelu", "gelu-tanh", "tanh", "sigmoid", "mish"
]


class Operator(Struct, frozen=True, forbid_unknown_fields=True):
    """A fused operator. Its fields are the attributes of the node that calls it."""

    def attributes(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in structs.fields(self))
        return {field.name: value for field, value in values if value != field.default}


class Prologue(Operator, frozen=True):
    """All that lies between a layer's raw input and its convolutions, in the order of the fields.

    x, [moments], [gamma], [beta], [slopes], [halo], [mask], [past]  ->  [operand0, operand1, ...], [history]

    `mix` and `history` have a column for each frame of `past`, and then for each frame of `x`. A group norm has `gamma`
    and `beta`, a pixel norm has `gamma`, and an RMS norm may have either. A PReLU has `slopes`, for each channel.
    """

    norm: Literal["none", "group", "pixel", "rms"] = "none"  # the last two are over each pixel's channels
    eps: float = 0.0  # a pixel norm divides by at least this; the others add it under the root
    activation: Activation = "none"
    slope: float = 0.0  # of a leaky ReLU, below zero
    clamp: tuple[float, ...] = ()  # low and high
    ones: int = 0  # channels of ones that are appended
    margins: tuple[int, int, int, int] = (0, 0, 0, 0)  # lines that are added at the top, left, bottom and right
    halo_axis: int = 0  # along this axis they come from `halo`, and are zeros where `mask` is 0
    edge: Padding = "zeros"  # along any other axis they are padding
    frames: int = 1  # of `x`
    operands: tuple[tuple[int, int], ...] = ()  # each one's frames, and the taps that lie side by side in its channels
    mix: Matrix = ()  # a row for each operand, frame and tap
    history: Matrix = ()  # a row for each frame that the next chunk needs
    float16_operands: bool = False  # otherwise they have the bundle's type, as the history always has


class Epilogue(Operator, frozen=True):
    """All that lies between a layer's convolutions and its result.

    product0, [product1, ...], [bias], [residual]  ->  y, [moments]

    The channels of a product hold one or more parts, each as wide as `y`, or with `shuffle` four times as wide.
    """

    channels: int  # of `y`
    frames: tuple[int, ...]  # of each product
    mix: Matrix  # a row for each frame of `y`, and a column for each product, frame and part
    shuffle: bool = False  # a part's four quarters become blocks of 2x2 pixels, and the outermost lines are cut off
    groups: int = 0  # if not 0, `moments` is the mean and the variance of `y`, as (2, frames * n, groups)


class Modulate(Operator, frozen=True):
    """A group norm, times `gain`, plus `shift`. Each pixel of those two serves a block of `x`. There is no batch.

    x, moments, gamma, beta, gain, shift  ->  y
    """

    eps: float
    frames: int  # of a block
    side: int


class Delay(Operator, frozen=True):
    """A stretch of a delay line. `y` is the frames of `past` and then those of `x`, and `history` is its last ones.

    x, past, step, flush  ->  y, history

    A frame of `y` that lies before the clip is a copy of the clip's first, and one after it is a copy of its last. With
    r frames in each step, those two are the frames `first - r * step` and `last - r * flush` of `y`. There is no batch.
    """

    first: int
    last: int
    steps: int = 1  # that `x` holds


class Rearrange(Operator, frozen=True):
    """An einops pattern. Axes that only the source has are averaged, and those that only the target has are repeated.

    x, [like]  ->  y

    `like` is read only for its shape, which tells the rows and columns that tokens came from.
    """

    axes: tuple[str, ...]
    sizes: tuple[str, ...]  # of each axis, spelled as in the manifest
    source: tuple[str, ...]  # for each dimension of `x`, its axes from the slowest to the fastest
    target: tuple[str, ...]
    makes_frames: bool


class FrameAttention(Operator, frozen=True):
    """One head of attention within each frame. The queries are already scaled, and may be some of the frame's lines.

    queries, keys, [values]  ->  y

    Without `values`, the keys serve as the values too.
    """

    across_frames: bool = False  # one frame of queries attends to all of `keys`, which are (frames, pixels, channels)


class Attention(Operator, frozen=True):
    """Scaled dot-product attention on (batch, heads, tokens, width).

    queries, keys, values  ->  y
    """


class Linear(Operator, frozen=True):
    """A linear layer on tokens, whose weight is (inputs, outputs).

    x, weight, [bias]  ->  y
    """


class AddNorm(Operator, frozen=True):
    """A step of a transformer's residual stream, `total = x + branch * scale`, and the norm that follows it.

    x, [branch, scale], [gamma], [beta]  ->  [total], [y]
    """

    norm: Literal["none", "layer", "rms"] = "none"
    eps: float = 0.0


class Rotary(Operator, frozen=True):
    """Turns pairs of the first channels of (batch, tokens, heads, width), after an RMS norm without gain if `norm`.

    x, cos, sin  ->  y
    """

    interleaved: bool = False  # a pair is two neighbours, and otherwise one channel from each half of those that turn
    norm: bool = False
    eps: float = 0.0


class Gate(Operator, frozen=True):
    """`x * silu(gate)` on tokens.

    x, gate  ->  y
    """


OPERATORS: dict[str, type[Operator]] = {kind.__name__: kind for kind in Operator.__subclasses__()}
