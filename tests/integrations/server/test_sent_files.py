"""`/encode` of photographs of any size, and of MP4s, good and bad."""

import re
import struct
import tempfile
import threading
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest
import requests
import torch
from diffusers.utils.remote_utils import remote_decode, remote_encode
from families import expected
from media_files import encode, rgb_frames, swapped_profile
from PIL import ExifTags, Image
from safetensors.torch import load_file
from servers import begin, post, saved, server_thread, wait_for_requests
from support import DATA, error, noise, quick_vae, slow
from torch.nn import functional

import halovae
from benchmarks.serving import metric, tensor_in
from halovae.errors import InputError, MemoryLimitError
from halovae.integrations.server import encode_call
from halovae.integrations.server.spool import Spool
from halovae.io.media import sent_video
from halovae.io.media.sent_video import ReaderLimits, read_sent_video

pytestmark = pytest.mark.filterwarnings("ignore:.*do_scaling")

CLIP = (noise(6, 9, 13, 3).sigmoid() * 255).byte().numpy()
LOSSLESS = {"codec": "libx264rgb", "options": {"qp": "0"}}


@pytest.fixture(scope="module")
def vae(few_layers_bundle):
    return quick_vae(few_layers_bundle(), backend="torch")


@pytest.fixture(scope="module")
def url(vae):
    with server_thread(vae, max_frames=20, max_answer=100_000) as address:
        yield address


def as_padded_pixels(frames, rows, columns):
    """Takes (T, H, W, 3) of bytes, and gives (1, 3, T, H + rows, W + columns)."""
    pixels = torch.from_numpy(frames.copy()).permute(3, 0, 1, 2) / 127.5 - 1
    return functional.pad(pixels, (0, columns, 0, rows), "replicate")[None]


def test_a_photograph_of_any_size_in_each_form_that_the_client_sends(family_bundle):
    pixels = as_padded_pixels(CLIP[:1], 0, 0)[:, :, 0]
    wanted = expected("sdxl", "encoder", as_padded_pixels(CLIP[:1], 3, 3)[:, :, 0])[:, :4]
    with server_thread(quick_vae(family_bundle("sdxl"), backend="torch"), max_size=(9, 13)) as url:
        for photograph in (Image.fromarray(CLIP[0]), pixels, torch.from_numpy(CLIP[:1])):
            assert error(remote_encode(f"{url}/encode", photograph), wanted) < 1e-4
        assert post(f"{url}/encode", pixels).headers["X-Source-Size"] == "1x9x13"
        assert remote_encode(f"{url}/encode", Image.new("RGB", (1, 1))).shape == (1, 4, 1, 1)

        assert remote_decode(url, wanted.contiguous()).size == (16, 12)  # it is within the limit but for its padding
        assert post(url, noise(1, 4, 3, 5)).status_code == post(f"{url}/encode", noise(1, 3, 9, 14)).status_code == 413


def test_a_profile_that_the_client_sends_along_is_applied(few_layers, url):
    photograph = Image.fromarray(CLIP[0])
    photograph.info["icc_profile"] = swapped_profile()
    wanted = few_layers.run("encoder", as_padded_pixels(CLIP[:1, ..., ::-1], 1, 1))[:, :4, 0]
    assert error(remote_encode(f"{url}/encode", photograph), wanted) < 1e-4


def test_padding_cannot_make_a_small_body_large(vae):
    with server_thread(vae, max_body=2000) as url:
        answer = post(f"{url}/encode", noise(100, 3, 1, 1))
    assert answer.status_code == 413 and "the padded body has" in answer.json()["error"]


