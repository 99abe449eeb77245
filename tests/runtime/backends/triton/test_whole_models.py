"""Every family on the triton backend against its independent reference, in memory that starts as NaN."""

from itertools import product

import families
import pytest
import torch
from kernel_runners import interpreting
from layer_bundles import layer_vae
from support import TINY, buffers_of_nan, error, noise, run_part, slow, slow_except, stream_part
from tiny_autoencoders import TAEHV, golden, needs_taef2
from torch import nn

import halovae
from halovae.bundle.metrics import TOLERANCES
from halovae.errors import NonFiniteError
from halovae.exporters.rewrites.table import REWRITES
from halovae.models.nn.layers import Chain, Conv, FrameAttention, GroupNorm, NearestUp, PixelNorm, ShuffleUp

NAMES = ["seedvr2", "wan2.1", "qwen-image", "wan2.2", "sdxl", "flux1", "flux2", "h3"]
DISTINCT = ["seedvr2", "wan2.1", "wan2.2", "flux2", "h3"]  # the others have the layers of one of these
SEGMENTED = ["hunyuan1.0", "cogvideox"]  # test_segments.py runs these through the compiled kernels
STREAMED = [*(name for name in families.CONFIGS if name not in NAMES + SEGMENTED), *TAEHV, "taef2"]
QUICK_STREAMS = [("ltx0.9.5", 2, 1), ("hunyuan1.5", 1, 1), ("taew2_2", 1, 1), ("taesd", 1, 3)]
PARTS = ["encoder", "decoder"]
ONE_BAND = list(product(NAMES, PARTS, [1]))
THREE_BANDS = list(product(["seedvr2", "wan2.1", "wan2.2", "flux2"], PARTS, [3]))  # H3 has no bands
QUICK = [*product(["seedvr2", "wan2.2"], PARTS, [1]), *product(["flux2"], PARTS, [3])]


def run(group, bundle, part, x, device="cpu", lengths=None, **options):
    with buffers_of_nan(), halovae.load(bundle, backend="triton", device=device, group=group, **options) as vae:
        return run_part(vae, part, x) if lengths is None else stream_part(vae, part, x, lengths)


def run_in_the_interpreter(group, *arguments, **options):
    with interpreting():
        return run(group, *arguments, **options)


@pytest.fixture
def case(model, exported, family_bundle):
    """Makes a family's bundle, an input that runs every program, and the reference's result."""

    def make(name, part, dtype="float32"):
        if name == "seedvr2":
            x = noise(1, 3, 5, 24, 16) if part == "encoder" else noise(1, 4, 3, 3, 2)
            return exported(dtype), x, model.run(part, x)
        if name not in families.CONFIGS:
            return family_bundle(name, dtype), *golden(name, part)
        if name == "h3":  # two tiles, as one batch or on two ranks
            x = families.sample(name, part, 2 if part == "encoder" else 7, 17, 2)
        else:
            x = families.sample(name, part, 2 if part == "encoder" else 3, 3, 2)
        return family_bundle(name, dtype), x, families.expected(name, part, x)

    return make


@pytest.mark.parametrize(("name", "part", "tiles"), slow_except(ONE_BAND + THREE_BANDS, *QUICK))
def test_float32(case, triton_device, name, part, tiles):
    bundle, x, expected = case(name, part)
    assert error(run(None, bundle, part, x, triton_device, tiles=tiles), expected) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("name", DISTINCT)
def test_float16_on_two_ranks(case, ranks, name, part):
    bundle, x, expected = case(name, part, "float16")
    for result in ranks.run(2, run_in_the_interpreter, bundle, part, x):
        assert error(result, expected) < TOLERANCES["float16"]


@pytest.mark.parametrize(("name", "part"), [slow("seedvr2", "decoder"), slow("wan2.2", "encoder"), ("h3", "decoder")])
def test_float32_on_two_ranks(case, ranks, name, part):
    bundle, x, expected = case(name, part)
    for result in ranks.run(2, run_in_the_interpreter, bundle, part, x):
        assert error(result, expected) < 1e-4


def streamed_cases():
    """The interpreter is slow, so only QUICK_STREAMS run by default."""
    for name in STREAMED:
        for count, tiles in [(1, 1), (1, 3), (2, 1)]:
            marks = [needs_taef2] if name == "taef2" else []
            if (name, count, tiles) not in QUICK_STREAMS:
                marks.append(pytest.mark.exhaustive)
            yield pytest.param(name, count, tiles, marks=marks)


@pytest.mark.parametrize("part", [slow("encoder"), "decoder"])
@pytest.mark.parametrize(("name", "count", "tiles"), list(streamed_cases()))
def test_streams_over_tiles_and_ranks(case, ranks, name, count, tiles, part):
    bundle, x, expected = case(name, part)
    lengths = [2, x.shape[2] - 2] if x.ndim == 5 else None
    for result in ranks.run(count, run_in_the_interpreter, bundle, part, x, lengths=lengths, tiles=tiles):
        assert error(result, expected) < 1e-4


