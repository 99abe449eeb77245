"""The hollow models are the released architectures."""

import runpy
from pathlib import Path

import diffusers
import pytest
import torch

from benchmarks.hollow import hollow_model

DIFFUSERS = runpy.run_path(str(Path(__file__).parents[2] / "scripts/seeded.py"))["_DIFFUSERS"]


@pytest.mark.parametrize("name", ["wan2.1", "wan2.2", "flux", "h3", "ltx2.3", "hunyuan1.5"])
def test_they_have_as_many_parameters_as_diffusers_models(name):
    kind, config = DIFFUSERS[name]
    with torch.device("meta"):
        released = getattr(diffusers, kind)(**config)
    assert sum(p.numel() for p in hollow_model(name).parameters()) == released.num_parameters()
