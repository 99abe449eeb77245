"""Putting the sound of another file into a video. Time 0 is that file's first frame, so the two stay in sync."""

import logging
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from fractions import Fraction
from itertools import chain, groupby
from pathlib import Path
from typing import Any, cast

import av
from av.container import InputContainer, OutputContainer

from halovae.errors import InputError
from halovae.io.media.encoders import Container
from halovae.io.media.frames import unreadable
from halovae.io.media.read_video import Damage, clip_stream, decoded_frames, open_media, packets

log = logging.getLogger("halovae")

_PRE_ROLL = Fraction(1, 10)  # seconds before the first sample that a decoder may need; Opus asks for 80 ms
_NOTICEABLE_DIFFERENCE = Fraction(1, 4)  # in seconds, between the lengths of the sound and the video
_LAST_BLOCK = Fraction(1, 2)  # seconds of sound that the block in which a recording stops can hold
_USUAL_SAMPLE_RATE = 48_000
_BITS_A_SECOND_PER_CHANNEL = 128_000
_FILL_GAPS = {"async": "1", "first_pts": "0", "min_hard_comp": "0.01"}  # for FFmpeg's resampler
_LABELS = ("language", "title")

# A track's packets to copy, or its frames to encode, each with the output's time in seconds at which it ends.
_Pieces = Generator[tuple[av.Packet | av.AudioFrame, Fraction], None, None]


class Sound:
    """Every audio track of a file. A track is copied if the container takes its codec, and converted if not."""

    def __init__(self, path: Path, container: Container, allow_damaged: bool) -> None:
        self.path, self._container, self._damage = path, container, Damage(path, allow_damaged)
        with open_media(path) as source:
            if not source.streams.audio:
                raise InputError(f"{path} holds no sound; leave out --audio-from, or name a file that does")
            if any(stream.codec_context is None for stream in source.streams.audio):
                raise InputError(f"cannot read {path}: PyAV has no decoder for its sound; convert it to WAV")
            self._codecs = {stream.index: stream.codec.canonical_name for stream in source.streams.audio}
            self._start = _start_time(path, source)

    def warn_of_conversions(self) -> None:
        encoder = self._container.sound_encoder
        converted = sorted(set(self._codecs.values()) - self._container.copied_sound)
        if converted and not av.Codec(encoder, "w").lossless:
            log.warning(
                "the %s sound of %s is compressed with %s for this kind of file; a .mov or a .mkv keeps all of it",
                *(" and ".join(converted), self.path, encoder),
            )

    def add_to(self, output: OutputContainer) -> "list[Track]":
        tracks = []
        with open_media(self.path) as source:
            for stream in source.streams.audio:
                is_copied = self._codecs[stream.index] in self._container.copied_sound
                target = output.add_stream_from_template(stream) if is_copied else self._add_encoder(output, stream)
                target.metadata.update({key: text for key, text in stream.metadata.items() if key in _LABELS})
                tracks.append(Track(output, target, self._pieces(stream.index, is_copied, target), is_copied))
        return tracks

    def mux_with(self, output: OutputContainer, video: Iterator[av.Packet]) -> None:
        """Writes the video's packets, and the sound beside them. It ends where the video ends."""
        tracks, video_seconds = self.add_to(output), Fraction(0)
        with ExitStack() as stack:
            for track in tracks:
                stack.callback(track.pieces.close)
            for packet in video:
                assert packet.pts is not None
                video_seconds = max(video_seconds, (packet.pts + (packet.duration or 0)) * packet.time_base)
                output.mux(packet)
                for track in tracks:  # the muxer holds frames in memory until it has the sound that goes with them
                    track.write_until(video_seconds)
            sound_seconds = max(track.finish(video_seconds) for track in tracks)
        if abs(sound_seconds - video_seconds) > _NOTICEABLE_DIFFERENCE:
            log.warning(
                "the sound of %s lasts %.2f s and the video %.2f s; check that it is this clip's, and check --fps",
                *(self.path, sound_seconds, video_seconds),
            )

    def _add_encoder(self, output: OutputContainer, source: av.AudioStream) -> av.AudioStream:
        rates = av.Codec(self._container.sound_encoder, "w").audio_rates
        rate = source.sample_rate if not rates or source.sample_rate in rates else _USUAL_SAMPLE_RATE
        target = cast(av.AudioStream, output.add_stream(self._container.sound_encoder, rate))
        target.layout = f"{source.channels}c"  # the usual layout of so many channels
        target.bit_rate = _BITS_A_SECOND_PER_CHANNEL * source.channels
        return target

    def _pieces(self, index: int, is_copied: bool, target: av.AudioStream) -> _Pieces:
        with open_media(self.path) as source:
            stream = cast(av.AudioStream, source.streams[index])
            whole = self._whole_blocks(source, stream, is_copied)
            yield from _copied(whole, self._start) if is_copied else _converted(whole, self._start, target)

    def _whole_blocks(self, source: InputContainer, stream: av.AudioStream, is_copied: bool) -> Iterator[Any]:
        """Yields the packets to copy, or else their frames. A recording may start and stop inside a block."""
        time, damaged_at, has_started = Fraction(0), None, False
        for packet in packets(source, stream, self._damage):
            time = time if packet.pts is None else packet.pts * packet.time_base
            if damaged_at is not None and time > damaged_at + _LAST_BLOCK:
                self._damage.report(f"its sound is damaged at {float(damaged_at - self._start):.2f} seconds")
            try:
                blocks = [packet] if is_copied else stream.decode(packet)
            except av.FFmpegError:
                packet.is_corrupt = True
            if not packet.is_corrupt:
                has_started = True
                yield from blocks
            elif has_started and damaged_at is None:
                damaged_at = time
        if not has_started:
            raise unreadable(self.path, "its sound is damaged or cut short")
        if not is_copied:
            yield from stream.decode(None)


