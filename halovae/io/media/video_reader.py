"""Video files, through PyAV."""

import logging
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition
from av.video.reformatter import VideoReformatter

from halovae._util.files import atomic_file
from halovae.errors import InputError, OutputError
from halovae.io.media import colour
from halovae.io.media.frames import ClipInfo, check_size
from halovae.io.media.truncation import promised_size

log = logging.getLogger("halovae")

H264 = "libx264", {"crf": "12"}  # at 16, the mean colour of a small frame can drift by a quarter of a level
VP9 = "libvpx-vp9", {"crf": "16", "cpu-used": "4", "row-mt": "1"}
ENCODERS = {".mp4": H264, ".mov": H264, ".mkv": H264, ".webm": VP9}
BT709_TAGS = {
    "colorspace": "bt709",
    "color_primaries": "bt709",
    "color_trc": "bt709",
    "color_range": "tv",
    "chroma_sample_location": "left",
}
HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}  # FFmpeg would draw such a file as a terminal does
NOMINAL_RATE_FORMATS = {"matroska,webm", "flv", "asf"}  # their header's rate says nothing of the timestamps


def read_video(path: Path) -> tuple[ClipInfo, Iterator[np.ndarray]]:
    size, promised = path.stat().st_size, promised_size(path)
    if size < promised:
        raise InputError(f"cannot read {path}: it is cut short, at {size} of {promised} bytes; copy or export it again")
    with _opened(path) as (container, stream):
        first = next(_decoded(path, container, stream), None)
        if first is None:
            raise InputError(f"cannot read {path}: its video stream has no frames; copy or export it again")
        _warn_of_losses(path, stream, first)
    with _opened(path) as (container, stream):
        rate, count = _rate(container, stream), stream.frames or None
    axes, down, across = _orientation(first)
    height, width = ((first.height, first.width)[axis] for axis in axes)

    def frames() -> Iterator[np.ndarray]:
        reformatter = VideoReformatter()
        with _opened(path) as (container, stream):
            for number, frame in enumerate(_decoded(path, container, stream), 1):
                upright = colour.to_rgb(frame, reformatter).transpose(*axes, 2)[::down, ::across]
                yield check_size(np.ascontiguousarray(upright), height, width, f"cannot read {path}: frame {number}")

    return ClipInfo(height, width, rate, count), frames()


def write_video(path: Path, frames: Iterator[np.ndarray], rate: Fraction) -> int:
    if rate <= 0:
        raise InputError(f"cannot write {path}: the frame rate is {rate}; pass a positive one")
    rate = rate.limit_denominator(100_000)  # FFmpeg's fractions have 32 bits
    codec, options = ENCODERS[path.suffix.lower()]
    with atomic_file(path) as partial:
        partial.touch()  # FFmpeg would not create it before the first packet
        first = next(frames)
        height, width, _ = first.shape
        pixel_format = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        container = av.open(_url(partial), "w")
        try:
            stream = cast(av.VideoStream, container.add_stream(codec, rate, options | BT709_TAGS))
            stream.height, stream.width, stream.pix_fmt = height, width, pixel_format
            stream.thread_type = "AUTO"
            for index, rgb in enumerate(chain([first], frames)):
                frame = colour.to_bt709(rgb, pixel_format)
                frame.pts = index
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
            container.close()
        except av.FFmpegError as error:
            if isinstance(error, OSError):
                raise
            raise OutputError(
                f"cannot write {path}: {codec} refused {width}x{height} at {rate} frames a second "
                f"({error.strerror}); name a folder (no suffix) to get PNGs"
            ) from error
        finally:
            with suppress(av.FFmpegError):  # a failure to finish the discarded file must not hide the first error
                container.close()
    return index + 1


def _url(path: Path) -> str:
    """Without the prefix, FFmpeg takes whatever precedes a colon for a protocol."""
    return f"file:{path}"


