"""Measures of how far a result is from its reference."""

import math
from collections.abc import Sequence

import torch
from msgspec import Struct
from torch import Tensor

from halovae.bundle.traits import PartName, Traits

# Relative L2 error. docs/validation.md gives the reasons.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}

_LOCAL_ALLOWANCE = 3  # a single frame or line may be off by this many tolerances
_TINY = 1e-30  # takes the place of a divisor of zero


class Metrics(Struct):
    """Each relative error is the root mean square of some differences, divided by that of the whole reference."""

    relative_error: float
    largest_error: float  # absolute
    worst_frame_psnr: float
    border_error: float | None  # the relative error of the worst line beside a band border; None for one band
    by_frame: list[float]  # relative errors
    by_line: list[float]  # relative errors of the rows or the columns, whichever the bands divide
    borders: list[int]  # the first line of each band but the first

    @property
    def needed_tolerance(self) -> float:
        """The least that the clip passes with. Each frame and line counts, since one bad one vanishes in the mean."""
        if not math.isfinite(self.relative_error):
            return math.inf
        return max(self.relative_error, max(self.by_frame + self.by_line) / _LOCAL_ALLOWANCE)

    def within(self, tolerance: float) -> bool:
        return self.needed_tolerance <= tolerance


def relative_error(result: Tensor, reference: Tensor) -> float:
    """Returns the relative L2 error, or infinity if `result` is not finite."""
    result, reference = result.double(), reference.double()
    error = float((result - reference).norm() / reference.norm().clamp_min(_TINY))
    return error if math.isfinite(error) else math.inf


def measure(
    traits: Traits, part: PartName, result: Tensor, reference: Tensor, dim: int, borders: Sequence[int]
) -> Metrics:
    """Compares two (B, C, T, H, W) tensors. Bands divide the axis `dim`, and meet at the lines `borders`."""
    difference = result.float() - reference
    squares = difference.square()
    relative_squares = squares / _mean_square_by_channel(traits, part, reference).view(-1, 1, 1, 1)
    by_frame = relative_squares.mean(dim=(0, 1, 3, 4)).sqrt().tolist()
    by_line = relative_squares.movedim(dim, 0).flatten(1).mean(dim=1).sqrt().tolist()
    beside_borders = [by_line[line] for border in borders for line in (border - 1, border)]
    return Metrics(
        relative_error=float(relative_squares.mean().sqrt()),
        largest_error=float(difference.abs().max()),
        worst_frame_psnr=_worst_frame_psnr(traits, part, squares, reference),
        border_error=max(beside_borders, default=None),
        by_frame=by_frame,
        by_line=by_line,
        borders=list(borders),
    )


def _mean_square_by_channel(traits: Traits, part: PartName, reference: Tensor) -> Tensor:
    """Returns (C,): the mean square that each channel's errors are relative to.

    An encoder's mean and log-variance each have their own. A trained log-variance is many times the mean, and would
    hide the mean's errors.
    """
    groups = reference.split(traits.latent_channels, dim=1) if part == "encoder" else (reference,)
    by_group = [group.square().mean().expand(group.shape[1]) for group in groups]
    return torch.cat(by_group).clamp_min(_TINY)


def _worst_frame_psnr(traits: Traits, part: PartName, squares: Tensor, reference: Tensor) -> float:
    worst_mean_square = float(squares.mean(dim=(1, 3, 4)).max())
    if worst_mean_square == 0:
        return math.inf
    # A decoder's peak is the step from black to white, in its own units. Latents have no fixed range.
    peak = 1 / max(traits.pixel_std) if part == "decoder" else float(reference.max() - reference.min())
    return 10 * math.log10(peak**2 / worst_mean_square)
