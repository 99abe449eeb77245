"""Engines that take a batch of stills, and those of the long programs, against the double of TensorRT's runtime."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from families import expected, sample
from layer_bundles import layer_vae
from support import error, noise, run_part, slow, stream_part
from torch import nn
from trt_support import RTX, load, mend, trt

import halovae
from halovae.bundle.engine_records import read_builds
from halovae.bundle.folder import Bundle, digest
from halovae.bundle.manifest import evaluate
from halovae.bundle.metrics import TOLERANCES
from halovae.cli import main
from halovae.engines.prune import prune
from halovae.errors import BackendError, InputError
from halovae.exporters.rewrites.table import REWRITES
from halovae.nn import CausalAttention, Chain, Conv, PixelNorm, TimeAttention
from halovae.tools.inspect import describe, render

STILL = (8, 6)  # in pixels, for the narrow FLUX
FRAME = (12, 8)  # in pixels, for the few layers
CLIP = noise(1, 4, 9, 6, 4)
ROUNDING = {"float32": 1e-5, "float16": TOLERANCES["float16"]}  # a batch may sum in another order


@pytest.fixture
def flux(fake_tensorrt, family_bundle, tmp_path):
    return shutil.copytree(family_bundle("flux1", parts=("decoder",)), tmp_path / "flux")


@pytest.fixture
def video(fake_tensorrt, few_layers_bundle, tmp_path):
    return shutil.copytree(few_layers_bundle("float16"), tmp_path / "video")


def build(path, size, **options):
    """Returns the decoder's limits."""
    halovae.build(path, backend=RTX, max_size=size, **options)
    (record,) = [each for each in read_builds(Bundle(path), RTX) if each.max_size == size]
    return record.limits["decoder"]


def with_calls(fake, vae, part, x):
    """Returns the result, and how many calls of engines made it."""
    fake.calls.clear()
    return run_part(vae, part, x), len(fake.calls)


def bytes_to_decode(path, x):
    with load(path) as vae:
        vae.decode(x)
        return vae.last_plan.device_bytes


def as_an_earlier_release_wrote_it(path):
    (file,) = path.glob("engines/*/*.json")
    record = json.loads(file.read_text())
    del record["digest"], record["max_batch"], record["max_chunk"]
    for limits in record["limits"].values():
        del limits["stills"], limits["chunk_length"]
    file.write_text(json.dumps({**record, "digest": digest(record)}))


# Stills


@pytest.mark.parametrize(
    ("name", "dtype", "options", "tiles"),
    [
        ("flux1", "float32", {}, 1),
        ("flux1", "float16", {}, 2),
        ("flux1", "float32", {"whole": True}, 1),
        slow("qwen-image", "float32", {}, 2),
        slow("qwen-image2.1", "float16", {}, 1),
        slow("flux2", "float16", {}, 1),
        slow("taesd", "float16", {}, 2),
    ],
    ids=str,
)
def test_a_batch_of_8_gives_8_stills_in_the_calls_of_one(
    fake_tensorrt, family_bundle, tmp_path, name, dtype, options, tiles
):
    path = shutil.copytree(family_bundle(name, dtype, **options), tmp_path / "bundle")
    stride = Bundle(path).manifest.traits.stride
    limits = build(path, (4 * stride, 3 * stride), tiles=tiles)
    assert (limits.stills, limits.batch, limits.chunk_length) == (8, 1, 1)
    with load(path) as vae:
        for part in ("encoder", "decoder"):
            x = sample(name, part, 1, 4, 3, batch=8)
            together, calls = with_calls(fake_tensorrt, vae, part, x)
            assert vae.last_plan.tiles == tiles
            for index, still in enumerate(x.split(1)):
                alone, its_calls = with_calls(fake_tensorrt, vae, part, still)
                assert calls == its_calls > 0 and error(together[index], alone[0]) < ROUNDING[dtype]
                assert error(together[index], expected(name, part, still)[0]) < TOLERANCES[dtype]
    assert fake_tensorrt.errors == []


