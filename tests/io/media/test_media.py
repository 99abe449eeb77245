"""Media files, made here with PyAV and Pillow and compared with values worked out from the standards."""

import errno
import os
import resource
import subprocess
import sys
import tracemalloc
import wave
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from halovae.errors import InputError, NonFiniteError, OutputError
from halovae.io.media import ClipInfo, read_clip, write_clip
from halovae.io.media import video_reader as video

# RGB -> YPbPr as the standards print it, by the code that tags it.
BT709, UNTAGGED, BT601, BT2020 = 1, 2, 6, 9
MATRICES = {
    BT601: np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]),
    BT709: np.array([[0.2126, 0.7152, 0.0722], [-0.114572, -0.385428, 0.5], [0.5, -0.454153, -0.045847]]),
    BT2020: np.array([[0.2627, 0.678, 0.0593], [-0.139630, -0.360370, 0.5], [0.5, -0.459786, -0.040214]]),
}
COLOURS = np.array([[0, 0, 0], [1, 1, 1], [0.8, 0.2, 0.1], [0.1, 0.7, 0.3], [0.2, 0.3, 0.9]])
VIDEOS = [".mp4", ".mov", ".mkv", ".webm"]
DESTINATIONS = ["out.mp4", "out.mkv", "out.webm", "out.png", "out"]


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def flat(colour, height=16, width=16):
    return np.full((height, width, 3), colour, np.float32)


def read(path):
    info, frames = read_clip(path)
    clip = np.stack(list(frames))
    assert clip.dtype == np.float32 and clip.shape[1:] == (info.height, info.width, 3)
    assert clip.min() >= 0 and clip.max() <= 1
    return info, clip


def assert_pixels(clip, expected):
    assert_array_equal(clip, np.asarray(expected, np.float32) / 255)


def assert_refused(path, cause):
    with pytest.raises(InputError) as caught:
        read(path)
    message = str(caught.value)
    assert str(path) in message and cause in message.replace(str(path), "") and "\n" not in message


def rgb_frames(clip):
    return [av.VideoFrame.from_ndarray(frame, "rgb24") for frame in clip]


def yuv_frame(codes, pixel_format, height=16, width=16):
    frame = av.VideoFrame(width, height, pixel_format)
    for plane, code in zip(frame.planes, codes, strict=False):
        np.frombuffer(plane, "<u2" if pixel_format.endswith("le") else "u1")[:] = code
    return frame


def encode(path, frames, codec="ffv1", *, times=None, turn=None, muxer=None, **settings):
    """`times` are in milliseconds; `settings` are attributes of the encoder."""
    with av.open(str(path), "w", container_options=muxer) as container:
        stream = container.add_stream(codec, 25, width=frames[0].width, height=frames[0].height)
        if times:
            settings["time_base"] = Fraction(1, 1000)
            for frame, time in zip(frames, times, strict=True):
                frame.pts, frame.time_base = time, settings["time_base"]
        for name, value in ({"pix_fmt": frames[0].format.name} | settings).items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return path


# Reading video


@pytest.mark.parametrize("full", [False, True], ids=["limited", "full"])
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv444p", "yuv420p10le", "yuv422p10le", "yuv444p12le"])
@pytest.mark.parametrize(
    ("tag", "height", "matrix"),
    [(BT601, 720, BT601), (BT709, 17, BT709), (BT2020, 16, BT2020), (UNTAGGED, 718, BT601), (UNTAGGED, 720, BT709)],
)
def test_yuv_is_decoded_by_its_matrix_range_and_depth(tmp_path, tag, height, matrix, pixel_format, full):
    step = {"10le": 4, "12le": 16}.get(pixel_format[-4:], 1)
    zero = np.array([0 if full else 16, 128, 128]) * step
    span = 256 * step - 1 if full else np.array([219, 224, 224]) * step
    codes = np.rint(COLOURS @ MATRICES[matrix].T * span + zero)
    frames = [yuv_frame(each, pixel_format, height, 19) for each in codes]
    _, clip = read(encode(tmp_path / "a.mkv", frames, colorspace=tag, color_range=2 if full else 1))
    expected = ((codes - zero) / span @ np.linalg.inv(MATRICES[matrix]).T).clip(0, 1)
    assert clip.shape == (5, height, 19, 3)
    assert np.abs(clip - expected[:, None, None]).max() < 1e-5


