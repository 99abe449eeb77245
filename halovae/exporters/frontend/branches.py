"""Makes sure that a module does the same at every size. A captured graph shows only the branches of one.

For each size that a layer has tested, it finds an input that gets the other answer, and looks at what happens then.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import sympy
import torch
from torch import Tensor

from halovae.bundle.metrics import relative_error
from halovae.errors import CheckpointError, is_out_of_memory
from halovae.exporters.frontend.capture import Call, Capture, Point, capture
from halovae.exporters.frontend.sizes import SYMBOLS
from halovae.exporters.frontend.steps import Steps

_TOLERANCE = 1e-3  # relative L2. Both sides run in float32, where rounding gives about 1e-6.
_NUDGE = 1e-5
_SMALL = Point(2, 3, 4)
_THIN = (Point(1, 1, 3), Point(1, 3, 1))  # torch takes every size to be 2 or more, and has no guard for that
# These two are a point's sizes multiplied.
_SMALL_VOLUME = 256  # up to this both sides are run, and beyond it the module is captured again
_MOST_TO_TRY = 2**16  # to learn whether the module itself refuses a size
_LARGEST_BATCH, _LARGEST_SIDE = 1024, 16384
_MOST_CAPTURES = 16


def check_branches(call: Call, first: Capture, steps: Steps, convert: Callable[[Capture], Steps]) -> None:
    """Refuses the module unless `steps`, which `convert` has made of the `first` capture, serve for all sizes."""
    to_run = dict.fromkeys([_SMALL, *_THIN], "")
    seen_conditions, seen_points = set(), {first.point}
    captures = [first]
    for found in captures:  # which grows
        for guard in found.guards:
            if guard.condition in seen_conditions:
                continue
            seen_conditions |= {guard.condition, sympy.Not(guard.condition)}
            others = list(_points_that_fail(guard.condition, found))
            if not others:
                continue
            nearest, smallest = _nearest(others, found.point), _nearest(others, _SMALL)
            if 1 in nearest or math.prod(nearest) <= _SMALL_VOLUME:
                to_run[smallest] = guard.layer
            elif nearest not in seen_points:
                seen_points.add(nearest)
                if len(captures) == _MOST_CAPTURES:
                    raise first.refusal(guard.layer, "it tests the input's size in too many ways to follow")
                try:
                    other = capture(call, first.stride, nearest)
                except CheckpointError as error:
                    if math.prod(smallest) <= _MOST_TO_TRY and _run_module(call, first.stride, smallest) is None:
                        continue
                    raise _other_branch(first, guard.layer, nearest) from error
                if not _converts_to(steps, other, convert):
                    raise _other_branch(first, guard.layer, nearest)
                captures.append(other)
    for point, layer in to_run.items():
        if not _agree(call, first.stride, steps, point):
            raise _other_branch(first, layer, point)


def _points_that_fail(condition: Any, found: Capture) -> Iterator[Point]:
    """Tries the extremes of each size, and the neighbours of each number in the condition."""
    numbers = {abs(int(number)) for number in condition.atoms(sympy.Integer)}
    near_numbers = {number + offset for number in numbers for offset in (-1, 0, 1)}
    largest_side = max(_LARGEST_SIDE // found.stride, *found.point)
    candidates = []
    for symbol, own, small, largest in zip(
        SYMBOLS, found.point, _SMALL, (_LARGEST_BATCH, *[largest_side] * 2), strict=True
    ):
        values = {own, small}
        if symbol in condition.free_symbols:
            values |= {1, 2, own + 1, largest, *(number for number in near_numbers if 1 <= number <= largest)}
        candidates.append(sorted(values))
    holds = sympy.lambdify(SYMBOLS, condition, "math")
    for sizes in product(*candidates):
        try:
            if not holds(*sizes):
                yield Point(*sizes)
        except ZeroDivisionError:  # the module fails at that size too
            continue


def _nearest(points: list[Point], to: Point) -> Point:
    return min(points, key=lambda point: sum(abs(math.log(a / b)) for a, b in zip(point, to, strict=True)))


def _converts_to(steps: Steps, found: Capture, convert: Callable[[Capture], Steps]) -> bool:
    try:
        other = convert(found)
    except CheckpointError:
        return False
    return other.digest() == steps.digest() and all(map(torch.equal, other.parameters(), steps.parameters()))


def _run_module(call: Call, stride: int, point: Point) -> tuple[Tensor, Tensor] | None:
    """Returns an input and the module's result, or None if the module does not take that size."""
    shape = (point.batch, call.channels, point.rows * stride, point.columns * stride)
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    try:
        return x, call.function(x.clone())
    except Exception as error:  # the module is anybody's code
        if is_out_of_memory(error):
            raise
        return None


def _agree(call: Call, stride: int, steps: Steps, point: Point) -> bool:
    sample = _run_module(call, stride, point)
    if sample is None or not sample[1].isfinite().all():
        return True
    x, expected = sample
    result = _result_of(steps, torch.pixel_unshuffle(x, stride) if call.is_unshuffled else x)
    if result.shape != expected.shape:
        return False
    error = relative_error(result, expected)
    # On a few pixels, a module's norms may amplify rounding beyond any tolerance.
    return error <= _TOLERANCE or error <= relative_error(call.function(x + _NUDGE * x.flip(1, 2, 3)), expected)


def _result_of(steps: Steps, x: Tensor) -> Tensor:
    result, _ = steps(x.unsqueeze(2))
    return result.squeeze(2)


def _other_branch(first: Capture, layer: str, point: Point) -> CheckpointError:
    def described(point: Point) -> str:
        return f"{point.batch} of {point.rows * first.stride}x{point.columns * first.stride}"

    return first.refusal(
        layer,
        f"it computes something else for a batch of {described(point)} than for one of {described(first.point)}, and "
        "an export is the same for all sizes; switch off any tiling, or whatever else depends on the size",
    )
