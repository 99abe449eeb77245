"""Codecs, depths, colour tags and alpha, from a source to an output."""

import os
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from media_files import BT601, BT709, BT2020, COLOURS, MATRICES, assert_refused, encode, flat, read, yuv_frame
from numpy.testing import assert_allclose, assert_array_equal

from halovae.errors import InputError, OutputError
from halovae.io.clip_format import ClipFormat, ColourTags, LightLevel, MasteringDisplay
from halovae.io.media import WriteOptions, read_clip, write_clip

PQ, HLG, DISPLAY_P3 = 16, 18, 12
TEN_BITS = ClipFormat(bits=10, sampling="422")
HDR10 = ClipFormat(
    bits=10,
    colour=ColourTags(BT2020, PQ, BT2020),
    sampling="420",
    mastering=MasteringDisplay((0.68, 0.32), (0.265, 0.69), (0.15, 0.06), (0.3127, 0.329), 0.005, 1000),
    light_level=LightLevel(950, 400),
)


def first_frame(path):
    with av.open(str(path)) as container:
        return container.streams.video[0].codec.canonical_name, next(container.decode(video=0))


def first_samples(frame):
    dtype = "u1" if frame.format.components[0].bits == 8 else "<u2"
    return [np.frombuffer(plane, dtype)[0] for plane in frame.planes]


def ten_bit_codes(colour, matrix):
    return np.rint(MATRICES[matrix] @ colour * [876, 896, 896] + [64, 512, 512])


def translucent():
    return np.dstack([flat(COLOURS[2], 64, 64), np.tile(np.linspace(0, 1, 64, dtype=np.float32), (64, 1))])


@pytest.mark.parametrize(
    ("name", "source", "options", "codec", "pixel_format"),
    [
        ("a.mov", TEN_BITS, {}, "prores", "yuv422p10le"),
        ("a.mp4", TEN_BITS, {}, "hevc", "yuv420p10le"),
        ("a.mkv", TEN_BITS, {}, "hevc", "yuv420p10le"),
        ("a.webm", TEN_BITS, {}, "av1", "yuv420p10le"),
        ("a.mp4", TEN_BITS, {"codec": "h264"}, "h264", "yuv420p10le"),
        ("a.mkv", TEN_BITS, {"codec": "ffv1"}, "ffv1", "yuv422p10le"),
        ("a.mov", None, {"codec": "prores"}, "prores", "yuv422p10le"),
        ("a.mp4", None, {"codec": "H265", "pixel_format": "yuv444p10"}, "hevc", "yuv444p10le"),
        ("a.mp4", None, {"pixel_format": "yuv422p10le"}, "hevc", "yuv422p10le"),
    ],
)
def test_ten_bits(tmp_path, caplog, name, source, options, codec, pixel_format):
    write_clip(tmp_path / name, [flat(COLOURS[3], 64, 64)], None, source, WriteOptions(**options))
    written_codec, frame = first_frame(tmp_path / name)
    assert (written_codec, frame.format.name) == (codec, pixel_format)
    assert_allclose(first_samples(frame), ten_bit_codes(COLOURS[3], BT709), atol=1)  # most of the codecs are lossy
    assert not caplog.messages


@pytest.mark.parametrize(
    ("primaries", "transfer", "matrix"),
    [(BT2020, PQ, BT2020), (BT2020, HLG, BT2020), (BT2020, 14, BT2020), (DISPLAY_P3, 13, BT709), (6, 6, BT601)],
)
@pytest.mark.parametrize("name", ["out.mov", "out.mp4", "out.mkv"])
def test_tags_and_samples_come_out_as_they_went_in(tmp_path, caplog, primaries, transfer, matrix, name):
    codes = ten_bit_codes(COLOURS[4], matrix)
    tags = {"color_primaries": primaries, "color_trc": transfer, "colorspace": matrix}
    info, clip = read(encode(tmp_path / "in.mkv", [yuv_frame(codes, "yuv420p10le", 64, 64)], **tags))
    assert_allclose(clip[0, 0, 0], COLOURS[4], atol=2e-3)
    write_clip(tmp_path / name, clip, info.rate, info.format)
    _, frame = first_frame(tmp_path / name)
    assert {tag: getattr(frame, tag) for tag in tags} == tags
    assert_allclose(first_samples(frame), codes, atol=1)
    assert not caplog.messages


