"""Profiles, aspect and fields: each is carried where the output can hold it, and applied where it cannot."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from media_files import encode, field_order, filtered, flat, played, read, rgb_frames, swapped_profile, yuv_frame
from numpy.testing import assert_allclose
from PIL import Image

from halovae.io.clip_format import ClipFormat
from halovae.io.media import WriteOptions, write_clip
from halovae.io.media.read_pictures import read_sent_picture

COLOUR = np.array([200, 90, 30]) / 255
SWAPPED = COLOUR[[2, 1, 0]]  # how `swapped_profile` shows it


def profile_of(space, connection, tags):
    """Returns an ICC profile of version 2, as its specification lays it out."""
    tags = tags | {b"wtpt": b"XYZ " + struct.pack(">4i", 0, 63190, 65536, 54061)}
    table, data = struct.pack(">I", len(tags)), b""
    for name, content in tags.items():
        table += struct.pack(">4s2I", name, 132 + 12 * len(tags) + len(data), len(content))
        data += content
    header = struct.pack(">I4xI4s4s4s12x4s", 128 + len(table + data), 0x02100000, b"mntr", space, connection, b"acsp")
    return header.ljust(128, b"\0") + table + data


def picture(path, profile=None, colour=COLOUR):
    Image.new("RGB", (16, 16), tuple(np.rint(colour * 255).astype(int))).save(path, icc_profile=profile, quality=100)
    return path


def as_sent(path, alpha=False):
    """Returns the picture as the server reads it, in [0, 1]."""
    return read_sent_picture(bytearray(path.read_bytes()), alpha, lambda height, width: None) / 255


@pytest.mark.parametrize(("name", "pixel_format"), [("a.jpg", None), ("a.png", "rgba"), ("a.png", "rgba64")])
def test_the_profile_of_a_sent_picture_is_applied(tmp_path, name, pixel_format):
    frame = np.dstack([flat(COLOUR), np.full((16, 16), 0.2, np.float32)])
    source = ClipFormat(icc_profile=swapped_profile())
    write_clip(tmp_path / name, [frame], None, source, WriteOptions(pixel_format=pixel_format))
    assert_allclose(as_sent(tmp_path / name)[8, 8], SWAPPED, atol=3 / 255)
    assert as_sent(tmp_path / name, alpha=True)[8, 8, 3] == (1 if name == "a.jpg" else 0.2)


@pytest.mark.parametrize("source", ["a.png", "a.jpg", "a.tif", "a.webp", "a.avif"])
@pytest.mark.parametrize(
    ("name", "pixel_format"),
    [("b.png", None), ("b.png", "rgb48"), ("b.tif", None), ("b.tif", "rgba64"), ("b.jpg", None), ("b.webp", None)],
)
def test_a_profile_is_carried(tmp_path, source, name, pixel_format):
    profile = swapped_profile()
    info, clip = read(picture(tmp_path / source, profile))
    write_clip(tmp_path / name, clip, None, info.format, WriteOptions(pixel_format=pixel_format))
    with Image.open(tmp_path / name) as image:
        assert image.info["icc_profile"] == profile
        assert_allclose(image.getpixel((8, 8))[:3], COLOUR * 255, atol=3)
    assert read(tmp_path / name)[0].format.icc_profile == profile


@pytest.mark.parametrize(("name", "frames"), [("b.bmp", 1), ("b.gif", 1), ("b.webp", 2), ("b.mp4", 2), ("b.webm", 2)])
def test_a_profile_is_applied(tmp_path, name, frames):
    write_clip(tmp_path / name, [flat(COLOUR)] * frames, None, ClipFormat(icc_profile=swapped_profile()))
    info, clip = read(tmp_path / name)
    assert info.format.icc_profile is None
    assert_allclose(clip[-1, 8, 8], SWAPPED, atol=3 / 255)


def test_applying_a_profile_keeps_a_deep_gradient_smooth(tmp_path):
    ramp = np.tile(np.linspace(0.4, 0.41, 64, dtype=np.float32)[None, :, None], (2, 1, 3))
    write_clip(tmp_path / "b.mkv", [ramp], None, ClipFormat(16, icc_profile=swapped_profile()), WriteOptions("ffv1"))
    assert_allclose(read(tmp_path / "b.mkv")[1][0], ramp, atol=1e-4)


@pytest.mark.parametrize("tagged", ["1.png", "2.png"])
def test_the_pictures_of_a_folder_get_the_profile_of_the_first(tmp_path, tagged):
    for name in ("1.png", "2.png"):
        picture(tmp_path / name, swapped_profile() if name == tagged else None)
    info, clip = read(tmp_path)
    assert (info.format.icc_profile is not None) == (tagged == "1.png")
    assert_allclose(clip[:, 0, 0], [COLOUR, SWAPPED], atol=1.01 / 255)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_profile_of_grey_is_applied_on_reading(tmp_path, dtype):
    Image.fromarray(np.full((4, 4), np.iinfo(dtype).max // 5, dtype)).save(
        tmp_path / "a.png", icc_profile=profile_of(b"GRAY", b"XYZ ", {b"kTRC": b"curv" + bytes(8)})
    )
    info, clip = read(tmp_path / "a.png")
    assert info.format.icc_profile is None
    assert_allclose(clip, 1.055 * 0.2 ** (1 / 2.4) - 0.055, atol=1 / 255)
    assert_allclose(as_sent(tmp_path / "a.png"), clip[0], atol=0.51 / 255)


def test_a_profile_of_cmyk_is_applied_on_reading(tmp_path):
    """On this press, black ink gives black, and any mix of the others a grey whose lightness is 50."""
    matrix, ramp = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat), bytes(range(256))
    corners = bytes([128, 128, 128, 0, 128, 128]) * 8
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + ramp * 4 + corners + ramp * 3
    press = profile_of(b"CMYK", b"Lab ", {b"A2B0": table})
    Image.new("CMYK", (8, 8), (200, 10, 90, 0)).save(tmp_path / "a.tif", icc_profile=press)
    info, clip = read(tmp_path / "a.tif")
    assert info.format.icc_profile is None
    assert_allclose(clip, 119 / 255, atol=2 / 255)
    Image.new("CMYK", (8, 8), (200, 10, 90, 0)).save(tmp_path / "a.jpg", icc_profile=press, quality=100)
    assert_allclose(as_sent(tmp_path / "a.jpg"), 119 / 255, atol=2 / 255)


def test_a_broken_profile_is_named(tmp_path, caplog):
    info, clip = read(picture(tmp_path / "a.png", swapped_profile()[:200]))
    assert info.format.icc_profile is None and "ICC profile that cannot be used" in caplog.text
    assert_allclose([clip[0, 0, 0], as_sent(tmp_path / "a.png")[0, 0]], [COLOUR] * 2, atol=1e-6)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_video_of_pictures_keeps_their_profile(tmp_path, kind):
    file = io.BytesIO()
    Image.new("RGB", (16, 16)).save(file, kind, icc_profile=(profile := swapped_profile()))
    (tmp_path / "a").write_bytes(file.getvalue() * 2)
    assert read(tmp_path / "a")[0].format.icc_profile == profile


@pytest.mark.parametrize(("name", "aspect", "width"), [("b.png", (3, 2), 48), ("b", (1, 2), 16), ("b.jpg", (2, 1), 64)])
def test_pictures_get_square_pixels(tmp_path, name, aspect, width):
    halves = np.hstack([flat(0), flat(1)])
    write_clip(tmp_path / name, [halves], None, ClipFormat(aspect=aspect))
    (frame,) = read(tmp_path / name)[1]
    assert frame.shape == (16, width, 3) and ((frame[8, :, 0] > 0.5) == (np.arange(width) >= width // 2)).all()


def test_a_quarter_turn_turns_the_aspect(tmp_path):
    frames = [yuv_frame((99, 128, 128), "yuv420p", 16, 32)]
    path = encode(tmp_path / "a.mp4", frames, "libx264", turn=(90, False), sample_aspect_ratio=Fraction(4, 3))
    info, _ = read(path)
    assert (info.height, info.width, info.format.aspect) == (32, 16, (3, 4))


def test_a_broadcast_gets_the_aspect_of_most_frames(tmp_path, caplog):
    parts = []
    for count, aspect in ((3, Fraction(12, 11)), (9, Fraction(16, 11))):
        frames = [yuv_frame((99, 128, 128), "yuv420p") for _ in range(count)]
        path = encode(tmp_path / "a.h264", frames, "libx264", sample_aspect_ratio=aspect)
        parts.append(path.read_bytes())
    path.write_bytes(b"".join(parts))
    assert read(path)[0].format.aspect == (16, 11) and "changes its pixel aspect" in caplog.text


def combed(order, height=32):
    """Returns frames whose first field is at 0.2 and whose second is at 0.8, and then the other way round."""
    frames = np.full((4, height, 32, 3), 0.8, np.float32)
    frames[:, order == "bff" :: 2] = 0.2
    frames[1::2] = 1 - frames[1::2]
    return frames


@pytest.mark.parametrize("order", ["tff", "bff"])
@pytest.mark.parametrize(("name", "height"), [("b", 32), ("b.webm", 32), ("b.gif", 32), ("b.mp4", 34)])
def test_an_output_without_fields_shows_each_frames_first(tmp_path, name, height, order):
    write_clip(tmp_path / name, combed(order, height), None, ClipFormat(field_order=order))
    info, clip = read(tmp_path / name)
    assert info.format.field_order is None and len(clip) == 4
    assert_allclose(clip[1, 4:-4], 0.8, atol=0.03)
    assert_allclose(clip[2, 4:-4], 0.2, atol=0.03)


def test_each_field_keeps_its_own_colour_in_420(tmp_path):
    frame = flat((0.8, 0.2, 0.1), 32, 32)
    frame[1::2] = (0.2, 0.3, 0.9)
    write_clip(tmp_path / "b.mp4", [frame] * 2, None, ClipFormat(field_order="tff"), WriteOptions(crf=0))
    assert played(tmp_path / "b.mp4")[0][0].format.name == "yuv420p"
    assert_allclose(read(tmp_path / "b.mp4")[1][0], frame, atol=0.01)


def test_dv_is_bottom_field_first_though_only_its_frames_say_so(tmp_path):
    frame = yuv_frame((99, 128, 128), "yuv420p", 576, 720)
    frame.time_base = Fraction(1, 25)
    path = encode(tmp_path / "a.avi", [filtered(frame, "setfield", "bff")], "dvvideo")
    info, clip = read(path)
    write_clip(tmp_path / "b.mov", clip, info.rate, info.format, WriteOptions("prores"))
    assert field_order(played(tmp_path / "b.mov")[0][0]) == "bff"


def test_fields_that_only_the_container_states(tmp_path):
    path = encode(tmp_path / "a.mkv", [yuv_frame((99, 128, 128), "yuv420p", 64, 64)], "libx265", field_order=2)
    assert read(path)[0].format.field_order == "tff"


def test_a_turned_clip_is_deinterlaced_first(tmp_path):
    frames = rgb_frames(np.rint(combed("tff") * 255).astype(np.uint8))
    for index, frame in enumerate(frames):
        frame.pts, frame.time_base = index, Fraction(1, 25)
    frames = [filtered(frame, "setfield", "tff") for frame in frames]
    settings = {"pix_fmt": "yuv422p10le", "options": {"flags": "+ildct"}}
    info, clip = read(encode(tmp_path / "a.mov", frames, "prores_ks", turn=(90, False), **settings))
    assert info.format.field_order is None
    assert clip[1, :, 4:-4].min() > 0.75 and clip[2, :, 4:-4].max() < 0.25


@pytest.mark.parametrize("folder", [False, True])
def test_what_an_exr_has_outside_the_range_is_measured(tmp_path, caplog, folder):
    pixels = np.full((4, 10, 3), 0.5, np.float32)
    pixels[0, :, 1], pixels[1, :2, 0] = 37.5, -0.25
    for name, values in {"1.exr": pixels, "2.exr": pixels.clip(0, 1)}.items():
        encoder = av.CodecContext.create("exr", "w")
        encoder.height, encoder.width, encoder.pix_fmt = 4, 10, "gbrpf32le"
        (packet,) = encoder.encode(av.VideoFrame.from_ndarray(values, "gbrpf32le")) + encoder.encode()
        (tmp_path / name).write_bytes(bytes(packet))
    read(tmp_path / "2.exr")
    assert_allclose(read(tmp_path if folder else tmp_path / "1.exr")[1][0], pixels.clip(0, 1))
    (warning,) = caplog.messages
    assert warning.startswith("15% " if folder else "30% ") and "from -0.25 to 37.5" in warning
