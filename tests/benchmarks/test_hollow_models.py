"""The hollow models are the released architectures."""

import pytest
import torch

from benchmarks.hollow import hollow_model
from benchmarks.released import released_module


@pytest.mark.parametrize("name", ["wan2.1", "wan2.2", "flux", "h3", "ltx2.3", "hunyuan1.5", "hunyuan1.0", "cogvideox"])
def test_they_have_as_many_parameters_as_diffusers_models(name):
    with torch.device("meta"):
        released = released_module(name)
    assert sum(p.numel() for p in hollow_model(name).parameters()) == released.num_parameters()
