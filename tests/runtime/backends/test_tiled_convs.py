"""Winograd in space on ONNX Runtime's CPU provider."""

import sys

import onnx
import pytest
from layer_bundles import layer_vae
from support import error, noise

import halovae
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import SPATIAL_WINOGRAD
from halovae.exporters.rewrites.table import REWRITES
from halovae.models.nn.layers import Chain, Conv, GroupNorm, ShuffleUp
from halovae.runtime.backends import spatial_winograd

WIDTH = 16


@pytest.fixture(autouse=True)
def narrow_filters_count_as_wide(monkeypatch):
    monkeypatch.setattr(spatial_winograd, "WIDE", WIDTH)


def decoder(folder, space="zeros", axis="height", rewrites=REWRITES):
    """Its second convolution is direct along time, and its third has a group for each of Winograd's points in time."""

    def make():
        second, third = Conv(WIDTH, WIDTH, space=space), Conv(WIDTH, WIDTH + 8, space=space)
        return Chain(Conv(4, WIDTH), second, ShuffleUp(WIDTH, 2), GroupNorm(2, WIDTH), third, Conv(WIDTH + 8, 3))

    return layer_vae(folder, make, (4, 3), stride=2, time_stride=2, dtype="float32", axis=axis, rewrites=rewrites)


def load(bundle, **options):
    return halovae.load(bundle, backend="onnxruntime", device="cpu", **options)


def weight_bytes(bundle, **options):
    with load(bundle, **options) as vae:
        vae.decode(noise(1, 4, 3, 2, 2))
        return vae._executor.backend.weight_bytes()


@pytest.mark.parametrize(("space", "axis"), [("zeros", "height"), ("zeros", "width"), ("reflect", "height")])
@pytest.mark.parametrize("tiles", [1, 2])
def test_every_remainder_of_a_tile(tmp_path, space, axis, tiles):
    model, bundle = decoder(tmp_path, space, axis)
    with load(bundle, tiles=tiles) as vae:
        for shape in ((1, 4, 4, 2, 7), (1, 4, 3, 5, 4), (1, 4, 3, 8, 3), (3, 4, 1, 7, 10)):
            x = noise(*shape)
            assert 0 < error(vae.decode(x), model.decode(x.double())) < 1e-5
        assert {len(points) for points in vae._executor.backend._tiled._points.values()} == {1, 4}


def test_the_stated_weights_are_what_the_sessions_get(tmp_path):
    _, bundle = decoder(tmp_path)
    with load(bundle) as vae:
        tiled, stages = vae._executor.backend._tiled, Bundle(bundle).part("decoder").stages.values()
        stages = [stage for stage in stages if stage.graph in tiled.files] * 2  # as if two programs had them
        models, inputs = zip(*map(tiled.rewritten, stages), strict=True)
    shared = {points.data_ptr(): points.nbytes for each in inputs for points in each.values()}
    own = [len(weight.raw_data) for model in models for weight in onnx.load_from_string(model).graph.initializer]
    assert 2 * len(shared) == sum(map(len, inputs)) > 0
    assert tiled.weight_bytes(stages) == sum(shared.values()) + sum(own)


def test_a_filter_that_is_wide_on_one_side_only_is_left(tmp_path, monkeypatch):
    """With its three taps in time stacked, the second convolution has 48 inputs and 16 outputs."""
    monkeypatch.setattr(spatial_winograd, "WIDE", 2 * WIDTH)
    with load(decoder(tmp_path)[1]) as vae:
        assert vae._executor.backend._tiled.files == {}


def test_filters_are_tiled_only_if_the_export_allows_it_and_they_fit(tmp_path, monkeypatch, caplog):
    _, bundle = decoder(tmp_path / "default")
    _, plain = decoder(tmp_path / "plain", rewrites=[name for name in REWRITES if name != SPATIAL_WINOGRAD])
    assert weight_bytes(plain) != weight_bytes(bundle, memory=2**20) < weight_bytes(bundle)
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    assert weight_bytes(bundle) == weight_bytes(plain) and "[onnxruntime] extra" in caplog.text