@contextmanager
def _opened(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    options = {"protocol_whitelist": "file", "pattern_type": "none"}
    problem = "it is not a video or a picture in a known format"
    try:
        with av.open(_url(path), container_options=options, metadata_errors="replace") as container:
            if container.format.name in TEXT_FORMATS:
                raise InputError(f"cannot read {path}: {problem}; name a clip such as an MP4 or a PNG")
            streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
            if not streams:
                found = "only audio" if container.streams.audio else "no video stream"
                raise InputError(f"cannot read {path}: it holds {found}; name a video or a picture")
            if streams[0].codec_context is None:
                raise InputError(f"cannot read {path}: PyAV has no decoder for its video; convert it to H.264")
            streams[0].thread_type = "AUTO"
            problem = "it is damaged or cut short"
            yield container, streams[0]
    except av.FFmpegError as error:
        raise InputError(f"cannot read {path}: {problem} ({error.strerror}); copy or export it again") from error


def _decoded(path: Path, container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    for packet in container.demux(stream):
        frames = stream.decode(packet)
        if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
            raise InputError(f"cannot read {path}: it is damaged or cut short; copy or export it again")
        for frame in frames:
            if not colour.is_rgb(frame) and colour.matrix_code(frame) not in colour.LUMA_WEIGHTS:
                raise InputError(
                    f"cannot read {path}: its colour matrix (code {frame.colorspace}) is not BT.601, BT.709 or "
                    "BT.2020; convert it to BT.709"
                )
            yield frame


def _warn_of_losses(path: Path, stream: av.VideoStream, frame: av.VideoFrame) -> None:
    if transfer := HDR_TRANSFERS.get(frame.color_trc):
        log.warning("%s is HDR (%s) and will look washed out; tone-map it to SDR first", path, transfer)
    beside = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())  # in WebM
    if beside or any(component.is_alpha for component in frame.format.components):
        log.warning("%s has an alpha channel, which is dropped", path)
    if (aspect := stream.sample_aspect_ratio) and aspect != 1:
        log.warning("%s has pixels of aspect %s, which are read as square; scale it first", path, aspect)


def _orientation(frame: av.VideoFrame) -> tuple[tuple[int, int], int, int]:
    """The order of the axes, then the step down the rows and across the columns, that turn the frame upright."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return (0, 1), 1, 1
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # shows (x, y) at (ax + cy, bx + dy)
    axes, down, across = ((1, 0), b, c) if abs(b) > abs(a) else ((0, 1), d, a)
    return axes, -1 if down < 0 else 1, -1 if across < 0 else 1


def _rate(container: InputContainer, stream: av.VideoStream) -> Fraction | None:
    """The average rate. It may consume the packets."""
    bare = cast(int, Flags.no_timestamps.value)  # the stub mistypes the value
    if container.format.flags & bare:  # FFmpeg assumes 25 for a stream without a container
        return stream.codec_context.framerate or stream.guessed_rate
    rate = stream.average_rate or stream.codec_context.framerate or stream.guessed_rate
    if container.format.name not in NOMINAL_RATE_FORMATS or not rate or not stream.time_base:
        return rate
    # FFmpeg reads Matroska's rate as a fraction with terms up to 30000, which turns 60000/1001 into 19001/317.
    ntsc = Fraction(1000 * math.ceil(rate), 1001)
    if (1 / ntsc).limit_denominator(30000) == 1 / rate:
        rate = ntsc
    count, start, end = 0, 0, 0
    for pts in (packet.pts for packet in container.demux(stream) if packet.pts is not None):
        start, end = (min(start, pts), max(end, pts)) if count else (pts, pts)
        count += 1
    seconds = (end - start) * stream.time_base
    if not seconds or abs(seconds - (count - 1) / rate) <= 2 * stream.time_base:  # both ends were rounded
        return rate
    return ((count - 1) / seconds).limit_denominator(1001)