def test_a_batch_beyond_the_engines_runs_in_groups(fake_tensorrt, flux):
    assert build(flux, STILL, max_batch=3).stills == 3
    x = sample("flux1", "decoder", 1, 4, 3, batch=8)
    with load(flux) as vae:
        result, calls = with_calls(fake_tensorrt, vae, "decoder", x)
        assert calls == 3 * with_calls(fake_tensorrt, vae, "decoder", x[:1])[1]  # of three items, three and two
    assert error(result, expected("flux1", "decoder", x)) < 1e-4 and fake_tensorrt.errors == []


def test_engines_of_an_earlier_release_take_one_item(fake_tensorrt, flux):
    build(flux, STILL, max_batch=1)
    as_an_earlier_release_wrote_it(flux)
    x = sample("flux1", "decoder", 1, 4, 3, batch=3)
    with load(flux) as vae:
        result, calls = with_calls(fake_tensorrt, vae, "decoder", x)
        assert calls == 3 * with_calls(fake_tensorrt, vae, "decoder", x[:1])[1]
    assert error(result, expected("flux1", "decoder", x)) < 1e-4 and fake_tensorrt.errors == []


def test_the_engines_are_tuned_for_one_still(fake_tensorrt, flux):
    build(flux, STILL)
    assert any(((1, 4, 1, 1), (1, 4, 4, 3), (8, 4, 4, 3)) in shapes.values() for _, shapes in fake_tensorrt.built)


def test_a_batch_takes_the_memory_that_was_planned(fake_tensorrt, flux):
    fake_tensorrt.scratch_factor = 200
    build(flux, STILL)
    x = sample("flux1", "decoder", 1, 4, 3, batch=8)
    of_four = bytes_to_decode(flux, x[:4])
    fake_tensorrt.scratches.clear()
    with load(flux, memory=of_four) as vae:
        result, calls = with_calls(fake_tensorrt, vae, "decoder", x)
        plan = vae._executor.last_plan
        assert plan.geometry.batch == 4 and vae._executor.pools["device"].peak_bytes == plan.pooled_bytes
        assert {scratch.nbytes for scratch in fake_tensorrt.scratches} == {plan.scratch_bytes}
        assert calls == 2 * with_calls(fake_tensorrt, vae, "decoder", x[:1])[1]
    assert error(result, expected("flux1", "decoder", x)) < 1e-4 and fake_tensorrt.errors == []


@pytest.mark.parametrize(("room_for", "stills"), [(3, 2), (1, 1)])
def test_a_build_takes_the_batch_that_fits_and_no_more_tiles(fake_tensorrt, flux, room_for, stills):
    fake_tensorrt.scratch_factor = 200  # far more than the first plan guesses
    build(flux, STILL)
    x = sample("flux1", "decoder", 1, 4, 3, batch=8)
    budget = bytes_to_decode(flux, x[:room_for])
    shutil.rmtree(flux / "engines")
    limits = build(flux, STILL, memory=budget)
    assert (limits.stills, limits.band) == (stills, 4)
    fake_tensorrt.scratch_shrinks = False  # so even the engines' largest call must fit
    with load(flux, memory=budget) as vae:
        assert error(vae.decode(x), expected("flux1", "decoder", x)) < 1e-4
        assert vae._executor.last_plan.geometry.batch == stills


def test_where_scratch_cannot_shrink_a_batch_must_be_asked_for(flux, monkeypatch):
    monkeypatch.setattr(trt, "PreviewFeature", SimpleNamespace())
    assert build(flux, STILL).stills == 1
    assert build(flux, STILL, max_batch=4).stills == 4


def test_a_video_model_takes_a_batch_of_stills_if_asked_and_of_clips_never(fake_tensorrt, few_layers, video):
    assert build(video, FRAME).stills == 1
    assert build(video, FRAME, max_batch=2).stills == 2
    with load(video) as vae:
        for x, groups in ((noise(2, 4, 1, 6, 4), 1), (noise(2, 4, 3, 6, 4), 2)):
            result, calls = with_calls(fake_tensorrt, vae, "decoder", x)
            assert calls == groups * with_calls(fake_tensorrt, vae, "decoder", x[:1])[1]
            assert error(result, few_layers.decode(x)) < 1e-2
    assert fake_tensorrt.errors == []


