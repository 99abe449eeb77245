"""Writing video files, and y4m on standard output, through PyAV."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange

from halovae._util.files import output_file, writing
from halovae.errors import InputError, OutputError
from halovae.io.clip_format import ClipFormat
from halovae.io.media.alpha import has_alpha, with_alpha, without_alpha
from halovae.io.media.colour import to_frame
from halovae.io.media.containers import file_url
from halovae.io.media.encoders import CONTAINERS, Container
from halovae.io.media.options import WriteOptions
from halovae.io.media.sound import Sound
from halovae.io.media.tags import RGB_MATRIX, tags_in_words
from halovae.io.media.video_plan import FrameShape, VideoPlan, plan_video, warn_of_losses

log = logging.getLogger("halovae")

PIPE_NAME = "standard output"

_STANDARD_OUTPUT = 1  # its file descriptor
_NEVER_REORDERED = 2  # frames; a B-frame needs one on each side
_TRIAL_SHAPE = FrameShape(256, 256, has_alpha=False)  # large enough for hardware encoders


def write_video(
    path: Path, frames: Iterator[np.ndarray], rate: Fraction, source: ClipFormat, options: WriteOptions
) -> int:
    """Writes one or more frames, and returns their count."""
    container = CONTAINERS[path.suffix.lower()]
    sound = None if options.audio_from is None else Sound(options.audio_from, container)
    video = _Video(str(path), container, _checked_rate(str(path), rate), source, options, sound)
    video.rehearse()
    with output_file(path) as partial:
        if source.has_sound and sound is None:
            log.warning("%s gets none of the clip's sound; to keep it, give --audio-from and the clip's file", path)
        return video.write(file_url(partial), frames)


def write_pipe(frames: Iterator[np.ndarray], rate: Fraction, source: ClipFormat, options: WriteOptions) -> int:
    """Writes one or more frames as y4m on standard output, and returns their count."""
    for flag, value in (("--codec", options.codec), ("--audio-from", options.audio_from)):
        if value is not None:
            raise InputError(f"cannot write {PIPE_NAME}: y4m takes no {flag}; leave it out, or name a video file")
    video = _Video(PIPE_NAME, None, _checked_rate(PIPE_NAME, rate), source, options, None)
    tags = video.plan(_TRIAL_SHAPE).tags
    if sys.stdout is None:  # its descriptor may belong to some other file by now
        raise OutputError(f"cannot write {PIPE_NAME}: it is closed; pipe it into a program, or give -o a file")
    if os.isatty(_STANDARD_OUTPUT):
        raise OutputError(f"cannot write {PIPE_NAME}: it is a terminal; pipe it into a program, or give -o a file")
    log.warning("y4m cannot carry colour tags; tell its reader that it has %s", tags_in_words(tags))
    if source.has_sound:
        log.warning("y4m cannot carry the clip's sound; give its reader the clip's file too")
    with writing(Path(PIPE_NAME)):
        try:
            return video.write(f"pipe:{_STANDARD_OUTPUT}", frames)
        except BrokenPipeError as error:
            raise OutputError(
                f"cannot write {PIPE_NAME}: the program that reads it closed the pipe before the clip's end"
            ) from error


def _checked_rate(name: str, rate: Fraction) -> Fraction:
    short_rate = rate.limit_denominator(100_000)
    if not 0 < short_rate.numerator < 2**31:  # FFmpeg's fractions have 32 bits
        raise InputError(f"cannot write {name}: the frame rate is {rate}; pass a positive one, such as --fps 24")
    return short_rate


@dataclass(frozen=True)
class _Video:
    name: str  # what messages call it
    container: Container | None  # None for y4m
    rate: Fraction
    source: ClipFormat
    options: WriteOptions
    sound: Sound | None

    def plan(self, shape: FrameShape) -> VideoPlan:
        return plan_video(self.name, self.container, shape, self.source, self.options)

    def rehearse(self) -> None:
        """Writes a header to memory. Only that shows whether an encoder starts here, and the container takes it."""
        plan = self.plan(_TRIAL_SHAPE)
        self._rehearse_video(plan)
        if self.sound is not None:
            try:
                with self._open(io.BytesIO()) as output, closing(self.sound.add_to(output)):
                    output.start_encoding()
            except av.FFmpegError as error:
                raise InputError(
                    f"cannot write {self.name}: it does not take the sound of {self.sound.path} ({error.strerror}); "
                    "name a .mov or a .mkv, or mix the sound down to stereo"
                ) from error
            self.sound.warn_of_conversions()

    def write(self, url: str, frames: Iterator[np.ndarray]) -> int:
        first = next(frames)
        frames = chain([first], frames)
        shape = FrameShape(first.shape[0], first.shape[1], has_alpha(first))
        plan = self.plan(shape)
        warn_of_losses(self.name, plan, self.source)
        if plan.pixel_format.has_alpha:
            frames = with_alpha(frames)
        else:
            remedy = "write a .mov, a .mkv or a .webm without --codec, --pix-fmt and --crf"
            frames = without_alpha(frames, f"{self.name} gets no alpha channel; to keep it, {remedy}")
        try:
            with self._open(url) as output:
                count = self._encode(output, plan, shape, frames)
                output.close()
        except av.FFmpegError as error:
            if isinstance(error, OSError):  # such as a full disk, which the caller reports
                raise
            raise self._refused(plan, shape, error) from error
        return count

    def _rehearse_video(self, plan: VideoPlan) -> None:
        try:
            with self._open(io.BytesIO()) as output:
                add_video_stream(output, plan, _TRIAL_SHAPE, self.rate)
                output.start_encoding()
        except (ValueError, av.FFmpegError) as error:
            reason = error.strerror if isinstance(error, av.FFmpegError) else error
            raise InputError(
                f"cannot write {self.name}: {plan.encoder.name} cannot put {plan.pixel_format.name} at {self.rate} "
                f"frames a second in this kind of file ({reason}); choose another --codec, --pix-fmt or suffix"
            ) from error

    def _encode(self, output: OutputContainer, plan: VideoPlan, shape: FrameShape, frames: Iterator[np.ndarray]) -> int:
        stream = add_video_stream(output, plan, shape, self.rate)
        tracks = None if self.sound is None else self.sound.add_to(output)
        try:
            count = 0
            for pixels in frames:
                output.mux(stream.encode(tagged_frame(pixels, plan, count)))
                count += 1
                if tracks is not None:
                    # The muxer holds sound in memory until the encoder has given out the frames that go with it.
                    tracks.write_until(count / self.rate)
            for packet in stream.encode():  # the frames that the encoder still holds
                if count <= _NEVER_REORDERED:
                    packet.dts = packet.pts  # x265 gives so short a clip decoding times from uninitialised memory
                output.mux(packet)
            if tracks is not None:
                tracks.finish(count / self.rate)
        finally:
            if tracks is not None:
                tracks.close()
        return count

    @contextmanager
    def _open(self, destination: str | io.BytesIO) -> Iterator[OutputContainer]:
        if self.container is None:  # FFmpeg counts y4m of more than 8 bits as unofficial
            output = av.open(destination, "w", "yuv4mpegpipe", container_options={"strict": "unofficial"})
        else:
            output = av.open(destination, "w", self.container.muxer)
        try:
            yield output
        finally:
            with suppress(av.FFmpegError):  # a failure to finish a discarded file must not hide the first error
                output.close()

    def _refused(self, plan: VideoPlan, shape: FrameShape, error: av.FFmpegError) -> OutputError:
        remedy = "choose another --codec, or name a folder (no suffix) to get PNGs"
        if not plan.pixel_format.fits(shape.height, shape.width):
            remedy = f"for an odd side, give a 4:4:4 --pix-fmt, {remedy}"
        return OutputError(
            f"cannot write {self.name}: {plan.encoder.name} refused {shape.height}x{shape.width} (height x width) in "
            f"{plan.pixel_format.name} at {self.rate} frames a second ({error.strerror}); {remedy}"
        )


def add_video_stream(output: OutputContainer, plan: VideoPlan, shape: FrameShape, rate: Fraction) -> av.VideoStream:
    if plan.encoder.name == "libsvtav1":
        os.environ.setdefault("SVT_LOG", "0")  # it has no other way to be kept from printing its settings
    options = plan.encoder_options
    if plan.pixel_format.sampling != "rgb":
        options = options | {"chroma_sample_location": "left"}
    stream = cast(av.VideoStream, output.add_stream(plan.encoder.name, rate, options))
    stream.height = shape.height
    stream.width = shape.width
    stream.pix_fmt = plan.pixel_format.name
    stream.thread_type = "AUTO"
    _set_tags(stream.codec_context, plan)
    if stream.codec.canonical_name == "hevc" and output.format.name in ("mp4", "mov"):
        stream.codec_tag = "hvc1"  # Apple's players refuse FFmpeg's default, hev1
    return stream


def tagged_frame(pixels: np.ndarray, plan: VideoPlan, index: int) -> av.VideoFrame:
    frame = to_frame(pixels, plan.pixel_format, plan.tags.matrix)
    _set_tags(frame, plan)
    frame.pts = index
    return frame


def _set_tags(target: av.VideoFrame | av.VideoCodecContext, plan: VideoPlan) -> None:
    """Some encoders take the tags from their context, and some from each frame."""
    target.color_primaries = plan.tags.primaries
    target.color_trc = plan.tags.transfer
    target.colorspace = RGB_MATRIX if plan.pixel_format.sampling == "rgb" else plan.tags.matrix
    target.color_range = ColorRange.JPEG if plan.pixel_format.is_full_range else ColorRange.MPEG
