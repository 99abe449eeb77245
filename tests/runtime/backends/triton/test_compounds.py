"""The operators that the backend makes as it loads a bundle: tiled filters, and Epilogues joined with Prologues."""

import functools
from functools import partial

import pytest
import torch
from kernel_runners import interpreting
from layer_bundles import layer_vae
from support import buffers_of_nan, error, noise, slow

import halovae
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import SPATIAL_WINOGRAD
from halovae.bundle.metrics import TOLERANCES
from halovae.exporters.rewrites.table import REWRITES
from halovae.models.nn.blocks import Resnet, Style
from halovae.models.nn.layers import Chain, Conv, GroupNorm, NearestUp, PixelNorm
from halovae.runtime.backends.triton.check import kernel_error
from halovae.runtime.backends.triton.graph import EpilogueAndPrologue, EpilogueEdges, TiledFilter
from halovae.runtime.backends.triton.stage_graphs import StageGraphs
from halovae.runtime.backends.triton.winograd import tiled_weights
from halovae.runtime.backends.tuning import BlockShape, Tuning

WIDTH = 16
NORMS = {"group": partial(GroupNorm, 4), "pixel": PixelNorm}


def resnets(norm, space):
    style = Style(partial(Conv, space=space, time="zeros"), NORMS[norm])
    layers = (Resnet(style, WIDTH, WIDTH), NearestUp(WIDTH, 8), Resnet(style, 8, 8))
    return Chain(Conv(4, WIDTH), *layers, NORMS[norm](8), Conv(8, 3))


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """A model and its bundle. Its first resnet counts as wide in these tests, and its second does not."""

    @functools.cache
    def export(norm, dtype="float32", axis="height", space="zeros", rewrites=REWRITES):
        options = {"stride": 2, "time_stride": 1, "layout": "channels-last", "dtype": dtype, "axis": axis}
        make = partial(resnets, norm, space)
        return layer_vae(tmp_path_factory.mktemp(norm), make, (4, 3), rewrites=rewrites, **options)

    return export


@pytest.fixture(autouse=True)
def narrow_filters_count_as_wide(monkeypatch):
    monkeypatch.setattr("halovae.runtime.backends.triton.winograd.WIDE", WIDTH)


def compounds(bundle, kind, memory=None):
    """Returns the steps of this kind in all programs, as a rank of one band runs them."""
    graphs = StageGraphs(Bundle(bundle), memory)
    part = graphs.bundle.part("decoder")
    stages = {}
    for program in part.all_programs:
        stages |= graphs.joined("decoder", [program]).stages
    return [step for stage in stages.values() for step in graphs.of(stage).steps if isinstance(step.operator, kind)]


def decode(group, bundle, x, device="cpu", **options):
    with pytest.MonkeyPatch.context() as patch, buffers_of_nan():
        patch.setattr("halovae.runtime.backends.triton.winograd.WIDE", WIDTH)  # a rank is another process
        with halovae.load(bundle, backend="triton", device=device, group=group, **options) as vae:
            return vae.decode(x)


@pytest.mark.parametrize(
    ("norm", "kind"),
    [slow("group", TiledFilter), ("pixel", TiledFilter), ("pixel", EpilogueEdges), ("pixel", EpilogueAndPrologue)],
)
def test_each_against_the_operators_that_it_stands_for(decoder, triton_device, norm, kind):
    steps = compounds(decoder(norm)[1], kind)
    assert len(steps) >= 4
    for step in steps:
        assert kernel_error(step, {"h": 5, "w": 3, "full": 7, "n": 2}, triton_device) < 3e-5


@pytest.mark.blocks_of_a_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [slow("float32", 3e-5), ("bfloat16", 2e-2)])
def test_a_tiled_filter_in_several_blocks(decoder, triton_device, dtype, tolerance):
    step = compounds(decoder("group", dtype)[1], TiledFilter)[0]
    assert kernel_error(step, {"h": 22, "w": 27, "full": 22, "n": 1}, triton_device) < tolerance


@pytest.mark.parametrize(
    ("norm", "dtype", "axis", "space", "tiles"),
    [
        ("pixel", "float32", "height", "zeros", 1),
        slow("pixel", "float16", "width", "zeros", 1),
        slow("group", "float32", "height", "zeros", 2),
        slow("group", "bfloat16", "width", "reflect", 1),
    ],
)
def test_a_clip_of_chunks_of_every_length(decoder, triton_device, norm, dtype, axis, space, tiles):
    model, bundle = decoder(norm, dtype, axis, space)
    x = noise(1, 4, 1 + 4 + 2 + 1, 5, 6)
    assert error(decode(None, bundle, x, triton_device, tiles=tiles), model.decode(x.double())) < TOLERANCES[dtype]