class Track:
    """One track of an output. It is written a little at a time, beside the frames."""

    def __init__(self, output: OutputContainer, stream: av.AudioStream, pieces: _Pieces, is_copied: bool) -> None:
        self._output, self._stream, self.pieces, self._is_copied = output, stream, pieces, is_copied
        self._end = Fraction(0)  # of what has been written

    def write_until(self, seconds: Fraction) -> None:
        while self._end < seconds and (piece := next(self.pieces, None)) is not None:
            content, self._end = piece
            if isinstance(content, av.Packet):
                content.stream = self._stream
                self._output.mux(content)
            else:
                self._output.mux(self._stream.encode(content))

    def finish(self, seconds: Fraction) -> Fraction:
        """Returns the length of the whole track, of which only `seconds` are written."""
        self.write_until(seconds)
        if not self._is_copied:
            self._output.mux(self._stream.encode())
        return max((end for _, end in self.pieces), default=self._end)


def _start_time(path: Path, source: InputContainer) -> Fraction:
    """Returns the time of the file's first frame, or of its first sound if it has no video."""
    video = clip_stream(path, source)
    if video is not None and video.codec_context is not None:
        first = next(decoded_frames(source, video, Damage(path, is_allowed=True)), None)
        if first is not None and first.best_effort_timestamp is not None and video.time_base is not None:
            return first.best_effort_timestamp * video.time_base
    return Fraction(source.start_time or 0, av.time_base)


def _copied(source: Iterator[av.Packet], start: Fraction) -> _Pieces:
    """Yields the packets, without those that overlap the ones before them, as where two recordings are joined."""
    latest = None
    for packet in source:
        if packet.pts is not None and (latest is None or packet.pts > latest):
            latest = packet.pts
            packet.pts = packet.dts = packet.pts - round(start / packet.time_base)
            end = (packet.pts + (packet.duration or 0)) * packet.time_base
            if end > -_PRE_ROLL:
                yield packet, end


def _converted(frames: Iterator[av.AudioFrame], start: Fraction, target: av.AudioStream) -> _Pieces:
    """Yields samples without a break from time 0: those before it are cut, and silence fills any gap."""
    rate, samples = target.sample_rate, 0
    # Only the frames tell their form: a transport stream's header can be wrong, and a broadcast can change it.
    for (own_rate, *_), alike in groupby(frames, lambda each: (each.sample_rate, each.format.name, each.layout.name)):
        origin, tick = start + Fraction(samples, rate), Fraction(1, own_rate)  # a container's tick is too coarse
        # No decoder gives planar doubles, so PyAV never takes its shortcut past the resampler.
        resampler = av.AudioResampler("dblp", target.layout, rate, options=_FILL_GAPS)
        for frame in chain(alike, [None]):
            if frame is not None and frame.pts is not None and frame.time_base is not None:
                frame.pts, frame.time_base = round((frame.pts * frame.time_base - origin) / tick), tick
            for ready in resampler.resample(frame):
                ready.pts, ready.time_base = samples, Fraction(1, rate)
                samples += ready.samples
                yield ready, Fraction(samples, rate)
