"""What a clip's file says besides its pixels. Latent files record it, so this module needs no media library."""

from typing import Annotated, Any, Final, Literal, TypeAlias, get_args

import msgspec
from msgspec import Meta, Struct

from halovae.errors import InputError

# The codes of ITU-T H.273, which FFmpeg uses too. In each list, 2 means "not stated".
Primaries: TypeAlias = Literal[1, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12, 22]
TransferCode: TypeAlias = Literal[1, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18]
Matrix: TypeAlias = Literal[1, 2, 4, 5, 6, 7, 9]  # those that halovae can apply
BT709: Final = 1  # this and BT2020 are the same for primaries and for a matrix
UNSTATED: Final = 2
BT601: Final = 6
BT2020: Final = 9
_SRGB_LIKE_TRANSFERS = {BT709, 4, BT601, 13, 14, 15}  # also gamma 2.2, sRGB, and BT.2020's two for SDR

SQUARE: Final = (1, 1)  # as a pixel's aspect

Sampling: TypeAlias = Literal["420", "422", "444", "rgb"]  # of chroma
FieldOrder: TypeAlias = Literal["tff", "bff"]  # the top field or the bottom field is shown first

_Coordinate: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
_Chromaticity: TypeAlias = tuple[_Coordinate, _Coordinate]  # CIE 1931 x and y
_Nits: TypeAlias = Annotated[float, Meta(ge=0, le=65535)]
_AspectTerm: TypeAlias = Annotated[int, Meta(gt=0, lt=2**31)]
_WholeNits: TypeAlias = Annotated[int, Meta(ge=0, le=65535)]


class ColourTags(Struct, frozen=True):
    """How a video's values are to be shown."""

    primaries: Primaries
    transfer: TransferCode
    matrix: Matrix

    @classmethod
    def of(cls, primaries: int, transfer: int, matrix: int = UNSTATED) -> "ColourTags | None":
        """Returns None if the codes state nothing. A reserved code does not, and neither does the matrix of RGB."""
        stated = ((primaries, Primaries), (transfer, TransferCode), (matrix, Matrix))
        codes: list[Any] = [int(code) if code in get_args(kind) else UNSTATED for code, kind in stated]
        return None if set(codes) == {UNSTATED} else cls(*codes)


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
    aspect: tuple[_AspectTerm, _AspectTerm] = SQUARE  # a pixel's width and height
    field_order: FieldOrder | None = None  # None if the clip is progressive
    icc_profile: bytes | None = None  # of RGB; None for sRGB, or for what `colour` says

    @property
    def whole_colour(self) -> ColourTags:
        """The tags, with all three stated: MP4 and MOV store none of them unless they have all."""
        tags = self.colour or ColourTags(UNSTATED, UNSTATED, UNSTATED)
        standard: Literal[1, 9] = BT2020 if BT2020 in (tags.primaries, tags.matrix) else BT709
        return ColourTags(
            primaries=standard if tags.primaries == UNSTATED else tags.primaries,
            transfer=BT709 if tags.transfer == UNSTATED else tags.transfer,
            matrix=standard if tags.matrix == UNSTATED else tags.matrix,
        )

    @property
    def looks_right_untagged(self) -> bool:
        """Whether the RGB values can be shown as sRGB, which is how a picture without tags is shown."""
        return self.whole_colour.primaries == BT709 and self.whole_colour.transfer in _SRGB_LIKE_TRANSFERS


def check_clip_format(clip: ClipFormat) -> None:
    """Raises `InputError` for a value outside its range. msgspec checks them when it decodes, but not before."""
    try:
        msgspec.convert(msgspec.to_builtins(clip), ClipFormat)
    except msgspec.ValidationError as error:
        raise InputError(f"the recorded format of the clip is not valid ({error}); encode the clip again") from error
