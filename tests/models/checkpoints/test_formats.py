"""A checkpoint in any of its family's formats loads as a model that computes what diffusers' module does."""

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

KL_CONFIG = {"norm_num_groups": 4}


def assert_same_output(name, model, tolerance=1e-5):
    traits = model.traits
    is_video = traits.time_stride is not None
    if traits.windows is not None:
        frames = {"encoder": 22, "decoder": 7}
    elif is_video:
        frames = {"encoder": 5, "decoder": 2}
    else:
        frames = {"encoder": 1, "decoder": 1}
    for part, length in frames.items():
        side = traits.input_scale(part)
        x = noise(1, traits.input_channels(part), length, 3 * side, 2 * side)
        wanted = expected(name, part, x if is_video else x[:, :, 0])
        assert error(model.float().run(part, x).view_as(wanted), wanted) < tolerance


# Each table leads from diffusers' names to the original ones. Its replacements apply in order.
WAN_NAMES = {
    "down_blocks": "downsamples",
    "mid_block.resnets.0": "middle.0",
    "mid_block.attentions.0": "middle.1",
    "mid_block.resnets.1": "middle.2",
    ".norm1": ".residual.0",
    ".conv1": ".residual.2",
    ".norm2": ".residual.3",
    ".conv2": ".residual.6",
    "conv_shortcut": "shortcut",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "post_quant_conv": "conv2",
    "quant_conv": "conv1",
}
LDM_NAMES = {
    "down_blocks": "down",
    "mid_block.resnets.0": "mid.block_1",
    "mid_block.resnets.1": "mid.block_2",
    "resnets": "block",
    "samplers.0": "sample",
    "conv_shortcut": "nin_shortcut",
    "mid_block.attentions.0": "mid.attn_1",
    "to_out.0": "proj_out",
    "to_": "",
    "group_norm": "norm",
    "conv_norm_out": "norm_out",
}
H3_NAMES = {
    "down_blocks": "down",
    "resnets": "block",
    "conv_shortcut": "nin_shortcut",
    "downsamplers.0": "downsample",
    "proj_in": "x_embedder",
    "to_out.0": "to_out",
    "to_q": "to_qkv",
    "net.0.proj": "w1",
    "net.2": "w2",
}


def replaced(key, replacements):
    for old, new in replacements.items():
        key = key.replace(old, new)
    return key


def original_wan(module):
    return {
        replaced(original_wan_level(key, module.config), WAN_NAMES): tensor
        for key, tensor in module.state_dict().items()
    }


def original_wan_level(key, config):
    """Numbers a level's layer as the original code does: the level's resnets, and then its resampler.

    Wan 2.2 has a list for each level, and Wan 2.1 has one list for all of them.
    """
    is_nested = config.get("is_residual")
    is_decoder = key.startswith("decoder")
    if "_blocks." not in key or not (is_nested or is_decoder):  # diffusers keeps Wan 2.1's encoder in one list too
        return key
    part, blocks, level, kind, *rest = key.split(".")
    list_name = blocks.replace("_blocks", "samples")
    resnets = config.num_res_blocks + 1 if is_decoder else config.num_res_blocks
    index = int(rest[0]) if kind == "resnets" else resnets
    if rest[0].isdigit():
        rest = rest[1:]
    place = f"{level}.{list_name}.{index}" if is_nested else str(int(level) * (resnets + 1) + index)
    return ".".join([part, list_name, place, *rest])


def original_ldm(module):
    levels = len(module.config.block_out_channels)
    reversed_levels = {f"up_blocks.{level}": f"up.{levels - 1 - level}" for level in range(levels)}
    tensors = {}
    for key, tensor in module.state_dict().items():
        is_linear = tensor.ndim == 2  # the original has 1x1 convolutions there
        tensors[replaced(key, reversed_levels | LDM_NAMES)] = tensor[:, :, None, None] if is_linear else tensor
    return tensors


def original_h3(module):
    state = module.state_dict()
    heads = module.config.decoder_num_attention_heads
    tensors = {"decoder.mask_token": torch.zeros(1, 1, 32)}
    for key, tensor in state.items():
        if ".to_k." in key or ".to_v." in key:
            continue
        if ".to_q." in key:  # it takes in the other two, head by head
            projections = [state[key.replace("to_q", name)].chunk(heads) for name in ("to_q", "to_k", "to_v")]
            tensor = torch.cat([projection[head] for head in range(heads) for projection in projections])
        elif ".net.0." in key:
            hidden, gate = tensor.chunk(2)
            tensor = torch.cat([gate, hidden])
        tensors[replaced(key, H3_NAMES)] = tensor
    return tensors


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


def test_a_single_wan_file_gets_the_released_statistics(tmp_path):
    module = diffusers.AutoencoderKLWan(base_dim=4)
    save_file(original_wan(module), tmp_path / "vae.safetensors")
    space = load_model(tmp_path / "vae.safetensors").traits.space
    assert (list(space.mean), list(space.std)) == (module.config.latents_mean, module.config.latents_std)


@pytest.mark.parametrize("name", ["sdxl", "flux1", "flux2"])
def test_an_ldm_single_file(tmp_path, name):
    torch.save({"state_dict": original_ldm(reference(name)) | {"loss.logvar": torch.zeros(())}}, tmp_path / "vae.ckpt")
    assert_same_output(name, load_model(tmp_path / "vae.ckpt", config=KL_CONFIG))


@pytest.mark.parametrize(
    ("neighbour", "scale"), [("cond_stage_model.x", 0.18215), ("conditioner.embedders.0.x", 0.13025)]
)
def test_a_pipelines_single_file_tells_its_scale(tmp_path, neighbour, scale):
    inside = {f"first_stage_model.{key}": tensor for key, tensor in original_ldm(reference("sdxl")).items()}
    save_file(
        inside | {neighbour: torch.ones(1), "model.diffusion_model.x": torch.ones(1)}, tmp_path / "sd.safetensors"
    )
    model = load_model(tmp_path / "sd.safetensors", config=KL_CONFIG)
    assert_same_output("sdxl", model)
    assert model.traits.space == LatentSpace(scale)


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


@pytest.mark.parametrize("kind", ["AutoencoderTiny", "AutoencoderKLHunyuanVideo", "AsymmetricAutoencoderKL"])
def test_other_vaes_are_refused_with_the_list(kind):
    with torch.device("meta"):
        module = getattr(diffusers, kind)()
    with pytest.raises(CheckpointError, match=r"autoencoder-kl.*minimax-h3.*seedvr2.*wan"):
        load_model(module.to_empty(device="cpu"))


def test_a_wrong_family_is_named():
    with pytest.raises(CheckpointError, match="wan family, not of seedvr2"):
        load_model(reference("wan2.1"), family="seedvr2")
