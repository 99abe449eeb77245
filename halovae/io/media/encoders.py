"""The video encoders and containers that halovae has settings for, and the choice among them."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import av
from msgspec.structs import replace

from halovae.errors import InputError
from halovae.io.clip_format import SQUARE, ClipFormat, ColourTags, Sampling
from halovae.io.media.colour import MAX_BITS, PixelFormat, chosen_formats, describe
from halovae.io.media.display import square_width
from halovae.io.media.frames import WriteOptions

_FINEST_FIRST = ("444", "rgb", "422", "420")
_NARROW_FOR_X265 = 48  # pixels; at this width or less, its "cutree" writes past the end of a buffer


@dataclass(frozen=True)
class Encoder:
    """An encoder's settings. One that is not in `ENCODERS` gets the defaults."""

    name: str  # FFmpeg's
    options: dict[str, str] = field(default_factory=dict)
    crf_range: tuple[int, int] | None = None  # None if it has no rate factor
    has_whole_crf: bool = False
    usual_bits: int = MAX_BITS  # more are written only on request, since few players take them
    samplings: tuple[Sampling, ...] = ("420",)  # the source's is kept if it is listed, and the first is taken if not
    excluded_formats: tuple[str, ...] = ()  # FFmpeg lists them, but they do not work or are experimental
    private_flag: str | None = None  # the option that takes settings in the library's own words
    private_settings: tuple[str, ...] = ()
    hdr10_keys: tuple[str, str] | None = None  # its private settings for the mastering display and the light levels
    holds_aspect: bool = False  # in its own stream, whatever the container
    holds_fields: bool = False


@dataclass(frozen=True)
class Container:
    muxer: str  # FFmpeg's name
    plain_codec: str
    deep_codec: str  # for more than 8 bits
    alpha_codec: str | None
    copied_sound: frozenset[str]  # the codecs that players expect in it; FFmpeg would mux more
    sound_encoder: str  # for any other sound
    holds_aspect: bool = False  # for any codec; Matroska could, but PyAV cannot set it


ENCODERS = {  # by the name that --codec takes beside FFmpeg's
    "h264": Encoder(
        "libx264",
        {"crf": "12"},  # at 16, the mean colour of a small frame can drift by a quarter of a level
        crf_range=(0, 51),
        private_flag="x264-params",
        hdr10_keys=("mastering-display", "cll"),
        holds_aspect=True,
        holds_fields=True,
    ),
    "hevc": Encoder(
        "libx265",
        {"crf": "12"},
        crf_range=(0, 51),
        usual_bits=10,
        excluded_formats=("yuva420p", "yuva420p10le"),
        private_flag="x265-params",
        private_settings=("log-level=none",),
        hdr10_keys=("master-display", "max-cll"),
        holds_aspect=True,
    ),
    "prores": Encoder("prores_ks", {"vendor": "apl0"}, samplings=("422", "444"), holds_fields=True),
    "vp9": Encoder(
        "libvpx-vp9",
        {"crf": "16", "cpu-used": "4", "row-mt": "1"},
        crf_range=(0, 63),
        has_whole_crf=True,
        usual_bits=10,
        excluded_formats=("yuva422p", "yuva444p", "gbrap"),
    ),
    "av1": Encoder(
        "libsvtav1",
        {"crf": "16"},
        crf_range=(1, 63),  # FFmpeg takes 0 for "not set"
        has_whole_crf=True,
        private_flag="svtav1-params",
        hdr10_keys=("mastering-display", "content-light"),
    ),
    "ffv1": Encoder("ffv1", {"level": "3"}, samplings=("rgb", "420", "422", "444"), holds_fields=True),
}
OTHER_NAMES = {"h265": "hevc", "avc": "h264"}

Y4M_ENCODER = Encoder("y4m", samplings=("420", "422", "444"), holds_aspect=True, holds_fields=True)
Y4M_FORMATS = tuple(
    f"yuv{sampling}p{depth}" for depth in ("", "10le", "12le", "16le") for sampling in ("420", "422", "444")
)

