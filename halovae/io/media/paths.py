"""Choosing the reader or the writer for a path."""

import logging
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from halovae._util.files import system_reason
from halovae.errors import InputError, NonFiniteError, OutputError
from halovae.io.clip_format import ClipFormat, check_clip_format
from halovae.io.media.encoders import CONTAINERS
from halovae.io.media.frames import ClipInfo, WriteOptions, check_size, to_floats, with_alpha, without_alpha
from halovae.io.media.read_pictures import is_picture, read_folder, read_picture, stated_size
from halovae.io.media.read_video import read_video
from halovae.io.media.write_pictures import PICTURE_KINDS, write_folder, write_picture
from halovae.io.media.write_video import PIPE_NAME, write_pipe, write_video
from halovae.io.timing import WHOLE_CLIP, Excerpt, Timing

log = logging.getLogger("halovae")

DEFAULT_RATE = Fraction(24)
_FRAMES_OF_A_RECORDING = 1000  # a guess, for a video that states neither its frames nor its length
_NO_OPTIONS = WriteOptions()


def read_clip(
    path: Path,
    alpha: bool = False,
    allow_damaged: bool = False,
    excerpt: Excerpt = WHOLE_CLIP,
    keep_bytes: bool = False,
) -> tuple[ClipInfo, Iterator[np.ndarray]]:
    """Opens a video, a picture or a folder of numbered pictures.

    Frames are decoded on demand: upright float32 in [0, 1], as (H, W, 3) RGB or, with `alpha`, (H, W, 4) RGBA. Damage
    that only decoding reveals raises `InputError` from the iterator. With `keep_bytes`, a picture of 8 bits comes as
    uint8, which is faster.
    """
    info, frames = _read_as_stored(path, allow_damaged, excerpt)
    if info.frames is not None:
        info.frames = excerpt.length(info.frames, info.rate)
    frames = _in_unit_range(path, frames)
    if not keep_bytes:
        frames = map(to_floats, frames)
    if alpha:
        return info, with_alpha(frames)
    return info, without_alpha(frames, f"{path} has an alpha channel, which is ignored; the VAE takes RGB")


def glance(path: Path, allow_damaged: bool, excerpt: Excerpt) -> tuple[int, int, int]:
    """Returns the frames that a file seems to have, and its height and width. It decodes one frame at the most."""
    if (size := stated_size(path)) is not None:
        return 1, *size
    info, _ = _read_as_stored(path, allow_damaged, excerpt)
    frames = info.frames or round(info.seconds * (info.rate or 0)) or _FRAMES_OF_A_RECORDING
    return excerpt.length(frames, info.rate), info.height, info.width


def _read_as_stored(path: Path, allow_damaged: bool, excerpt: Excerpt) -> tuple[ClipInfo, Iterator[np.ndarray]]:
    try:
        if path.is_dir():
            return read_folder(path, excerpt)
        size = path.stat().st_size  # raises if there is no such file
        if not path.is_file():
            raise InputError(f"cannot read {path}: it is a pipe or a device; save the clip to a file first")
        if size == 0:
            raise InputError(f"cannot read {path}: the file is empty; copy or export it again")
        read = read_picture if is_picture(path) else read_video
        return read(path, allow_damaged, excerpt)
    except OSError as error:
        raise InputError(f"cannot read {path}: {system_reason(error)}") from error


def _in_unit_range(path: Path, frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Clamps the frames, and says after the last how much that changed. Only a file of floats can need it."""
    pixels, clamped, lowest, highest = 0, 0, 0.0, 1.0
    for frame in frames:
        pixels += frame[..., 0].size
        if frame.dtype != np.uint8 and not 0 <= frame.min() <= frame.max() <= 1:
            clamped += int((frame != frame.clip(0, 1)).any(axis=-1).sum())  # NaN counts too
            frame = np.nan_to_num(frame, posinf=np.inf, neginf=-np.inf)
            lowest, highest = min(lowest, frame.min()), max(highest, frame.max())
            frame = frame.clip(0, 1)
        yield frame
    if clamped:
        log.warning(
            "%.3g%% of the pixels of %s lay outside the VAE's range of 0 to 1, and were clamped; the values reach "
            "from %.3g to %.3g. To keep them, convert the clip to a log or PQ encoding first",
            *(100 * clamped / pixels, path, lowest, highest),
        )


def write_clip(
    path: Path | None,
    frames: Iterable[np.ndarray],
    rate: Fraction | None,
    source: ClipFormat | None = None,
    options: WriteOptions = _NO_OPTIONS,
    timestamps: np.ndarray | None = None,
) -> None:
    """Writes float32 RGB or RGBA frames, clamped to [0, 1].

    The suffix names the format; without a path it is y4m on standard output. The depth and the display follow
    `source`, and the frames' times `timestamps` or else `rate`. The destination and the options are checked before the
    first frame is asked for, and a file changes only once the last frame is written.
    """
    source = source or ClipFormat()
    check_clip_format(source)
    name = PIPE_NAME if path is None else str(path)
    short_rate = DEFAULT_RATE if rate is None else rate.limit_denominator(100_000)
    if not 0 < short_rate.numerator < 2**31:  # FFmpeg's fractions have 32 bits
        raise InputError(f"cannot write {name}: the frame rate is {rate}; pass a positive one, such as --fps 24")
    frames, timing = _checked_frames(name, frames), Timing(short_rate, timestamps)
    if path is None:
        write_pipe(frames, timing, source, options)
    elif path.suffix.lower() in CONTAINERS:
        write_video(path, frames, timing, source, options)
    elif path.suffix.lower() in PICTURE_KINDS:
        write_picture(path, frames, timing, source, options)
    elif not path.suffix:
        write_folder(path, frames, timing, source, options)
    else:
        raise OutputError(
            f"cannot write {path}: unknown suffix {path.suffix}; use {', '.join(CONTAINERS)} for a video, "
            f"{', '.join(PICTURE_KINDS)} for a picture or an animation, or no suffix for a folder of pictures"
        )


def _checked_frames(name: str, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields the frames as float32 in [0, 1]. There must be at least one, and all must be finite and of one size."""
    number = 0
    for number, frame in enumerate(frames, 1):
        subject = f"cannot write {name}: frame {number}"
        if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.size == 0 or frame.dtype.kind != "f":
            raise InputError(
                f"{subject} is {frame.dtype} {frame.shape}; pass float32 (height, width, 3 or 4) in [0, 1]"
            )
        if not np.isfinite(frame).all():
            raise NonFiniteError(f"{subject} holds NaN or infinity; check the input, or run at a higher precision")
        if number == 1:
            height, width, _ = frame.shape
        check_size(frame, height, width, subject)
        yield frame.astype(np.float32, copy=False).clip(0, 1)
    if number == 0:
        raise InputError(f"cannot write {name}: there are no frames; pass at least one")
