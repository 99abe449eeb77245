import functools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import TINY, Ranks

import halovae
from halovae.models import load_model

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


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
    """A bundle of one of families.CONFIGS, exported once from the folder that diffusers saves."""
    from families import reference

    @functools.cache
    def export(name, dtype="float32", **options):
        folder = tmp_path_factory.mktemp(name)
        reference(name).save_pretrained(folder / "vae")
        return halovae.export(folder / "vae", folder / "bundle", dtype=dtype, **options)

    return export


@pytest.fixture
def gpu(monkeypatch):
    """The double of TensorRT's runtime, in place of the real one."""
    return pytest.importorskip("trt_double").install(monkeypatch)
