"""Opening a video file with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition

from halovae.errors import InputError

MP4_FORMAT = "mov,mp4,m4a,3gp,3g2,mj2"  # FFmpeg's name for MP4, QuickTime and their relatives
MATROSKA_FORMAT = "matroska,webm"
_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}  # FFmpeg opens a text file as a video of a terminal that prints it
_UNKNOWN_FORMAT = "not a video or a picture in a known format"


def file_url(path: Path) -> str:
    """Returns the name to give FFmpeg, which would take the start of a bare name like take:1.mkv for a protocol."""
    return f"file:{path}"


def unreadable(path: Path, problem: str) -> InputError:
    """Returns the error for a file whose remedy is a new copy."""
    return InputError(f"cannot read {path}: {problem}; copy or export it again")


@contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Yields the container and its first video stream. FFmpeg's errors, also inside the block, become `InputError`."""
    # A playlist may name only local files, and a % in the name is no pattern for a sequence of pictures.
    options = {"protocol_whitelist": "file", "pattern_type": "none"}
    try:
        container = av.open(file_url(path), container_options=options, metadata_errors="replace")
    except av.FFmpegError as error:
        # An MP4 that has lost the index at its end gives the same error as a file of another kind.
        raise unreadable(path, f"it is cut short, or {_UNKNOWN_FORMAT} ({error.strerror})") from error
    try:
        with container:
            stream = _first_video_stream(path, container)
            stream.thread_type = "AUTO"
            yield container, stream
    except av.FFmpegError as error:
        raise unreadable(path, f"it is damaged or cut short ({error.strerror})") from error


def _first_video_stream(path: Path, container: InputContainer) -> av.VideoStream:
    if container.format.name in _TEXT_FORMATS:
        raise InputError(f"cannot read {path}: it is {_UNKNOWN_FORMAT}; name a clip such as an MP4 or a PNG")
    for stream in container.streams.video:
        if stream.disposition & Disposition.attached_pic:  # cover art
            continue
        if stream.codec_context is None:
            raise InputError(f"cannot read {path}: PyAV has no decoder for its video; convert it to H.264")
        return stream
    found = "only audio" if container.streams.audio else "no video stream"
    raise InputError(f"cannot read {path}: it holds {found}; name a video or a picture")
