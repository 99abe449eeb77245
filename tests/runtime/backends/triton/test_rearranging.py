"""Rearranges that are composed, or read inside an Epilogue. The reference is the eager model, which calls einops."""

from collections import Counter

import pytest
from layer_bundles import layer_vae
from support import buffers_of_nan, error, noise, slow
from torch import nn

import halovae
from halovae.bundle.folder import Bundle
from halovae.exporters.rewrites.table import REWRITES
from halovae.models.nn.layers import Causal, Chain, Conv, PixelNorm
from halovae.models.nn.ops import average, rearrange, repeat
from halovae.runtime.backends.triton.check import kernel_error
from halovae.runtime.backends.triton.stage_graphs import StageGraphs

INTO_BLOCKS = "b (c dy dx) t h w -> b c t (h dy) (w dx)"
FROM_BLOCKS = "b c t (h dy) (w dx) -> b (c dy dx) t h w"
RUNS = "b (c run) t h w -> b c t h w"


def copies(x, count):
    return repeat(x, "b c t h w -> b (c n) t h w", n=count)


def in_blocks(x):
    return rearrange(x, INTO_BLOCKS, dy=2, dx=2)


def from_blocks(x):
    return rearrange(x, FROM_BLOCKS, dy=2, dx=2)


def there_and_back(x):
    """Its threes and its twos have no common way to divide 24 channels."""
    swapped = rearrange(x, "b (c n) t h w -> b (n c) t h w", n=3)
    return rearrange(swapped, "b (n c) t h w -> b (c n) t h w", n=2)


# For each: the channels of its input and its result, the scale between the two, and how many copies are left.
SHORTCUTS = {
    "nearest pixels": (lambda x: in_blocks(copies(x, 4)), 8, 8, 2, 0),
    "every second channel": (lambda x: in_blocks(copies(x, 2)), 16, 8, 2, 0),
    "channels side by side": (lambda x: repeat(x, "b c t h w -> b (n c) t h w", n=3), 8, 24, 1, 0),
    "one channel for all": (lambda x: copies(x, 8), 1, 8, 1, 0),
    "a mean of blocks": (lambda x: average(from_blocks(x), RUNS, c=8), 8, 8, 1 / 2, 0),
    "a mean of half of each block": (lambda x: average(from_blocks(x), RUNS, c=12), 6, 12, 1 / 2, 0),
    "a mean of copies": (lambda x: average(copies(x, 4), RUNS, c=8), 4, 8, 1, 0),
    "a mean that is too long": (lambda x: average(x, RUNS, c=2), 64, 2, 1, 1),
    "axes that do not divide": (there_and_back, 24, 24, 1, 1),
}


class Level(Causal):
    def __init__(self, shortcut, inputs, outputs, scale, side):
        super().__init__()
        self.shortcut, self.doubles = shortcut, scale == 2
        stride = 2 if scale < 1 else 1
        self.conv = Conv(inputs, 4 * outputs if self.doubles else outputs, filter_size=(1, side), stride=(1, stride))

    def forward(self, x, past=None):
        y, state = self.conv(x, past)
        return (in_blocks(y) if self.doubles else y) + self.shortcut(x), state


def operators_of(bundle, part):
    graphs = StageGraphs(Bundle(bundle))
    exported = graphs.bundle.part(part)
    stages = graphs.joined(part, exported.programs[-1:]).stages
    return [step for stage in stages.values() for step in graphs.of(stage).steps if step.call is not None]


@pytest.mark.parametrize("side", [3, slow(1)])
@pytest.mark.parametrize("name", SHORTCUTS)
def test_a_shortcut_alone_and_joined_in_a_batch(tmp_path, triton_device, name, side):
    shortcut, inputs, outputs, scale, copies_left = SHORTCUTS[name]
    part, stride = ("encoder", 2) if scale < 1 else ("decoder", scale)

    def make():
        return Chain(Level(shortcut, inputs, outputs, scale, side), PixelNorm(outputs), nn.SiLU(), Conv(outputs, 2))

    options = {"stride": stride, "time_stride": 1, "dtype": "float32", "layout": "channels-last"}
    model, bundle = layer_vae(tmp_path, make, (inputs, 2), part, rewrites=REWRITES, **options)
    steps = operators_of(bundle, part)
    kinds = Counter(type(step.operator).__name__ for step in steps)
    assert kinds["Rearrange"] == copies_left + (scale == 2)  # the convolution's own result is spread by a copy
    for step in steps:
        assert kernel_error(step, {"h": 3, "w": 2, "full": 5, "n": 2}, triton_device) < 1e-5

    x = noise(2, inputs, 3, 4, 6)
    for tiles in (1, 2):  # only one band is joined
        with buffers_of_nan(), halovae.load(bundle, backend="triton", device=triton_device, tiles=tiles) as vae:
            result = vae.decode(x) if part == "decoder" else vae.encode(x).moments
        assert error(result, model.run(part, x.double())) < 1e-5


class MakesFrames(Causal):
    def __init__(self, pattern):
        super().__init__()
        self.pattern = pattern

    def forward(self, x, past=None):
        y = rearrange(x, f"b ({self.pattern}) t h w -> b c (t dt) h w", dt=2)
        return y[:, :, 1:] if past is None else y, {}


@pytest.mark.parametrize(("pattern", "copies_left"), [("dt c", 0), ("c dt", 1)])
def test_runs_of_channels_become_frames_with_no_copy(tmp_path, triton_device, pattern, copies_left):
    def make():
        return Chain(Conv(4, 16, filter_size=(1, 1)), MakesFrames(pattern), Conv(8, 2))

    model, bundle = layer_vae(
        tmp_path, make, (4, 2), time_stride=2, rewrites=REWRITES, dtype="float32", layout="channels-last"
    )
    kinds = Counter(type(step.operator).__name__ for step in operators_of(bundle, "decoder"))
    assert (kinds["Rearrange"], kinds["EpilogueAndPrologue"]) == (copies_left, 1 - copies_left)
    x = noise(2, 4, 6, 3, 2)
    with buffers_of_nan(), halovae.load(bundle, backend="triton", device=triton_device) as vae:
        assert error(vae.decode(x), model.decode(x.double())) < 1e-5
