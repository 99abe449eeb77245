"""A model either exports to what it computes, or is refused with the name of the layer that is to blame."""

import pytest
import torch
from layer_bundles import layer_vae, load
from support import error, noise
from torch import nn
from torch.nn import functional

from halovae.errors import CheckpointError
from halovae.models.nn.layers import Causal, Chain, Conv, GroupNorm, PixelNorm, ShuffleUp
from halovae.models.nn.ops import append_rows, average, centred_angles, rearrange, repeat

CHANNEL_FACTORS = torch.arange(1.0, 5.0, dtype=torch.float64)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def clamp():
    return Apply(lambda x: torch.clamp(x, -0.3, 0.4))


def above_zero():
    return Apply(lambda x: torch.clamp(x, min=0.2, max=0.9))


def assert_exact(folder, make, time_stride=1, **options):
    model, bundle = layer_vae(folder, make, channels=(4, 4), time_stride=time_stride, **options)
    x = noise(1, 4, 4, 6, 4).double()
    for tiles in (1, 3):
        assert error(load(bundle, tiles=tiles).decode(x), model.decode(x)) < 1e-13


@pytest.mark.parametrize(
    "layers",
    [
        pytest.param(lambda: [clamp(), Conv(4, 4)], id="clamp, conv"),
        pytest.param(lambda: [above_zero(), Conv(4, 4)], id="a clamp that must not reach the padding"),
        pytest.param(lambda: [clamp(), nn.SiLU(), Conv(4, 4)], id="clamp, silu, conv"),
        pytest.param(lambda: [Conv(4, 4), clamp(), nn.SiLU()], id="clamp, silu"),
        pytest.param(lambda: [clamp(), PixelNorm(4), Conv(4, 4)], id="clamp, norm"),
        pytest.param(lambda: [nn.SiLU(), PixelNorm(4), nn.SiLU(), nn.SiLU(), Conv(4, 4)], id="silu, norm, silu, silu"),
        pytest.param(lambda: [GroupNorm(2, 4), nn.SiLU(), clamp(), Conv(4, 4)], id="norm, silu, clamp, conv"),
        pytest.param(lambda: [GroupNorm(2, 4), clamp(), above_zero()], id="norm, clamp, clamp"),
    ],
)
def test_steps_on_pixels_keep_their_order(tmp_path, layers):
    assert_exact(tmp_path, lambda: Chain(*layers()))


POINTWISE = {
    "relu": functional.relu,
    "ReLU in place": nn.ReLU(inplace=True),
    "leaky_relu": nn.LeakyReLU(0.25),
    "gelu": nn.GELU(),
    "gelu by tanh": nn.GELU(approximate="tanh"),
    "tanh": torch.tanh,
    "sigmoid as a method": lambda x: x * x.sigmoid(),
    "division": lambda x: x / 4 + x / (2 + torch.sigmoid(x)),
    "negation": lambda x: -x,
    "a number on the left": lambda x: 1 - 2 * x + 3 / (1 + x * x),
    "a constant on the left": lambda x: CHANNEL_FACTORS.view(4, 1, 1, 1) - x,
}


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_operators(tmp_path, name):
    """One use is folded into a convolution's input, where it must not reach the padding, and one stands alone."""
    assert_exact(tmp_path, lambda: Chain(Conv(4, 4), Apply(POINTWISE[name]), Conv(4, 4), Apply(POINTWISE[name])))


@pytest.mark.parametrize("shape", [(4, 1, 1, 1), (1, 4, 1, 1, 1)])
def test_a_constant_per_channel_stays_on_its_channel(tmp_path, shape):
    factors = CHANNEL_FACTORS.view(shape)
    assert_exact(tmp_path, lambda: Chain(Apply(lambda x: x * factors + factors), Conv(4, 4)))


@pytest.mark.parametrize("rate", [1, 2, 3, 4])
def test_shuffle_fold_at_any_rate(tmp_path, rate):
    assert_exact(tmp_path, lambda: Chain(ShuffleUp(4, rate)), stride=2, time_stride=rate, rewrites=["shuffle-fold"])


def test_shuffle_fold_after_another(tmp_path):
    def make():
        return Chain(ShuffleUp(4, 3), ShuffleUp(4, 3))

    assert_exact(tmp_path, make, stride=4, time_stride=9, rewrites=["shuffle-fold"])


def attend_to_all_pixels(x):
    tokens = rearrange(x, "b c t h w -> b t (h w) c")
    mixed = functional.scaled_dot_product_attention(tokens, tokens, tokens)
    return rearrange(mixed, "b t (h w) c -> b c t h w", h=x.shape[3])


