"""The matrices of Winograd's F(m, 3), which makes m outputs of a filter of three taps with m + 2 multiplications.

Inputs and taps are each transformed to m + 2 "points", each point takes one multiplication, and a third transform makes
the outputs.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

TAPS = 3


class Transforms(NamedTuple):
    """The matrices, in float64, for which y = outputs @ ((taps @ w) * (inputs @ x))."""

    inputs: Tensor  # (points, m + 2); the magnitudes in a row sum to 1, so no point is larger than the inputs
    taps: Tensor  # (points, 3)
    outputs: Tensor  # (m, points)


@cache
def transforms(finite_points: tuple[float, ...]) -> Transforms:
    """Returns the transforms for these m + 1 points, and for one more at infinity."""

    def powers(count: int) -> Tensor:
        """Returns the matrix that evaluates a polynomial of `count` coefficients at every point."""
        finite = [[point**power for power in range(count)] for point in finite_points]
        at_infinity = [0.0] * (count - 1) + [1.0]
        return torch.tensor([*finite, at_infinity], dtype=torch.float64, device="cpu")

    points = len(finite_points) + 1
    inputs = torch.linalg.inv(powers(points)).T
    inputs[inputs.abs() < 1e-12] = 0  # these are zeros but for the inverse's rounding
    gain = inputs.abs().sum(dim=1, keepdim=True)  # it moves to the taps
    return Transforms(inputs=inputs / gain, taps=powers(TAPS) * gain, outputs=powers(points - 2).T)
