"""What is LTX's own: its lag, its timestep and its original files. test_families.py has the rest."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from diffusers.models.autoencoders.autoencoder_kl_ltx2 import LTX2VideoResnetBlock3d, LTX2VideoUpsampler3d
from families import assert_same_output, call, expected, load_tensors, narrow, randomised, reference, sample
from original_names import original_ltx
from safetensors.torch import save_file
from servers import post, server_thread
from support import buffers_of_nan, error, quick_vae, run_on_rank, slow

import halovae
from benchmarks.serving import tensor_in
from halovae.bundle.engine_records import read_builds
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


@pytest.fixture(scope="module")
def pruned():
    """The narrow 2.3 with PrunaVAED's two narrowing resnets. diffusers has the layers, but no config for them."""
    module = narrow("ltx2.3")
    for level, stride, narrower in ((1, (2, 2, 2), 24), (2, (2, 1, 1), 8)):
        block = module.decoder.up_blocks[level]
        old = block.upsamplers[0].conv.conv
        block.conv_in = LTX2VideoResnetBlock3d(old.in_channels, narrower)
        block.upsamplers[0] = LTX2VideoUpsampler3d(narrower, stride=stride)
        block.upsamplers[0].conv.conv = torch.nn.Conv3d(narrower, old.out_channels, 3, padding=(0, 1, 1))
    return randomised(module)


@pytest.fixture(scope="module")
def pruned_bundle(pruned, bundle_cache):
    def get(dtype="float32"):
        return bundle_cache.get(
            ("pruned ltx", dtype), lambda folder: halovae.export(pruned, folder, dtype=dtype, parts=["decoder"])
        )

    return get


@pytest.mark.parametrize("names", ["diffusers", "authors", "comfyui"])
def test_a_pruned_decoder_loads(tmp_path, pruned, names):
    tensors = pruned.state_dict() if names == "diffusers" else original_ltx(pruned)
    if names == "comfyui":
        tensors = {key.replace(".norm3.", ".norm3.norm."): tensor for key, tensor in tensors.items()}
    assert_same_output(pruned, load_tensors(tmp_path, tensors))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("count", "tiles", "latents"), [(1, 1, 1), (1, 1, 10), (1, 3, 3), (2, 1, 3)])
def test_a_pruned_decoder_in_bands(pruned, pruned_bundle, ranks, count, tiles, latents):
    z = sample("ltx2.3", "decoder", latents, 3, 2)
    for result in ranks.run(count, run_on_rank, pruned_bundle(), "decoder", z, tiles=tiles):
        assert error(result, pruned.decode(z).sample) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.ptx
def test_a_pruned_decoder_through_the_compiled_kernels(pruned, pruned_bundle, triton_device):
    z = sample("ltx2.3", "decoder", 2, 3, 1)
    with buffers_of_nan(), halovae.load(pruned_bundle(), backend="triton", device=triton_device, tiles=3) as vae:
        assert error(vae.decode(z), pruned.decode(z).sample) < 1e-4


@pytest.mark.exhaustive
def test_a_pruned_decoder_in_float16_validates_and_builds(pruned, pruned_bundle, tmp_path):
    path = shutil.copytree(pruned_bundle("float16"), tmp_path / "bundle")
    report = halovae.validate(path, checkpoint=pruned, size=(96, 64), frames=9, backend="torch")
    assert report.passed, report
    halovae.build(path, backend="tensorrt-rtx", max_size=(96, 64))
    (build,) = read_builds(Bundle(path), "tensorrt-rtx")
    assert build.engines["decoder"].keys() == build.limits["decoder"].stages(Bundle(path).part("decoder")).keys()


def save_with_a_diffusion_decoder(path, encoder_config):
    tensors = {key: tensor for key, tensor in original_ltx(reference("ltx2.3")).items() if "decoder" not in key}
    tensors |= {f"decoder.{name}.weight": torch.ones(8, 8) for name in ("conv_in", "conv_in_x_t", "conv_out")}
    config = {"_class_name": "CausalDiffusionVAE", "encoder": encoder_config, "decoder": {"head_dim": 64}}
    save_file(tensors, path, {"config": json.dumps({"vae": config})})
    return path


@pytest.mark.parametrize("stated", [{}, {"latent_log_var": "uniform", "patch_size": 4, "blocks": [RESNETS]}])
def test_the_encoder_beside_a_diffusion_decoder(tmp_path, caplog, stated):
    """Unless its config says otherwise, the authors' code gives this encoder a log-variance of -30."""
    path = save_with_a_diffusion_decoder(tmp_path / "vae.safetensors", stated)
    x = sample("ltx2.3", "encoder", 2, 3, 2)
    mean, log_variance = load_model(path).encode(x).chunk(2, dim=1)
    wanted_mean, learnt = expected("ltx2.3", "encoder", x).chunk(2, dim=1)
    assert error(mean, wanted_mean) < 1e-5 and not caplog.text
    assert error(log_variance, learnt if stated else torch.full_like(learnt, -30)) < 1e-5


def test_a_diffusion_decoder_is_refused_by_name(tmp_path):
    path = save_with_a_diffusion_decoder(tmp_path / "vae.safetensors", {})
    with pytest.raises(CheckpointError, match=r"diffusion decoder of LTX-2\.5.*--parts encoder"):
        halovae.export(path, tmp_path / "bundle")
    with pytest.raises(CheckpointError, match=r"diffusion decoder of LTX-2\.5"):
        load_tensors(tmp_path, {"decoder.conv_in_x_t.weight": torch.ones(8, 8)})


@pytest.mark.exhaustive
def test_the_encoder_beside_a_diffusion_decoder_exports(tmp_path, ranks, triton_device):
    path = save_with_a_diffusion_decoder(tmp_path / "vae.safetensors", {})
    bundle = halovae.export(path, tmp_path / "bundle", dtype="float32", parts=["encoder"])
    x = sample("ltx2.3", "encoder", 2, 3, 2)
    results = ranks.run(2, run_on_rank, bundle, "encoder", x)
    with halovae.load(bundle, backend="triton", device=triton_device, tiles=3) as vae:
        results.append(vae.encode(x).moments)
    for mean, log_variance in (result.chunk(2, dim=1) for result in results):
        assert error(mean, expected("ltx2.3", "encoder", x)[:, :8]) < 1e-4 and (log_variance == -30).all()
