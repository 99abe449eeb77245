"""Noticing that a video file is cut short.

FFmpeg takes the early end of a file for the end of the clip, and each container leaves a different sign of it. The
containers that are not checked here show a cut only if it damages a frame.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import InputContainer

from halovae.io.media.containers import MATROSKA_FORMAT, MP4_FORMAT, open_video, unreadable

log = logging.getLogger("halovae")

_AVI_UNKNOWN_LENGTH = 1 << 30  # the frame count that FFmpeg puts in the header of an AVI that it writes to a pipe
_DURATION_SLACK_SECONDS = 0.1  # a whole file's duration can include an audio codec's delay, or an untimed last frame
_ffmpeg_log_lock = threading.Lock()  # the settings of FFmpeg's log belong to the whole process


def check_not_cut_short(path: Path) -> None:
    """Raises `InputError` for a file that lacks its end, or warns where a whole file could look the same."""
    with open_video(path) as (container, stream):
        if container.format.name == MP4_FORMAT:
            _check_mp4(path, container)
        elif container.format.name == MATROSKA_FORMAT:
            _check_matroska(path)
        elif container.format.name == "avi":
            _check_avi(path, container, stream)


def _check_mp4(path: Path, container: InputContainer) -> None:
    """An MP4's index gives the place of every packet, so none may lie past the end of the file."""
    needed_bytes = 0
    for stream in container.streams:
        for entry in stream.index_entries:
            needed_bytes = max(needed_bytes, entry.pos + entry.size)
    file_bytes = path.stat().st_size
    if file_bytes < needed_bytes:
        raise unreadable(path, f"it is cut short, at {file_bytes} of {needed_bytes} bytes")


def _check_matroska(path: Path) -> None:
    """FFmpeg notices the early end of a Matroska file, but only logs it."""
    # The log is on before the file is opened, since opening a short file reads all of it.
    with _ffmpeg_log() as records, open_video(path) as (container, _stream):
        duration = container.duration
        found_seconds = _end_of_last_packet(container)
    logged = "".join(message for _level, _source, message in records)
    ended_early = "File ended prematurely" in logged

    if duration is None or "Estimating duration from bitrate" in logged:
        # A header with no duration marks a live recording, which may stop inside a frame and have no better copy.
        if ended_early:
            log.warning("%s is cut short, or is a recording that was not closed; reading the frames that it has", path)
        return
    if ended_early:
        raise unreadable(path, "it is cut short")

    # FFmpeg logs nothing for a cut in a part that it skips, such as a checksum. But a stated duration can be wrong.
    stated_seconds = duration / av.time_base
    if found_seconds < stated_seconds - _DURATION_SLACK_SECONDS:
        log.warning("%s may be cut short: it ends after %.2f of its %.2f seconds", path, found_seconds, stated_seconds)


def _end_of_last_packet(container: InputContainer) -> float:
    """Reads the packets of every stream, since audio may outlast the video. Returns when the last ends, in seconds."""
    end = 0.0
    for packet in container.demux():
        if packet.pts is not None:
            ticks = packet.pts if packet.duration is None else packet.pts + packet.duration
            end = max(end, float(ticks * packet.time_base))
    return end


def _check_avi(path: Path, container: InputContainer, stream: av.VideoStream) -> None:
    """An AVI's header counts its frames, and its timestamps are frame numbers."""
    if stream.frames == _AVI_UNKNOWN_LENGTH:
        return
    # FFmpeg scales the duration down when the file is smaller than its header says.
    if stream.duration is not None and stream.duration < stream.frames:
        raise unreadable(path, "it is cut short")

    # That misses a small cut, and one past the first GiB, which is all that the size in the header covers.
    last_number, last_step = -1, 1
    for packet in container.demux(stream):
        if packet.dts is not None:
            last_step = packet.dts - last_number
            last_number = packet.dts
    # The header also counts empty frames, which repeat the one before them, and FFmpeg skips those. So the last frame
    # is taken to last as long as the one before it, and a shortfall is no proof.
    frames_found = last_number + last_step
    if frames_found < stream.frames:
        log.warning("%s may be cut short: it ends after %d of its %d frames", path, frames_found, stream.frames)


@contextmanager
def _ffmpeg_log() -> Iterator[list[tuple[int, str, str]]]:
    """Yields a list that collects the level, source and message of FFmpeg's warnings and errors on this thread."""
    with _ffmpeg_log_lock:
        level, skip_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
        av.logging.set_level(av.logging.WARNING)
        av.logging.set_skip_repeated(False)  # or the second of two cut files would log nothing
        try:
            with av.logging.Capture() as records:
                yield records
        finally:
            av.logging.set_level(level)
            av.logging.set_skip_repeated(skip_repeated)
