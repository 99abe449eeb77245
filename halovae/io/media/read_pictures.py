"""Reading pictures, animations and folders of numbered pictures.

Pillow decodes most. It holds only 8 bits of colour, so deeper pictures go to FFmpeg, and HEIC to its plug-in's decoder.
"""

import io
import logging
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

import av
import numpy as np
from msgspec.structs import replace
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from halovae.errors import InputError, brief, optional_dependencies
from halovae.io.clip_format import ClipFormat, ColourTags
from halovae.io.media.colour import describe, to_rgb
from halovae.io.media.display import format_of, icc_transform, in_profile, profile_mode
from halovae.io.media.frames import ClipInfo, check_size, padded_packet, to_bytes, unreadable, with_alpha
from halovae.io.media.read_video import open_media, read_video
from halovae.io.timing import Clock, Excerpt

log = logging.getLogger("halovae")

_FFMPEG_DECODERS = {".exr": "exr", ".dpx": "dpx", ".ppm": "ppm", ".pgm": "ppm"}  # by suffix
_RAW_SUFFIXES = {".ari", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw"}
PICTURE_SUFFIXES = {".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpeg"}
PICTURE_SUFFIXES |= {".jpg", ".png", ".tga", ".tif", ".tiff", ".webp", *_FFMPEG_DECODERS, *_RAW_SUFFIXES}

# How files start. FFmpeg would open any of these, and might give one tile or a thumbnail.
_PICTURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|II[*+]\0|MM\0[*+]|....ftypavi[fs]", re.DOTALL)
_HEIF = re.compile(rb"....ftyp(hei[cxms]|mif1)", re.DOTALL)
_RAW = re.compile(rb"II\*\0....CR\x02|IIR[OS]|IIU\0|FUJIFILM|....ftypcrx ", re.DOTALL)
_DEEP_PNG = re.compile(rb"\x89PNG.{20}\x10", re.DOTALL)  # its header states the depth at byte 24
_PNG_TAGS, _PNG_TAIL_BYTES = re.compile(rb"eXIf|Raw profile type|XML:com"), 2**17
_STREAMS = {b"\xff\xd8": ("mjpeg", "jpeg_pipe"), b"\x89P": ("png", "png_pipe"), b"BM": ("bmp", "bmp_pipe")}
_STREAMS |= {b"P5": ("pgm", "pgm_pipe"), b"P6": ("ppm", "ppm_pipe")}  # FFmpeg's parser and demuxer

_PILLOW_ERRORS = (OSError, EOFError, SyntaxError, ValueError, IndexError, TypeError, RuntimeError, struct.error)
_QUARTER_TURNS = (5, 6, 7, 8)  # as values of EXIF's Orientation
_DEFAULT_DELAY_MS = 100  # how long browsers show a frame of an animation that states no delay
_FFMPEG_TIFF_COMPRESSIONS = {"raw", "packbits", "tiff_lzw", "tiff_deflate", "tiff_adobe_deflate"}  # in Pillow's words
_TIFF_STRAIGHT_ALPHA = 2  # a value of ExtraSamples; the others are premultiplied alpha and channels that are not alpha


class _Picture(NamedTuple):
    pixels: np.ndarray  # upright RGB or RGBA: bytes, or float32 if it has more than 8 bits
    format: ClipFormat
    start: Fraction | None = None  # in seconds, if an animation states it
    seconds: Fraction | None = None  # for which an animation shows it
    lost_depth: bool = False  # whether the file has more than the 8 bits that were read
    frames_in_file: int = 1


def is_picture(path: Path) -> bool:
    """Returns whether the file has a picture's suffix or, under another name, the content of a common picture."""
    return starts_as_a_picture(_head(path)) or path.suffix.lower() in PICTURE_SUFFIXES


def starts_as_a_picture(content: bytes | bytearray) -> bool:
    return any(start.match(content) for start in (_PICTURE, _HEIF, _RAW))


def read_picture(path: Path, allow_damaged: bool, excerpt: Excerpt) -> tuple[ClipInfo, Iterator[np.ndarray]]:
    """Opens a still picture, an animation, or a stream of pictures."""
    if (demuxer := _stream_demuxer(path)) is not None:
        return read_video(path, allow_damaged, excerpt, demuxer)
    return _as_clip(path, ((f"frame {number}", picture) for number, picture in enumerate(_pictures(path), 1)), excerpt)


def stated_size(path: Path) -> tuple[int, int] | None:
    """Returns a still's upright height and width from its header alone, or None if it must be decoded to tell."""
    if path.suffix.lower() not in PICTURE_SUFFIXES:  # Pillow would take some videos for their first frame
        return None
    if _is_heic(_head(path)):
        with _reading(path):
            return _open_heif(path).size[::-1]
    with suppress(*_PILLOW_ERRORS, Image.DecompressionBombError), Image.open(path) as image:
        is_jpeg = image.format in ("JPEG", "MPO")
        if not is_jpeg and (getattr(image, "is_animated", False) or _may_end_with_tags(path, image)):
            return None
        # A PNG's own method would decode it, to look for such tags.
        if Image.Image.getexif(image).get(ExifTags.Base.Orientation) not in _QUARTER_TURNS:
            return image.height, image.width
        if is_jpeg:  # the other formats' decoders differ in what they turn
            return image.width, image.height
    return None


def _may_end_with_tags(path: Path, image: Image.Image) -> bool:
    """Returns whether a PNG may state its orientation behind its pixels, as ImageMagick's do."""
    if image.format != "PNG":
        return False
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _PNG_TAIL_BYTES, 0))
        return _PNG_TAGS.search(file.read()) is not None


