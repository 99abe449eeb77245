"""Filters that reach further than a band is tall, so that a halo comes from several bands and several ranks."""

from itertools import product

import pytest
from kernel_runners import interpreting
from layer_bundles import layer_vae, load
from support import buffers_of_nan, error, noise, slow_except
from torch import nn

from halovae.bundle.folder import Bundle
from halovae.models.nn.layers import Chain, Conv, GroupNorm, Margins

EDGES = ["zeros", "replicate", "reflect", "circular"]


def wide_layers(edge):
    return Chain(
        Conv(8, 8, (1, 7), space=edge, groups=8),
        GroupNorm(2, 8),
        nn.SiLU(),
        Conv(8, 8, (3, 5), space=edge),
        Conv(8, 8, (1, 3), space=edge, dilation=2, groups=2),
        nn.ReLU(),
        Conv(8, 8, (1, 2, 4), space=edge, margins=Margins(1, 0, 0, 3)),
        Conv(8, 8, (1, 1, 3), space=edge, margins=Margins(0, 1, 0, 1)),
        Conv(8, 8, (1, 3), space=edge),
    )


def decode(group, bundle, x, backend, tiles):
    with interpreting(), buffers_of_nan():
        return load(bundle, group=group, backend=backend, tiles=tiles).decode(x)


@pytest.mark.parametrize(("edge", "axis"), slow_except(product(EDGES, ["height", "width"]), ("reflect", "height")))
def test_bands_and_ranks_of_any_height(tmp_path, ranks, edge, axis):
    model, bundle = layer_vae(tmp_path, lambda: wide_layers(edge), (8, 8), time_stride=1, axis=axis, dtype="float32")
    x = noise(1, 8, 2, 5, 4)
    expected = model.decode(x.double())
    for backend, tiles in product(["onnxruntime", "triton"], [1, 2, 5]):
        assert error(decode(None, bundle, x, backend, tiles), expected) < 1e-5
    for backend, count, tiles in [("onnxruntime", 2, 2), ("triton", 3, 1), ("triton", 2, 3)]:
        for result in ranks.run(count, decode, bundle, x, backend, tiles):
            assert error(result, expected) < 1e-5


@pytest.mark.parametrize("edge", ["zeros", "replicate"])
def test_a_frame_that_is_smaller_than_the_filter(tmp_path, edge):
    model, bundle = layer_vae(tmp_path, lambda: wide_layers(edge), (8, 8), time_stride=1)
    x = noise(1, 8, 2, 2, 1).double()
    assert error(load(bundle, tiles=2).decode(x), model.decode(x)) < 1e-12


def test_a_reflection_needs_more_lines_than_its_margin(tmp_path):
    layer_vae(tmp_path, lambda: wide_layers("reflect"), (8, 8), time_stride=1)
    assert Bundle(tmp_path).part("decoder").min_side == 4