_PCM = {"pcm_s16le", "pcm_s16be", "pcm_s24le", "pcm_s24be", "pcm_s32le", "pcm_s32be", "pcm_f32le"}
_COMMON_SOUND = {"aac", "mp3", "ac3", "eac3", "alac"}
_MP4_SOUND = frozenset({*_COMMON_SOUND, "opus", "flac"})
_MOV_SOUND = frozenset({*_COMMON_SOUND, *_PCM})
_MATROSKA_SOUND = frozenset({*_MP4_SOUND, *_PCM, "vorbis", "mp2", "dts", "truehd"})
CONTAINERS = {  # by suffix
    ".mp4": Container("mp4", "h264", "hevc", None, _MP4_SOUND, "aac", holds_aspect=True),
    ".mov": Container("mov", "h264", "prores", "prores", _MOV_SOUND, "pcm_s24le", holds_aspect=True),
    ".mkv": Container("matroska", "h264", "hevc", "ffv1", _MATROSKA_SOUND, "pcm_s24le"),
    ".webm": Container("webm", "vp9", "av1", "vp9", frozenset({"opus", "vorbis"}), "libopus"),
}


class FrameShape(NamedTuple):
    height: int
    width: int
    has_alpha: bool


@dataclass(frozen=True)
class VideoPlan:
    encoder: Encoder
    pixel_format: PixelFormat
    tags: ColourTags
    encoder_options: dict[str, str]
    shape: FrameShape  # of the frames that are written
    stated: ClipFormat  # the source's format, without what must be applied to the pixels


def plan_video(
    name: str, container: Container | None, shape: FrameShape, source: ClipFormat, options: WriteOptions
) -> VideoPlan:
    """Plans the output that messages call `name`. It is y4m if there is no container.

    Whether the options are refused does not depend on `shape`, so they can be checked before there is a frame.
    """
    try:
        encoder = Y4M_ENCODER if container is None else _choose_encoder(container, shape, source, options)
        formats = _allowed_formats(encoder, options)
    except InputError as refusal:
        raise InputError(f"cannot write {name}: {refusal}") from None
    stated = replace(source, icc_profile=None)
    if source.aspect != SQUARE and not (encoder.holds_aspect or (container is not None and container.holds_aspect)):
        stated, shape = replace(stated, aspect=SQUARE), shape._replace(width=square_width(shape.width, source))
    pixel_format = _choose_format(encoder, formats, shape, source)
    if not encoder.holds_fields or shape.height % (4 if pixel_format.sampling == "420" else 2):  # whole rows in each
        stated = replace(stated, field_order=None)
    encoder_options = _encoder_options(encoder, pixel_format, shape.width, stated, options.crf)
    return VideoPlan(encoder, pixel_format, source.whole_colour, encoder_options, shape, stated)


def _choose_encoder(container: Container, shape: FrameShape, source: ClipFormat, options: WriteOptions) -> Encoder:
    """Returns the encoder that was named, or else the container's best one that takes the other options."""
    if options.codec is not None:
        return _named_encoder(options.codec)

    bits, has_alpha = source.bits, shape.has_alpha
    if options.pixel_format is not None:
        try:
            stated = describe(options.pixel_format)
        except ValueError:
            raise InputError(f"unknown --pix-fmt {options.pixel_format!r}; give one such as yuv420p") from None
        bits, has_alpha = stated.bits, stated.has_alpha
    codecs = [container.plain_codec, container.deep_codec]
    if bits > 8:
        codecs.reverse()
    if container.alpha_codec is not None:
        codecs.insert(0 if has_alpha else len(codecs), container.alpha_codec)

    for codec in codecs:
        with suppress(InputError):
            _allowed_formats(ENCODERS[codec], options)
            return ENCODERS[codec]
    return ENCODERS[codecs[0]]  # which will say why it refuses them


def _named_encoder(codec: str) -> Encoder:
    name = codec.lower()
    name = OTHER_NAMES.get(name, name)
    for friendly_name, encoder in ENCODERS.items():
        if name in (friendly_name, encoder.name):
            return encoder
    found = _ffmpeg_encoder(name)
    if found.name == "libx264rgb":  # x264 under another name
        return Encoder(found.name, ENCODERS["h264"].options, ENCODERS["h264"].crf_range)
    return Encoder(found.name)


