"""The caches of musubi-tuner and sd-scripts. The expected latents come from diffusers' classes."""

import json
import logging

import numpy as np
import pytest
import torch
from data_sets import clip, contents, names, picture, pixels
from families import call, narrow
from media_files import swapped_profile
from PIL import Image
from safetensors import safe_open
from support import DATA, cli, error, slow
from torch.nn.functional import pixel_unshuffle

import halovae
from halovae.io.datasets.buckets import Buckets, KohyaBuckets
from halovae.io.datasets.trainers import _crop_of_sdxl


def four_levels(**changes):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return {"block_out_channels": [8] * 4, **blocks, **changes}


STATISTICS = {
    "z_dim": 16,
    "latents_mean": [0.1 * i for i in range(16)],
    "latents_std": [1 + 0.2 * i for i in range(16)],
}
MODELS = {  # narrow, with the released channels, strides and scales
    "wan": ("wan2.1", STATISTICS),
    "qwen": ("qwen-image", STATISTICS),
    "hunyuan": ("hunyuan1.5", {"latent_channels": 32, "block_out_channels": (8, 8, 16, 32, 64)}),
    "flux": ("flux1", four_levels(latent_channels=16)),
    "sd3": ("flux1", four_levels(latent_channels=16, scaling_factor=1.5305, shift_factor=0.0609)),
    "flux2": ("flux2", four_levels(latent_channels=32, decoder_block_out_channels=[8] * 4)),
    "sd": ("sdxl", four_levels(scaling_factor=0.18215)),
    "sdxl": ("sdxl", four_levels()),
}


def module_of(model):
    name, changes = MODELS[model]
    return narrow(name, **changes)


@pytest.fixture
def encode_all(bundle_cache, tmp_path):
    def run(model, *flags, code=0, source="in"):
        def export(folder):
            module_of(model).save_pretrained(folder.parent / "vae")
            halovae.export(folder.parent / "vae", folder, dtype="float32", parts=["encoder"])

        bundle = bundle_cache.get(("for trainers", model), export)
        assert cli("encode-all", bundle, tmp_path / source, "-o", tmp_path / "out", *flags) == code
        return names(tmp_path / "out")

    return run