def test_independent_tiles_get_no_batch(flux):
    assert build(flux, (64, 64), strategy="tile").stills == 1


@pytest.mark.parametrize(
    ("name", "size", "stills", "length"),
    [
        ("flux", (512, 512), 8, 1),
        ("flux", (1024, 1024), 4, 1),
        ("flux", (4096, 4096), 1, 1),
        slow("wan2.1", (480, 832), 1, 4),
        slow("wan2.1", (1080, 1920), 1, 2),
    ],
    ids=str,
)
def test_no_tensor_reaches_2_to_the_31(fake_tensorrt, hollow, tmp_path, monkeypatch, name, size, stills, length):
    monkeypatch.setattr("trt_double._masks_given_to_the_builder", lambda _, stage, __: dict.fromkeys(stage.ports, 1))
    monkeypatch.setattr("trt_double._PORTS", {})  # the real parser is slow at this width, and nothing is run
    path = shutil.copytree(hollow(name, parts=("decoder",)).path, tmp_path / "bundle")
    limits, manifest = build(path, size), Bundle(path).manifest
    assert (limits.stills, limits.chunk_length) == (stills, length)
    for stage, shapes in fake_tensorrt.built:
        lines = limits.slice if stage.sliced else limits.band
        sizes = manifest.sizes(lines, limits.across, limits.full, batch=stills)
        assert [spec.resolve(sizes) for spec in stage.inputs] == [shape.most for shape in shapes.values()]
        assert max(evaluate(elements, sizes) for elements in stage.largest) < 2**31


# Long programs


@pytest.mark.parametrize("tiles", [1, 2])
def test_a_clip_runs_in_long_chunks_and_in_fewer_calls(fake_tensorrt, few_layers, video, tiles):
    inputs = {"decoder": CLIP, "encoder": noise(1, 3, 17, *FRAME)}
    calls = {}
    for length in (1, 2, 4):
        assert build(video, FRAME, tiles=tiles, max_chunk=None if length == 4 else length).chunk_length == length
        with load(video) as vae:
            for part, x in inputs.items():
                result, calls[part, length] = with_calls(fake_tensorrt, vae, part, x)
                assert error(result, few_layers.run(part, x)) < 1e-2 and vae.last_plan.chunk_length == length
            assert error(stream_part(vae, "decoder", CLIP, [1, 5, 3]), few_layers.decode(CLIP)) < 1e-2
    assert all(calls[part, 1] > calls[part, 2] > calls[part, 4] for part in inputs)
    assert fake_tensorrt.errors == []


def looks_ahead():
    return Chain(Conv(4, 8, causal=False), nn.ReLU(), Conv(8, 4, causal=False))


def attends_to_the_past():
    return Chain(Conv(4, 8), CausalAttention(8, PixelNorm(8)), Conv(8, 4))


def attends_along_time():
    return Chain(Conv(4, 8), TimeAttention(8, PixelNorm(8), head_width=4, rate=1), Conv(8, 4))


@pytest.mark.parametrize("layers", [looks_ahead, attends_to_the_past, attends_along_time])
def test_long_chunks_of_a_delay_line_and_of_a_store(fake_tensorrt, tmp_path, layers):
    options = {"time_stride": 1, "rewrites": REWRITES, "dtype": "float16", "max_latent_frames": 9}
    model, path = layer_vae(tmp_path / "bundle", layers, (4, 4), **options)
    build(path, (6, 4))
    with load(path) as vae:
        assert error(vae.decode(CLIP), model.decode(CLIP.double())) < 1e-2
        assert vae.last_plan.chunk_length == 4
    assert fake_tensorrt.errors == []


