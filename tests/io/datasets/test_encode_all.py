"""`encode-all` and `decode-all` in halovae's own format: the results, the batches, and what a bad file does."""

import logging
from fractions import Fraction

import numpy as np
import pytest
import torch
from data_sets import clip, contents, data_set, names, picture, pixels
from media_files import encode, pass_through_vae, read_frames, rgb_frames
from PIL import Image
from safetensors.torch import load_file, save_file
from support import DATA, cli, error, file_size_limit, noise, quick_vae, slow, wait_until

import halovae
from halovae.errors import BackendError
from halovae.io.datasets import worker
from halovae.io.datasets.encode_job import EncodeJob
from halovae.io.latents.reader import open_latents
from halovae.io.media import glance
from halovae.io.timing import Excerpt
from halovae.runtime.vae import VAE


@pytest.fixture
def quick(few_layers_bundle):
    return few_layers_bundle()


@pytest.fixture(scope="module")
def identity(tmp_path_factory):
    """A bundle whose latents are the pixels in [0, 1], over 500."""
    folder = tmp_path_factory.mktemp("identity")
    pass_through_vae(folder).close()
    return folder / "bundle"


def seen_by_the_vae(path):
    return 255 * 500 * load_file(path)["latents"][0].permute(1, 2, 3, 0).numpy()


@pytest.mark.parametrize("name", ["wan2.1", "flux2", slow("qwen-image"), slow("h3"), slow("ltx2.3"), slow("taew2_1")])
def test_each_result_is_that_of_the_single_command(family_bundle, tmp_path, name):
    bundle, out, back = family_bundle(name), tmp_path / "out", tmp_path / "back"
    sources = data_set(tmp_path / "in", pictures=9, clips=2)
    space = "diffusion" if name == "flux2" else "vae"
    assert cli("encode-all", bundle, tmp_path / "in", "-o", out, "--latent-space", space) == 0
    assert cli("decode-all", bundle, out, "-o", back, "--codec", "ffv1", "--pix-fmt", "bgr0", "--to", "mkv") == 0
    vae, relative = quick_vae(bundle), [str(source.relative_to(tmp_path / "in")) for source in sources]
    assert names(out) == sorted(f"{name}.safetensors" for name in relative)
    for source, name in zip(sources, relative, strict=True):
        halovae.encode_file(vae, source, tmp_path / "z.safetensors", latent_space=space)
        ours, single = out / f"{name}.safetensors", tmp_path / "z.safetensors"
        assert error(load_file(ours)["latents"], load_file(single)["latents"]) < 1e-5
        assert open_latents(ours).provenance == open_latents(single).provenance
        halovae.decode_file(vae, ours, tmp_path / "one.mkv", codec="ffv1", pix_fmt="bgr0")
        decoded = read_frames(back / f"{name.removesuffix('.mkv')}.mkv")
        assert (decoded - read_frames(tmp_path / "one.mkv")).abs().max() < 1.5 / 255


def test_stills_of_one_size_run_as_a_batch_and_the_longest_comes_first(quick, tmp_path, monkeypatch):
    data_set(tmp_path / "in", pictures=12, clips=3)
    shapes, opened, encode_whole, open_item = [], [], VAE.encode, EncodeJob.open
    monkeypatch.setattr(VAE, "encode", lambda vae, x, **options: shapes.append(x.shape) or encode_whole(vae, x))
    monkeypatch.setattr(EncodeJob, "open", lambda job, *args: opened.append(args[1].outline) or open_item(job, *args))
    monkeypatch.setattr("halovae.io.datasets.on_one_machine.lanes_for", lambda cores: 1)
    assert cli("encode-all", quick, tmp_path / "in", "-o", tmp_path / "out") == 0
    assert [shape[0] for shape in shapes] == [3] * 4
    assert [outline.pixels for outline in opened] == sorted((outline.pixels for outline in opened), reverse=True)
    assert opened[0].frames == 12


def test_a_long_clip_is_read_only_a_little_ahead(quick, tmp_path, monkeypatch):
    source = clip(tmp_path / "in/long.mkv", 400)
    monkeypatch.setattr(worker, "_BYTES_AHEAD", 32 * 16 * 24 * 12)
    read, leads, read_item, encode_stream = [0], [], EncodeJob.read, VAE.encode_stream

    def counting_read(job, item):
        media, frames = read_item(job, item)
        return media, (read.__setitem__(0, read[0] + 1) or frame for frame in frames)

    def watching_stream(vae, chunks, **options):
        for posterior in encode_stream(vae, chunks, **options):
            leads.append(read[0] - vae.info.traits.pixel_frames(vae.counters.frames_encoded))
            yield posterior

    with monkeypatch.context() as patch:
        patch.setattr(EncodeJob, "read", counting_read)
        patch.setattr(VAE, "encode_stream", watching_stream)
        assert cli("encode-all", quick, source, "-o", tmp_path / "out") == 0
    assert read == [400] and 16 < max(leads) <= 96
    halovae.encode_file(quick_vae(quick), source, tmp_path / "z.safetensors")
    assert (tmp_path / "out/long.mkv.safetensors").read_bytes() == (tmp_path / "z.safetensors").read_bytes()