def read_folder(path: Path, excerpt: Excerpt) -> tuple[ClipInfo, Iterator[np.ndarray]]:
    files = _numbered_files(path)
    return _as_clip(path, ((file.name, _only_picture(file)) for file in files), excerpt, len(files))


def is_png_or_jpeg(content: bytes | bytearray) -> bool:
    return content.startswith((b"\x89PNG", b"\xff\xd8\xff"))


def read_sent_picture(data: bytearray, alpha: bool, check_size: Callable[[int, int], None]) -> np.ndarray:
    """Returns a PNG or a JPEG as upright bytes of sRGB, with alpha if `alpha`.

    `check_size(height, width)` comes before decoding.
    """
    name = "the body"
    with _reading(name), Image.open(io.BytesIO(data), formats=["PNG", "JPEG"]) as image:
        check_size(image.height, image.width)
        if image.format == "PNG" and getattr(image, "n_frames", 1) > 1:
            raise InputError("the body is an animation; send one picture, or its frames as a tensor")
        if _DEEP_PNG.match(data):
            picture = _from_ffmpeg(name, bytes(data), "png")
        else:
            _scale_grey_key(image, data)
            picture = _from_pillow(name, image, ClipFormat(), frames_in_file=1)
    picture = _in_rgb(name, picture)
    pixels, profile = to_bytes(picture.pixels), picture.format.icc_profile
    if profile is not None:
        pixels = in_profile(pixels, profile, None)
    return next(with_alpha([pixels])) if alpha else pixels[..., :3]


def _as_clip(
    path: Path, named_pictures: Iterator[tuple[str, _Picture]], excerpt: Excerpt, count: int | None = None
) -> tuple[ClipInfo, Iterator[np.ndarray]]:
    """Describes the clip by its first picture, whose profile the others get. Errors call a picture by its name."""
    first_name, first = next(named_pictures)
    height, width, _ = first.pixels.shape
    rate = None if first.seconds is None else 1 / first.seconds
    info = ClipInfo(height, width, rate, count or first.frames_in_file, first.format)

    def frames() -> Iterator[np.ndarray]:
        clock, has_warned, profile = Clock(), False, info.format.icc_profile
        for name, picture in excerpt.select(chain([(first_name, first)], named_pictures), rate):
            if picture.lost_depth and not has_warned:
                log.warning("%s is read at only 8 bits; to keep all, save each frame as a plain PNG or TIFF", path)
                has_warned = True
            check_size(picture.pixels, height, width, f"cannot read {path}: {name}")
            if picture.seconds is not None:
                clock.add(picture.start, picture.seconds)
            own_profile = picture.format.icc_profile
            yield picture.pixels if own_profile == profile else in_profile(picture.pixels, own_profile, profile)
        if rate is not None:
            info.rate, info.timestamps = excerpt.timing(clock.finish([rate]), rate)

    return info, frames()


def _pictures(path: Path) -> Iterator[_Picture]:
    """Yields every picture of the file, in sRGB or with a profile of RGB."""
    for picture in _stored_pictures(path):
        yield _in_rgb(path, picture)


def _in_rgb(name: Path | str, picture: _Picture) -> _Picture:
    """Applies a profile of grey, keeps one of RGB, and drops any that does not fit the pixels."""
    profile = picture.format.icc_profile
    mode = profile_mode(name, profile)
    if mode == "L" and (picture.pixels[..., 1:3] == picture.pixels[..., :1]).all():
        picture = picture._replace(pixels=in_profile(picture.pixels, profile, None))
    return picture if mode == "RGB" else picture._replace(format=replace(picture.format, icc_profile=None))


