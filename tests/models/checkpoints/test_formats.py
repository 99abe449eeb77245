"""Each family's checkpoint formats end in the output of diffusers' module."""

import copy
import json
from types import SimpleNamespace

import diffusers
import huggingface_hub
import pytest
import torch
from diffusers.loaders import single_file_utils
from families import expected, randomised, reference
from safetensors.torch import save_file
from support import error, noise

import halovae
from halovae.bundle.traits import LatentSpace
from halovae.errors import CheckpointError, InputError
from halovae.models import load_model

KL = {"norm_num_groups": 4}


def assert_same_output(name, model, tolerance=1e-5):
    traits = model.traits
    frames = (22, 7) if name == "h3" else (5, 2) if traits.time_stride else (1, 1)
    for part, length in zip(("encoder", "decoder"), frames, strict=True):
        side = traits.input_scale(part)
        x = noise(1, traits.input_channels(part), length, 3 * side, 2 * side)
        wanted = expected(name, part, x if traits.time_stride else x[:, :, 0])
        assert error(model.float().run(part, x).view_as(wanted), wanted) < tolerance


def replaced(key, *pairs):
    for old, new in pairs:
        key = key.replace(old, new)
    return key


def original_wan(module):
    """Written out from the original layout: each level lists its resnets, then its resampler."""
    depth, nested, tensors = module.config.num_res_blocks, module.config.get("is_residual"), {}
    for key, tensor in module.state_dict().items():
        if "_blocks." in key and (nested or key.startswith("decoder")):
            side, blocks, level, kind, *rest = key.split(".")
            word, count = blocks.replace("_blocks", "samples"), depth + (side == "decoder")
            index = int(rest[0]) if kind == "resnets" else count
            rest = rest[1:] if rest[0].isdigit() else rest
            place = [level, word, index] if nested else [int(level) * (count + 1) + index]
            key = ".".join(map(str, [side, word, *place, *rest]))
        key = replaced(key, ("down_blocks", "downsamples"), ("mid_block.resnets.0", "middle.0"))
        key = replaced(key, ("mid_block.attentions.0", "middle.1"), ("mid_block.resnets.1", "middle.2"))
        key = replaced(key, (".norm1", ".residual.0"), (".conv1", ".residual.2"), (".norm2", ".residual.3"))
        key = replaced(key, (".conv2", ".residual.6"), ("conv_shortcut", "shortcut"), ("conv_in", "conv1"))
        key = replaced(key, ("norm_out", "head.0"), ("conv_out", "head.2"), ("post_quant_conv", "conv2"))
        tensors[key.replace("quant_conv", "conv1")] = tensor
    return tensors


def original_ldm(module):
    last, tensors = len(module.config.block_out_channels) - 1, {}
    for key, tensor in module.state_dict().items():
        key = replaced(key, *((f"up_blocks.{i}", f"up.{last - i}") for i in range(last + 1)), ("down_blocks", "down"))
        key = replaced(key, ("mid_block.resnets.0", "mid.block_1"), ("mid_block.resnets.1", "mid.block_2"))
        key = replaced(key, ("resnets", "block"), ("samplers.0", "sample"), ("conv_shortcut", "nin_shortcut"))
        key = replaced(key, ("mid_block.attentions.0", "mid.attn_1"), ("to_out.0", "proj_out"), ("to_", ""))
        key = replaced(key, ("group_norm", "norm"), ("conv_norm_out", "norm_out"))
        tensors[key] = tensor[:, :, None, None] if tensor.ndim == 2 else tensor
    return tensors


