"""Writing a picture, an animation, or a folder of numbered pictures."""

import io
import logging
import struct
import zlib
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import av
import numpy as np
from msgspec.structs import replace
from PIL import ExifTags, Image, TiffImagePlugin

from halovae._util.files import output_file, output_folder
from halovae.errors import InputError, OutputError
from halovae.io.clip_format import SQUARE, ClipFormat
from halovae.io.media.colour import PixelFormat, chosen_formats, describe, to_frame
from halovae.io.media.display import for_output
from halovae.io.media.frames import WriteOptions, has_alpha, to_bytes
from halovae.io.media.write_video import open_output, timed_packets
from halovae.io.timing import Timing

log = logging.getLogger("halovae")


class _Animation(NamedTuple):
    encoder: str  # FFmpeg's
    options: dict[str, str]
    pixel_format: str
    tick: Fraction  # of the format's clock, in seconds
    fewest_ticks: int  # browsers show a shorter frame for a tenth of a second


class PictureKind(NamedTuple):
    name: str  # as --codec, FFmpeg and (in capitals) Pillow know it
    pixel_formats: tuple[str, ...]  # from the smallest to the largest
    save_options: dict[str, Any]  # for Pillow, which writes those of 8 bits
    holds_profile: bool = True  # as a still


_PNG = PictureKind("png", ("rgb24", "rgba", "rgb48be", "rgba64be"), {"compress_level": 3})
_TIFF = PictureKind("tiff", ("rgb24", "rgba", "rgb48le", "rgba64le"), {})
_JPEG = PictureKind("jpeg", ("rgb24",), {"quality": 95, "subsampling": 0})
PICTURE_KINDS = {  # by suffix
    ".png": _PNG,
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": PictureKind("webp", ("rgb24", "rgba"), {"lossless": True, "exact": True}),
    ".gif": PictureKind("gif", ("rgb24",), {}, holds_profile=False),
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".bmp": PictureKind("bmp", ("rgb24",), {}, holds_profile=False),
}
_ANIMATIONS = {
    "webp": _Animation("libwebp", {"quality": "90"}, "bgra", Fraction(1, 1000), fewest_ticks=11),
    "gif": _Animation("gif", {"gifflags": "0"}, "pal8", Fraction(1, 100), fewest_ticks=2),  # whole frames
}
FOLDER_SUFFIXES = {"png": ".png", "tiff": ".tif", "tif": ".tif"}  # by --codec
_PNG_HEADER_BYTES = 33  # the signature and the first chunk


def write_picture(
    path: Path, frames: Iterator[np.ndarray], timing: Timing, source: ClipFormat, options: WriteOptions
) -> None:
    """Writes one frame as a picture, or several as an animation."""
    kind = PICTURE_KINDS[path.suffix.lower()]
    if options.codec is not None and PICTURE_KINDS.get(f".{options.codec.lower()}") != kind:
        raise InputError(
            f"cannot write {path}: its suffix asks for {kind.name}, and --codec for {options.codec}; leave out --codec"
        )
    formats = _allowed_formats(path, kind, options)
    with output_file(path) as partial:
        start = list(islice(frames, 2))
        if len(start) == 1:
            partial.write_bytes(next(_contents(path, kind, formats, iter(start), source)))
        elif kind.name in _ANIMATIONS:
            frames = _prepared(path, chain(start, frames), source, describe("rgb24"), profile=None)
            _write_animation(path, partial, kind.name, frames, timing)
        else:
            raise OutputError(
                f"cannot write {path}: a picture holds one frame and the clip has more; "
                f"name a video ({path.stem}.mp4) or a folder ({path.stem})"
            )


def write_folder(
    path: Path, frames: Iterator[np.ndarray], timing: Timing, source: ClipFormat, options: WriteOptions
) -> None:
    """Writes 000001.png and so on into a new or empty folder."""
    suffix = FOLDER_SUFFIXES.get("png" if options.codec is None else options.codec.lower())
    if suffix is None:
        raise InputError(
            f"cannot write {path}: a name without a suffix is a folder, whose --codec is png or tiff, not "
            f"{options.codec}; for a video, name a file such as {path.name}.mkv"
        )
    formats = _allowed_formats(path, PICTURE_KINDS[suffix], options)
    if timing.timestamps is not None:
        log.warning("%s gets each frame once, and not their uneven times; to keep them, name a video", path)
    with output_folder(path, replaces_own_files=options.replaces_frames) as partial:
        for number, content in enumerate(_contents(path, PICTURE_KINDS[suffix], formats, frames, source), 1):
            (partial / f"{number:06d}{suffix}").write_bytes(content)


def _allowed_formats(path: Path, kind: PictureKind, options: WriteOptions) -> list[PixelFormat]:
    """Returns the pixel formats that the options leave to choose from, or refuses the options."""
    for flag, value in (("--crf", options.crf), ("--audio-from", options.audio_from)):
        if value is not None:
            raise InputError(f"cannot write {path}: pictures take no {flag}; leave it out, or name a video")
    formats = [describe(name) for name in kind.pixel_formats]
    return chosen_formats(formats, options.pixel_format, f"cannot write {path}: {kind.name}")