def _ffmpeg_encoder(name: str) -> av.Codec:
    with suppress(ValueError):
        if (codec := av.Codec(name, "w")).type == "video":
            return codec
    raise InputError(f"PyAV has no video encoder {name!r}; give --codec one of {', '.join(ENCODERS)}, or of FFmpeg's")


def _allowed_formats(encoder: Encoder, options: WriteOptions) -> list[PixelFormat]:
    """Returns the pixel formats that the options leave to choose from, or refuses the options."""
    if encoder is Y4M_ENCODER:
        names = list(Y4M_FORMATS)
    else:
        names = [each.name for each in _ffmpeg_encoder(encoder.name).video_formats or ()]
    _check_crf(encoder, options.crf)
    described = [describe(name) for name in names if name not in encoder.excluded_formats]
    formats = [each for each in described if each.is_writable]
    if not formats:
        raise InputError(f"{encoder.name} states no pixel format that halovae writes; choose another --codec")
    return chosen_formats(formats, options.pixel_format, encoder.name)


def _check_crf(encoder: Encoder, crf: float | None) -> None:
    if crf is None:
        return
    if encoder.crf_range is None:
        with_crf = ", ".join(name for name, each in ENCODERS.items() if each.crf_range is not None)
        raise InputError(f"{encoder.name} takes no --crf; leave it out, or give --codec one of {with_crf}")
    lowest, highest = encoder.crf_range
    if not lowest <= crf <= highest or (encoder.has_whole_crf and crf != int(crf)):
        kind = "a whole number" if encoder.has_whole_crf else "a number"
        raise InputError(f"the --crf of {encoder.name} is {kind} from {lowest} to {highest}, not {crf:g}")


def _choose_format(encoder: Encoder, formats: list[PixelFormat], shape: FrameShape, source: ClipFormat) -> PixelFormat:
    bits = min(source.bits, encoder.usual_bits)
    sampling = source.sampling if source.sampling in encoder.samplings else encoder.samplings[0]

    def faults(candidate: PixelFormat) -> tuple[int, ...]:
        """Returns what speaks against a format, from the gravest to the slightest."""
        return (
            candidate.has_alpha != shape.has_alpha,
            max(bits - candidate.bits, 0),
            not candidate.fits(shape.height, shape.width),
            candidate.sampling != sampling,
            candidate.bits,
            _FINEST_FIRST.index(candidate.sampling),
            candidate.is_full_range,
        )

    return min(formats, key=faults)


def _encoder_options(
    encoder: Encoder, pixel_format: PixelFormat, width: int, source: ClipFormat, crf: float | None
) -> dict[str, str]:
    options = dict(encoder.options)
    if crf is not None:
        options["crf"] = f"{crf:g}"
    if encoder is ENCODERS["prores"]:
        options["profile"] = "hq" if pixel_format.sampling == "422" else "4444"
    if pixel_format.sampling != "rgb":
        options["chroma_sample_location"] = "left"
    settings = [*encoder.private_settings, *_hdr10_settings(encoder, source)]
    if encoder is ENCODERS["hevc"] and width <= _NARROW_FOR_X265:
        settings.append("cutree=0")
    if source.field_order is not None:
        options["flags"] = "+ildct"
        settings.append(f"{source.field_order}=1")  # in x264's words; the others read it from each frame
    if encoder.private_flag is not None and settings:
        options[encoder.private_flag] = ":".join(settings)
    return options


def _hdr10_settings(encoder: Encoder, source: ClipFormat) -> list[str]:
    if encoder.hdr10_keys is None:
        return []
    display_key, light_key = encoder.hdr10_keys
    settings = []
    if (display := source.mastering) is not None:
        # SVT-AV1 takes decimals. x264 and x265 take whole numbers, in the units of their bitstreams.
        xy, nit, form = (1, 1, ".6f") if encoder is ENCODERS["av1"] else (50_000, 10_000, ".0f")
        points = {"G": display.green, "B": display.blue, "R": display.red, "WP": display.white}
        text = "".join(f"{name}({x * xy:{form}},{y * xy:{form}})" for name, (x, y) in points.items())
        settings.append(f"{display_key}={text}L({display.max_nits * nit:{form}},{display.min_nits * nit:{form}})")
    if (light := source.light_level) is not None:
        settings.append(f"{light_key}={light.brightest_pixel},{light.brightest_frame}")
    return settings
