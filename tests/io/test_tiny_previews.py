"""A tiny autoencoder decodes the latent files of its full VAE, and refuses those that it would decode wrongly."""

import diffusers
import numpy as np
import pytest
import torch
from families import reference
from media_files import read_frames
from original_names import original_taesd
from previews import denormalised, normalised, tiny_bundle, tiny_model
from safetensors.torch import load_file, save_file
from support import error, noise, quick_vae, slow_except
from tiny_autoencoders import taehv_tensors
from torch.nn import functional

from halovae.errors import CheckpointError, InputError
from halovae.io.decoding import decode_file
from halovae.io.encoding import encode_file
from halovae.io.media import write_clip
from halovae.models import load_model

# The shape and the settings of a tiny autoencoder for each narrow VAE.
TINY_OF = {
    "wan2.1": ((4, 8, 4), {}),
    "qwen-image": ((4, 8, 4), {}),
    "wan2.2": ((6, 16, 4), {}),
    "hunyuan1.5": ((4, 16, 4), {"full_vae": "hunyuan-video-1.5"}),
    "hunyuan1.0": ((4, 8, 4), {"full_vae": "hunyuan-video"}),
    "cogvideox": ((4, 8, 4), {"full_vae": "cogvideox"}),
    "ltx2.3": ((8, 32, 8), {"full_vae": "ltx-2"}),
    "h3": ((6, 16, 4), {"full_vae": "minimax-h3"}),
    "sdxl": ((4, 4), {"full_vae": "sdxl"}),
    "flux1": ((4, 2), {"full_vae": "flux.1"}),
    "flux2": ((6, 2), {"full_vae": "flux.2", "has_pools": True}),
}


@pytest.fixture
def tiny(bundle_cache):
    """Returns a tiny autoencoder's model and its loaded bundle."""

    def make(*shape, **settings):
        model = tiny_model(*shape, **settings)
        return model, quick_vae(tiny_bundle(bundle_cache, model))

    return make


def media(folder, frames, height=64, width=96):
    path = folder / ("in.png" if frames == 1 else "in.mkv")
    write_clip(path, iter(noise(frames, height, width, 3).sigmoid().numpy()), None)
    return path


def decoded(vae, path, space=None):
    out = path.with_name(f"frames {len(list(path.parent.iterdir()))}")
    decode_file(vae, path, out, latent_space=space)
    return read_frames(out)


def assert_shows(frames, pixels):
    """The frames are those of these (1, C, T, H, W) pixels, as far as bytes can be."""
    colours = ((pixels[0, :, : len(frames)] + 1) / 2).clamp(0, 1).permute(1, 2, 3, 0)
    assert frames.shape == colours.shape and colours.std() > 0.02
    assert (frames - colours).abs().max() < 0.6 / 255


def save_as_comfy(path, latents):
    save_file({"latent_tensor": latents.contiguous(), "latent_format_version_0": torch.empty(0)}, path)
    return path


@pytest.mark.parametrize("name", slow_except(TINY_OF, "wan2.1", "flux2"))
def test_the_files_that_the_full_vae_writes(family_bundle, tiny, tmp_path, name):
    (shape, settings), full = TINY_OF[name], quick_vae(family_bundle(name))
    (model, vae), length = tiny(*shape, **settings), 1 if full.info.traits.is_image_model else 6
    source = media(tmp_path, length)
    encode_file(full, source, tmp_path / "vae.safetensors")
    encode_file(full, source, tmp_path / "diffusion.safetensors", latent_space="diffusion")
    encode_file(full, source, tmp_path / "comfy.latent")
    latents = load_file(tmp_path / "vae.safetensors")["latents"]
    wanted = model.decode(latents if name == "cogvideox" else normalised(reference(name), latents))
    for file in ("vae.safetensors", "diffusion.safetensors", "comfy.latent"):
        frames = decoded(vae, tmp_path / file)
        assert len(frames) == length
        assert_shows(frames, wanted)


