"""Engines take the scratch of the band that is planned, and are built to fit the budget."""

import json
import shutil

import pytest
import trt_double
from support import error, noise, plan_for
from trt_support import LATENTS, RTX, decodes, load, mend

import halovae
from halovae.bundle.engine_records import read_builds
from halovae.bundle.folder import Bundle, digest
from halovae.errors import MemoryLimitError
from halovae.runtime.planning.planner import Planner
from halovae.tools.inspect import describe

SIZE = (128, 64)
CLIP = noise(1, 4, 3, 16, 8)


@pytest.fixture
def hungry(fake_tensorrt, exported, tmp_path):
    """A bundle whose engines will need far more scratch than the first plan of a build guesses."""
    fake_tensorrt.scratch_factor = 200
    return shutil.copytree(exported(parts=("decoder",)), tmp_path / "bundle")


def the_build(path):
    (build,) = read_builds(Bundle(path), RTX)
    return build


def most_scratch(path):
    return max(engine.scratch for engine in the_build(path).engines["decoder"].values())


def test_a_small_frame_takes_little_of_the_scratch(fake_tensorrt, model, hungry):
    halovae.build(hungry, backend=RTX, max_size=SIZE)
    with load(hungry, memory=most_scratch(hungry) // 4) as vae:
        assert error(vae.decode(LATENTS), model.decode(LATENTS)) < 1e-4
        assert vae.last_plan.tiles == 1
    (scratch,) = fake_tensorrt.scratches
    assert scratch.nbytes < most_scratch(hungry) / 16
    assert fake_tensorrt.errors == []


def test_more_tiles_take_less_scratch(fake_tensorrt, model, hungry):
    halovae.build(hungry, backend=RTX, max_size=SIZE)
    budget = most_scratch(hungry)
    with load(hungry, memory=budget) as vae:
        assert error(vae.decode(CLIP), model.decode(CLIP)) < 1e-4
        assert vae.last_plan.tiles == 2
        assert vae._executor.pools["device"].peak_bytes <= budget


def test_a_shorter_band_may_need_more(fake_tensorrt, model, hungry, monkeypatch):
    def scratch_for(plan, input_shapes):
        return 2**20 if any(len(shape) == 4 and shape[2] == 8 for shape in input_shapes) else 2**10

    halovae.build(hungry, backend=RTX, max_size=SIZE)
    monkeypatch.setattr(trt_double, "_scratch_for", scratch_for)
    with load(hungry, tiles=2) as vae:  # bands of 1 and 2 lines
        assert error(vae.decode(LATENTS), model.decode(LATENTS)) < 1e-4


def test_engines_that_do_not_shrink_name_the_build_that_fits(fake_tensorrt, model, hungry):
    fake_tensorrt.scratch_shrinks = False
    small_clip = noise(1, 4, 3, 2, 2)
    halovae.build(hungry, backend=RTX, max_size=SIZE)
    budget = most_scratch(hungry) * 3 // 4
    with pytest.raises(MemoryLimitError, match=r"is scratch: .*`halovae build .* --max-size 128x64 --memory") as raised:
        load(hungry, memory=budget).decode(small_clip)
    assert "smaller frame" not in str(raised.value)
    mend(raised)
    with load(hungry, memory=budget) as vae:
        for latents in (small_clip, CLIP):
            assert error(vae.decode(latents), model.decode(latents)) < 1e-4


@pytest.mark.exhaustive
def test_a_smaller_frame_is_advised_where_it_would_help(fake_tensorrt, hungry):
    fake_tensorrt.scratch_shrinks = False
    halovae.build(hungry, backend=RTX, max_size=SIZE)
    small_clip = noise(1, 4, 3, 1, 1)
    with load(hungry) as vae:
        vae.decode(small_clip)
        budget = vae.last_plan.device_bytes
    with pytest.raises(MemoryLimitError, match=r"`halovae build .* --memory .* smaller frame"):
        load(hungry, memory=budget).decode(CLIP)


@pytest.mark.exhaustive
def test_no_build_is_advised_where_none_would_help(hungry):
    halovae.build(hungry, backend=RTX, max_size=SIZE)
    with pytest.raises(MemoryLimitError, match="smaller frame") as raised:
        load(hungry, memory="1KiB").decode(CLIP)
    assert "halovae build" not in str(raised.value)


def test_a_build_corrects_its_guess_early_and_resumes(fake_tensorrt, hungry):
    budget = plan_for(Bundle(hungry).manifest, "decoder", SIZE).device_bytes * 2  # plenty, by the manifest
    halovae.build(hungry, backend=RTX, max_size=SIZE, memory=budget)
    build, count = the_build(hungry), len(fake_tensorrt.built)
    assert build.limits["decoder"].band < 16 and most_scratch(hungry) < budget
    assert len(build.engines["decoder"]) < count < 1.25 * len(build.engines["decoder"])

    halovae.build(hungry, backend=RTX, max_size=SIZE, memory=budget)
    assert (the_build(hungry), len(fake_tensorrt.built)) == (build, count)


def test_a_budget_that_nothing_fits_is_refused_before_any_engine(fake_tensorrt, hungry):
    budget = plan_for(Bundle(hungry).manifest, "decoder", (8, 8)).device_bytes
    with pytest.raises(MemoryLimitError, match="at 16x2048 needs at least"):
        halovae.build(hungry, backend=RTX, max_size=[(8, 8), (16, 2048)], memory=budget)
    assert fake_tensorrt.built == []


def test_the_default_budget_is_the_visible_gpus(fake_tensorrt, hungry):
    halovae.build(hungry, backend=RTX, max_size=SIZE)
    assert the_build(hungry).limits["decoder"].band == 16
    memory = most_scratch(hungry)
    shutil.rmtree(hungry / "engines")

    fake_tensorrt.gpu, fake_tensorrt.builder_sees_gpu = fake_tensorrt.gpu._replace(memory=memory), True
    halovae.build(hungry, backend=RTX, max_size=SIZE)
    assert the_build(hungry).limits["decoder"].band < 16
    assert "--memory" not in the_build(hungry).command(Bundle(hungry))  # another GPU has its own default
    halovae.build(hungry, backend=RTX, max_size=SIZE, memory="1GiB")
    assert the_build(hungry).limits["decoder"].band == 16


def test_an_estimate_loads_no_engine(fake_tensorrt, hungry):
    halovae.build(hungry, backend=RTX, max_size=SIZE)
    with load(hungry) as vae:
        estimate = vae.estimate("decoder", SIZE)
        assert fake_tensorrt.loaded == 0
        vae.decode(CLIP)
        assert estimate == vae.last_plan.device_bytes


def test_engines_are_loaded_before_planning_and_never_by_it(fake_tensorrt, built, monkeypatch):
    choose, loaded = Planner.choose, []

    def counting_choose(*arguments):
        loaded.append(fake_tensorrt.loaded)
        return choose(*arguments)

    monkeypatch.setattr(Planner, "choose", counting_choose)
    with load(built) as vae:
        vae.decode(LATENTS)
        assert loaded == [fake_tensorrt.loaded] and loaded[0] > 0


def test_a_repeated_estimate_makes_no_new_plan(built):
    with load(built) as vae:
        assert vae.estimate("decoder", (32, 24)) == vae.estimate("decoder", (32, 24))
        assert vae._executor.planner._plans_of.cache_info().misses == 1


def test_a_build_of_an_earlier_release_runs_and_is_inspected(model, built):
    (path,) = built.glob("engines/*/*.json")
    record = json.loads(path.read_text())
    for name in ("digest", "workspace", "optimization_level", "portable", "axis"):
        del record[name]
    for engine in record["engines"]["decoder"].values():
        del engine["scratch"]
    path.write_text(json.dumps({**record, "digest": digest(record)}))
    assert decodes(model, built)
    assert "does not record its scratch" in describe(built, (32, 24))["counted_for"]


def test_a_batch_of_tiles_keeps_within_the_engines(fake_tensorrt, family_bundle, tmp_path):
    path = shutil.copytree(family_bundle("h3"), tmp_path / "bundle")
    halovae.build(path, backend=RTX, max_size=(256, 256))  # one tile
    assert the_build(path).limits["encoder"].batch == 1
    pixels = noise(1, 3, 1, 256, 288)
    with load(path) as vae, load(path, "onnxruntime") as reference:
        assert vae.estimate("encoder", (256, 288)) > 0
        assert error(vae.encode(pixels).moments, reference.encode(pixels).moments) < 1e-4
