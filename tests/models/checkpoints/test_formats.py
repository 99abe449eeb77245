"""A checkpoint in any of its family's formats loads as a model that computes what diffusers' module does."""

import copy
import json
from types import SimpleNamespace

import diffusers
import huggingface_hub
import pytest
import torch
from diffusers.loaders import single_file_utils
from families import assert_same_output, load_tensors, randomised, reference
from original_names import original_h3, original_hunyuan, original_ldm, original_qwen_image_2_1, original_wan
from safetensors.torch import save_file
from support import error, noise

import halovae
from halovae.errors import CheckpointError, InputError
from halovae.models import load_model

KL_CONFIG = {"norm_num_groups": 4}


def test_diffusers_converters_agree_with_the_original_names_above():
    wan = diffusers.AutoencoderKLWan(base_dim=4)
    assert single_file_utils.convert_wan_vae_to_diffusers(original_wan(wan)).keys() == wan.state_dict().keys()
    sdxl = reference("sdxl")
    converted = single_file_utils.convert_ldm_vae_checkpoint(original_ldm(sdxl), sdxl.config)
    assert all(torch.equal(converted[key], tensor) for key, tensor in sdxl.state_dict().items())


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "40KB"}, {"safe_serialization": False}], ids=str)
def test_a_diffusers_folder(tmp_path, options):
    reference("sdxl").save_pretrained(tmp_path, **options)
    assert_same_output("sdxl", load_model(tmp_path))


def test_an_fp16_variant_is_taken_only_if_it_is_alone(tmp_path):
    copy.deepcopy(reference("sdxl")).half().save_pretrained(tmp_path, variant="fp16")
    assert_same_output("sdxl", load_model(tmp_path), tolerance=3e-3)
    reference("sdxl").save_pretrained(tmp_path)
    assert_same_output("sdxl", load_model(tmp_path))


def test_a_missing_shard(tmp_path):
    reference("sdxl").save_pretrained(tmp_path, max_shard_size="40KB")
    sorted(tmp_path.glob("*.safetensors"))[1].unlink()
    with pytest.raises(CheckpointError, match="incomplete"):
        load_model(tmp_path)


def test_a_pipeline_as_a_folder_and_on_the_hub(tmp_path, monkeypatch):
    reference("wan2.2").save_pretrained(tmp_path / "vae")
    reference("sdxl").save_pretrained(tmp_path / "vae_1_0")
    (tmp_path / "transformer").mkdir()
    save_file({"x": torch.ones(1)}, tmp_path / "transformer/diffusion_pytorch_model.safetensors")
    assert_same_output("wan2.2", load_model(tmp_path))

    files = [SimpleNamespace(rfilename=path.relative_to(tmp_path).as_posix()) for path in tmp_path.glob("*/*")]
    fetched = []

    def download(repo_id, name, revision):
        fetched.append(name)
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: SimpleNamespace(sha="1", siblings=files))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_same_output("wan2.2", load_model("someone/pipeline"))
    assert fetched == ["vae/diffusion_pytorch_model.safetensors", "vae/config.json"]
    assert_same_output("sdxl", load_model("someone/pipeline/vae_1_0"))


@pytest.mark.parametrize("name", ["wan2.1", "qwen-image", "wan2.2"])
@pytest.mark.parametrize("save", [torch.save, save_file], ids=["original", "comfyui"])
def test_original_wan_keys(tmp_path, name, save):
    save(original_wan(reference(name)), tmp_path / "sdxl_vae.bin")
    assert_same_output(name, load_model(tmp_path / "sdxl_vae.bin"))


@pytest.mark.parametrize(
    ("name", "original"), [("qwen-image2.1", original_qwen_image_2_1), ("hunyuan1.5", original_hunyuan)]
)
def test_comfyuis_file(tmp_path, name, original):
    assert_same_output(name, load_tensors(tmp_path, original(reference(name))))


@pytest.mark.parametrize("kind", ["AutoencoderKLWan", "AutoencoderKLQwenImage21"])
def test_a_single_wan_file_gets_the_released_statistics(tmp_path, kind):
    module = getattr(diffusers, kind)(base_dim=4, decoder_base_dim=4)
    space = load_tensors(tmp_path, original_wan(module)).traits.space
    assert (list(space.mean), list(space.std)) == (module.config.latents_mean, module.config.latents_std)


@pytest.mark.parametrize("name", ["sdxl", "flux1", "flux2"])
def test_an_ldm_single_file(tmp_path, name):
    torch.save({"state_dict": original_ldm(reference(name)) | {"loss.logvar": torch.zeros(())}}, tmp_path / "vae.ckpt")
    assert_same_output(name, load_model(tmp_path / "vae.ckpt", config=KL_CONFIG))


def test_a_scale_that_is_not_stated_is_not_guessed(tmp_path):
    save_file(original_ldm(reference("flux1")), tmp_path / "ae.safetensors")
    bundle = halovae.export(
        tmp_path / "ae.safetensors", tmp_path / "b", parts=["decoder"], whole=True, config=KL_CONFIG
    )
    with pytest.raises(InputError, match="--config"):
        halovae.load(bundle, backend="torch").from_diffusion(noise(1, 4, 2, 2))


def test_original_h3_keys(tmp_path):
    (tmp_path / "video_vae/source").mkdir(parents=True)
    save_file(original_h3(reference("h3")), tmp_path / "video_vae/source/model.safetensors")
    (tmp_path / "video_vae/config.json").write_text(
        json.dumps({"norm_num_groups": 2, "decoder_attention_head_dim": 16})
    )
    assert_same_output("h3", load_model(tmp_path / "video_vae/source/model.safetensors"))


def test_a_fine_tune_with_other_channel_counts():
    module = randomised(
        diffusers.AutoencoderKLWan(base_dim=4, decoder_base_dim=6, z_dim=5, in_channels=4, out_channels=12)
    )
    z = noise(1, 5, 2, 2, 2)
    assert load_model(module).traits.pixel_channels == (4, 12)
    assert error(load_model(module).decode(z), module.decode(z).sample) < 1e-5


@pytest.mark.parametrize("kind", ["AutoencoderKLAllegro", "AsymmetricAutoencoderKL"])
def test_other_vaes_are_refused_with_the_list_and_the_guide(kind):
    with torch.device("meta"):
        module = getattr(diffusers, kind)()
    with pytest.raises(CheckpointError, match=r"autoencoder-kl.*minimax-h3.*seedvr2.*wan.*adding-a-family\.md"):
        load_model(module.to_empty(device="cpu"))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("AutoencoderKLCosmos", "Cosmos 1"),
        ("AutoencoderDC", "DC-AE"),
    ],
)
def test_a_well_known_vae_is_refused_by_name(tmp_path, kind, name):
    released = {"decoder_block_types": "EfficientViTBlock"} if kind == "AutoencoderDC" else {}
    with torch.device("meta"):
        module = getattr(diffusers, kind)(**released)
    tensors = {key: torch.ones([1] * tensor.ndim) for key, tensor in module.state_dict().items()}
    with pytest.raises(CheckpointError, match=f"it looks like .*{name}"):
        load_tensors(tmp_path, tensors)
    with pytest.raises(CheckpointError, match=f"it looks like diffusers' {kind}"):
        load_tensors(tmp_path, tensors, metadata={"config": module.to_json_string()})


def test_a_wrong_family_is_named():
    with pytest.raises(CheckpointError, match="wan family, not of seedvr2"):
        load_model(reference("wan2.1"), family="seedvr2")