def test_motion_jpeg_is_full_range(tmp_path):
    _, clip = read(encode(tmp_path / "a.avi", [yuv_frame((240, 128, 128), "yuvj420p")], "mjpeg"))
    assert_allclose(clip, 240 / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("pixel_format", "color_range", "code", "expected"),
    [("gray", 0, 200, 200 / 255), ("gray", 1, 200, 184 / 219), ("gray10le", 2, 801, 801 / 1023)],
)
def test_grey_video(tmp_path, pixel_format, color_range, code, expected):
    _, clip = read(encode(tmp_path / "a.mkv", [yuv_frame([code], pixel_format)], color_range=color_range))
    assert_allclose(clip, expected, atol=1e-6)


def test_deep_rgb_video_keeps_its_precision(tmp_path):
    _, clip = read(encode(tmp_path / "a.mkv", [yuv_frame((513, 1, 1023), "gbrp10le")]))
    assert_allclose(clip[0], flat((1, 513 / 1023, 1 / 1023)), atol=1 / 65535)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_display_matrix_is_applied(tmp_path, quarters, mirrored):
    stored = noise(2, 5, 7, 3)
    _, clip = read(encode(tmp_path / "a.mov", rgb_frames(stored), "png", turn=(90 * quarters, mirrored)))
    turned = np.rot90(stored, quarters, axes=(1, 2))
    assert_pixels(clip, turned[:, :, ::-1] if mirrored else turned)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_variable_rate_keeps_each_frame_once(tmp_path, suffix):
    frames = [yuv_frame((16 + 30 * index, 128, 128), "yuv420p") for index in range(6)]
    path = encode(tmp_path / f"a{suffix}", frames, "libx264", times=[0, 10, 20, 150, 160, 500], options={"qp": "0"})
    info, clip = read(path)
    assert_allclose(clip[:, 0, 0, 0], np.arange(6) * 30 / 219, atol=1e-6)
    # MP4 stores how long the last frame lasts, 40 ms here; Matroska's rate comes from the five intervals.
    assert info.rate == (Fraction(6000, 540) if suffix == ".mp4" else Fraction(5000, 500))


@pytest.mark.parametrize(
    ("pixel_format", "settings", "warning"),
    [
        ("yuv420p10le", {"color_trc": 16}, "HDR (PQ)"),
        ("yuv420p10le", {"color_trc": 18}, "HDR (HLG)"),
        ("yuva420p", {}, "alpha"),
        ("yuv420p", {"sample_aspect_ratio": Fraction(4, 3)}, "aspect 4/3"),
        ("yuv420p", {}, None),
    ],
)
def test_video_warns_once_of_what_is_lost(tmp_path, caplog, pixel_format, settings, warning):
    codes = np.array([235, 128, 128, 9]) * (4 if "10" in pixel_format else 1)
    codec = "ffv1" if pixel_format == "yuva420p" else "libx264"
    _, clip = read(encode(tmp_path / "a.mkv", [yuv_frame(codes, pixel_format) for _ in range(2)], codec, **settings))
    assert_allclose(clip, 1, atol=1 / 219)
    assert [(each.name, warning in each.message) for each in caplog.records] == ([("halovae", True)] if warning else [])


def test_frames_that_an_edit_list_hides_are_not_missing(tmp_path):
    frames = [yuv_frame((16 + 30 * index, 128, 128), "yuv420p") for index in range(5)]
    path = encode(tmp_path / "a.mp4", frames, "libx264", times=[-80, -40, 0, 40, 80], options={"qp": "0"})
    assert_allclose(read(path)[1][:, 0, 0, 0], np.arange(2, 5) * 30 / 219, atol=1e-6)


def test_live_recording_has_no_promised_length(tmp_path):
    path = encode(tmp_path / "a.mkv", rgb_frames(noise(3, 8, 8, 3)), pix_fmt="bgr0", muxer={"live": "1"})
    assert_pixels(read(path)[1], noise(3, 8, 8, 3))