def original_h3(module):
    state, heads, tensors = module.state_dict(), module.config.decoder_num_attention_heads, {}
    for key, tensor in state.items():
        if ".to_q." in key:
            parts = [state[key.replace("to_q", name)].chunk(heads) for name in ("to_q", "to_k", "to_v")]
            tensor = torch.cat([part for head in zip(*parts, strict=True) for part in head])
        elif ".net.0." in key:
            tensor = torch.cat(tensor.chunk(2)[::-1])
        key = replaced(key, ("down_blocks", "down"), ("resnets", "block"), ("conv_shortcut", "nin_shortcut"))
        key = replaced(key, ("downsamplers.0", "downsample"), ("proj_in", "x_embedder"), ("to_out.0", "to_out"))
        key = replaced(key, ("to_q", "to_qkv"), ("net.0.proj", "w1"), ("net.2", "w2"))
        if ".to_k." not in key and ".to_v." not in key:
            tensors[key] = tensor
    return tensors | {"decoder.mask_token": torch.zeros(1, 1, 32)}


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
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: SimpleNamespace(sha="1", siblings=files))
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, name, revision: fetched.append(name) or tmp_path / name
    )
    assert_same_output("wan2.2", load_model("someone/pipeline"))
    assert fetched == ["vae/diffusion_pytorch_model.safetensors", "vae/config.json"]
    assert_same_output("sdxl", load_model("someone/pipeline/vae_1_0"))


@pytest.mark.parametrize("name", ["wan2.1", "qwen-image", "wan2.2"])
@pytest.mark.parametrize("save", [torch.save, save_file], ids=["original", "comfyui"])
def test_original_wan_keys(tmp_path, name, save):
    save(original_wan(reference(name)), tmp_path / "sdxl_vae.bin")
    assert_same_output(name, load_model(tmp_path / "sdxl_vae.bin"))


def test_a_single_wan_file_gets_the_released_statistics(tmp_path):
    module = diffusers.AutoencoderKLWan(base_dim=4)
    save_file(original_wan(module), tmp_path / "vae.safetensors")
    space = load_model(tmp_path / "vae.safetensors").traits.space
    assert (list(space.mean), list(space.std)) == (module.config.latents_mean, module.config.latents_std)


@pytest.mark.parametrize("name", ["sdxl", "flux1", "flux2"])
def test_an_ldm_single_file(tmp_path, name):
    torch.save({"state_dict": original_ldm(reference(name)) | {"loss.logvar": torch.zeros(())}}, tmp_path / "vae.ckpt")
    assert_same_output(name, load_model(tmp_path / "vae.ckpt", config=KL))


@pytest.mark.parametrize(
    ("neighbour", "scale"), [("cond_stage_model.x", 0.18215), ("conditioner.embedders.0.x", 0.13025)]
)
def test_a_whole_checkpoint_tells_its_scale(tmp_path, neighbour, scale):
    inside = {f"first_stage_model.{key}": tensor for key, tensor in original_ldm(reference("sdxl")).items()}
    save_file(
        inside | {neighbour: torch.ones(1), "model.diffusion_model.x": torch.ones(1)}, tmp_path / "sd.safetensors"
    )
    model = load_model(tmp_path / "sd.safetensors", config=KL)
    assert_same_output("sdxl", model)
    assert model.traits.space == LatentSpace(scale)


def test_a_scale_that_is_not_stated_is_not_guessed(tmp_path):
    save_file(original_ldm(reference("flux1")), tmp_path / "ae.safetensors")
    bundle = halovae.export(tmp_path / "ae.safetensors", tmp_path / "b", parts=["decoder"], whole=True, config=KL)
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


@pytest.mark.parametrize("kind", ["AutoencoderTiny", "AutoencoderKLHunyuanVideo", "AsymmetricAutoencoderKL"])
def test_other_vaes_are_refused_with_the_list(kind):
    with torch.device("meta"):
        module = getattr(diffusers, kind)()
    with pytest.raises(CheckpointError, match=r"autoencoder-kl.*minimax-h3.*seedvr2.*wan"):
        load_model(module.to_empty(device="cpu"))


def test_a_wrong_family_is_named():
    with pytest.raises(CheckpointError, match="wan family, not of seedvr2"):
        load_model(reference("wan2.1"), family="seedvr2")
