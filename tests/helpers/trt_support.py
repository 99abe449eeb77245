"""What the tests that run engines on the double of TensorRT share."""

import re
import shlex
import sys

import pytest
from support import error, noise

import halovae
from halovae.cli import main

trt = pytest.importorskip("tensorrt_rtx")  # without it, every test file that imports this one is skipped

RTX = "tensorrt-rtx"
LATENTS = noise(1, 4, 1, 3, 2)


def load(path, backend=RTX, **options):
    return halovae.load(path, backend=backend, device="cpu", **options)


def mend(raised):
    """Runs the command that an error names."""
    assert main(shlex.split(re.search("`halovae (.*)`", str(raised.value))[1])) == 0


def pretend_regular_tensorrt(fake_tensorrt, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(trt, "__version__", "11.1.0")
    fake_tensorrt.builder_sees_gpu = True


def decodes(model, path, latents=LATENTS):
    with load(path) as vae:
        return error(vae.decode(latents), model.decode(latents)) < 1e-4