def test_tags_that_only_the_container_has(tmp_path):
    """Each frame of this ProRes says that it has none."""
    frames = [yuv_frame(ten_bit_codes(COLOURS[2], BT2020), "yuv422p10le")]
    path = encode(tmp_path / "a.mov", frames, "prores_ks", color_primaries=BT2020, color_trc=PQ, colorspace=BT2020)
    info, clip = read(path)
    assert info.format.colour == HDR10.colour
    assert_allclose(clip[0, 0, 0], COLOURS[2], atol=3e-3)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", None), ("a.mkv", "h264"), ("a.webm", None)])
def test_hdr10_metadata(tmp_path, name, codec):
    write_clip(tmp_path / name, [flat(0.5, 64, 64)], None, HDR10, WriteOptions(codec))
    found = read(tmp_path / name)[0].format
    assert (found.colour, found.light_level) == (HDR10.colour, HDR10.light_level)
    for field in MasteringDisplay.__struct_fields__:  # AV1 stores them in binary fractions
        assert getattr(found.mastering, field) == pytest.approx(getattr(HDR10.mastering, field), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "source", "options", "warning"),
    [
        ("a.mp4", TEN_BITS, {"pixel_format": "yuv420p"}, "8 of the clip's 10 bits"),
        ("a.mov", ClipFormat(bits=16), {}, "10 of the clip's 16 bits"),
        ("a.jpg", TEN_BITS, {}, "8 of the clip's 10 bits"),
        ("a.mov", HDR10, {}, "cannot carry the clip's HDR10"),
        ("a", HDR10, {}, "cannot carry the clip's colour tags"),
    ],
)
def test_a_loss_is_mentioned(tmp_path, caplog, name, source, options, warning):
    write_clip(tmp_path / name, [flat(0.5, 64, 64)], None, source, WriteOptions(**options))
    (message,) = caplog.messages
    assert warning in message


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_very_short_clip_in_hevc(tmp_path, count):
    for name in ("a.mp4", "a.mov", "a.mkv"):
        write_clip(tmp_path / name, [flat(0.5, 64, 64)] * count, None, options=WriteOptions("hevc"))
        info, clip = read(tmp_path / name)
        assert (len(clip), info.rate) == (count, 24)


