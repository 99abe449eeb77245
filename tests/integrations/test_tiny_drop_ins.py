"""A tiny autoencoder in the hosts of its full VAE: diffusers' real pipelines, ComfyUI, and the remote protocol.

For a pipeline, the reference is the same pipeline with the full VAE's own module, which has its own statistics, and
whose two calls convert the latents and run the eager tiny model.
"""

from types import SimpleNamespace

import comfy_double
import diffusers
import pytest
import torch
from diffusers.models.autoencoders.vae import DecoderOutput
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.utils.remote_utils import remote_decode, remote_encode
from families import narrow
from pipelines import PICTURE, PIPELINES, flow_parts, generate
from previews import denormalised, normalised, tiny_bundle, tiny_model
from servers import server_thread
from support import error, noise, quick_vae, slow_except
from torch.nn import functional

import halovae
from halovae.errors import InputError
from halovae.integrations import comfyui


def wan_2_2():
    _, parts, call = PIPELINES["wan text to video"][1]()
    config = {**parts["transformer"].config, "in_channels": 6, "out_channels": 6}
    parts |= {"transformer": diffusers.WanTransformer3DModel.from_config(config), "expand_timesteps": True}
    return diffusers.WanImageToVideoPipeline, parts, call | {"image": PICTURE, "width": 64}


def flux_control():
    """This pipeline takes a posterior for granted."""
    _, parts, call = PIPELINES["flux image to image"][1]()
    config = parts["transformer"].config
    parts["transformer"] = diffusers.FluxTransformer2DModel.from_config(config, in_channels=32, out_channels=16)
    embeds = {key: value for key, value in call.items() if key.endswith("embeds")}
    return diffusers.FluxControlPipeline, parts, embeds | {"control_image": PICTURE}


def flux_2():
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=24,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        timestep_guidance_channels=16,
        axes_dims_rope=(4, 4, 4, 4),
    )
    call = {"prompt_embeds": noise(1, 4, 8), "image": PICTURE.resize((64, 64))}
    return diffusers.Flux2Pipeline, flow_parts(transformer), call


def known(title, *shape, **settings):
    return *PIPELINES[title], shape, settings


CASES = {
    "wan 2.1, not told": known("wan image to video", 4, 8, 4),
    "wan 2.1": known("wan text to video", 4, 8, 4, full_vae="wan2.1"),
    "wan 2.2": ("wan2.2", wan_2_2, (6, 16, 4), {}),
    "qwen-image": known("qwen-image image to image", 4, 8, 4),
    "sana video": known("sana image to video", 4, 8, 4, full_vae="wan2.1"),
    "sd": known("sd image to image", 4, 4),
    "sd, with a scale": known("sd image to image", 4, 4, vae_scale=0.25, vae_shift=0.0),
    "sdxl": known("sdxl", 4, 4, full_vae="sdxl"),
    "flux.1": known("flux image to image", 4, 2),
    "flux.1 control": ("flux1", flux_control, (4, 2), {}),
    "flux.2": ("flux2", flux_2, (6, 2), {"full_vae": "flux.2", "has_pools": True}),
    "hunyuan video": known("hunyuan video 1.0", 4, 8, 4, full_vae="hunyuan-video"),
    "hunyuan video 1.5": known("hunyuan video 1.5", 4, 16, 4, full_vae="hunyuan-video-1.5"),
    "ltx": known("ltx image to video", 8, 32, 8, full_vae="ltx-2"),
    "ltx-2": known("ltx-2 image to video", 8, 32, 8, full_vae="ltx-2"),
    "cogvideox": known("cogvideox image to video", 4, 8, 4, full_vae="cogvideox"),
}


def with_calls_of(model, vae):
    """Gives the full VAE the calls of the tiny network, which takes normalised latents unless it is CogVideoX's."""
    takes_raw = isinstance(vae, diffusers.AutoencoderKLCogVideoX)

    def run(part, x):
        return model.run(part, x) if x.ndim == 5 else model.run(part, x[:, :, None])[:, :, 0]

    def encode(x, return_dict=True):
        latents = run("encoder", x) if takes_raw else denormalised(vae, run("encoder", x))
        return AutoencoderKLOutput(SimpleNamespace(mode=lambda: latents, sample=lambda generator: latents))

    def decode(z, *timestep, **options):
        return DecoderOutput(run("decoder", z if takes_raw else normalised(vae, z)))

    vae.encode, vae.decode = encode, decode
    return vae


