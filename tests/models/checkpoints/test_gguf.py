"""GGUF files load as the tensors that the `gguf` package's writer was given."""

import json
import sys

import gguf
import numpy as np
import pytest
import torch
from families import assert_same_output, reference
from gguf import GGMLQuantizationType as Type
from support import noise

from halovae.errors import CheckpointError, HalovaeError, InputError
from halovae.io.latents.reader import open_latents
from halovae.models import load_model
from halovae.models.checkpoints.readers import read_checkpoint


def write_gguf(path, tensors, types=None, fields=None, order=gguf.GGUFEndian.LITTLE):
    """`types` has the type of each tensor that is not to stay in its own."""
    writer = gguf.GGUFWriter(path, "vae", endianess=order)
    for key, value in (fields or {}).items():
        (writer.add_string if isinstance(value, str) else writer.add_array)(key, value)
    for key, tensor in tensors.items():
        kind = (types or {}).get(key)
        writer.add_tensor(key, tensor.numpy() if kind is None else gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("order", gguf.GGUFEndian)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_floats_keep_their_values_and_their_type(tmp_path, dtype, order):
    tensor = noise(4, 3, 1, 2, 5).to(dtype)
    found = read_checkpoint(write_gguf(tmp_path / "any.name", {"a": tensor}, order=order)).tensors["a"]
    assert found.dtype == dtype and torch.equal(found, tensor)


def test_bfloat16_and_a_shape_that_comfyuis_converter_has_changed(tmp_path):
    tensor = noise(8, 4, 2, 4).bfloat16()
    fields = {"comfy.gguf.orig_shape.a": list(tensor.shape)}
    path = write_gguf(tmp_path / "vae.gguf", {"a": tensor.float().view(1, 256)}, {"a": Type.BF16}, fields)
    found = read_checkpoint(path).tensors["a"]
    assert found.dtype == torch.bfloat16 and torch.equal(found, tensor)


def test_a_quantised_tensor_that_is_no_weight_has_its_values(tmp_path):
    table = noise(2, 32)
    path = write_gguf(tmp_path / "vae.gguf", {"latents_mean": table}, {"latents_mean": Type.Q8_0})
    assert np.allclose(read_checkpoint(path).tensors["latents_mean"], table, atol=table.abs().max() / 127)


@pytest.mark.parametrize("name", ["flux1", "wan2.1"])
def test_a_vae_in_a_folder_beside_a_quantised_model(tmp_path, name):
    module = reference(name)
    tensors = {f"vae.{key}": tensor for key, tensor in module.state_dict().items()} | {"dit.weight": noise(4, 32)}
    write_gguf(tmp_path / "all.gguf", tensors, {"dit.weight": Type.Q4_0}, {"config": json.dumps(dict(module.config))})
    model = load_model(tmp_path)
    assert model.traits == load_model(module).traits
    assert_same_output(module, model)


def test_a_quantised_vae_is_refused(tmp_path):
    key = "decoder.mid_block.attentions.0.to_q.weight"
    tensors = reference("flux1").state_dict()
    fields = {f"comfy.gguf.orig_shape.{key}": list(tensors[key].shape)}
    path = write_gguf(tmp_path / "vae.gguf", tensors | {key: tensors[key].view(-1, 32)}, {key: Type.Q8_0}, fields)
    with pytest.raises(CheckpointError, match=r"is quantised \(decoder.*to_q"):
        load_model(path)


@pytest.mark.parametrize("kept_bytes", [6, 40, -100])
def test_a_file_that_is_cut_short(tmp_path, kept_bytes):
    path = write_gguf(tmp_path / "vae.gguf", {"a": noise(8, 8)})
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(CheckpointError, match="is damaged"):
        read_checkpoint(path)


def test_without_the_package(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "vae.gguf", {"a": noise(2)})
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(HalovaeError, match=r"needs the package gguf.*\[export\]"):
        read_checkpoint(path)


def test_it_is_no_latent_file(tmp_path):
    with pytest.raises(InputError, match="is a GGUF file"):
        open_latents(write_gguf(tmp_path / "vae.gguf", {"latents": noise(1, 4, 2, 2)}))
