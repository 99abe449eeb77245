"""Reading video files, through PyAV."""

import logging
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags
from av.video.reformatter import VideoReformatter

from halovae.errors import InputError
from halovae.io.media.colour import has_known_matrix, to_rgb
from halovae.io.media.containers import MATROSKA_FORMAT, open_video, unreadable
from halovae.io.media.frames import ClipInfo, check_size
from halovae.io.media.truncation import check_not_cut_short

log = logging.getLogger("halovae")

_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}  # by their codes in ITU-T H.273
_NOMINAL_RATE_FORMATS = {MATROSKA_FORMAT, "flv", "asf"}  # the rate in their header need not match their timestamps


@dataclass(frozen=True)
class _Orientation:
    """The steps that turn a stored frame upright, in the order in which they are taken."""

    transpose: bool = False
    flip_vertically: bool = False
    flip_horizontally: bool = False

    def apply(self, frame: np.ndarray) -> np.ndarray:
        if self.transpose:
            frame = frame.swapaxes(0, 1)
        if self.flip_vertically:
            frame = frame[::-1]
        if self.flip_horizontally:
            frame = frame[:, ::-1]
        return np.ascontiguousarray(frame)


def read_video(path: Path) -> tuple[ClipInfo, Iterator[np.ndarray]]:
    # Each step opens the file anew, because each consumes packets and not every format can seek back.
    check_not_cut_short(path)
    with open_video(path) as (container, stream):
        first_frame = next(_decode(path, container, stream), None)
        if first_frame is None:
            raise unreadable(path, "its video stream has no frames")
        _warn_of_losses(path, stream, first_frame)
    with open_video(path) as (container, stream):
        rate = _average_rate(container, stream)
        frame_count = stream.frames if stream.frames > 0 else None

    orientation = _orientation(first_frame)
    height, width = first_frame.height, first_frame.width
    if orientation.transpose:
        height, width = width, height
    info = ClipInfo(height, width, rate, frame_count)
    return info, _upright_frames(path, info, orientation)


def _upright_frames(path: Path, info: ClipInfo, orientation: _Orientation) -> Iterator[np.ndarray]:
    reformatter = VideoReformatter()
    with open_video(path) as (container, stream):
        for number, stored in enumerate(_decode(path, container, stream), 1):
            frame = orientation.apply(to_rgb(stored, reformatter))
            check_size(frame, info.height, info.width, f"cannot read {path}: frame {number}")
            yield frame


def _decode(path: Path, container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    for packet in container.demux(stream):
        frames = stream.decode(packet)
        if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
            raise unreadable(path, "it is damaged or cut short")
        for frame in frames:
            if not has_known_matrix(frame):
                raise InputError(
                    f"cannot read {path}: its colour matrix (code {frame.colorspace}) is not BT.601, BT.709 or "
                    "BT.2020; convert it to BT.709"
                )
            yield frame


def _warn_of_losses(path: Path, stream: av.VideoStream, frame: av.VideoFrame) -> None:
    if frame.color_trc in _HDR_TRANSFERS:
        transfer = _HDR_TRANSFERS[frame.color_trc]
        log.warning("%s is HDR (%s) and will look washed out; tone-map it to SDR first", path, transfer)

    has_alpha_plane = any(component.is_alpha for component in frame.format.components)
    # WebM keeps alpha apart from the frames, and says so in a tag.
    has_alpha_tag = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if has_alpha_plane or has_alpha_tag:
        log.warning("%s has an alpha channel, which is dropped", path)

    aspect = stream.sample_aspect_ratio
    if aspect and aspect != 1:
        log.warning("%s has pixels of aspect %s, which are read as square; scale it first", path, aspect)


def _orientation(frame: av.VideoFrame) -> _Orientation:
    """Returns the quarter turn or mirroring that is nearest to the frame's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _Orientation()
    # The 3x3 matrix starts a, b, _, c, d. It shows the stored pixel (x, y) at (ax + cy, bx + dy).
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if abs(b) > abs(a):
        return _Orientation(transpose=True, flip_vertically=b < 0, flip_horizontally=c < 0)
    return _Orientation(transpose=False, flip_vertically=d < 0, flip_horizontally=a < 0)


def _average_rate(container: InputContainer, stream: av.VideoStream) -> Fraction | None:
    """Returns the average number of frames a second. It may consume the container's packets."""
    stated_rate = _stated_rate(container, stream)
    if container.format.name not in _NOMINAL_RATE_FORMATS or stated_rate is None or not stream.time_base:
        return stated_rate

    timestamps = [packet.pts for packet in container.demux(stream) if packet.pts is not None]
    if len(set(timestamps)) < 2:
        return stated_rate
    intervals = len(timestamps) - 1
    seconds = (max(timestamps) - min(timestamps)) * stream.time_base
    rounding = 2 * stream.time_base  # the first timestamp and the last were each rounded to a tick
    if abs(seconds - intervals / stated_rate) <= rounding:
        return stated_rate
    return (intervals / seconds).limit_denominator(1001)


def _stated_rate(container: InputContainer, stream: av.VideoStream) -> Fraction | None:
    """Returns the container's rate, or else the codec's, or else FFmpeg's guess."""
    no_timestamps = cast(int, Flags.no_timestamps.value)  # PyAV's stub has the wrong type for the value
    is_bare_stream = container.format.flags & no_timestamps
    if stream.average_rate and not is_bare_stream:  # FFmpeg says 25 for any stream that has no container
        return stream.average_rate
    if stream.codec_context.framerate:
        return stream.codec_context.framerate
    return stream.guessed_rate
