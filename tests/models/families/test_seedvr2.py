"""The eager model computes what the reference implementation does."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import DATA, error, noise

from halovae.models.families.seedvr2 import SeedVR2, SeedVR2Config


def test_matches_golden_outputs(model):
    golden = load_file(DATA / "seedvr2_tiny_io.safetensors")
    assert error(model.encode(golden["video"].float()), golden["moments"]) < 1e-5
    assert error(model.decode(golden["latent"].float()), golden["decoded"]) < 1e-5


def test_full_size_keys_and_shapes():
    with torch.device("meta"):
        shapes = {key: list(tensor.shape) for key, tensor in SeedVR2(SeedVR2Config()).state_dict().items()}
    assert shapes == json.loads((DATA / "seedvr2_keys.json").read_text())


@pytest.mark.parametrize(
    ("part", "x", "lengths"),
    [("encoder", noise(1, 3, 17, 16, 24), [5, 4, 8]), ("decoder", noise(1, 4, 5, 2, 3), [1, 1, 3])],
)
def test_chunks_with_explicit_state_equal_the_whole_clip(model, part, x, lengths):
    state, results = None, []
    for chunk in x.split(lengths, dim=2):
        result, state = model.run_chunk(part, chunk, state)
        results.append(result)
    assert error(torch.cat(results, dim=2), model.run(part, x)) < 1e-5


def test_a_steady_chunk_traces_with_torch_export(model):
    first, second = noise(1, 4, 2, 2, 3).split(1, dim=2)
    _, state = model.decoder(first)
    traced = torch.export.export(model.decoder, (second, state)).module()
    assert error(traced(second, state)[0], model.decode(torch.cat([first, second], dim=2))[:, :, 1:]) < 1e-5
