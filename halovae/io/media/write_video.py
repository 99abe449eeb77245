"""Writing video files through PyAV, y4m on standard output, and an MP4 that can be sent while it is being made."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange

from halovae._util.files import output_file, writing
from halovae.errors import InputError, OutputError
from halovae.io.clip_format import SQUARE, ClipFormat
from halovae.io.media.colour import RGB_MATRIX, to_frame, to_planes
from halovae.io.media.display import filtered, for_output, video_filter
from halovae.io.media.encoders import CONTAINERS, Container, FrameShape, VideoPlan, plan_video
from halovae.io.media.frames import WriteOptions, has_alpha
from halovae.io.media.read_video import file_url
from halovae.io.media.sound import Sound
from halovae.io.timing import Timing

log = logging.getLogger("halovae")

PIPE_NAME = "standard output"

_STANDARD_OUTPUT = 1  # its file descriptor
_NEVER_REORDERED = 2  # frames; a B-frame needs one on each side
_TRIAL_SHAPE = FrameShape(256, 256, has_alpha=False)  # large enough for hardware encoders
_UNEVEN_TICK = Fraction(1, 60_000)  # it divides a millisecond and NTSC's field, and MPEG-4 takes none much finer
_FIELD_ORDERS = {"tff": 4, "bff": 5}  # AVFieldOrder, as FFmpeg's own program sets it
_FRAGMENTED = {"movflags": "empty_moov+default_base_moof+frag_every_frame", "flush_packets": "1"}
_WITHOUT_DELAY = {"tune": "zerolatency", "preset": "veryfast"}  # x264 otherwise holds back some forty frames

_TimedFrames = Iterator[tuple[av.VideoFrame, Fraction, Fraction]]  # each with its start and its end, in seconds


def write_video(
    path: Path, frames: Iterator[np.ndarray], timing: Timing, source: ClipFormat, options: WriteOptions
) -> None:
    container = CONTAINERS[path.suffix.lower()]
    sound = None if options.audio_from is None else Sound(options.audio_from, container, options.allow_damaged)
    _rehearse(path, container, plan_video(str(path), container, _TRIAL_SHAPE, source, options), timing, sound)
    with output_file(path) as partial:
        if source.has_sound and sound is None:
            log.warning("%s gets none of the clip's sound; to keep it, give --audio-from and the clip's file", path)
        plan, frames = _prepare(str(path), container, frames, source, options)
        try:
            with open_output(partial, container.muxer) as output:
                packets = timed_packets(_add_stream(output, plan, timing), _timed_frames(plan, frames, timing))
                if sound is None:
                    for packet in packets:
                        output.mux(packet)
                else:
                    sound.mux_with(output, packets)
        except av.FFmpegError as error:
            if isinstance(error, OSError):  # such as a full disk, which `output_file` reports
                raise
            height, width, _ = plan.shape
            remedy = "choose another --codec, or name a folder (no suffix) to get PNGs"
            if not plan.pixel_format.fits(height, width):
                remedy = f"for an odd side, give a 4:4:4 --pix-fmt, {remedy}"
            raise OutputError(
                f"cannot write {path}: {plan.encoder.name} refused {height}x{width} (height x width) in "
                f"{plan.pixel_format.name} at {timing.rate} frames a second ({error.strerror}); {remedy}"
            ) from error


def write_pipe(frames: Iterator[np.ndarray], timing: Timing, source: ClipFormat, options: WriteOptions) -> None:
    """Writes y4m on standard output."""
    for flag, value in (("--codec", options.codec), ("--audio-from", options.audio_from)):
        if value is not None:
            raise InputError(f"cannot write {PIPE_NAME}: y4m takes no {flag}; leave it out, or name a video file")
    tags = plan_video(PIPE_NAME, None, _TRIAL_SHAPE, source, options).tags
    if sys.stdout is None:  # its descriptor may belong to some other file by now
        raise OutputError(f"cannot write {PIPE_NAME}: it is closed; pipe it into a program, or give -o a file")
    if os.isatty(_STANDARD_OUTPUT):
        raise OutputError(f"cannot write {PIPE_NAME}: it is a terminal; pipe it into a program, or give -o a file")
    log.warning(
        "y4m cannot carry colour tags; tell its reader that it has primaries %d, transfer %d and matrix %d, in the "
        "codes of H.273",
        *(tags.primaries, tags.transfer, tags.matrix),
    )
    if source.has_sound:
        log.warning("y4m cannot carry the clip's sound; give its reader the clip's file too")
    plan, frames = _prepare(PIPE_NAME, None, frames, source, options)
    with writing(Path(PIPE_NAME)):
        try:
            _write_y4m(plan, frames, timing)
        except BrokenPipeError as error:
            raise OutputError(
                f"cannot write {PIPE_NAME}: the program that reads it closed the pipe before the clip's end"
            ) from error


def mp4_fragments(pieces: Iterator[np.ndarray], rate: Fraction) -> Iterator[bytes]:
    """Takes frames of bytes in pieces of (T, H, W, colours), and yields H.264 in fragmented MP4. It drops alpha."""
    first = next(pieces)
    shape = FrameShape(first.shape[1], first.shape[2], has_alpha=False)
    plan = plan_video("an MP4", CONTAINERS[".mp4"], shape, ClipFormat(), WriteOptions())
    plan.encoder_options.update(_WITHOUT_DELAY)
    frames = (frame[..., :3] / np.float32(255) for frame in chain(first, chain.from_iterable(pieces)))
    parts: list[bytes] = []
    with open_output(SimpleNamespace(write=parts.append), "mp4", _FRAGMENTED) as output:  # a file that cannot seek
        stream = _add_stream(output, plan, Timing(rate))
        stream.thread_type = "SLICE"  # each thread of the other kind delays the output by a frame
        for packet in timed_packets(stream, _timed_frames(plan, frames, Timing(rate))):
            output.mux(packet)
            yield b"".join(parts)
            parts.clear()
    yield b"".join(parts)


@contextmanager
def open_output(file: Any, muxer: str, options: dict[str, str] | None = None) -> Iterator[OutputContainer]:
    """Yields a container that writes to a path or an open file, and finishes it."""
    output = av.open(file_url(file) if isinstance(file, Path) else file, "w", muxer, container_options=options)
    try:
        yield output
        output.close()
    finally:
        with suppress(av.FFmpegError):  # a failure to finish a discarded file must not hide the first error
            output.close()


def timed_packets(stream: av.VideoStream, frames: _TimedFrames) -> Iterator[av.Packet]:
    """Encodes frames. The packets get their durations here, since most encoders do not pass them on."""
    tick = stream.codec_context.time_base
    assert tick is not None
    durations: dict[int | None, int] = {}  # of the frames that the encoder holds, by their start
    earliest = count = 0
    for item in chain(frames, [None]):
        frame = None  # which makes the encoder give out all that it holds
        if item is not None:
            frame, start, end = item
            frame.pts, frame.time_base = max(round(start / tick), earliest), tick
            durations[frame.pts] = frame.duration = max(round(end / tick) - frame.pts, 1)
            earliest, count = frame.pts + 1, count + 1
        for packet in stream.encode(frame):
            packet.duration = durations.pop(packet.pts, packet.duration)
            if item is None and count <= _NEVER_REORDERED:
                packet.dts = packet.pts  # x265 gives so short a clip decoding times from uninitialised memory
            yield packet


def _rehearse(path: Path, container: Container, plan: VideoPlan, timing: Timing, sound: Sound | None) -> None:
    """Writes a header to memory. Only that shows whether an encoder starts here, and the container takes it."""
    try:
        with open_output(io.BytesIO(), container.muxer) as output:
            _add_stream(output, plan, timing)
            output.start_encoding()
    except (ValueError, av.FFmpegError) as error:
        reason = error.strerror if isinstance(error, av.FFmpegError) else error
        pace = f"{timing.rate} frames a second" if timing.timestamps is None else "the clip's uneven times"
        raise InputError(
            f"cannot write {path}: {plan.encoder.name} cannot put {plan.pixel_format.name} at {pace} in this kind of "
            f"file ({reason}); choose another --codec, --pix-fmt, --fps or suffix"
        ) from error
    if sound is not None:
        try:
            with open_output(io.BytesIO(), container.muxer) as output:
                sound.add_to(output)
                output.start_encoding()
        except av.FFmpegError as error:
            raise InputError(
                f"cannot write {path}: it does not take the sound of {sound.path} ({error.strerror}); "
                "name a .mov or a .mkv, or mix the sound down to stereo"
            ) from error
        sound.warn_of_conversions()


def _prepare(
    name: str, container: Container | None, frames: Iterator[np.ndarray], source: ClipFormat, options: WriteOptions
) -> tuple[VideoPlan, Iterator[np.ndarray]]:
    """Plans the output from its first frame, and returns the frames as that plan takes them."""
    first = next(frames)
    plan = plan_video(name, container, FrameShape(first.shape[0], first.shape[1], has_alpha(first)), source, options)
    if (source.mastering is not None or source.light_level is not None) and plan.encoder.hdr10_keys is None:
        log.warning("%s cannot carry the clip's HDR10 display and light levels; --codec hevc, av1 and h264 do", name)
    return plan, for_output(name, chain([first], frames), source, plan.stated, plan.pixel_format)


def _add_stream(output: OutputContainer, plan: VideoPlan, timing: Timing) -> av.VideoStream:
    if plan.encoder.name == "libsvtav1":
        os.environ.setdefault("SVT_LOG", "0")  # it has no other way to be kept from printing its settings
    stream = cast(av.VideoStream, output.add_stream(plan.encoder.name, timing.rate, dict(plan.encoder_options)))
    stream.height, stream.width, _ = plan.shape
    stream.pix_fmt = plan.pixel_format.name
    stream.thread_type = "AUTO"
    encoder = stream.codec_context
    encoder.time_base = 1 / timing.rate if timing.timestamps is None else _UNEVEN_TICK
    if timing.timestamps is not None:
        encoder.max_b_frames = 0  # MP4 keeps durations in decoding order, so reordering would misplace the clip's end
    if plan.stated.aspect != SQUARE:
        encoder.sample_aspect_ratio = Fraction(*plan.stated.aspect)
    if plan.stated.field_order is not None:
        encoder.field_order = _FIELD_ORDERS[plan.stated.field_order]
    _set_tags(encoder, plan)
    if stream.codec.canonical_name == "hevc" and output.format.name in ("mp4", "mov"):
        stream.codec_tag = "hvc1"  # Apple's players refuse FFmpeg's default, hev1
    return stream


def _timed_frames(plan: VideoPlan, frames: Iterator[np.ndarray], timing: Timing) -> _TimedFrames:
    order, set_field = plan.stated.field_order, None
    for pixels, (start, end) in zip(frames, timing.spans(), strict=False):
        frame = to_frame(pixels, plan.pixel_format, plan.tags.matrix, has_fields=order is not None)
        if order is not None:
            set_field = set_field or video_filter(frame, "setfield", order)
            (frame,) = filtered(set_field, frame)
        _set_tags(frame, plan)
        yield frame, start, end


def _set_tags(target: av.VideoFrame | av.VideoCodecContext, plan: VideoPlan) -> None:
    """Some encoders take the tags from their context, and some from each frame."""
    target.color_primaries = plan.tags.primaries
    target.color_trc = plan.tags.transfer
    target.colorspace = RGB_MATRIX if plan.pixel_format.sampling == "rgb" else plan.tags.matrix
    target.color_range = ColorRange.JPEG if plan.pixel_format.is_full_range else ColorRange.MPEG


def _write_y4m(plan: VideoPlan, frames: Iterator[np.ndarray], timing: Timing) -> None:
    """Repeats or drops frames to keep their times at one rate. PyAV's muxer would state no pixel aspect."""
    order, pixel_format, rate = plan.stated.field_order, plan.pixel_format, timing.rate
    chroma = "420mpeg2" if pixel_format.name == "yuv420p" else pixel_format.sampling  # MPEG-2 sites it left
    depth = f"p{pixel_format.bits}" if pixel_format.bits > 8 else ""
    header = f"YUV4MPEG2 W{plan.shape.width} H{plan.shape.height} F{rate.numerator}:{rate.denominator}"
    header += f" I{order[0] if order else 'p'} A{plan.stated.aspect[0]}:{plan.stated.aspect[1]} C{chroma}{depth}"
    with os.fdopen(_STANDARD_OUTPUT, "wb", closefd=False) as pipe:
        pipe.write(f"{header} XCOLORRANGE=LIMITED\n".encode())
        for pixels, start, end in timing.on_ticks(frames, 1 / rate):
            planes = to_planes(pixels, pixel_format, plan.tags.matrix, has_fields=order is not None)
            pipe.writelines([b"FRAME\n", *(plane.tobytes() for plane in planes)] * int((end - start) * rate))
