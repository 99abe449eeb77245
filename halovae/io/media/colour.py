"""Converting between FFmpeg's frames and float RGB.

The colour matrices are applied here, because those of swscale (FFmpeg's converter) are biased: it takes white to 0.996
in 16-bit or float RGB, and 16-bit white to a luma of 236. swscale only unpacks the planes and interpolates chroma.
"""

from typing import NamedTuple

import numpy as np
from av import VideoFrame
from av.video.plane import VideoPlane
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter


class _LumaWeights(NamedTuple):
    """The shares of red and blue in luma, which define a colour matrix. Green has the rest."""

    red: float
    blue: float

    @property
    def green(self) -> float:
        return 1 - self.red - self.blue


class _Levels(NamedTuple):
    """How a plane stores a value: sample = zero + span * value."""

    zero: int
    span: int


# FFmpeg names a matrix by its code in ITU-T H.273.
_BT709, _BT601 = 1, 6
_UNTAGGED = (0, 2, 3)
_LUMA_WEIGHTS = {
    _BT709: _LumaWeights(0.2126, 0.0722),
    4: _LumaWeights(0.30, 0.11),  # FCC
    5: _LumaWeights(0.299, 0.114),  # BT.601, 625 lines
    _BT601: _LumaWeights(0.299, 0.114),
    7: _LumaWeights(0.212, 0.087),  # SMPTE 240M
    9: _LumaWeights(0.2627, 0.0593),  # BT.2020
}
_ACCURATE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def has_known_matrix(frame: VideoFrame) -> bool:
    """Returns whether `to_rgb` can convert the frame."""
    return _is_rgb(frame) or _matrix_code(frame) in _LUMA_WEIGHTS


def to_rgb(frame: VideoFrame, reformatter: VideoReformatter) -> np.ndarray:
    """Returns float32 (H, W, 3) in [0, 1], at the precision of the source."""
    source_bits = frame.format.components[0].bits
    bits = min(max(source_bits, 8), 16)
    if _is_rgb(frame):
        pixel_format, white = ("rgb24", 255) if bits == 8 else ("rgb48le", 65535)
        rgb = reformatter.reformat(frame, format=pixel_format, interpolation=_ACCURATE)
        return rgb.to_ndarray() / np.float32(white)

    planes = _float_planes(frame, bits, reformatter)
    if _is_grey(frame):
        (y,) = planes
        return np.stack([y, y, y], axis=-1).clip(0, 1)
    y, u, v = planes
    weights = _LUMA_WEIGHTS[_matrix_code(frame)]
    r = y + 2 * (1 - weights.red) * v
    b = y + 2 * (1 - weights.blue) * u
    g = y - (weights.red * (r - y) + weights.blue * (b - y)) / weights.green
    return np.stack([r, g, b], axis=-1).clip(0, 1)


def to_bt709(rgb: np.ndarray, pixel_format: str) -> VideoFrame:
    """Returns (H, W, 3) RGB as a limited-range frame: yuv444p, or yuv420p with its chroma sited left."""
    weights = _LUMA_WEIGHTS[_BT709]
    r, g, b = np.moveaxis(rgb, -1, 0)
    y = weights.red * r + weights.green * g + weights.blue * b
    u = (b - y) / (2 * (1 - weights.blue))
    v = (r - y) / (2 * (1 - weights.red))
    if pixel_format == "yuv420p":
        u, v = _subsample(u), _subsample(v)

    height, width, _ = rgb.shape
    frame = VideoFrame(width, height, pixel_format)
    for plane, values, levels in zip(frame.planes, (y, u, v), _yuv_levels(bits=8, full_range=False), strict=True):
        _samples(plane, bits=8)[:] = np.rint(values * levels.span + levels.zero)
    return frame


def _is_rgb(frame: VideoFrame) -> bool:
    """Returns whether the frame needs no YUV matrix."""
    return frame.format.is_rgb or frame.format.has_palette or frame.format.name.startswith("xyz")


def _is_grey(frame: VideoFrame) -> bool:
    return len(frame.format.components) < 3  # luma, and perhaps alpha


def _is_full_range(frame: VideoFrame) -> bool:
    """Returns whether black to white takes all of a sample's range. Untagged grey does, and untagged YUV does not."""
    if frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj"):
        return True
    return _is_grey(frame) and frame.color_range != ColorRange.MPEG


def _matrix_code(frame: VideoFrame) -> int:
    if frame.colorspace in _UNTAGGED:
        return _BT709 if frame.height >= 720 else _BT601
    return frame.colorspace


def _float_planes(frame: VideoFrame, bits: int, reformatter: VideoReformatter) -> list[np.ndarray]:
    """Returns Y in [0, 1] and, unless the frame is grey, U and V in [-0.5, 0.5]. Each is float32 (H, W)."""
    pixel_format = "gray" if _is_grey(frame) else "yuv444p"
    if bits > 8:
        pixel_format += f"{bits}le"
    # The same tags on both sides keep swscale from converting the values.
    planar = reformatter.reformat(
        frame,
        format=pixel_format,
        src_colorspace=Colorspace.ITU709,
        dst_colorspace=Colorspace.ITU709,
        src_color_range=ColorRange.JPEG,
        dst_color_range=ColorRange.JPEG,
        interpolation=_ACCURATE,
    )
    planes = []
    for plane, levels in zip(planar.planes, _yuv_levels(bits, _is_full_range(frame)), strict=False):
        planes.append((_samples(plane, bits).astype(np.float32) - levels.zero) / levels.span)
    return planes


def _yuv_levels(bits: int, full_range: bool) -> list[_Levels]:
    """Returns the levels of Y, U and V."""
    scale = 2 ** (bits - 8)  # the standards give the levels for 8 bits
    if full_range:
        luma = _Levels(zero=0, span=2**bits - 1)
        chroma = _Levels(zero=128 * scale, span=2**bits - 1)
    else:
        luma = _Levels(zero=16 * scale, span=219 * scale)
        chroma = _Levels(zero=128 * scale, span=224 * scale)
    return [luma, chroma, chroma]


def _samples(plane: VideoPlane, bits: int) -> np.ndarray:
    """Returns a (height, width) view of the plane, without the padding at the end of each row."""
    dtype = "u1" if bits == 8 else "<u2"
    rows = np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)
    if plane.line_size < 0:  # the bottom row is stored first
        rows = rows[::-1]
    return rows[:, : plane.width]


def _subsample(chroma: np.ndarray) -> np.ndarray:
    """Returns (H, W) as (H/2, W/2), sampled between each two rows and on the even columns."""
    row_sums = chroma[::2] + chroma[1::2]
    padded = np.pad(row_sums, ((0, 0), (1, 0)), mode="edge")  # column 0 gets a left neighbour
    left, centre, right = padded[:, :-1:2], padded[:, 1::2], padded[:, 2::2]
    return (left + 2 * centre + right) / 8
