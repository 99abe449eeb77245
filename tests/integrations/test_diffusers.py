"""Real pipelines give the same output with the drop-in as with their own VAE."""

import diffusers
import pytest
import torch
from diffusers.models.autoencoders.vae import DecoderOutput
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from families import expected, reference
from PIL import Image
from support import error, noise, shared_vae

import halovae
from halovae.errors import InputError

PICTURE = Image.fromarray((noise(32, 48, 3).sigmoid() * 255).byte().numpy())
NO_TEXT = {"tokenizer": None, "text_encoder": None}
NO_TEXT_2 = {**NO_TEXT, "tokenizer_2": None, "text_encoder_2": None}


def flow_parts(transformer, text=NO_TEXT):
    return {**text, "transformer": transformer, "scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}


def wan(kind, channels, **call):
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=channels,
        out_channels=4,
        text_dim=8,
        freq_dim=16,
        ffn_dim=16,
        num_layers=1,
    )
    return (
        kind,
        flow_parts(transformer),
        {"prompt_embeds": noise(1, 4, 8), "guidance_scale": 1, "num_frames": 9, **call},
    )


def qwen_image():
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        axes_dims_rope=(8, 4, 4),
    )
    call = {
        "prompt_embeds": noise(1, 4, 8),
        "prompt_embeds_mask": torch.ones(1, 4, dtype=torch.long),
        "true_cfg_scale": 1,
    }
    return diffusers.QwenImagePipeline, flow_parts(transformer), call


def sdxl():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=8,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=20,
    )
    parts = {**NO_TEXT_2, "unet": unet, "scheduler": diffusers.EulerDiscreteScheduler(), "add_watermarker": False}
    call = {"prompt_embeds": noise(1, 4, 8), "pooled_prompt_embeds": noise(1, 8), "guidance_scale": 1}
    return diffusers.StableDiffusionXLPipeline, parts, call


def flux_image_to_image():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    call = {"prompt_embeds": noise(1, 4, 8), "pooled_prompt_embeds": noise(1, 8), "image": PICTURE, "strength": 0.5}
    return diffusers.FluxImg2ImgPipeline, flow_parts(transformer, NO_TEXT_2), call


PIPELINES = {
    "wan text to video": ("wan2.1", lambda: wan(diffusers.WanPipeline, 4)),
    "wan image to video": ("wan2.1", lambda: wan(diffusers.WanImageToVideoPipeline, 12, image=PICTURE)),
    "qwen-image": ("qwen-image", qwen_image),
    "sdxl": ("sdxl", sdxl),
    "flux image to image": ("flux1", flux_image_to_image),
}


def generate(pipe, call):
    pipe.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    return pipe(**call, height=32, width=48, num_inference_steps=2, generator=generator, output_type="pt")[0]


@pytest.fixture
def drop_in(family_bundle):
    return lambda name: halovae.as_diffusers(shared_vae(family_bundle(name), tiles=2))


@pytest.mark.parametrize("title", PIPELINES)
def test_pipelines(drop_in, title):
    torch.manual_seed(0)
    name, make = PIPELINES[title]
    kind, parts, call = make()
    pipe = kind(vae=reference(name), **parts)
    wanted = generate(pipe, call)
    assert wanted.std() > 0.01
    pipe.vae = drop_in(name)
    assert error(generate(pipe, call), wanted) < 1e-3

    built = kind(vae=drop_in(name), **parts).to("cpu")
    built.vae.enable_tiling(tile_sample_min_height=16)
    built.vae.enable_slicing()
    assert error(generate(built, call), wanted) < 1e-3


@pytest.mark.parametrize(
    ("offload", "device"),
    [
        ("enable_model_cpu_offload", "cpu"),
        pytest.param("enable_model_cpu_offload", "cuda", marks=pytest.mark.gpu),
        pytest.param("enable_sequential_cpu_offload", "cuda", marks=pytest.mark.gpu),  # accelerate cannot, on a CPU
    ],
)
def test_cpu_offload(family_bundle, offload, device):
    torch.manual_seed(0)
    kind, parts, call = flux_image_to_image()
    wanted = generate(kind(vae=reference("flux1"), **parts), call)
    with halovae.load(family_bundle("flux1"), device=device, backend="torch") as vae:
        pipe = kind(vae=halovae.as_diffusers(vae), **parts)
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
    torch.manual_seed(0)
    kind, parts, call = flux_image_to_image()
    with drop_in.vae:
        return generate(kind(vae=drop_in, **parts), call), generate(kind(vae=reference("flux1"), **parts), call)


def test_only_rank_0_needs_a_pipeline(family_bundle, ranks):
    (result, wanted), followed = ranks.run(2, generate_on_rank_0, family_bundle("flux1"))
    assert error(result, wanted) < 1e-3 and followed is None


def test_sdxls_upcast_path(drop_in):
    torch.manual_seed(0)
    kind, parts, call = sdxl()
    wanted = generate(kind(vae=reference("sdxl"), **parts), call)
    pipe = kind(vae=drop_in("sdxl").to(torch.float16), **parts)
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
