"""What every reader and writer agrees on."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from halovae.errors import InputError


@dataclass(frozen=True)
class ClipInfo:
    height: int
    width: int
    rate: Fraction | None  # frames per second; None for a still or a folder
    frames: int | None  # the container's count, if it has one: a hint for progress bars only


def check_size(frame: np.ndarray, height: int, width: int, name: str) -> np.ndarray:
    if frame.shape[:2] != (height, width):
        raise InputError(
            f"{name} is {frame.shape[1]}x{frame.shape[0]}, but the clip began at {width}x{height}; "
            "scale all frames to one size"
        )
    return frame
