"""TensorRT-RTX accepts every stage of every family. Qwen-Image and the other KL VAEs have these same graphs."""

import shutil

import pytest
from families import ONE_OF_EACH_FAMILY
from support import slow

import halovae
from halovae.bundle.engine_records import Limits, read_builds
from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import read_inlined
from halovae.engines.compiler import Compiler, profile

FLOAT16 = ["wan2.1", "wan2.2", "h3", "taesd", "taew2_2", "hunyuan1.5"]
BFLOAT16 = ["flux2", "qwen-image2.1", "ltx0.9.5"]  # that LTX has all the layers of the others, and a timestep


def operators_of(bundle, stage):
    """Each comes with the names of its attributes, and with those that are text, such as a padding's mode."""
    operators = set()
    for node in read_inlined(bundle.graph(stage)).graph:
        attributes = {(name, isinstance(each.value, str) and each.value) for name, each in node.attributes.items()}
        operators.add((node.op_type, frozenset(attributes)))
    return operators


def test_each_stage_with_an_operator_that_no_earlier_one_has(exported, family_bundle):
    seen, built = set(), 0
    for path in [exported("float16"), *(family_bundle(name, "bfloat16") for name in ONE_OF_EACH_FAMILY)]:
        bundle = Bundle(path)
        compiler = Compiler(bundle, "tensorrt-rtx")
        for part in bundle.manifest.parts.values():
            for stage in part.stages_of(part.programs[-1:]).values():
                if operators := operators_of(bundle, stage) - seen:
                    seen |= operators
                    limits = Limits(full=16, across=16, band=8 if part.banded else 16, slice=8, batch=1)
                    assert len(compiler.compile(stage, profile(bundle.manifest, part, stage, limits)).engine) > 1000
                    built += 1
    assert built > len(ONE_OF_EACH_FAMILY)


@pytest.mark.parametrize(("name", "whole"), [("flux1", False), slow("flux1", True), slow("qwen-image", False)])
def test_engines_for_a_batch_of_8_build(family_bundle, tmp_path, monkeypatch, name, whole):
    path = shutil.copytree(family_bundle(name, "float16", parts=("decoder",), whole=whole), tmp_path / "bundle")
    compile, items = Compiler.compile, set()

    def note(compiler, stage, shapes):
        items.update(shape.most[0] for shape in shapes.values())
        return compile(compiler, stage, shapes)

    monkeypatch.setattr(Compiler, "compile", note)
    halovae.build(path, backend="tensorrt-rtx", max_size=(64, 48))
    (build,) = read_builds(Bundle(path), "tensorrt-rtx")
    assert build.limits["decoder"].stills == 8 and 8 in items
    assert {(path / engine.path).read_bytes()[:4] for engine in build.engines["decoder"].values()} == {b"vtrt"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["hunyuan1.0", "cogvideox"])
def test_the_stages_of_a_full_segment_build(family_bundle, name):
    """The programs for other lengths have the same layers, and all of them would take minutes."""
    bundle = Bundle(family_bundle(name, "float16"))
    compiler, limits = Compiler(bundle, "tensorrt-rtx"), Limits(full=36, across=40, band=18, slice=9, batch=1)
    for part in bundle.manifest.parts.values():
        for stage in part.stages_of(part.programs[-1:]).values():
            assert len(compiler.compile(stage, profile(bundle.manifest, part, stage, limits)).engine) > 1000


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "float16") for name in FLOAT16), *((name, "bfloat16") for name in BFLOAT16)]
)
def test_every_stage_builds(family_bundle, tmp_path, name, dtype):
    bundle = Bundle(shutil.copytree(family_bundle(name, dtype), tmp_path / "bundle"))
    halovae.build(bundle.path, backend="tensorrt-rtx", max_size=(288, 320), gpus=2)
    (build,) = read_builds(bundle, "tensorrt-rtx")
    for part_name, engines in build.engines.items():
        part = bundle.part(part_name)
        assert engines.keys() == build.limits[part_name].stages(part).keys()
        assert all((bundle.path / engine.path).stat().st_size > 1000 for engine in engines.values())