@pytest.mark.parametrize("takes_wans_own", [False, True], ids=["TAEHV", "LightTAE"])
def test_other_programs_files_for_wan(tiny, tmp_path, takes_wans_own):
    model, vae = tiny(16, 8, 4, full_vae="wan2.1", has_vae_scale=takes_wans_own)
    for_diffusion = noise(1, 16, 3, 2, 3)
    own = denormalised(diffusers.AutoencoderKLWan(base_dim=4), for_diffusion)
    np.save(tmp_path / "own.npy", own)
    torch.save(for_diffusion, tmp_path / "diffusion.pt")
    wanted = model.decode(own if takes_wans_own else for_diffusion)
    assert_shows(decoded(vae, tmp_path / "own.npy", "vae"), wanted)
    assert_shows(decoded(vae, tmp_path / "diffusion.pt", "diffusion"), wanted)
    assert_shows(decoded(vae, save_as_comfy(tmp_path / "z.latent", own)), wanted)
    with pytest.raises(InputError, match="does not say which space"):
        decoded(vae, tmp_path / "own.npy")


def test_other_programs_files_for_flux_2(tiny, tmp_path):
    (shape, settings), full, for_diffusion = TINY_OF["flux2"], reference("flux2"), noise(1, 6, 4, 8)
    model, vae = tiny(*shape, **settings)
    packed, wanted = functional.pixel_unshuffle(for_diffusion, 2), model.decode(for_diffusion[:, :, None])
    for name, latents in {
        "packed": packed,
        "unpacked": for_diffusion,
        "own": denormalised(full, for_diffusion),
    }.items():
        np.save(tmp_path / f"{name}.npy", latents)
    assert_shows(decoded(vae, tmp_path / "packed.npy"), wanted)
    assert_shows(decoded(vae, tmp_path / "unpacked.npy", "diffusion"), wanted)
    assert_shows(decoded(vae, save_as_comfy(tmp_path / "z.latent", packed)), wanted)
    with pytest.raises(InputError, match="latents_mean and latents_std"):
        decoded(vae, tmp_path / "own.npy", "vae")

    std = (full.bn.running_var + full.config.batch_norm_eps).sqrt()
    _, told = tiny(
        *shape, **settings, latents_mean=tuple(full.bn.running_mean.tolist()), latents_std=tuple(std.tolist())
    )
    assert_shows(decoded(told, tmp_path / "own.npy", "vae"), wanted)


def test_unknown_statistics_are_not_guessed(tiny, tmp_path):
    _, vae = tiny(16, 8, 4)
    with pytest.raises(InputError, match="full_vae"):
        decoded(vae, save_as_comfy(tmp_path / "z.latent", noise(1, 16, 2, 2, 3)))
    with pytest.raises(InputError, match="full_vae"):
        decoded(vae, tmp_path / "z.latent", "vae")
    with pytest.raises(InputError, match="full_vae"):
        encode_file(vae, media(tmp_path, 1), tmp_path / "z.npy", latent_space="vae")


@pytest.mark.parametrize(
    ("name", "shape", "settings", "message"),
    [
        ("wan2.1", (4, 8, 4), {"full_vae": "hunyuan-video"}, "wan family, and this is TAEHV for HunyuanVideo"),
        ("wan2.1", (6, 16, 4), {}, "other channels or another stride"),
        ("flux1", (4, 4), {"full_vae": "sdxl"}, "other channels or another stride"),
        ("sdxl", (4, 4), {"full_vae": "sd1.5"}, "scale of 0.13025, and this is TAESD for SD 1.5 with 0.18215"),
        ("sdxl", (4, 8, 4), {}, "autoencoder-kl family"),
    ],
)
def test_the_file_of_another_full_vae_is_refused(family_bundle, tiny, tmp_path, name, shape, settings, message):
    encode_file(quick_vae(family_bundle(name)), media(tmp_path, 1, 32, 48), tmp_path / "z.safetensors")
    with pytest.raises(InputError, match=message):
        decoded(tiny(*shape, **settings)[1], tmp_path / "z.safetensors")


