"""Reading video files through PyAV, in one pass: their packets, their frames and times, and any damage."""

import logging
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import BinaryIO, cast

import av
import numpy as np
from av.container import Flags, InputContainer
from av.stream import Discard, Disposition, Stream
from msgspec.structs import replace

from halovae.errors import InputError
from halovae.io.clip_format import UNSTATED, FieldOrder
from halovae.io.media.colour import has_known_matrix, to_rgb
from halovae.io.media.display import Orientation, deinterlaced, filtered, format_of, profile_mode, video_filter
from halovae.io.media.frames import ClipInfo, check_size, unreadable
from halovae.io.media.last_frame import LastFrame
from halovae.io.timing import Clock, Excerpt

log = logging.getLogger("halovae")

VIDEO_SUFFIXES = {".3gp", ".asf", ".avi", ".dv", ".flv", ".m2ts", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4", ".mpeg"}
VIDEO_SUFFIXES |= {".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m"}

# FFmpeg's names for containers.
MP4, _MATROSKA, _AVI = "mov,mp4,m4a,3gp,3g2,mj2", "matroska,webm", "avi"
_BROADCAST_FORMATS = {"mpegts", "mpeg"}  # their clock starts anew where two recordings are joined
_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}  # FFmpeg opens a text file as a video of a terminal that prints it

_UNKNOWN_FORMAT = "not a video or a picture in a known format"
_PACKETS_TO_COMPARE = 200  # by then, any stream that moves has had a second packet
_LONGEST_OVERLAP, _LONGEST_GAP = 0.1, 10  # in seconds; beyond them, FFmpeg's own program too sees a new clock
_DURATION_SLACK = 0.25  # in seconds; a whole file's duration can include a codec's delay, besides a last frame
_MATROSKA_SEGMENT = bytes.fromhex("18538067")
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders skip the alpha of these codecs
_UNSTATED_TAGS = {"color_primaries": UNSTATED, "color_trc": UNSTATED, "colorspace": UNSTATED, "color_range": 0}
_SELECT_TOP_FIRST = ("select", "eq(interlace_type,TOPFIRST)")
_STREAM_FIELD_ORDERS: dict[int, FieldOrder] = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}  # by AVFieldOrder


class Damage:
    """Refuses a damaged file, or warns once if the user allows it."""

    def __init__(self, path: Path, is_allowed: bool) -> None:
        self.path, self.is_allowed, self.is_found = path, is_allowed, False

    def report(self, problem: str) -> None:
        if not self.is_allowed:
            remedy = "copy it again, or give --allow-damaged to take what is left of it"
            raise InputError(f"cannot read {self.path}: {problem}; {remedy}")
        if not self.is_found:
            log.warning("%s: %s; taking what is left of it", self.path, problem)
        self.is_found = True


def read_video(
    path: Path, allow_damaged: bool, excerpt: Excerpt, demuxer: str | None = None
) -> tuple[ClipInfo, Iterator[np.ndarray]]:
    """Opens a video, and decodes its first frame. By default FFmpeg chooses the demuxer."""
    info = ClipInfo(0, 0, None, None)
    frames = upright_frames(Damage(path, allow_damaged), excerpt, demuxer, info)
    return info, chain([next(frames)], frames)


def count_frames(path: Path, allow_damaged: bool, excerpt: Excerpt) -> int:
    """Returns how many frames `read_video` would give. It decodes them, but does not convert them."""
    with open_media(path) as container:
        stream = required_stream(path, container)
        frames = decoded_frames(container, stream, Damage(path, allow_damaged))
        return sum(1 for _ in excerpt.select(frames, _stated_rates(stream)[0]))


def upright_frames(damage: Damage, excerpt: Excerpt, demuxer: str | None, info: ClipInfo) -> Iterator[np.ndarray]:
    """Yields the frames as they are shown. It fills in `info` before the first, and completes it after the last."""
    path = damage.path
    with open_media(path, demuxer) as container:
        stream = required_stream(path, container)
        _check_stated_size(container, damage)
        rate = _stated_rates(stream)[0]
        stored = excerpt.select(decoded_frames(container, stream, damage), rate)
        first = next(stored, None)
        if first is None:
            raise unreadable(path, "its video stream has no frames, or is cut short")
        stated, turn = format_of(first, _first_png(path, demuxer, stream))
        profile = stated.icc_profile if profile_mode(path, stated.icc_profile) == "RGB" else None
        info.format = replace(stated, has_sound=bool(container.streams.audio), icc_profile=profile)
        info.height, info.width = (first.width, first.height) if turn.transpose else (first.height, first.width)
        info.rate, info.frames = rate, stream.frames or None
        info.seconds = (container.duration or 0) / av.time_base

        frames = _as_pixels(_surveyed(stream, first, stored, damage, excerpt, info), first, path)
        is_turned = turn != Orientation()
        if is_turned and (order := _field_order(stream, first, video_filter(first, *_SELECT_TOP_FIRST))):
            frames = deinterlaced(frames, order)  # since its fields would become columns, or change places
        yield from map(turn.apply, frames)
        if is_turned:
            across, down = info.format.aspect
            aspect = (down, across) if turn.transpose else (across, down)
            info.format = replace(info.format, aspect=aspect, field_order=None)


