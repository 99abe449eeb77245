"""Reading videos that PyAV made, against values worked out from the standards."""

import wave
from fractions import Fraction

import av
import numpy as np
import pytest
from media_files import (
    BT601,
    BT709,
    BT2020,
    COLOURS,
    MATRICES,
    UNTAGGED,
    assert_pixels,
    assert_refused,
    encode,
    flat,
    noise,
    read,
    rgb_frames,
    yuv_frame,
)
from numpy.testing import assert_allclose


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
    assert info.timestamps.tolist() == [0, 10_000, 20_000, 150_000, 160_000, 500_000, 540_000]


@pytest.mark.parametrize(
    ("pixel_format", "settings", "warning"),
    [
        ("yuv420p10le", {"color_trc": 16}, None),  # its tags are kept
        ("yuva420p", {}, "alpha"),
        ("yuv420p", {"sample_aspect_ratio": Fraction(4, 3)}, None),  # and its aspect
        ("yuv420p", {}, None),
    ],
)
def test_video_warns_once_of_what_is_lost(tmp_path, caplog, pixel_format, settings, warning):
    codes = np.array([235, 128, 128, 9]) * (4 if "10" in pixel_format else 1)
    codec = "ffv1" if pixel_format == "yuva420p" else "libx264"
    _, clip = read(encode(tmp_path / "a.mkv", [yuv_frame(codes, pixel_format) for _ in range(2)], codec, **settings))
    assert_allclose(clip, 1, atol=1 / 219)
    assert [(each.name, warning in each.message) for each in caplog.records] == ([("halovae", True)] if warning else [])


def test_frames_that_an_edit_list_hides_are_not_missing(tmp_path, caplog):
    frames = [yuv_frame((16 + 30 * index, 128, 128), "yuv420p") for index in range(5)]
    path = encode(tmp_path / "a.mp4", frames, "libx264", times=[-80, -40, 0, 40, 80], options={"qp": "0"})
    assert_allclose(read(path)[1][:, 0, 0, 0], np.arange(2, 5) * 30 / 219, atol=1e-6)
    assert not caplog.records


def test_live_recording_has_no_promised_length(tmp_path, caplog):
    path = encode(tmp_path / "a.mkv", rgb_frames(noise(3, 8, 8, 3)), pix_fmt="bgr0", muxer={"live": "1"})
    assert_pixels(read(path)[1], noise(3, 8, 8, 3))
    assert not caplog.records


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


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.avi", "libx264"), ("a.avi", "mpeg4"), ("a.h264", "libx264"), ("a.vob", "mpeg2video"), ("a.flv", "libx264")],
)
def test_reordered_frames_without_times_of_their_own_are_even(tmp_path, name, codec):
    frames = [yuv_frame((99 + index, 128, 128), "yuv420p") for index in range(20)]
    info, clip = read(encode(tmp_path / name, frames, codec, max_b_frames=2))
    assert (len(clip), info.rate, info.timestamps) == (20, 25, None)


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"), [("a.avif", "libsvtav1", "yuv420p"), ("a.apng", "apng", "gray")]
)
def test_an_animation_whose_frames_last_no_whole_milliseconds(tmp_path, name, codec, pixel_format):
    frames = [yuv_frame((20 + 9 * index, 128, 128), pixel_format, 64, 64) for index in range(20)]
    info, clip = read(encode(tmp_path / name, frames, codec, framerate=30, time_base=Fraction(1, 30)))
    assert (len(clip), info.rate, info.timestamps) == (20, 30, None)


def test_a_cameras_stream_of_multipart_jpegs(tmp_path, caplog):
    jpeg = encode(tmp_path / "one.mjpg", [yuv_frame((99, 128, 128), "yuvj420p")], "mjpeg").read_bytes()
    part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)
    (tmp_path / "a.mjpg").write_bytes(part * 3 + b"--frame\r\n")
    assert len(read(tmp_path / "a.mjpg")[1]) == 3 and not caplog.records


def test_two_frames_with_one_time_stay_two_frames(tmp_path):
    path = tmp_path / "a.mkv"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", 25, width=16, height=16)
        for time in (0, 1, 1, 2, 3):
            (packet,) = stream.encode(yuv_frame((99, 128, 128), "yuv420p"))
            packet.pts = packet.dts = time
            container.mux(packet)
    assert read(path)[0].timestamps.tolist() == [0, 40_000, 41_000, 80_000, 120_000, 160_000]


@pytest.mark.parametrize("name", ["film.m2v", "film.vob", "film.ts"])
def test_film_whose_fields_are_repeated_by_flags(tmp_path, name):
    """The header says 29.97 frames a second, and the frames last two fields and three in turn."""
    frames = [yuv_frame((30 + 4 * index, 128, 128), "yuv420p", 32, 32) for index in range(40)]
    rate, fields = Fraction(30000, 1001), np.cumsum([0] + [2, 3] * 20)
    bare = encode(tmp_path / "bare.m2v", frames, "mpeg2video", framerate=rate, time_base=1 / rate)
    start, *extensions = map(bytearray, bare.read_bytes().split(b"\0\0\1\xb5"))
    for sequence in (each for each in extensions if each[0] >> 4 == 1):
        sequence[1] &= 0b11110111  # progressive_sequence
    for index, picture in enumerate(each for each in extensions if each[0] >> 4 == 8):
        picture[3] |= (index % 4 < 2) << 7 | index % 2 << 1  # top_field_first, and repeat_first_field
    bare.write_bytes(b"\0\0\1\xb5".join([start, *extensions]))
    with av.open(str(bare)) as source, av.open(str(tmp_path / name), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet, field in zip(source.demux(), fields[:-1], strict=False):
            packet.stream = stream
            packet.pts = packet.dts = round(int(field) / (2 * rate) / packet.time_base)
            target.mux(packet)
    info, _ = read(tmp_path / name)
    assert_allclose(info.timestamps / 1e6, fields * 1001 / 60000, atol=1e-3)
    assert info.format.field_order is None
