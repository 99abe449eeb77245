"""What the readers and the writers share: a clip's description, a user's options, and its frames' size and alpha."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from halovae.errors import InputError
from halovae.io.clip_format import ClipFormat

log = logging.getLogger("halovae")


@dataclass
class ClipInfo:
    """A clip is read once, so `rate`, `format` and `timestamps` are final only after its last frame."""

    height: int
    width: int
    rate: Fraction | None  # frames per second; None for pictures that have no times
    frames: int | None  # the count that the file states, if any; it can be wrong
    format: ClipFormat = field(default_factory=ClipFormat)
    timestamps: np.ndarray | None = None  # None for an even clip
    seconds: float = 0.0  # the whole file's, if it is a video that states them


@dataclass(frozen=True)
class WriteOptions:
    """What a user can choose about an output. None leaves it to the output's suffix and the source."""

    codec: str | None = None  # --codec
    pixel_format: str | None = None  # --pix-fmt
    crf: float | None = None  # --crf
    audio_from: Path | None = None  # --audio-from
    allow_damaged: bool = False  # --allow-damaged, for that sound
    replaces_frames: bool = False  # a folder may hold the frames that an earlier such call wrote


def unreadable(path: Path | str, problem: str) -> InputError:
    """Returns the error for a file whose remedy is a new copy."""
    return InputError(f"cannot read {path}: {problem}; copy or export it again")


def check_size(frame: np.ndarray, height: int, width: int, subject: str) -> None:
    """Raises an error that starts with `subject` unless the frame is of the given size."""
    frame_height, frame_width = frame.shape[:2]
    if (frame_height, frame_width) != (height, width):
        raise InputError(
            f"{subject} is {frame_height}x{frame_width}, but the clip began at {height}x{width} (height x width); "
            "scale all frames to one size"
        )


def has_alpha(frame: np.ndarray) -> bool:
    return frame.shape[2] == 4


def with_alpha(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields RGBA frames. Those that had no alpha are opaque."""
    for frame in frames:
        yield frame if has_alpha(frame) else np.dstack([frame, np.full_like(frame[..., 0], _white(frame))])


def without_alpha(frames: Iterable[np.ndarray], warning: str) -> Iterator[np.ndarray]:
    """Yields RGB frames, and logs the warning at the first frame that is not opaque."""
    has_warned = False
    for frame in frames:
        if not has_warned and has_alpha(frame) and frame[..., 3].min() < _white(frame):
            log.warning("%s", warning)
            has_warned = True
        yield np.ascontiguousarray(frame[..., :3])


def _white(frame: np.ndarray) -> int:
    return 255 if frame.dtype == np.uint8 else 1


def to_bytes(frame: np.ndarray) -> np.ndarray:
    return frame if frame.dtype == np.uint8 else np.rint(frame * 255).astype(np.uint8)


def to_floats(frame: np.ndarray) -> np.ndarray:
    return frame / np.float32(255) if frame.dtype == np.uint8 else frame


def padded_packet(content: bytes) -> av.Packet:
    """Returns a packet for a decoder, which may read a little past its end. `av.Packet(content)` has no room there."""
    packet = av.Packet(len(content))
    packet.update(content)
    return packet