def moments_of(model, frames):
    """Returns the mean and the deviation of (T, H, W, C) bytes, as (C, T, H, W)."""
    x, module = torch.tensor(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1, module_of(model)
    is_video = model in ("wan", "qwen", "hunyuan")
    mean, logvar = (call(module, "encoder", x) if is_video else call(module, "encoder", x[:, :, 0])[:, :, None])[
        0
    ].chunk(2)
    return mean, (logvar / 2).exp()


def normalised(model, latents):
    module = module_of(model)
    if model == "flux":
        return (latents - 0.1159) * 0.3611
    if model == "flux2":
        packed = pixel_unshuffle(latents[:, 0], 2)[:, None]
        mean, std = module.bn.running_mean, (module.bn.running_var + 1e-4).sqrt()
        return (packed - mean.view(-1, 1, 1, 1)) / std.view(-1, 1, 1, 1)
    mean, std = (torch.tensor(STATISTICS[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    return (latents - mean) / std


def read_cache(path):
    with safe_open(path, "pt") as file:
        (key,) = file.keys()
        return key, file.get_tensor(key), file.metadata()


@pytest.mark.parametrize(
    ("model", "flags", "short", "long", "size", "shape", "is_normalised"),
    [
        ("wan", [], "wan", "wan", "1x4x8", (16, 1, 4, 8), True),
        ("wan", ["--architecture", "kr2"], "kr2", "krea2", "1x4x8", (16, 1, 4, 8), True),
        slow("qwen", [], "qi", "qwen_image", "1x4x8", (16, 1, 4, 8), True),
        slow("hunyuan", [], "hv15", "hunyuan_video_1_5", "1x2x4", (32, 1, 2, 4), False),
        ("flux", [], "zi", "z_image", "1x4x8", (16, 4, 8), False),
        ("flux2", [], "f2d", "flux_2_dev", "2x4", (128, 2, 4), True),
        ("flux2", ["--architecture", "f2k9b"], "f2k9b", "flux_2_klein_9b", "2x4", (128, 2, 4), True),
    ],
)
def test_a_picture_for_musubi(encode_all, tmp_path, model, flags, short, long, size, shape, is_normalised):
    picture(tmp_path / "in/sub/a_b.c.png", (32, 70))
    (name,) = encode_all(model, "--format", "musubi", "--resolution", "32x64", *flags)
    key, latents, metadata = read_cache(tmp_path / "out" / name)
    assert (name, key, latents.shape) == (f"sub/a_b.c_0070x0032_{short}.safetensors", f"latents_{size}_float32", shape)
    assert metadata == {"architecture": long, "width": "70", "height": "32", "format_version": "1.0.1"}
    mean, _ = moments_of(model, pixels(1, 32, 70)[:, :, 3:67])
    assert error(latents, (normalised(model, mean) if is_normalised else mean).reshape(shape)) < 1e-4


@pytest.mark.parametrize(("length", "flags", "frames"), [(12, [], 9), (12, ["--frames", 8], 5), (3, [], 1)])
def test_a_clip_for_musubi_has_whole_latent_frames_and_its_buckets_size(encode_all, tmp_path, length, flags, frames):
    clip(tmp_path / "in/a.mkv", length, (32, 70))
    (name,) = encode_all("wan", "--format", "musubi", "--resolution", "32x64", *flags)
    key, latents, metadata = read_cache(tmp_path / "out" / name)
    assert (name, key) == (f"a_00000-00{frames}_0064x0032_wan.safetensors", f"latents_{frames // 4 + 1}x4x8_float32")
    assert (metadata["width"], metadata["frame_count"]) == ("64", str(frames))
    assert error(latents, normalised("wan", moments_of("wan", pixels(length, 32, 70)[:frames, :, 3:67])[0])) < 1e-4


def test_a_clip_whose_header_has_the_wrong_length(encode_all, tmp_path, monkeypatch, caplog):
    clip(tmp_path / "in/a.mkv", 6, (32, 32))
    monkeypatch.setattr("halovae.io.datasets.encode_job.glance", lambda *args: (40, 32, 32))
    (tmp_path / "out").mkdir(), (tmp_path / "out/a_00000-005_0032x0032_wan.safetensors").write_text("the trainer's")
    assert encode_all("wan", "--format", "musubi", code=3) and "has no record of it" in caplog.text
    assert encode_all("wan", "--format", "musubi", "--overwrite")
    caplog.clear()
    assert encode_all("wan", "--format", "musubi") == ["a_00000-005_0032x0032_wan.safetensors"]
    assert "0 written" in caplog.text


def test_a_source_that_changes_during_the_run_gets_no_false_name(encode_all, tmp_path, monkeypatch, caplog):
    clip(tmp_path / "in/a.mkv", 6, (32, 32))
    monkeypatch.setattr("halovae.io.datasets.trainers.count_frames", lambda *args: 9)
    assert encode_all("wan", "--format", "musubi", code=3) == [] and "has changed its size" in caplog.text


def test_kohyas_files_lie_beside_their_pictures(encode_all, tmp_path):
    picture(tmp_path / "out/sub/a.png", (64, 64))
    files = encode_all("sdxl", "--format", "kohya", source="out/sub/a.png")
    assert files == ["sub/a.png", "sub/a_0064x0064_sdxl.npz"]


def test_files_of_other_options_stay_with_a_warning(encode_all, tmp_path, caplog):
    clip(tmp_path / "in/a.mkv", 9, (32, 32))
    encode_all("wan", "--format", "musubi")
    (tmp_path / "out/a_0032x0032_qi.safetensors").touch(), (tmp_path / "out/a_wan_te.safetensors").touch()
    assert encode_all("wan", "--format", "musubi") and "WARNING" not in caplog.text
    assert len(encode_all("wan", "--format", "musubi", "--frames", 5)) == 4
    assert "1 caches beside the outputs" in caplog.text and "a_00000-009_0032x0032_wan" in caplog.text
    (tmp_path / "out/b_0032x0032_wan.safetensors").touch()  # as the trainer's own
    encode_all("wan", "--format", "musubi", "--frames", 5)
    assert "2 caches beside the outputs" in caplog.text and "both pictures and clips" in caplog.text


def test_sources_that_a_trainer_cannot_tell_apart(encode_all, tmp_path, capsys):
    picture(tmp_path / "in/a.jpg", (32, 32)), picture(tmp_path / "in/a.png", (32, 32))
    clip(tmp_path / "in/b.mkv", 5, (32, 32)), clip(tmp_path / "in/b.mp4", 5, (32, 32))
    assert encode_all("wan", "--format", "musubi", "-q", code=3) == [
        "a_0032x0032_wan.safetensors",
        "b_00000-005_0032x0032_wan.safetensors",
    ]
    log = capsys.readouterr().err
    assert "a.png would share the output" in log and "b.mp4 would share the output" in log


@pytest.mark.parametrize(
    ("model", "flags", "suffix", "ending", "is_normalised"),
    [
        slow("sd", [], "sd", "", False),
        ("sdxl", [], "sdxl", "", False),
        slow("sd3", [], "sd3", "_16x32", False),
        ("flux", [], "flux", "_16x32", True),
        ("flux", ["--architecture", "lumina"], "lumina", "_16x32", True),
        ("wan", [], "anima", "_16x32", True),
    ],
)
def test_a_picture_for_kohya(encode_all, tmp_path, model, flags, suffix, ending, is_normalised):
    picture(tmp_path / "in/a.png", (128, 270)), clip(tmp_path / "in/b.mp4", 2), picture(tmp_path / "in/c.tif")
    assert encode_all(model, "--format", "kohya", "--resolution", "128x256", *flags) == [f"a_0270x0128_{suffix}.npz"]
    with np.load(tmp_path / f"out/a_0270x0128_{suffix}.npz") as file:
        latents, size, crop = (file[name + ending] for name in ("latents", "original_size", "crop_ltrb"))
    assert latents.dtype == np.float32 and size.tolist() == [270, 128]
    assert crop.tolist() == pytest.approx([0, 3, 256, 3 + 256 * 128 / 270])
    mean, std = moments_of(model, pixels(1, 128, 270)[:, :, 7:263])
    if is_normalised:
        mean, std = normalised(model, mean), normalised(model, mean + std) - normalised(model, mean)
    if suffix == "anima":
        assert error(torch.tensor(latents), mean[:, 0]) < 1e-4
    else:
        drawn = (torch.tensor(latents) - mean[:, 0]) / std[:, 0]
        assert abs(drawn.mean()) < 0.08 and abs(drawn.std() - 1) < 0.06


def test_samples_differ_between_items_and_not_between_runs(encode_all, tmp_path):
    picture(tmp_path / "in/a.png", (64, 64)), picture(tmp_path / "in/b.png", (64, 64))
    first_name, _ = encode_all("sdxl", "--format", "kohya")
    first = contents(tmp_path / "out")
    (tmp_path / "out" / first_name).unlink()
    encode_all("sdxl", "--format", "kohya")
    assert len(set(first.values())) == 2 and contents(tmp_path / "out") == first


def test_an_npz_keeps_its_other_resolutions_until_the_picture_changes(encode_all, tmp_path):
    def latents_after(resolution):
        (name,) = encode_all("flux", "--format", "kohya", "--resolution", resolution)
        with np.load(tmp_path / "out" / name) as file:
            return sorted(key for key in file.files if key.startswith("latents"))

    picture(tmp_path / "in/a.png", (70, 70))
    assert latents_after("64x64") == ["latents_8x8"]
    assert latents_after("128x128") == ["latents_16x16", "latents_8x8"]
    picture(tmp_path / "in/a.png", (70, 70), seed=1)
    assert latents_after("128x128") == ["latents_16x16"]


def test_a_trainer_gets_a_picture_upright_in_srgb_and_one_frame_of_an_animation(encode_all, tmp_path):
    upright, exif = picture(tmp_path / "in/plain.png", (32, 64)), Image.Exif()
    exif[0x0112] = 6
    stored = Image.fromarray(np.rot90(np.asarray(Image.open(upright))[..., ::-1]))
    stored.save(tmp_path / "in/phone.png", exif=exif, icc_profile=swapped_profile())
    Image.open(upright).save(tmp_path / "in/moving.png", save_all=True, append_images=[Image.new("RGB", (64, 32))])
    files = encode_all("flux", "--format", "musubi")
    assert files == [f"{name}_0064x0032_zi.safetensors" for name in ("moving", "phone", "plain")]
    moving, phone, plain = (read_cache(tmp_path / "out" / name)[1] for name in files)
    assert error(moving, plain) < 1e-5 and error(phone, plain) < 1e-2


def test_the_log_has_the_trainers_settings(encode_all, tmp_path, caplog):
    caplog.set_level(logging.INFO, "halovae")
    picture(tmp_path / "in/a.png")
    encode_all("flux", "--format", "kohya", "--resolution", "64x128", "--bucket-step", 32, "--max-side", 250)
    assert "writing for flux; --architecture can also be lumina" in caplog.text
    settings = "bucket_no_upscale = false, bucket_reso_steps = 32, min_bucket_reso = 64, max_bucket_reso = 256"
    assert f"resolution = [128, 64], enable_bucket = true, {settings}" in caplog.text


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("sdxl", ["--format", "musubi"], "is none of them"),
        ("flux2", ["--format", "kohya"], "is none of them"),
        ("sdxl", ["--format", "kohya", "--architecture", "sd"], "kohya takes it as sdxl"),
        ("sdxl", ["--format", "kohya", "--bucket-step", 16], "a multiple of 32"),
        ("sdxl", ["--format", "kohya", "--resolution", "64x64", "--min-side", 128], "from --min-side 128"),
        ("sdxl", ["--format", "kohya"], "its bucket would have a side of less than 64"),
    ],
)
def test_what_a_trainer_cannot_take(encode_all, tmp_path, capsys, model, flags, message):
    picture(tmp_path / "in/a.png")
    assert encode_all(model, *flags, code=3) == [] and message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["wan2.2", "taesd"])
@pytest.mark.parametrize("format", ["musubi", "kohya"])
def test_a_relative_of_a_known_vae_is_refused(family_bundle, tmp_path, capsys, name, format):
    assert cli("encode-all", family_bundle(name), picture(tmp_path / "a.png"), "-o", tmp_path, "--format", format) == 3
    assert "is none of them" in capsys.readouterr().err


def test_the_buckets_are_the_trainers():
    cases = json.loads((DATA / "trainer_buckets.json").read_text())
    assert len(cases) > 100
    for case in cases:
        resolution, size, upscales = tuple(case["resolution"]), tuple(case["size"]), not case["no_upscale"]
        if case["format"] == "musubi":
            fit = Buckets(resolution, 16, upscales).fit(size)
        else:
            fit = KohyaBuckets(resolution, case["step"], upscales, case["min_side"], case["max_side"]).fit(size)
            assert list(_crop_of_sdxl(size, fit.bucket)) == case["crop_ltrb"], case
        assert fit == (tuple(case["scaled"]), tuple(case["bucket"])), case