def _surveyed(
    stream: av.VideoStream,
    first: av.VideoFrame,
    rest: Iterator[av.VideoFrame],
    damage: Damage,
    excerpt: Excerpt,
    info: ClipInfo,
) -> Iterator[av.VideoFrame]:
    """Yields the frames. Then it gives `info` their times, and the aspect and field order of most."""
    clock, rates, tick, coder = Clock(), _stated_rates(stream), stream.time_base, stream.codec_context
    assert tick is not None
    aspects: Counter[Fraction] = Counter()
    orders: Counter[FieldOrder | None] = Counter()
    top_first = video_filter(first, *_SELECT_TOP_FIRST)
    overridden = coder.sample_aspect_ratio  # by the container's, if that states one
    for frame in chain([first], rest):
        stamp = frame.best_effort_timestamp
        clock.add(None if stamp is None else stamp * tick, frame.duration * tick or 1 / rates[0])
        aspect = stream.sample_aspect_ratio if coder.sample_aspect_ratio == overridden else coder.sample_aspect_ratio
        aspects[aspect or Fraction(1)] += 1
        orders[_field_order(stream, frame, top_first)] += 1
        yield frame

    is_whole = not damage.is_found and aspects.total() != excerpt.frames
    measured = clock.finish(rates, _stated_end(stream) if is_whole else None)
    info.rate, info.timestamps = excerpt.timing(measured, rates[0])
    aspect, order = aspects.most_common()[0][0], orders.most_common()[0][0]
    if len(aspects) > 1:
        log.warning("%s changes its pixel aspect; the clip gets that of most frames, which is %s", damage.path, aspect)
    info.format = replace(info.format, aspect=aspect.as_integer_ratio(), field_order=order)


def _as_pixels(frames: Iterator[av.VideoFrame], first: av.VideoFrame, path: Path) -> Iterator[np.ndarray]:
    """Yields the frames as RGB or RGBA. Each is converted on another thread, while the next is decoded."""
    with ThreadPoolExecutor(1) as thread:
        conversions = (thread.submit(to_rgb, frame) for frame in frames)
        for number, (conversion, _) in enumerate(pairwise(chain(conversions, [Future()])), 1):
            pixels = conversion.result()
            check_size(pixels, first.height, first.width, f"cannot read {path}: frame {number}")
            yield pixels


def _stated_rates(stream: av.VideoStream) -> list[Fraction]:
    rates = (stream.guessed_rate, stream.average_rate, stream.codec_context.framerate)
    return [rate for rate in rates if rate] or [Fraction(25)]  # FFmpeg's default


def _field_order(stream: av.VideoStream, frame: av.VideoFrame, top_first: av.filter.Graph) -> FieldOrder | None:
    if frame.interlaced_frame:
        return "tff" if filtered(top_first, frame) else "bff"
    if stream.codec.canonical_name in ("h264", "mpeg2video"):  # each frame says, and a disc's film is progressive
        return None
    return _STREAM_FIELD_ORDERS.get(stream.codec_context.field_order)


def _first_png(path: Path, demuxer: str | None, stream: av.VideoStream) -> bytes | None:
    if stream.codec.canonical_name != "png":
        return None
    with open_media(path, demuxer) as start:
        return bytes(next(start.demux(start.streams[stream.index])))


