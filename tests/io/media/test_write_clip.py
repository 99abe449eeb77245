"""Writing videos, pictures and folders of pictures."""

import errno
import os
import subprocess
import sys
import tracemalloc
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from media_files import (
    BT709,
    COLOURS,
    MATRICES,
    assert_pixels,
    flat,
    noise,
    read,
)
from numpy.testing import assert_allclose
from support import file_size_limit

from halovae.errors import InputError, NonFiniteError, OutputError
from halovae.io.clip_format import ClipFormat
from halovae.io.media import WriteOptions, read_clip, write_clip

VIDEOS = [".mp4", ".mov", ".mkv", ".webm"]
DESTINATIONS = ["out.mp4", "out.mkv", "out.webm", "out.png", "out"]


@pytest.mark.parametrize("suffix", VIDEOS)
@pytest.mark.parametrize(("height", "width", "pixel_format"), [(16, 32, "yuv420p"), (17, 32, "yuv444p")])
def test_video_is_limited_range_bt709(tmp_path, suffix, height, width, pixel_format):
    path = tmp_path / f"a{suffix}"
    for colour in COLOURS[1:3]:
        write_clip(path, [flat(colour, height, width)], None)
        with av.open(str(path)) as container:
            (frame,) = container.decode(video=0)
        assert (frame.height, frame.width, frame.format.name) == (height, width, pixel_format)
        assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (1, 1, 1, 1)
        codes = np.rint(MATRICES[BT709] @ colour * [219, 224, 224] + [16, 128, 128])
        assert_allclose([bytes(plane)[0] for plane in frame.planes], codes, atol=1)  # the codec is lossy


# A rate factor of 0 is lossless, so what remains is the colour conversion.
@pytest.mark.parametrize(("suffix", "crf", "bias"), [(".mp4", None, 0.2), (".webm", None, 0.2), (".mp4", 0, 0.02)])
@pytest.mark.parametrize(("height", "width"), [(96, 128), (95, 127)])
def test_round_trip_has_no_bias(tmp_path, suffix, crf, bias, height, width):
    y, x = np.mgrid[:height, :width]
    frame = np.dstack([0.1 + x / 160, 0.1 + y / 120, 0.9 - (x + y) / 280]).astype(np.float32)
    write_clip(tmp_path / f"a{suffix}", [frame] * 3, None, options=WriteOptions(crf=crf))
    error = (read(tmp_path / f"a{suffix}")[1] - frame) * 255
    assert np.abs(error.mean(axis=(0, 1, 2))).max() < bias
    assert np.abs(error).mean() < 1


@pytest.mark.parametrize("suffix", VIDEOS)
@pytest.mark.parametrize("rate", [None, "25/2", "2997/100", "24000/1001", "30000/1001", "60000/1001", "120000/1001"])
def test_rate_survives(tmp_path, suffix, rate):
    given = None if rate is None else Fraction(rate)
    expected = Fraction(24) if rate is None else Fraction(rate)
    for count in (1, 11):
        write_clip(tmp_path / f"a{suffix}", [flat(0.5)] * count, given)
        info, clip = read(tmp_path / f"a{suffix}")
        assert (info.rate, len(clip)) == (expected, count)


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif", "a.TIFF", "a.bmp", "a"])
def test_pictures_are_clamped_and_rounded(tmp_path, name):
    frame = np.array([[[-9, 300, 0.49], [0.51, 127.6, 254.4]]], np.float32) / 255
    write_clip(tmp_path / name, [frame], None)
    assert_pixels(read(tmp_path / name)[1], [[[[0, 255, 0], [1, 128, 254]]]])


