import gc
import os
import shutil
import signal

import pytest
import torch
from bundle_cache import BundleCache
from cuda_double import simulated_cuda
from gpu_skips import NOT_APPLICABLE
from gpus import RealGpus, SimulatedGpus
from kernel_runners import compiled_on_the_cpu, forget_compiled_kernels, interpreting
from layer_bundles import small_model, write_model
from real_ranks import Ranks
from support import TINY

import halovae
from benchmarks.gpu_backends import why_not_applicable
from benchmarks.hollow import hollow_bundle
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PARTS
from halovae.exporters.rewrites.table import REWRITES
from halovae.models import load_model


def pytest_addoption(parser):
    parser.addoption("--ptx", action="store_true", help="run the kernels' tests through the PTX executor alone")


def pytest_collection_modifyitems(items):
    """Skips the GPU tests if there is no GPU, and those whose `backend` or `dtype` this GPU cannot run."""
    for item in items:
        if not item.get_closest_marker("gpu"):
            continue
        parameters = _parameters_of(item)
        if not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        elif reason := why_not_applicable(parameters.get("backend"), parameters.get("dtype")):
            item.add_marker(pytest.mark.skip(reason=NOT_APPLICABLE + reason))


def _parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def pytest_collection_finish():
    """Makes the garbage collector rarer and quicker. Exports make millions of objects, which keep it busy."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings would report their objects as leaks


# What all workers share


@pytest.fixture(scope="session", autouse=True)
def run_folder(tmp_path_factory):
    """Triton's kernels go there too, unless TRITON_CACHE_DIR keeps them from one run to the next."""
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "kernels"))
    return folder


@pytest.fixture(scope="session")
def bundle_cache(run_folder):
    return BundleCache(run_folder / "bundles")


@pytest.fixture
def shared_cache(run_folder, monkeypatch):
    """Has all tests keep the bundles of accelerated VAEs in one folder, so that each is exported once."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(run_folder / "cache"))


@pytest.fixture
def ctrl_c_raises():
    """Has SIGINT raise KeyboardInterrupt even in a shell's background job, which ignores that signal."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


# Models and their bundles


@pytest.fixture(scope="session")
def model():
    return load_model(TINY).float()


@pytest.fixture(scope="session")
def exported(bundle_cache):
    """The tiny SeedVR2, exported with some options."""

    def get(dtype="float32", **options):
        key = ("seedvr2", dtype, sorted(options.items()))
        return bundle_cache.get(key, lambda folder: halovae.export(TINY, folder, dtype=dtype, **options))

    return get


@pytest.fixture(scope="session")
def bundle(exported):
    return exported()


@pytest.fixture(scope="session")
def family_bundle(bundle_cache):
    """A bundle of a model that `families.checkpoint` knows."""
    from families import checkpoint

    def get(name, dtype="float32", **options):
        def export(folder):
            halovae.export(checkpoint(name, folder.parent / "vae"), folder, dtype=dtype, **options)

        return bundle_cache.get((name, dtype, sorted(options.items())), export)

    return get


@pytest.fixture(scope="session")
def converted(bundle_cache):
    """A bundle of one of `without_family.MAKERS`, from its folder if it is diffusers'."""
    import without_family

    def get(name, dtype="float32"):
        def export(folder):
            source = without_family.module(name)
            if hasattr(source, "save_pretrained"):
                source.save_pretrained(folder.parent / "vae")
                source = folder.parent / "vae"
            halovae.export(source, folder, dtype=dtype)

        return bundle_cache.get(("without family", name, dtype), export)

    return get


@pytest.fixture(scope="session")
def hollow(bundle_cache):
    """A Bundle of a released architecture with zeros for weights."""

    def get(name, dtype="float16", parts=PARTS):
        key = ("hollow", name, dtype, parts)
        return Bundle(bundle_cache.get(key, lambda folder: hollow_bundle(name, dtype, folder, parts)))

    return get


@pytest.fixture(scope="session")
def few_layers():
    """A video VAE of a few layers, for tests in which the model does not matter."""
    return small_model()


@pytest.fixture(scope="session")
def few_layers_bundle(bundle_cache):
    def get(dtype="float32"):
        key = ("few layers", dtype)
        return bundle_cache.get(key, lambda folder: write_model(small_model(), folder, dtype, REWRITES))

    return get


# Where things run


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    with Ranks(3, tmp_path_factory.mktemp("ranks")) as started:
        yield started


@pytest.fixture
def cuda():
    """The stand-in for CUDA, as its Machine."""
    with simulated_cuda() as machine:
        yield machine


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, tmp_path):
    """Runs a test on the stand-in for CUDA, and on a real GPU."""
    if request.param == "real":
        yield RealGpus(tmp_path)
        return
    ranks = request.getfixturevalue("ranks")  # first, so that they do not start as children of the stand-in
    with simulated_cuda():
        yield SimulatedGpus(ranks)


@pytest.fixture
def no_kernels_yet(monkeypatch, tmp_path):
    """Gives Triton empty caches, in memory and on disk."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "kernels"))
    forget_compiled_kernels()
    yield
    forget_compiled_kernels()  # the executor would look for their PTX in the next test's folder
    assert list((tmp_path / "kernels").glob("*/prologue_kernel.cubin"))


@pytest.fixture
def interpreter():
    with interpreting():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_device(request):
    """Where Triton's kernels run. The interpreter does not round to bfloat16 as a GPU does, so that runs as PTX."""
    if request.param == "cuda":
        yield torch.device("cuda", 0)
        return
    is_compiled = request.config.getoption("ptx") or request.node.get_closest_marker("ptx")
    is_bfloat16 = _parameters_of(request.node).get("dtype") == "bfloat16"
    blocks_of_a_gpu = request.node.get_closest_marker("blocks_of_a_gpu") is not None
    with compiled_on_the_cpu() if is_compiled or is_bfloat16 else interpreting(blocks_of_a_gpu):
        yield torch.device("cpu")


# TensorRT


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
