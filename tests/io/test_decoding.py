"""From a latent file to media and back, where that is more than one RGB clip of the bundle's own checkpoint."""

from dataclasses import replace

import diffusers
import families
import msgspec
import numpy as np
import pytest
import torch
from media_files import played, read_frames
from PIL import Image
from safetensors.torch import load_file
from support import error, noise, quick_vae
from torch.nn import functional

import halovae
from halovae.bundle.migrate import migrate_manifest
from halovae.errors import InputError
from halovae.io.clip_format import ClipFormat
from halovae.io.decoding import decode_file
from halovae.io.encoding import encode_file
from halovae.io.media import write_clip
from halovae.models.checkpoints.readers import read_checkpoint
from halovae.models.registry import from_checkpoint

HALF_A_LEVEL = 0.51 / 255


def in_unit_range(pixels):
    """Takes (N, C, H, W) in [-1, 1], and returns (N, H, W, C)."""
    return ((pixels + 1) / 2).clamp(0, 1).permute(0, 2, 3, 1)


def image_vae(folder, **config):
    module = families.randomised(diffusers.AutoencoderKL(**families.CONFIGS["flux1"][1], **config))
    bundle = halovae.export(module, folder / "bundle", dtype="float32", whole=True, rewrites=[])
    return module, halovae.load(bundle, backend="torch", device="cpu")


@pytest.mark.parametrize(("writer", "reader"), [("wan2.1", "qwen-image"), ("sdxl", "flux1")])
@pytest.mark.parametrize("file", ["z.safetensors", "z.latent"])
def test_latents_of_a_sibling_get_a_warning(family_bundle, tmp_path, caplog, writer, reader, file):
    write_clip(tmp_path / "in.png", noise(1, 16, 24, 3).sigmoid().numpy(), None)
    encode_file(quick_vae(family_bundle(writer)), tmp_path / "in.png", tmp_path / file)
    decode_file(quick_vae(family_bundle(writer)), tmp_path / file, tmp_path / "same.png")
    assert "another checkpoint" not in caplog.text
    decode_file(quick_vae(family_bundle(reader)), tmp_path / file, tmp_path / "sibling.png")
    assert "another checkpoint" in caplog.text


@pytest.mark.parametrize("name", ["sdxl", "qwen-image"])
def test_each_still_of_a_batch_becomes_a_picture(family_bundle, tmp_path, name):
    z = families.sample(name, "decoder", 1, 2, 3, batch=3)
    torch.save(z, tmp_path / "z.pt")
    decode_file(quick_vae(family_bundle(name)), tmp_path / "z.pt", tmp_path / "out", latent_space="vae")
    expected = in_unit_range(families.expected(name, "decoder", z).squeeze(2))
    assert (read_frames(tmp_path / "out") - expected).abs().max() < HALF_A_LEVEL


def test_a_batch_of_clips_is_refused(bundle, tmp_path):
    torch.save(noise(2, 4, 3, 2, 2), tmp_path / "z.pt")
    with pytest.raises(InputError, match="a batch of 2 clips of 3 latent frames"):
        decode_file(quick_vae(bundle), tmp_path / "z.pt", tmp_path / "out.mp4", latent_space="vae")


def test_packed_latents_are_told_by_their_channels(family_bundle, tmp_path):
    z = noise(1, 6, 4, 6)
    torch.save(families.reference("flux2").bn(functional.pixel_unshuffle(z, 2)), tmp_path / "z.pt")
    decode_file(quick_vae(family_bundle("flux2")), tmp_path / "z.pt", tmp_path / "out.png")
    expected = in_unit_range(families.expected("flux2", "decoder", z))
    assert (read_frames(tmp_path / "out.png") - expected).abs().max() < HALF_A_LEVEL


def test_an_rgba_vae_keeps_alpha_both_ways(tmp_path):
    module, vae = image_vae(tmp_path, in_channels=4, out_channels=4)
    rgba = np.random.default_rng(0).integers(0, 256, (10, 14, 4), np.uint8)
    Image.fromarray(rgba).save(tmp_path / "in.png")
    with vae:
        encode_file(vae, tmp_path / "in.png", tmp_path / "z.safetensors")
        decode_file(vae, tmp_path / "z.safetensors", tmp_path / "out.png")
    z = load_file(tmp_path / "z.safetensors")["latents"][:, :, 0]
    pixels = torch.from_numpy(rgba).permute(2, 0, 1)[None] / 127.5 - 1
    assert error(z, module.encode(pixels).latent_dist.mean) < 1e-4
    written = torch.from_numpy(np.array(Image.open(tmp_path / "out.png"))) / 255
    assert (written - in_unit_range(module.decode(z).sample)[0]).abs().max() < HALF_A_LEVEL

    options = {"checkpoint": module, "backend": "torch", "device": "cpu", "report": tmp_path / "report"}
    assert halovae.validate(tmp_path / "bundle", input=tmp_path / "in.png", **options).passed


