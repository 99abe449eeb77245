"""Which of a file's streams, and which of a folder's files, are the clip."""

import av
import numpy as np
import pytest
from media_files import assert_pixels, assert_refused, noise, read, rgb_frames
from numpy.testing import assert_allclose
from PIL import Image


def save_pictures(folder, names):
    for level, name in enumerate(names):
        Image.new("RGB", (4, 2), (level, level, level)).save(folder / name)


def save_film_frame(path, value):
    if path.suffix == ".exr":
        frame = av.VideoFrame.from_ndarray(np.full((6, 8, 3), value, np.float32), "gbrpf32le")
    else:
        frame = av.VideoFrame.from_ndarray(np.full((6, 8, 3), round(value * 65535), np.uint16), "rgb48le")
    encoder = av.CodecContext.create(path.suffix[1:], "w")
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, frame.format.name
    (packet,) = encoder.encode(frame) + encoder.encode()
    path.write_bytes(bytes(packet))


@pytest.mark.parametrize(("name", "codec", "pixel_format"), [("a.mkv", "ffv1", "bgr0"), ("a.mov", "png", "rgb24")])
def test_cover_art_before_the_clip(tmp_path, name, codec, pixel_format):
    clip = noise(5, 8, 12, 3)
    with av.open(str(tmp_path / name), "w") as container:
        cover = container.add_stream("mjpeg", 25, width=30, height=20, pix_fmt="yuvj420p")
        video = container.add_stream(codec, 25, width=12, height=8, pix_fmt=pixel_format)
        for stream, frames in ((cover, noise(1, 20, 30, 3)), (video, clip)):
            for frame in [*rgb_frames(frames), None]:
                container.mux(stream.encode(frame))
    assert_pixels(read(tmp_path / name)[1], clip)


@pytest.mark.parametrize("suffix", [".exr", ".dpx"])
@pytest.mark.parametrize("preview", ["thumbnail.png", "plate.1001.jpg"])
def test_film_frames_are_not_mixed_with_a_preview(tmp_path, suffix, preview):
    values = [0.1234, 0.5678, 0.9012]
    for number, value in enumerate(values, 1001):
        save_film_frame(tmp_path / f"plate.{number}{suffix}", value)
    info, clip = read(tmp_path)
    assert_allclose(clip[:, 0, 0, 0], values, atol=1e-5)
    assert info.format.bits >= 16
    save_pictures(tmp_path, [preview])
    assert_refused(tmp_path, preview)


@pytest.mark.parametrize("suffix", [".ari", ".NEF"])
def test_a_preview_does_not_stand_in_for_raw_frames(tmp_path, suffix):
    for number in range(3):
        (tmp_path / f"A001_{number}{suffix}").write_bytes(b"raw")
    assert_refused(tmp_path, "raw file")
    save_pictures(tmp_path, ["preview.jpg"])
    assert_refused(tmp_path, "ambiguous")


@pytest.mark.parametrize(
    ("names", "gap"),
    [
        (["f8.png", "f9.png", "f11.png", "f14.png"], "between f9.png and f11.png (2 in all)"),
        (["s2_0001.png", "s2_0003.png"], "between s2_0001.png and s2_0003.png (1 in all)"),
        (["0099.png", "0100.png", "0101.png"], None),
        (["s1_7.png", "s1_8.png", "s2_1.png"], None),
    ],
)
def test_a_gap_in_the_numbers(tmp_path, caplog, names, gap):
    save_pictures(tmp_path, names)
    assert_pixels(read(tmp_path)[1][:, 0, 0, 0], range(len(names)))
    assert [gap in message for message in caplog.messages] == ([True] if gap else [])
