"""A file gives its whole picture with its transparency, or all its pictures, or a refusal that names the cause."""

import io
import shutil
import struct
import zlib
from fractions import Fraction

import numpy as np
import pytest
from media_files import assert_pixels, assert_refused, encode, noise, read, yuv_frame
from numpy.testing import assert_allclose
from PIL import Image, TiffImagePlugin
from support import DATA

from halovae.io.clip_format import ColourTags
from halovae.io.media import read_clip
from halovae.io.media.read_pictures import read_sent_picture

GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6  # PNG's colour types


def png(colour_type, bits, samples, **chunks):
    """Returns a PNG of one row, as its specification lays it out."""
    digits = "".join(f"{sample:0{bits}b}" for pixel in samples for sample in pixel)
    digits += "0" * (-len(digits) % 8)
    row = b"\0" + int(digits, 2).to_bytes(len(digits) // 8)
    header = struct.pack(">2I5B", len(samples), 1, bits, colour_type, 0, 0, 0)
    content = b"\x89PNG\r\n\x1a\n"
    for name, data in ({"IHDR": header} | chunks | {"IDAT": zlib.compress(row), "IEND": b""}).items():
        content += len(data).to_bytes(4) + name.encode() + data + zlib.crc32(name.encode() + data).to_bytes(4)
    return content


def transparent_pngs():
    """Yields a file of each form, and its RGBA. A key differs from its neighbour only in the lowest bit."""
    for bits in (1, 2, 4, 8, 16):
        white = 2**bits - 1
        key, other = white // 2 + 1, white // 2 + 1 ^ 1
        content = png(GREY, bits, [[key], [other]], tRNS=key.to_bytes(2))
        yield pytest.param(content, [[key / white] * 3 + [0], [other / white] * 3 + [1]], id=f"grey key {bits}")
        if bits <= 8:
            content = png(PALETTE, bits, [[0], [1]], PLTE=bytes([255, 0, 51, 0, 102, 255]), tRNS=bytes([51]))
            yield pytest.param(content, [[1, 0, 0.2, 0.2], [0, 0.4, 1, 1]], id=f"palette {bits}")
        if bits >= 8:
            content = png(RGB, bits, [[3, key, 5], [3, other, 5]], tRNS=struct.pack(">3H", 3, key, 5))
            yield pytest.param(content, np.array([[3, key, 5, 0], [3, other, 5, white]]) / white, id=f"rgb key {bits}")
            content = png(GREY_ALPHA, bits, [[7, key], [key, 9]])
            yield pytest.param(content, np.array([[7, 7, 7, key], [key, key, key, 9]]) / white, id=f"grey alpha {bits}")
            samples = [[1, 2, key, 0], [key, 4, 5, other]]
            yield pytest.param(png(RGBA, bits, samples), np.array(samples) / white, id=f"rgba {bits}")


@pytest.mark.parametrize(("content", "expected"), list(transparent_pngs()))
def test_every_form_of_transparency_in_a_png(tmp_path, content, expected):
    (tmp_path / "a.png").write_bytes(content)
    (frame,) = read_clip(tmp_path / "a.png", alpha=True)[1]
    assert_allclose(frame[0], expected, atol=1e-6)
    sent = read_sent_picture(bytearray(content), True, lambda height, width: None)
    assert_allclose(sent[0], np.array(expected) * 255, atol=0.51)


def gradient():
    """Returns what the files in data/photos were made of, by pillow-heif."""
    rows, columns = np.mgrid[:128, :192]
    return np.dstack([columns / 191, rows / 127, np.full(rows.shape, 0.5), 1 - columns / 191])


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "IMG_1.jpg", "IMG_1"])
def test_a_tiled_heic_is_whole_and_upright(tmp_path, caplog, name):
    """It has 2x3 tiles, a thumbnail, a profile, and a quarter turn that both HEIF and EXIF state."""
    info, clip = read(shutil.copy(DATA / "photos/tiled_turned.heic", tmp_path / name))
    assert_allclose(clip[0], np.rot90(gradient()[..., :3], -1), atol=0.03)
    assert info.format.icc_profile is not None and not caplog.records


def test_a_heic_keeps_its_depth_alpha_and_tags():
    info, (frame,) = read_clip(DATA / "photos/deep_hlg_alpha.heic", alpha=True)
    assert_allclose(frame, gradient()[:61, :93], atol=0.02)
    assert (info.format.bits, info.format.colour) == (10, ColourTags(9, 18, 2))
    assert np.abs(frame * 255 - np.rint(frame * 255)).max() > 0.2