@pytest.mark.parametrize(("name", "padding"), [("flux2", (3, 3)), slow("flux1", (1, 1)), slow("wan2.1", (7, 3))])
def test_the_round_trip_of_the_manual_gives_what_the_model_does(family_bundle, name, padding):
    pixels = as_padded_pixels(CLIP[:1], *padding)
    pixels = pixels if name == "wan2.1" else pixels[:, :, 0]
    wanted = expected(name, "decoder", expected(name, "encoder", pixels).chunk(2, dim=1)[0])
    with server_thread(quick_vae(family_bundle(name), backend="torch")) as url:
        latents = remote_encode(f"{url}/encode?do_scaling=True", Image.fromarray(CLIP[0]))
        found = remote_decode(url, latents, output_type="pt", return_type="pt")
    assert error(found, wanted.view(found.shape)) < 1e-4


def first_example(url):
    (example,) = re.findall(r"```python\n(.*?)```", (DATA.parents[1] / "docs/server.md").read_text(), re.DOTALL)
    return example.replace("http://127.0.0.1:8000", url)


def test_the_first_example_of_the_manual_takes_a_photograph_that_is_stored_on_its_side(
    family_bundle, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    exif, names = Image.Exif(), {}
    exif[ExifTags.Base.Orientation] = 6  # to be turned clockwise
    Image.fromarray(CLIP[0]).save("photo.jpg", exif=exif)
    with Image.open("photo.jpg") as stored:
        upright = np.rot90(np.asarray(stored), -1)
    with server_thread(quick_vae(family_bundle("sdxl"), backend="torch")) as url:
        exec(first_example(url), names)
    wanted = expected("sdxl", "encoder", as_padded_pixels(upright[None], 3, 3)[:, :, 0])[:, :4]
    assert names["picture"].size == (9, 13) and error(names["latents"], 0.13025 * wanted) < 1e-4


@pytest.mark.exhaustive
def test_the_first_example_of_the_manual_gives_the_photograph_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    portrait = load_file(DATA / "taef2_io.safetensors")["picture"][0].movedim(0, -1)
    Image.fromarray(portrait.numpy()[:117, :93]).save("photo.jpg")
    bundle = halovae.export("stabilityai/sd-vae-ft-mse", "bundle", dtype="float32")

    def decibels(code):
        names = {}
        exec(code, names)
        difference = np.asarray(names["picture"], float) - np.asarray(names["photo"], float)
        return 10 * np.log10(255**2 / (difference**2).mean())

    with halovae.load(bundle, device="cpu") as vae, server_thread(vae, max_size=(128, 128)) as url:
        example = first_example(url)
        assert decibels(example) > 20 > 15 > decibels(example.replace("?do_scaling=True", ""))


def mp4(tmp_path, frames=CLIP, name="clip.mp4", **settings):
    return encode(tmp_path / name, rgb_frames(frames), **LOSSLESS | settings).read_bytes()


@pytest.mark.parametrize(
    ("frames", "settings"),
    [
        (5, {"turn": (90,)}),
        (1, {}),
        slow(5, {"muxer": {"movflags": "frag_every_frame+empty_moov"}}),
        slow(5, {"name": "clip.mov"}),
    ],
)
def test_an_mp4_gives_the_latents_of_its_frames(few_layers, url, tmp_path, frames, settings):
    answer = requests.post(f"{url}/encode", mp4(tmp_path, CLIP[:frames], **settings), params={"scaling_factor": 2})
    upright = np.rot90(CLIP[:frames], axes=(1, 2)) if "turn" in settings else CLIP[:frames]
    wanted = few_layers.run("encoder", as_padded_pixels(upright, 1, 1))[:, :4]
    assert error(tensor_in(answer), 2 * wanted) < 1e-4
    assert answer.headers["X-Source-Size"] == "x".join(map(str, upright.shape[:3]))


def test_an_old_mov_of_pictures_with_a_profile(few_layers, url, tmp_path):
    """QuickTime's files had no box that names their type."""
    with av.open(tmp_path / "clip.mov", "w") as container:
        stream = container.add_stream("png", 25, width=13, height=9, pix_fmt="rgb24")
        for index, frame in enumerate(CLIP[:5]):
            packet = av.Packet(saved(Image.fromarray(frame), "PNG", icc_profile=swapped_profile()))
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 25), True
            packet.pts, packet.dts, packet.duration = index, index, 1
            container.mux(packet)
    answer = requests.post(f"{url}/encode", (tmp_path / "clip.mov").read_bytes().replace(b"ftyp", b"free", 1))
    wanted = few_layers.run("encoder", as_padded_pixels(CLIP[:5, ..., ::-1], 1, 1))[:, :4]
    assert error(tensor_in(answer), wanted) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["flux2", "wan2.2", "h3", "ltx2.0"])
