"""ComfyUI's .latent, whose space depends on the family."""

import json

import families
import pytest
import torch
from media_files import read_frames
from safetensors.torch import load_file, save_file
from support import error, noise, quick_vae
from torch.nn import functional

from halovae.errors import InputError
from halovae.io.decoding import decode_file
from halovae.io.encoding import encode_file
from halovae.io.media import write_clip

NAMES = ("seedvr2", "h3", "flux2", "wan2.1", "sdxl")


def as_comfy_has_them(name, z):
    """Takes the VAE's own (1, C, T, H, W)."""
    if name == "seedvr2":
        return z * 0.9152
    if name == "h3":
        config = families.reference(name).config
        mean, std = (torch.tensor(values).view(-1, 1, 1, 1) for values in (config.latents_mean, config.latents_std))
        return (z - mean) / std
    if name == "flux2":
        return families.reference(name).bn(functional.pixel_unshuffle(z[:, :, 0], 2))
    return z[:, :, 0] if name == "sdxl" else z


def save_as_comfy(path, latents, metadata=None):
    save_file({"latent_tensor": latents.contiguous(), "latent_format_version_0": torch.empty(0)}, path, metadata)


@pytest.fixture
def vae(name, bundle, family_bundle):
    return quick_vae(bundle if name == "seedvr2" else family_bundle(name))


def decoded(vae, path, space=None):
    out = path.with_name(f"frames of {path.name.replace('.', ' ')}")
    decode_file(vae, path, out, latent_space=space)
    return read_frames(out)


@pytest.mark.parametrize("name", NAMES)
def test_reading(vae, name, tmp_path):
    z = noise(1, vae.info.latent_channels, 1, 2, 8)
    torch.save(z, tmp_path / "own.pt")
    save_as_comfy(tmp_path / "comfy.latent", as_comfy_has_them(name, z))
    assert error(decoded(vae, tmp_path / "comfy.latent"), decoded(vae, tmp_path / "own.pt", "vae")) < 1e-3


@pytest.mark.parametrize("name", NAMES)
def test_writing(vae, name, tmp_path):
    write_clip(tmp_path / "in.png", noise(1, 32, 48, 3).sigmoid().numpy(), None)
    for file in ("own.safetensors", "comfy.latent"):
        encode_file(vae, tmp_path / "in.png", tmp_path / file)
    expected = as_comfy_has_them(name, load_file(tmp_path / "own.safetensors")["latents"])
    assert error(load_file(tmp_path / "comfy.latent")["latent_tensor"], expected) < 1e-5


@pytest.mark.parametrize("name", ["seedvr2"])
def test_seedvr2_with_time_folded_into_the_channels(vae, name, tmp_path):
    latents = as_comfy_has_them(name, noise(1, 4, 3, 2, 3))
    save_as_comfy(tmp_path / "plain.latent", latents)
    save_as_comfy(tmp_path / "folded.latent", latents.flatten(1, 2))
    frames = decoded(vae, tmp_path / "folded.latent")
    assert len(frames) == 9 and torch.equal(frames, decoded(vae, tmp_path / "plain.latent"))


@pytest.mark.parametrize("name", ["seedvr2", "h3", "flux2"])
def test_a_file_of_the_first_release_is_in_the_vaes_own_space(vae, name, tmp_path):
    info = vae.info
    z = noise(1, info.latent_channels, 1, 2, 8)
    size = {"frames": 1, "height": 2 * info.stride, "width": 8 * info.stride}
    recorded = {"format": 1, "space": "vae", "family": info.family, **size, "rate": None}
    save_as_comfy(tmp_path / "old.latent", z if info.time_stride else z[:, :, 0], {"halovae": json.dumps(recorded)})
    torch.save(z, tmp_path / "own.pt")
    assert torch.equal(decoded(vae, tmp_path / "old.latent"), decoded(vae, tmp_path / "own.pt", "vae"))


@pytest.mark.parametrize("name", ["wan2.1"])
def test_a_space_that_comfyui_would_misread_is_refused(vae, name, tmp_path):
    with pytest.raises(InputError, match="in vae space"):
        encode_file(vae, tmp_path / "in.png", tmp_path / "z.latent", latent_space="diffusion")


def test_a_tiny_autoencoder_takes_comfyuis_latents_only_if_it_knows_their_scale(family_bundle, tmp_path):
    bare, told = quick_vae(family_bundle("taesd")), quick_vae(family_bundle("taesd", config={"vae_scale": 0.25}))
    z = noise(1, 4, 2, 3)
    save_as_comfy(tmp_path / "full.latent", z / 0.25)
    save_as_comfy(tmp_path / "own.latent", z)
    with pytest.raises(InputError, match="vae_scale"):
        decoded(bare, tmp_path / "full.latent")
    with pytest.raises(InputError, match="vae_scale"):
        encode_file(bare, tmp_path / "in.png", tmp_path / "out.latent")
    assert error(decoded(told, tmp_path / "full.latent"), decoded(bare, tmp_path / "own.latent", "diffusion")) < 1e-3