def _prepared(
    path: Path, frames: Iterator[np.ndarray], source: ClipFormat, pixel_format: PixelFormat, profile: bytes | None
) -> Iterator[np.ndarray]:
    if source.has_sound:
        log.warning("%s gets none of the clip's sound; to keep it, name a video and give --audio-from", path)
    if source.colour is not None and not source.looks_right_untagged:
        log.warning(
            "%s cannot carry the clip's colour tags (primaries %d and transfer %d, in the codes of H.273), and "
            "will be shown as sRGB; to keep them, name a video",
            *(path, source.colour.primaries, source.colour.transfer),
        )
    stated = replace(source, aspect=SQUARE, field_order=None, icc_profile=profile)
    return for_output(str(path), frames, source, stated, pixel_format)


def _contents(
    path: Path, kind: PictureKind, formats: list[PixelFormat], frames: Iterator[np.ndarray], source: ClipFormat
) -> Iterator[bytes]:
    """Yields each frame's file. Neither library writes it itself: Pillow can miss a short write."""
    first, profile = next(frames), source.icc_profile if kind.holds_profile else None
    best = min(formats, key=lambda each: (each.has_alpha != has_alpha(first), (each.bits > 8) != (source.bits > 8)))
    for frame in _prepared(path, chain([first], frames), source, best, profile):
        buffer = io.BytesIO()
        try:
            if best.bits > 8:
                buffer.write(_deep_png(frame, best, profile) if kind is _PNG else _deep_tiff(frame, profile))
            else:
                image = Image.fromarray(to_bytes(frame))
                image.save(buffer, kind.name.upper(), icc_profile=profile, **kind.save_options)
        except (ValueError, OverflowError, struct.error, av.FFmpegError) as error:  # such as too large a frame
            raise OutputError(f"cannot write {path}: {error}; name a .png") from error
        yield buffer.getvalue()


def _write_animation(path: Path, partial: Path, name: str, frames: Iterator[np.ndarray], timing: Timing) -> None:
    animation, first = _ANIMATIONS[name], next(frames)
    shown = timing.on_ticks(chain([first], frames), animation.tick, animation.fewest_ticks)
    make_frame = _with_palette if animation.pixel_format == "pal8" else av.VideoFrame.from_ndarray
    try:
        with open_output(partial, name, {"loop": "0"}) as output:
            stream = cast(av.VideoStream, output.add_stream(animation.encoder, options=dict(animation.options)))
            stream.height, stream.width, _ = first.shape
            stream.pix_fmt, stream.codec_context.time_base = animation.pixel_format, animation.tick
            for packet in timed_packets(stream, ((make_frame(to_bytes(rgb)), start, end) for rgb, start, end in shown)):
                output.mux(packet)
    except av.FFmpegError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from error


def _with_palette(pixels: np.ndarray) -> av.VideoFrame:
    """Returns the frame dithered to 256 colours of its own."""
    image = Image.fromarray(pixels)
    dithered = image.quantize(palette=image.quantize())
    colours = np.reshape(dithered.getpalette() or [], (-1, 3))
    palette = np.full((256, 4), 255, np.uint8)  # ARGB
    palette[: len(colours), 1:] = colours
    return av.VideoFrame.from_ndarray(cast(Any, (np.asarray(dithered), palette)), "pal8")


def _deep_png(pixels: np.ndarray, pixel_format: PixelFormat, profile: bytes | None) -> bytes:
    """Encodes with FFmpeg, since Pillow holds only 8 bits. PyAV cannot pass a profile on, so its chunk is added."""
    encoder = av.CodecContext.create("png", "w")
    encoder.height, encoder.width, _ = pixels.shape
    encoder.pix_fmt = pixel_format.name
    encoder.sample_aspect_ratio = Fraction(1)
    encoder.thread_count = 1  # its threads would each take a picture, and there is only one
    encoder.options = {"compression_level": "3", "pred": "paeth"}
    (content,) = map(bytes, encoder.encode(to_frame(pixels, pixel_format)) + encoder.encode())
    if profile is None:
        return content
    data = b"ICC profile\0\0" + zlib.compress(profile)  # its name, and the method of compression
    chunk = len(data).to_bytes(4) + b"iCCP" + data + zlib.crc32(b"iCCP" + data).to_bytes(4)
    return content[:_PNG_HEADER_BYTES] + chunk + content[_PNG_HEADER_BYTES:]


def _deep_tiff(pixels: np.ndarray, profile: bytes | None) -> bytes:
    """Returns one uncompressed strip, after Pillow's directory of tags. Pillow adds its length to the offset."""
    height, width, channels = pixels.shape
    samples = np.rint(pixels * 65535).astype("<u2").tobytes()
    tags = {"ImageWidth": width, "ImageLength": height, "SamplesPerPixel": channels, "BitsPerSample": (16,) * channels}
    tags |= {"Compression": 1, "PhotometricInterpretation": 2}  # none, and RGB
    tags |= {"StripOffsets": 0, "RowsPerStrip": height, "StripByteCounts": len(samples)}
    directory, buffer = TiffImagePlugin.ImageFileDirectory_v2(), io.BytesIO()
    directory.update({ExifTags.Base[name]: value for name, value in tags.items()})
    if has_alpha(pixels):
        directory[TiffImagePlugin.EXTRASAMPLES] = 2  # alpha that is not premultiplied
    if profile is not None:
        directory[TiffImagePlugin.ICCPROFILE] = profile
    directory.save(buffer)
    return buffer.getvalue() + samples
