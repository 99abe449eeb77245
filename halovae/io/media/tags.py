"""Reading a clip's format from a decoded frame, and choosing the colour tags of an output."""

import struct
from typing import Any, Final, get_args

from av import VideoFrame

from halovae.io.clip_format import ClipFormat, ColourTags, LightLevel, MasteringDisplay, Matrix, Primaries, TransferCode
from halovae.io.media.pixel_formats import describe

# Codes of ITU-T H.273. Those of BT.709 and BT.2020 are the same for primaries and for a matrix.
RGB_MATRIX: Final = 0
BT709: Final = 1
UNSTATED: Final = 2
BT601: Final = 6
LINEAR_TRANSFER: Final = 8
BT2020: Final = 9

_SRGB_LIKE_TRANSFERS = {BT709, UNSTATED, 4, BT601, 13, 14, 15}  # also gamma 2.2, sRGB, and BT.2020's two for SDR
_MASTERING_LAYOUT = struct.Struct("22i")  # AVMasteringDisplayMetadata: ten fractions, then two flags
_LIGHT_LEVEL_LAYOUT = struct.Struct("2I")  # AVContentLightMetadata
_MAX_NITS = 65535


def format_of(frame: VideoFrame, has_sound: bool = False) -> ClipFormat:
    pixel_format = describe(frame.format.name)
    return ClipFormat(
        bits=max(pixel_format.bits, 8),
        has_sound=has_sound,
        colour=_stated_tags(frame),
        sampling=pixel_format.sampling,
        mastering=_mastering_display(frame),
        light_level=_light_level(frame),
    )


def output_tags(source: ColourTags | None) -> ColourTags:
    """Returns the source's tags, with all three stated: MP4 and MOV store none of them unless they have all."""
    if source is None:
        return ColourTags(BT709, BT709, BT709)
    is_bt2020 = BT2020 in (source.primaries, source.matrix)
    return ColourTags(
        primaries=_stated_or(source.primaries, BT2020 if is_bt2020 else BT709),
        transfer=_stated_or(source.transfer, BT709),
        matrix=_stated_or(source.matrix, BT2020 if is_bt2020 else BT709),
    )


def looks_right_untagged(source: ColourTags | None) -> bool:
    """Returns whether the clip's RGB values can be shown as sRGB, which is how a picture without tags is shown."""
    tags = output_tags(source)
    return tags.primaries == BT709 and tags.transfer in _SRGB_LIKE_TRANSFERS


def tags_in_words(tags: ColourTags) -> str:
    return f"primaries {tags.primaries}, transfer {tags.transfer} and matrix {tags.matrix}, in the codes of H.273"


def _stated_or(code: int, default: int) -> Any:
    return default if code == UNSTATED else code


def _stated_tags(frame: VideoFrame) -> ColourTags | None:
    tags = ColourTags(
        _known_code(frame.color_primaries, Primaries),
        _known_code(frame.color_trc, TransferCode),
        _known_code(frame.colorspace, Matrix),
    )
    return None if tags == ColourTags(UNSTATED, UNSTATED, UNSTATED) else tags


def _known_code(code: int, kind: object) -> Any:
    """A reserved code says nothing, and neither does the matrix of RGB."""
    return int(code) if code in get_args(kind) else UNSTATED


def _mastering_display(frame: VideoFrame) -> MasteringDisplay | None:
    """Returns None unless the frame has a whole and possible description."""
    data = frame.side_data.get("MASTERING_DISPLAY_METADATA")
    if data is None:
        return None
    *terms, has_primaries, has_luminance = _MASTERING_LAYOUT.unpack_from(bytes(data))
    numerators, denominators = terms[::2], terms[1::2]
    if not has_primaries or not has_luminance or 0 in denominators:
        return None
    *xy, min_nits, max_nits = (top / bottom for top, bottom in zip(numerators, denominators, strict=True))
    if not (all(0 <= coordinate <= 1 for coordinate in xy) and 0 <= min_nits <= max_nits <= _MAX_NITS):
        return None
    red, green, blue, white = zip(xy[::2], xy[1::2], strict=True)
    return MasteringDisplay(red, green, blue, white, min_nits, max_nits)


def _light_level(frame: VideoFrame) -> LightLevel | None:
    data = frame.side_data.get("CONTENT_LIGHT_LEVEL")
    if data is None:
        return None
    levels = _LIGHT_LEVEL_LAYOUT.unpack_from(bytes(data))
    return LightLevel(*levels) if max(levels) <= _MAX_NITS else None