def _stored_pictures(path: Path) -> Iterator[_Picture]:
    suffix = path.suffix.lower()
    with _reading(path):
        head = _head(path)
        if suffix in _RAW_SUFFIXES or _RAW.match(head):
            raise _raw_file(path)
        if _is_heic(head):
            yield _from_heif(path)
            return
        if suffix in _FFMPEG_DECODERS:
            yield _from_ffmpeg(path, path.read_bytes(), _FFMPEG_DECODERS[suffix])
            return
        with Image.open(path) as image:
            indices, stored = _frame_indices(path, image), _stored_format(path, image, head)
            if stored.bits > 8 and len(indices) == 1 and (image.format == "PNG" or _is_plain_tiff(image)):
                yield _from_ffmpeg(path, path.read_bytes(), str(image.format).lower())
                return
            _scale_grey_key(image, head)
            for index in indices:
                image.seek(index)
                yield _from_pillow(path, image, stored, len(indices))


def _frame_indices(path: Path, image: Image.Image) -> list[int]:
    """Returns which of the file's images are frames, and not posters, previews or gain maps."""
    if image.format == "MPO":  # a camera's JPEG
        return [0]
    indices = list(range(1 if image.info.get("default_image") else 0, getattr(image, "n_frames", 1)))
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        if ExifTags.Base.DNGVersion in image.tag_v2 or _is_preview(image, 0):
            raise _raw_file(path)
        indices = [index for index in indices if not _is_preview(image, index)]
        image.seek(0)
    return indices


def _is_preview(image: TiffImagePlugin.TiffImageFile, index: int) -> bool:
    image.seek(index)
    return bool(image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1)


def _raw_file(path: Path) -> InputError:
    return InputError(
        f"cannot read {path}: it is a camera's raw file, or starts with a thumbnail as those do; "
        "develop it to a TIFF or a PNG of 16 bits"
    )


def _stored_format(path: Path, image: Image.Image, head: bytes) -> ClipFormat:
    """Returns the depth and the colour tags, which Pillow's image does not have."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return ClipFormat(bits=max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))))
    if image.format == "AVIF":
        with open_media(path) as container:
            coded = container.streams.video[0].codec_context
            colour = None if image.info.get("icc_profile") else ColourTags.of(coded.color_primaries, coded.color_trc)
            return ClipFormat(bits=describe(coded.pix_fmt or "rgb24").bits, colour=colour)
    return ClipFormat(bits=16 if _DEEP_PNG.match(head) else 8)


def _is_plain_tiff(image: Image.Image) -> bool:
    """Returns whether the picture is a TIFF that FFmpeg reads, and reads right."""
    return (
        isinstance(image, TiffImagePlugin.TiffImageFile)
        and image.mode in ("RGB", "RGBA")
        and all(channel == _TIFF_STRAIGHT_ALPHA for channel in image.tag_v2.get(TiffImagePlugin.EXTRASAMPLES, ()))
        and image.info.get("compression") in _FFMPEG_TIFF_COMPRESSIONS
        and TiffImagePlugin.TILEOFFSETS not in image.tag_v2
    )


def _scale_grey_key(image: Image.Image, head: bytes | bytearray) -> None:
    """Pillow widens a PNG's grey of 2 or 4 bits to 8, but not the level that is transparent."""
    if image.format == "PNG" and image.mode == "L" and image.info.get("transparency", 256) < 2 ** head[24]:
        image.info["transparency"] *= 255 // (2 ** head[24] - 1)


def _from_pillow(name: Path | str, image: Image.Image, stored: ClipFormat, frames_in_file: int) -> _Picture:
    upright, profile = ImageOps.exif_transpose(image), image.info.get("icc_profile")
    if upright.mode.startswith(("I", "F")):  # deep grey, which Pillow's own conversion would clamp at 255
        bits, white = (32, 1) if upright.mode == "F" else (16, 65535)
        pixels = np.dstack([np.asarray(upright, np.float32) / white] * 3)
    else:
        if upright.mode == "CMYK" and profile and profile_mode(name, profile) == "CMYK":
            upright, profile = icc_transform(profile, None).apply(upright), None
        bits, mode = 8, "RGBA" if upright.has_transparency_data else "RGB"
        pixels = np.asarray(upright if upright.mode == mode else upright.convert(mode))
    start = seconds = None
    if frames_in_file > 1 and image.format != "TIFF":
        seconds = Fraction(image.info.get("duration") or _DEFAULT_DELAY_MS).limit_denominator(1000) / 1000
        start = Fraction(image.info["timestamp"], 1000) if image.format == "AVIF" else None  # its durations are rounded
    clip_format = replace(stored, bits=bits, icc_profile=profile)
    return _Picture(pixels, clip_format, start, seconds, bits == 8 < stored.bits, frames_in_file)


