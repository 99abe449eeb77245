"""Reads an MP4 that a stranger has sent.

A few bytes can make FFmpeg take gigabytes for an index, or work for hours. So it runs in a process of its own, which is
ended if it takes too much memory or gets nowhere. That process writes a line of JSON for each message, and a frame's
samples after its line.
"""

import logging
import math
import mmap
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple, Self, TypeAlias

import msgspec
import numpy as np
import psutil
from msgspec import Struct

from halovae._util.quantities import format_bytes
from halovae._util.signals import ignore_termination
from halovae.errors import InputError, MemoryLimitError
from halovae.io.media.display import in_profile
from halovae.io.media.frames import ClipInfo, unreadable, with_alpha
from halovae.io.media.read_pictures import starts_as_a_picture
from halovae.io.media.read_video import MP4, Damage, open_media, required_stream, upright_frames
from halovae.io.timing import WHOLE_CLIP

SAMPLE = np.dtype(np.uint16)  # of the frames that are kept
_WHITE = np.iinfo(SAMPLE).max
_FILE = Path("the body")  # in the reader's own folder; messages call it by this name
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")  # an old MOV has no ftyp
_BASE_BYTES = 256 * 2**20  # for Python, the libraries and the file's index
_BYTES_PER_PIXEL = 256  # for a codec's 16 reference frames, and a few frames of floats
_SECONDS_BETWEEN_LOOKS = 0.02


class ReaderLimits(NamedTuple):
    check_frames: Callable[[int, int, int], None]  # takes their count, height and width, and raises to stop the reading
    most_pixels: int  # of a frame; the reader's memory follows from it
    seconds: float  # for which the reader may get nowhere


class _Stated(Struct, tag=True):
    """What the file says of itself, which need not be true."""

    frames: int
    height: int
    width: int


class _Frame(Struct, tag=True):
    shape: tuple[int, int, int]


class _Refusal(Struct, tag=True):
    text: str


_Message: TypeAlias = _Stated | _Frame | _Refusal


def is_mp4(content: bytes | bytearray) -> bool:
    """Returns whether it starts as an MP4 or a MOV does. HEIC and AVIF start in the same way, and are not."""
    return content[4:8] in _FIRST_BOXES and not starts_as_a_picture(content)


def read_sent_video(content: bytearray, alpha: bool, limits: ReaderLimits) -> np.ndarray:
    """Returns upright (T, H, W, colours) of `SAMPLE`, RGBA if `alpha`. They lie in a nameless file, not in memory.

    Any ICC profile has been applied.
    """
    with tempfile.TemporaryFile(prefix="halovae-") as frames, _reader(content, alpha) as process:
        assert process.stdout is not None
        with _Watchdog(process, _BASE_BYTES + _BYTES_PER_PIXEL * limits.most_pixels, limits.seconds) as watchdog:
            shape = _copy_frames(process.stdout, frames, limits, watchdog)
            process.wait()
        if watchdog.error is not None:
            raise watchdog.error
        if process.returncode < 0:
            raise unreadable(_FILE, "it has made FFmpeg crash")
        if process.returncode != 0:
            raise RuntimeError(f"the reader of an MP4 has ended with code {process.returncode}")
        frames.flush()
        return np.frombuffer(mmap.mmap(frames.fileno(), 0, access=mmap.ACCESS_READ), SAMPLE).reshape(-1, *shape)


def as_floats(frame: np.ndarray) -> np.ndarray:
    """Returns one of those frames as float32 in [0, 1]."""
    return frame / np.float32(_WHITE)


@contextmanager
def _reader(content: bytearray, alpha: bool) -> Iterator[psutil.Popen]:
    words = [sys.executable, "-P", "-m", __name__, "rgba" if alpha else "rgb"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(str(Path(each).absolute()) for each in sys.path)}
    with tempfile.TemporaryDirectory(prefix="halovae-") as folder:
        (folder / _FILE).write_bytes(content)
        with psutil.Popen(
            words,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the server alone
        ) as process:
            try:
                yield process
            finally:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


class _Watchdog:
    """Within its block, ends a process that takes more than `most_bytes`, or shows no progress for `seconds`."""

    def __init__(self, process: psutil.Popen, most_bytes: int, seconds: float) -> None:
        self.error: Exception | None = None  # why it has ended the process
        self._process, self._most_bytes, self._seconds = process, most_bytes, seconds
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="halovae-watchdog")
        self.note_progress()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_over.set()
        self._thread.join()

    def note_progress(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def _watch(self) -> None:
        with suppress(psutil.NoSuchProcess):
            while self.error is None:
                if self._is_over.wait(_SECONDS_BETWEEN_LOOKS):
                    return
                self.error = self._problem()
            self._process.kill()

    def _problem(self) -> Exception | None:
        if self._process.memory_info().rss > self._most_bytes:
            return MemoryLimitError(f"cannot read {_FILE} within {format_bytes(self._most_bytes)} of memory")
        if time.monotonic() > self._deadline:
            return InputError(f"cannot read {_FILE}: it gave no frame in {self._seconds:g} s")
        return None


def _copy_frames(source: IO[bytes], target: IO[bytes], limits: ReaderLimits, watchdog: _Watchdog) -> tuple[int, ...]:
    """Copies the reader's frames until it ends, and returns their shape. Each is checked before it is taken."""
    count, shape = 0, (0, 0, 0)
    while (line := source.readline()).endswith(b"\n"):
        match msgspec.json.decode(line, type=_Message):
            case _Stated(frames, height, width):
                limits.check_frames(frames, height, width)
            case _Frame(shape):
                count += 1
                limits.check_frames(count, *shape[:2])
                target.write(source.read(math.prod(shape) * SAMPLE.itemsize))
            case _Refusal(text):
                raise InputError(text)
        watchdog.note_progress()
    return shape


# The reader's process


class _RefusedDamage(Damage):
    """A sender has no flag that allows damage."""

    def report(self, problem: str) -> None:
        raise unreadable(self.path, problem)


def _send(message: _Message, samples: bytes = b"") -> None:
    sys.stdout.buffer.writelines([msgspec.json.encode(message), b"\n", samples])
    sys.stdout.buffer.flush()


def _send_frames(alpha: bool) -> None:
    """It names the demuxer, so that no content is taken for a playlist. That one opens no file that a track names."""
    with open_media(_FILE, MP4) as container:
        stream = required_stream(_FILE, container)
        shown = sum(not entry.is_discard for entry in stream.index_entries)
        _send(_Stated(shown, stream.height, stream.width))
    info = ClipInfo(0, 0, None, None)
    frames = upright_frames(_RefusedDamage(_FILE, is_allowed=False), WHOLE_CLIP, MP4, info)
    for frame in with_alpha(frames) if alpha else (frame[..., :3] for frame in frames):
        profile = info.format.icc_profile  # it is known from the first frame on
        colours = frame if profile is None else in_profile(frame, profile, None)
        levels = np.rint(np.nan_to_num(colours).clip(0, 1) * _WHITE).astype(SAMPLE)
        _send(_Frame(levels.shape), levels.tobytes())


def _main() -> None:
    ignore_termination()  # a server that drains still needs the frames
    logging.disable(logging.WARNING)  # a sender's files are no news to the server's log
    try:
        _send_frames(alpha=sys.argv[1] == "rgba")
    except InputError as error:
        _send(_Refusal(str(error)))


if __name__ == "__main__":
    _main()
