"""What TensorRT-RTX adds: targets, the check of an engine's header, and kernels that are compiled at run time."""

import gc
import logging
import re
import shutil

import pytest
import torch
import trt_double
from support import error, noise
from trt_support import LATENTS, RTX, decodes, load, mend, trt

import halovae
from halovae.errors import BackendError
from halovae.runtime.backends import choice
from halovae.runtime.backends.tensorrt.runtime import RtxRuntime
from halovae.runtime.planning.division import Geometry

CLIP = noise(1, 4, 4, 3, 2)  # it takes every program


def test_kernels_are_compiled_once_for_all_processes(fake_tensorrt, model, built):
    first = load(built)
    first.decode(CLIP)
    assert len(fake_tensorrt.compiled) == 3
    assert fake_tensorrt.specialization == {"EAGER"}

    # The first VAE is still open, as in a process that is killed.
    with load(built) as second:
        assert error(second.decode(CLIP), model.decode(CLIP)) < 1e-4
        second.release()
        second.decode(CLIP)
        assert (len(fake_tensorrt.compiled), fake_tensorrt.loaded) == (3, 9)
        second.decode(noise(1, 4, 1, 2, 2))
    load(built).decode(noise(1, 4, 1, 2, 2))
    assert len(fake_tensorrt.compiled) == 4
    assert fake_tensorrt.errors == []


def test_the_cache_is_written_only_when_it_grows_and_never_into_the_bundle(built, tmp_path):
    before = sorted(built.rglob("*"))
    load(built).decode(CLIP)
    (cache,) = tmp_path.glob("cache/halovae/tensorrt-rtx/*")
    written = cache.stat()
    load(built).decode(CLIP)
    assert cache.stat().st_ino == written.st_ino
    assert sorted(built.rglob("*")) == before


def test_each_gpu_has_a_cache_of_its_own(fake_tensorrt, built, tmp_path):
    load(built).decode(LATENTS)
    fake_tensorrt.gpu = fake_tensorrt.gpu._replace(model="Other")
    load(built).decode(LATENTS)
    assert len(list(tmp_path.glob("cache/halovae/tensorrt-rtx/*"))) == len(fake_tensorrt.compiled) == 2


def test_a_damaged_cache_is_made_again(fake_tensorrt, model, built, tmp_path):
    load(built).decode(LATENTS)
    (cache,) = tmp_path.glob("cache/halovae/tensorrt-rtx/*")
    cache.write_bytes(cache.read_bytes()[:-3])
    assert decodes(model, built) and decodes(model, built)
    assert len(fake_tensorrt.compiled) == 2


def test_a_cache_that_cannot_be_written_is_one_warning(fake_tensorrt, model, built, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    with load(built) as vae:
        assert error(vae.decode(CLIP), model.decode(CLIP)) < 1e-4
        vae.release()
        vae.decode(CLIP)
    assert len(fake_tensorrt.compiled) == 3
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert re.search("cannot write .*cache.*compile the kernels again", warning)


def test_release_lets_go_of_every_engine(fake_tensorrt, built):
    vae = load(built)
    vae.decode(CLIP)
    vae.release()
    engines = [item for item in gc.get_objects() if type(item) is trt_double.ICudaEngine]
    assert fake_tensorrt.loaded == 3
    assert not any(engine._fake is fake_tensorrt for engine in engines)


@pytest.mark.parametrize("portable", [False, True])
def test_the_advice_on_turing_leads_to_engines_that_run(fake_tensorrt, model, small, portable):
    halovae.build(small, backend=RTX, max_size=(32, 24), portable=portable)
    fake_tensorrt.gpu, fake_tensorrt.builder_sees_gpu = trt_double.TURING, True
    with pytest.raises(BackendError, match=r"for Ampere or later, and this is .* on Old double \(sm75\)") as raised:
        load(small)
    mend(raised)
    assert decodes(model, small)


def test_engines_are_for_the_visible_architecture_unless_portable(fake_tensorrt, model, small):
    fake_tensorrt.builder_sees_gpu = True
    halovae.build(small, backend=RTX, max_size=(32, 24))
    fake_tensorrt.gpu = fake_tensorrt.gpu._replace(model="Its sibling")
    assert decodes(model, small)
    ada, fake_tensorrt.gpu = fake_tensorrt.gpu, fake_tensorrt.gpu._replace(capability=(8, 6))
    with pytest.raises(BackendError, match="for sm89, and this is"):
        load(small)
    halovae.build(small, backend=RTX, max_size=(32, 24), portable=True)
    assert decodes(model, small)

    fake_tensorrt.gpu = ada
    backend = load(small)._executor.backend
    key = next(iter(backend.bundle.part("decoder").stages))
    build, _ = backend._find_engine(key, backend.limits("decoder", Geometry(1, 1)))
    assert build.gpu == "sm89"


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("UNSUPPORTED_CC", "use the tensorrt or triton backend"),
        ("OLD_CUDA_DRIVER", "driver is too old"),
        ("OLD_CUDA_RUNTIME", "runtime is too old"),
        ("INSUFFICIENT_GPU_MEMORY", "too little memory"),
        ("CUDA_ERROR", "CUDA does not start"),
        ("VERSION_MISMATCH", "another version; delete it and run `halovae build"),
        ("MALFORMED_ENGINE", "malformed; delete it and run `halovae build"),
    ],
)
def test_an_invalid_engine_is_refused_at_load(fake_tensorrt, built, monkeypatch, flag, advice):
    fake_tensorrt.validity = (trt.EngineValidity.INVALID, int(getattr(trt.EngineInvalidityDiagnostics, flag)))
    with pytest.raises(BackendError, match=f"refuses .*engine: .*{advice}") as raised:
        load(built)
    assert ("halovae build" in str(raised.value)) == ("halovae build" in advice)  # only where that would help
    monkeypatch.setitem(choice._FASTEST_FIRST, "cpu", (RTX, "onnxruntime"))
    assert load(built, None).backend == "onnxruntime"
    assert fake_tensorrt.loaded == 0


def test_suboptimal_engines_run_with_one_warning(fake_tensorrt, model, built, caplog):
    fake_tensorrt.validity = (trt.EngineValidity.SUBOPTIMAL, 0)
    assert decodes(model, built)
    assert caplog.text.count("slow on this GPU; run `halovae build") == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a host with no NVIDIA driver")
def test_the_real_library_gives_its_verdicts(family_bundle, tmp_path):
    path = shutil.copytree(family_bundle("flux1", whole=True, parts=("decoder",)), tmp_path / "bundle")
    halovae.build(path, backend=RTX, max_size=(8, 8))
    engine = next(path.glob("engines/*/*.engine"))
    runtime = RtxRuntime(trt, tmp_path / "cache")
    with pytest.raises(BackendError, match=r"could not accept .*driver"):
        runtime.check_engines([engine], "the command")
    engine.write_bytes(bytes(100))
    with pytest.raises(BackendError, match="malformed; delete it and run the command"):
        runtime.check_engines([engine], "the command")