def decoded_frames(container: InputContainer, stream: av.VideoStream, damage: Damage) -> Iterator[av.VideoFrame]:
    """Yields the frames that are shown. A recording may start between key frames, and stop inside its last frame."""
    container_tags = {tag: getattr(stream.codec_context, tag) for tag in _UNSTATED_TAGS}
    decoder = _decoder(stream)
    decoder.thread_count = 1  # with more, FFmpeg reports damage late, or not at all
    count, has_started, is_cut = 0, False, False
    last_frame = LastFrame(damage.path, stream)
    for packet, following in _with_count_of_following(packets(container, stream, damage)):
        is_last = following <= 1  # None comes after it, and drains the decoder
        has_started = has_started or count > 0 or packet is None or packet.is_keyframe
        if packet is not None and packet.is_corrupt and has_started:
            if following <= 2:  # a parser puts the mark of a packet on the one before it
                is_cut = True
            elif container.format.name != "mpeg":  # there it marks only the file's last block, of any number of frames
                damage.report(f"it is damaged near frame {count + 1}")
        if packet is not None:
            last_frame.add(packet)
            is_cut = is_cut or (is_last and last_frame.is_cut())
        try:
            frames = [] if is_cut and following == 1 else decoder.decode(packet)
            is_damaged = any(frame.is_corrupt for frame in frames)
        except av.FFmpegError:
            frames, is_damaged = [], has_started
        if is_damaged and is_last:
            frames, is_cut = [frame for frame in frames if not frame.is_corrupt], True
        elif is_damaged:
            damage.report(f"it is damaged near frame {count + 1}")
        for frame in frames:
            for tag, unstated in _UNSTATED_TAGS.items():
                if getattr(frame, tag) == unstated:  # as in ProRes whose tags are only in the MOV's header
                    setattr(frame, tag, container_tags[tag])
            if not has_known_matrix(frame):
                raise InputError(
                    f"cannot read {damage.path}: its colour matrix (code {frame.colorspace}) is not BT.601, BT.709 or "
                    "BT.2020; convert it to BT.709"
                )
            count += 1
            yield frame
    if is_cut and count > 0:
        log.warning("%s stops inside its last frame, which is left out", damage.path)


def _with_count_of_following(source: Iterator[av.Packet]) -> Iterator[tuple[av.Packet | None, int]]:
    """Yields the packets and then None, each with the number of items that follow it, counted up to 3."""
    items = chain(source, [None])
    ahead = deque(islice(items, 3))
    while ahead:
        ahead.extend(islice(items, 1))
        yield ahead.popleft(), len(ahead)


def _decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    """WebM keeps alpha apart from the frames, and says so in a tag."""
    usual = stream.codec_context
    has_alpha_tag = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if not has_alpha_tag or usual.name not in _ALPHA_DECODERS:
        return usual
    return cast(av.VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[usual.name], "r"))


# Containers


def file_url(path: Path) -> str:
    """Returns the name to give FFmpeg, which would take the start of a bare name like take:1.mkv for a protocol."""
    return f"file:{path}"


@contextmanager
def open_media(path: Path, demuxer: str | None = None) -> Iterator[InputContainer]:
    """Yields the container. FFmpeg's errors, also inside the block, become `InputError`."""
    # A playlist may name only local files, and a % in the name is no pattern for a sequence of pictures.
    options = {"protocol_whitelist": "file", "pattern_type": "none"}
    try:
        container = av.open(file_url(path), "r", demuxer, container_options=options, metadata_errors="replace")
    except (PermissionError, FileNotFoundError) as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except av.FFmpegError as error:
        # An MP4 that has lost the index at its end gives the same error as a file of another kind.
        raise unreadable(path, f"it is cut short, or {_UNKNOWN_FORMAT} ({error.strerror})") from error
    container.flags &= ~cast(int, Flags.gen_pts.value)  # the times that it makes up for an AVI are out of order
    try:
        with container:
            yield container
    except av.FFmpegError as error:
        raise unreadable(path, f"it is damaged or cut short ({error.strerror})") from error


def clip_stream(path: Path, container: InputContainer) -> av.VideoStream | None:
    """Returns the first video stream that is not cover art, which is either marked so or a single frame."""
    artwork = Disposition.attached_pic | Disposition.timed_thumbnails
    streams = [stream for stream in container.streams.video if not stream.disposition & artwork]
    if len(streams) > 1:
        with open_media(path, container.format.name) as start:  # Matroska states no number of frames
            first_packets = islice(start.demux(*start.streams.video), _PACKETS_TO_COMPARE)
            counts = Counter(packet.stream_index for packet in first_packets if packet.size > 0)
        streams = [stream for stream in streams if counts[stream.index] > 1] or streams
    return streams[0] if streams else None


def required_stream(path: Path, container: InputContainer) -> av.VideoStream:
    if container.format.name in _TEXT_FORMATS:
        raise InputError(f"cannot read {path}: it is {_UNKNOWN_FORMAT}; name a clip such as an MP4 or a PNG")
    stream = clip_stream(path, container)
    if stream is None:
        found = "only audio" if container.streams.audio else "no video stream"
        raise InputError(f"cannot read {path}: it holds {found}; name a video or a picture")
    if stream.codec_context is None:
        raise InputError(f"cannot read {path}: PyAV has no decoder for its video; convert it to H.264")
    return stream


