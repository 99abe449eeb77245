"""Tells whether a recording stops inside its last frame, for the formats in which FFmpeg would make up the rest."""

import zlib
from collections import deque
from contextlib import suppress
from pathlib import Path

import av
from av.codec.context import Flags2

from halovae.io.media.frames import padded_packet

_JPEG_SCAN, _JPEG_END = b"\xff\xda", b"\xff\xd9"
_UNSIZED_FORMATS = {"mpegts", "mpeg", "hevc"}  # a frame in these ends where the next begins, or where the file ends
_MOST_PACKETS = 300  # x265 has a key frame in every 250
_MOST_LEADING_FRAMES = 16  # they are stored after a key frame, and refer to frames before it
_FILLER = b"\xaa"  # zeros are what FFmpeg reads anyway, and ones would end the slice as the cut does


class LastFrame:
    """Takes all packets of a stream, and then judges the last."""

    def __init__(self, path: Path, stream: av.VideoStream) -> None:
        self._path, self._stream, self._container = path, stream, stream.container.format.name
        self._is_unsized_hevc = self._container in _UNSIZED_FORMATS and stream.codec.canonical_name == "hevc"
        self._packets: deque[av.Packet] = deque(maxlen=_MOST_PACKETS if self._is_unsized_hevc else 1)

    def add(self, packet: av.Packet) -> None:
        self._packets.append(packet)

    def is_cut(self) -> bool:
        last = self._packets[-1]
        if self._container == "jpeg_pipe":
            return _JPEG_END not in bytes(last).rpartition(_JPEG_SCAN)[2]
        if self._container == "dv":  # a cut packet has the full size too
            return (last.pos or 0) + last.size > self._path.stat().st_size
        return self._is_unsized_hevc and self._depends_on_what_follows()

    def _depends_on_what_follows(self) -> bool:
        """Decodes the frame with and without more bytes after it. A whole one gives the same pixels."""
        *earlier, last = self._packets
        keys = [index for index, packet in enumerate(earlier[:-_MOST_LEADING_FRAMES]) if packet.is_keyframe]
        references = earlier[max(keys, default=0) :]
        filler = _FILLER * (6 * self._stream.width * self._stream.height)  # enough for any size that a slice states
        return self._checksums(references, bytes(last)) != self._checksums(references, bytes(last) + filler)

    def _checksums(self, references: list[av.Packet], last: bytes) -> list[int]:
        """Returns one for each frame that the decoder gives from the last packet on."""
        decoder = av.CodecContext.create("hevc", "r")
        decoder.extradata, decoder.thread_count = self._stream.codec_context.extradata, 1
        decoder.flags2 |= Flags2.show_all.value  # even with no key frame
        for reference in references:
            with suppress(av.FFmpegError):
                decoder.decode(reference)
        frames = []
        for packet in (padded_packet(last), None):
            with suppress(av.FFmpegError):
                frames += decoder.decode(packet)
        return [zlib.crc32(frame.to_ndarray(format="yuv444p16le").tobytes()) for frame in frames]