def _from_ffmpeg(name: Path | str, content: bytes, codec: str) -> _Picture:
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(codec, "r"))
    if codec != "tiff":  # there, "explode" would refuse any tag that FFmpeg does not know
        decoder.options = {"err_detect": "crccheck+explode"}
    try:
        frames = decoder.decode(padded_packet(content)) if content else []
    except av.error.PatchWelcomeError as error:
        raise InputError(
            f"cannot read {name}: FFmpeg has no decoder for this kind of {codec.upper()}; convert it to PNG"
        ) from error
    except av.FFmpegError as error:
        raise unreadable(name, f"it is damaged or cut short ({error.strerror})") from error
    if not frames:
        raise unreadable(name, "it is damaged or cut short")
    stated, turn = format_of(frames[0], content if codec == "png" else None)
    return _Picture(turn.apply(to_rgb(frames[0])), stated)


def _is_heic(head: bytes) -> bool:
    return bool(_HEIF.match(head)) and b"avif" not in head  # AVIF is HEIF too, and says so in its list of brands


def _open_heif(path: Path) -> Any:
    """Calls the plug-in itself, since through Pillow it would give 8 bits. It joins the tiles, and turns them."""
    with optional_dependencies():
        import pi_heif

    return pi_heif.open_heif(path, convert_hdr_to_8bit=False)


def _from_heif(path: Path) -> _Picture:
    file = _open_heif(path)
    if len(file) > 1:
        log.warning("%s holds %d pictures; reading the one that viewers show", path, len(file))
    width, height = file.size
    samples = np.asarray(file).reshape(height, width, -1)
    pixels = samples / np.float32(np.iinfo(samples.dtype).max)
    if pixels.shape[2] < 3:  # grey, and perhaps alpha
        pixels = np.dstack([pixels[..., :1]] * 2 + [pixels])
    if file.premultiplied_alpha:
        pixels[..., :3] = (pixels[..., :3] / pixels[..., 3:].clip(1e-5)).clip(0, 1)
    tags = file.info.get("nclx_profile")
    colour = None if tags is None else ColourTags.of(tags["color_primaries"], tags["transfer_characteristics"])
    return _Picture(pixels, ClipFormat(file.info["bit_depth"], colour=colour, icc_profile=file.info.get("icc_profile")))


def _stream_demuxer(path: Path) -> str | None:
    """Returns FFmpeg's demuxer, if the file's first picture is followed by another of its size."""
    start = _head(path)[:2]
    if start not in _STREAMS:
        return None
    codec, demuxer = _STREAMS[start]
    parser = av.CodecContext.create(codec, "r")
    with path.open("rb") as file:
        blocks = chain(iter(partial(file.read, 2**20), b""), [None])
        pieces = list(islice(chain.from_iterable(map(parser.parse, blocks)), 2))
    with suppress(*_PILLOW_ERRORS, Image.DecompressionBombError):  # there is one piece, or a phone's own data follows
        first, second = (Image.open(io.BytesIO(bytes(piece))) for piece in pieces)
        if "mp" not in first.info and first.size == second.size:  # a camera lists its previews and gain maps in "mp"
            return demuxer
    return None


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(40)


@contextmanager
def _reading(path: Path | str) -> Iterator[None]:
    """Turns the errors of Pillow and its plug-in into an `InputError` about `path`."""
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
        raise unreadable(path, f"it is damaged or cut short ({brief(error)})") from error


# Folders


def _only_picture(path: Path) -> _Picture:
    picture = next(_pictures(path))
    if picture.frames_in_file > 1 or _stream_demuxer(path) is not None:
        raise InputError(f"cannot read {path}: a picture in a folder must be one frame, not several; name it directly")
    return picture


def _numbered_files(folder: Path) -> list[Path]:
    """Returns the folder's pictures, in the order of their numbers. Their names must differ in nothing else."""
    files = [file for file in sorted(folder.iterdir()) if not file.name.startswith(".") and not file.is_dir()]
    pictures = sorted((file for file in files if file.suffix.lower() in PICTURE_SUFFIXES), key=_numbers)
    if not pictures:
        raise InputError(f"cannot read {folder}: it holds no pictures; name a folder of numbered pictures, or a file")
    gaps = []
    for file, following in pairwise(pictures):
        patterns = {re.sub(r"\d+", "0", each.stem.lower()) for each in (file, following)}
        if len(patterns) > 1 or _numbers(file) == _numbers(following):
            raise InputError(
                f"cannot read {folder}: the order of {file.name} and {following.name} is ambiguous; "
                "keep one sequence in the folder, with a different number in each name. For a data set, use encode-all"
            )
        steps = [new - old for old, new in zip(_numbers(file), _numbers(following), strict=True) if new != old]
        if len(steps) == 1 and steps[0] > 1:  # where several numbers change, as between two shots, there is no telling
            gaps.append(f"{file.name} and {following.name}")
    if gaps:
        log.warning("%s has a gap in its numbers between %s (%d in all)", folder, gaps[0], len(gaps))
    return pictures


def _numbers(file: Path) -> tuple[int, ...]:
    return tuple(int(digits) for digits in re.findall(r"\d+", file.stem))