@pytest.mark.parametrize("space", [None, "vae", "diffusion"])
@pytest.mark.parametrize("suffix", [".safetensors", ".npy"])
def test_its_own_files_keep_every_frame(tiny, tmp_path, space, suffix):
    """`vae.encode` makes one latent frame of four frames, which decodes to one."""
    model, vae = tiny(16, 8, 4, full_vae="wan2.1")
    source = media(tmp_path, 4, 16, 24)
    encode_file(vae, source, tmp_path / f"z{suffix}", latent_space=space)
    pixels = 2 * read_frames(source).permute(3, 0, 1, 2)[None] - 1
    wanted = model.decode(model.encode(torch.cat([pixels, pixels[:, :, -1:]], dim=2)))
    frames = decoded(vae, tmp_path / f"z{suffix}", (space or "diffusion") if suffix == ".npy" else None)
    assert len(frames) == (5 if suffix == ".npy" else 4)
    assert_shows(frames, wanted)


@pytest.mark.parametrize("full_vae", ["cogvideox", "minimax-h3"])
@pytest.mark.parametrize("frames", [2, 8])
def test_so_do_those_of_the_forms_that_cut_frames(tiny, tmp_path, full_vae, frames):
    model, vae = tiny(16, 8, 4, full_vae=full_vae)
    source = media(tmp_path, frames, 16, 24)
    encode_file(vae, source, tmp_path / "z.safetensors")
    pixels = 2 * read_frames(source).permute(3, 0, 1, 2)[None] - 1
    padded = functional.pad(pixels, (0, 0, 0, 0, 0, 9 - frames), "replicate")
    found = decoded(vae, tmp_path / "z.safetensors")
    assert len(found) == frames
    assert_shows(found, model.decode(model.encode(padded)))


def test_it_writes_what_comfyui_has_for_the_full_vae(tiny, tmp_path):
    source = media(tmp_path, 1, 16, 24)
    pixels = 2 * read_frames(source).permute(3, 0, 1, 2)[None] - 1
    for name, convert in {"sdxl": lambda z: z / 0.13025, "flux2": lambda z: functional.pixel_unshuffle(z, 2)}.items():
        model, vae = tiny(*TINY_OF[name][0], **TINY_OF[name][1])
        encode_file(vae, source, tmp_path / "z.latent")
        latents = model.encode(pixels)
        assert error(load_file(tmp_path / "z.latent")["latent_tensor"], convert(latents[:, :, 0])) < 1e-4
        assert_shows(decoded(vae, tmp_path / "z.latent"), model.decode(latents))


@pytest.mark.parametrize(
    ("name", "title", "shares_vae_space"),
    [
        ("taew2_1", "Wan 2.1", False),
        ("lighttaew2_1", "Wan 2.1", True),
        ("taehv", "HunyuanVideo", False),
        ("taecvx_fp16", "CogVideoX", True),
        ("taew2_2", None, False),  # these weights do not have its channels
        ("taehv_tuned", None, False),
    ],
)
def test_a_released_name_tells_the_full_vae(tmp_path, name, title, shares_vae_space):
    save_file(taehv_tensors("taecvx"), tmp_path / f"{name}.safetensors")
    full = load_model(tmp_path / f"{name}.safetensors").traits.full_vae
    assert (full.title, full.shares_vae_space) == (title, shares_vae_space)
    assert load_model(tmp_path, config={"full_vae": "hunyuan-video"}).traits.full_vae.title == "HunyuanVideo"
    with pytest.raises(CheckpointError, match="full_vae must be one of wan2"):
        load_model(tmp_path, config={"full_vae": "wan"})


def test_taesds_names_are_those_of_its_files_or_its_folder(tmp_path):
    torch.save(original_taesd(reference("taesd"), "decoder"), tmp_path / "taesdxl_decoder.pth")
    reference("taesd").save_pretrained(tmp_path / "taesd")
    assert load_model(tmp_path / "taesdxl_decoder.pth").traits.full_vae.space.scale == 0.13025
    assert load_model(tmp_path / "taesd").traits.full_vae.space.scale == 0.18215
    assert load_model(reference("taesd")).traits.full_vae.space is None
