"""Latent files, ours and other programs'."""

import json
import shutil

import numpy as np
import pytest
import torch
from media_files import played, read_frames
from safetensors.torch import load_file, save_file
from support import DATA, Trap, error, file_size_limit, noise, quick_vae

import halovae
from halovae.errors import InputError, OutputError
from halovae.io.decoding import decode_file
from halovae.io.encoding import encode_file
from halovae.io.latents import Provenance, read_latents, write_latents
from halovae.io.latents.reader import open_latents
from halovae.io.media import read_clip, write_clip

Z = noise(1, 4, 3, 2, 3)
ORIGIN = Provenance(1, "vae", "seedvr2", 7, 15, 20, (25, 1))


def whole(path):
    stored = open_latents(path)
    return stored.read((slice(None),) * len(stored.shape))


def save_npz(path, **arrays):
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("z.safetensors", lambda path: load_file(path)["latents"]),
        ("z.LATENT", lambda path: load_file(path)["latent_tensor"]),
        ("z.npy", lambda path: torch.from_numpy(np.load(path))),
        ("z.npz", lambda path: torch.from_numpy(dict(np.load(path))["latents"])),
        ("z.pt", torch.load),
    ],
)
def test_what_we_write_is_read_by_the_formats_own_library(tmp_path, name, read):
    write_latents(tmp_path / name, Z.split(2, dim=2), lambda: ORIGIN, image=False)
    assert torch.equal(read(tmp_path / name), Z) and torch.equal(whole(tmp_path / name), Z)


@pytest.mark.parametrize("suffix", [".safetensors", ".latent", ".npy", ".npz", ".pt"])
@pytest.mark.parametrize("room", [100, Z.nbytes + 8], ids=["while encoding", "after the last chunk"])
def test_a_full_disk_keeps_the_old_file(tmp_path, suffix, room):
    path = tmp_path / f"z{suffix}"
    path.write_text("old")
    with pytest.raises(OutputError, match=r"cannot write .*too large"), file_size_limit(room):
        write_latents(path, [Z], lambda: ORIGIN, image=False)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_comfyui_gets_its_marker_and_images_of_four_axes(tmp_path):
    write_latents(tmp_path / "z.latent", [Z], lambda: ORIGIN, image=True)
    tensors = load_file(tmp_path / "z.latent")
    assert tensors["latent_format_version_0"].numel() == 0 and torch.equal(
        tensors["latent_tensor"], Z[0].transpose(0, 1)
    )


@pytest.mark.parametrize(
    "save",
    [
        lambda path: save_file({"latent_tensor": Z * 0.18215}, path),
        lambda path: save_file({"latent_tensor": Z, "latent_format_version_0": torch.tensor([])}, path),
        lambda path: save_file({"anything": Z.double()}, path),
        lambda path: torch.save({"samples": Z, "batch_index": [0]}, path),
        lambda path: torch.save({"samples": Z, "settings": Trap(path.with_name("sprung"))}, path),
        lambda path: torch.save([Z.clone().requires_grad_()], path),
        lambda path: np.save(path, np.asfortranarray(Z.numpy().astype(">f8"))),
        lambda path: np.save(path, Z.numpy().astype(np.longdouble)),
        lambda path: torch.save(Z.transpose(1, 4).contiguous().transpose(1, 4), path),
        lambda path: torch.save(torch.stack([-Z, Z], dim=-1)[..., 1], path),
        lambda path: torch.save({"audio": noise(1, 8, 3, 16, 2), "video": Z}, path),
        lambda path: torch.save({"samples": (Z, noise(1, 8, 40))}, path),
        lambda path: save_file({"audio_latents": noise(1, 8, 40), "video_latents": Z}, path),
        lambda path: save_file({"latents_3x2x3_float32": Z, "t5_embeds": -Z}, path),
        lambda path: save_npz(path, latent=Z.numpy(), latent_flipped=Z.flip(4).numpy()),
        lambda path: save_npz(path, latents_2x3=Z.numpy(), latents_flipped_2x3=-Z.numpy(), crop_ltrb_2x3=np.arange(4)),
        lambda path: save_npz(path, arr_0=Z.numpy(), caption=np.array("a cat")),
    ],
)
def test_other_programs_files_whatever_their_name(tmp_path, save):
    save(tmp_path / "z.npy")
    assert error(whole(tmp_path / "z.npy").detach(), Z) < 1e-7
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("save", [save_file, torch.save])
def test_any_float_type(tmp_path, dtype, save):
    save({"latents": Z.to(dtype)}, tmp_path / "z")
    assert torch.equal(whole(tmp_path / "z"), Z.to(dtype).float())


