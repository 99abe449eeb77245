"""Choose the reader or the writer for a path."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from halovae.errors import InputError, NonFiniteError, OutputError
from halovae.io.media import picture_reader as pictures
from halovae.io.media import video_reader as video
from halovae.io.media.frames import ClipInfo, check_size

DEFAULT_RATE = Fraction(24)


def read_clip(path: Path) -> tuple[ClipInfo, Iterator[np.ndarray]]:
    """Open a video, a picture or a folder of numbered pictures.

    Frames are decoded on demand: upright float32 (H, W, 3) RGB in [0, 1]. Damage that only decoding reveals raises
    `InputError` from the iterator.
    """
    try:
        if path.is_dir():
            return pictures.read_folder(path)
        size = path.stat().st_size
        if not path.is_file():
            raise InputError(f"cannot read {path}: it is a pipe or a device; save the clip to a file first")
        if size == 0:
            raise InputError(f"cannot read {path}: the file is empty; copy or export it again")
        return pictures.read_picture(path) if pictures.is_picture(path) else video.read_video(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def write_clip(path: Path, frames: Iterable[np.ndarray], rate: Fraction | None) -> int:
    """Write float32 (H, W, 3) RGB frames, clamped to [0, 1], in the format that the suffix names; return their count.

    The destination is checked before the first frame is pulled, and changes only once the last one is written.
    """
    suffix = path.suffix.lower()
    checked = _checked(path, frames)
    try:
        if suffix in video.ENCODERS:
            return video.write_video(path, checked, DEFAULT_RATE if rate is None else rate)
        if suffix in pictures.ENCODERS:
            return pictures.write_picture(path, checked)
        if not suffix:
            return pictures.write_folder(path, checked)
        raise OutputError(
            f"cannot write {path}: unknown suffix {path.suffix}; use {', '.join(video.ENCODERS)} for a video, "
            f"{', '.join(pictures.ENCODERS)} for one picture, or no suffix for a folder of pictures"
        )
    except _SourceError as carrier:
        error = carrier.error
    raise error  # outside the handler, so that it keeps its own context


class _SourceError(Exception):
    """Carries an error of the caller's iterator past the writers, which would blame an OSError on the destination."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _pulled(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    try:
        yield from frames
    except Exception as error:
        raise _SourceError(error) from None


def _checked(path: Path, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """At least one frame, all of one size and in [0, 1]."""
    size = None
    for number, frame in enumerate(_pulled(frames), 1):
        name = f"cannot write {path}: frame {number}"
        if frame.ndim != 3 or frame.shape[2] != 3 or frame.size == 0 or frame.dtype.kind != "f":
            raise InputError(f"{name} is {frame.dtype} {frame.shape}; pass float32 (height, width, 3) in [0, 1]")
        if not np.isfinite(frame).all():
            raise NonFiniteError(f"{name} holds NaN or infinity; check the input, or run at a higher precision")
        size = size or (frame.shape[0], frame.shape[1])
        yield check_size(frame, *size, name).astype(np.float32, copy=False).clip(0, 1)
    if size is None:
        raise InputError(f"cannot write {path}: there are no frames; pass at least one")
