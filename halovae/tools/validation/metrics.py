"""How far a result is from its reference."""

import math
from collections.abc import Sequence

import torch
from msgspec import Struct
from torch import Tensor

from halovae.bundle.traits import PartName, Traits

# Relative L2 error. docs/validation.md gives the reasons.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}


class Metrics(Struct):
    """Relative errors are root mean squares, over that of the whole reference."""

    relative_error: float
    largest_error: float
    worst_frame_psnr: float
    border_error: float | None  # of the worst line beside a band border
    by_frame: list[float]
    by_line: list[float]
    borders: list[int]

    def within(self, tolerance: float) -> bool:
        """One bad frame or line would vanish in the mean of a long clip, so they are held to a bound too."""
        return self.relative_error <= tolerance and all(e <= 3 * tolerance for e in (*self.by_frame, *self.by_line))


def relative_error(result: Tensor, reference: Tensor) -> float:
    """Infinite if `result` is not finite."""
    error = float((result.double() - reference.double()).norm() / reference.double().norm().clamp_min(1e-30))
    return error if math.isfinite(error) else math.inf


def measure(
    traits: Traits, part: PartName, result: Tensor, reference: Tensor, dim: int, borders: Sequence[int]
) -> Metrics:
    """Both are (B, C, T, H, W). `borders` are lines along `dim`."""
    difference = result.float() - reference
    # A trained encoder's log-variance is many times its mean, and would hide the mean's errors.
    groups = reference.chunk(2 if part == "encoder" else 1, dim=1)
    power = torch.cat([group.square().mean().expand(group.shape[1]) for group in groups]).clamp_min(1e-30)
    squares = difference.square()
    relative = squares / power.view(-1, 1, 1, 1)
    by_line = relative.movedim(dim, 0).flatten(1).mean(1).sqrt().tolist()
    peak = 1 / max(traits.pixel_std) if part == "decoder" else float(reference.max() - reference.min())
    worst = float(squares.mean((1, 3, 4)).max())
    return Metrics(
        relative_error=float(relative.mean().sqrt()),
        largest_error=float(difference.abs().max()),
        worst_frame_psnr=10 * math.log10(peak**2 / worst) if worst else math.inf,
        border_error=max((by_line[line] for border in borders for line in (border - 1, border)), default=None),
        by_frame=relative.mean((0, 1, 3, 4)).sqrt().tolist(),
        by_line=by_line,
        borders=list(borders),
    )