def test_a_build_takes_the_chunks_that_fit_and_no_more_tiles(fake_tensorrt, tmp_path):
    options = {"time_stride": 1, "rewrites": REWRITES, "dtype": "float16"}
    model, video = layer_vae(
        tmp_path / "bundle", lambda: Chain(Conv(4, 8), PixelNorm(8), Conv(8, 4)), (4, 4), **options
    )
    fake_tensorrt.scratch_factor = 200
    needs = {}
    for length in (1, 2):
        build(video, (6, 4), max_chunk=length)
        needs[length] = bytes_to_decode(video, CLIP)
    for length, budget in needs.items():
        limits = build(video, (6, 4), memory=budget)
        assert (limits.chunk_length, limits.band) == (length, 6)
        with load(video, memory=budget) as vae:
            assert error(vae.decode(CLIP), model.decode(CLIP.double())) < 1e-2
            assert (vae.last_plan.chunk_length, vae.last_plan.tiles) == (length, 1)


def test_a_run_loads_only_the_long_engines_that_fit_and_counts_them(fake_tensorrt, video):
    build(video, FRAME)
    part, budget = Bundle(video).part("decoder"), None
    for length in (4, 2, 1):
        fake_tensorrt.loaded = 0
        with load(video, memory=budget) as vae:
            estimate = vae.estimate("decoder", FRAME)
            vae.decode(CLIP)
            plan = vae._executor.last_plan
            assert (plan.request.chunk_length, plan.device_bytes) == (length, estimate)
            assert vae._executor.backend.weight_bytes() == plan.weight_bytes
            assert vae._executor.pools["device"].peak_bytes == plan.pooled_bytes
        programs = [program for program in part.all_programs if program.input_frames <= length]
        assert fake_tensorrt.loaded == len(part.stages_of(programs))
        assert describe(video, FRAME, memory=budget)["parts"]["decoder"]["memory"]["device"] == estimate
        budget = estimate - 1


def test_warmup_compiles_the_long_programs(fake_tensorrt, video):
    build(video, FRAME)
    with load(video) as vae:
        vae.warmup(FRAME, parts="decoder")
        compiled = len(fake_tensorrt.compiled)
        vae.decode(torch.cat([CLIP, CLIP], dim=2)[:, :, :13])
    assert len(fake_tensorrt.compiled) == compiled


def test_engines_of_an_earlier_release_run_in_short_chunks(fake_tensorrt, few_layers, video):
    build(video, FRAME, max_chunk=1)
    as_an_earlier_release_wrote_it(video)
    with load(video) as vae:
        assert error(vae.decode(CLIP), few_layers.decode(CLIP)) < 1e-2 and vae.last_plan.chunk_length == 1


def test_inspect_says_what_the_engines_take(video):
    build(video, FRAME, max_batch=2, max_chunk=2)
    facts = describe(video, FRAME)
    assert "decoder: up to 2 stills or 2 latent frames at a time" in render(facts)
    assert facts["builds"][0]["command"].endswith("--max-batch 2 --max-chunk 2")


def test_the_command_takes_both_limits(video):
    assert main(["build", str(video), "--backend", RTX, "--max-size=12x8", "--max-batch=2", "--max-chunk=2"]) == 0
    (record,) = read_builds(Bundle(video), RTX)
    assert (record.limits["decoder"].stills, record.limits["decoder"].chunk_length) == (2, 2)


def test_a_long_engine_is_checked_at_load_and_kept_by_prune(video):
    build(video, FRAME)
    assert prune(video).files == 0
    (record,), part = read_builds(Bundle(video), RTX), Bundle(video).part("decoder")
    key = min(part.stages_of(part.long_programs).keys() - part.stages_of(part.programs).keys())
    (video / record.engines["decoder"][key].path).unlink()
    with pytest.raises(BackendError, match=r"cannot read .*\.engine") as raised:
        load(video)
    mend(raised)
    load(video).close()


@pytest.mark.parametrize("name", ["max_batch", "max_chunk"])
def test_a_limit_must_be_a_count(video, name):
    with pytest.raises(InputError, match=name):
        build(video, FRAME, **{name: 0})