def test_the_next_items_are_read_while_the_device_works(quick, tmp_path, monkeypatch):
    data_set(tmp_path / "in", pictures=3, clips=0)
    opened, open_item, run_stills = [], EncodeJob.open, EncodeJob.run_stills
    monkeypatch.setattr(EncodeJob, "open", lambda job, *args: opened.append(args) or open_item(job, *args))
    monkeypatch.setattr(
        EncodeJob, "run_stills", lambda *args: wait_until(lambda: len(opened) == 3) or run_stills(*args)
    )
    assert cli("encode-all", quick, tmp_path / "in", "-o", tmp_path / "out") == 0


def test_a_bucket_is_the_scaled_centre(identity, tmp_path):
    large, small = pixels(64, 160), np.full((8, 16, 3), 200, np.uint8)
    (tmp_path / "in").mkdir()
    Image.fromarray(large).save(tmp_path / "in/large.png")
    Image.fromarray(small).save(tmp_path / "in/small.png")
    flags = ["--resolution", "32x64", "--bucket-step", 32]
    assert cli("encode-all", identity, tmp_path / "in", "-o", tmp_path / "out", *flags) == 0
    halved = large.reshape(32, 2, 80, 2, 3).mean((1, 3))
    assert np.abs(seen_by_the_vae(tmp_path / "out/large.png.safetensors")[0] - halved[:, 8:72]).max() <= 0.51
    assert np.allclose(seen_by_the_vae(tmp_path / "out/small.png.safetensors"), np.full((1, 32, 64, 3), 200), atol=0.01)


def test_a_deep_picture_is_scaled_at_its_depth(identity, tmp_path):
    for name, side in (("large", 64), ("small", 8)):
        Image.fromarray(np.full((side, side), 1000, np.uint16)).save(tmp_path / f"{name}.png")
        assert (
            cli("encode-all", identity, tmp_path / f"{name}.png", "-o", tmp_path / "out", "--resolution", "16x16") == 0
        )
        seen = seen_by_the_vae(tmp_path / f"out/{name}.png.safetensors")
        assert seen.shape == (1, 16, 16, 3) and np.allclose(seen, 1000 / 257, atol=0.01)


@pytest.mark.parametrize(
    ("flags", "kept", "rate"),
    [
        (["--frames", 5], range(5), 25),
        (["--frames", 50], range(12), 25),
        (["--fps", "12.5"], range(0, 12, 2), Fraction(25, 2)),
        (["--fps", 10, "--frames", 4], [0, 3, 5, 8], 10),
        (["--fps", 30], range(12), 25),
    ],
)
def test_frames_and_fps_choose_the_frames(identity, tmp_path, flags, kept, rate):
    assert cli("encode-all", identity, clip(tmp_path / "a.mkv", 12), "-o", tmp_path / "out", *flags) == 0
    path = tmp_path / "out/a.mkv.safetensors"
    assert np.allclose(seen_by_the_vae(path), pixels(12, 16, 24)[list(kept)], atol=0.01)
    stored = open_latents(path)
    assert (stored.provenance.frames, Fraction(*stored.provenance.rate), stored.timestamps) == (len(kept), rate, None)


def test_the_start_of_a_clip_keeps_its_times_and_its_aspect(identity, tmp_path):
    times, frames = [0, 40, 200, 240, 500, 540, 900], rgb_frames(pixels(7, 16, 24))
    encode(tmp_path / "a.mp4", frames, "libx264", times=times, pix_fmt="yuv420p", sample_aspect_ratio=Fraction(2))
    assert cli("encode-all", identity, tmp_path / "a.mp4", "-o", tmp_path / "out", "--frames", 4) == 0
    stored = open_latents(tmp_path / "out/a.mp4.safetensors")
    assert list(stored.timestamps[:4]) == [0, 40_000, 200_000, 240_000] and stored.timestamps[4] <= 500_000
    assert stored.provenance.clip.aspect == (2, 1)


