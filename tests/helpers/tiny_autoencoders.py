"""The authors' results for TAEHV and TAEF2, which diffusers does not have, and the weights that they were made with."""

import functools
import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support import DATA

TAEHV = ("taew2_1", "taew2_2")
# A folder with taef2_encoder.pth and taef2_decoder.pth, from github.com/madebyollin/taesd.
TAEF2 = Path(os.environ.get("HALOVAE_TAEF2", DATA.parents[2] / "shared/trained"))

needs_taef2 = pytest.mark.skipif(not TAEF2.is_dir(), reason="HALOVAE_TAEF2 names no folder with TAEF2's weights")


@functools.cache
def taehv_tensors(name):
    """Draws the weights as they were drawn for the golden file, whose metadata lists their keys and shapes."""
    with safe_open(DATA / "taehv_io.safetensors", "pt") as file:
        shapes = json.loads(file.metadata()[name])
    random, tensors = np.random.RandomState(0), {}
    for key, shape in shapes.items():
        scale = 0.1 if len(shape) == 1 else math.prod(shape[1:]) ** -0.5
        tensors[key] = torch.from_numpy(random.standard_normal(shape) * scale).float()
    tensors["decoder.22.bias"] += 0.5
    return tensors


def golden(name, part):
    """Returns a part's input and result. The files have colours in [0, 1], and TAEHV's has time before channels."""
    if name == "taef2":
        known = load_file(DATA / "taef2_io.safetensors")
        colours, encoded, latents, decoded = known["picture"] / 255, known["latent"], known["latent"], known["decoded"]
    else:
        known = load_file(DATA / "taehv_io.safetensors")
        keys = [f"{name}.{key}" for key in ("video", "encoded", "latent", "decoded")]
        colours, encoded, latents, decoded = (known[key].float().transpose(1, 2) for key in keys)
    return (2 * colours - 1, encoded) if part == "encoder" else (latents, 2 * decoded - 1)