def test_folder_of_numbered_pngs(tmp_path):
    clip = noise(3, 5, 7, 3)
    write_clip(tmp_path, clip / np.float32(255), None)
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
        ("a.flv", "unknown suffix .flv"),
        ("folder.mp4", "it is a folder"),
        ("full", "not an empty folder"),
        ("full/file", "not an empty folder"),
        ("full/file/a.mp4", "Not a directory"),
        ("full/file/a.png", "Not a directory"),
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
        ("a.mp4", [flat(0, 2, 20000)], OutputError, "refused 2x20000"),
        ("a.webp", [flat(0, 2, 20000)], OutputError, "name a .png"),
        ("a.webp", [flat(0, 2, 20000)] * 2, OutputError, "cannot write"),
        ("a.gif", [flat(0, 2, 70000)], OutputError, "name a .png"),
        ("a.gif", [flat(0), flat(0), flat(np.nan)], NonFiniteError, "frame 3"),
    ],
)
def test_bad_frames_leave_nothing(tmp_path, name, frames, kind, cause):
    with pytest.raises(kind, match=cause):
        write_clip(tmp_path / name, frames, None)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", DESTINATIONS)
@pytest.mark.parametrize("kind", [InputError, RuntimeError, KeyboardInterrupt])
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


@pytest.mark.parametrize("name", [*DESTINATIONS, "out.mov", "out.jpg", "out.tif", "out.webp", "out.bmp", "out.gif"])
@pytest.mark.parametrize("bits", [8, 10])
def test_a_disk_that_takes_no_more(tmp_path, name, bits):
    with pytest.raises(OutputError, match=os.strerror(errno.EFBIG)), file_size_limit(1000):
        write_clip(tmp_path / name, noise(1, 64, 64, 3) / np.float32(255), None, ClipFormat(bits))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["out.gif", "out.webp"])
def test_a_disk_that_takes_no_more_of_an_animation(tmp_path, name):
    with pytest.raises(OutputError, match=os.strerror(errno.EFBIG)), file_size_limit(1000):
        write_clip(tmp_path / name, noise(3, 64, 64, 3) / np.float32(255), None)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["out.gif", "out.webp"])
def test_each_frame_of_an_animation_has_its_own_colours(tmp_path, name):
    ramp = np.linspace(0.5, 1, 64, dtype=np.float32)[None, :, None]
    clip = np.stack([flat(COLOURS[index], 32, 64) * ramp for index in (2, 3, 2, 4)])
    write_clip(tmp_path / name, clip, Fraction(10))
    info, found = read(tmp_path / name)
    assert info.rate == 10 and np.abs(found - clip).mean(axis=(1, 2, 3)).max() < 2 / 255


@pytest.mark.parametrize("exists", [True, False])
def test_a_folder_that_is_a_link(tmp_path, exists):
    if exists:
        (tmp_path / "real").mkdir(mode=0o750)
    (tmp_path / "link").symlink_to("real")
    write_clip(tmp_path / "link", [flat(0)], None)
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real/000001.png").is_file()


def test_an_empty_folder_stays_the_same_folder(tmp_path):
    """A mount point cannot be replaced, and another folder would not have its permissions."""
    tmp_path.chmod(0o750)
    before = tmp_path.stat()
    write_clip(tmp_path, [flat(0)], None)
    assert (tmp_path.stat().st_ino, tmp_path.stat().st_mode) == (before.st_ino, before.st_mode)


@pytest.mark.parametrize("name", ["a.mp4", "a"])
def test_frames_are_not_retained(tmp_path, name):
    tracemalloc.start()
    try:
        write_clip(tmp_path / name, (flat(0.5, 128, 128) for _ in range(60)), None)
        write_clip(tmp_path / "copy.mkv", read_clip(tmp_path / name)[1], None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(read(tmp_path / "copy.mkv")[1]) == 60 and peak < 20 * flat(0, 128, 128).nbytes


def test_an_encoder_that_needs_a_constant_rate_says_so(tmp_path):
    path, options = tmp_path / "a.mkv", WriteOptions(codec="mpeg2video")
    with pytest.raises(InputError, match=r"mpeg2video cannot put yuv420p at the clip's uneven times.*--fps"):
        write_clip(path, [flat(0)] * 2, Fraction(25), None, options, np.array([0, 40_000, 200_000]))
    write_clip(path, [flat(0)] * 2, Fraction(25), None, options)
    assert len(read(path)[1]) == 2


def test_torch_is_not_imported():
    code = "import sys, halovae.io.media; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3]).returncode == 0