@pytest.mark.parametrize(("name", "space"), [("sdxl", "vae"), ("wan2.1", "diffusion"), ("flux2", "diffusion")])
def test_the_log_variance_gives_the_posteriors_samples(family_bundle, tmp_path, name, space):
    source, vae = picture(tmp_path / "a.png", (16, 24)), quick_vae(family_bundle(name))
    flags = ["--logvar", "--latent-space", space]
    assert cli("encode-all", family_bundle(name), source, "-o", tmp_path / "out", *flags) == 0
    stored, posterior = load_file(tmp_path / "out/a.png.safetensors"), vae.encode(torch.tensor(pixels(1, 1, 16, 24)))
    one_deviation_up = posterior.mean + (posterior.logvar / 2).exp()
    expected = vae.to_diffusion(one_deviation_up) if space == "diffusion" else one_deviation_up
    assert error(stored["latents"] + (stored["logvar"] / 2).exp(), expected) < 1e-5
    assert cli("decode-all", family_bundle(name), tmp_path / "out", "-o", tmp_path / "back") == 0


def test_bad_files_are_listed_and_the_rest_go_on(quick, tmp_path, capsys):
    folder = tmp_path / "in"
    good = data_set(folder, pictures=4, clips=1)
    (folder / "empty.png").touch()
    (folder / "line\nbreak\x1b.jpg").write_text("text")
    (folder / "cut.png").write_bytes(picture(folder / "cut.png").read_bytes()[:-300])  # its header is whole
    (folder / "cut.mkv").write_bytes(clip(folder / "cut.mkv", 30).read_bytes()[:-9000])
    (folder / "link.png").symlink_to("gone.png")
    picture(folder / f"{'long' * 62}.png")
    for _ in range(2):
        assert cli("encode-all", quick, folder, "-o", tmp_path / "out", "-q") == 3
        *listed, last = capsys.readouterr().err.partition("these failed:\n")[2].splitlines()
        assert "6 of the inputs failed" in last and len(listed) == 6
        for name in ("empty.png", r"line\nbreak\x1b.jpg", "cut.png", "cut.mkv", "link.png", "longlong"):
            assert any(name in line for line in listed)
        assert len(names(tmp_path / "out")) == len(good)


def test_a_clip_that_fails_while_it_has_the_device(quick, tmp_path, monkeypatch, capsys):
    data_set(tmp_path / "in", pictures=1, clips=2)
    first, second = (clip(tmp_path / f"{width}.mjpeg", 60, (16, width)).read_bytes() for width in (24, 32))
    (tmp_path / "in/joined.mjpeg").write_bytes(first + second)
    monkeypatch.setattr(worker, "_BYTES_AHEAD", 1)
    assert cli("encode-all", quick, tmp_path / "in", "-o", tmp_path / "out") == 3
    assert "frame 61 is 16x32" in capsys.readouterr().err and len(names(tmp_path / "out")) == 3


