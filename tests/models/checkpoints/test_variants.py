"""The repacks and fine-tunes that people have published load as what they compute, or are refused by name."""

import json

import pytest
import torch
from families import UNSTATED, assert_same_output, load_tensors, narrow, reference
from original_names import original_h3, original_ldm
from support import error, noise

import halovae
from halovae.errors import CheckpointError
from halovae.models import load_model

# H3's two original configs, with the narrow model's sizes.
H3_WRAPPER = {
    "_class_name": "MiniMaxH3VideoVAE",
    "mode": "standalone",
    "source_path": "source",
    "vae_clip_length": 17,
    "vae_token_drop": 3,
    "vae_decoder_tiling": 1,
    "vae_tile_size": 256,
    "vae_tile_overlap_min": 64,
}
H3_NETWORK = {
    "causal_decoder": False,
    "embed_dim": 6,
    "out_ch": 3,
    "padding_mode": "reflect",
    "padding_mode_t": None,
    "pixel_norm_type": "imagenet",
    "scaling_factor": 1.0,
    "shift_factor": 0.0,
    "space_down": [2, 2, 2, 2, 1],
    "time_down": [1, 2, 2, 1, 1],
    "vit_decoder_kwargs": {"dim_head": 16, "heads": 2, "num_layers": 2, "rope_theta": 100.0, "ffn_use_gated": True},
}
H3_METADATA = {"minimax_h3_video_vae": json.dumps(H3_WRAPPER | {"source_config": H3_NETWORK})}


def test_comfyuis_h3_file_gives_its_statistics_and_its_config(tmp_path, caplog):
    statistics = {"latents_mean": torch.arange(6) / 4 - 1, "latents_std": torch.arange(6).half() / 2 + 1}
    model = load_tensors(tmp_path, original_h3(reference("h3")) | statistics, {"norm_num_groups": 2}, H3_METADATA)
    assert model.traits.space.mean == (-1, -0.75, -0.5, -0.25, 0, 0.25)
    assert model.traits.space.std == (1, 1.5, 2, 2.5, 3, 3.5)
    assert model.fingerprint() == load_model(reference("h3")).fingerprint()
    assert "tile_size" not in model.assumed and not caplog.text


def test_statistics_that_a_wrapper_holds_as_tensors(tmp_path):
    tensors = {f"model.{key}": tensor for key, tensor in reference("wan2.2").state_dict().items()}
    model = load_tensors(tmp_path, tensors | {"mean": torch.full((1, 6, 1, 1, 1), 0.5), "std": torch.full((6,), 2.0)})
    assert (model.traits.space.mean, model.traits.space.std) == ((0.5,) * 6, (2.0,) * 6)


def test_an_h3_head_that_upscales(tmp_path, caplog):
    module = narrow("h3", out_channels=12)
    tensors = original_h3(module) | {"detail_b32.0.weight": torch.ones(2)}
    model = load_tensors(tmp_path, tensors, {"norm_num_groups": 2}, H3_METADATA)
    assert model.traits.pixel_channels == (3, 12)
    assert_same_output(module, model)
    assert "takes detail from a source image, which is left out" in caplog.text


def test_an_h3_head_of_another_size_must_be_stated(tmp_path):
    module = narrow("h3", out_channels=6)
    with pytest.raises(CheckpointError, match=r"6144 rows, where RGB takes 3072.*must state its out_channels"):
        load_tensors(tmp_path, module.state_dict(), UNSTATED["h3"])
    assert_same_output(module, load_tensors(tmp_path, module.state_dict(), UNSTATED["h3"] | {"out_channels": 6}))


def test_h3_decoders_that_run_in_another_way_are_refused(tmp_path):
    tensors = original_h3(reference("h3"))
    with pytest.raises(CheckpointError, match="decodes a single latent frame"):
        load_tensors(tmp_path, tensors, UNSTATED["h3"], {"h3_t1_direct": "true"})
    with pytest.raises(CheckpointError, match="decodes a whole clip"):
        load_tensors(tmp_path, {key.replace("transformer_", ""): x for key, x in tensors.items()}, UNSTATED["h3"])
    one_frame = {key: tensors[key][:768] for key in ("decoder.proj_out.weight", "decoder.proj_out.bias")}
    with pytest.raises(CheckpointError, match="image decoders are not supported"):
        load_tensors(tmp_path, tensors | one_frame, UNSTATED["h3"])


def test_qwen_images_vae_in_two_dimensions(tmp_path):
    module, flat = reference("qwen-image"), {}
    for key, tensor in module.state_dict().items():
        if tensor.ndim == 5 and "time_conv" not in key:
            flat[key] = tensor[:, :, -1]  # the tap that sees a still
        elif "time_conv" not in key:
            flat[key] = tensor.view(-1, 1, 1) if key.endswith("gamma") else tensor
    model = load_tensors(tmp_path, flat)
    assert model.traits.time_stride == 1
    z, x = noise(1, 4, 3, 2, 3), noise(1, 3, 3, 16, 24)
    stills = [module.decode(frame).sample for frame in z.split(1, dim=2)]
    assert error(model.decode(z), torch.cat(stills, dim=2)) < 1e-5
    moments = [module.encode(frame).latent_dist.parameters for frame in x.split(1, dim=2)]
    assert error(model.encode(x), torch.cat(moments, dim=2)) < 1e-5


def test_an_autoencoder_kl_with_attention_in_its_levels(tmp_path):
    module = narrow(
        "flux1",
        down_block_types=["DownEncoderBlock2D", "AttnDownEncoderBlock2D"],
        up_block_types=["AttnUpDecoderBlock2D", "UpDecoderBlock2D"],
    )
    model = load_tensors(tmp_path, original_ldm(module), UNSTATED["flux1"])
    assert_same_output(module, model)
    assert model.fingerprint() == load_model(module).fingerprint()

    bundle = halovae.export(model, tmp_path / "bundle", dtype="float32", parts=["decoder"])
    z = noise(1, 4, 6, 3)
    with halovae.load(bundle, backend="torch", device="cpu", tiles=2) as vae:
        assert error(vae.decode(z), module.decode(z).sample) < 1e-4


def test_flux2s_original_file_has_its_quant_convs_inside_the_parts(tmp_path):
    owners = {"quant_conv": "encoder.", "post_quant_conv": "decoder."}
    tensors = {owners.get(key.split(".")[0], "") + key: x for key, x in original_ldm(reference("flux2")).items()}
    model, wanted = load_tensors(tmp_path, tensors, UNSTATED["flux2"]), load_model(reference("flux2"))
    assert (model.traits.space, model.fingerprint()) == (wanted.traits.space, wanted.fingerprint())