@pytest.mark.parametrize("share", [0.05, 0.9])
def test_a_cut_heic(tmp_path, share):
    content = (DATA / "photos/tiled_turned.heic").read_bytes()
    (tmp_path / "a.heic").write_bytes(content[: int(len(content) * share)])
    assert_refused(tmp_path / "a.heic", "damaged")


@pytest.mark.parametrize("name", ["a.avif", "a.dat"])
def test_avif_with_alpha_and_a_turn(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 8
    Image.fromarray(np.rint(gradient() * 255).astype(np.uint8)).save(tmp_path / name, "AVIF", quality=95, exif=exif)
    (frame,) = read_clip(tmp_path / name, alpha=True)[1]
    assert_allclose(frame, np.rot90(gradient()), atol=0.03)


def test_a_deep_avif_keeps_its_tags_and_says_what_it_loses(tmp_path, caplog):
    frames = [yuv_frame((502, 512, 512), "yuv420p10le", 64, 64)]
    info, clip = read(encode(tmp_path / "a.avif", frames, "libsvtav1", color_primaries=9, color_trc=16, colorspace=9))
    assert_allclose(clip, 0.5, atol=0.01)
    assert info.format.colour == ColourTags(9, 16, 2) and "only 8 bits" in caplog.text


def tiff(path, *pages):
    """Each page is its side and its tags."""
    with TiffImagePlugin.AppendingTiffWriter(path, new=True) as file:
        for side, tags in pages:
            Image.new("RGB", (side, side), (side, 0, 0)).save(file, "TIFF", tiffinfo=tags)
            file.newFrame()
    return path


@pytest.mark.parametrize("name", ["a.tif", "a.3fr", "a"])
@pytest.mark.parametrize("tags", [{254: 1}, {50706: b"\1\6\0\0"}], ids=["thumbnail", "DNG"])
def test_a_raw_file_is_refused_under_any_name(tmp_path, name, tags):
    assert_refused(tiff(tmp_path / name, (8, tags), (64, {})), "raw file")


@pytest.mark.parametrize(
    "start", [b"II*\0\x10\0\0\0CR\2\0", b"\0\0\0\x18ftypcrx ", b"FUJIFILMCCD-RAW", b"IIRO", b"IIU\0"]
)
def test_raw_files_that_are_no_plain_tiff(tmp_path, start):
    (tmp_path / "a.bin").write_bytes(start + bytes(100))
    assert_refused(tmp_path / "a.bin", "raw file")


def test_a_tiffs_thumbnail_is_no_frame(tmp_path):
    assert_pixels(read(tiff(tmp_path / "a.tif", (64, {}), (8, {254: 1})))[1][:, 0, 0, 0], [64])


def coded(kind, level, side=16, **options):
    file = io.BytesIO()
    Image.new("RGB", (side, side), (level,) * 3).save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.mjpeg", "JPEG"), ("a.mjpg", "JPEG"), ("a.jpg", "JPEG"), ("a.png", "PNG"), ("a.ppm", "PPM"), ("a.bmp", "BMP")],
)
def test_a_stream_of_pictures_is_a_clip(tmp_path, name, kind):
    (tmp_path / name).write_bytes(b"".join(coded(kind, level) for level in (10, 90, 200)))
    info, clip = read(tmp_path / name)
    assert_allclose(clip[:, 0, 0, 0] * 255, [10, 90, 200], atol=1)
    assert info.rate == Fraction(25)


def test_a_stream_is_not_one_picture_of_a_folder(tmp_path):
    (tmp_path / "1.jpg").write_bytes(coded("JPEG", 0) * 2)
    assert_refused(tmp_path, "one frame, not several")


@pytest.mark.parametrize("trailer", [coded("JPEG", 9, 8), noise(5000).tobytes()], ids=["gain map", "motion photo"])
def test_what_a_phone_appends_is_no_frame(tmp_path, trailer):
    with_thumbnail = coded("JPEG", 99, exif=b"Exif\0\0II*\0\x08\0\0\0" + bytes(6) + coded("JPEG", 0))
    (tmp_path / "a.jpg").write_bytes(with_thumbnail + trailer)
    assert_pixels(read(tmp_path / "a.jpg")[1][:, 0, 0, 0], [99])
