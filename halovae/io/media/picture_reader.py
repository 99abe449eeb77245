"""Pictures, animations and folders of numbered pictures, through Pillow."""

import io
import logging
import re
import shutil
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from halovae._util.files import atomic_file, flush_to_disk, temporary_name, writing
from halovae.errors import InputError, OutputError
from halovae.io.media.frames import ClipInfo, check_size

log = logging.getLogger("halovae")

PNG = {"format": "PNG", "compress_level": 3}
JPEG = {"format": "JPEG", "quality": 95, "subsampling": 0}
TIFF = {"format": "TIFF"}
ENCODERS: dict[str, dict[str, Any]] = {
    ".png": PNG,
    ".jpg": JPEG,
    ".jpeg": JPEG,
    ".webp": {"format": "WEBP", "lossless": True},
    ".tif": TIFF,
    ".tiff": TIFF,
    ".bmp": {"format": "BMP"},
}
# HEIC is here to be refused unless Pillow has a plugin for it: FFmpeg would return one tile of the photograph.
SUFFIXES = {*ENCODERS, ".apng", ".avif", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".pgm", ".ppm", ".tga"}
DECODING_ERRORS = (OSError, EOFError, SyntaxError, ValueError, IndexError, TypeError, struct.error)


def is_picture(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return True
    with _reading(path), path.open("rb") as file:
        try:
            Image.open(file, formats=["PNG", "JPEG", "GIF", "WEBP", "TIFF"])
        except UnidentifiedImageError:
            return False
    return True


def read_picture(path: Path) -> tuple[ClipInfo, Iterator[np.ndarray]]:
    count, milliseconds = 0, Fraction(0)
    for image in _images(path):
        if count == 0:
            width, height = image.size
        count += 1
        milliseconds += Fraction(image.info.get("duration") or 100)  # browsers play a missing delay so
    rate = (1000 * count / milliseconds).limit_denominator(1001) if count > 1 and "duration" in image.info else None
    info = ClipInfo(height, width, rate, count)
    return info, _frames(path, info, ((f"frame {number}", each) for number, each in enumerate(_images(path), 1)))


def read_folder(path: Path) -> tuple[ClipInfo, Iterator[np.ndarray]]:
    files = _numbered(path)
    width, height = _still(files[0]).size
    info = ClipInfo(height, width, None, len(files))
    return info, _frames(path, info, ((file.name, _still(file)) for file in files))


def write_picture(path: Path, frames: Iterator[np.ndarray]) -> int:
    with atomic_file(path) as partial:
        partial.touch()
        frame = next(frames)
        if next(frames, None) is not None:
            raise OutputError(
                f"cannot write {path}: a picture holds one frame and the clip has more; "
                f"name a video ({path.stem}.mp4) or a folder ({path.stem})"
            )
        try:
            partial.write_bytes(_encoded(frame, ENCODERS[path.suffix.lower()]))
        except ValueError as error:
            raise OutputError(f"cannot write {path}: {error}; name a .png") from error
    return 1


def write_folder(path: Path, frames: Iterator[np.ndarray]) -> int:
    with writing(path):
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise OutputError(f"cannot write {path}: it exists and is not an empty folder; remove it or name another")
        target = path.resolve()  # a link to an empty folder stays a link
        partial = temporary_name(target)
        partial.mkdir(parents=True)
        try:
            for count, frame in enumerate(frames, 1):
                file = partial / f"{count:06d}.png"
                file.write_bytes(_encoded(frame, PNG))
                flush_to_disk(file)
            if target.exists():
                target.rmdir()  # refuses if something was put there meanwhile
            partial.rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return count


def _encoded(frame: np.ndarray, options: dict[str, Any]) -> bytes:
    """In memory, because Pillow can miss a short write to a file."""
    buffer = io.BytesIO()
    Image.fromarray(np.rint(frame * 255).astype(np.uint8)).save(buffer, **options)
    return buffer.getvalue()


def _numbered(folder: Path) -> list[Path]:
    """The pictures in natural order. Their names may differ in nothing but their numbers."""
    files = [file for file in sorted(folder.iterdir()) if file.suffix.lower() in SUFFIXES]
    files = [file for file in files if not file.name.startswith(".") and not file.is_dir()]
    if not files:
        raise InputError(f"cannot read {folder}: it holds no pictures; name a folder of numbered pictures, or a file")
    pattern = re.split(r"\d+", files[0].stem.lower())
    by_number: dict[tuple[int, ...], Path] = {}
    for file in files:
        number = tuple(map(int, re.findall(r"\d+", file.stem)))
        if number in by_number or re.split(r"\d+", file.stem.lower()) != pattern:
            raise InputError(
                f"cannot read {folder}: the order of {by_number.get(number, files[0]).name} and {file.name} is "
                "ambiguous; keep one sequence in the folder, with a different number in each name"
            )
        by_number[number] = file
    return [by_number[number] for number in sorted(by_number)]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise InputError(
            f"cannot read {path}: it is damaged, or not a picture in a known format; export it as PNG or JPEG"
        ) from error
    except Image.DecompressionBombError as error:
        raise InputError(f"cannot read {path}: it has more pixels than Pillow accepts; scale it down") from error
    except DECODING_ERRORS as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error}); copy or export it again"
        raise InputError(f"cannot read {path}: {cause}") from error


def _images(path: Path) -> Iterator[Image.Image]:
    """Every frame of the file, decoded and upright."""
    with _reading(path), Image.open(path) as image:
        start = 1 if image.info.get("default_image") else 0  # an APNG's poster is no part of the animation
        stop = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a camera's previews and gain maps
        for index in range(start, stop):
            image.seek(index)
            yield ImageOps.exif_transpose(image)


def _still(path: Path) -> Image.Image:
    images = _images(path)
    image = next(images)
    if next(images, None) is not None:
        raise InputError(f"cannot read {path}: a picture in a folder must be one frame, not several; name it directly")
    return image


def _frames(path: Path, info: ClipInfo, images: Iterable[tuple[str, Image.Image]]) -> Iterator[np.ndarray]:
    warned = False
    for name, image in images:
        if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
            grey = np.asarray(image, np.float32) / (1 if image.mode == "F" else 65535)
            frame = np.repeat(np.nan_to_num(grey).clip(0, 1)[..., None], 3, axis=2)
        else:
            with _reading(path):
                pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
            if not warned and (pixels[..., 3:] < 255).any():
                log.warning("%s has an alpha channel, which is dropped", path)
                warned = True
            frame = pixels[..., :3] / np.float32(255)
        yield check_size(frame, info.height, info.width, f"cannot read {path}: {name}")
