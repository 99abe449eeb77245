"""The drop-in of `as_diffusers` passes for the original, in pipelines and as a module."""

import copy
import logging

import diffusers
import pytest
import torch
from diffusers.models.autoencoders.vae import DecoderOutput
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from families import CONFIGS, expected, reference, sample
from original_names import original_ldm
from pipelines import PIPELINES, generate, make_pipeline
from safetensors.torch import save_file
from support import error, noise, quick_vae, slow

import halovae
from halovae.errors import InputError


@pytest.fixture
def drop_in(family_bundle):
    return lambda name: halovae.as_diffusers(quick_vae(family_bundle(name), tiles=2))


@pytest.mark.parametrize("title", PIPELINES)
def test_pipelines_that_are_built_with_it(drop_in, title):
    wanted = generate(*make_pipeline(title))
    assert wanted.std() > 0.01
    pipe, call = make_pipeline(title, drop_in(PIPELINES[title][0]))
    pipe.to("cpu")
    pipe.vae.enable_tiling(tile_sample_min_height=16)
    pipe.vae.enable_slicing()
    assert error(generate(pipe, call), wanted) < 1e-3


def test_a_pipeline_in_another_type_than_the_bundle(drop_in):
    wanted = generate(*make_pipeline("sd image to image", dtype=torch.float16))
    result = generate(*make_pipeline("sd image to image", drop_in("sdxl"), dtype=torch.float16))
    assert result.dtype == torch.float16 and error(result, wanted) < 1e-2


def test_results_have_the_inputs_type_until_to_sets_one(drop_in):
    def result_types(adapter):
        x = noise(1, 3, 8, 8).bfloat16()
        return {adapter.encode(x).latent_dist.mean.dtype, adapter.decode(noise(1, 4, 2, 2).bfloat16()).sample.dtype}

    adapter = drop_in("sdxl")
    assert adapter.dtype == torch.float32 and result_types(adapter) == {torch.bfloat16}
    assert result_types(adapter.to("cpu").to(memory_format=torch.channels_last)) == {torch.bfloat16}
    assert result_types(adapter.to(torch.float32)) == {torch.float32}  # though it showed that type already
    assert result_types(adapter.half().cpu()) == {torch.float16}


@pytest.mark.parametrize("name", CONFIGS)
def test_it_has_the_originals_class_even_if_the_bundle_does_not_name_that(drop_in, name, monkeypatch):
    adapter, kind = drop_in(name), type(reference(name))
    assert isinstance(adapter, kind) and type(adapter).__name__ == kind.__name__
    assert type(adapter) in (kind,) and type(adapter) not in (diffusers.AutoencoderDC, diffusers.ModelMixin)
    monkeypatch.setitem(adapter.vae.info.config, "_class_name", "DiffusionPipeline")
    assert type(halovae.as_diffusers(adapter.vae)) is type(adapter)


def test_a_family_that_diffusers_lacks_is_still_a_model(bundle):
    adapter = halovae.as_diffusers(quick_vae(bundle))
    assert isinstance(adapter, diffusers.ModelMixin) and adapter.decode(noise(1, 4, 1, 2, 2)).sample.shape[-1] == 16


def test_from_pipe_takes_it(drop_in):
    pipe, call = make_pipeline("sd image to image", drop_in("sdxl"))
    assert diffusers.StableDiffusionPipeline.from_pipe(pipe).vae is pipe.vae
    wanted = generate(pipe, call)
    pipe.fuse_qkv_projections(unet=False)
    assert torch.equal(generate(pipe, call), wanted)
    pipe.unfuse_qkv_projections(unet=False)


@pytest.mark.parametrize("name", [slow("sdxl"), "wan2.1", slow("h3")])
def test_torch_compile_of_its_methods(drop_in, name):
    """`fullgraph` is in diffusers' own recipe, and allows no break in the graph."""
    adapter = drop_in(name)
    torch.compiler.reset()
    adapter.decode = torch.compile(adapter.decode, fullgraph=True, backend="aot_eager")
    adapter.encode = torch.compile(adapter.encode, fullgraph=True, backend="aot_eager")
    for columns in (2, 3):  # the second size is traced with symbols
        z, x = sample(name, "decoder", 7, 2, columns), sample(name, "encoder", 7, 2, columns)
        assert error(adapter.decode(z, return_dict=False)[0], expected(name, "decoder", z)) < 1e-4
        assert error(adapter.encode(x).latent_dist.parameters, expected(name, "encoder", x)) < 1e-4
    for part, given in (("decoder", z), ("encoder", x)):
        arguments = (given, adapter.hosted.key, part, torch.float16, "nothing", None, [])
        torch.library.opcheck(torch.ops.halovae.run_part, arguments, test_utils="test_faketensor")


def test_a_copy_shares_the_vae_and_has_its_own_type(drop_in):
    pipe, call = make_pipeline("sd image to image", drop_in("sdxl"))
    twin = copy.deepcopy(pipe)
    assert twin.vae is not pipe.vae and twin.vae.vae is pipe.vae.vae
    assert torch.equal(generate(twin, call), generate(pipe, call))
    assert (twin.vae.half().dtype, pipe.vae.dtype) == (torch.float16, torch.float32)


