"""The tiny autoencoders against their authors' results. test_families.py has the one that diffusers has too."""

import pytest
import torch
from families import assert_same_output, load_tensors, reference
from original_names import original_taesd
from PIL import Image
from safetensors.torch import load_file, save_file
from support import DATA, error, noise, quick_vae, run_on_rank, slow
from tiny_autoencoders import TAEF2, TAEHV, golden, needs_taef2, taehv_tensors

import halovae
from halovae.errors import CheckpointError
from halovae.models import load_model
from halovae.models.families.taesd import TAESD, TAESDConfig

PARTS = ["encoder", "decoder"]


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("name", [*TAEHV, pytest.param("taef2", marks=needs_taef2)])
@pytest.mark.parametrize(("count", "tiles"), [(2, 1), slow(1, 1), slow(1, 3)])
def test_the_authors_results(family_bundle, ranks, name, part, count, tiles):
    x, wanted = golden(name, part)
    lengths = None if name == "taef2" else {"encoder": [2, 5, 2], "decoder": [1, 2]}[part]
    cuts = lengths if count * tiles > 1 else None
    for result in ranks.run(count, run_on_rank, family_bundle(name), part, x, cuts, tiles=tiles):
        assert error(result, wanted) < 1e-4


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("name", TAEHV)
def test_the_eager_taehv(tmp_path, name, part):
    x, wanted = golden(name, part)
    model = load_tensors(tmp_path, taehv_tensors(name))
    assert error(model.run(part, x), wanted) < 1e-5
    assert model.runs_in_chunks(part) and error(model.run_in_chunks(part, x), wanted) < 1e-5


def test_taehv_keeps_the_last_rows_of_a_layer_that_makes_too_many_frames(tmp_path):
    tensors = dict(taehv_tensors("taew2_1"))
    wanted = load_tensors(tmp_path, tensors).fingerprint()
    weight = tensors["decoder.7.conv.weight"]
    tensors["decoder.7.conv.weight"] = torch.cat([torch.ones_like(weight), weight])
    assert load_tensors(tmp_path, tensors).fingerprint() == wanted


@needs_taef2
@pytest.mark.parametrize("dtype", [slow("float32"), "float16", slow("bfloat16")])
def test_taef2_validates_on_a_photograph(family_bundle, tmp_path, dtype):
    (picture,) = load_file(DATA / "taef2_io.safetensors")["picture"]
    Image.fromarray(picture.permute(1, 2, 0).numpy()).save(tmp_path / "portrait.png")
    options = {"input": tmp_path / "portrait.png", "tiles": 3, "backend": "torch", "device": "cpu"}
    report = halovae.validate(family_bundle("taef2", dtype), checkpoint=TAEF2, **options)
    assert report.passed, report


def test_taef2s_branch_normalises_whole_frames():
    config = TAESDConfig(3, 3, 4, 8, 8, num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1), has_pools=True)
    assert max(halovae.check_family(TAESD(config).seed()).values()) < 1e-5


def test_every_sample_is_the_mean(family_bundle):
    posterior = quick_vae(family_bundle("taesd")).encode(noise(1, 3, 16, 24))
    assert posterior.moments.shape == (1, 4, 2, 3)
    assert torch.equal(posterior.sample(), posterior.moments) and torch.equal(posterior.mode(), posterior.moments)


def test_the_authors_file_for_each_part(tmp_path):
    for part in PARTS:
        torch.save(original_taesd(reference("taesd"), part), tmp_path / f"taesd_{part}.pth")
        alone = load_model(tmp_path / f"taesd_{part}.pth")
        assert alone.parts == (part,)
        assert_same_output("taesd", alone)
    assert load_model(tmp_path).fingerprint() == load_model(reference("taesd")).fingerprint()

    (tmp_path / "taesd_encoder.pth").rename(tmp_path / "taesdxl_encoder.pth")
    with pytest.raises(CheckpointError, match="found several"):
        load_model(tmp_path)


def test_comfyuis_taesd_takes_the_full_vaes_latents(tmp_path):
    module, tensors = reference("taesd"), {"vae_scale": torch.tensor(0.25), "vae_shift": torch.tensor(0.5)}
    for part in PARTS:
        tensors |= {f"taesd_{part}.{key}": tensor for key, tensor in original_taesd(module, part).items()}
    model, z, x = load_tensors(tmp_path, tensors), noise(1, 4, 1, 2, 3), noise(1, 3, 1, 16, 24)
    assert error(model.decode(z)[:, :, 0], module.decode((z[:, :, 0] - 0.5) * 0.25).sample) < 1e-5
    assert error(model.encode(x)[:, :, 0], module.encode(x[:, :, 0]).latents / 0.25 + 0.5) < 1e-5
    assert (model.traits.space.scale, model.traits.space.shift) == (0.25, 0.5)


def test_lighttae_and_taehv_for_hunyuan_video_are_not_taken_for_each_other(tmp_path):
    tensors = dict(taehv_tensors("taew2_2"))
    tensors["decoder.1.weight"] = tensors["decoder.1.weight"][:, :32].contiguous()
    save_file({key: tensor for key, tensor in tensors.items() if key.startswith("decoder.")}, tmp_path / "tae.sft")
    quick = {"dtype": "float32", "parts": ["decoder"], "whole": True, "rewrites": []}
    with pytest.raises(CheckpointError, match=r"TAEHV or LightTAE.*leaky_relu"):
        halovae.export(tmp_path / "tae.sft", tmp_path / "out", **quick)
    assert halovae.export(tmp_path / "tae.sft", tmp_path / "out", config={"act_fn": "relu"}, **quick).exists()