def subtract_mean(pattern):
    return lambda x: x - average(x, pattern)


ACROSS_ROWS = {
    "mean": subtract_mean("b c t h w -> b c t 1 w"),
    "slice": lambda x: x - x[:, :, :, :1],
    "roll": lambda x: torch.cat([x[:, :, :, 1:], x[:, :, :, :1]], dim=3),
    "join": lambda x: torch.cat([x, x], dim=3),
    "tile": lambda x: repeat(x, "b c t h w -> b c t (two h) w", two=2),
    "transpose": lambda x: rearrange(x, "b c t h w -> b c t w h"),
    "append": lambda x: append_rows(x, torch.zeros(1, 4)),
    "attention": attend_to_all_pixels,
    "positions": lambda x: x + rearrange(centred_angles(x, x.shape[3], [1.0]), "h k -> 1 k 1 h 1"),
}
OTHER_REFUSALS = {
    "a mean over time": subtract_mean("b c t h w -> b c 1 h w"),
    "a constant per column": lambda x: x * CHANNEL_FACTORS,
    "a constant per frame": lambda x: x * CHANNEL_FACTORS.view(4, 1, 1),
    "a linear layer on frames": lambda x: functional.linear(x, torch.eye(4)),
    "a layer norm on frames": lambda x: functional.layer_norm(x, [4]),
    "attention on frames": lambda x: functional.scaled_dot_product_attention(x, x, x),
    "a clamp with one bound": lambda x: torch.clamp(x, min=0.0),
    "an unknown function": torch.erf,
    "an unknown method": lambda x: x.mean(3),
    "a step": lambda x: x[:, ::2],
    "sizes that do not fit": lambda x: rearrange(x, "b (c n) t h w -> b (n c) t h w", c=2, n=3),
}


def export_with(folder, function, **options):
    def make():
        return Chain(conv=Conv(4, 4), block=Chain(culprit=Apply(function)))

    return layer_vae(folder, make, channels=(4, 4), time_stride=1, **options)


@pytest.mark.parametrize("name", ACROSS_ROWS)
def test_work_across_bands_is_refused(tmp_path, name):
    with pytest.raises(CheckpointError, match=r"decoder\.block\.culprit"):
        export_with(tmp_path, ACROSS_ROWS[name])


@pytest.mark.parametrize("name", OTHER_REFUSALS)
def test_what_has_no_lowering_is_refused(tmp_path, name):
    with pytest.raises(CheckpointError, match=r"decoder\.block\.culprit"):
        export_with(tmp_path, OTHER_REFUSALS[name])


@pytest.mark.parametrize("name", ["mean", "slice", "roll"])
def test_the_same_work_is_right_along_the_other_axis(tmp_path, name):
    assert_exact(tmp_path, lambda: Chain(Conv(4, 4), Apply(ACROSS_ROWS[name])), axis="width")


class Hoarder(Causal):
    """Keeps every frame that it has seen."""

    calls = 0

    def forward(self, x, past=None):
        self.calls += 1
        assert self.calls < 50, "the export would never end"
        state = x if past is None else torch.cat([past, x], dim=2)
        return x + x, state


def test_state_that_grows_is_refused(tmp_path):
    def make():
        return Chain(conv=Conv(4, 4), block=Chain(keys=Hoarder()))

    with pytest.raises(CheckpointError, match=r"decoder\.block\.keys.*grow"):
        layer_vae(tmp_path, make, channels=(4, 4), time_stride=1)


def adds_to_its_input(x):
    branch = x
    branch += 1
    return x * branch


def changes_a_view(x):
    functional.relu(x[:, :2], inplace=True)
    return x


def adds_to_its_own_result(x):
    y = torch.tanh(x)
    y += x
    y *= 2
    return functional.leaky_relu(y, 0.25, inplace=True) + x


@pytest.mark.parametrize(
    "function", [lambda x: functional.silu(x, inplace=True) + x, adds_to_its_input, changes_a_view]
)
def test_reading_what_was_changed_in_place_is_refused(tmp_path, function):
    with pytest.raises(CheckpointError, match=r"cannot export decoder.*changed in place"):
        layer_vae(tmp_path, lambda: Chain(Conv(4, 4), Apply(function)), channels=(4, 4), time_stride=1)


def test_work_in_place_that_nothing_else_sees_is_exact(tmp_path):
    assert_exact(tmp_path, lambda: Chain(Conv(4, 4), Apply(adds_to_its_own_result), Conv(4, 4)))