def test_a_decoder_with_four_pixels_for_each_position_doubles_the_size(tmp_path):
    module, vae = image_vae(tmp_path, out_channels=12)
    write_clip(tmp_path / "in.png", noise(1, 9, 13, 3).sigmoid().numpy(), None)
    with vae:
        encode_file(vae, tmp_path / "in.png", tmp_path / "z.safetensors")
        decode_file(vae, tmp_path / "z.safetensors", tmp_path / "out.png")
    z = load_file(tmp_path / "z.safetensors")["latents"][:, :, 0]
    expected = in_unit_range(functional.pixel_shuffle(module.decode(z).sample, 2))[:, :18, :26]
    assert (read_frames(tmp_path / "out.png") - expected).abs().max() < HALF_A_LEVEL

    options = {"checkpoint": module, "backend": "torch", "device": "cpu", "report": tmp_path / "report"}
    assert halovae.validate(tmp_path / "bundle", size=(8, 8), **options).passed


def test_channels_that_are_no_picture_are_refused(tmp_path):
    _, vae = image_vae(tmp_path, in_channels=5, out_channels=5)
    torch.save(noise(1, 4, 3, 3), tmp_path / "z.pt")
    with vae:
        with pytest.raises(InputError, match="encodes 5 channels"):
            encode_file(vae, tmp_path / "in.png", tmp_path / "z.safetensors")
        with pytest.raises(InputError, match="decodes to 5 channels"):
            decode_file(vae, tmp_path / "z.pt", tmp_path / "out.png", latent_space="vae")


def photos(folder, count):
    folder.mkdir()
    pixels = np.random.default_rng(count).integers(0, 256, (count, 16, 24, 3), np.uint8)
    for number, photo in enumerate(pixels, 8):
        Image.fromarray(photo).save(folder / f"DSC{number}.png")
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)[:, :, None] / 127.5 - 1


@pytest.mark.parametrize("count", [3, 17])
@pytest.mark.parametrize("file", ["z.safetensors", "z.latent"])
def test_a_vae_of_images_takes_each_picture_alone(family_bundle, tmp_path, count, file):
    vae, source, pixels = (
        quick_vae(family_bundle("qwen-image")),
        families.reference("qwen-image"),
        photos(tmp_path / "in", count),
    )
    encode_file(vae, tmp_path / "in", tmp_path / file)
    z = load_file(tmp_path / file)["latents" if file == "z.safetensors" else "latent_tensor"]
    assert z.shape == (count, 4, 1, 2, 3) and error(z, source.encode(pixels).latent_dist.mean) < 1e-4
    decode_file(vae, tmp_path / file, tmp_path / "out")
    expected = in_unit_range(source.decode(z).sample.squeeze(2))
    assert (read_frames(tmp_path / "out") - expected).abs().max() < HALF_A_LEVEL


@pytest.mark.parametrize(("name", "source"), [("wan2.1", "in"), ("qwen-image", "in.mp4")])
def test_frames_stay_a_clip(family_bundle, tmp_path, name, source):
    write_clip(tmp_path / source, noise(5, 16, 24, 3).sigmoid().numpy(), None)
    encode_file(quick_vae(family_bundle(name)), tmp_path / source, tmp_path / "z.pt")
    assert torch.load(tmp_path / "z.pt").shape == (1, 4, 2, 2, 3)


@pytest.mark.parametrize(
    ("name", "without", "expected"),
    [
        ("qwen-image", "input_channels", True),  # as the released config is
        ("qwen-image", "_class_name", True),
        ("wan2.1", None, False),
        ("qwen-image2.1", None, False),
    ],
)
def test_new_and_old_bundles_know_that_they_are_for_stills(tmp_path, name, without, expected):
    source = read_checkpoint(families.checkpoint(name, tmp_path / name))
    source = replace(source, config={key: value for key, value in source.config.items() if key != without})
    traits = msgspec.to_builtins(from_checkpoint(source, None, {}).traits)
    assert traits.pop("is_for_stills") is expected
    migrate_manifest({"format": 2, "family": "wan", "config": source.config, "traits": traits})
    assert traits["is_for_stills"] is expected


def test_a_decoder_that_doubles_the_lines_states_no_fields(tmp_path, caplog):
    _, vae = image_vae(tmp_path, out_channels=12)
    write_clip(tmp_path / "in.mp4", noise(2, 16, 16, 3).sigmoid().numpy(), None, ClipFormat(field_order="tff"))
    with vae:
        encode_file(vae, tmp_path / "in.mp4", tmp_path / "z.safetensors")
        decode_file(vae, tmp_path / "z.safetensors", tmp_path / "out.mp4")
    assert not played(tmp_path / "out.mp4")[0][0].interlaced_frame and "deinterlace it first" in caplog.text


def test_a_file_without_a_config_is_told_that_it_is_for_stills(tmp_path):
    source = replace(read_checkpoint(families.checkpoint("qwen-image", tmp_path / "vae")), config={})
    assert not from_checkpoint(source, None, {}).traits.is_for_stills
    assert from_checkpoint(source, None, {"_class_name": "AutoencoderKLQwenImage"}).traits.is_for_stills
