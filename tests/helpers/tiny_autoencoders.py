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
# Narrow models of TAEHV's other forms, with the latents that they decode in the golden file.
FORMS = {
    "taeh3": (1, 24, 12, 3, 2),
    "taeltx2_3_wide": (1, 128, 3, 3, 2),
    "taew2_2_super": (1, 48, 5, 9, 2),
    "flashvsr": (1, 16, 4, 3, 2),
    "taecvx": (1, 16, 4, 3, 2),
}
# A folder with taef2_encoder.pth and taef2_decoder.pth, from github.com/madebyollin/taesd.
TAEF2 = Path(os.environ.get("HALOVAE_TAEF2", DATA.parents[2] / "shared/trained"))

needs_taef2 = pytest.mark.skipif(not TAEF2.is_dir(), reason="HALOVAE_TAEF2 names no folder with TAEF2's weights")


@functools.cache
def taehv_tensors(name):
    """Draws the weights as they were drawn for the golden file, whose metadata lists their keys and shapes."""
    with safe_open(DATA / ("taehv_forms_io.safetensors" if name in FORMS else "taehv_io.safetensors"), "pt") as file:
        shapes = json.loads(file.metadata()[name])
    random, tensors = np.random.RandomState(0), {}
    for key, shape in shapes.items():
        scale = 0.1 if len(shape) == 1 else math.prod(shape[1:]) ** -0.5
        tensors[key] = torch.from_numpy(random.standard_normal(shape) * scale).float()
    tensors["decoder.26.bias" if name == "flashvsr" else "decoder.22.bias"] += 0.5
    return tensors


def drawn_latents(name):
    return torch.from_numpy(np.random.RandomState(1).standard_normal(FORMS[name])).float()


def drawn_video(frames, height, width):
    return (
        torch.from_numpy(np.random.RandomState(2).standard_normal((1, 3, frames, height, width))).float() / 2
    ).clamp(-1, 1)


def result_of_form(key):
    """Returns an author's result as (B, C, T, H, W). Pixels are in [-1, 1], and only those of `thinned` are kept."""
    return load_file(DATA / "taehv_forms_io.safetensors")[key]


def thinned(pixels):
    """Returns every fifth row and column, which fall on all places within a patch and a band."""
    return pixels[..., ::5, ::5]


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
