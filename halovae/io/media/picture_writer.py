"""Writing a picture, or a folder of numbered pictures."""

import io
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from halovae._util.files import output_file, output_folder
from halovae.errors import InputError, OutputError
from halovae.io.clip_format import ClipFormat
from halovae.io.media.alpha import has_alpha, with_alpha, without_alpha
from halovae.io.media.deep_pictures import encode_deep
from halovae.io.media.options import WriteOptions
from halovae.io.media.pixel_formats import MAX_BITS, PixelFormat, describe
from halovae.io.media.tags import looks_right_untagged

log = logging.getLogger("halovae")


@dataclass(frozen=True)
class PictureKind:
    name: str  # as --codec, FFmpeg and (in capitals) Pillow know it
    pixel_formats: tuple[str, ...]  # from the smallest to the largest
    save_options: dict[str, Any]  # for Pillow, which writes those of 8 bits


_PNG = PictureKind("png", ("rgb24", "rgba", "rgb48be", "rgba64be"), {"compress_level": 3})
_TIFF = PictureKind("tiff", ("rgb24", "rgba", "rgb48le", "rgba64le"), {})
_JPEG = PictureKind("jpeg", ("rgb24",), {"quality": 95, "subsampling": 0})
PICTURE_KINDS = {  # by suffix
    ".png": _PNG,
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": PictureKind("webp", ("rgb24", "rgba"), {"lossless": True, "exact": True}),
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".bmp": PictureKind("bmp", ("rgb24",), {}),
}
_FOLDER_SUFFIXES = {"png": ".png", "tiff": ".tif", "tif": ".tif"}  # by --codec


def write_picture(path: Path, frames: Iterator[np.ndarray], source: ClipFormat, options: WriteOptions) -> int:
    """Writes a clip of exactly one frame, and returns 1."""
    kind = PICTURE_KINDS[path.suffix.lower()]
    if options.codec is not None and PICTURE_KINDS.get(f".{options.codec.lower()}") != kind:
        raise InputError(
            f"cannot write {path}: its suffix asks for {kind.name}, and --codec for {options.codec}; leave out --codec"
        )
    encoder = _PictureEncoder(path, kind, source, options)
    with output_file(path) as partial:
        frame = next(frames)
        if next(frames, None) is not None:
            raise OutputError(
                f"cannot write {path}: a picture holds one frame and the clip has more; "
                f"name a video ({path.stem}.mp4) or a folder ({path.stem})"
            )
        (content,) = encoder.encode(iter([frame]))
        partial.write_bytes(content)
    return 1


def write_folder(path: Path, frames: Iterator[np.ndarray], source: ClipFormat, options: WriteOptions) -> int:
    """Writes 000001.png and so on into a new or empty folder. Returns the count of frames."""
    suffix = _FOLDER_SUFFIXES.get("png" if options.codec is None else options.codec.lower())
    if suffix is None:
        raise InputError(
            f"cannot write {path}: a name without a suffix is a folder, whose --codec is png or tiff, not "
            f"{options.codec}; for a video, name a file such as {path.name}.mkv"
        )
    encoder = _PictureEncoder(path, PICTURE_KINDS[suffix], source, options)
    count = 0
    with output_folder(path) as partial:
        for count, content in enumerate(encoder.encode(frames), 1):
            (partial / f"{count:06d}{suffix}").write_bytes(content)
    return count


class _PictureEncoder:
    """Turns frames into the contents of picture files. Making one checks the options."""

    def __init__(self, path: Path, kind: PictureKind, source: ClipFormat, options: WriteOptions) -> None:
        self._path, self._kind, self._source = path, kind, source
        for flag, value in (("--crf", options.crf), ("--audio-from", options.audio_from)):
            if value is not None:
                raise InputError(f"cannot write {path}: pictures take no {flag}; leave it out, or name a video")
        self._choices = [describe(name) for name in kind.pixel_formats]
        if options.pixel_format is not None:
            self._choices = [choice for choice in self._choices if choice.is_named(options.pixel_format)]
        if not self._choices:
            raise InputError(
                f"cannot write {path}: {kind.name} takes --pix-fmt {', '.join(kind.pixel_formats)}, "
                f"not {options.pixel_format}"
            )

    def encode(self, frames: Iterator[np.ndarray]) -> Iterator[bytes]:
        first = next(frames)
        frames = chain([first], frames)
        pixel_format = self._best_format(has_alpha(first))
        self._warn_of_losses(pixel_format)
        if pixel_format.has_alpha:
            frames = with_alpha(frames)
        else:
            warning = f"{self._path} gets no alpha channel; to keep it, write png or tiff with --pix-fmt rgba or rgba64"
            frames = without_alpha(frames, warning)
        for frame in frames:
            yield self._content(frame, pixel_format)

    def _best_format(self, wants_alpha: bool) -> PixelFormat:
        wants_depth = self._source.bits > 8
        return min(self._choices, key=lambda each: (each.has_alpha != wants_alpha, (each.bits > 8) != wants_depth))

    def _warn_of_losses(self, pixel_format: PixelFormat) -> None:
        path, source = self._path, self._source
        if pixel_format.bits < min(source.bits, MAX_BITS):
            log.warning(
                "%s gets %d of the clip's %d bits; to keep them, write png or tiff with --pix-fmt rgb48",
                *(path, pixel_format.bits, source.bits),
            )
        if source.has_sound:
            log.warning("%s gets none of the clip's sound; to keep it, name a video and give --audio-from", path)
        if source.colour is not None and not looks_right_untagged(source.colour):
            log.warning(
                "%s cannot carry the clip's colour tags (primaries %d and transfer %d, in the codes of H.273), and "
                "will be shown as sRGB; to keep them, name a video",
                *(path, source.colour.primaries, source.colour.transfer),
            )

    def _content(self, frame: np.ndarray, pixel_format: PixelFormat) -> bytes:
        """Neither library writes the file itself: Pillow can miss a short write."""
        try:
            if pixel_format.bits > 8:
                return encode_deep(frame, self._kind.name, pixel_format)
            buffer = io.BytesIO()
            image = Image.fromarray(np.rint(frame * 255).astype(np.uint8))
            image.save(buffer, self._kind.name.upper(), **self._kind.save_options)
            return buffer.getvalue()
        except (ValueError, av.FFmpegError) as error:
            raise OutputError(f"cannot write {self._path}: {error}; name a .png") from error
