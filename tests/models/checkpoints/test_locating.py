"""The VAE is found under any prefix, and so is one part of it."""

import pytest
import torch
from families import UNSTATED, assert_same_output, expected, load_tensors, narrow, reference, sample
from original_names import original_h3, original_ldm, original_wan
from safetensors.torch import load_file
from support import DATA, TINY, error, noise

import halovae
from halovae.errors import CheckpointError
from halovae.models import load_model

GROUPS = {"groups": 4}
LAYERS_OF = {"encoder": ("encoder.", "quant_conv.", "conv1."), "decoder": ("decoder.", "post_quant_conv.", "conv2.")}


def diffusers_names(module):
    return module.state_dict()


def one_part(tensors, part, bare=False):
    kept = {key: tensor for key, tensor in tensors.items() if key.startswith(LAYERS_OF[part])}
    return {key.removeprefix(f"{part}."): tensor for key, tensor in kept.items()} if bare else kept


def prefixed(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("flux1", original_ldm),
        ("flux2", diffusers_names),
        ("qwen-image", diffusers_names),
        ("wan2.1", original_wan),
        ("wan2.2", original_wan),
        ("h3", diffusers_names),
        ("h3", original_h3),
    ],
)
def test_one_part_prefixed_or_bare(tmp_path, name, names, part):
    tensors = names(reference(name))
    model = load_tensors(tmp_path, one_part(tensors, part), UNSTATED.get(name))
    assert model.parts == (part,)
    assert_same_output(name, model)
    if names is not original_wan or part == "decoder":  # Wan's bare encoder and its quant conv are both `conv1`
        bare = load_tensors(tmp_path, one_part(tensors, part, bare=True), UNSTATED.get(name))
        assert (bare.config, bare.fingerprint()) == (model.config, model.fingerprint())


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    ("part", "given", "wanted"), [("encoder", "video", "moments"), ("decoder", "latent", "decoded")]
)
def test_one_part_of_seedvr2(tmp_path, part, given, wanted, bare):
    golden = load_file(DATA / "seedvr2_tiny_io.safetensors")
    model = load_tensors(tmp_path, one_part(load_file(TINY), part, bare), GROUPS).float_copy()
    assert model.parts == (part,)
    assert error(model.run(part, golden[given].float()), golden[wanted]) < 1e-5


def test_a_lone_part_exports_and_the_other_is_an_error(tmp_path):
    path = tmp_path / "encoder.pt"
    torch.save(one_part(reference("flux2").state_dict(), "encoder", bare=True), path)
    options = {"dtype": "float32", "whole": True, "rewrites": [], "config": UNSTATED["flux2"]}
    with pytest.raises(CheckpointError, match=r"only the encoder, and no decoder.*--parts encoder"):
        halovae.export(path, tmp_path / "bundle", **options)
    with pytest.raises(CheckpointError, match="no decoder"):
        load_model(path, config=UNSTATED["flux2"]).decode(noise(1, 6, 1, 2, 2))
    assert not (tmp_path / "bundle").exists()

    bundle = halovae.export(path, tmp_path / "bundle", parts=["encoder"], **options)
    x = sample("flux2", "encoder", 1, 3, 4)
    with halovae.load(bundle, backend="torch", device="cpu") as vae:
        assert error(vae.encode(x).moments, expected("flux2", "encoder", x)) < 1e-4


def test_a_decoder_that_was_saved_without_the_layer_before_it(tmp_path):
    with pytest.raises(CheckpointError, match=r"lacks decoder\.post_quant_conv"):
        load_tensors(tmp_path, reference("wan2.1").decoder.state_dict())
    tensors = reference("sdxl").decoder.state_dict()
    with pytest.raises(CheckpointError, match=r"lacks decoder\.post_quant_conv"):
        load_tensors(tmp_path, tensors, dict(reference("sdxl").config))
    # Some VAEs have no such layer, so without a config it can only be a doubt.
    (doubt,) = load_tensors(tmp_path, tensors, UNSTATED["sdxl"]).doubts
    assert "has no post_quant_conv" in doubt
    assert not load_tensors(tmp_path, tensors, UNSTATED["sdxl"] | {"use_post_quant_conv": False}).doubts


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: f"_orig_mod.{key}",
        lambda key: f"module._orig_mod.autoencoder.{key}",
        lambda key: f"model.vae.model.{key}",
        lambda key: key.replace("coder.", "coder._orig_mod."),
        lambda key: key.replace("decoder.", "decoder.module."),
        lambda key: "_fsdp_wrapped_module." + key.replace("mid_block.", "mid_block._checkpoint_wrapped_module."),
    ],
)
def test_the_prefixes_of_wrappers_and_compilers(model, tmp_path, rename):
    tensors = {rename(key): tensor for key, tensor in load_file(TINY).items()}
    assert load_tensors(tmp_path, tensors, GROUPS).fingerprint() == model.fingerprint()


def test_a_live_module_that_is_compiled_and_wrapped():
    module = narrow("flux2")
    module.decoder = torch.compile(module.decoder, backend="eager")
    wrapper = torch.nn.ModuleDict({"head": torch.nn.Linear(2, 2), "inner": torch.compile(module, backend="eager")})
    loaded, plain = load_model(wrapper), load_model(reference("flux2"))
    assert (loaded.config, loaded.fingerprint()) == (plain.config, plain.fingerprint())


def test_parts_in_dictionaries_of_their_own(model, tmp_path):
    content = {part: one_part(load_file(TINY), part, bare=True) for part in ("encoder", "decoder")}
    torch.save(content | {"step": torch.tensor(7)}, tmp_path / "run.pt")
    assert load_model(tmp_path / "run.pt", config=GROUPS).fingerprint() == model.fingerprint()


def test_several_vaes_in_one_file(model, tmp_path, caplog):
    ours = load_file(TINY)
    other = ours | {"decoder.conv_out.bias": torch.ones(3)}
    copies = prefixed("teacher.", ours) | prefixed("student.", ours)
    assert load_tensors(tmp_path, copies, GROUPS).fingerprint() == model.fingerprint()
    with pytest.raises(CheckpointError, match=r"different VAEs, under the prefixes 'student\.', 'teacher\.'"):
        load_tensors(tmp_path, prefixed("teacher.", ours) | prefixed("student.", other), GROUPS)
    assert not caplog.text

    pipeline = prefixed("first_stage_model.", ours) | prefixed("control.vae.", other)
    assert load_tensors(tmp_path, pipeline, GROUPS).fingerprint() == model.fingerprint()
    torch.save({"ema": other, "model": ours}, tmp_path / "run.pt")
    assert load_model(tmp_path / "run.pt", config=GROUPS).fingerprint() == model.fingerprint()
    assert "'first_stage_model.' is used, not 'control.vae.'" in caplog.text
    assert "'model.' is used, not 'ema.'" in caplog.text


def test_a_pipeline_without_its_vae(tmp_path):
    keys = ["model.diffusion_model.out.2.weight", "cond_stage_model.transformer.text_model.encoder.layers.0.mlp.bias"]
    with pytest.raises(CheckpointError, match=r"nor does it contain one \(its keys start with cond_stage_model, model"):
        load_tensors(tmp_path, dict.fromkeys(keys, torch.ones(1)))
