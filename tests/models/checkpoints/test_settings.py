"""A config's values come from shapes, statements and defaults, and none is taken or dropped without a word."""

import json
import logging
import math

import pytest
import torch
from families import CONFIGS, UNSTATED, load_tensors, narrow, reference
from original_names import original_ldm
from support import TINY

import halovae
from halovae.bundle.traits import LatentSpace
from halovae.errors import CheckpointError
from halovae.models import load_model
from halovae.models.checkpoints.settings import describe_settings

FOUR_LEVELS = {
    "block_out_channels": [4] * 4,
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
}
CLIP = "cond_stage_model.transformer.text_model.encoder.layers.0.self_attn.q_proj.weight"
OPEN_CLIP = "cond_stage_model.model.transformer.resblocks.0.ln_1.weight"
FIRST_EMBEDDER = "conditioner.embedders.0.model.transformer.resblocks.0.ln_1.weight"
SECOND_EMBEDDER = "conditioner.embedders.1.model.transformer.resblocks.0.ln_1.weight"
SD3 = ["joint_blocks.0.context_block.attn.qkv.weight", "joint_blocks.0.x_block.attn.qkv.weight"]
FLUX = ["double_blocks.0.img_attn.qkv.weight", "img_in.weight", "txt_in.weight", "vector_in.in_layer.weight"]


def space_in_pipeline(folder, vae, others):
    tensors = {f"first_stage_model.{key}": tensor for key, tensor in original_ldm(vae).items()}
    return load_tensors(folder, tensors | others, UNSTATED["sdxl"]).traits.space


@pytest.mark.parametrize(
    ("channels", "neighbours", "space"),
    [
        (4, [CLIP], LatentSpace(0.18215)),
        (4, [OPEN_CLIP], LatentSpace(0.18215)),
        (4, [SECOND_EMBEDDER], LatentSpace(0.13025)),
        (4, [FIRST_EMBEDDER, "model.diffusion_model.label_emb.0.0.weight"], LatentSpace(0.13025)),
        (16, SD3, LatentSpace(1.5305, 0.0609)),
        (16, FLUX, LatentSpace(0.3611, 0.1159)),
        (4, [FIRST_EMBEDDER], None),  # SD Turbo, which has SD's scale under SDXL's names
        (4, ["cond_stage_model.channel_mapper.weight"], None),
        (16, [CLIP], None),
        (16, FLUX[:1], None),
    ],
)
def test_a_pipelines_file_tells_the_scale_only_if_it_is_a_released_pipeline(tmp_path, channels, neighbours, space):
    vae = narrow("sdxl", latent_channels=channels, **FOUR_LEVELS)
    assert space_in_pipeline(tmp_path, vae, dict.fromkeys(neighbours, torch.ones(1))) == space


def test_pipelines_that_resemble_a_released_one_but_have_another_scale(tmp_path):
    one, vae = torch.ones(1), narrow("sdxl", **FOUR_LEVELS)
    assert space_in_pipeline(tmp_path, reference("sdxl"), {OPEN_CLIP: one}) is None  # the x4 upscaler has three levels
    playground = {SECOND_EMBEDDER: one, "edm_mean": torch.zeros(1, 4, 1, 1), "edm_std": torch.ones(1, 4, 1, 1)}
    assert space_in_pipeline(tmp_path, vae, playground) is None
    assert space_in_pipeline(tmp_path, vae, {CLIP: one, "scale_factor": torch.tensor(0.25)}) == LatentSpace(0.25)


def test_an_early_diffusers_config_has_sds_scale_only_with_sds_shape(tmp_path):
    early = {"_class_name": "AutoencoderKL", "_diffusers_version": "0.4.2", "norm_num_groups": 4}
    model = load_tensors(tmp_path, narrow("sdxl", **FOUR_LEVELS).state_dict(), early)
    assert model.traits.space == LatentSpace(0.18215) and model.assumed["scaling_factor"] == 0.18215
    assert load_tensors(tmp_path, reference("sdxl").state_dict(), early).traits.space is None