@pytest.mark.parametrize(
    ("name", "codec", "muxer"),
    [
        ("a.mp4", "libx264", None),
        ("a.mp4", "libx264", {"movflags": "faststart"}),
        ("a.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mkv", "libx264", None),
        ("a.webm", "libvpx", None),
        ("a.avi", "mpeg4", None),
        ("a.flv", "libx264", None),
        ("a.ts", "libx264", None),
        ("a.h264", "libx264", None),
    ],
)
def test_truncated_video(tmp_path, name, codec, muxer):
    path = encode(tmp_path / name, rgb_frames(noise(8, 64, 64, 3)), codec, muxer=muxer, pix_fmt="yuv420p")
    info, clip = read(path)
    assert (len(clip), info.rate) == (8, 25)
    os.truncate(path, path.stat().st_size * 7 // 10)
    assert_refused(path, "cut short")


def test_size_change_within_a_stream(tmp_path):
    parts = [encode(tmp_path / f"{n}.h264", [yuv_frame((99, 99, 99), "yuv420p", n, n)], "libx264") for n in (16, 32)]
    (tmp_path / "a.h264").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert_refused(tmp_path / "a.h264", "frame 2 is 32x32, but the clip began at 16x16")


def test_unknown_matrix(tmp_path):
    assert_refused(encode(tmp_path / "a.mkv", [yuv_frame((99, 99, 99), "yuv444p")], colorspace=8), "colour matrix")


def test_audio_only(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    assert_refused(tmp_path / "a.wav", "only audio")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.png", "a.txt", "a"])
@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b"", "empty"), (b"Just some notes.\n" * 200, "known format")]
)
def test_not_media(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert_refused(tmp_path / name, cause)


# Reading pictures


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".webp", ".jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(noise(5, 7, 3))
    image.save(tmp_path / f"plain{suffix}")
    image.save(tmp_path / f"a{suffix}", exif=exif)
    with Image.open(tmp_path / f"plain{suffix}") as plain:
        stored = np.asarray(plain)
    swapped = stored.transpose(1, 0, 2)
    views = [stored, stored[:, ::-1], stored[::-1, ::-1], stored[::-1]]
    views += [swapped, swapped[:, ::-1], swapped[::-1, ::-1], swapped[::-1]]
    info, clip = read(tmp_path / f"a{suffix}")
    assert_pixels(clip, [views[orientation - 1]])
    assert (info.rate, info.frames) == (None, 1)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_grey_picture(tmp_path, dtype):
    white = np.iinfo(dtype).max
    grey = np.array([[0, 1, 200, white - 1, white]], dtype)
    Image.fromarray(grey).save(tmp_path / "a.png")
    assert_allclose(read(tmp_path / "a.png")[1][0], np.dstack([grey / white] * 3), atol=1e-7)


def test_palette_picture(tmp_path):
    palette, indices = noise(256, 3), noise(5, 7)
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    image.save(tmp_path / "a.png")
    assert_pixels(read(tmp_path / "a.png")[1], [palette[indices]])


def test_cmyk_jpeg(tmp_path):
    Image.new("CMYK", (16, 16), (255, 0, 100, 51)).save(tmp_path / "a.jpg", quality=100)
    assert_pixels(read(tmp_path / "a.jpg")[1], [flat((0, 204, 155 * 0.8))])


def test_camera_previews_are_not_frames(tmp_path):
    Image.new("RGB", (16, 16)).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    assert read(tmp_path / "a.jpg")[1].shape == (1, 16, 16, 3)


@pytest.mark.parametrize(("alpha", "warnings"), [(0, 1), (255, 0)])
def test_alpha_is_dropped_with_one_warning(tmp_path, caplog, alpha, warnings):
    for name in ("1.png", "2.png"):
        Image.new("RGBA", (16, 16), (10, 20, 30, alpha)).save(tmp_path / name)
    assert_pixels(read(tmp_path)[1], [flat((10, 20, 30))] * 2)
    assert [(each.name, "alpha" in each.message) for each in caplog.records] == [("halovae", True)] * warnings


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png", "misnamed.dat"])
def test_animation(tmp_path, name):
    stored = noise(3, 5, 7, 3)
    first, *rest = map(Image.fromarray, stored)
    options = {"save_all": True, "append_images": rest, "duration": [20, 40, 90], "lossless": True}
    first.save(tmp_path / name, "WEBP" if name.endswith(".dat") else None, **options)
    info, clip = read(tmp_path / name)
    assert info == ClipInfo(5, 7, Fraction(20), 3)
    assert_pixels(clip, stored)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp", "many.gif", "many.png", "many.webp"])
def test_truncated_picture(tmp_path, name):
    first, *rest = map(Image.fromarray, noise(3, 32, 32, 3))
    first.save(tmp_path / name, **({"save_all": True, "append_images": rest} if "many" in name else {}))
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size * 3 // 4)
    assert_refused(tmp_path / name, "damaged")


def test_folder_is_in_natural_order_without_clutter(tmp_path):
    for name, level in {"v2_10.png": 10, "v2_2.PNG": 2, "v2_001.bmp": 1}.items():
        Image.new("L", (7, 5), level).save(tmp_path / name)
    for name in ("Thumbs.db", "._v2_2.png", ".DS_Store", "notes.txt"):
        (tmp_path / name).write_text("clutter")
    info, clip = read(tmp_path)
    assert info == ClipInfo(5, 7, None, 3)
    assert_pixels(clip[:, 0, 0, 0], [1, 2, 10])


@pytest.mark.parametrize(
    ("sides", "cause"),
    [
        ({}, "no pictures"),
        ({"1.png": 4, "2.png": 6}, "2.png is 6x6, but the clip began at 4x4"),
        ({"1.png": 4, "01.png": 4}, "01.png and 1.png is ambiguous"),
        ({"1.png": 4, "1.jpg": 4}, "ambiguous"),
        ({"left1.png": 4, "right2.png": 4}, "ambiguous"),
        ({"1.png": 4, "cover.png": 4}, "ambiguous"),
    ],
)
def test_bad_folder(tmp_path, sides, cause):
    for name, side in sides.items():
        Image.new("RGB", (side, side)).save(tmp_path / name)
    assert_refused(tmp_path, cause)


# Writing


@pytest.mark.parametrize("suffix", VIDEOS)
@pytest.mark.parametrize(("height", "width", "pixel_format"), [(16, 32, "yuv420p"), (17, 32, "yuv444p")])
def test_video_is_limited_range_bt709(tmp_path, suffix, height, width, pixel_format):
    path = tmp_path / f"a{suffix}"
    for colour in COLOURS[1:3]:
        assert write_clip(path, [flat(colour, height, width)], None) == 1
        with av.open(str(path)) as container:
            (frame,) = container.decode(video=0)
        assert (frame.height, frame.width, frame.format.name) == (height, width, pixel_format)
        assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (1, 1, 1, 1)
        codes = np.rint(MATRICES[BT709] @ colour * [219, 224, 224] + [16, 128, 128])
        assert_allclose([bytes(plane)[0] for plane in frame.planes], codes, atol=1)  # the codec is lossy


@pytest.mark.parametrize(
    ("suffix", "lossless", "bias"), [(".mp4", False, 0.2), (".webm", False, 0.2), (".mp4", True, 0.02)]
)
@pytest.mark.parametrize(("height", "width"), [(96, 128), (95, 127)])
def test_round_trip_has_no_bias(tmp_path, monkeypatch, suffix, lossless, bias, height, width):
    if lossless:  # what remains is the colour conversion
        monkeypatch.setitem(video.ENCODERS, suffix, ("libx264", {"qp": "0"}))
    y, x = np.mgrid[:height, :width]
    frame = np.dstack([0.1 + x / 160, 0.1 + y / 120, 0.9 - (x + y) / 280]).astype(np.float32)
    write_clip(tmp_path / f"a{suffix}", [frame] * 3, None)
    error = (read(tmp_path / f"a{suffix}")[1] - frame) * 255
    assert np.abs(error.mean(axis=(0, 1, 2))).max() < bias
    assert np.abs(error).mean() < 1


@pytest.mark.parametrize("suffix", VIDEOS)
@pytest.mark.parametrize("rate", [None, "25/2", "2997/100", "24000/1001", "30000/1001", "60000/1001", "120000/1001"])
def test_rate_survives(tmp_path, suffix, rate):
    for count in (1, 11):
        assert write_clip(tmp_path / f"a{suffix}", [flat(0.5)] * count, rate and Fraction(rate)) == count
        info, clip = read(tmp_path / f"a{suffix}")
        assert (info.rate, len(clip)) == (Fraction(rate or 24), count)


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif", "a.TIFF", "a.bmp", "a"])
def test_pictures_are_clamped_and_rounded(tmp_path, name):
    frame = np.array([[[-9, 300, 0.49], [0.51, 127.6, 254.4]]], np.float32) / 255
    assert write_clip(tmp_path / name, [frame], None) == 1
    assert_pixels(read(tmp_path / name)[1], [[[[0, 255, 0], [1, 128, 254]]]])


def test_folder_of_numbered_pngs(tmp_path):
    clip = noise(3, 5, 7, 3)
    assert write_clip(tmp_path, clip / np.float32(255), None) == 3
    assert sorted(file.name for file in tmp_path.iterdir()) == ["000001.png", "000002.png", "000003.png"]
    assert_pixels(read(tmp_path)[1], clip)


@pytest.mark.parametrize("name", ["new été/Mon Café.MP4", "take:1.MKV", "file:a.mov", "a%d.webm", "a%03d.JPG", "a:%d"])
def test_names_are_taken_literally(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_clip(Path(name), [flat(1)], None)
    assert list((tmp_path / name).parent.iterdir()) == [tmp_path / name]
    assert_allclose(read(Path(name))[1], 1, atol=1 / 219)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.gif", "unknown suffix .gif"),
        ("folder.mp4", "it is a folder"),
        ("full", "not an empty folder"),
        ("full/file", "not an empty folder"),
        ("full/file/a.mp4", "File exists"),
        ("full/file/a.png", "File exists"),
        ("full/file/a", "Not a directory"),
    ],
)
def test_destination_is_checked_before_the_first_frame(tmp_path, name, cause):
    (tmp_path / "folder.mp4").mkdir()
    (tmp_path / "full").mkdir()
    (tmp_path / "full/file").write_text("old")
    frames = iter([flat(0)])
    with pytest.raises(OutputError, match=cause):
        write_clip(tmp_path / name, frames, None)
    assert len(list(frames)) == 1 and (tmp_path / "full/file").read_text() == "old"


