"""What a clip's file says besides its pixels. Latent files record it, so this module needs no media library."""

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

from halovae.errors import InputError

# The codes of ITU-T H.273, which FFmpeg uses too. In each list, 2 means "not stated".
Primaries: TypeAlias = Literal[1, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12, 22]
TransferCode: TypeAlias = Literal[1, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18]
Matrix: TypeAlias = Literal[1, 2, 4, 5, 6, 7, 9]  # those that halovae can apply

Sampling: TypeAlias = Literal["420", "422", "444", "rgb"]  # of chroma

_Coordinate: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
_Chromaticity: TypeAlias = tuple[_Coordinate, _Coordinate]  # CIE 1931 x and y
_Nits: TypeAlias = Annotated[float, Meta(ge=0, le=65535)]
_WholeNits: TypeAlias = Annotated[int, Meta(ge=0, le=65535)]


class ColourTags(Struct, frozen=True):
    """How a video's values are to be shown."""

    primaries: Primaries
    transfer: TransferCode
    matrix: Matrix


class MasteringDisplay(Struct, frozen=True):
    """The display on which an HDR10 clip was graded (SMPTE ST 2086)."""

    red: _Chromaticity
    green: _Chromaticity
    blue: _Chromaticity
    white: _Chromaticity
    min_nits: _Nits
    max_nits: _Nits


class LightLevel(Struct, frozen=True):
    """How bright an HDR10 clip gets."""

    brightest_pixel: _WholeNits  # MaxCLL
    brightest_frame: _WholeNits  # MaxFALL


class ClipFormat(Struct, frozen=True):
    bits: Annotated[int, Meta(ge=1, le=32)] = 8  # of each sample
    has_sound: bool = False
    colour: ColourTags | None = None  # None if the file states none
    sampling: Sampling = "rgb"
    mastering: MasteringDisplay | None = None
    light_level: LightLevel | None = None


def check_clip_format(clip: ClipFormat) -> None:
    """Raises `InputError` for a value outside its range. msgspec checks them when it decodes, but not before."""
    try:
        msgspec.convert(msgspec.to_builtins(clip), ClipFormat)
    except msgspec.ValidationError as error:
        raise InputError(f"the recorded format of the clip is not valid ({error}); encode the clip again") from error