def decode_in_the_interpreter(group, bundle, x):
    with interpreting():
        return decode(group, bundle, x)


@pytest.mark.parametrize(
    ("norm", "dtype", "axis", "latents"),
    [("pixel", "float16", "width", 1), slow("pixel", "float16", "width", 5), slow("pixel", "float32", "height", 5)],
)
def test_a_batch_on_three_ranks(decoder, ranks, norm, dtype, axis, latents):
    model, bundle = decoder(norm, dtype, axis)
    x = noise(2, 4, latents, 4, 5)
    for result in ranks.run(3, decode_in_the_interpreter, bundle, x):
        assert error(result, model.decode(x.double())) < TOLERANCES[dtype]


@pytest.mark.usefixtures("interpreter")
def test_a_trace_of_a_joined_stream_names_the_manifests_stages(decoder):
    _, bundle = decoder("pixel", "float16", "width")
    steps = []
    with halovae.load(bundle, backend="triton", device="cpu") as vae:
        stream = vae.decode_stream(noise(1, 4, 3, 2, 2).split(1, dim=2))
        next(stream)
        assert vae._executor.last_plan.arrangement.joined
        with vae.trace(steps.append):
            list(stream)
    keys = {step.call.stage for step in steps if step.kind == "stage"}
    assert keys and keys <= Bundle(bundle).part("decoder").stages.keys()


def test_a_group_norm_is_never_joined(decoder):
    assert {step.operator.prologue.norm for step in compounds(decoder("group")[1], EpilogueAndPrologue)} == {"none"}


@pytest.mark.ptx
@pytest.mark.parametrize("shape", [BlockShape(128, growth=2), slow(BlockShape(512))], ids=str)
def test_a_tiled_filter_in_tuned_blocks(decoder, triton_device, shape):
    step = compounds(decoder("group", "float16")[1], TiledFilter)[0]
    tuning = Tuning(blocks=dict.fromkeys(("tile_inputs", "tile_outputs"), shape))
    assert kernel_error(step, {"h": 22, "w": 27, "full": 22, "n": 1}, triton_device, tuning) < 4e-3


def test_a_tuning_decides_which_widths_are_tiled(decoder):
    bundle = Bundle(decoder("group")[1])
    assert StageGraphs(bundle).tunable_widths() == {"8-8": False, "16-16": True}
    graphs = StageGraphs(bundle, tuning=Tuning({"8-8": True, "16-16": False}))
    steps = [step for stage in bundle.part("decoder").stages.values() for step in graphs.of(stage).steps]
    assert {step.operator.epilogue.channels for step in steps if isinstance(step.operator, TiledFilter)} == {8}


def test_filters_are_tiled_only_if_the_export_allows_it_and_they_fit(decoder):
    others = tuple(name for name in REWRITES if name != SPATIAL_WINOGRAD)
    assert compounds(decoder("group", rewrites=others)[1], TiledFilter) == []
    counts = [len(compounds(decoder("group")[1], TiledFilter, memory)) for memory in (2**10, 2**21, None)]
    assert 0 == counts[0] < counts[1] < counts[2]


def test_the_longest_program_is_the_first_to_be_tiled(decoder):
    bundle = Bundle(decoder("group")[1])
    part, unlimited = bundle.part("decoder"), StageGraphs(bundle).tiled_files
    longest = {stage.graph for stage in part.stages_of(part.all_programs[-1:]).values()} & unlimited.keys()
    files = set().union(*(unlimited[graph] for graph in longest))
    just_enough = 8 * 3 * sum(map(bundle.file_size, files))
    assert longest <= StageGraphs(bundle, just_enough).tiled_files.keys() < unlimited.keys()


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_bfloat16_weights_of_any_size_fit_float16(size):
    filters = noise(8, 8, 3, 3).bfloat16()
    points, scale = tiled_weights((filters.double() * size).bfloat16())
    exact, exact_scale = tiled_weights(filters.float())
    assert points.dtype == torch.float16
    assert error(points.double() * scale.double() / size, exact * exact_scale) < 4e-3