@pytest.mark.parametrize("title", slow_except(CASES, "wan 2.1, not told", "flux.2", "ltx-2"))
def test_a_pipeline_of_the_full_vae(bundle_cache, title):
    name, make, shape, settings = CASES[title]
    drop_in = halovae.as_diffusers(quick_vae(tiny_bundle(bundle_cache, tiny_model(*shape, **settings))))
    network = tiny_model(*shape, has_pools=True) if "has_pools" in settings else tiny_model(*shape)
    original = narrow(name, scaling_factor=0.7) if name == "cogvideox" else narrow(name)
    if name == "ltx0.9.5":  # or its pipeline would add noise for the decoder
        original.register_to_config(timestep_conditioning=False)
    torch.manual_seed(0)
    kind, parts, call = make()
    wanted = generate(kind(vae=with_calls_of(network, original), **parts), call)
    assert wanted.std() > 0.01
    assert error(generate(kind(vae=drop_in, **parts), call), wanted) < 1e-4


def test_taeh3s_drop_in_has_the_pixels_and_the_windows_of_h3(bundle_cache):
    model = tiny_model(6, 16, 4, full_vae="minimax-h3")
    drop_in, original = halovae.as_diffusers(quick_vae(tiny_bundle(bundle_cache, model))), narrow("h3")
    mean, std = (torch.tensor(values).view(3, 1, 1, 1) for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    colours = noise(1, 3, 22, 16, 32).sigmoid()
    (posterior,) = drop_in.encode((colours - mean) / std, return_dict=False)
    latents = posterior.sample(generator=torch.Generator())
    assert error(latents, model.encode(2 * colours - 1)) < 1e-4
    assert error(drop_in.decode(latents).sample * std + mean, (model.decode(latents) + 1) / 2) < 1e-4
    assert isinstance(drop_in, type(original))
    assert (drop_in.tokens_chunk_size, drop_in.config.clip_length) == (original.tokens_chunk_size, 17)


def test_a_network_for_the_full_vaes_own_latents_needs_its_statistics(bundle_cache):
    bare = tiny_model(16, 8, 4, has_vae_scale=True)
    with pytest.raises(InputError, match="full_vae"):
        halovae.as_diffusers(quick_vae(tiny_bundle(bundle_cache, bare)))
    told = tiny_model(16, 8, 4, has_vae_scale=True, full_vae="wan2.1")
    config = halovae.as_diffusers(quick_vae(tiny_bundle(bundle_cache, told))).config
    released = diffusers.AutoencoderKLWan(base_dim=4).config
    assert (config.latents_mean, config.latents_std) == (released.latents_mean, released.latents_std)


@pytest.mark.parametrize("name", ["wan2.1", "flux.2"])
def test_the_bundle_node_exchanges_what_comfyui_has_for_the_full_vae(bundle_cache, tmp_path, monkeypatch, name):
    comfy_double.install(monkeypatch, tmp_path)
    model = tiny_model(16, 8, 4, full_vae=name) if name == "wan2.1" else tiny_model(32, 8, full_vae=name)
    (tmp_path / "halovae").mkdir(exist_ok=True)
    (tmp_path / "halovae/tiny").symlink_to(tiny_bundle(bundle_cache, model))
    node = comfyui.NODE_CLASS_MAPPINGS["HalovaeLoadBundle"]
    widgets = node.INPUT_TYPES()["required"].items()
    defaults = {key: kind[0] if isinstance(kind, list) else options[0]["default"] for key, (kind, *options) in widgets}
    (vae,) = getattr(node(), node.FUNCTION)(**defaults | {"backend": "torch"})

    colours = noise(1, 32, 48, 3).sigmoid()
    latents = model.encode(2 * colours.movedim(-1, 0)[None] - 1)
    if name == "wan2.1":
        in_comfyui = denormalised(diffusers.AutoencoderKLWan(base_dim=4), latents)
    else:
        in_comfyui = functional.pixel_unshuffle(latents[:, :, 0], 2)
    assert vae.latent_channels == in_comfyui.shape[1]
    assert error(vae.encode(colours), in_comfyui) < 1e-4
    wanted = ((model.decode(latents)[0] + 1) / 2).clamp(0, 1).movedim(0, -1)
    assert error(vae.decode(in_comfyui).reshape(wanted.shape), wanted) < 1e-4


@pytest.mark.filterwarnings("ignore:.*do_scaling")
def test_a_remote_client_may_state_the_full_vaes_scale(bundle_cache):
    model, scale = tiny_model(4, 2), {"scaling_factor": 0.3611, "shift_factor": 0.1159}
    z, x = noise(1, 4, 1, 4, 6), noise(1, 3, 1, 8, 12)
    with server_thread(quick_vae(tiny_bundle(bundle_cache, model))) as url:
        pixels = remote_decode(f"{url}/decode", z[:, :, 0].contiguous(), output_type="pt", return_type="pt", **scale)
        latents = remote_encode(f"{url}/encode", x[:, :, 0].contiguous(), **scale)
    assert error(pixels, model.decode(z)[:, :, 0]) < 1e-4 and error(latents, model.encode(x)[:, :, 0]) < 1e-4
