"""Reading pictures, animations and folders that Pillow made."""

import os

import numpy as np
import pytest
from media_files import (
    assert_pixels,
    assert_refused,
    flat,
    noise,
    read,
)
from numpy.testing import assert_allclose
from PIL import Image

from halovae.io.media import ClipInfo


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
    assert info.frames == 3 and info.timestamps.tolist() == [0, 20_000, 60_000, 150_000]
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
