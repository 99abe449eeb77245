"""2D autoencoders that have no family, against their own modules."""

import json
import shutil

import diffusers
import families
import pytest
import torch
import without_family
from kernel_runners import compiled_on_the_cpu
from safetensors.torch import load_file, save_file
from support import buffers_of_nan, error, noise, run_on_rank, run_part, slow, slow_except
from without_family import MAKERS, new_module, result_of

import halovae
from halovae.bundle.engine_records import read_builds
from halovae.bundle.folder import Bundle
from halovae.bundle.metrics import TOLERANCES
from halovae.bundle.traits import PARTS
from halovae.errors import CheckpointError, InputError


def cases(name, bundle, size=(7, 5)):
    """Yields each part with an input and the module's own result."""
    traits = Bundle(bundle).manifest.traits
    for part in PARTS:
        x = noise(2, traits.input_channels(part), *(side * traits.input_scale(part) for side in size))
        yield part, x, result_of(without_family.module(name), part, x)


@pytest.mark.parametrize("name", slow_except(MAKERS, "sana", "own"))
def test_in_bands_and_on_ranks(converted, ranks, name):
    bundle = converted(name)
    for part, x, expected in [*cases(name, bundle), *cases(name, bundle, (2, 3))]:  # DC-AE branches on so few
        for tiles in (1, 3):
            assert error(run_on_rank(None, bundle, part, x, tiles=tiles), expected) < 1e-4
        for result in ranks.run(2, run_on_rank, bundle, part, x):
            assert error(result, expected) < 1e-4


def run_compiled_kernels(group, bundle, part, x, tiles):
    options = {"backend": "triton", "device": "cpu", "group": group, "tiles": tiles}
    with compiled_on_the_cpu(), buffers_of_nan(), halovae.load(bundle, **options) as vae:
        return run_part(vae, part, x)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MAKERS)
def test_through_the_compiled_kernels(converted, ranks, name):
    bundle = converted(name)
    for part, x, expected in cases(name, bundle, (3, 2)):
        for tiles in (1, 3):
            assert error(run_compiled_kernels(None, bundle, part, x, tiles), expected) < 1e-4
        for result in ranks.run(2, run_compiled_kernels, bundle, part, x, 1):
            assert error(result, expected) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["sana", "hunyuan-image", "own"])
def test_float16(converted, name):
    bundle = converted(name, "float16")
    for part, x, expected in cases(name, bundle, (3, 2)):
        assert error(run_compiled_kernels(None, bundle, part, x, 2), expected) < TOLERANCES["float16"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MAKERS)
def test_tensorrt_builds_every_stage(converted, tmp_path, name):
    bundle = Bundle(shutil.copytree(converted(name, "float16"), tmp_path / "bundle"))
    halovae.build(bundle.path, backend="tensorrt-rtx", max_size=(64, 96), gpus=2)
    (build,) = read_builds(bundle, "tensorrt-rtx")
    for part in PARTS:
        assert build.engines[part].keys() == bundle.part(part).stages.keys()


@pytest.mark.parametrize("name", [slow("hunyuan-image"), "own"])
def test_validation_is_against_the_module(converted, name):
    bundle = converted(name)
    source = without_family.module(name) if name == "own" else bundle.parent / "vae"
    report = halovae.validate(bundle, checkpoint=source, size=(16, 24), device="cpu")
    assert report.passed and report.setup["reference"] == "source"


@pytest.mark.exhaustive
def test_an_autoencoder_kl_gets_the_stages_of_its_family(tmp_path):
    """So it also gets every rewrite and every kernel."""
    module = families.reference("sdxl")
    by_hand, forced = (
        Bundle(halovae.export(module, tmp_path / str(family), dtype="float16", family=family))
        for family in (None, "converted")
    )
    assert forced.manifest.family == "converted"
    for part in PARTS:
        work = [
            [(stage.conv_multiplications, stage.matmul_multiplications) for stage in stages]
            for stages in (each.part(part).stages_of(each.part(part).programs).values() for each in (by_hand, forced))
        ]
        assert len(work[0]) == len(work[1])
        assert by_hand.part(part).plain_multiplications == forced.part(part).plain_multiplications


# Folders


@pytest.fixture
def folder(tmp_path):
    without_family.module("sana").save_pretrained(tmp_path / "vae")
    return tmp_path / "vae"


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_code_in_a_folder_is_never_run(folder, tmp_path):
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass MyAutoencoder: pass")
    change_config(folder, _class_name="MyAutoencoder", auto_map={"AutoModel": "mine.MyAutoencoder"})
    with pytest.raises(CheckpointError, match="runs no code from a folder"):
        halovae.export(folder, tmp_path / "bundle")
    assert not (tmp_path / "ran").exists()