@pytest.mark.parametrize("name", CONFIGS)
def test_a_whole_diffusers_config_as_the_override_draws_no_warning(tmp_path, caplog, name):
    module = reference(name)
    model = load_tensors(tmp_path, module.state_dict(), json.loads(module.to_json_string()))
    assert model.config == load_model(module).config
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "config", "warning"),
    [
        ("sdxl", {"scaling_factor": 0.5}, "0.13025 by the checkpoint's config, but 0.5 by the config that was given"),
        ("wan2.1", {"latents_mean": [0, 0]}, "must have 4 values each, found 2 and 4"),
        ("h3", {"tile_size": 384}, "tile_size is 384, but the released model was trained with 256"),
        ("h3", {"vae_tile_overlap_min": 32}, "tile_overlap is 32, but the released model was trained with 64"),
        ("h3", {"clip_length": 33}, "clip_length is 33, but the released model was trained with 17"),
    ],
)
def test_a_doubtful_override_is_a_warning(caplog, name, config, warning):
    load_model(reference(name), config=config)
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("sdxl", {"scaling_factor": math.nan}, "scaling_factor .* must be finite, found nan"),
        ("flux1", {"shift_factor": -math.inf}, "shift_factor .* must be finite"),
        ("wan2.1", {"latents_mean": [0, 0, math.inf, 0]}, "latents_mean .* must be finite"),
        ("sdxl", {"scaling_factor": 0}, r"> 0.*scaling_factor"),
        ("wan2.1", {"latents_std": [1, 0, 1, 1]}, r"> 0.*latents_std\[1\]"),
        ("sdxl", {"norm_num_groups": "4"}, "Expected `int`, got `str`.*norm_num_groups"),
        ("sdxl", {"norm_num_groups": 3}, "must be divisible"),
        ("sdxl", {"act_fn": "relu"}, "relu.*act_fn"),
        ("sdxl", {"pixel_mean": [0.5, 0.5]}, "pixel_mean .* must have 1 or 3 values, found 2"),
        ("wan2.2", {"patch_size": 3}, "patch_size must divide"),
        ("h3", {"decoder_attention_head_dim": 24}, "must divide the decoder's width"),
        ("h3", {"temporal_downsample_factors": "122"}, "must be a list"),
    ],
)
def test_an_unusable_override_is_an_error(name, config, message):
    with pytest.raises(CheckpointError, match=message):
        load_model(reference(name), config=config)


def test_what_is_assumed_is_what_nothing_states(tmp_path):
    assert load_model(reference("sdxl")).assumed == {}
    assert load_model(reference("h3")).assumed == {"tile_size": 256, "tile_overlap": 64}
    tensors = narrow("flux1", block_out_channels=[32, 32], norm_num_groups=8).state_dict()
    assumed = load_tensors(tmp_path, tensors, {"sample_size": 64}).assumed
    assert assumed == {"norm_num_groups": 32, "force_upcast": True}


def test_export_logs_what_it_assumed(tmp_path, caplog):
    caplog.set_level(logging.INFO, "halovae")
    halovae.export(TINY, tmp_path, dtype="float32", parts=["encoder"], whole=True, rewrites=[])
    assert "assumed: scaling_factor=0.9152;" in caplog.text


def test_describe_settings():
    assert describe_settings({}) == ""
    values = {"groups": 32, "mode": "reflect", "factors": (1, 2), "mean": [0.25] * 16}
    assert describe_settings(values) == 'groups=32, mode="reflect", factors=[1, 2], mean=[0.25, 0.25, ... 16 values]'


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("sdxl", {"scale_factor": 0.5}, "scale_factor means nothing .* did you mean scaling_factor"),
        ("wan2.1", {"latent_std": [1] * 4}, "did you mean latents_std"),
        ("wan2.1", {"colour": "blue"}, "colour means nothing .* leave it out"),
        ("sdxl", {"latent_channels": 16}, "16 by the config that was given, but 4 by the shapes of the weights"),
        ("h3", {"causal_decoder": True}, "implements only false"),
    ],
)
def test_export_refuses_an_override_that_it_would_not_follow(tmp_path, name, config, message):
    with pytest.raises(CheckpointError, match=message):
        halovae.export(reference(name), tmp_path / "out", config=config)
    assert not (tmp_path / "out").exists() and load_model(reference(name), config=config).doubts


def test_a_checkpoints_own_config_may_hold_notes_but_no_misspelt_key(tmp_path, caplog):
    reference("flux1").save_pretrained(tmp_path / "vae")
    file, quick = tmp_path / "vae/config.json", {"dtype": "float32", "parts": ["decoder"], "whole": True}
    config = json.loads(file.read_text()) | {"trained_on": "cats"}
    config["shift_facter"] = config.pop("shift_factor") or 0.1
    file.write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="did you mean shift_factor"):
        halovae.export(file.parent, tmp_path / "out", **quick)
    halovae.export(file.parent, tmp_path / "out", config={"shift_factor": 0.1}, **quick)
    assert "trained_on" in caplog.text
