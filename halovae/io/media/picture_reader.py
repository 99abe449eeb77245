"""Reading pictures, animations and folders of numbered pictures, through Pillow."""

import logging
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from halovae.errors import InputError
from halovae.io.media.frames import ClipInfo, check_size
from halovae.io.media.picture_writer import PICTURE_ENCODERS

log = logging.getLogger("halovae")

# HEIC is listed so that it is refused unless Pillow has a plugin for it: FFmpeg would return one tile of the photo.
_SUFFIXES = {*PICTURE_ENCODERS, ".apng", ".avif", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".pgm", ".ppm", ".tga"}
_PILLOW_ERRORS = (OSError, EOFError, SyntaxError, ValueError, IndexError, TypeError, struct.error)  # on a damaged file
_DEFAULT_DELAY_MS = 100  # how long browsers show a frame of an animation that states no delay


def is_picture(path: Path) -> bool:
    """Returns whether the file has a picture's suffix or, under another name, the content of a common picture."""
    if path.suffix.lower() in _SUFFIXES:
        return True
    with _reading(path), path.open("rb") as file:
        try:
            Image.open(file, formats=["PNG", "JPEG", "GIF", "WEBP", "TIFF"])
        except UnidentifiedImageError:
            return False
    return True


def read_picture(path: Path) -> tuple[ClipInfo, Iterator[np.ndarray]]:
    """Opens a still picture or an animation."""
    info = _describe(path)
    named_images = ((f"frame {number}", image) for number, image in enumerate(_images(path), 1))
    return info, _to_frames(path, info, named_images)


def read_folder(path: Path) -> tuple[ClipInfo, Iterator[np.ndarray]]:
    files = _numbered_files(path)
    width, height = _only_image(files[0]).size
    info = ClipInfo(height, width, rate=None, frames=len(files))
    named_images = ((file.name, _only_image(file)) for file in files)
    return info, _to_frames(path, info, named_images)


def _describe(path: Path) -> ClipInfo:
    """Returns the size, rate and length. It decodes every frame, since each has a delay of its own."""
    count = 0
    milliseconds = Fraction(0)
    for image in _images(path):
        if count == 0:
            width, height = image.size
        count += 1
        delay = image.info.get("duration")
        milliseconds += Fraction(delay) if delay else _DEFAULT_DELAY_MS
        states_delay = "duration" in image.info  # the pages of a TIFF do not
    rate = None
    if count > 1 and states_delay:
        rate = (1000 * count / milliseconds).limit_denominator(1001)
    return ClipInfo(height, width, rate, count)


def _numbered_files(folder: Path) -> list[Path]:
    """Returns the folder's pictures in the order of their numbers. Their names may differ in nothing else."""
    files = []
    for file in sorted(folder.iterdir()):
        if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".") and not file.is_dir():
            files.append(file)
    if not files:
        raise InputError(f"cannot read {folder}: it holds no pictures; name a folder of numbered pictures, or a file")

    by_numbers: dict[tuple[int, ...], Path] = {}
    for file in files:
        numbers = tuple(int(digits) for digits in re.findall(r"\d+", file.stem))
        if numbers in by_numbers:
            raise _ambiguous_order(folder, by_numbers[numbers], file)
        if _text_around_numbers(file) != _text_around_numbers(files[0]):
            raise _ambiguous_order(folder, files[0], file)
        by_numbers[numbers] = file
    return [by_numbers[numbers] for numbers in sorted(by_numbers)]


def _text_around_numbers(file: Path) -> list[str]:
    return re.split(r"\d+", file.stem.lower())


def _ambiguous_order(folder: Path, one: Path, other: Path) -> InputError:
    return InputError(
        f"cannot read {folder}: the order of {one.name} and {other.name} is ambiguous; "
        "keep one sequence in the folder, with a different number in each name"
    )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns Pillow's errors into an `InputError` about `path`."""
    try:
        yield
    except UnidentifiedImageError as error:
        raise InputError(
            f"cannot read {path}: it is damaged, or not a picture in a known format; export it as PNG or JPEG"
        ) from error
    except Image.DecompressionBombError as error:
        raise InputError(f"cannot read {path}: it has more pixels than Pillow accepts; scale it down") from error
    except _PILLOW_ERRORS as error:
        if isinstance(error, OSError) and error.strerror:  # it comes from the system, such as a lack of permission
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        raise InputError(
            f"cannot read {path}: it is damaged or cut short ({error}); copy or export it again"
        ) from error


def _images(path: Path) -> Iterator[Image.Image]:
    """Yields every frame of the file, decoded and upright."""
    with _reading(path), Image.open(path) as image:
        # An animated PNG can start with a poster, which is no part of the animation.
        start = 1 if image.info.get("default_image") else 0
        # In a camera's JPEG (MPO), the images after the first are previews and gain maps.
        stop = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        for index in range(start, stop):
            image.seek(index)
            yield ImageOps.exif_transpose(image)


def _only_image(path: Path) -> Image.Image:
    images = _images(path)
    image = next(images)
    if next(images, None) is not None:
        raise InputError(f"cannot read {path}: a picture in a folder must be one frame, not several; name it directly")
    return image


def _to_frames(path: Path, info: ClipInfo, named_images: Iterable[tuple[str, Image.Image]]) -> Iterator[np.ndarray]:
    """Yields each image as float32 RGB. Its name is what an error calls it."""
    warned_of_alpha = False
    for name, image in named_images:
        if image.mode.startswith(("I", "F")):
            frame = _deep_grey_to_rgb(image)
        else:
            with _reading(path):
                pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
            alpha = pixels[..., 3:]  # empty for RGB
            if not warned_of_alpha and (alpha < 255).any():
                log.warning("%s has an alpha channel, which is dropped", path)
                warned_of_alpha = True
            frame = pixels[..., :3] / np.float32(255)
        check_size(frame, info.height, info.width, f"cannot read {path}: {name}")
        yield frame


def _deep_grey_to_rgb(image: Image.Image) -> np.ndarray:
    """Converts 16-bit (mode I) or float (mode F) grey, which Pillow's own conversion would clamp at 255."""
    white = 1 if image.mode == "F" else 65535
    grey = np.nan_to_num(np.asarray(image, np.float32) / white).clip(0, 1)
    return np.stack([grey, grey, grey], axis=-1)