@pytest.mark.parametrize("latents", [1, slow(10)])
def test_ltx_on_a_still_and_on_a_clip_longer_than_its_lag(family_bundle, triton_device, latents):
    z = families.sample("ltx2.3", "decoder", latents, 1, 2)
    result = run(None, family_bundle("ltx2.3"), "decoder", z, triton_device)
    assert error(result, families.expected("ltx2.3", "decoder", z)) < 1e-4


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("flux2", "float16"), slow("seedvr2", "bfloat16"), slow("flux2", "bfloat16"), slow("wan2.2", "float16")],
)
def test_validate(case, triton_device, name, dtype):
    bundle, *_ = case(name, "decoder", dtype)
    checkpoint = TINY if name == "seedvr2" else families.reference(name)
    options = {"size": (48, 32), "frames": 1 if name == "flux2" else 5, "backend": "triton", "device": triton_device}
    report = halovae.validate(bundle, checkpoint=checkpoint, **options)
    assert report.passed, report


@pytest.mark.parametrize(
    ("dtype", "axis"),
    [("float32", "height"), slow("float32", "width"), slow("float16", "height"), slow("float16", "width")],
)
@pytest.mark.parametrize(("space", "time"), [("zeros", "replicate"), ("reflect", "zeros"), ("replicate", "replicate")])
def test_every_padding_mode_on_both_axes(tmp_path, triton_device, space, time, axis, dtype):
    def make():
        convs = [Conv(12, 12, stride=stride, space=space, time=time) for stride in ((1, 1), (2, 2), (2, 1))]
        return Chain(Conv(2, 12, space=space), GroupNorm(4, 12), *convs, PixelNorm(12), Conv(12, 2, space=space))

    model, bundle = layer_vae(tmp_path, make, (2, 2), "encoder", stride=2, rewrites=REWRITES, dtype=dtype, axis=axis)
    x = noise(1, 2, 5, 6, 6)
    assert error(run(None, bundle, "encoder", x, triton_device, tiles=3), model.encode(x.double())) < TOLERANCES[dtype]


def small_decoder():
    attention = FrameAttention(10, GroupNorm(2, 10))
    ups = (ShuffleUp(10, 3), nn.SiLU(), ShuffleUp(10, 1), NearestUp(10, 10))
    return Chain(Conv(4, 10), attention, *ups, GroupNorm(5, 10), nn.SiLU(), Conv(10, 3))


@pytest.mark.parametrize(
    ("layout", "rewrites"),
    [("planar", REWRITES), ("channels-last", ()), slow("planar", ()), slow("channels-last", REWRITES)],
)
def test_either_layout_with_or_without_rewrites(tmp_path, triton_device, layout, rewrites):
    options = {"stride": 8, "time_stride": 3, "dtype": "float32", "axis": "width"}
    model, bundle = layer_vae(tmp_path, small_decoder, (4, 3), rewrites=rewrites, layout=layout, **options)
    x = noise(1, 4, 3, 1, 2)
    assert error(run(None, bundle, "decoder", x, triton_device, tiles=2), model.decode(x.double())) < 1e-4


def test_a_whole_bundle(model, exported, triton_device):
    x = noise(1, 4, 2, 2, 3)
    bundle = exported(whole=True, parts=("decoder",))
    assert error(run(None, bundle, "decoder", x, triton_device), model.decode(x)) < 1e-4


def test_offload_changes_nothing(tmp_path, triton_device):
    def make():
        layers = []
        for _ in range(4):
            layers += [Conv(8, 8), GroupNorm(2, 8), nn.SiLU()]
        return Chain(*layers)

    model, bundle = layer_vae(tmp_path, make, (8, 8), time_stride=1, dtype="float16")
    x = noise(1, 8, 2, 24, 16)
    memory = None  # each later turn gets one byte less than the turn before needed
    arrangements, results = [], []
    for _ in range(3):
        with (
            buffers_of_nan(),
            halovae.load(bundle, backend="triton", device=triton_device, tiles=6, memory=memory) as vae,
        ):
            results.append(vae.decode(x))
            plan = vae._executor.last_plan
        arrangements.append((plan.arrangement.caches, plan.arrangement.offload_activations))
        memory = plan.device_bytes - 1
    assert arrangements == [("in-place", False), ("host", False), ("host", True)]
    assert error(results[0], model.decode(x.double())) < TOLERANCES["float16"]
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


class Overflow(nn.Module):
    def forward(self, x):
        return torch.clamp(x * 1000.0, -1.0, 1.0)


def test_the_clamp_does_not_hide_an_overflow(tmp_path, triton_device):
    model, bundle = layer_vae(tmp_path, lambda: Chain(Conv(4, 4), Overflow()), (4, 4), time_stride=1, dtype="float16")
    x = noise(1, 4, 2, 3, 3)
    with halovae.load(bundle, backend="triton", device=triton_device, tiles=2) as vae:
        with pytest.raises(NonFiniteError, match="bfloat16"):
            vae.decode(x * 500)
        assert error(vae.decode(x), model.decode(x.double())) < TOLERANCES["float16"]
