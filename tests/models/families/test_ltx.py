"""What is LTX's own: its lag, its timestep and its original files. test_families.py has the rest."""

import json

import diffusers
import numpy as np
import pytest
import torch
from families import assert_same_output, call, expected, load_tensors, narrow, reference, sample
from original_names import original_ltx
from safetensors.torch import save_file
from servers import post, server_thread
from support import error, quick_vae, run_on_rank, slow

import halovae
from benchmarks.serving import tensor_in
from halovae.bundle.folder import Bundle
from halovae.cli import main
from halovae.errors import CheckpointError, InputError
from halovae.io.media import read_clip
from halovae.models import load_model

# The narrow 0.9.5 as its authors' config describes it. Blocks are listed from the pixels' end.
UPSAMPLER = ["compress_all", {"residual": True, "multiplier": 2}]
RESNETS = ["res_x", {"num_layers": 1, "inject_noise": False}]
ORIGINAL_CONFIG = {
    "_class_name": "CausalVideoAutoencoder",
    "decoder_blocks": [RESNETS, UPSAMPLER] * 3 + [RESNETS],
    "causal_decoder": False,
    "timestep_conditioning": True,
    "patch_size": 4,
    "norm_layer": "pixel_norm",
    "spatial_padding_mode": "zeros",
}


@pytest.mark.parametrize("name", [slow("ltx2.0"), "ltx2.3", slow("ltx0.9.5")])
def test_a_still_and_clips_shorter_and_longer_than_the_lag(family_bundle, ranks, name):
    bundle = family_bundle(name)
    assert 8 * 3 < Bundle(bundle).part("decoder").delay < 8 * 9
    for count, tiles, lengths in [(1, 1, [1]), (1, 3, [2, 1]), (2, 1, [1, 6, 3])]:
        z = sample(name, "decoder", sum(lengths), 3, 2)
        for result in ranks.run(count, run_on_rank, bundle, "decoder", z, lengths, tiles=tiles):
            assert error(result, expected(name, "decoder", z)) < 1e-4


def decode_for_rank_0(group, bundle, z, timestep):
    with halovae.load(bundle, group=group, device="cpu", backend="torch", gather="rank0") as vae:
        if vae.rank != 0:
            return vae.follow()
        return vae.decode(z, timestep=timestep), torch.cat(list(vae.decode_stream([z], timestep=timestep)), dim=2)


def test_the_timestep_is_an_input_of_the_call(family_bundle, ranks):
    z = sample("ltx0.9.5", "decoder", 2, 3, 2)
    wanted = call(reference("ltx0.9.5"), "decoder", z, timestep=0.3)
    assert error(wanted, expected("ltx0.9.5", "decoder", z)) > 1e-2
    results, _ = ranks.run(2, decode_for_rank_0, family_bundle("ltx0.9.5"), z, 0.3)
    assert all(error(result, wanted) < 1e-4 for result in results)


def test_each_item_of_a_pipelines_batch_has_its_own_timestep(family_bundle):
    z, timesteps = sample("ltx0.9.5", "decoder", 1, 2, 2, batch=2), torch.tensor([0.05, 0.3])
    drop_in = halovae.as_diffusers(quick_vae(family_bundle("ltx0.9.5")))
    assert error(drop_in.decode(z, timesteps).sample, reference("ltx0.9.5").decode(z, timesteps).sample) < 1e-4


def test_the_command_and_the_server_take_a_timestep(family_bundle, tmp_path):
    bundle, z = family_bundle("ltx0.9.5"), sample("ltx0.9.5", "decoder", 2, 2, 2)
    wanted = call(reference("ltx0.9.5"), "decoder", z, timestep=0.3)
    save_file({"latents": z}, tmp_path / "z.safetensors")
    flags = ["--timestep=0.3", "--latent-space=vae", "--device=cpu", "--backend=torch"]
    assert main(["decode", str(bundle), str(tmp_path / "z.safetensors"), "-o", f"{tmp_path}/frames/", *flags]) == 0
    _, frames = read_clip(tmp_path / "frames")
    written = torch.from_numpy(np.stack(list(frames))).permute(3, 0, 1, 2)
    assert (written - (wanted[0].clamp(-1, 1) + 1) / 2).abs().max() < 1 / 255
    with server_thread(quick_vae(bundle), max_size=(64, 64)) as url:
        answer = post(f"{url}/decode", z, output_type="pt", timestep=0.3)
    assert error(tensor_in(answer), wanted) < 1e-4


@pytest.mark.parametrize(
    ("name", "timestep", "message"),
    [("ltx2.3", 0.05, "takes no timestep"), ("ltx0.9.5", float("nan"), "finite"), ("ltx0.9.5", "0.05", "finite")],
)
def test_a_bad_timestep(family_bundle, name, timestep, message):
    vae, z = quick_vae(family_bundle(name)), sample(name, "decoder", 1, 2, 2)
    for request in (vae.decode, vae.decode_stream):
        with pytest.raises(InputError, match=message):
            request(z, timestep=timestep)


def test_a_whole_model_in_its_original_file(tmp_path, caplog):
    module = reference("ltx0.9.5")
    tensors = {f"vae.{key}": tensor for key, tensor in original_ltx(module).items()}
    tensors["model.diffusion_model.patchify_proj.weight"] = torch.ones(2, 2)
    metadata = {"config": json.dumps({"transformer": {"num_layers": 28}, "vae": ORIGINAL_CONFIG})}
    model, wanted = load_tensors(tmp_path, tensors, metadata=metadata), load_model(module)
    assert (model.traits, model.fingerprint()) == (wanted.traits, wanted.fingerprint()) and not caplog.text
    assert_same_output(module, model)


@pytest.mark.parametrize(("name", "padding"), [("ltx2.0", "reflect"), ("ltx2.3", "zeros")])
def test_a_file_with_no_config_is_taken_for_the_release_of_its_shape(tmp_path, name, padding):
    model = load_tensors(tmp_path, original_ltx(reference(name)))
    assert model.assumed["decoder_spatial_padding_mode"] == padding
    assert_same_output(name, model)


def test_a_causal_decoder_needs_no_delay_line(tmp_path):
    module = narrow("ltx2.3", decoder_causal=True)
    bundle = halovae.export(module, tmp_path, dtype="float32", parts=["decoder"], rewrites=[])
    z = sample("ltx2.3", "decoder", 3, 3, 2)
    assert Bundle(bundle).part("decoder").delay == 0
    assert error(quick_vae(bundle, backend="torch", tiles=2).decode(z), module.decode(z).sample) < 1e-4


def test_the_earliest_versions_are_refused_by_name():
    with torch.device("meta"):
        module = diffusers.AutoencoderKLLTXVideo(block_out_channels=(8, 16, 16, 16), latent_channels=4)
    with pytest.raises(CheckpointError, match=r"0\.9\.0 or 0\.9\.1"):
        load_model(module.to_empty(device="cpu"))
