import functools
import gc
import os
import shutil

import pytest
import torch
from gpu_skips import NOT_APPLICABLE
from hypothesis import HealthCheck, settings
from quick_interpreter import skip_idle_work
from slow_cases import is_slow
from support import TINY, Ranks

import halovae
from benchmarks.hollow import hollow_bundle
from halovae.bundle.traits import PARTS
from halovae.models import load_model
from scripts.gpu_backends import why_not_applicable

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
skip_idle_work()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    if is_slow(item):
        item.add_marker(pytest.mark.exhaustive)


def pytest_collection_modifyitems(items):
    """Skips the GPU tests if there is no GPU, and those whose `backend` or `dtype` this GPU cannot run."""
    for item in items:
        if not item.get_closest_marker("gpu"):
            continue
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        elif reason := why_not_applicable(parameters.get("backend"), parameters.get("dtype")):
            item.add_marker(pytest.mark.skip(reason=NOT_APPLICABLE + reason))


def pytest_collection_finish():
    """Makes the garbage collector rarer and quicker. Exports make millions of objects, which keep it busy."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings would report their objects as leaks


@pytest.fixture(scope="session")
def model():
    return load_model(TINY).float()


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """The tiny SeedVR2 exported with some options, once for each set. Tests must not change these bundles."""

    @functools.cache
    def export(dtype="float32", **options):
        return halovae.export(TINY, tmp_path_factory.mktemp("bundle"), dtype=dtype, **options)

    return export


@pytest.fixture(scope="session")
def bundle(exported):
    return exported()


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    with Ranks(3, tmp_path_factory.mktemp("ranks")) as started:
        yield started


@pytest.fixture(scope="session")
def family_bundle(tmp_path_factory):
    """A bundle of a model that `families.checkpoint` knows, exported once."""
    from families import checkpoint

    @functools.cache
    def export(name, dtype="float32", **options):
        folder = tmp_path_factory.mktemp(name)
        return halovae.export(checkpoint(name, folder / "vae"), folder / "bundle", dtype=dtype, **options)

    return export


@pytest.fixture
def shared_cache(tmp_path_factory, monkeypatch):
    """Has all tests keep the bundles of accelerated VAEs in one folder, so that each is exported once."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def hollow(tmp_path_factory):
    """A Bundle of a released architecture with zeros for weights, exported once."""

    @functools.cache
    def export(name, dtype="float16", parts=PARTS):
        return hollow_bundle(name, dtype, tmp_path_factory.mktemp("hollow"), parts)

    return export


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_device(request):
    """Where Triton's kernels run. One process has either its interpreter or its compiler."""
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter, which is off where there is a GPU")
    return torch.device("cpu") if request.param == "cpu" else torch.device("cuda", 0)


@pytest.fixture
def fake_tensorrt(monkeypatch, tmp_path):
    """The double of TensorRT's runtime, in place of the real one."""
    return pytest.importorskip("trt_double").install(monkeypatch, tmp_path / "cache")


@pytest.fixture
def small(fake_tensorrt, exported, tmp_path):
    """A bundle of few stages, with no engines yet."""
    return shutil.copytree(exported(whole=True, parts=("decoder",)), tmp_path / "a bundle")


@pytest.fixture
def built(small):
    """That bundle, with the double's engines."""
    halovae.build(small, backend="tensorrt-rtx", max_size=(32, 24), memory="1GiB")
    return small
