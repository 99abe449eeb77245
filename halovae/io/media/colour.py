"""FFmpeg's pixel formats, and converting between its frames and float RGB.

The colour matrices are applied here, because those of swscale (FFmpeg's converter) are biased: it takes white to 0.996
in 16-bit or float RGB, and 16-bit white to a luma of 236. swscale only unpacks the planes and interpolates chroma.
"""

import re
from dataclasses import dataclass

import numpy as np
from av import VideoFormat, VideoFrame
from av.video.plane import VideoPlane
from av.video.reformatter import ColorRange, Colorspace, Interpolation

from halovae._util.quantities import ceil_div
from halovae.errors import InputError
from halovae.io.clip_format import BT601, BT709, BT2020, UNSTATED, Sampling

RGB_MATRIX = 0  # in the codes of ITU-T H.273
MAX_BITS = 16  # of the samples that are written

# Planar YUV, the interleaved YUV that hardware encoders take, and RGB with whole numbers of 8 bits or more.
_WRITABLE = re.compile(
    r"yuv[aj]?(420|422|444)p(\d+le)?|nv12|p010le"
    r"|gbra?p(\d+le)?|(rgb|bgr)(24|0|a)|[0a](rgb|bgr)|(rgb48|rgba64)[lb]e"
)
_BYTE_ORDER = re.compile("[lb]e$")


@dataclass(frozen=True)
class PixelFormat:
    name: str
    bits: int
    sampling: Sampling
    has_alpha: bool

    @property
    def is_full_range(self) -> bool:
        """Whether halovae writes black as 0. YUV is otherwise written in limited range, which every player expects."""
        return self.sampling == "rgb" or self.name.startswith("yuvj")

    @property
    def is_writable(self) -> bool:
        return _WRITABLE.fullmatch(self.name) is not None

    def fits(self, height: int, width: int) -> bool:
        """Returns whether a frame of this size has a whole number of chroma samples."""
        rows, columns = {"420": (2, 2), "422": (1, 2)}.get(self.sampling, (1, 1))  # of pixels for each sample
        return height % rows == 0 and width % columns == 0


def describe(name: str) -> PixelFormat:
    layout = VideoFormat(name)
    bits = max((component.bits for component in layout.components), default=0)  # a GPU's format has no components
    has_alpha = any(component.is_alpha for component in layout.components)
    if layout.is_rgb or layout.has_palette or layout.name.startswith("xyz"):
        return PixelFormat(name, bits, "rgb", has_alpha)
    if layout.chroma_height(4) < 4:
        return PixelFormat(name, bits, "420", has_alpha)
    return PixelFormat(name, bits, "422" if layout.chroma_width(4) < 4 else "444", has_alpha)


def chosen_formats(formats: list[PixelFormat], name: str | None, owner: str) -> list[PixelFormat]:
    """Returns those of `owner`'s formats that --pix-fmt leaves. The byte order is the encoder's business."""
    chosen = [each for each in formats if name is None or _BYTE_ORDER.sub("", each.name) == _BYTE_ORDER.sub("", name)]
    if not chosen:
        raise InputError(f"{owner} takes --pix-fmt {', '.join(each.name for each in formats)}, not {name}")
    return chosen


_UNTAGGED = (RGB_MATRIX, UNSTATED, 3)  # 3 is reserved
_LUMA_WEIGHTS = {  # the shares of red, green and blue in luma, which define a colour matrix
    BT709: (0.2126, 0.7152, 0.0722),
    4: (0.30, 0.59, 0.11),  # FCC
    5: (0.299, 0.587, 0.114),  # BT.601, 625 lines
    BT601: (0.299, 0.587, 0.114),
    7: (0.212, 0.701, 0.087),  # SMPTE 240M
    BT2020: (0.2627, 0.6780, 0.0593),
}
_ACCURATE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_PLANAR_FLOATS = re.compile(r"(gbra?p|gray)f(16|32)le")
_PLANAR_YUVA = re.compile(r"yuva\d+p(\d+le)?")


