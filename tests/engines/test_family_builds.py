"""TensorRT-RTX accepts every stage of every family. Qwen-Image and the other KL VAEs have these same graphs."""

import shutil

import pytest
from support import slow

import halovae
from halovae.bundle.engine_records import read_builds
from halovae.bundle.folder import Bundle

FLOAT16 = ["wan2.2", "h3", "taesd", "taew2_2", "hunyuan1.5"]
BFLOAT16 = ["flux2", "qwen-image2.1", "ltx0.9.5"]  # that LTX has all the layers of the others, and a timestep


@pytest.mark.parametrize(
    ("name", "dtype"),
    [slow("wan2.1", "float16"), *((name, "float16") for name in FLOAT16), *((name, "bfloat16") for name in BFLOAT16)],
)
def test_every_stage_builds(family_bundle, tmp_path, name, dtype):
    bundle = Bundle(shutil.copytree(family_bundle(name, dtype), tmp_path / "bundle"))
    halovae.build(bundle.path, backend="tensorrt-rtx", max_size=(288, 320), gpus=2)
    (build,) = read_builds(bundle, "tensorrt-rtx")
    for part_name, engines in build.engines.items():
        part = bundle.part(part_name)
        assert engines.keys() == part.stages_of(part.programs).keys()
        assert all((bundle.path / engine.path).stat().st_size > 1000 for engine in engines.values())