@pytest.mark.parametrize("name", ["z.npy", "z.latent", "z.safetensors"])
def test_a_file_is_read_a_frame_at_a_time(bundle, tmp_path, name):
    """A frame that changes on disk after the first has been read is seen to, so it was not in memory."""
    path = tmp_path / name
    write_latents(path, [Z], lambda: ORIGIN, image=False)
    frames = read_latents(path, quick_vae(bundle).info).read(items_at_once=1, frames_at_once=1)
    first = next(frames)
    with path.open("rb+") as file:
        file.seek(-Z.nbytes, 2)
        file.write((-Z).numpy().tobytes())
    assert torch.equal(first, Z[:, :, :1]) and torch.equal(torch.cat(list(frames), dim=2), -Z[:, :, 1:])


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: (np.save(path, Z.numpy()), path.write_bytes(path.read_bytes()[:-4])), "damaged"),
        (lambda path: np.save(path, np.array([Trap(path.with_name("sprung"))])), "damaged"),
        (lambda path: torch.save(Trap(path.with_name("sprung")), path), r"pickled \w+\.open, which is never loaded"),
        (lambda path: torch.save({"z": Z.numpy(), "mask": Z}, path), "found 2 that could be it"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda path: np.save(path, np.zeros((1, 4, 2, 2), int)), "floating-point"),
        (lambda path: save_npz(path, latents=np.array([Trap(path.with_name("sprung"))])), "damaged"),
        (lambda path: np.save(path, np.zeros((4, 2))), r"\(B, C, T, H, W\)"),
        (lambda path: np.save(path, np.zeros((1, 4, 0, 2, 2))), r"\(B, C, T, H, W\)"),
        (lambda path: save_npz(path, latents_2x3=Z.numpy(), latents_4x6=Z.numpy()), "found 2 that could be it"),
        (lambda path: save_file({"a": Z, "b": -Z}, path), "one tensor"),
        (lambda path: save_file({"latents": Z}, path, {"halovae": json.dumps({"format": 3})}), "upgrade"),
    ],
)
def test_bad_files(bundle, tmp_path, save, message):
    save(tmp_path / "z.npy")
    with pytest.raises(InputError, match=message):
        read_latents(tmp_path / "z.npy", quick_vae(bundle).info)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(("name", "frames"), [("wan2.1", 6), ("flux2", 3), ("h3", 3)])
def test_the_space_is_recorded_in_our_files_and_a_flag_for_others(family_bundle, tmp_path, name, frames):
    vae = quick_vae(family_bundle(name))
    write_clip(tmp_path / "in", noise(frames, 19, 27, 3).sigmoid().numpy(), None)
    for space, file in (("vae", "a.safetensors"), ("diffusion", "b.safetensors"), ("diffusion", "c.npy")):
        encode_file(vae, tmp_path / "in", tmp_path / file, latent_space=space)
        stated = (
            {"latent_space": "diffusion", "latent_layout": "BCTHW" if name == "wan2.1" else None}
            if file == "c.npy"
            else {}
        )
        decode_file(vae, tmp_path / file, tmp_path / file[0], **stated)
    a, b, c = (read_frames(tmp_path / name) for name in "abc")
    assert a.shape == (frames, 19, 27, 3) and error(b, a) < 1e-3 and error(c[:frames, :19, :27], a) < 1e-3
    assert error(vae.to_diffusion(whole(tmp_path / "a.safetensors")), whole(tmp_path / "b.safetensors")) < 1e-6
    with pytest.raises(InputError, match="records that its latents are in diffusion space"):
        decode_file(vae, tmp_path / "b.safetensors", tmp_path / "d", latent_space="vae")


def test_latents_of_another_family_are_refused(family_bundle, tmp_path):
    write_latents(tmp_path / "z.safetensors", [Z], lambda: ORIGIN, image=False)
    with pytest.raises(InputError, match="seedvr2 family"):
        decode_file(quick_vae(family_bundle("wan2.1")), tmp_path / "z.safetensors", tmp_path / "out.mp4")


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_bundle_and_a_latent_file_of_format_1_still_decode(tmp_path, backend):
    """These files are never written again. What they must give is the eager model's result."""
    shutil.unpack_archive(DATA / "format1/bundle.tar.xz", tmp_path / "bundle", filter="data")
    latents, expected = DATA / "format1/latents.safetensors", load_file(DATA / "format1/expected.safetensors")
    with halovae.load(tmp_path / "bundle", backend=backend, device="cpu", tiles=2) as vae:
        assert error(vae.decode(whole(latents)), expected["decoded"]) < 1e-4
        assert error(vae.encode(expected["decoded"]).moments, expected["moments"]) < 1e-4
        decode_file(vae, latents, tmp_path / "out.mp4")
    info, _ = read_clip(tmp_path / "out.mp4")
    assert (info.frames, info.height, info.width, info.rate) == (11, 22, 14, 25)


def test_a_latent_file_of_the_first_release_decodes_as_it_did(tmp_path):
    """Release 0.1.0 encoded these latents from a ProRes clip in HLG, and decoded them to this video."""
    shutil.unpack_archive(DATA / "format1/bundle.tar.xz", tmp_path / "bundle", filter="data")
    with halovae.load(tmp_path / "bundle", backend="torch", device="cpu") as vae:
        decode_file(vae, DATA / "format2/latents.safetensors", tmp_path / "out.mkv", codec="ffv1")
    (found, end, aspect), (expected, *ends) = played(tmp_path / "out.mkv"), played(DATA / "format2/decoded.mkv")
    assert [end, aspect] == ends and len(found) == 6
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.time, ours.format.name, ours.color_trc) == (theirs.time, "yuv422p10le", 18)
        samples = [frame.to_ndarray(format="gray10le").astype(int) for frame in (ours, theirs)]
        assert np.abs(samples[0] - samples[1]).max() <= 1  # another CPU may round a value the other way
