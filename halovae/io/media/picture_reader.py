"""Reading pictures, animations and folders of numbered pictures. Pillow decodes all but the deep ones."""

import io
import logging
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError

from halovae.errors import InputError
from halovae.io.clip_format import ClipFormat
from halovae.io.media.deep_pictures import FILM_DECODERS, decode_deep
from halovae.io.media.frames import ClipInfo, check_size
from halovae.io.media.picture_writer import PICTURE_KINDS
from halovae.io.media.sequences import numbered_files

log = logging.getLogger("halovae")

# HEIC is listed so that it is refused unless Pillow has a plugin for it: FFmpeg would return one tile of the photo.
_PILLOW_SUFFIXES = {".apng", ".avif", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".pgm", ".ppm", ".tga"}
_SUFFIXES = {*PICTURE_KINDS, *_PILLOW_SUFFIXES, *FILM_DECODERS}
_PILLOW_ERRORS = (OSError, EOFError, SyntaxError, ValueError, IndexError, TypeError, struct.error)  # on a damaged file
_DEFAULT_DELAY_MS = 100  # how long browsers show a frame of an animation that states no delay
_FFMPEG_TIFF_COMPRESSIONS = {"raw", "packbits", "tiff_lzw", "tiff_deflate", "tiff_adobe_deflate"}  # in Pillow's words
_TIFF_STRAIGHT_ALPHA = 2  # a value of ExtraSamples; the others are premultiplied alpha and channels that are not alpha


class _Picture(NamedTuple):
    pixels: np.ndarray  # upright float32 RGB or RGBA
    format: ClipFormat
    lost_depth: bool = False  # whether the file has more than the 8 bits that were read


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
    count, rate = (1, None) if _deep_decoder(path) else _length_and_rate(path)
    named_pictures = ((f"frame {number}", picture) for number, picture in enumerate(_pictures(path), 1))
    return _as_clip(path, named_pictures, count, rate)


def read_sent_picture(data: bytearray, alpha: bool, check_size: Callable[[int, int], None]) -> np.ndarray:
    """Returns a PNG or a JPEG as upright bytes, RGBA if `alpha`. `check_size(height, width)` comes before decoding."""
    with _reading("the body"), Image.open(io.BytesIO(data), formats=["PNG", "JPEG"]) as image:
        check_size(image.height, image.width)
        if image.format == "PNG" and getattr(image, "n_frames", 1) > 1:
            raise InputError("the body is an animation; send one picture, or its frames as a tensor")
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I"):
            upright = Image.fromarray((_deep_grey_to_rgb(upright) * 255).round().astype(np.uint8))
        return np.array(upright.convert("RGBA"))[..., : 4 if alpha else 3]


def read_folder(path: Path) -> tuple[ClipInfo, Iterator[np.ndarray]]:
    files = numbered_files(path, _SUFFIXES)
    return _as_clip(path, ((file.name, _only_picture(file)) for file in files), len(files), rate=None)


def _as_clip(
    path: Path, named_pictures: Iterator[tuple[str, _Picture]], count: int, rate: Fraction | None
) -> tuple[ClipInfo, Iterator[np.ndarray]]:
    """Describes the clip by its first picture. A picture's name is what an error calls it."""
    name, first = next(named_pictures)
    height, width, _ = first.pixels.shape
    info = ClipInfo(height, width, rate, count, first.format)
    return info, _to_frames(path, info, chain([(name, first)], named_pictures))


def _length_and_rate(path: Path) -> tuple[int, Fraction | None]:
    """Decodes every frame, since each has a delay of its own."""
    count = 0
    milliseconds = Fraction(0)
    for image in _images(path):
        count += 1
        delay = image.info.get("duration")
        milliseconds += Fraction(delay) if delay else _DEFAULT_DELAY_MS
        states_delay = "duration" in image.info  # the pages of a TIFF do not
    if count > 1 and states_delay:
        return count, (1000 * count / milliseconds).limit_denominator(1001)
    return count, None


@contextmanager
def _reading(path: Path | str) -> Iterator[None]:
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


def _pictures(path: Path) -> Iterator[_Picture]:
    decoder = _deep_decoder(path)
    if decoder is not None:
        yield _Picture(*decode_deep(path, decoder))
        return
    with _reading(path), Image.open(path) as header:
        has_deep_colour = _has_deep_colour(header)
    for image in _images(path):
        if image.mode.startswith(("I", "F")):
            yield _Picture(_deep_grey_to_rgb(image), ClipFormat(bits=32 if image.mode == "F" else 16))
        else:
            with _reading(path):
                pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
            yield _Picture(pixels / np.float32(255), ClipFormat(), lost_depth=has_deep_colour)


def _deep_decoder(path: Path) -> str | None:
    """Returns FFmpeg's decoder for a picture that only it reads at full depth."""
    if path.suffix.lower() in FILM_DECODERS:
        return FILM_DECODERS[path.suffix.lower()]
    with _reading(path), Image.open(path) as image:
        if not _has_deep_colour(image) or getattr(image, "n_frames", 1) > 1:
            return None
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            return "tiff" if _is_plain_tiff(image) else None
        return "png" if image.format == "PNG" else "ppm"


def _has_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Returns whether Pillow would cut the samples of a PNG, TIFF or PPM to 8 bits. It must not be loaded yet."""
    if image.mode.startswith(("I", "F")):  # grey, which it keeps
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) > 8
    if image.format not in ("PNG", "PPM") or not image.tile:
        return False
    decoder, _, _, layout = image.tile[0]
    if image.format == "PNG":
        return ";16" in str(layout)  # such as RGB;16B
    return decoder == "ppm" and isinstance(layout, tuple) and layout[-1] > 255  # the value of white


def _is_plain_tiff(image: TiffImagePlugin.TiffImageFile) -> bool:
    """Returns whether FFmpeg reads the TIFF, and reads it right."""
    extra_channels = image.tag_v2.get(TiffImagePlugin.EXTRASAMPLES, ())
    return (
        image.mode in ("RGB", "RGBA")
        and all(channel == _TIFF_STRAIGHT_ALPHA for channel in extra_channels)
        and image.info.get("compression") in _FFMPEG_TIFF_COMPRESSIONS
        and TiffImagePlugin.TILEOFFSETS not in image.tag_v2
    )


def _only_picture(path: Path) -> _Picture:
    pictures = _pictures(path)
    picture = next(pictures)
    if next(pictures, None) is not None:
        raise InputError(f"cannot read {path}: a picture in a folder must be one frame, not several; name it directly")
    return picture


def _to_frames(path: Path, info: ClipInfo, named_pictures: Iterable[tuple[str, _Picture]]) -> Iterator[np.ndarray]:
    has_warned = False
    for name, picture in named_pictures:
        if picture.lost_depth and not has_warned:
            log.warning("%s is read at 8 of its 16 bits; to keep them, save each frame as a plain PNG or TIFF", path)
            has_warned = True
        check_size(picture.pixels, info.height, info.width, f"cannot read {path}: {name}")
        yield picture.pixels


def _deep_grey_to_rgb(image: Image.Image) -> np.ndarray:
    """Converts 16-bit (mode I) or float (mode F) grey, which Pillow's own conversion would clamp at 255."""
    white = 1 if image.mode == "F" else 65535
    grey = np.nan_to_num(np.asarray(image, np.float32) / white).clip(0, 1)
    return np.stack([grey, grey, grey], axis=-1)
