"""How a clip's frames are shown: colour tags, orientation, pixel aspect, fields and ICC profile.

A reader finds these facts. A writer states those that its output can hold, and applies the others to the pixels.
"""

import io
import logging
import struct
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import av
import numpy as np
from av import VideoFrame
from PIL import Image, ImageCms

from halovae.errors import InputError
from halovae.io.clip_format import UNSTATED, ClipFormat, ColourTags, FieldOrder, LightLevel, MasteringDisplay
from halovae.io.media.colour import MAX_BITS, PixelFormat, describe, to_frame, to_rgb
from halovae.io.media.frames import has_alpha, to_bytes, with_alpha, without_alpha

log = logging.getLogger("halovae")

_MAX_NITS = 65535
_PROFILE_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}  # Pillow's, by bytes 16 to 19 of an ICC profile


class Orientation(NamedTuple):
    """How to turn a stored frame upright: transpose it, and then reverse the axes whose step is -1."""

    transpose: bool = False
    row_step: int = 1
    column_step: int = 1

    def apply(self, frame: np.ndarray) -> np.ndarray:
        turned = frame.swapaxes(0, 1) if self.transpose else frame
        return np.ascontiguousarray(turned[:: self.row_step, :: self.column_step])


def format_of(frame: VideoFrame, png: bytes | None = None) -> tuple[ClipFormat, Orientation]:
    """Returns what a decoded frame says. `png` is the picture that it was decoded from, if that is a PNG."""
    if png is not None:  # PyAV would crash on its profile, by freeing the profile's name twice
        (frame,) = filtered(video_filter(frame, "sidedata", "mode=delete:type=ICC_PROFILE"), frame)
    side_data = {kind.name: bytes(data) for kind, data in frame.side_data.items()}
    profile = side_data.get("ICC_PROFILE") if png is None else Image.open(io.BytesIO(png)).info.get("icc_profile")
    pixel_format = describe(frame.format.name)
    stated = ClipFormat(
        bits=max(pixel_format.bits, 8),
        colour=ColourTags.of(frame.color_primaries, frame.color_trc, frame.colorspace),
        sampling=pixel_format.sampling,
        mastering=_mastering_display(side_data.get("MASTERING_DISPLAY_METADATA")),
        light_level=_light_level(side_data.get("CONTENT_LIGHT_LEVEL")),
        icc_profile=profile if frame.color_primaries == UNSTATED else None,
    )
    return stated, _orientation(side_data.get("DISPLAYMATRIX"))


def _orientation(matrix: bytes | None) -> Orientation:
    """Returns the quarter turn or mirroring that is nearest to a display matrix."""
    # The 3x3 matrix starts a, b, _, c, d. It shows the stored pixel (x, y) at (ax + cy, bx + dy).
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else struct.unpack_from("5i", matrix)
    if abs(b) > abs(a):
        return Orientation(transpose=True, row_step=-1 if b < 0 else 1, column_step=-1 if c < 0 else 1)
    return Orientation(transpose=False, row_step=-1 if d < 0 else 1, column_step=-1 if a < 0 else 1)


def _mastering_display(data: bytes | None) -> MasteringDisplay | None:
    """Returns None unless the description is whole and possible."""
    if data is None:
        return None
    *terms, has_primaries, has_luminance = struct.unpack_from("22i", data)  # ten fractions, then two flags
    numerators, denominators = terms[::2], terms[1::2]
    if not has_primaries or not has_luminance or 0 in denominators:
        return None
    *xy, min_nits, max_nits = (top / bottom for top, bottom in zip(numerators, denominators, strict=True))
    if not (all(0 <= coordinate <= 1 for coordinate in xy) and 0 <= min_nits <= max_nits <= _MAX_NITS):
        return None
    red, green, blue, white = zip(xy[::2], xy[1::2], strict=True)
    return MasteringDisplay(red, green, blue, white, min_nits, max_nits)


def _light_level(data: bytes | None) -> LightLevel | None:
    levels = None if data is None else struct.unpack_from("2I", data)
    return LightLevel(*levels) if levels is not None and max(levels) <= _MAX_NITS else None


