"""Buckets, which are the sizes that a data set's items are brought to, and the scaling and cropping into them.

A trainer works out each item's bucket again when it loads the latents, so these rules are exactly the trainers'.
"""

import math
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from halovae.errors import InputError, optional_dependencies
from halovae.io.media.display import lanczos

Size: TypeAlias = tuple[int, int]  # height and width

_MOST_SCALED_AREA = 64  # in buckets


class Fit(NamedTuple):
    """A frame is scaled to one size, and then cropped about its centre to the bucket."""

    scaled: Size
    bucket: Size

    def apply(self, frame: np.ndarray) -> np.ndarray:
        if frame.shape[:2] != self.scaled:
            is_smaller = self.scaled[0] <= frame.shape[0] and self.scaled[1] <= frame.shape[1]
            frame = _shrunk(frame, self.scaled) if is_smaller else lanczos(frame, *self.scaled)
        height, width = self.bucket
        top, left = (self.scaled[0] - height) // 2, (self.scaled[1] - width) // 2
        return frame[top : top + height, left : left + width]


@dataclass(frozen=True)
class Buckets:
    """The buckets of musubi-tuner, and of halovae's own format. They reach a ratio of about 4:1 either way."""

    resolution: Size | None  # None keeps every item's size, but for the step
    step: int  # of both sides
    upscales: bool

    @property
    def settings(self) -> str:
        return " ".join(map(str, astuple(self)))

    @cached_property
    def area(self) -> float:
        return math.inf if self.resolution is None else math.prod(self.resolution)

    @cached_property
    def sizes(self) -> list[Size]:
        root = math.isqrt(int(self.area))
        sides = range(max(self._rounded_down(root // 2), self.step), root + self.step, self.step)
        return _both_ways([(side, self._rounded_down(self.area // side)) for side in sides])

    def fit(self, size: Size) -> Fit:
        """Returns how a frame gets into its bucket, or raises InputError with a reason that follows the file's name."""
        fit = self._fit(size)
        if min(fit.bucket) == 0:
            raise InputError(f"at {size[0]}x{size[1]}, its bucket would have a side of less than {self.step}")
        if math.prod(fit.scaled) > _MOST_SCALED_AREA * math.prod(fit.bucket):
            raise InputError(f"at {size[0]}x{size[1]}, it is too narrow for any bucket")
        return fit

    def _fit(self, size: Size) -> Fit:
        if self.resolution is None or (not self.upscales and math.prod(size) <= self.area):
            return _covering(size, self._in_steps(size))
        return _covering(size, self._nearest(size))

    def _nearest(self, size: Size) -> Size:
        ratio = size[1] / size[0]
        return min(self.sizes, key=lambda bucket: abs(bucket[1] / bucket[0] - ratio))

    def _in_steps(self, size: Size) -> Size:
        return self._rounded_down(size[0]), self._rounded_down(size[1])

    def _rounded_down(self, side: float) -> int:
        return int(side) // self.step * self.step


@dataclass(frozen=True)
class KohyaBuckets(Buckets):
    """The buckets of sd-scripts. Where it does not upscale, each item gets a bucket of its own ratio."""

    min_side: int
    max_side: int

    @cached_property
    def sizes(self) -> list[Size]:
        square = self._rounded_down(math.sqrt(self.area))
        sides = range(self.min_side, self.max_side + 1, self.step)
        sizes = [(side, min(self._rounded_down(self.area // side), self.max_side)) for side in sides]
        return _both_ways([(square, square), *(size for size in sizes if min(size) >= self.min_side)])

    def _fit(self, size: Size) -> Fit:
        if self.upscales and self.resolution is not None:
            return _covering(size, size if size in self.sizes else self._nearest(size))
        scaled = size if math.prod(size) <= self.area else self._within_the_area(size[1] / size[0])
        return Fit(scaled, self._in_steps(scaled))

    def _within_the_area(self, ratio: float) -> Size:
        """Returns a size of this ratio with one side in whole steps: the side that leaves the bucket's ratio nearer."""
        exact_width = math.sqrt(self.area * ratio)
        height, width = self._rounded_down(self.area / exact_width + 0.5), self._rounded_down(exact_width + 0.5)
        by_height, by_width = (height, int(height * ratio + 0.5)), (int(width / ratio + 0.5), width)

        def miss(size: Size) -> float:
            rows, columns = self._in_steps(size)
            return abs(columns / rows - ratio) if rows else math.inf

        return min(by_height, by_width, key=miss)


def _both_ways(sizes: list[Size]) -> list[Size]:
    """Returns the sizes upright and on their side. Of two that are as near, the trainers take the narrower."""
    whole = {each for height, width in sizes if height and width for each in ((height, width), (width, height))}
    return sorted(whole, key=lambda size: size[::-1])


def _covering(size: Size, bucket: Size) -> Fit:
    scale = max(bucket[0] / size[0], bucket[1] / size[1])
    return Fit((int(size[0] * scale + 0.5), int(size[1] * scale + 0.5)), bucket)


def require_opencv() -> None:
    with optional_dependencies():
        import cv2  # noqa: F401


def _shrunk(frame: np.ndarray, size: Size) -> np.ndarray:
    import cv2

    return cv2.resize(frame, size[::-1], interpolation=cv2.INTER_AREA)