def test_a_folder_that_diffusers_would_load_in_part_is_refused(folder, tmp_path):
    path = folder / "diffusion_pytorch_model.safetensors"
    tensors = load_file(path)
    save_file({key: tensor for key, tensor in tensors.items() if key != "decoder.conv_in.bias"}, path.with_name("new"))
    path.with_name("new").replace(path)
    with pytest.raises(CheckpointError, match=r"decoder\.conv_in\.bias"):
        halovae.export(folder, tmp_path / "bundle")


def test_a_setting_that_would_be_ignored_is_refused(folder, tmp_path):
    with pytest.raises(CheckpointError, match="found scaling_facter"):
        halovae.export(folder, tmp_path / "bundle", config={"scaling_facter": 2})
    change_config(folder, use_blur=True)
    with pytest.raises(CheckpointError, match=r"would ignore .*use_blur"):
        halovae.export(folder, tmp_path / "bundle")


# Hosts


def sana_pipeline():
    transformer = diffusers.SanaTransformer2DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=4,
        num_layers=1,
        num_cross_attention_heads=2,
        cross_attention_head_dim=4,
        cross_attention_dim=8,
        caption_channels=8,
        sample_size=32,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.SanaPipeline(None, None, new_module("sana"), families.randomised(transformer), scheduler)


def picture_of(pipe):
    pipe.set_progress_bar_config(disable=True)
    text = {"prompt_embeds": noise(1, 4, 8), "prompt_attention_mask": torch.ones(1, 4), "negative_prompt": None}
    size = {"height": 32, "width": 64, "use_resolution_binning": False}
    options = {"guidance_scale": 1, "num_inference_steps": 2, "output_type": "pt"}
    return pipe(**text, **size, **options, generator=torch.Generator().manual_seed(0)).images


@pytest.mark.exhaustive
def test_sanas_pipeline(converted, shared_cache):
    pipe = sana_pipeline()
    original, expected = pipe.vae, picture_of(pipe)
    halovae.accelerate(pipe, device="cpu", tiles=2)
    assert pipe.vae is not original and isinstance(pipe.vae, diffusers.AutoencoderDC)
    assert error(picture_of(pipe), expected) < 1e-4
    x = noise(1, 3, 16, 24)
    assert error(pipe.vae.encode(x).latent, original.encode(x).latent) < 1e-4
    assert halovae.restore(pipe).vae is original

    pipe.vae = halovae.as_diffusers(halovae.load(converted("sana"), device="cpu"))
    assert error(picture_of(pipe), expected) < 1e-4


class Kandinsky:
    def __init__(self, movq):
        self.movq = movq


@pytest.mark.exhaustive
def test_a_vq_model_decodes_with_its_codebook_and_without(converted, shared_cache):
    original, z = new_module("vq"), noise(1, 4, 5, 3)
    pipe = halovae.accelerate(Kandinsky(original), device="cpu")
    assert pipe.movq is not original
    for options in ({}, {"force_not_quantize": True}):
        assert error(pipe.movq.decode(z, **options)["sample"], original.decode(z, **options).sample) < 1e-4
    assert halovae.restore(pipe).movq is original

    from_a_bundle = halovae.as_diffusers(halovae.load(converted("vq"), device="cpu"))
    assert error(from_a_bundle.decode(z).sample, original.decode(z).sample) < 1e-4
    with pytest.raises(InputError, match="export it again with force_not_quantize set to True"):
        from_a_bundle.decode(z, force_not_quantize=True)


def test_a_users_own_autoencoder_keeps_its_calls_and_its_gradients(shared_cache):
    original, x = new_module("own"), noise(1, 3, 12, 8).requires_grad_()
    fast = halovae.accelerate(original, device="cpu")
    assert fast is not original and isinstance(fast, without_family.OwnAutoencoder)
    results = [vae.decode(latents=vae.encode(x)) for vae in (fast, original)]
    assert error(*(result.detach() for result in results)) < 1e-4
    assert error(*(torch.autograd.grad(result.square().sum(), x)[0] for result in results)) < 1e-4


@pytest.mark.exhaustive
def test_an_argument_that_the_export_lacks_is_refused(shared_cache):
    vae = diffusers.AsymmetricAutoencoderKL(down_block_out_channels=(8,), up_block_out_channels=(8,), norm_num_groups=4)
    fast, z = halovae.accelerate(families.randomised(vae), device="cpu"), noise(1, 4, 8, 8)
    assert error(fast.decode(z).sample, vae.decode(z).sample) < 1e-4
    with pytest.raises(InputError, match="without `image`"):
        fast.decode(z, image=noise(1, 3, 8, 8), mask=torch.ones(1, 1, 8, 8))