def test_an_mp4_in_other_families(family_bundle, tmp_path, name):
    vae, body = quick_vae(family_bundle(name), backend="torch"), mp4(tmp_path)
    halovae.encode_file(vae, tmp_path / "clip.mp4", tmp_path / "clip.safetensors", latent_space="diffusion")
    (wanted,) = load_file(tmp_path / "clip.safetensors").values()
    with server_thread(vae) as url:
        latents = tensor_in(requests.post(f"{url}/encode?do_scaling=True", body))
    assert error(latents if wanted.ndim == 5 else latents[0].transpose(0, 1), wanted) < 1e-4


@pytest.mark.parametrize("pix_fmt", ["yuv420p", slow("yuv420p10le")])
def test_an_mp4_gives_what_the_encode_command_does(vae, url, tmp_path, pix_fmt):
    body = mp4(tmp_path, CLIP[:, :8, :12].copy(), codec="libx264", options={}, pix_fmt=pix_fmt)
    halovae.encode_file(vae, tmp_path / "clip.mp4", tmp_path / "clip.safetensors")
    (wanted,) = load_file(tmp_path / "clip.safetensors").values()
    assert wanted.shape[2] == 4 and error(tensor_in(requests.post(f"{url}/encode", body)), wanted) < 1e-4


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((21, 8, 8), "21 frames, and the limit is 20"),
        slow((2, 400, 600), "400x600 pixels"),
        ((10, 32, 64), "the video's frames would take 120.0 KiB"),
    ],
)
def test_a_small_mp4_that_is_past_a_limit_never_reaches_the_vae(vae, url, tmp_path, shape, message):
    encoded = vae.counters.frames_encoded
    answer = requests.post(f"{url}/encode", mp4(tmp_path, np.zeros((*shape, 3), np.uint8)))
    assert answer.status_code == 413 and message in answer.json()["error"], answer.text
    assert vae.counters.frames_encoded == encoded


def test_each_frame_is_checked_whatever_the_file_has_stated(tmp_path):
    checked = []
    limits = ReaderLimits(lambda *extent: checked.append(extent), 100, 60)
    assert read_sent_video(mp4(tmp_path), True, limits).shape == (6, 9, 13, 4)
    assert checked == [(count, 9, 13) for count in (6, 1, 2, 3, 4, 5, 6)]


def with_a_huge_index(content):
    """Makes the file state 80 million frames of one byte each, in one chunk and with one duration."""
    content, count = bytearray(content), 80_000_000
    struct.pack_into(">II", content, content.rindex(b"stsz") + 8, 1, count)
    struct.pack_into(">I", content, content.rindex(b"stsc") + 16, count)
    struct.pack_into(">I", content, content.rindex(b"stts") + 12, count)
    return bytes(content)


def test_an_index_that_would_take_gigabytes_is_refused(url, tmp_path):
    answer = requests.post(f"{url}/encode", with_a_huge_index(mp4(tmp_path)))
    assert answer.status_code == 413 and "within 256.5 MiB of memory" in answer.json()["error"], answer.text


@pytest.mark.parametrize(
    ("base_bytes", "seconds", "kind", "message"),
    [(1, 60, MemoryLimitError, "within 1 B of memory"), (2**30, 0, InputError, "no frame in 0 s")],
)
def test_a_reader_that_takes_too_much_is_ended(tmp_path, monkeypatch, base_bytes, seconds, kind, message):
    monkeypatch.setattr(sent_video, "_BASE_BYTES", base_bytes)
    with pytest.raises(kind, match=message):
        read_sent_video(mp4(tmp_path), False, ReaderLimits(lambda *extent: None, 0, seconds))


