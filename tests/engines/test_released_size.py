"""SeedVR2's and FLUX's decoders at their released widths, by the figures of the real builder of TensorRT-RTX."""

import math
import re
import shutil

import pytest
from trt_support import RTX

import halovae
from benchmarks.engines import steady_chunk, total
from halovae.bundle.engine_records import Limits, read_builds
from halovae.bundle.folder import Bundle
from halovae.engines.compiler import Compiler, profile
from halovae.tools.inspect import describe

pytestmark = pytest.mark.exhaustive

GIB = 2**30
SIZE = (1080, 1920)


def stated_scratch(compiled):
    return int(re.search(r"^Total Activation Memory: (\d+) bytes$", "\n".join(compiled.log), re.MULTILINE)[1])


@pytest.fixture(scope="module")
def built_1080p(hollow, tmp_path_factory):
    """A bundle with engines for one band of 1080p, and the most scratch that the builder's log stated for any."""
    path = shutil.copytree(hollow("seedvr2", parts=("decoder",)).path, tmp_path_factory.mktemp("1080p") / "bundle")
    compile, figures = Compiler.compile, []

    def note(*args):
        compiled = compile(*args)
        figures.append(stated_scratch(compiled))
        return compiled._replace(engine=b"no test loads it, so it need not fill the disk")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("halovae.engines.compiler.visible_gpu", lambda: None)
        patch.setattr(Compiler, "compile", note)
        halovae.build(path, backend=RTX, max_size=SIZE)
    return path, max(figures)


def decoder(path, size, **options):
    return describe(path, size, **options)["parts"]["decoder"]


def test_inspect_gives_the_builders_figure(built_1080p):
    path, stated = built_1080p
    assert decoder(path, SIZE)["memory"]["scratch"] == stated


@pytest.mark.parametrize(("gib", "most_tiles"), [(8, 8), (16, 2), (24, 4)])
def test_1080p_fits_common_cards(built_1080p, gib, most_tiles):
    path, _ = built_1080p
    plan = decoder(path, SIZE, memory=gib * GIB)
    assert plan["memory"]["device"] <= gib * GIB
    assert int(plan["arrangement"].split()[0]) <= most_tiles


def test_a_small_frame_fits_on_those_engines(built_1080p):
    path, _ = built_1080p
    plan = decoder(path, (128, 96), memory=8 * GIB)
    assert plan["arrangement"] == "1 tile, all resident" and plan["memory"]["device"] < GIB


@pytest.mark.parametrize(("size", "tiles"), [(SIZE, 8), ((128, 96), 1)])
def test_the_prediction_for_a_smaller_band_is_near_the_builders_figure(built_1080p, size, tiles):
    path, _ = built_1080p
    bundle = Bundle(path)
    part, (build,) = bundle.part("decoder"), read_builds(bundle)
    rows, columns = size[0] // 8, size[1] // 8
    limits = Limits(rows, columns, band=math.ceil(rows / tiles), slice=1, batch=1)
    compiler, engines = Compiler(bundle, RTX), build.engines["decoder"]
    hungriest = [part.stages[key] for key in sorted(engines, key=lambda key: -engines[key].scratch)[:4]]
    compiled = [compiler.compile(stage, profile(bundle.manifest, part, stage, limits)) for stage in hungriest]
    predicted = decoder(path, size, tiles=tiles)["memory"]["scratch"]
    assert predicted == pytest.approx(max(map(stated_scratch, compiled)), rel=0.1)


def test_the_kernels_of_a_steady_chunk_on_two_gpus(hollow):
    counts = total(steady_chunk(hollow("seedvr2", parts=("decoder",)), "decoder", SIZE, gpus=2))
    assert 100 < counts.convolutions < counts.kernels <= 240
    assert counts.scratch_bytes <= 3.5 * GIB
    assert counts.reformats == 0


def test_long_chunks_take_fewer_kernels_for_each_frame(hollow):
    bundle = hollow("seedvr2", parts=("decoder",))
    counts = {length: total(steady_chunk(bundle, "decoder", (480, 832), gpus=1, length=length)) for length in (1, 2, 4)}
    assert counts[2].kernels / 2 < 0.65 * counts[1].kernels and counts[4].kernels / 4 < 0.35 * counts[1].kernels
    assert not any(each.reformats for each in counts.values())


def test_eight_stills_take_the_kernels_of_one_and_its_scratch_is_predicted(hollow, tmp_path):
    bundle, size = hollow("flux", parts=("decoder",)), (512, 512)
    one, eight = (total(steady_chunk(bundle, "decoder", size, gpus=1, stills=stills)) for stills in (1, 8))
    assert eight.kernels <= one.kernels and eight.reformats == 0

    path = shutil.copytree(bundle.path, tmp_path / "bundle")
    halovae.build(path, backend=RTX, max_size=size, portable=True)
    assert read_builds(Bundle(path))[0].limits["decoder"].stills == 8
    assert decoder(path, size)["memory"]["scratch"] == pytest.approx(one.scratch_bytes, rel=0.05)