def has_known_matrix(frame: VideoFrame) -> bool:
    """Returns whether `to_rgb` can convert the frame."""
    return describe(frame.format.name).sampling == "rgb" or _matrix_code(frame) in _LUMA_WEIGHTS


def to_rgb(frame: VideoFrame) -> np.ndarray:
    """Returns float32 (H, W, 3), or (H, W, 4) if the frame has alpha. Only a frame of floats can leave [0, 1]."""
    stored = describe(frame.format.name)
    if _PLANAR_FLOATS.fullmatch(stored.name):
        planes = [_samples(plane, stored.bits, is_float=True) for plane in frame.planes]
        g, b, r, *alpha = planes * 3 if _is_grey(frame) else planes
        return np.stack([r, g, b, *alpha], axis=-1).astype(np.float32)
    bits = min(max(stored.bits, 8), MAX_BITS)
    if stored.sampling == "rgb":
        return _unpack_rgb(frame, bits, stored.has_alpha or frame.format.has_palette)

    planar = _repack(frame, _with_depth("gray" if _is_grey(frame) else "yuv444p", bits))
    planes = [  # Y in [0, 1], and U and V in [-0.5, 0.5]
        (_samples(plane, bits).astype(np.float32) - zero) / span
        for plane, (zero, span) in zip(planar.planes, _yuv_levels(bits, _is_full_range(frame)), strict=False)
    ]
    if _is_grey(frame):
        channels = planes * 3
    else:
        y, u, v = planes
        red, green, blue = _LUMA_WEIGHTS[_matrix_code(frame)]
        r = y + 2 * (1 - red) * v
        b = y + 2 * (1 - blue) * u
        g = y - (red * (r - y) + blue * (b - y)) / green
        channels = [r, g, b]
    if stored.has_alpha:
        channels.append(_alpha(frame, bits))
    return np.stack(channels, axis=-1).clip(0, 1)


def to_planes(pixels: np.ndarray, pixel_format: PixelFormat, matrix: int, has_fields: bool) -> list[np.ndarray]:
    """Returns the samples of RGB or RGBA, whichever the format has. Subsampled chroma is sited left."""
    largest = 2**pixel_format.bits - 1
    r, g, b, *alpha = np.moveaxis(pixels, -1, 0)
    if pixel_format.sampling == "rgb":
        planes, levels = [g, b, r], [(0, largest)] * 3
    else:
        red, green, blue = _LUMA_WEIGHTS[matrix]
        y = red * r + green * g + blue * b
        u = (b - y) / (2 * (1 - blue))
        v = (r - y) / (2 * (1 - red))
        planes = [y, *(_subsample(chroma, pixel_format.sampling, has_fields) for chroma in (u, v))]
        levels = _yuv_levels(pixel_format.bits, pixel_format.is_full_range)
    if pixel_format.has_alpha:
        planes += alpha
        levels.append((0, largest))
    # In full range, the chroma of pure blue or red is half a step above the largest sample.
    return [
        np.rint(values * span + zero).clip(0, largest).astype(f"<u{ceil_div(pixel_format.bits, 8)}")
        for values, (zero, span) in zip(planes, levels, strict=True)
    ]


def to_frame(
    pixels: np.ndarray, pixel_format: PixelFormat, matrix: int = BT709, has_fields: bool = False
) -> VideoFrame:
    height, width, _ = pixels.shape
    frame = VideoFrame(width, height, _planar_name(pixel_format))
    for plane, samples in zip(frame.planes, to_planes(pixels, pixel_format, matrix, has_fields), strict=True):
        _samples(plane, pixel_format.bits)[:] = samples
    return _repack(frame, pixel_format.name)


def _planar_name(pixel_format: PixelFormat) -> str:
    """Returns the format that holds the same samples, with a plane for each channel."""
    if pixel_format.name.startswith("yuv"):
        return pixel_format.name
    rgb = "gbrap" if pixel_format.has_alpha else "gbrp"
    return _with_depth(rgb if pixel_format.sampling == "rgb" else f"yuv{pixel_format.sampling}p", pixel_format.bits)