def packets(container: InputContainer, stream: Stream, damage: Damage) -> Iterator[av.Packet]:
    """Yields a stream's packets that are not empty, with times that go on where a broadcast's clock starts anew."""
    is_broadcast = container.format.name in _BROADCAST_FORMATS
    stated_seconds = _stated_seconds(stream)
    watched = [*container.streams] if is_broadcast or stated_seconds else [stream]
    for other in container.streams:
        other.discard = Discard.default if other in watched else Discard.all  # so that it is not read from the disk
    seams, seconds = _Seams(), 0.0
    reach = 0  # the byte up to which a packet like the latest one could follow it
    try:
        for packet in container.demux(*watched):
            if packet.size == 0:
                continue
            reach = (packet.pos or 0) + 2 * packet.size
            if is_broadcast and packet.stream.type in ("video", "audio"):
                seams.close(packet)
            seconds = max(seconds, float(((packet.pts or 0) + (packet.duration or 0)) * packet.time_base))
            if packet.stream_index == stream.index:
                yield packet
    except av.InvalidDataError:
        if reach < damage.path.stat().st_size:  # or else the recording has just stopped
            damage.report("it is damaged or cut short")
    if stated_seconds and seconds + _DURATION_SLACK + 1 / (stream.guessed_rate or 1) < stated_seconds:
        log.warning("%s may be cut short: it ends after %.2f of its %.2f seconds", damage.path, seconds, stated_seconds)


class _Seams:
    """Closes the jumps in a broadcast's times. The first stream to jump sets the shift for all, to keep their sync."""

    def __init__(self) -> None:
        self._latest: dict[int, Fraction] = {}  # in seconds, by stream
        self._shifts: dict[int, Fraction] = {}

    def close(self, packet: av.Packet) -> None:
        if packet.dts is None:
            return
        index, tick, time = packet.stream_index, packet.time_base, packet.dts * packet.time_base
        old = shift = self._shifts.get(index, Fraction(0))
        latest = self._latest.setdefault(index, time)
        if not latest - _LONGEST_OVERLAP <= time + old <= max(self._latest.values()) + _LONGEST_GAP:
            own = latest + (packet.duration or 0) * tick - time
            shift = next((each for each in self._shifts.values() if each != old and abs(each - own) < 2), own)
        self._shifts[index], self._latest[index] = shift, time + shift
        packet.dts += round(shift / tick)
        packet.pts = None if packet.pts is None else packet.pts + round(shift / tick)


def _stated_seconds(stream: Stream) -> float:
    """Returns the length in a video's header, or 0. FFmpeg gives a Matroska stream a duration only by estimating."""
    container = cast(InputContainer, stream.container)
    is_stated = container.format.name in ("flv", "mxf") or (container.format.name == _MATROSKA and not stream.duration)
    return (container.duration or 0) / av.time_base if is_stated and stream.type == "video" else 0


def _stated_end(stream: av.VideoStream) -> Fraction | None:
    """Returns when the last frame ends, if the file says. That counts the empty frames which hold it on the screen."""
    if stream.container.format.name not in (MP4, _AVI, "ogg") or not stream.duration or stream.time_base is None:
        return None
    if stream.container.format.name == _AVI and stream.duration != stream.frames:  # FFmpeg has estimated it
        return None
    return ((stream.start_time or 0) + stream.duration) * stream.time_base


def _check_stated_size(container: InputContainer, damage: Damage) -> None:
    """FFmpeg takes the early end of a file for the end of its clip, but these containers state their size."""
    size, stated = damage.path.stat().st_size, 0
    with damage.path.open("rb") as file:
        if container.format.name == MP4:
            entries = (entry for stream in container.streams for entry in stream.index_entries)
            stated = max((entry.pos + entry.size for entry in entries), default=0)
        elif container.format.name == _MATROSKA:
            stated = _matroska_size(file.read(4096))
        elif container.format.name == _AVI:
            stated = _avi_size(file)
        elif container.format.name == "asf":
            stated = int.from_bytes(file.read(65536).partition(_ASF_FILE_PROPERTIES)[2][24:32], "little")
    if size < stated:
        damage.report(f"it is cut short, at {size} of {stated} bytes")


def _matroska_size(head: bytes) -> int:
    """Returns where the segment ends, or 0 for a recording that was not closed, whose size has every bit set."""
    before, _, rest = head.partition(_MATROSKA_SEGMENT)
    length = 9 - int.from_bytes(rest[:1]).bit_length()  # the first set bit marks the number's length in bytes
    largest = 2 ** (7 * length) - 1
    size = int.from_bytes(rest[:length]) & largest
    return len(before) + len(_MATROSKA_SEGMENT) + length + size if 0 < size < largest else 0


def _avi_size(file: BinaryIO) -> int:
    """Returns where the last RIFF chunk ends. There is one for each GiB, and one that was not closed has no size."""
    end = 0
    while (header := file.read(8)).startswith(b"RIFF") and header[4:] != b"\xff" * 4:
        end = file.seek(end + 8 + int.from_bytes(header[4:], "little"))
    return end
