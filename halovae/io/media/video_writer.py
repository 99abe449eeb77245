"""Writing video files, through PyAV."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import NamedTuple, cast

import av
import numpy as np

from halovae._util.files import atomic_file
from halovae.errors import InputError, OutputError
from halovae.io.media.colour import to_bt709
from halovae.io.media.containers import file_url


class Encoder(NamedTuple):
    codec: str
    options: dict[str, str]


_H264 = Encoder("libx264", {"crf": "12"})  # at 16, the mean colour of a small frame can drift by a quarter of a level
_VP9 = Encoder("libvpx-vp9", {"crf": "16", "cpu-used": "4", "row-mt": "1"})
VIDEO_ENCODERS = {".mp4": _H264, ".mov": _H264, ".mkv": _H264, ".webm": _VP9}

_BT709_TAGS = {
    "colorspace": "bt709",
    "color_primaries": "bt709",
    "color_trc": "bt709",
    "color_range": "tv",
    "chroma_sample_location": "left",
}


def write_video(path: Path, frames: Iterator[np.ndarray], rate: Fraction) -> int:
    """Writes one or more frames, and returns their count."""
    if rate <= 0:
        raise InputError(f"cannot write {path}: the frame rate is {rate}; pass a positive one")
    rate = rate.limit_denominator(100_000)  # FFmpeg's fractions have 32 bits
    encoder = VIDEO_ENCODERS[path.suffix.lower()]
    with atomic_file(path) as partial:
        partial.touch()  # so that a bad destination fails now: FFmpeg creates the file only with the first packet
        first_frame = next(frames)
        height, width, _ = first_frame.shape
        has_even_sides = height % 2 == 0 and width % 2 == 0
        pixel_format = "yuv420p" if has_even_sides else "yuv444p"
        container = av.open(file_url(partial), "w")
        try:
            stream = cast(av.VideoStream, container.add_stream(encoder.codec, rate, encoder.options | _BT709_TAGS))
            stream.height = height
            stream.width = width
            stream.pix_fmt = pixel_format
            stream.thread_type = "AUTO"
            count = 0
            for rgb in chain([first_frame], frames):
                frame = to_bt709(rgb, pixel_format)
                frame.pts = count
                container.mux(stream.encode(frame))
                count += 1
            container.mux(stream.encode())  # the frames that the encoder still holds
            container.close()
        except av.FFmpegError as error:
            if isinstance(error, OSError):  # such as a full disk, which atomic_file reports
                raise
            raise OutputError(
                f"cannot write {path}: {encoder.codec} refused {width}x{height} at {rate} frames a second "
                f"({error.strerror}); name a folder (no suffix) to get PNGs"
            ) from error
        finally:
            with suppress(av.FFmpegError):  # a failure to finish the discarded file must not hide the first error
                container.close()
    return count
