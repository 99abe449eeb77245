"""Writing an MP4 that can be sent, and played, while its later frames are still being made."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from itertools import chain

import av
import numpy as np

from halovae.io.clip_format import ClipFormat
from halovae.io.media.encoders import CONTAINERS
from halovae.io.media.options import WriteOptions
from halovae.io.media.video_plan import FrameShape, plan_video
from halovae.io.media.video_writer import add_video_stream, tagged_frame

_MUXER_OPTIONS = {"movflags": "empty_moov+default_base_moof+frag_every_frame", "flush_packets": "1"}
_WITHOUT_DELAY = {"tune": "zerolatency", "preset": "veryfast"}  # x264 otherwise holds back some forty frames


class _Sink:
    """A file that cannot seek."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._parts.append(data)
        return len(data)

    def take(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)


def mp4_fragments(pieces: Iterator[np.ndarray], rate: Fraction) -> Iterator[bytes]:
    """Takes frames of bytes in pieces of (T, H, W, colours), and yields H.264 in fragmented MP4. It drops alpha."""
    first = next(pieces)
    shape = FrameShape(first.shape[1], first.shape[2], has_alpha=False)
    plan = plan_video("an MP4", CONTAINERS[".mp4"], shape, ClipFormat(), WriteOptions())
    plan = replace(plan, encoder_options=plan.encoder_options | _WITHOUT_DELAY)
    sink = _Sink()
    with closing(av.open(sink, "w", "mp4", container_options=_MUXER_OPTIONS)) as output:
        stream = add_video_stream(output, plan, shape, rate)
        stream.thread_type = "SLICE"  # each thread of the other kind delays the output by a frame
        for index, frame in enumerate(chain(first, chain.from_iterable(pieces))):
            output.mux(stream.encode(tagged_frame(frame[..., :3] / np.float32(255), plan, index)))
            yield sink.take()
        output.mux(stream.encode())
    yield sink.take()