def readers():
    return [child for child in psutil.Process().children() if sent_video.__name__ in child.cmdline()]


def test_a_reader_that_crashes_is_no_short_clip(tmp_path):
    def crash(count, height, width):
        if count == 1:
            readers()[0].kill()

    body = mp4(tmp_path, np.zeros((9, 128, 128, 3), np.uint8))  # each frame is more than a pipe holds
    with pytest.raises(InputError, match="made FFmpeg crash"):
        read_sent_video(body, False, ReaderLimits(crash, 2**14, 60))


def test_a_client_that_hangs_up_ends_its_reader_and_leaves_no_file(url, tmp_path, monkeypatch):
    """It keeps its place in the queue until then."""
    has_begun, has_gone, queue_lengths, close = threading.Event(), threading.Event(), [], Spool.close

    def waiting(traits, part, length):
        has_begun.set()
        assert has_gone.wait(60)
        queue_lengths.append(metric(url, "halovae_queue_length"))

    body = torch.frombuffer(bytearray(mp4(tmp_path)), dtype=torch.uint8)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(encode_call, "check_length", waiting)
    monkeypatch.setattr(Spool, "close", lambda spool: close(spool) or has_gone.set())
    with closing(begin(f"{url}/encode", body, shape=[], dtype=[])):
        assert has_begun.wait(60) and any((tmp_path / "temporary").iterdir())
    wait_for_requests(url, 0)
    assert queue_lengths == [1] and readers() == [] and not any((tmp_path / "temporary").iterdir())


def test_a_body_that_is_no_whole_mp4_is_refused(url, tmp_path):
    whole = mp4(tmp_path, muxer={"movflags": "faststart"})
    playlist = f"ffconcat version 1.0\nfile '{tmp_path}/clip.mp4'\n".encode()
    for body, message in (
        (whole[:-300], "it is cut short, at"),
        (playlist, "send a PNG, a JPEG, an MP4 or a MOV, or for a tensor give its shape"),
        (b"\0\0\0\x08ftyp\n" + playlist, "it is cut short, or not a video"),
        (f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}/info\n#EXT-X-ENDLIST\n".encode(), "not a picture"),
        (mp4(tmp_path, name="clip.mkv"), "not a picture"),
        ((DATA / "photos/tiled_turned.heic").read_bytes(), "not a picture"),  # FFmpeg would give one of its tiles
        (saved(Image.new("RGB", (8, 8)), "AVIF"), "not a picture"),
    ):
        answer = requests.post(f"{url}/encode", body)
        assert answer.status_code == 400, body[:40]
        text = answer.json()["error"]
        assert text.startswith("cannot read the body: ") and message in text, text
        assert "--allow-damaged" not in text


def test_a_track_that_refers_to_another_file_is_not_followed(url, tmp_path):
    """A QuickTime alias says that the track's data lies in clip.mp4."""
    content, path = mp4(tmp_path), str(tmp_path / "clip.mp4").encode()
    path += b"\0" * (len(path) % 2)
    alias = bytes(130) + struct.pack(">hh", 1, 1) + bytes(16)  # no names, and one level of folders each way
    alias += struct.pack(">hH", 2, len(path)) + path.replace(b"/", b":") + struct.pack(">hH", -1, 0)
    entry = struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias
    start = content.rindex(b"url ") - 4
    changed = bytearray(content[:start] + entry + content[start + 12 :])
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        place = content.rindex(box) - 4
        struct.pack_into(">I", changed, place, struct.unpack_from(">I", content, place)[0] + len(alias))
    (tmp_path / "refers.mp4").write_bytes(changed)
    with av.open(tmp_path / "refers.mp4", options={"enable_drefs": "1", "use_absolute_path": "1"}) as trusting:
        assert len(list(trusting.decode(video=0))) == len(CLIP)
    answer = requests.post(f"{url}/encode", bytes(changed))
    assert answer.status_code == 400 and "cannot read the body" in answer.json()["error"], answer.text