def _with_depth(name: str, bits: int) -> str:
    return name if bits == 8 else f"{name}{bits}le"


def _unpack_rgb(frame: VideoFrame, bits: int, with_alpha: bool) -> np.ndarray:
    if bits == 8:
        pixel_format, white = "rgba" if with_alpha else "rgb24", 255
    else:
        pixel_format, white = "rgba64le" if with_alpha else "rgb48le", 65535
    return frame.to_ndarray(format=pixel_format, interpolation=_ACCURATE) / np.float32(white)


def _alpha(frame: VideoFrame, bits: int) -> np.ndarray:
    """Returns the (H, W) alpha of a YUV or grey frame. It is in full range, whatever the other planes are in."""
    if _PLANAR_YUVA.fullmatch(frame.format.name):
        return _samples(frame.planes[3], bits) / np.float32(2**bits - 1)
    return _unpack_rgb(frame, bits, with_alpha=True)[..., 3]


def _is_grey(frame: VideoFrame) -> bool:
    return len(frame.format.components) < 3  # luma, and perhaps alpha


def _is_full_range(frame: VideoFrame) -> bool:
    """Returns whether black to white takes all of a sample's range. Untagged grey does, and untagged YUV does not."""
    if frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj"):
        return True
    return _is_grey(frame) and frame.color_range != ColorRange.MPEG


def _matrix_code(frame: VideoFrame) -> int:
    if frame.colorspace in _UNTAGGED:
        if frame.color_primaries == BT2020:
            return BT2020
        return BT709 if frame.height >= 720 else BT601
    return frame.colorspace


def _repack(frame: VideoFrame, pixel_format: str) -> VideoFrame:
    """Returns the frame in another layout. The same tags on both sides keep swscale from converting the values."""
    return frame.reformat(
        format=pixel_format,
        src_colorspace=Colorspace.ITU709,
        dst_colorspace=Colorspace.ITU709,
        src_color_range=ColorRange.JPEG,
        dst_color_range=ColorRange.JPEG,
        interpolation=_ACCURATE,
    )


def _yuv_levels(bits: int, full_range: bool) -> list[tuple[int, int]]:
    """Returns the (zero, span) of Y, U and V, each of which is stored as zero + span * value."""
    scale = 2 ** (bits - 8)  # the standards give the levels for 8 bits
    if full_range:
        luma, chroma = (0, 2**bits - 1), (128 * scale, 2**bits - 1)
    else:
        luma, chroma = (16 * scale, 219 * scale), (128 * scale, 224 * scale)
    return [luma, chroma, chroma]


def _samples(plane: VideoPlane, bits: int, is_float: bool = False) -> np.ndarray:
    """Returns a (height, width) view of the plane, without the padding at the end of each row."""
    dtype = f"<{'f' if is_float else 'u'}{ceil_div(bits, 8)}"
    rows = np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)
    if plane.line_size < 0:  # the bottom row is stored first
        rows = rows[::-1]
    return rows[:, : plane.width]


def _subsample(chroma: np.ndarray, sampling: Sampling, has_fields: bool) -> np.ndarray:
    """Returns (H, W) sampled on the even columns, and for 4:2:0 between each two rows. An odd side is rounded up."""
    if sampling == "444":
        return chroma
    height, width = chroma.shape
    if sampling == "420" and has_fields:  # each two rows of one field, since the other shows another moment
        chroma = chroma.reshape(height // 4, 2, 2, width).mean(axis=1).reshape(height // 2, width)
    elif sampling == "420":
        whole_pairs = np.pad(chroma, ((0, height % 2), (0, 0)), mode="edge")
        chroma = (whole_pairs[::2] + whole_pairs[1::2]) / 2
    padded = np.pad(chroma, ((0, 0), (1, width % 2)), mode="edge")  # every even column gets two neighbours
    left, centre, right = padded[:, :-1:2], padded[:, 1::2], padded[:, 2::2]
    return (left + 2 * centre + right) / 4