NARROW_HEVC = """
from pathlib import Path
import numpy as np
from halovae.io.media import WriteOptions, write_clip

for width in (16, 48, 49):
    clip = np.random.default_rng(0).random((6, 32, width, 3), np.float32)
    write_clip(Path(f"{width}.mp4"), clip, None, options=WriteOptions("hevc"))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs glibc's checks of the heap")
def test_a_narrow_clip_in_hevc_leaves_the_heap_whole(tmp_path):
    checks = {"LD_PRELOAD": "libc_malloc_debug.so.0", "MALLOC_CHECK_": "3"}  # a write past a block aborts the process
    subprocess.run([sys.executable, "-c", NARROW_HEVC], cwd=tmp_path, env=os.environ | checks, check=True)
    assert read(tmp_path / "16.mp4")[1].shape == (6, 32, 16, 3)


def test_a_lower_crf_gives_a_larger_file(tmp_path):
    clip = np.random.default_rng(0).random((2, 32, 32, 3), np.float32)
    sizes = []
    for crf in (5, None, 40):
        write_clip(tmp_path / "a.mp4", clip, None, options=WriteOptions(crf=crf))
        sizes.append((tmp_path / "a.mp4").stat().st_size)
    assert sizes[0] > sizes[1] > sizes[2]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.mp4", {"codec": "h267"}, "no video encoder 'h267'"),
        ("a.mp4", {"codec": "aac"}, "no video encoder 'aac'"),
        ("a.mp4", {"codec": "prores"}, "in this kind of file"),
        ("a.webm", {"codec": "h264"}, "in this kind of file"),
        ("a.mp4", {"pixel_format": "yuv421p"}, "unknown --pix-fmt"),
        ("a.mov", {"codec": "prores", "pixel_format": "yuv420p"}, "takes --pix-fmt yuv422p10le"),
        ("a.mov", {"codec": "prores", "crf": 10}, "takes no --crf"),
        ("a.mp4", {"crf": 52}, "from 0 to 51"),
        ("a.mp4", {"crf": float("nan")}, "from 0 to 51"),
        ("a.webm", {"crf": 10.5}, "a whole number"),
        ("a.jpg", {"pixel_format": "rgb48"}, "takes --pix-fmt rgb24"),
        ("a.png", {"codec": "tiff"}, "leave out --codec"),
        ("a", {"codec": "h264"}, "png or tiff"),
        ("a", {"crf": 3}, "pictures take no --crf"),
    ],
)
def test_options_are_checked_before_the_first_frame(tmp_path, name, options, cause):
    frames = iter([flat(0)])
    with pytest.raises(InputError, match=cause):
        write_clip(tmp_path / name, frames, None, options=WriteOptions(**options))
    assert len(list(frames)) == 1 and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "source", "options", "file"),
    [
        ("a.png", None, {"pixel_format": "rgb48"}, "a.png"),
        ("a.tif", TEN_BITS, {}, "a.tif"),
        ("a", TEN_BITS, {}, "a/000001.png"),
        ("a", None, {"codec": "tiff", "pixel_format": "rgb48le"}, "a/000001.tif"),
    ],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF data")
def test_pictures_of_sixteen_bits(tmp_path, name, source, options, file):
    samples = np.random.default_rng(0).integers(0, 65536, (5, 7, 3), np.uint16)
    write_clip(tmp_path / name, [samples / np.float32(65535)], None, source, WriteOptions(**options))
    assert_array_equal(first_frame(tmp_path / file)[1].to_ndarray(), samples)
    info, clip = read(tmp_path / name)
    assert info.format.bits == 16
    assert_array_equal(np.rint(clip[0] * 65535), samples)
    os.truncate(tmp_path / file, (tmp_path / file).stat().st_size // 2)
    assert_refused(tmp_path / file, "damaged")


@pytest.mark.parametrize(
    ("name", "levels"),
    [("a.png", 0.5), ("a.tif", 0.5), ("a.webp", 0.5), ("a", 0.5), ("a.mkv", 0.5), ("a.mov", 1), ("a.webm", 3)],
)
def test_alpha_is_kept(tmp_path, caplog, name, levels):
    write_clip(tmp_path / name, [translucent()], None)
    (frame,) = read_clip(tmp_path / name, alpha=True)[1]
    assert_allclose(frame, translucent(), atol=(levels + 0.01) / 255)
    assert not caplog.messages


@pytest.mark.parametrize("name", ["a.mp4", "a.jpg"])
def test_alpha_that_is_lost_is_mentioned(tmp_path, caplog, name):
    write_clip(tmp_path / name, [translucent()], None)
    (warning,) = caplog.messages
    assert "no alpha channel" in warning
    (frame,) = read_clip(tmp_path / name, alpha=True)[1]
    assert_allclose(frame, np.broadcast_to([*COLOURS[2], 1], frame.shape), atol=0.01)


@pytest.mark.parametrize(("source", "tag", "dtype"), [(None, b"C420", "u1"), (TEN_BITS, b"C422p10", "<u2")])
def test_y4m_on_standard_output(capfdbinary, source, tag, dtype):
    write_clip(None, [flat(1, 4, 6), flat(0, 4, 6)], Fraction(30000, 1001), source)
    header, white, black = capfdbinary.readouterr().out.split(b"FRAME\n")
    assert header.startswith(b"YUV4MPEG2 W6 H4 F30000:1001 ") and tag in header
    scale = 1 if source is None else 4
    for frame, luma in ((white, 235), (black, 16)):
        samples = np.frombuffer(frame, dtype)
        assert set(samples[:24]) == {luma * scale} and set(samples[24:]) == {128 * scale}


def test_a_pipe_whose_reader_has_gone():
    reader, writer = os.pipe()
    os.close(reader)
    original = os.dup(1)
    os.dup2(writer, 1)
    try:
        with pytest.raises(OutputError, match="closed the pipe"):
            write_clip(None, [flat(0.5, 256, 256)] * 3, None)
    finally:
        os.dup2(original, 1)
        os.close(original)
        os.close(writer)