def test_a_glance_at_a_photo_gives_its_upright_size(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 8
    turned = [picture(tmp_path / f"turned.{suffix}", exif=exif) for suffix in ("jpg", "png", "webp", "tif")]
    whole = turned[1].read_bytes()  # ImageMagick puts the tags behind the pixels
    start, end = whole.index(b"eXIf") - 4, whole.index(b"IDAT") - 4
    turned.append(tmp_path / "late.png")
    turned[-1].write_bytes(whole[:start] + whole[end:-12] + whole[start:end] + whole[-12:])
    assert read_frames(turned[-1]).shape == (1, 24, 16, 3)
    assert glance(clip(tmp_path / "a.mjpeg", 7), False, Excerpt())[0] > 1  # it states no length
    for path in [*turned, *DATA.glob("photos/*.heic"), clip(tmp_path / "a.mkv", 7), clip(tmp_path / "a.mp4", 7)]:
        assert glance(path, False, Excerpt()) == read_frames(path).shape[:3], path


def test_an_item_that_spoils_its_batch_is_found(quick, tmp_path, capsys):
    (tmp_path / "in").mkdir()
    channels = quick_vae(quick).info.latent_channels
    for name, factor in (("a", 1), ("b", torch.nan), ("c", 1)):
        save_file({"latents": factor * noise(1, channels, 1, 5, 7)}, tmp_path / f"in/{name}.safetensors")
    assert cli("decode-all", quick, tmp_path / "in", "-o", tmp_path / "out", "--latent-space", "vae") == 3
    assert (
        names(tmp_path / "out") == ["a.png", "c.png"] and "b.safetensors: latents hold NaN" in capsys.readouterr().err
    )


def test_an_error_that_is_no_items_ends_the_run(quick, tmp_path, monkeypatch):
    def fail(*args, **options):
        raise BackendError("the device has gone")

    data_set(tmp_path / "in", pictures=8, clips=2)
    assert cli("encode-all", quick, tmp_path / "in", "-o", tmp_path / "out", "--strategy", "other") == 3
    monkeypatch.setattr(VAE, "encode", fail)
    monkeypatch.setattr(VAE, "encode_stream", fail)
    assert cli("encode-all", quick, tmp_path / "in", "-o", tmp_path / "out") == 4
    assert names(tmp_path / "out") == []


def test_a_full_disk_ends_the_run(quick, tmp_path, monkeypatch, capsys):
    def fail(path):
        raise OSError(28, "No space left on device")

    data_set(tmp_path / "in", pictures=8, clips=0)
    with file_size_limit(100):
        assert cli("encode-all", quick, tmp_path / "in", "-o", tmp_path / "out") == 8
    monkeypatch.setattr("halovae._util.files.flush_to_disk", fail)
    assert cli("encode-all", quick, tmp_path / "in", "-o", tmp_path / "out") == 8
    assert "No space left" in capsys.readouterr().err and names(tmp_path / "out") == []


def test_the_names_of_decoded_files(quick, tmp_path):
    picture(tmp_path / "in/a.png"), picture(tmp_path / "in/a.jpg"), clip(tmp_path / "in/sub/a.mp4", 2)
    assert cli("encode-all", quick, tmp_path / "in", "-o", tmp_path / "z") == 0
    expected = {
        (): ["a.jpg.png", "a.png", "sub/a.mp4"],
        ("--to", ".WEBP"): ["a.jpg.webp", "a.png.webp", "sub/a.mp4.webp"],
        ("--to", "png"): [
            "a.jpg.png",
            "a.png",
            *(f"sub/a_mp4/{name}" for name in (".halovae.sha256", "000001.png", "000002.png")),
        ],
    }
    for index, (flags, files) in enumerate(expected.items()):
        assert cli("decode-all", quick, tmp_path / "z", "-o", tmp_path / str(index), *flags) == 0
        assert names(tmp_path / str(index)) == files
    assert Image.open(tmp_path / "0/a.png").size == (24, 16)

    clip(tmp_path / "in/sub/a.mp4", 3)  # its folder of frames is then written again
    assert cli("encode-all", quick, tmp_path / "in", "-o", tmp_path / "z") == 0
    assert cli("decode-all", quick, tmp_path / "z", "-o", tmp_path / "2", "--to", "png") == 0
    assert len(read_frames(tmp_path / "2/sub/a_mp4")) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["encode-all", "--architecture", "wan"], "--architecture is for --format musubi and kohya"),
        (["encode-all", "--format", "kohya", "--logvar"], "--logvar is for --format halovae"),
        (["encode-all", "--logvar"], "gives no variance"),
        (["encode-all", "--no-upscale"], "give --resolution too"),
        (["encode-all", "--resolution", "8x8", "--bucket-step", 16], "at least 16"),
        (["encode-all", "--gpus", 64], "--gpus 64 needs as many GPUs"),
        (["encode-all", "--ray", "local"], "One machine needs no Ray"),
        (["decode-all", "--to", "doc"], "unknown --to 'doc'"),
        (["decode-all", "--to", "png", "--crf", 20], "are for videos"),
        (["decode-all", "--timestep", 1], "takes no timestep"),
        (["decode-all"], "the inputs hold no file that ends in .latent"),
    ],
)
def test_flags_that_cannot_work(identity, tmp_path, capsys, words, message):
    assert cli(words[0], identity, picture(tmp_path / "a.png"), "-o", tmp_path / "out", *words[1:]) == 3
    assert message in capsys.readouterr().err and not contents(tmp_path / "out")


def test_on_a_gpu(gpu, quick, tmp_path, caplog):
    data_set(tmp_path / "in", pictures=5, clips=2)
    caplog.set_level(logging.INFO, "halovae")
    for device in ("cuda", "cpu"):
        flags = ["--device", device, "--backend", "torch"]
        assert cli("encode-all", quick, tmp_path / "in", "-o", tmp_path / device, *flags) == 0
        assert (
            cli("decode-all", quick, tmp_path / "cuda", "-o", tmp_path / f"{device} back", "--to", "png", *flags) == 0
        )
    assert "cuda:0" in caplog.text and len(names(tmp_path / "cpu")) == 7
    for name in names(tmp_path / "cpu"):
        assert error(*(load_file(tmp_path / device / name)["latents"] for device in ("cuda", "cpu"))) < 1e-4
    for name in ("set 0/3.png", "clips/1_mkv"):
        assert error(*(read_frames(tmp_path / f"{device} back" / name) for device in ("cuda", "cpu"))) < 1e-2