def for_output(
    name: str, frames: Iterator[np.ndarray], source: ClipFormat, stated: ClipFormat, pixel_format: PixelFormat
) -> Iterator[np.ndarray]:
    """Returns the frames as the output `name` takes them. What `stated` lacks of `source` is applied to the pixels."""
    if pixel_format.bits < min(source.bits, MAX_BITS):
        remedy = "choose a deeper --pix-fmt, a .mkv with --codec ffv1, or PNG"
        log.warning("%s gets %d of the clip's %d bits; to keep more, %s", name, pixel_format.bits, source.bits, remedy)
    no_alpha = f"{name} gets no alpha channel; to keep it, write a .mov, .mkv, .webm or PNG with the default flags"
    frames = with_alpha(frames) if pixel_format.has_alpha else without_alpha(frames, no_alpha)
    if source.field_order is not None and stated.field_order is None:
        log.info("deinterlacing, since the output cannot hold fields")
        frames = deinterlaced(frames, source.field_order)
    if source.aspect != stated.aspect:
        log.info("scaling to square pixels, since the output cannot hold their aspect of %d:%d", *source.aspect)
        frames = (lanczos(frame, len(frame), square_width(frame.shape[1], source)) for frame in frames)
    if source.icc_profile != stated.icc_profile:
        log.info("converting to sRGB, since the output cannot hold an ICC profile")
        frames = (in_profile(frame, source.icc_profile, None) for frame in frames)
    return frames


# ICC profiles. None stands for sRGB.


def profile_mode(name: object, profile: bytes | None) -> str | None:
    """Returns Pillow's mode for a profile's colours. One that viewers would ignore gives None, and a warning."""
    try:
        return icc_transform(profile, None).input_mode if profile else None
    except InputError:
        log.warning("%s has an ICC profile that cannot be used; taking its colours as sRGB", name)
        return None


def in_profile(pixels: np.ndarray, source: bytes | None, target: bytes | None) -> np.ndarray:
    """Returns RGB or RGBA that looks in the `target` profile as it did in `source`, which is of RGB or of grey."""
    transform, colours = icc_transform(source, target), pixels[..., :3]
    has_bytes = pixels.dtype == np.uint8
    rounded = colours if has_bytes else to_bytes(np.nan_to_num(colours).clip(0, 1))
    converted = np.asarray(transform.apply(Image.fromarray(rounded).convert(transform.input_mode)))
    if has_bytes:
        return np.dstack([converted, pixels[..., 3:]])
    # Pillow converts only 8 bits. Adding the change to the unrounded values keeps a deep picture's gradients smooth.
    change = (converted.astype(np.float32) - rounded) / 255
    return np.dstack([(colours + change).clip(0, 1), pixels[..., 3:]])


@lru_cache(maxsize=4)
def icc_transform(source: bytes | None, target: bytes | None) -> ImageCms.ImageCmsTransform:
    ends = [ImageCms.createProfile("sRGB") if each is None else io.BytesIO(each) for each in (source, target)]
    try:
        return ImageCms.buildTransform(ends[0], ends[1], _PROFILE_MODES[source[16:20]] if source else "RGB", "RGB")
    except (ImageCms.PyCMSError, KeyError) as error:
        raise InputError("the clip's ICC profile cannot be used; save the clip in sRGB, and encode it again") from error


# Pixel aspect


def square_width(width: int, source: ClipFormat) -> int:
    """Returns the width at which square pixels show the frame's shape. It is even, as 4:2:0 chroma needs."""
    return max(2 * round(width * Fraction(*source.aspect) / 2), 2)


def lanczos(frame: np.ndarray, height: int, width: int) -> np.ndarray:
    """Scales bytes or floats. It goes channel by channel, since Pillow holds floats only as grey."""
    channels = map(Image.fromarray, np.moveaxis(frame, -1, 0))
    scaled = np.dstack([np.asarray(channel.resize((width, height), Image.Resampling.LANCZOS)) for channel in channels])
    return scaled if frame.dtype == np.uint8 else scaled.clip(0, 1)


# Fields. PyAV reads and sets a frame's field order only through filters.


def video_filter(first: VideoFrame, name: str, arguments: str) -> av.filter.Graph:
    """Returns one of FFmpeg's filters, for frames that are like the first one."""
    graph = av.filter.Graph()
    source = graph.add_buffer(width=first.width, height=first.height, format=first.format, time_base=Fraction(1))
    graph.link_nodes(source, graph.add(name, arguments), graph.add("buffersink")).configure()
    return graph


def filtered(graph: av.filter.Graph, frame: VideoFrame | None) -> list[VideoFrame]:
    """Returns the frames that a filter has ready after this one. None ends the clip."""
    graph.push(frame)
    frames = []
    while True:
        try:
            frames.append(graph.vpull())
        except (av.BlockingIOError, av.EOFError):
            return frames


def deinterlaced(frames: Iterator[np.ndarray], order: FieldOrder) -> Iterator[np.ndarray]:
    """Yields one frame for each, which shows the moment of its first field."""
    first = next(frames)
    pixel_format = describe("gbrap16le" if has_alpha(first) else "gbrp16le")
    bwdif = video_filter(to_frame(first, pixel_format), "bwdif", f"mode=send_frame:parity={order}")
    for index, pixels in enumerate(chain([first], frames)):
        frame = to_frame(pixels, pixel_format)
        frame.pts = index
        yield from map(to_rgb, filtered(bwdif, frame))
    yield from map(to_rgb, filtered(bwdif, None))
