"""Between FFmpeg's frames and float RGB.

The matrices are applied here because swscale's are biased: it takes white to 0.996 in 16-bit or float RGB, and 16-bit
white to a luma of 236. It is left to unpack the planes and to interpolate chroma.
"""

import numpy as np
from av import VideoFrame
from av.video.plane import VideoPlane
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

BT709, BT601 = 1, 6  # codes of ITU-T H.273, which FFmpeg uses
UNTAGGED = (0, 2, 3)
LUMA_WEIGHTS = {  # of red and blue
    BT709: (0.2126, 0.0722),
    4: (0.30, 0.11),  # FCC
    5: (0.299, 0.114),  # BT.601, 625 lines
    BT601: (0.299, 0.114),
    7: (0.212, 0.087),  # SMPTE 240M
    9: (0.2627, 0.0593),  # BT.2020
}
ACCURATE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def is_rgb(frame: VideoFrame) -> bool:
    return frame.format.is_rgb or frame.format.has_palette or frame.format.name.startswith("xyz")


def matrix_code(frame: VideoFrame) -> int:
    if frame.colorspace in UNTAGGED:
        return BT709 if frame.height >= 720 else BT601
    return frame.colorspace


def to_rgb(frame: VideoFrame, reformatter: VideoReformatter) -> np.ndarray:
    """float32 (H, W, 3) in [0, 1], at the precision of the source."""
    bits = max(8, frame.format.components[0].bits)
    if is_rgb(frame):
        rgb = reformatter.reformat(frame, format="rgb24" if bits == 8 else "rgb48le", interpolation=ACCURATE)
        return rgb.to_ndarray() / np.float32(255 if bits == 8 else 65535)

    grey = len(frame.format.components) < 3
    full = frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")
    full = full or (grey and frame.color_range != ColorRange.MPEG)
    bits = min(bits, 16)
    # The same tags on both sides keep swscale from converting the values.
    planar = reformatter.reformat(
        frame,
        format=("gray" if grey else "yuv444p") + ("" if bits == 8 else f"{bits}le"),
        src_colorspace=Colorspace.ITU709,
        dst_colorspace=Colorspace.ITU709,
        src_color_range=ColorRange.JPEG,
        dst_color_range=ColorRange.JPEG,
        interpolation=ACCURATE,
    )
    zero, span = _levels(bits, full)
    planes = [(_samples(plane, bits) - zero[i]) / span[i] for i, plane in enumerate(planar.planes)]
    if grey:
        return np.stack([planes[0]] * 3, axis=-1).clip(0, 1)
    y, u, v = planes
    kr, kb = LUMA_WEIGHTS[matrix_code(frame)]
    r, b = y + 2 * (1 - kr) * v, y + 2 * (1 - kb) * u
    g = y - (kr * (r - y) + kb * (b - y)) / (1 - kr - kb)
    return np.stack([r, g, b], axis=-1).clip(0, 1)


def to_bt709(rgb: np.ndarray, pixel_format: str) -> VideoFrame:
    """Limited-range yuv444p, or yuv420p with its chroma sited left."""
    kr, kb = LUMA_WEIGHTS[BT709]
    r, g, b = np.moveaxis(rgb, -1, 0)
    y = kr * r + (1 - kr - kb) * g + kb * b
    u, v = (b - y) / (2 * (1 - kb)), (r - y) / (2 * (1 - kr))
    if pixel_format == "yuv420p":
        u, v = _halve(u), _halve(v)
    frame = VideoFrame(rgb.shape[1], rgb.shape[0], pixel_format)
    for plane, values, zero, span in zip(frame.planes, (y, u, v), *_levels(8, full=False), strict=True):
        _samples(plane, 8)[:] = np.rint(values * span + zero)
    return frame


def _levels(bits: int, full: bool) -> tuple[np.ndarray, np.ndarray]:
    """For Y, U and V: the code of zero, and the number of codes in a unit."""
    step = 1 << (bits - 8)
    zero = (0 if full else 16 * step, 128 * step, 128 * step)
    span = ((1 << bits) - 1,) * 3 if full else (219 * step, 224 * step, 224 * step)
    # (3, 1), because NumPy 1 would promote integer samples by the value of a scalar, to float16.
    return np.array(zero, np.float32)[:, None], np.array(span, np.float32)[:, None]


def _samples(plane: VideoPlane, bits: int) -> np.ndarray:
    """A (height, width) view, without the padding of the rows."""
    rows = np.frombuffer(memoryview(plane), "u1" if bits == 8 else "<u2").reshape(plane.height, -1)
    return (rows[::-1] if plane.line_size < 0 else rows)[:, : plane.width]


def _halve(chroma: np.ndarray) -> np.ndarray:
    """(H, W) -> (H/2, W/2), sampled between the rows and on the even columns."""
    rows = np.pad(chroma[::2] + chroma[1::2], ((0, 0), (1, 0)), mode="edge")
    return (rows[:, :-1:2] + 2 * rows[:, 1::2] + rows[:, 2::2]) / 8