@pytest.mark.parametrize(
    ("name", "frames", "kind", "cause"),
    [
        ("a.png", [flat(0)] * 2, OutputError, r"name a video \(a.mp4\) or a folder \(a\)"),
        ("a.mp4", [], InputError, "no frames"),
        ("a", [], InputError, "no frames"),
        ("a.mp4", [flat(0), flat(0, 8, 8)], InputError, "frame 2 is 8x8"),
        ("a.mp4", [noise(8, 8, 3)], InputError, "uint8"),
        ("a.mp4", [flat(0).T], InputError, r"\(3, 16, 16\)"),
        ("a", [flat(0), flat(np.nan)], NonFiniteError, "frame 2"),
        ("a.mp4", [flat(0, 2, 20000)], OutputError, "refused 20000x2"),
        ("a.webp", [flat(0, 2, 20000)], OutputError, "name a .png"),
    ],
)
def test_bad_frames_leave_nothing(tmp_path, name, frames, kind, cause):
    with pytest.raises(kind, match=cause):
        write_clip(tmp_path / name, frames, None)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", DESTINATIONS)
@pytest.mark.parametrize("kind", [OSError, ValueError, KeyboardInterrupt])
def test_an_error_of_the_source_passes_unchanged(tmp_path, name, kind):
    error, path = kind("from the source"), tmp_path / name
    old = {path: b"old"} if path.suffix else {}
    if old:
        path.write_bytes(b"old")

    def frames():
        yield from [flat(0.5)] * (80 if path.suffix in VIDEOS else 1)  # enough to pass the encoder's lookahead
        raise error

    with pytest.raises(kind) as caught:
        write_clip(path, frames(), None)
    assert caught.value is error and error.__context__ is None
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == old


@pytest.mark.parametrize("name", [*DESTINATIONS, "out.jpg"])
def test_a_disk_that_takes_no_more(tmp_path, name):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OutputError, match=os.strerror(errno.EFBIG)):
            write_clip(tmp_path / name, noise(1, 64, 64, 3) / np.float32(255), None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.mp4", "a"])
def test_frames_are_not_retained(tmp_path, name):
    tracemalloc.start()
    try:
        write_clip(tmp_path / name, (flat(0.5, 128, 128) for _ in range(60)), None)
        count = write_clip(tmp_path / "copy.mkv", read_clip(tmp_path / name)[1], None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 60 and peak < 20 * flat(0, 128, 128).nbytes


def test_torch_is_not_imported():
    code = "import sys, halovae.io.media; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3]).returncode == 0