def test_moving_it_away_gives_the_memory_back(drop_in, caplog):
    adapter, z = drop_in("sdxl"), noise(1, 4, 2, 2)
    backend, wanted = adapter.vae._executor.backend, adapter.decode(z).sample
    assert backend.weight_bytes() > 0
    with caplog.at_level(logging.WARNING, "halovae"):
        adapter.to("meta")  # as sequential offload leaves it
    assert backend.weight_bytes() == 0 and not caplog.records
    assert torch.equal(adapter.decode(z).sample, wanted) and backend.weight_bytes() == 0


@pytest.mark.parametrize("level", [{"offload_type": "leaf_level"}, {"num_blocks_per_group": 1}])
def test_group_offload(drop_in, level):
    wanted = generate(*make_pipeline("wan image to video"))
    pipe, call = make_pipeline("wan image to video", drop_in("wan2.1"))
    pipe.enable_group_offload(torch.device("cpu"), **level)
    assert error(generate(pipe, call), wanted) < 1e-3


def test_what_needs_the_weights_is_refused(drop_in, tmp_path):
    adapter = drop_in("sdxl")
    adapter.load_state_dict(adapter.state_dict())
    with pytest.raises(InputError, match="weights are in its bundle"):
        adapter.load_state_dict(reference("sdxl").state_dict(), strict=False)
    with pytest.raises(InputError, match="weights are in its bundle"):
        adapter.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no layers to call"):
        adapter.decoder(noise(1, 4, 2, 2))


def test_an_unknown_latent_scale_is_refused_at_once(tmp_path):
    save_file(original_ldm(reference("flux1")), tmp_path / "vae.safetensors")

    def drop_in_with(**config):
        quick = {"dtype": "float32", "parts": ["decoder"], "whole": True, "rewrites": []}
        config["norm_num_groups"] = 4
        bundle = halovae.export(tmp_path / "vae.safetensors", tmp_path / "bundle", config=config, **quick)
        return halovae.as_diffusers(halovae.load(bundle, backend="torch", device="cpu"))

    with pytest.raises(InputError, match=r"latent scale.*--config.*scaling_factor"):
        drop_in_with()
    assert drop_in_with(scaling_factor=0.5).config.scaling_factor == 0.5


@pytest.mark.parametrize(
    ("offload", "device"),
    [
        ("enable_model_cpu_offload", "cpu"),
        pytest.param("enable_model_cpu_offload", "cuda", marks=pytest.mark.gpu),
        pytest.param("enable_sequential_cpu_offload", "cuda", marks=pytest.mark.gpu),  # accelerate cannot, on a CPU
    ],
)
def test_cpu_offload(family_bundle, offload, device):
    wanted = generate(*make_pipeline("flux image to image"))
    with halovae.load(family_bundle("flux1"), device=device, backend="torch") as vae:
        pipe, call = make_pipeline("flux image to image", halovae.as_diffusers(vae))
        getattr(pipe, offload)(device=device)
        call = {key: value.to(device) if isinstance(value, torch.Tensor) else value for key, value in call.items()}
        assert error(generate(pipe, call), wanted) < 1e-3
        if device == "cuda":
            assert vae._executor.pools["device"].held_bytes == 0


def generate_on_rank_0(group, bundle):
    drop_in = halovae.as_diffusers(halovae.load(bundle, group=group, device="cpu", backend="torch", gather="rank0"))
    if drop_in.vae.rank != 0:
        with pytest.raises(InputError, match="call `follow` here"):
            drop_in.decode(noise(1, 4, 2, 2))
        return drop_in.follow()
    with drop_in.vae:
        return generate(*make_pipeline("flux image to image", drop_in)), generate(*make_pipeline("flux image to image"))


def test_only_rank_0_needs_a_pipeline(family_bundle, ranks):
    (result, wanted), followed = ranks.run(2, generate_on_rank_0, family_bundle("flux1"))
    assert error(result, wanted) < 1e-3 and followed is None


def test_sdxls_upcast_path(drop_in):
    wanted = generate(*make_pipeline("sdxl"))
    pipe, call = make_pipeline("sdxl", drop_in("sdxl").to(torch.float16))
    assert pipe.vae.dtype == torch.float16 and pipe.vae.config.force_upcast
    assert error(generate(pipe, call), wanted) < 1e-3
    assert pipe.vae.dtype == torch.float16


@pytest.mark.parametrize("name", ["wan2.2", "flux2", "h3"])
def test_it_has_the_originals_config(drop_in, name):
    adapter, original = drop_in(name), reference(name)
    assert isinstance(adapter, diffusers.ModelMixin) and adapter.device == torch.device("cpu")
    for key, value in original.config.items():
        if not key.startswith("_") and value is not None:
            assert adapter.config[key] == (list(value) if isinstance(value, tuple) else value), key
    if name == "flux2":
        assert torch.equal(adapter.bn.running_var, original.bn.running_var)


@pytest.mark.parametrize(("name", "frames"), [("wan2.1", 8), ("h3", 17), ("h3", 25)])
def test_frame_counts_output_types_and_generators(drop_in, name, frames):
    adapter, x = drop_in(name), noise(1, 3, frames, 32, 32)
    encoded = adapter.encode(x)
    assert isinstance(encoded, AutoencoderKLOutput)
    assert error(encoded.latent_dist.parameters, expected(name, "encoder", x)) < 1e-4
    ours, theirs = (
        vae.encode(x, return_dict=False)[0].sample(torch.Generator().manual_seed(1))
        for vae in (adapter, reference(name))
    )
    assert error(ours, theirs) < 1e-4
    assert isinstance(adapter.decode(ours), DecoderOutput) and type(adapter.decode(ours, return_dict=False)) is tuple
